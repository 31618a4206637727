"""Helpers for tests of experiment trackers: tracked attempts, a real MLflow server, and a reader for each tracker."""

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
from tests.support.recorders import TIMINGS, groups, save, start_attempt

# The layout of a LevelDB log, in which W&B stores an offline run.
BLOCK_BYTES = 32768
HEADER_BYTES = 7


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def mlflow_server(folder, port):
    """Runs an MLflow server on loopback, and yields an HTTP client for its REST API."""

    def is_healthy():
        assert server.poll() is None, (folder / "mlflow.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return client.get(f"http://127.0.0.1:{port}/health").is_success

    installed = subprocess.run([needs.ROOT / "tests/rig/tools", "mlflow"], capture_output=True, text=True)
    if installed.returncode:
        needs.missing(installed.stderr.strip()[-500:])
    command = [installed.stdout.strip(), "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    variables = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    with (
        (folder / "mlflow.log").open("w") as log,
        subprocess.Popen(
            [*command, "--backend-store-uri=sqlite:///mlflow.db"],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=log,
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/2.0/mlflow/", trust_env=False, timeout=60) as client,
    ):
        try:
            runs.until(is_healthy, "MLflow")
            yield client
        finally:
            runs.kill_process_tree(server.pid)


def read_mlflow(client, experiment, name):
    """Yields each run of the experiment, with the (step, value) pairs of the metric `name`."""
    description = client.get("experiments/get-by-name", params={"experiment_name": experiment}).json()["experiment"]
    for run in client.post("runs/search", json={"experiment_ids": [description["experiment_id"]]}).json()["runs"]:
        query = {"run_id": run["info"]["run_id"], "metric_key": name, "max_results": 1000}
        values = client.get("metrics/get-history", params=query).json()["metrics"]
        yield run, sorted((point["step"], point["value"]) for point in values)


def read_tensorboard(folder, name):
    """Returns the (step, value) pairs of the metric `name` in the run folder's event files."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload().Scalars(name)
    return [(event.step, event.value) for event in events]


def read_wandb(folder, name):
    """Returns the id of the folder's offline W&B run, and the (step, value) pairs of the metric `name`.

    The run's file is a LevelDB log of protocol buffers.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    content = file.read_bytes()
    offset = HEADER_BYTES
    fragments = b""
    records = []
    while offset + HEADER_BYTES <= len(content):
        if BLOCK_BYTES - offset % BLOCK_BYTES < HEADER_BYTES:
            offset += BLOCK_BYTES - offset % BLOCK_BYTES
            continue
        length = int.from_bytes(content[offset + 4 : offset + 6], "little")
        kind = content[offset + 6]
        fragments += content[offset + HEADER_BYTES : offset + HEADER_BYTES + length]
        offset += HEADER_BYTES + length
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            records.append(Record.FromString(fragments))
            fragments = b""
    steps = [
        (record.history.step.num, json.loads(metric.value_json))
        for record in records
        for metric in record.history.item
        if name in (metric.key, *metric.nested_key)
    ]
    return next(record.run.run_id for record in records if record.HasField("run")), steps


def reward(step, attempt_number):
    """Returns a reward that identifies the step and the attempt, and is exact in float32."""
    return (step + attempt_number / 4) / 256


def run_attempt(path, number, settings, last_step, saved_step=None, end=Phase.FAILED, **changes):
    """Records attempt `number` up to `last_step`, and ends it in the phase `end`. `settings` is spec.tracking."""
    recorder = start_attempt(path, number, tracking=settings, steps=999, **changes)
    if recorder.step == 0:
        recorder.record_evaluation(0, groups(0.5))
    advance_to(recorder, last_step, saved_step)
    recorder.write_final_status(end, "Ended", "")
    recorder.trackers.close(end, 300)


def advance_to(recorder, last_step, saved_step=None):
    """Records steps up to `last_step`. Step 2 is evaluated, and `saved_step` is saved."""
    for step in range(recorder.step + 1, last_step + 1):
        metrics = recorder.record_evaluation(step, groups(0.75)) if step == 2 else {}
        recorder.record_step(step, groups(reward(step, recorder.folder.attempt)), metrics, TIMINGS)
        if step == saved_step:
            save(recorder)


def two_attempts(path, settings):
    """Records an attempt that saves step 3 and fails after step 5, and then one that succeeds at step 7.

    Each runs in a separate process, as a driver does.
    """
    for arguments in ((1, settings, 5, 3), (2, settings, 7, None, Phase.SUCCEEDED)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run_attempt, path, *arguments).result()
