"""The commands that start a job. Each imports its libraries when it is called, so that the others start quickly."""

import atexit
import enum
import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from rljob_cli import job_commands
from rljob_cli.completion import CLUSTER_OPTIONS
from rljob_cli.options import INTERRUPTED, Changes, Context, File, Format, Kubeconfig, Namespace, Output, explained

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(job_commands.app)
app.add_typer(tasks := typer.Typer(no_args_is_help=True, help="Prepares an agent's tasks."), name="tasks")


class Starter(enum.StrEnum):
    DATASET = "dataset"
    TEXT = "text"


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(metadata.version("rljob"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Prints the version.")] = False,
) -> None:
    """Reinforcement learning from one manifest, on this machine or on Kubernetes."""


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Its name becomes the job's.", metavar="DIR")] = Path(),
    kind: Annotated[Starter, typer.Option(help="Tasks with a reward, or a multi-turn environment.")] = Starter.DATASET,
) -> None:
    """Writes a small job that runs as it is: a manifest, and the code and data that it names."""
    with explained(folder):
        from rljob_cli import starters

        starters.write(kind, folder)


@app.command()
def check(
    file: File,
    changes: Changes = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    output: Output = Format.TEXT,
    solutions: Annotated[
        bool, typer.Option("--solutions", help="Runs each agent task's tests with its solution, and untouched.")
    ] = False,
) -> None:
    """Checks a manifest, its model, data and code, and shows what the model will see."""
    with explained(file):
        from rljob_cli import api, manifests

        job = manifests.load(file, changes or [])
        api.require_training()
        from rljob_cli import findings

        findings.check(manifests.as_job(job), file, as_json or output == Format.JSON, solutions)


@app.command()
def score(
    file: File,
    reply: Annotated[str | None, typer.Option(metavar="TEXT", help="One reply.")] = None,
    replies: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSONL with reply and task on each line.")
    ] = None,
    environment: Annotated[str | None, typer.Option(metavar="NAME", help="Needed if there are several.")] = None,
    task: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Its position in the data. By default 0.")
    ] = None,
    changes: Changes = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Scores replies with a data set's rewards, as a run would."""
    with explained(file):
        from rljob_cli import api, manifests

        job = manifests.as_job(manifests.load(file, changes or []))
        api.require_training()
        from rljob_cli import scoring

        scoring.score(
            job, file, environment, scoring.replies_of(reply, replies, task), as_json or output == Format.JSON
        )


@app.command()
def run(
    file: File,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The run's folder, by default a new one in runs/. The same one again resumes."
        ),
    ] = None,
    changes: Changes = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Runs the whole job in this process, without Ray.")
    ] = False,
) -> None:
    """Runs a manifest on this machine."""
    with explained(file):
        from rljob_cli import api, manifests

        job = manifests.load(file, changes or [])
        status = api.run_here(job, file.absolute().parent, output, in_process)
    if status["phase"] == "Suspended":
        raise typer.Exit(INTERRUPTED)


@app.command()
def submit(
    file: File,
    changes: Changes = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Starts a manifest on a cluster, with the local files that it names."""
    with explained(file):
        from rljob_cli import manifests

        job = manifests.load(file, changes or [])
        from rljob_cli import cluster, submission

        submission.submit(job, file, cluster.KubeClient(kubeconfig, context, manifests.namespace_of(job, namespace)))


@app.command()
def doctor(
    file: Annotated[Path | None, typer.Argument(help="Also checks what this manifest needs.", metavar="[FILE]")] = None,
    changes: Changes = None,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Checks that a cluster has all that a job needs. It changes nothing."""
    with explained(file or "The check"):
        from rljob_cli import cluster, doctor, manifests

        job = manifests.as_job(manifests.load(file, changes or [])) if file else None
        place = cluster.KubeClient(kubeconfig, context, manifests.namespace_of(job, namespace) if job else namespace)
        if not doctor.examine(place, job, output == Format.JSON):
            raise typer.Exit(1)


@tasks.command()
def build(
    folder: Annotated[Path, typer.Argument(help="A Harbor task, or a folder of them.", metavar="DIR")],
    registry: Annotated[
        str | None, typer.Option(help="Where to push them, such as registry.example.com/team.", metavar="PREFIX")
    ] = None,
    builder: Annotated[
        str | None, typer.Option(help="By default docker, podman or buildah.", metavar="PROGRAM")
    ] = None,
    flags: Annotated[
        list[str] | None, typer.Option("--flag", help="Goes to the builder's build command.", metavar="FLAG")
    ] = None,
) -> None:
    """Builds the images of tasks that have only a Dockerfile, and notes their names in the tasks' folders."""
    with explained(folder):
        from rljob_cli import task_images

        task_images.build(folder, registry, builder, flags or [])


def command_first(words: list[str]) -> list[str]:
    """As with kubectl, -n and its kind may come before the command."""
    start = 0
    while start < len(words) and words[start].partition("=")[0] in CLUSTER_OPTIONS:
        start += 1 if "=" in words[start] else 2
    return [*words[start : start + 1], *words[:start], *words[start + 1 :]]


def _start_sooner() -> None:
    # Searching the libraries for garbage, as they load and again at the exit, would take a fifth of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from rljob_api.base import Record

    # Reading the status' descriptions out of its source would take a tenth, and no command shows them.
    Record.model_config["use_attribute_docstrings"] = False


def main() -> None:
    _start_sooner()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may know fewer characters than the data has.
    app(command_first(sys.argv[1:]))
