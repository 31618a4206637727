"""The record of a stored run, which outlives the run's job.

The record is an annotation on its holder: the PersistentVolumeClaim that was created for the job, or a ConfigMap.
"""

from datetime import datetime
from typing import Literal, Self

from rljob_api import GROUP
from rljob_api.base import ApiModel, Json
from rljob_api.launch import Launch
from rljob_api.status import Phase

RUN_ANNOTATION = f"{GROUP}/run"
RUN_LABEL = RUN_ANNOTATION
HOLDER_KINDS = ("PersistentVolumeClaim", "ConfigMap")


class StoredRun(ApiModel):
    """The location and last known state of a stored run."""

    version: Literal[1] = 1
    uid: str
    """The UID of the last job that used the run folder."""
    launch: Launch
    """A launch that says only where the run is stored. Its spec is empty."""
    created: datetime
    phase: Phase
    """The job's phase when the operator last observed it. `saved_step` and `exported` date from the same time."""
    saved_step: int | None = None
    exported: bool = False
    reader: Json
    """The manifest of a pod that can read the run folder."""

    @classmethod
    def from_holder(cls, holder: Json) -> Self | None:
        """Reads the record from a claim's or ConfigMap's annotation. Returns None if it is missing or invalid."""
        try:
            return cls.model_validate_json(holder["metadata"].get("annotations", {}).get(RUN_ANNOTATION, ""))
        except ValueError:
            return None

    @property
    def name(self) -> str:
        return self.launch.name

    @property
    def id(self) -> str:
        """An identifier that distinguishes this run from others with the same name."""
        return f"{self.name}-{self.uid[:8]}"

    def resume_hint(self) -> str:
        """Returns a notice for a new job with the same name, which explains how to resume this run."""
        saved = f", saved at step {self.saved_step}" if self.saved_step else ""
        return (
            f"An earlier job of this name left a run in {self.launch.uri}{saved}. This job does not resume it. "
            f"To do so, set spec.from: {{job: {self.id}, resume: true}}. See: rljob runs"
        )


def newest_first(holders: list[Json]) -> list[tuple[StoredRun, Json]]:
    """Returns each recorded run with its holder, newest first. Holders that are being deleted are skipped."""
    live_holders = (holder for holder in holders if "deletionTimestamp" not in holder["metadata"])
    runs = [(run, holder) for holder in live_holders if (run := StoredRun.from_holder(holder))]
    return sorted(runs, key=lambda pair: pair[0].created, reverse=True)
