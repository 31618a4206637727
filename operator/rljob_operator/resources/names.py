"""Names and labels. They carry the job's UID, so a job that is deleted and made again shares nothing with the old."""

import re
from dataclasses import dataclass
from typing import Self

from rljob_api import API_VERSION, GROUP, KIND
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL

JOB_LABEL = f"{GROUP}/job"
ATTEMPT_LABEL = f"{GROUP}/attempt"
EDITION_LABEL = f"{GROUP}/edition"
KUEUE = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE}queue-name"


def queue_labels(owner: Json) -> dict[str, str]:
    """Kueue's, such as the queue and the priority class."""
    return {name: value for name, value in owner["metadata"].get("labels", {}).items() if name.startswith(KUEUE)}


@dataclass(frozen=True)
class JobRef:
    namespace: str
    name: str
    uid: str

    @classmethod
    def of(cls, job: Json) -> Self:
        metadata = job["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"])

    def name_of(self, role: str, attempt: int | None = None) -> str:
        """A DNS-1035 label that leaves room for KubeRay's suffixes."""
        name = self.name.replace(".", "-")
        name = name if name[0].isalpha() else f"job-{name}"
        return f"{name[:24].rstrip('-')}-{self.uid[:8]}-{role}" + ("" if attempt is None else f"-{attempt}")

    @property
    def folder(self) -> str:
        return f"{self.name[:200]}-{self.uid}"

    def labels(self, role: str, attempt: int | None = None) -> dict[str, str]:
        labels = {JOB_LABEL: re.sub(r"[-.]+$", "", self.name[:63]), JOB_UID_LABEL: self.uid, ROLE_LABEL: role}
        return labels if attempt is None else labels | {ATTEMPT_LABEL: str(attempt)}

    def metadata(self, role: str, attempt: int | None = None) -> Json:
        """For the one child of this job that has that role in that attempt."""
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid, "controller": True}
        return {
            "name": self.name_of(role, attempt),
            "namespace": self.namespace,
            "labels": self.labels(role, attempt),
            "ownerReferences": [owner],
        }
