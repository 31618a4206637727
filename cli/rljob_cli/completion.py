"""Tab completion for `kubectl rljob`. Typer provides the completion of `rljob` itself."""

import itertools
import sys
from typing import Any

import typer

from rljob_cli.app import app, move_command_first
from rljob_cli.job_completion import matching_jobs
from rljob_cli.options import CLUSTER_OPTIONS

# The last line of the output is a Cobra directive, which tells the shell whether to offer file names too.
OFFER_FILES = ":0"
OFFER_NO_FILES = ":4"


def for_kubectl() -> None:
    """The entry point of `kubectl_complete-rljob`. It gets the words typed so far, and prints the candidates."""
    *words, incomplete = sys.argv[1:] or [""]
    candidates = _candidates(move_command_first(words), incomplete)
    matches = [candidate for candidate in candidates if candidate.startswith(incomplete)]
    print(*matches, OFFER_NO_FILES if matches else OFFER_FILES, sep="\n")


def _candidates(words: list[str], incomplete: str) -> list[str]:
    """Returns the commands, options or jobs that can follow `words`."""
    commands: dict[str, Any] = getattr(typer.main.get_command(app), "commands")  # noqa: B009
    command = commands.get(words[0]) if words else None
    if command is None:
        return list(commands)
    if incomplete.startswith("-"):
        return [name for parameter in command.params for name in parameter.opts if name.startswith("-")]
    options_with_value = [
        name for parameter in command.params for name in parameter.opts if not getattr(parameter, "is_flag", True)
    ]
    takes_job = any(parameter.metavar == "JOB" for parameter in command.params)
    if not takes_job or words[-1] in options_with_value:
        return []
    tokens = [token for word in words for token in word.split("=", 1)]
    cluster_options = {
        CLUSTER_OPTIONS[name]: value for name, value in itertools.pairwise(tokens) if name in CLUSTER_OPTIONS
    }
    return matching_jobs(cluster_options, incomplete)
