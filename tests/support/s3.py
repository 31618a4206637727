"""A real S3 server, SeaweedFS, that a test may stop and start."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil

from tests.support import needs
from tests.support.runs import until

KEY = "tests"
SECRET = "not-a-secret"
BUCKET = "runs"
PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
# A script that waits until it can write an object. The server answers requests before it can store anything.
WAIT_UNTIL_READY = f"""
import botocore.session, time
client = botocore.session.get_session().create_client("s3")
for _ in range(600):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="{BUCKET}")
        client.put_object(Bucket="{BUCKET}", Key="ready", Body=b"yes")
        break
    except Exception as error:
        last = error
        time.sleep(0.2)
else:
    raise last
"""


class S3:
    """A SeaweedFS server with one bucket. `variables` are the environment variables with which a client reaches it."""

    def __init__(self, folder, host="127.0.0.1", prefix=()):
        """`prefix` is a command that runs its arguments in the network namespace that has the address `host`."""
        installed = subprocess.run([needs.ROOT / "tests/rig/tools", "seaweedfs"], capture_output=True, text=True)
        if installed.returncode:
            needs.missing(installed.stderr.strip()[-500:])
        with contextlib.ExitStack() as stack:
            ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in PORTS
            }
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        settings = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": host,
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "master.telemetry": "false",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3.localSocket": folder / "s3.sock",
        }
        self.folder = folder
        self._prefix = list(prefix)
        self._command = [
            installed.stdout.strip(),
            "server",
            "-s3",
            *(f"-{name}={value}" for name, value in settings.items()),
        ]
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{host}:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": host,
        }

    def start(self):
        """Starts the server, and waits until it can store objects."""
        with (self.folder / "log").open("a") as log:
            self._launcher = psutil.Popen([*self._prefix, *self._command], stdout=log, stderr=log, cwd=self.folder)
        self.python("-c", WAIT_UNTIL_READY)

    @property
    def process(self):
        """The server's own process, which may be a descendant of the `prefix` command."""
        processes = [self._launcher, *self._launcher.children(recursive=True)]
        return next(process for process in processes if process.name() == "weed")

    def kill(self):
        if self._launcher.poll() is None:
            self.process.kill()
            until(lambda: self._launcher.poll() is not None, "the S3 server to end")

    def python(self, *arguments):
        """Runs Python with access to the server, and returns its output."""
        command = [*self._prefix, sys.executable, *map(str, arguments)]
        result = subprocess.run(
            command, env=os.environ | self.variables, capture_output=True, text=True, cwd=needs.ROOT
        )
        assert result.returncode == 0, result.stderr + (self.folder / "log").read_text()[-2000:]
        return result.stdout

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
