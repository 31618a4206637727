"""Hooks that keep an evicted Ray pod alive while the driver saves. They need only bash, and end once the driver has."""

from rljob_api.base import Json
from rljob_api.launch import CONTAINER

GRACE_SECONDS = 120
# For a pod with nothing to save: a preflight, or any pod once the driver has ended.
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


def hold_worker(template: Json) -> None:
    _hold(template, _HAS_ACTORS)


def hold_head(template: Json, gcs_port: int) -> None:
    _hold(template, _HAS_NODES.replace("PORT", f"{gcs_port:04X}"))


def _hold(template: Json, test: str) -> None:
    """A hook of the user's own takes this one's place."""
    script = f"busy() {{ {test}; return 1; }} 2>/dev/null; while busy; do sleep 1; done"
    match template:
        case {"spec": {"containers": [{"name": name} as main, *_]}} if name == CONTAINER:
            if isinstance(hooks := main.get("lifecycle", {}), dict):
                main["lifecycle"] = {"preStop": {"exec": {"command": ["bash", "-c", script]}}} | hooks
