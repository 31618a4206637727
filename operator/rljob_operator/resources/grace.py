"""Hooks that keep an evicted Ray pod alive while the driver saves. They need only bash, and end once the driver has."""

from rljob_api.base import Json
from rljob_api.groups import REPLACEABLE
from rljob_api.launch import CONTAINER
from rljob_api.spec import RLJobSpec

GRACE_SECONDS = 120
# For a pod that no save needs, and for any pod once the driver has ended.
SHORT_GRACE_SECONDS = 10

# Ray ends a driver's actors with the driver, and gives each worker process the title of what it runs.
_HAS_ACTORS = (
    "for file in /proc/[0-9]*/cmdline; do read -rd '' title <$file;"
    " [[ $title == ray::* && $title != @(ray::IDLE*|ray::DashboardAgent*|ray::RuntimeEnvAgent*) ]] && return; done"
)
# 01 is the state ESTABLISHED, and the port is in hexadecimal.
_HAS_NODES = (
    "for file in /proc/net/tcp /proc/net/tcp6; do while read -r _ own peer state _; do"
    " [[ $state == 01 && $own == *:PORT && ${peer%:*} != ${own%:*} ]] && return; done <$file; done"
)
# A container's first process loses a SIGTERM that comes before its handler, and would then use up the grace period.
# SigCgt is the mask of the signals that it handles.
_AWAIT_HANDLER = (
    "for _ in {1..20}; do while read -r name mask; do"
    " [[ $name == SigCgt: ]] && (( 0x$mask & 0x4000 )) && exit; done </proc/1/status; sleep 1; done"
)


def is_needed_to_save(role: str, spec: RLJobSpec) -> bool:
    """An entrypoint's program may need any of its workers."""
    return role != "preflight" and (role not in REPLACEABLE or spec.entrypoint is not None)


def seconds_for(role: str, spec: RLJobSpec) -> int:
    return GRACE_SECONDS if is_needed_to_save(role, spec) else SHORT_GRACE_SECONDS


def hold_worker(template: Json) -> None:
    _hold(template, _HAS_ACTORS)


def hold_head(template: Json, gcs_port: int) -> None:
    _hold(template, _HAS_NODES.replace("PORT", f"{gcs_port:04X}"))


def _hold(template: Json, test: str) -> None:
    """A hook of the user's own takes this one's place."""
    script = f"busy() {{ {test}; return 1; }} 2>/dev/null; while busy; do sleep 1; done; {_AWAIT_HANDLER}"
    match template:
        case {"spec": {"containers": [{"name": name} as main, *_]}} if name == CONTAINER:
            if isinstance(hooks := main.get("lifecycle", {}), dict):
                main["lifecycle"] = {"preStop": {"exec": {"command": ["bash", "-c", script]}}} | hooks
