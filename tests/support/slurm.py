"""A real Slurm, whose nodes are all this machine. It has its own key, and listens on loopback. It must run as root."""

import os
import secrets
import socket
import subprocess

from tests.support.servers import Process, child_environment, free_port, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PartitionName=usual Nodes=ALL Default=YES
PartitionName=gentle Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=9
"""


class Slurm:
    def __init__(self, folder, nodes):
        assert os.geteuid() == 0, "Slurm's daemons need root"
        self._folder, self.nodes, self._daemons = folder, [f"n{n}" for n in range(nodes)], {}
        folder.mkdir()
        (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
        key.chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        nodes = [
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1 RealMemory=1000\n"
            for name in self.nodes
        ]
        (folder / "slurm.conf").write_text(
            "".join(nodes) + CONFIG.format(host=host, port=free_port(), folder=folder)
        )
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __enter__(self):
        files = [f"--{name}={self._folder}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        self._start(
            "munge", "munged", "--foreground", "--force", f"--key-file={self._folder}/munge.key", *files
        )
        wait_until((self._folder / "munge.socket").exists, 20, "munge")
        self._start("controller", "slurmctld", "-D")
        for name in self.nodes:
            self._start(name, "slurmd", "-D", "-N", name)
        wait_until(lambda: self("sinfo", "-h", "-p", "usual", "-o", "%t") == "idle", 60, "the nodes")
        return self

    def __exit__(self, *_):
        self("scancel", "--user=root")
        try:
            wait_until(lambda: not self("squeue", "-h"), 60, "the jobs to end")
        finally:
            for daemon in self._daemons.values():
                daemon.kill()

    def __call__(self, *command, cwd=None, **environment):
        variables = child_environment(**self.environment, **environment)
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=variables, cwd=cwd)
        return (done.stdout or done.stderr).strip()

    def _start(self, name, *command):
        self._daemons[name] = Process(command, self._folder / f"{name}.out", **self.environment)
