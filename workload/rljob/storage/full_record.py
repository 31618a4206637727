"""A run's record with what a resume needs beside the spec. run.json and every checkpoint's manifest hold one."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from rljob.storage.folder import RECORD, RunFolder, RunRecord
from rljob_api.base import Json, Record
from rljob_api.spec_secrets import without_secrets
from rljob_api.status import Resolved

# A part of the spec, such as spec.code, and the name of one of its files.
FileKey = tuple[str, str]


class InputFiles(Record):
    """The files that a run reads beside its data and its weights."""

    digests: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each part of the spec, a fingerprint of each of its files."""
    written: list[FileKey] = Field(default_factory=list)
    """Files that the run itself was seen to change. They are not compared."""
    exempt: set[FileKey] = Field(default_factory=set, exclude=True)
    """Files that are there, but do not count, such as credentials and data sets."""
    paths: dict[FileKey, Path] = Field(default_factory=dict, exclude=True)
    """Where the files are that the user's code could write to."""


class RecordedChange(Record):
    step: int
    """The last step with the old value."""
    field: str
    old: Any = None
    new: Any = None


class FullRecord(RunRecord):
    input_files: InputFiles = Field(default_factory=InputFiles)
    changes: list[RecordedChange] = Field(default_factory=list)
    """Every edit so far, oldest first."""
    scores_since: int = 0
    """The first step after the last edit of how the run is scored. Earlier scores do not compare with later ones."""
    tracking_id: str | None = None
    """What trackers know the run by."""

    @classmethod
    def of(cls, name: str, spec: Json, resolved: Resolved, input_files: InputFiles) -> Self:
        """Every record is made here, so that none holds a secret."""
        return cls(name=name, spec=without_secrets(spec), resolved=resolved, input_files=input_files)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Reads run.json, which `folder.record` has found to be a record."""
        return cls.model_validate(json.loads(folder.content(RECORD)))

    @property
    def environments(self) -> dict[str, Json]:
        return {environment["name"]: environment for environment in self.spec.get("environments", [])}

    @property
    def data_digests(self) -> dict[str, str]:
        return dict(zip(self.environments, self.resolved.data_digests, strict=False))

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the environments that are being trained on."""
        return {name: settings["weight"] for name, settings in self.environments.items() if settings["weight"]}

    @property
    def trained(self) -> list[str]:
        """The environments that have a weight, or once had one."""
        return [*self.weights, *self.resolved.paused]
