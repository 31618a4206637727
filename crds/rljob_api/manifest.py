"""A whole RLJob, as it stands in a file."""

from typing import Literal

from pydantic import Field

from rljob_api.base import Json, ObjectName, Record, Settings
from rljob_api.spec import RLJobSpec


class Metadata(Record):
    name: ObjectName
    namespace: ObjectName | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class RLJob(Settings):
    api_version: Literal["rljob.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: Metadata
    spec: RLJobSpec
    status: Json | None = None
    """Present in a manifest that was saved from a cluster, and not used."""
