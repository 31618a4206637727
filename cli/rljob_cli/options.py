"""What several commands take, and how they all end on an error."""

import contextlib
import enum
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rljob_cli import completion

INTERRUPTED = 128 + signal.SIGINT


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


File = Annotated[
    Path, typer.Argument(help="The manifest of an RLJob or an RLSweep.", metavar="FILE", show_default=False)
]
Changes = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="spec.PATH=VALUE", help="Changes a field. The value is YAML; null removes the field."
    ),
]
JobName = Annotated[
    str,
    typer.Argument(
        help="A job in the cluster, or a run's folder.",
        metavar="JOB",
        show_default=False,
        autocompletion=completion.jobs,
    ),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="For people, or as JSON.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default the context's.")]
Context = Annotated[str | None, typer.Option("--context", help="A kubeconfig context. By default the current one.")]
Kubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", help="By default $KUBECONFIG, or ~/.kube/config.")]


@contextlib.contextmanager
def explained(subject: Path | str) -> Iterator[None]:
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
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # As when head has read enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
