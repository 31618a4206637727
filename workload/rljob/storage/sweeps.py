"""The folder of a sweep on one machine: sweep.json, and a run's folder for each trial."""

import json

from rljob.storage.folder import FORMAT_VERSION, SWEEP, RunFolder, require_known_format
from rljob_api.base import Json, Record
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.sweep import RLSweepStatus


class SweepRecord(Record):
    format_version: int = FORMAT_VERSION
    search: str
    """A fingerprint of its template and parameters."""
    status: RLSweepStatus


def read(folder: RunFolder) -> SweepRecord | None:
    if SWEEP not in folder.names():
        return None
    try:
        document: Json = json.loads(folder.content(SWEEP))
        require_known_format(f"{folder.uri}/{SWEEP}", document)
        return SweepRecord.model_validate(document)
    except (ValueError, AttributeError):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER, f"{folder.uri}/{SWEEP} is not a sweep's record. Choose another folder."
        ) from None
