"""What the driver asks of a device test, and what it gets back. Does not import torch."""

from enum import StrEnum

from rljob_api.base import ApiModel


class DeviceFaultKind(StrEnum):
    """The way in which a device failed its test."""

    SETUP = "setup"
    """The image cannot use the node's GPUs, sound or not, as with a driver that is too old."""
    UNUSABLE = "unusable"
    OCCUPIED = "occupied"
    WRONG_RESULT = "wrongResult"
    HUNG = "hung"


class DeviceFault(ApiModel):
    """A device's failure in its test."""

    kind: DeviceFaultKind
    message: str
    """What is wrong, as one or more sentences."""


class DeviceNeeds(ApiModel):
    """The devices that a process is about to use."""

    gpus: int = 0
    """The number of GPUs. With 0, the CPU is tested."""
    free_bytes: int = 0
    """The memory that must be free on each GPU."""
    free_fraction: float = 0
    """The fraction of each GPU's memory that must be free."""
