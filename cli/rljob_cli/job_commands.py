"""The commands for a job that exists, in a cluster or in a run's folder."""

import contextlib
import enum
from pathlib import Path
from typing import Annotated

import typer

from rljob_cli.jobs import find
from rljob_cli.options import Context, Format, JobName, Kubeconfig, Namespace, Output, explained

app = typer.Typer(rich_help_panel="For a job that exists")


class Split(enum.StrEnum):
    TRAIN = "train"
    EVAL = "eval"


@app.command()
def status(
    job: JobName,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Shows where a job stands: its reward, time left, pods, attempts and checkpoints."""
    with explained(job):
        from rljob_cli.jobs import summary

        summary.show(find(job, kubeconfig, context, namespace).overview(), output == Format.JSON)


@app.command()
def watch(
    job: JobName,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Follows a job to its end. Exits with 0 only if it succeeds."""
    with explained(job):
        from rljob_cli.jobs import watching

        watching.watch(find(job, kubeconfig, context, namespace), output == Format.JSON)


@app.command()
def logs(
    job: JobName,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="By default the newest.")] = None,
    preflight: Annotated[bool, typer.Option("--preflight", help="The preflight's, and not the driver's.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Goes on, through later attempts too.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the last lines.")] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Prints a driver's log, which has every worker's output."""
    with explained(job):
        from rljob_cli.jobs import logs

        logs.show(find(job, kubeconfig, context, namespace), logs.LogOptions(attempt, preflight, follow, tail))


@app.command()
def episodes(
    job: JobName,
    step: Annotated[str | None, typer.Option(metavar="N|A-B", help="Of one step, or of a range.")] = None,
    split: Annotated[Split | None, typer.Option(help="Of training, or of evaluations.")] = None,
    environment: Annotated[str | None, typer.Option(metavar="NAME", help="Of one environment.")] = None,
    stop_reason: Annotated[str | None, typer.Option(metavar="REASON", help="That ended so.")] = None,
    min_reward: Annotated[float | None, typer.Option(metavar="X", help="With at least this reward.")] = None,
    max_reward: Annotated[float | None, typer.Option(metavar="X", help="With at most this reward.")] = None,
    part: Annotated[
        str | None,
        typer.Option("--part", "--label", metavar="LABEL", help="With this part, which the two above then bound."),
    ] = None,
    faults: Annotated[bool, typer.Option("--faults", help="That got no reward.")] = False,
    contains: Annotated[str | None, typer.Option(metavar="TEXT", help="With this in a message or error.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="How many; 0 for all.")] = 5,
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Prints episodes, those of the newest step first."""
    with explained(job):
        from rljob_cli.jobs import episodes

        steps = episodes.steps_in(step)
        wanted = episodes.Filter(steps, split, environment, stop_reason, min_reward, max_reward, faults, contains, part)
        with find(job, kubeconfig, context, namespace).stored() as run:
            episodes.show(run, wanted, limit, output == Format.JSON)


@app.command()
def report(
    names: Annotated[
        list[str], typer.Argument(help="Jobs, runs' folders, or folders of those; here or in S3.", metavar="RUN...")
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Writes one HTML page with the curves and episodes of one run or several."""
    with explained("The report"), contextlib.ExitStack() as stack:
        from rljob_cli.jobs import runs as stored
        from rljob_cli.report import page

        page.write(stored.among(names, kubeconfig, context, namespace, stack), output)


@app.command()
def download(
    job: JobName,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="By default runs/NAME.")] = None,
    with_episodes: Annotated[bool, typer.Option("--episodes/--no-episodes", help="The episode files too.")] = True,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="latest|best|STEP", help="That checkpoint too.", show_default=False)
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Copies a run's trained model, metrics, logs and episodes here. The same command again goes on."""
    with explained(job):
        from rljob_cli.jobs import download

        with find(job, kubeconfig, context, namespace).stored() as run:
            download.copy(run, output or Path("runs", run.name), with_episodes, checkpoint)


@app.command()
def suspend(
    job: JobName,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Until it has saved and stopped.")] = True,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Saves after the current step, and frees all that the job holds."""
    with explained(job):
        from rljob_cli.jobs import watching

        (found := find(job, kubeconfig, context, namespace)).suspend()
        watching.await_suspension(found, wait)


@app.command()
def resume(
    job: JobName,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Goes on with a suspended job, from its newest checkpoint."""
    with explained(job):
        find(job, kubeconfig, context, namespace).resume()


@app.command()
def runs(
    output: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Lists the runs that are stored in a namespace, also those whose job is gone."""
    with explained("The list"):
        from rljob_cli.cluster import KubeClient
        from rljob_cli.jobs import listing

        listing.show(KubeClient(kubeconfig, context, namespace), output == Format.JSON)


@app.command()
def delete(
    job: JobName,
    with_data: Annotated[
        bool, typer.Option("--with-data", help="Its run too: checkpoints, the trained model, metrics and episodes.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Deletes a job, or rlsweep/NAME. Its run stays, unless you ask for that too."""
    with explained(job):
        from rljob_cli.cluster import KubeClient
        from rljob_cli.jobs import deletion

        deletion.delete(KubeClient(kubeconfig, context, namespace), job, with_data)
