"""Reads the folder of a local sweep, which holds sweep.json and a run folder for each trial."""

import json

from rljob.storage.folder import FORMAT_VERSION, RunFolder, require_known_format
from rljob.storage.layout import SWEEP_FILE
from rljob_api.base import ApiModel, Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.sweep import RLSweepStatus


class SweepRecord(ApiModel):
    """The content of sweep.json."""

    format_version: int = FORMAT_VERSION
    search: str
    """A fingerprint of the sweep's template and parameters."""
    status: RLSweepStatus


def read(folder: RunFolder) -> SweepRecord | None:
    """Returns the folder's sweep.json, or None if it has none. Refuses an invalid one."""
    if SWEEP_FILE not in folder.names():
        return None
    try:
        document: Json = json.loads(folder.content(SWEEP_FILE))
        require_known_format(f"{folder.uri}/{SWEEP_FILE}", document)
        return SweepRecord.model_validate(document)
    except (ValueError, AttributeError):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER, f"{folder.uri}/{SWEEP_FILE} is not a sweep's record. Choose another folder."
        ) from None
