"""The programs that `make setup-services` installs. A missing one is a failure, never a skip."""

import json
import socket
import subprocess
from contextlib import contextmanager, suppress

import s3fs

from tests.support.servers import ROOT, Process, free_port, wait_until

PROGRAMS = ROOT / ".venv-services" / "bin"
# The pins of these two conflict with each other's, and with ours.
OPENENV_PYTHON = ROOT / ".venv-services/openenv/bin/python"
VERIFIERS = ROOT / ".venv-services/verifiers"


def listening(port, server):
    def answers():
        assert server.running, server.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(answers, what="a server")


@contextmanager
def openenv_server(script, folder, *arguments):
    """Gives its URL and its process."""
    port = free_port()
    server = Process([OPENENV_PYTHON, script, port, *arguments], folder / f"openenv-{port}.log")
    try:
        listening(port, server)
        yield f"http://127.0.0.1:{port}", server
    finally:
        server.kill()


class S3Server:
    """SeaweedFS with one key and the bucket `weights`."""

    def __init__(self, folder, host="127.0.0.1"):
        self._folder, port = folder / "seaweed", free_port()
        self._folder.mkdir()
        self.environment = {
            "AWS_ACCESS_KEY_ID": "saltstream",
            "AWS_SECRET_ACCESS_KEY": "not-to-be-logged",
            "AWS_ENDPOINT_URL": f"http://{host}:{port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        key, secret, endpoint, _ = self.environment.values()
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": secret}], "actions": actions}
            for name, actions in ((key, ["Read", "Write", "List"]), ("admin", ["Admin"]))
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = ["master.port", "volume.port", "filer.port"]
        flags = {name: free_port() for name in [*ports, *(f"{p}.grpc" for p in [*ports, "s3.port"])]} | {
            "ip": host,
            "ip.bind": host,
            "dir": self._folder,
            "s3": "true",
            "s3.port": port,
            "s3.port.iceberg": 0,
            "s3.config": self._folder / "s3.json",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 64,
            "volume.minFreeSpace": "64MiB",
        }
        command = [PROGRAMS / "weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.process = Process(command, self._folder / "log")
        self.files = s3fs.S3FileSystem(
            key="admin", secret=secret, endpoint_url=endpoint, use_listings_cache=False
        )

    def ready(self):
        def writable():
            assert self.process.running, self.process.output[-4000:]
            with suppress(Exception):
                self.files.makedirs("weights", exist_ok=True)
                self.files.pipe("weights/ready", b"1")
                return True

        wait_until(lambda: "Start Seaweed S3 API" in self.process.output or not self.process.running)
        wait_until(writable, what="SeaweedFS")
        return self


def self_signed(folder):
    """A certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key
