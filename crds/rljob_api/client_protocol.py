"""The HTTP protocol between `rljob.client`, which an entrypoint imports, and the job's driver."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import ApiModel
from rljob_api.status import BoundedCount

# The environment variables that the driver sets for the entrypoint.
URL_VARIABLE = "RLJOB_CLIENT_URL"
TOKEN_VARIABLE = "RLJOB_CLIENT_TOKEN"
FOLDER_VARIABLE = "RLJOB_FOLDER"
SEED_VARIABLE = "RLJOB_SEED"

# The paths that the driver serves.
REPORT_PATH = "/v1/report"
CHECKPOINT_PATH = "/v1/checkpoint"
STOP_PATH = "/v1/stop"
SANDBOXES_PATH = "/v1/sandboxes"
# Used while the entrypoint exits. GET returns the seconds that it has for a final save, and PUT uploads that save.
EXIT_PATH = "/v1/exit"

STEP_HEADER = "X-RLJob-Step"
# Limits on the size of one report.
MAX_BYTES = 2**20
MAX_METRICS = 1000

MetricValue = Annotated[float, Field(allow_inf_nan=False)]


class ClientReport(ApiModel):
    """The progress that an entrypoint reports to the driver."""

    step: BoundedCount | None = None
    reward: MetricValue | None = None
    figures: dict[str, MetricValue] = Field(default_factory=dict, max_length=MAX_METRICS)
    """The entrypoint's metrics, by name."""
    can_save: bool = False
    """Whether the entrypoint passed a function that saves a checkpoint."""


class ClientInstructions(ApiModel):
    """The driver's response to a report: the current step, and whether the entrypoint should save and then exit."""

    step: int
    save: bool
    end: bool
