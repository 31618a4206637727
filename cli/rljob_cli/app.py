"""The `rljob` application, and its commands that create, check and start jobs. The others are in `job_commands`.

A command imports what it needs only when it is called, so that the other commands start quickly.
The commands' docstrings are their `--help` texts.
"""

import atexit
import enum
import gc
import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from rljob_cli import job_commands
from rljob_cli.options import (
    CLUSTER_OPTIONS,
    EXIT_INTERRUPTED,
    ContextOption,
    FormatOption,
    KubeconfigOption,
    ManifestArgument,
    NamespaceOption,
    OutputFormat,
    SetOption,
    exit_on_error,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(job_commands.app)
tasks_app = typer.Typer(no_args_is_help=True, help="Prepares the tasks of an agent environment.")
app.add_typer(tasks_app, name="tasks")


class StarterKind(enum.StrEnum):
    """The starter jobs that `rljob init` can write. Each is a folder in `starters/`."""

    DATASET = "dataset"
    TEXT = "text"


def _show_version(requested: bool) -> None:
    if requested:
        from importlib import metadata

        print(metadata.version("rljob"))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Prints the version.")] = False,
) -> None:
    """Reinforcement learning from one manifest, on this machine or on Kubernetes."""


@app.command()
def init(
    folder: Annotated[
        Path, typer.Argument(help="The folder to write to. The job is named after it.", metavar="DIR")
    ] = Path(),
    kind: Annotated[
        StarterKind, typer.Option(help="A dataset with a reward function, or a multi-turn text environment.")
    ] = StarterKind.DATASET,
) -> None:
    """Writes a small starter job that runs unchanged: a manifest, with its code and data."""
    with exit_on_error(folder):
        from rljob_cli import starters

        starters.write(kind, folder)


@app.command()
def check(
    file: ManifestArgument,
    changes: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    output: FormatOption = OutputFormat.TEXT,
    solutions: Annotated[
        bool, typer.Option("--solutions", help="Runs each agent task's tests with and without its solution.")
    ] = False,
) -> None:
    """Checks a manifest, its model, data and code, and shows what the model will see."""
    with exit_on_error(file):
        from rljob_cli import api, manifests

        job = manifests.load(file, changes or [])
        api.require_training_libraries()
        from rljob_cli import check_command

        check_command.check(manifests.as_job(job), file, as_json or output == OutputFormat.JSON, solutions)


@app.command()
def score(
    file: ManifestArgument,
    reply: Annotated[str | None, typer.Option(metavar="TEXT", help="A single reply to score.")] = None,
    replies: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSONL file of replies, with reply and task on each line.")
    ] = None,
    environment: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment to use. Required if the manifest has several.")
    ] = None,
    task: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The task's index in the dataset. Defaults to 0.")
    ] = None,
    changes: SetOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    output: FormatOption = OutputFormat.TEXT,
) -> None:
    """Scores replies with a dataset's rewards, as a run would."""
    with exit_on_error(file):
        from rljob_cli import api, manifests

        job = manifests.as_job(manifests.load(file, changes or []))
        api.require_training_libraries()
        from rljob_cli import score_command

        given_replies = score_command.read_replies(reply, replies, task)
        score_command.score(job, file, environment, given_replies, as_json or output == OutputFormat.JSON)


@app.command()
def run(
    file: ManifestArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The run folder. Defaults to a new one in runs/. A run that is already there is resumed.",
        ),
    ] = None,
    changes: SetOption = None,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Runs the whole job in this process, without Ray.")
    ] = False,
) -> None:
    """Runs a manifest on this machine."""
    with exit_on_error(file):
        from rljob_cli import api, manifests

        job = manifests.load(file, changes or [])
        status = api.run_locally(job, file.absolute().parent, output, in_process)
    if status["phase"] == "Suspended":
        raise typer.Exit(EXIT_INTERRUPTED)


@app.command()
def submit(
    file: ManifestArgument,
    changes: SetOption = None,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Starts a manifest on a cluster, and uploads the local files that it refers to."""
    with exit_on_error(file):
        from rljob_cli import manifests

        job = manifests.load(file, changes or [])
        from rljob_cli import cluster, submission

        client = cluster.KubeClient(kubeconfig, context, manifests.resolve_namespace(job, namespace))
        submission.submit(job, file, client)


@app.command()
def doctor(
    file: Annotated[
        Path | None, typer.Argument(help="A manifest whose requirements are checked too.", metavar="[FILE]")
    ] = None,
    changes: SetOption = None,
    output: FormatOption = OutputFormat.TEXT,
    namespace: NamespaceOption = None,
    context: ContextOption = None,
    kubeconfig: KubeconfigOption = None,
) -> None:
    """Checks that a cluster has everything that a job needs, without changing anything."""
    with exit_on_error(file or "The check"):
        from rljob_cli import cluster, manifests
        from rljob_cli.doctor.command import run_checks

        job = manifests.as_job(manifests.load(file, changes or [])) if file else None
        if job:
            namespace = manifests.resolve_namespace(job, namespace)
        client = cluster.KubeClient(kubeconfig, context, namespace)
        if not run_checks(client, job, as_json=output == OutputFormat.JSON):
            raise typer.Exit(1)


@tasks_app.command()
def build(
    folder: Annotated[Path, typer.Argument(help="A Harbor task, or a folder of tasks.", metavar="DIR")],
    registry: Annotated[
        str | None, typer.Option(help="Where to push the images, such as registry.example.com/team.", metavar="PREFIX")
    ] = None,
    builder: Annotated[
        str | None, typer.Option(help="The image builder. Defaults to docker, podman or buildah.", metavar="PROGRAM")
    ] = None,
    flags: Annotated[
        list[str] | None,
        typer.Option("--flag", help="An extra argument for the build command. Can be repeated.", metavar="FLAG"),
    ] = None,
) -> None:
    """Builds the images of tasks that have only a Dockerfile, and records their names in the tasks' folders."""
    with exit_on_error(folder):
        from rljob_cli import task_images

        task_images.build(folder, registry, builder, flags or [])


def move_command_first(arguments: list[str]) -> list[str]:
    """Moves the command in front of any -n, --context and --kubeconfig options, which kubectl allows to come first."""
    index = 0
    while index < len(arguments) and arguments[index].partition("=")[0] in CLUSTER_OPTIONS:
        index += 1 if "=" in arguments[index] else 2
    return [*arguments[index : index + 1], *arguments[:index], *arguments[index + 1 :]]


def _reduce_startup_time() -> None:
    # Garbage collection during imports and again at exit would take a fifth of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from rljob_api.base import ApiModel

    # Parsing the status fields' descriptions from their source would take another tenth, and no command shows them.
    ApiModel.model_config["use_attribute_docstrings"] = False


def main() -> None:
    """The entry point of `rljob` and `kubectl-rljob`."""
    _reduce_startup_time()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack characters of the data.
    app(move_command_first(sys.argv[1:]))
