"""Grace periods and preStop hooks that keep an evicted Ray pod alive while the driver saves.

The hooks need only bash, and return once the driver has exited.
"""

from rljob_api.base import Json
from rljob_api.launch import CONTAINER
from rljob_api.spec import RLJobSpec
from rljob_api.worker_groups import REPLACEABLE_ROLES

GRACE_SECONDS = 120
# The grace period of a pod that no save needs, and of any pod once the driver has exited.
SHORT_GRACE_SECONDS = 10

# Tests whether the pod runs an actor. Ray kills actors with their driver, and titles each process after what it runs.
_HAS_ACTORS = (
    "for file in /proc/[0-9]*/cmdline; do read -rd '' title <$file;"
    " [[ $title == ray::* && $title != @(ray::IDLE*|ray::DashboardAgent*|ray::RuntimeEnvAgent*) ]] && return; done"
)
# Tests whether another node is connected to the head's PORT, in hexadecimal. The state 01 is ESTABLISHED.
_HAS_NODES = (
    "for file in /proc/net/tcp /proc/net/tcp6; do while read -r _ own peer state _; do"
    " [[ $state == 01 && $own == *:PORT && ${peer%:*} != ${own%:*} ]] && return; done <$file; done"
)
# Waits until PID 1 handles SIGTERM. An earlier SIGTERM would be lost, and the pod would use up its grace period.
# SigCgt is the mask of the signals that a process handles.
_AWAIT_HANDLER = (
    "for _ in {1..20}; do while read -r name mask; do"
    " [[ $name == SigCgt: ]] && (( 0x$mask & 0x4000 )) && exit; done </proc/1/status; sleep 1; done"
)


def is_needed_to_save(role: str, spec: RLJobSpec) -> bool:
    """Returns whether saving a checkpoint needs the pods of this role. An entrypoint may need any of its workers."""
    return role not in ("preflight", "download") and (role not in REPLACEABLE_ROLES or not spec.traits.has_fixed_roles)


def grace_period_seconds(role: str, spec: RLJobSpec) -> int:
    return GRACE_SECONDS if is_needed_to_save(role, spec) else SHORT_GRACE_SECONDS


def add_worker_prestop_hook(template: Json) -> None:
    """Makes a terminating worker pod wait until it runs no more actors."""
    _add_prestop_hook(template, _HAS_ACTORS)


def add_head_prestop_hook(template: Json, gcs_port: int) -> None:
    """Makes a terminating head pod wait until no other node is connected to it."""
    _add_prestop_hook(template, _HAS_NODES.replace("PORT", f"{gcs_port:04X}"))


def _add_prestop_hook(template: Json, busy_test: str) -> None:
    """Adds a preStop hook that waits while `busy_test` succeeds, unless the user has set a preStop hook."""
    script = f"busy() {{ {busy_test}; return 1; }} 2>/dev/null; while busy; do sleep 1; done; {_AWAIT_HANDLER}"
    match template:
        case {"spec": {"containers": [{"name": name} as main, *_]}} if name == CONTAINER:
            hooks = main.get("lifecycle", {})
            if isinstance(hooks, dict):
                main["lifecycle"] = {"preStop": {"exec": {"command": ["bash", "-c", script]}}} | hooks
