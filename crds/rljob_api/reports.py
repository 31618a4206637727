"""The HTTP protocol between `rljob.client`, which an entrypoint imports, and the job's driver."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import Record
from rljob_api.status import Tally

# The environment variables that the driver sets for the entrypoint.
URL = "RLJOB_CLIENT_URL"
TOKEN = "RLJOB_CLIENT_TOKEN"
FOLDER = "RLJOB_FOLDER"
SEED = "RLJOB_SEED"

# The paths that the driver serves.
REPORT = "/v1/report"
CHECKPOINT = "/v1/checkpoint"
STOP = "/v1/stop"
SANDBOXES = "/v1/sandboxes"
# Used while the entrypoint exits. GET returns the seconds that it has for a final save, and PUT uploads that save.
EXIT = "/v1/exit"

STEP_HEADER = "X-RLJob-Step"
# Limits on the size of one report.
MAX_BYTES = 2**20
MOST_FIGURES = 1000

Figure = Annotated[float, Field(allow_inf_nan=False)]


class ClientReport(Record):
    """The progress that an entrypoint reports to the driver."""

    step: Tally | None = None
    reward: Figure | None = None
    figures: dict[str, Figure] = Field(default_factory=dict, max_length=MOST_FIGURES)
    """The entrypoint's metrics, by name."""
    can_save: bool = False
    """Whether the entrypoint passed a function that saves a checkpoint."""


class ClientInstructions(Record):
    """The driver's response to a report: the current step, and whether the entrypoint should save and then exit."""

    step: int
    save: bool
    end: bool
