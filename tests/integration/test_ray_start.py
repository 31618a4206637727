"""A Ray node, started as KubeRay's shell starts it."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rljob_api.ports import Ports

STALL = "import sys, time\nif any(each.endswith('dashboard/agent.py') for each in sys.orig_argv[:3]): time.sleep(600)"


def test_a_node_starts_however_long_its_agent_takes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALL)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    variables = os.environ | {
        "HOME": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "PYTHONUNBUFFERED": "1",
        "RAY_AUTH_MODE": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    ports = Ports.on_host(str(os.getpid()), "head")
    with tempfile.TemporaryDirectory() as scratch:  # A socket's path must be short.
        options = ports.ray_start_options | {
            "port": ports.gcs,
            "ray-client-server-port": ports.client,
            "temp-dir": scratch,
        }
        options |= {"num-cpus": 0, "include-dashboard": "false", "object-store-memory": 2**27}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        start += [f"--{name}={value}" for name, value in options.items()]
        # As in a pod, it must see no other raylet.
        alone = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
        command = [*alone, "bash", "-c", f'{ports.prelude} && true; "$0" "$@"', *start]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as node:
            started = any("Ray runtime started" in line for line in node.stdout)
            processes = [process := psutil.Process(node.pid), *process.children(recursive=True)]
            logs = {file.name for file in Path(scratch).glob("session_latest/logs/*")}
            for member in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
    assert started and "raylet.out" in logs and "dashboard_agent.log" not in logs
