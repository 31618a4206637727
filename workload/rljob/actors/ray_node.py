"""Gives the driver a Ray: a node that joins the job's cluster, or a whole one on this machine."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from rljob_api.reasons import Reason

from rljob_api.errors import Failure
from rljob_api.groups import STORE_MIB, driver_size, role_resource, worker_groups
from rljob_api.launch import NO_USAGE_REPORTS, RAY_SETTINGS
from rljob_api.ports import Ports
from rljob_api.spec import RLJobSpec

MIB, PAUSE_SECONDS = 2**20, 0.1


def seal_local() -> None:
    """Keeps a local Ray on loopback, and closed to other users. Ray reads these when it is imported."""
    os.environ.update(RAY_SETTINGS | dict(os.environ) | NO_USAGE_REPORTS)
    os.environ.update(
        # Else Ray replaces 127.0.0.1 by the address that has a route to a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


def start_local(spec: RLJobSpec, scratch: Path) -> None:
    import ray

    resources: Counter[str] = Counter()
    for group in (groups := worker_groups(spec)):
        resources.update({name: count * group.settings.replicas for name, count in group.resources.items()})
    # A Ray head calls the clouds' metadata addresses unless this file is in its home. Workers need the real home.
    home = str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["HOME"] = str(scratch)
    # A package installed with --user is found through the home too.
    os.environ.setdefault("PYTHONUSERBASE", os.path.join(home, ".local"))
    try:
        ray.init(
            address="local",
            num_cpus=sum(group.cpus * group.settings.replicas for group in groups),
            num_gpus=spec.gpus,
            resources=dict(resources),
            object_store_memory=None if spec.entrypoint else 4 * STORE_MIB * MIB,
            include_dashboard=bool(spec.entrypoint),
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": home}},
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch),
        )
    finally:
        os.environ["HOME"] = home


def begin_joining(spec: RLJobSpec, head: str, address: str) -> Callable[[], None]:
    """The node starts while the driver does other things. What is returned waits for it, and connects."""
    starting = ThreadPoolExecutor(1, "ray-node").submit(_start_node, spec, head, address)

    def connect() -> None:
        import ray

        starting.result()
        ray.init(address=head, logging_level=logging.WARNING, _node_ip_address=address)

    return connect


def _start_node(spec: RLJobSpec, head: str, address: str) -> None:
    """A driver needs a raylet of its own. That one has no resources, so no actor lands on it."""
    while not _listens(head):
        time.sleep(PAUSE_SECONDS)
    store, ports = driver_size(spec).store_mib * MIB, Ports.of(os.environ)
    command = [
        *("bash", "-c", f'{ports.prelude} && exec "$0" "$@"'),
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        f"--address={head}",
        f"--node-ip-address={address}",
    ]
    command += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={store}", "--disable-usage-stats"]
    command += [f"--{name}={port}" for name, port in ports.of_ray.items()]
    # Ray's processes inherit the output, so a pipe would never close.
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise Failure(
            Reason.RAY_UNREACHABLE, f"The driver could not join Ray at {head}. Its log says why.", final=False
        )


def address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


def await_workers(spec: RLJobSpec) -> None:
    """Others' programs count the GPUs once, as they start."""
    import ray

    wanted = {role_resource(group.role): group.settings.replicas for group in worker_groups(spec)}
    while any(ray.cluster_resources().get(name, 0) < count for name, count in wanted.items()):
        time.sleep(PAUSE_SECONDS)


def _listens(address: str) -> bool:
    """`address` is HOST:PORT, with an IPv6 host in brackets."""
    parts = urlsplit(f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=2).close()
    except OSError:
        return False
    return True
