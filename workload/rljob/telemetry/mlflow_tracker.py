"""An MLflow server, through its REST API. MLflow's own client would hold back protobuf and other packages."""

import os
import re
import ssl
from typing import Any

import httpx
from rljob_api.reasons import Reason

from rljob.telemetry.flatten import leaves
from rljob.telemetry.tracker import TrackedRun, TrackedStep, TrackerError
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec.tracking import MLflow
from rljob_api.status import Phase, now

ID_TAG, EDITED, UNSET = "rljob.id", "edited.", "(unset)"
MOST_METRICS, MOST_PARAMETERS, LONGEST_NAME, LONGEST_VALUE = 1000, 100, 250, 500


def address(settings: MLflow) -> str:
    if not (uri := settings.uri or os.environ.get("MLFLOW_TRACKING_URI", "")).startswith(("http://", "https://")):
        raise Refusal(
            Reason.INVALID_SPEC,
            "spec.tracking.mlflow needs a server's http or https address, in uri or MLFLOW_TRACKING_URI.",
        )
    return uri.rstrip("/")


class MLflowTracker:
    def __init__(self, run: TrackedRun, settings: MLflow) -> None:
        self._run, self._experiment = run, settings.experiment
        user, password, token, certificate = (
            os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("USERNAME", "PASSWORD", "TOKEN", "SERVER_CERT_PATH")
        )
        self._client = httpx.Client(
            base_url=f"{address(settings)}/api/2.0/mlflow/",
            auth=(user, password) if user and password else None,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            verify=ssl.create_default_context(cafile=certificate) if certificate else True,
            timeout=30,
        )

    def open(self) -> int:
        run = self._find_or_make(self._experiment_id())
        self._id, data = run["info"]["run_id"], run.get("data", {})
        self._post("runs/update", run_id=self._id, status="RUNNING")
        self._log_spec(data)
        return max((int(each.get("step", 0)) for each in data.get("metrics", [])), default=-1)

    def log(self, step: TrackedStep) -> None:
        when = {"step": step.number, "timestamp": int(step.time.timestamp() * 1000)}
        metrics = [{"key": name[:LONGEST_NAME], "value": value, **when} for name, value in step.figures.items()]
        self._in_batches("metrics", metrics, MOST_METRICS)

    def close(self, phase: Phase) -> None:
        status = {Phase.SUCCEEDED: "FINISHED", Phase.SUSPENDED: "KILLED"}.get(phase, "FAILED")
        self._post("runs/update", run_id=self._id, status=status, end_time=int(now().timestamp() * 1000))

    def _log_spec(self, data: Json) -> None:
        """MLflow lets no parameter change, so the present value of one that was edited goes into a tag."""
        spec = self._run.spec
        given = {
            re.sub(r"[^-\w.]", "_", name)[:LONGEST_NAME]: str(value)[:LONGEST_VALUE]
            for name, value in leaves(spec, ".")
        }
        known = {parameter["key"]: parameter.get("value", "") for parameter in data.get("params", [])}
        new = [{"key": name, "value": value} for name, value in given.items() if name not in known]
        self._in_batches("params", new, MOST_PARAMETERS)
        tagged = {tag["key"] for tag in data.get("tags", [])}
        tags = []
        for name, first in known.items():
            key = f"{EDITED}{name}"[:LONGEST_NAME]
            value = given.get(name, UNSET)
            is_ours = name.partition(".")[0] in spec
            if is_ours and (value != first or key in tagged):  # An edit may have been taken back.
                tags.append({"key": key, "value": value})
        self._in_batches("tags", tags, MOST_PARAMETERS)

    def _experiment_id(self) -> str:
        answer = self._client.get("experiments/get-by-name", params={"experiment_name": self._experiment})
        found = (
            self._post("experiments/create", name=self._experiment)
            if answer.status_code == 404
            else _body(answer)["experiment"]
        )
        return str(found["experiment_id"])

    def _find_or_make(self, experiment: str) -> Json:
        found = self._post("runs/search", experiment_ids=[experiment], filter=f"tags.`{ID_TAG}` = '{self._run.id}'")
        if not found.get("runs"):
            tags = [{"key": ID_TAG, "value": self._run.id}, {"key": "rljob.folder", "value": self._run.folder.uri}]
            started = int(now().timestamp() * 1000)
            made = self._post(
                "runs/create", experiment_id=experiment, run_name=self._run.record.name, start_time=started, tags=tags
            )
            found = {"runs": [made["run"]]}
        run: Json = found["runs"][0]
        return run

    def _in_batches(self, kind: str, items: list[Json], most: int) -> None:
        for start in range(0, len(items), most):
            self._post("runs/log-batch", run_id=self._id, **{kind: items[start : start + most]})

    def _post(self, path: str, **body: Any) -> Json:
        return _body(self._client.post(path, json=body))


def _body(answer: httpx.Response) -> Json:
    if not answer.is_success:
        code = re.search(r'"error_code": ?"(\w+)"', answer.text)
        raise TrackerError(f"it answers HTTP {answer.status_code} {code[1] if code else answer.reason_phrase}")
    body: Json = answer.json()
    return body
