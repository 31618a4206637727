"""Names and labels. They carry the job's UID, so a job that is deleted and made again shares nothing with the old."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rljob_api import API_VERSION, GROUP, KIND
from rljob_api.base import Json
from rljob_api.launch import JOB_UID_LABEL, ROLE_LABEL

JOB_LABEL = f"{GROUP}/job"
ATTEMPT_LABEL = f"{GROUP}/attempt"
EDITION_LABEL = f"{GROUP}/edition"
SWEEP_LABEL = f"{GROUP}/sweep"
KUEUE = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE}queue-name"
# A copy of one of these would have a tool take the child for an object of its own, and prune it or queue it.
NOT_INHERITED = re.compile(
    rf"({re.escape(GROUP)}/(?!sweep$)|ray\.io/cluster$|app\.kubernetes\.io/managed-by$|([^/]*\.)?"
    r"(kueue\.x-k8s\.io|kubectl\.kubernetes\.io|applyset\.kubernetes\.io|argoproj\.io|helm\.sh|fluxcd\.io|k14s\.io"
    r"|config\.k8s\.io|configsync\.gke\.io|configmanagement\.gke\.io|cattle\.io|zalando\.org)/)"
)
# Argo CD may track by this label, and prunes what has it and no owner.
TRACKING_LABEL = "app.kubernetes.io/instance"


def inheritable(owner: Json, part: str) -> dict[str, str]:
    """Those of its labels or annotations that its children get."""
    return {name: value for name, value in owner["metadata"].get(part, {}).items() if not NOT_INHERITED.match(name)}


def queue_labels(owner: Json) -> dict[str, str]:
    """Kueue's, such as the queue and the priority class."""
    return {name: value for name, value in owner["metadata"].get("labels", {}).items() if name.startswith(KUEUE)}


@dataclass(frozen=True)
class JobRef:
    namespace: str
    name: str
    uid: str
    own_labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    own_annotations: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, job: Json) -> Self:
        metadata = job["metadata"]
        return cls(
            metadata["namespace"],
            metadata["name"],
            metadata["uid"],
            inheritable(job, "labels"),
            inheritable(job, "annotations"),
        )

    def inherited(self, lasting: bool = False) -> Json:
        """The job's labels and annotations, for a child. A `lasting` one may outlive the job."""
        labels = {name: value for name, value in self.own_labels.items() if not (lasting and name == TRACKING_LABEL)}
        return {"labels": labels, "annotations": dict(self.own_annotations)}

    def edition_in(self, name: str) -> str | None:
        """Of the spec that a ConfigMap or NetworkPolicy of this name was made for, if it was for one."""
        match = re.fullmatch(rf"{re.escape(self.name_of(''))}(?:launch|in|out)-([0-9a-f]{{8}})(-\w+)?", name)
        return match[1] if match else None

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
