"""What the chart's installer allows."""

from pydantic import Field

from rljob_api.base import Count, Json, Settings, Text
from rljob_api.spec.agents import Range
from rljob_api.spec.pods import Quantity


class HelperImage(Settings):
    """A container in which `python -m rljob_sandbox` runs."""

    image: Text
    env: list[Json] = Field(default_factory=list)
    volumes: list[Json] = Field(default_factory=list)
    volume_mounts: list[Json] = Field(default_factory=list)


class Limits(Settings):
    helper: HelperImage
    total: Count = 1000
    per_second: float = Field(20, gt=0)
    max_resources: dict[str, Quantity] = Field(default_factory=dict)
    allow_root: bool = False
    allow_egress: bool = False
    allow_unisolated: bool = False
    assigns_users: bool = False
    """Whether the cluster picks each pod's user, as OpenShift does."""
    barred: list[Range] = Field(default_factory=list)
