"""What an entrypoint's client and its driver say to each other, over HTTP."""

from typing import Annotated

from pydantic import Field

from rljob_api.base import Record
from rljob_api.status import Tally

URL, TOKEN, FOLDER, SEED = "RLJOB_CLIENT_URL", "RLJOB_CLIENT_TOKEN", "RLJOB_FOLDER", "RLJOB_SEED"
REPORT, CHECKPOINT, STOP, SANDBOXES = "/v1/report", "/v1/checkpoint", "/v1/stop", "/v1/sandboxes"
# As a program exits, GET gives the seconds that it has for a last save, and PUT takes that checkpoint.
EXIT = "/v1/exit"
STEP_HEADER = "X-RLJob-Step"
MAX_BYTES, MOST_FIGURES = 2**20, 1000
Figure = Annotated[float, Field(allow_inf_nan=False)]


class ClientReport(Record):
    step: Tally | None = None
    reward: Figure | None = None
    figures: dict[str, Figure] = Field(default_factory=dict, max_length=MOST_FIGURES)
    can_save: bool = False


class ClientInstructions(Record):
    """What the program is to do after that report."""

    step: int
    save: bool
    end: bool
