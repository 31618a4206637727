"""The record of a stored run, which outlives its job. It is an annotation on the job's own claim, or on a ConfigMap."""

from datetime import datetime
from typing import Literal, Self

from rljob_api import GROUP
from rljob_api.base import Json, Record
from rljob_api.launch import Launch
from rljob_api.status import Phase

RUN_ANNOTATION = RUN_LABEL = f"{GROUP}/run"
HOLDER_KINDS = ("PersistentVolumeClaim", "ConfigMap")


class KeptRun(Record):
    version: Literal[1] = 1
    uid: str
    """Of the last job that ran in it."""
    launch: Launch
    """Where it is. The spec is left out."""
    created: datetime
    phase: Phase
    """The job's, when the operator last saw it. So are the next two."""
    saved_step: int | None = None
    exported: bool = False
    reader: Json
    """A pod that can read the run's folder."""

    @classmethod
    def on(cls, holder: Json) -> Self | None:
        try:
            return cls.model_validate_json(holder["metadata"].get("annotations", {}).get(RUN_ANNOTATION, ""))
        except ValueError:
            return None

    @property
    def name(self) -> str:
        return self.launch.name

    @property
    def id(self) -> str:
        """Tells it from other runs of the same name."""
        return f"{self.name}-{self.uid[:8]}"

    def offer(self) -> str:
        """What to tell the owner of a new job with the same name."""
        saved = f", saved at step {self.saved_step}" if self.saved_step else ""
        return (
            f"An earlier job of this name left a run in {self.launch.uri}{saved}. This job does not go on from it. "
            f"To do so, set spec.from: {{job: {self.id}, resume: true}}. See: rljob runs"
        )


def newest_first(holders: list[Json]) -> list[tuple[KeptRun, Json]]:
    """Each run with the object that holds its record. One that is being deleted is left out."""
    staying = (holder for holder in holders if "deletionTimestamp" not in holder["metadata"])
    found = [(run, holder) for holder in staying if (run := KeptRun.on(holder))]
    return sorted(found, key=lambda pair: pair[0].created, reverse=True)
