"""The complete record of a run, which run.json and every checkpoint's manifest hold."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from rljob.storage.folder import RunFolder, RunRecord
from rljob.storage.layout import RECORD_FILE
from rljob_api.base import ApiModel, Json
from rljob_api.spec_secrets import without_secrets
from rljob_api.status import Resolved

# Identifies an input file by the part of the spec that refers to it, such as spec.code, and by its name.
FileKey = tuple[str, str]


class InputFiles(ApiModel):
    """Fingerprints of the files that a run reads besides its datasets and weights, to detect changes on resume."""

    digests: dict[str, dict[str, str]] = Field(default_factory=dict)
    """For each part of the spec, a fingerprint of each of its files."""
    written: list[FileKey] = Field(default_factory=list)
    """Files that the run itself was seen to change. They are not compared."""
    exempt: set[FileKey] = Field(default_factory=set, exclude=True)
    """Files that are present but not compared, such as credentials and datasets."""
    paths: dict[FileKey, Path] = Field(default_factory=dict, exclude=True)
    """The local paths of the files that the user's code could write to."""


class RecordedChange(ApiModel):
    """An edit of one field of the spec during the run."""

    step: int
    """The last step with the old value."""
    field: str
    old: Any = None
    new: Any = None


class FullRecord(RunRecord):
    """A `RunRecord` with everything else that a resume needs to know about the run's inputs and history."""

    input_files: InputFiles = Field(default_factory=InputFiles)
    changes: list[RecordedChange] = Field(default_factory=list)
    """Every edit so far, oldest first."""
    scores_since: int = 0
    """The first step after the last edit of how the run is scored. Scores before and after it are not comparable."""
    tracking_id: str | None = None
    """The run's ID in experiment trackers such as MLflow."""

    @classmethod
    def of(cls, name: str, spec: Json, resolved: Resolved, input_files: InputFiles) -> Self:
        """Creates a record with the spec's secrets removed. Create every record this way, so that none holds one."""
        return cls(name=name, spec=without_secrets(spec), resolved=resolved, input_files=input_files)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Reads run.json. Call `folder.record` first, to check that it exists and is valid."""
        return cls.model_validate(json.loads(folder.content(RECORD_FILE)))

    @property
    def environments(self) -> dict[str, Json]:
        """The spec of each environment, by name."""
        return {environment["name"]: environment for environment in self.spec.get("environments", [])}

    @property
    def data_digests(self) -> dict[str, str]:
        """The digest of each environment's data, by name."""
        return dict(zip(self.environments, self.resolved.data_digests, strict=False))

    @property
    def weights(self) -> dict[str, float]:
        """The mixture weight of each environment that is being trained on, by name."""
        return {name: settings["weight"] for name, settings in self.environments.items() if settings["weight"]}

    @property
    def trained(self) -> list[str]:
        """The names of the environments that are being trained on, or were until their weight was set to 0."""
        return [*self.weights, *self.resolved.paused]
