"""Models of a complete RLJob or RLSweep manifest, as it is written in a file."""

from typing import Any, Literal

from pydantic import Field, model_validator

from rljob_api.base import Json, ObjectName, StrictModel
from rljob_api.spec import RLJobSpec
from rljob_api.sweep import RLSweepSpec

SET_BY_SERVER = ("creationTimestamp", "generateName", "generation", "managedFields", "resourceVersion", "uid")


class ObjectMeta(StrictModel):
    """The part of Kubernetes' object metadata that a user can set."""

    name: ObjectName
    namespace: ObjectName | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    owner_references: list[Json] = Field(default_factory=list)
    finalizers: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _drop_server_fields(cls, data: Any) -> Any:
        """Drops the fields that the API server sets, so that a manifest saved from a cluster is accepted."""
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key not in SET_BY_SERVER}


class RLJob(StrictModel):
    """The manifest of a job."""

    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: ObjectMeta
    spec: RLJobSpec
    status: Json | None = None
    """The status in a manifest that was saved from a cluster. It is ignored."""


class RLSweep(StrictModel):
    """The manifest of a sweep."""

    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLSweep"]
    metadata: ObjectMeta
    spec: RLSweepSpec
    status: Json | None = None
