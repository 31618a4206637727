"""What the Tab key offers, for `rljob` and for `kubectl rljob`."""

import contextlib
import glob
import itertools
import os
import sys
import threading
from typing import Any

import typer

CLUSTER_OPTIONS = {"-n": "namespace", "--namespace": "namespace", "--context": "context", "--kubeconfig": "kubeconfig"}
PATIENCE_SECONDS = 3


def jobs(context: typer.Context, incomplete: str) -> list[str]:
    return _jobs(context.params, incomplete)


def _jobs(options: dict[str, Any], incomplete: str) -> list[str]:
    def ask_cluster() -> None:
        from rljob_api import PLURAL
        from rljob_api.errors import Failure
        from rljob_cli.cluster import KubeClient

        with contextlib.suppress(Failure):
            cluster = KubeClient(options.get("kubeconfig"), options.get("context"), options.get("namespace"))
            found.extend(job["metadata"]["name"] for job in cluster.items(cluster.path(PLURAL)))

    records = (glob.glob(f"{glob.escape(incomplete)}*/{inner}run.json") for inner in ("", "*/"))
    found = [os.path.dirname(each) for each in itertools.chain(*records)]
    if "/" not in incomplete:
        (asking := threading.Thread(target=ask_cluster, daemon=True)).start()
        asking.join(PATIENCE_SECONDS)
    return sorted(each for each in set(found) if each.startswith(incomplete))


def for_kubectl() -> None:
    """kubectl runs `kubectl_complete-rljob` with the words so far, and reads one candidate a line."""
    from rljob_cli.app import app, command_first

    *words, incomplete = sys.argv[1:] or [""]
    words = command_first(words)
    commands: dict[str, Any] = getattr(typer.main.get_command(app), "commands")  # noqa: B009
    command = commands.get(words[0]) if words else None
    takes_value = (
        [name for each in command.params for name in each.opts if not getattr(each, "is_flag", True)] if command else []
    )
    if command is None:
        found = list(commands)
    elif incomplete.startswith("-"):
        found = [name for each in command.params for name in each.opts if name.startswith("-")]
    elif words[-1] not in takes_value and any(each.metavar == "JOB" for each in command.params):
        pairs = itertools.pairwise(piece for word in words for piece in word.split("=", 1))
        found = _jobs({CLUSTER_OPTIONS[name]: value for name, value in pairs if name in CLUSTER_OPTIONS}, incomplete)
    else:
        found = []
    found = [each for each in found if each.startswith(incomplete)]
    print(*found, ":4" if found else ":0", sep="\n")  # 4 keeps the shell from offering files.
