"""Attempts that are tracked, a real MLflow server, and what each tracker holds of a run."""

import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
from concurrent.futures import ProcessPoolExecutor

import httpx

from rljob_api.status import Phase
from tests.support import needs, runs
from tests.support.journals import TIMINGS, attempt, groups, save

BLOCK, HEADER = 32768, 7


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def mlflow_server(folder, port):
    def answers():
        assert server.poll() is None, (folder / "mlflow.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return client.get(f"http://127.0.0.1:{port}/health").is_success

    found = subprocess.run([needs.ROOT / "tests/rig/tools", "mlflow"], capture_output=True, text=True)
    if found.returncode:
        needs.lacking(found.stderr.strip()[-500:])
    command = [found.stdout.strip(), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with (
        (folder / "mlflow.log").open("w") as log,
        subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///mlflow.db"],
            cwd=folder,
            env=os.environ | quiet,
            stdout=log,
            stderr=log,
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/2.0/mlflow/", trust_env=False, timeout=60) as client,
    ):
        try:
            runs.until(answers, "MLflow")
            yield client
        finally:
            runs.kill_with_family(server.pid)


def in_mlflow(client, experiment, name):
    """Each of its runs, with one metric's values."""
    found = client.get("experiments/get-by-name", params={"experiment_name": experiment}).json()["experiment"]
    for run in client.post("runs/search", json={"experiment_ids": [found["experiment_id"]]}).json()["runs"]:
        asked = {"run_id": run["info"]["run_id"], "metric_key": name, "max_results": 1000}
        values = client.get("metrics/get-history", params=asked).json()["metrics"]
        yield run, sorted((each["step"], each["value"]) for each in values)


def in_tensorboard(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload().Scalars(name)
    return [(each.step, each.value) for each in events]


def in_wandb(folder, name):
    """The run's id, and one metric's values. The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    content, at, pieces, records = file.read_bytes(), HEADER, b"", []
    while at + HEADER <= len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces, at = pieces + content[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            records.append(Record.FromString(pieces))
            pieces = b""
    steps = [
        (each.history.step.num, json.loads(item.value_json))
        for each in records
        for item in each.history.item
        if name in (item.key, *item.nested_key)
    ]
    return next(each.run.run_id for each in records if each.HasField("run")), steps


def reward(step, number):
    return (step + number / 4) / 256


def run_attempt(path, number, settings, last, saved=None, end=Phase.FAILED, **changes):
    journal = attempt(path, number, tracking=settings, steps=999, **changes)
    if journal.step == 0:
        journal.record_evaluation(0, groups(0.5))
    go_on(journal, last, saved)
    journal.write_final_status(end, "Ended", "")
    journal.trackers.close(end, 300)


def go_on(journal, last, saved=None):
    for step in range(journal.step + 1, last + 1):
        figures = journal.record_evaluation(step, groups(0.75)) if step == 2 else {}
        journal.record_step(step, groups(reward(step, journal.folder.attempt)), figures, TIMINGS)
        if step == saved:
            save(journal)


def two_attempts(path, settings):
    """The first gets to step 5, and has saved step 3. Each has a process of its own, as a driver does."""
    for arguments in ((1, settings, 5, 3), (2, settings, 7, None, Phase.SUCCEEDED)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run_attempt, path, *arguments).result()
