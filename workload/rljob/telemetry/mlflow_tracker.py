"""Logs a run to an MLflow server through its REST API.

MLflow's own client is not used, because it would pin protobuf and other packages to older versions.
"""

import os
import re
import ssl
from typing import Any

import httpx

from rljob.telemetry.flatten import leaves
from rljob.telemetry.tracker import TrackedRun, TrackedStep, TrackerError
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec.tracking import MLflowSpec
from rljob_api.status import Phase, now

# The tag by which a later attempt finds the MLflow run again.
RUN_ID_TAG = "rljob.id"
EDITED_TAG_PREFIX = "edited."
UNSET_VALUE = "(unset)"
# The limits of MLflow's API.
MAX_METRICS_PER_BATCH = 1000
MAX_PARAMS_PER_BATCH = 100
MAX_NAME_LENGTH = 250
MAX_VALUE_LENGTH = 500


def server_uri(settings: MLflowSpec) -> str:
    """Returns the server's URI from the spec or MLFLOW_TRACKING_URI, and refuses one that is not HTTP or HTTPS."""
    uri = settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    if not uri.startswith(("http://", "https://")):
        raise Refusal(
            Reason.INVALID_SPEC,
            "spec.tracking.mlflow needs a server's http or https address, in uri or MLFLOW_TRACKING_URI.",
        )
    return uri.rstrip("/")


class MLflowTracker:
    """A `Tracker` that logs all attempts of a run to one MLflow run."""

    def __init__(self, run: TrackedRun, settings: MLflowSpec) -> None:
        self._run = run
        self._experiment_name = settings.experiment
        user = os.environ.get("MLFLOW_TRACKING_USERNAME")
        password = os.environ.get("MLFLOW_TRACKING_PASSWORD")
        token = os.environ.get("MLFLOW_TRACKING_TOKEN")
        certificate = os.environ.get("MLFLOW_TRACKING_SERVER_CERT_PATH")
        self._client = httpx.Client(
            base_url=f"{server_uri(settings)}/api/2.0/mlflow/",
            auth=(user, password) if user and password else None,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=ssl.create_default_context(cafile=certificate) if certificate else True,
            timeout=30,
        )

    def open(self) -> int:
        mlflow_run = self._find_or_create_run(self._experiment_id())
        self._mlflow_run_id = mlflow_run["info"]["run_id"]
        run_data = mlflow_run.get("data", {})
        self._post("runs/update", run_id=self._mlflow_run_id, status="RUNNING")
        self._log_spec(run_data)
        return max((int(metric.get("step", 0)) for metric in run_data.get("metrics", [])), default=-1)

    def log(self, step: TrackedStep) -> None:
        timestamp = int(step.time.timestamp() * 1000)
        metrics = [
            {"key": name[:MAX_NAME_LENGTH], "value": value, "step": step.number, "timestamp": timestamp}
            for name, value in step.metrics.items()
        ]
        self._log_in_batches("metrics", metrics, MAX_METRICS_PER_BATCH)

    def close(self, phase: Phase) -> None:
        status = {Phase.SUCCEEDED: "FINISHED", Phase.SUSPENDED: "KILLED"}.get(phase, "FAILED")
        self._post("runs/update", run_id=self._mlflow_run_id, status=status, end_time=int(now().timestamp() * 1000))

    def _log_spec(self, run_data: Json) -> None:
        """Logs the spec's fields as params. A param is immutable, so an edited field's value goes into a tag."""
        spec = self._run.spec
        current = {
            re.sub(r"[^-\w.]", "_", name)[:MAX_NAME_LENGTH]: str(value)[:MAX_VALUE_LENGTH]
            for name, value in leaves(spec, ".")
        }
        logged = {param["key"]: param.get("value", "") for param in run_data.get("params", [])}
        new_params = [{"key": name, "value": value} for name, value in current.items() if name not in logged]
        self._log_in_batches("params", new_params, MAX_PARAMS_PER_BATCH)
        existing_tags = {tag["key"] for tag in run_data.get("tags", [])}
        tags = []
        for name, logged_value in logged.items():
            key = f"{EDITED_TAG_PREFIX}{name}"[:MAX_NAME_LENGTH]
            value = current.get(name, UNSET_VALUE)
            is_spec_field = name.partition(".")[0] in spec
            # An existing tag is always updated, because its edit may have been reverted.
            if is_spec_field and (value != logged_value or key in existing_tags):
                tags.append({"key": key, "value": value})
        self._log_in_batches("tags", tags, MAX_PARAMS_PER_BATCH)

    def _experiment_id(self) -> str:
        """Returns the experiment's ID, and creates the experiment if it does not exist."""
        response = self._client.get("experiments/get-by-name", params={"experiment_name": self._experiment_name})
        if response.status_code == 404:
            experiment = self._post("experiments/create", name=self._experiment_name)
        else:
            experiment = _json_body(response)["experiment"]
        return str(experiment["experiment_id"])

    def _find_or_create_run(self, experiment_id: str) -> Json:
        query = f"tags.`{RUN_ID_TAG}` = '{self._run.id}'"
        matches: list[Json] | None = self._post("runs/search", experiment_ids=[experiment_id], filter=query).get("runs")
        if matches:
            return matches[0]
        created: Json = self._post(
            "runs/create",
            experiment_id=experiment_id,
            run_name=self._run.record.name,
            start_time=int(now().timestamp() * 1000),
            tags=[{"key": RUN_ID_TAG, "value": self._run.id}, {"key": "rljob.folder", "value": self._run.folder.uri}],
        )["run"]
        return created

    def _log_in_batches(self, kind: str, entries: list[Json], batch_size: int) -> None:
        for start in range(0, len(entries), batch_size):
            self._post("runs/log-batch", run_id=self._mlflow_run_id, **{kind: entries[start : start + batch_size]})

    def _post(self, path: str, **body: Any) -> Json:
        return _json_body(self._client.post(path, json=body))


def _json_body(response: httpx.Response) -> Json:
    """Returns a successful response's JSON. Otherwise raises an error that has only the status and the error code."""
    if not response.is_success:
        match = re.search(r'"error_code": ?"(\w+)"', response.text)
        code = match[1] if match else response.reason_phrase
        raise TrackerError(f"it answers HTTP {response.status_code} {code}")
    body: Json = response.json()
    return body
