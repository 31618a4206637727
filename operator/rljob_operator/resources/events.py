"""Builds Kubernetes Event objects."""

import hashlib
from datetime import datetime

from rljob_api import API_VERSION, GROUP, KIND
from rljob_api.base import Json
from rljob_api.status import RLJobStatus
from rljob_operator.names import JobRef
from rljob_operator.reconcile.events import JobEvent


def build_event(job: JobRef, status: RLJobStatus, job_event: JobEvent, now: datetime) -> Json:
    """Builds the Event object for `job_event`.

    Its name is a hash of the attempt, the step and the reason. So a cause that comes and goes while the job is stuck
    is recorded only once.
    """
    attempt = status.attempt.number if status.attempt else None
    identity = f"{job.uid}/{attempt}/{status.step}/{status.finished}/{job_event.reason}/{job_event.subject}"
    name = job.name_of(hashlib.sha256(identity.encode()).hexdigest()[:16])
    timestamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": job.namespace},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "namespace": job.namespace,
            "name": job.name,
            "uid": job.uid,
        },
        "type": "Warning" if job_event.warning else "Normal",
        "reason": job_event.reason,
        "message": job_event.message,
        "source": {"component": "rljob-operator"},
        "reportingComponent": f"{GROUP}/operator",
        "firstTimestamp": timestamp,
        "lastTimestamp": timestamp,
        "count": 1,
    }
