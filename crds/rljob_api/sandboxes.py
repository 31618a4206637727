"""The sync for sandboxes. Out of the driver come those that it wants, and in goes how each stands.

It is signed like the other, and likewise carries state. Each side sends only what has changed.
"""

from typing import Annotated, Literal

from pydantic import Field

from rljob_api.base import Matching, Record
from rljob_api.spec import SandboxSpec
from rljob_api.spec.agents import Image, Reach
from rljob_api.spec.pods import Quantity
from rljob_api.sync import Poll

PORT = 8720
PATH = "/v1/sandboxes"
MAX_BYTES, MOST_CHANGES = 2**20, 500
# Ports of the driver's. A sandbox reaches only that of its egress, and never the first, once its policies hold.
CANARIES: dict[Reach, int] = {"none": 8721, "allowed": 8723, "internet": 8724}

Name = Annotated[str, Matching("^[a-z0-9]+$", "a sandbox's name", 12)]


class SandboxTemplate(Record):
    """Sandboxes of one shape are alike. All else about them is in the job's spec."""

    environment: str
    image: Image | None = None
    folder: str | None = None
    """Where commands start, if not where the image says."""
    cpu: Quantity | None = None
    memory: Quantity | None = None
    disk: Quantity | None = None
    egress: Reach = "none"

    def limits(self, settings: SandboxSpec) -> dict[str, int | str]:
        asked = {"cpu": self.cpu or 1, "memory": self.memory or "2Gi", "ephemeral-storage": self.disk or "10Gi"}
        return asked | settings.resources.limits


class SandboxRequest(Record):
    shape: SandboxTemplate
    digest: Annotated[str, Matching("^[0-9a-f]{64}$", "a SHA-256 digest", 64)]
    """Of the token that its helper obeys."""


class SandboxState(Record):
    address: str | None = None
    ended: Literal["own", "lost", "failed"] | None = None
    """By what ran in it, by the cluster's doing, or before it could start."""
    crowded: bool = False
    """Whether it waits for a node or for quota."""
    reason: str = ""
    message: str = ""


class SandboxSyncRequest(Poll):
    """One that does not wait only tells, and gets no changes."""

    states: dict[str, SandboxState] = Field(default_factory=dict)
    room: int
    """The job's share of the sandboxes that the chart allows."""
    unisolated: bool = False
    """Whether the chart accepts a cluster that enforces no NetworkPolicy."""


class SandboxSyncResponse(Record):
    revision: int
    changes: dict[Name, SandboxRequest | None] = Field(default_factory=dict, max_length=MOST_CHANGES)
    emptied: list[Name] = Field(default_factory=list, max_length=MOST_CHANGES)
    """Those among the ended in which nothing runs. They need no policies and no room while the kubelet clears up."""
    more: bool = False
    demand: int = Field(0, ge=0)
    """How many it would have with room for all."""
