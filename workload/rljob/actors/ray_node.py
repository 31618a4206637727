"""Starts Ray for the driver: a node that joins the job's Ray cluster, or a whole Ray instance on this machine."""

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

from rljob_api.errors import Failure
from rljob_api.launch import NO_USAGE_REPORTS, RAY_SETTINGS
from rljob_api.ports import Ports
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.worker_groups import OBJECT_STORE_MIB, driver_size, role_resource, worker_groups

MIB = 2**20
POLL_SECONDS = 0.1


def restrict_local_access() -> None:
    """Sets environment variables that keep a local Ray on loopback, and closed to the machine's other users.

    Call it before Ray is imported, which is when Ray reads them.
    """
    os.environ.update(RAY_SETTINGS | dict(os.environ) | NO_USAGE_REPORTS)
    os.environ.update(
        # Otherwise Ray replaces 127.0.0.1 by the address that has a route to a public DNS server.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )


def start_local(spec: RLJobSpec, scratch: Path) -> None:
    """Starts and connects to a Ray instance on this machine, with the resources of all the job's worker groups."""
    import ray

    groups = worker_groups(spec)
    resources: Counter[str] = Counter()
    for group in groups:
        resources.update({name: count * group.settings.replicas for name, count in group.resources.items()})
    # A Ray head queries the cloud providers' metadata servers unless this file is in $HOME. So the head gets `scratch`
    # as its home, while Ray's worker processes keep the real one.
    home = str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["HOME"] = str(scratch)
    # Python finds the packages of `pip install --user` through $HOME too, so point it at the real ones.
    os.environ.setdefault("PYTHONUSERBASE", os.path.join(home, ".local"))
    try:
        ray.init(
            address="local",
            num_cpus=sum(group.cpus * group.settings.replicas for group in groups),
            num_gpus=spec.gpus,
            resources=dict(resources),
            object_store_memory=None if spec.traits.full_ray else 4 * OBJECT_STORE_MIB * MIB,
            include_dashboard=spec.traits.full_ray,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": home}},
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch),
        )
    finally:
        os.environ["HOME"] = home


def start_joining(spec: RLJobSpec, head_address: str, node_ip: str) -> Callable[[], None]:
    """Starts a Ray node in the background. Returns a function that waits for the node, and connects the driver."""
    node_start = ThreadPoolExecutor(1, "ray-node").submit(_start_node, spec, head_address, node_ip)

    def connect() -> None:
        import ray

        node_start.result()
        ray.init(address=head_address, logging_level=logging.WARNING, _node_ip_address=node_ip)

    return connect


def _start_node(spec: RLJobSpec, head_address: str, node_ip: str) -> None:
    """Waits for the head, and starts the raylet that a driver needs in its own pod.

    The raylet has no CPUs or GPUs, so no actor is scheduled on it.
    """
    while not _is_listening(head_address):
        time.sleep(POLL_SECONDS)
    object_store_bytes = driver_size(spec).store_mib * MIB
    ports = Ports.from_env(os.environ)
    command = [
        *("bash", "-c", f'{ports.prelude} && exec "$0" "$@"'),
        sys.executable,
        "-m",
        "ray.scripts.scripts",
        "start",
        f"--address={head_address}",
        f"--node-ip-address={node_ip}",
        "--num-cpus=0",
        "--num-gpus=0",
        f"--object-store-memory={object_store_bytes}",
        "--disable-usage-stats",
    ]
    command += [f"--{name}={port}" for name, port in ports.ray_start_options.items()]
    # Ray's processes inherit the output, so a pipe would never close.
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise Failure(
            Reason.RAY_UNREACHABLE, f"The driver could not join Ray at {head_address}. Its log says why.", final=False
        )


def cluster_address() -> str:
    """Returns the address of the Ray cluster that this process is connected to."""
    import ray

    return str(ray.get_runtime_context().gcs_address)


def wait_for_workers(spec: RLJobSpec) -> None:
    """Waits until all the job's worker pods have joined Ray, since an entrypoint may count the GPUs once, at start."""
    import ray

    expected = {role_resource(group.role): group.settings.replicas for group in worker_groups(spec)}
    while any(ray.cluster_resources().get(name, 0) < count for name, count in expected.items()):
        time.sleep(POLL_SECONDS)


def _is_listening(host_and_port: str) -> bool:
    """Returns whether HOST:PORT accepts connections. An IPv6 host must be in brackets."""
    parts = urlsplit(f"//{host_and_port}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), timeout=2).close()
    except OSError:
        return False
    return True
