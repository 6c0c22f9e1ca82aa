"""A run on hosts that are network namespaces, joined by a bridge. It needs root and iproute2."""

import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import Process, wait_until
from tests.support.services import S3Server
from tests.support.tasks import ROWS
from tests.system.deployment.test_across_hosts import blind_to
from trainer.audit import audit
from trainer.launch.redis_server import find_server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

HOSTS = ("rank0", "rank1", "redis", "worker0", "worker1")
SUBNET = "198.18.77"  # from the range that is set aside for tests of networks


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


class Network:
    """This process is on the bridge too, as the host of the object store."""

    def __init__(self, folder):
        self._folder, self._name, self._processes = folder, f"ss{secrets.token_hex(2)}", []
        self.addresses = {host: f"{SUBNET}.{n}" for n, host in enumerate(("store", *HOSTS), 1)}

    def open(self):
        ip(f"link add name {self._name} up type bridge")
        ip(f"address add {self.addresses['store']}/24 dev {self._name}")
        for host in HOSTS:
            own = self._name + host
            ip(f"netns add {own}")
            ip(f"link add name {own} master {self._name} up type veth peer name eth0 netns {own}")
            ip(f"-n {own} address add {self.addresses[host]}/24 dev eth0")
            ip(f"-n {own} link set dev eth0 up")
            ip(f"-n {own} link set dev lo up")

    def close(self):
        for process in self._processes:
            process.kill()
        for host in HOSTS:
            left = subprocess.run(["ip", "netns", "pids", self._name + host], capture_output=True, text=True)
            subprocess.run(["kill", "-KILL", *left.stdout.split()], capture_output=True)
            subprocess.run(["ip", "netns", "delete", self._name + host])
        ip(f"link delete dev {self._name}")

    def start(self, host, *command, **environment):
        (home := self._folder / host).mkdir()
        inside = ["ip", "netns", "exec", self._name + host, *command]
        self._processes.append(
            Process(inside, home / "log", TMPDIR=str(home), GLOO_SOCKET_IFNAME="eth0", **environment)
        )
        return self._processes[-1]

    def connect(self, host, connected):
        """Off the bridge, a host's packets vanish, and nobody is told."""
        ip(f"link set dev {self._name}{host} {f'master {self._name}' if connected else 'nomaster'}")


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    try:
        network.open()
        yield network
    finally:
        network.close()


@pytest.fixture
def s3(tmp_path, network):
    server = S3Server(tmp_path, network.addresses["store"])
    try:
        yield server.ready()
    finally:
        server.process.kill()


def test_a_workers_host_is_cut_off_and_comes_back(model, tmp_path, network, s3):
    changes = {"weights.url": "s3://weights/a", "generator.workers": 0, "run.audit": True, "redis.lease_s": 4}
    changes |= {f"{ASYNC}.max_staleness_steps": 1, "trainer.steps": 70, "env.args.pause": 0.5}
    (shared := tmp_path / "trainer").mkdir()
    settings, at = tiny_settings(model, shared, changes), network.addresses
    environment = s3.environment | {"SALTSTREAM_REDIS_URL": f"redis://default:hunter2@{at['redis']}:6379"}
    environment |= {"NO_PROXY": at["store"], "no_proxy": at["store"]}
    network.start("redis", find_server(), "--bind", at["redis"], "--requirepass", "hunter2", "--save", "")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={at['rank0']}"]
    train = ["-m", "trainer.main", *as_arguments(settings)]
    ranks = [network.start(f"rank{n}", *torchrun, f"--node-rank={n}", *train, **environment) for n in (0, 1)]
    work = [*blind_to(shared), sys.executable, "-m", "rollout.worker", "--run=run", "--wait=300"]
    workers = [network.start(host, *work, f"--name={host}", **environment) for host in HOSTS[-2:]]

    def wait_for(hosts, steps):
        """Until groups of each of `hosts` have been trained on, and `steps` more steps are done."""
        first = len(lines(settings, "metrics")) + 1

        def seen():
            assert ranks[0].running, ranks[0].output
            new = [line for line in lines(settings, "ledger") if line["step"] >= first]
            return {line["worker"].partition("-")[0] for line in new} >= hosts and new[-1][
                "step"
            ] >= first + steps

        wait_until(seen, 300, f"groups from {hosts}")

    wait_for({"worker0", "worker1"}, 1)
    network.connect("worker1", False)
    wait_for({"worker0"}, 8)
    network.connect("worker1", True)
    wait_for({"worker1"}, 0)
    for process in (*ranks, *workers):
        process.wait(seconds=300)

    assert_accounted(settings, ROWS)
    assert {line["outcome"] for line in lines(settings, "ledger")} == {"trained"}
    assert "over 2 ranks" in ranks[0].output and audit(Path(settings["run.dir"]))["ok"]
