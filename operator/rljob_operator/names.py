"""The names and labels of a job's children.

They include the job's UID or its start, so they do not collide with those of a deleted job of the same name. The claim
of a fixed `storage.folder` is the exception, and is named in `resources.launch`.
"""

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
# The nodes that a pod's affinity excludes because they have failed the job, separated by commas.
AVOIDED_NODES_ANNOTATION = f"{GROUP}/avoided-nodes"
KUEUE_PREFIX = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE_PREFIX}queue-name"
# If a child had one of these labels or annotations, a tool would treat it as its own, and prune it or queue it.
NOT_INHERITED = re.compile(
    rf"({re.escape(GROUP)}/(?!sweep$)|ray\.io/cluster$|app\.kubernetes\.io/managed-by$|([^/]*\.)?"
    r"(kueue\.x-k8s\.io|kubectl\.kubernetes\.io|applyset\.kubernetes\.io|argoproj\.io|helm\.sh|fluxcd\.io|k14s\.io"
    r"|config\.k8s\.io|configsync\.gke\.io|configmanagement\.gke\.io|cattle\.io|zalando\.org)/)"
)
# Argo CD may track objects by this label, and prunes those that have the label and no owner.
TRACKING_LABEL = "app.kubernetes.io/instance"


def inheritable(owner: Json, part: str) -> dict[str, str]:
    """Returns the labels or annotations of a job or sweep that its children inherit. `part` says which of the two."""
    return {name: value for name, value in owner["metadata"].get(part, {}).items() if not NOT_INHERITED.match(name)}


def queue_labels(owner: Json) -> dict[str, str]:
    """Returns the Kueue labels of a job or sweep, such as its queue and its priority class."""
    return {name: value for name, value in owner["metadata"].get("labels", {}).items() if name.startswith(KUEUE_PREFIX)}


@dataclass(frozen=True)
class JobRef:
    """Identifies a job, and derives the names and metadata of its children."""

    namespace: str
    name: str
    uid: str
    inheritable_labels: Mapping[str, str] = field(default_factory=dict, compare=False)
    inheritable_annotations: Mapping[str, str] = field(default_factory=dict, compare=False)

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

    def inherited_metadata(self, *, outlives_job: bool = False) -> Json:
        """Returns the labels and annotations that a child inherits from the job."""
        labels = dict(self.inheritable_labels)
        if outlives_job:
            labels.pop(TRACKING_LABEL, None)
        return {"labels": labels, "annotations": dict(self.inheritable_annotations)}

    def edition_in(self, name: str) -> str | None:
        """Returns the spec edition in the name of one of this job's ConfigMaps or NetworkPolicies, if it has one."""
        match = re.fullmatch(rf"{re.escape(self.name_of(''))}(?:launch|in|out)-([0-9a-f]{{8}})(-\w+)?", name)
        return match[1] if match else None

    def name_of(self, role: str, attempt: int | None = None) -> str:
        """Returns a child's name: a DNS-1035 label that is short enough for KubeRay to add its suffixes."""
        name = self.name.replace(".", "-")
        name = name if name[0].isalpha() else f"job-{name}"
        return f"{name[:24].rstrip('-')}-{self.uid[:8]}-{role}" + ("" if attempt is None else f"-{attempt}")

    @property
    def folder(self) -> str:
        """The default name of the run folder."""
        return f"{self.name[:200]}-{self.uid}"

    def labels(self, role: str, attempt: int | None = None) -> dict[str, str]:
        """Returns the labels that identify a child's job, role and attempt."""
        labels = {JOB_LABEL: re.sub(r"[-.]+$", "", self.name[:63]), JOB_UID_LABEL: self.uid, ROLE_LABEL: role}
        return labels if attempt is None else labels | {ATTEMPT_LABEL: str(attempt)}

    def metadata(self, role: str, attempt: int | None = None) -> Json:
        """Returns the name, namespace, labels and owner of the job's one child with this role and attempt."""
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid, "controller": True}
        return {
            "name": self.name_of(role, attempt),
            "namespace": self.namespace,
            "labels": self.labels(role, attempt),
            "ownerReferences": [owner],
        }
