"""The arguments and options that several commands share, and the error handling of all commands."""

import contextlib
import enum
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rljob_cli import job_completion

EXIT_INTERRUPTED = 128 + signal.SIGINT
CLUSTER_OPTIONS = {"-n": "namespace", "--namespace": "namespace", "--context": "context", "--kubeconfig": "kubeconfig"}
"""The options that select a cluster and a namespace, each with the name of the parameter that it sets."""


class OutputFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


ManifestArgument = Annotated[
    Path, typer.Argument(help="The manifest of an RLJob or an RLSweep.", metavar="FILE", show_default=False)
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="spec.PATH=VALUE", help="Changes a field. The value is YAML; null removes the field."
    ),
]
JobArgument = Annotated[
    str,
    typer.Argument(
        help="The name of a job in the cluster, or a run folder.",
        metavar="JOB",
        show_default=False,
        autocompletion=job_completion.complete_job_argument,
    ),
]
FormatOption = Annotated[OutputFormat, typer.Option("--output", "-o", help="The output format.")]
NamespaceOption = Annotated[
    str | None, typer.Option("--namespace", "-n", help="The namespace. Defaults to that of the kubeconfig context.")
]
ContextOption = Annotated[
    str | None, typer.Option("--context", help="The kubeconfig context. Defaults to the current context.")
]
KubeconfigOption = Annotated[
    Path | None, typer.Option("--kubeconfig", help="The kubeconfig file. Defaults to $KUBECONFIG, or ~/.kube/config.")
]


@contextlib.contextmanager
def exit_on_error(subject: Path | str) -> Iterator[None]:
    """Turns an expected error into a message and an exit code. A refusal is titled "`subject` is refused"."""
    from rljob_api.errors import Failure, Refusal
    from rljob_cli import terminal

    try:
        yield
        sys.stdout.flush()
    except Refusal as refusal:
        terminal.error(f"{subject} is refused", refusal.message)
        sys.exit(2)
    except Failure as failure:
        terminal.error(failure.reason, failure.message)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:  # The reader closed the pipe, as `head` does. Keep the flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
