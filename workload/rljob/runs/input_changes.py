"""Refuses to resume a run whose inputs have changed."""

from collections.abc import Sequence

from rljob.runs.input_files import ChangedFile
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

FORK_ADVICE = "Undo that, or go on from this run in a new job or folder, with from: {..., resume: true}."
MAX_NAMED_FILES = 3


def require_none(inputs: Sequence[str] = (), files: Sequence[ChangedFile] = ()) -> None:
    """Raises a refusal that names the changed `inputs` and `files`, if there are any."""
    parts = []
    if inputs:
        parts.append(f"{' and '.join(inputs)} changed")
    if files:
        named = [str(file) for file in files[:MAX_NAMED_FILES]]
        if len(files) > MAX_NAMED_FILES:
            named.append(f"so did {len(files) - MAX_NAMED_FILES} more files")
        parts.append(", ".join(named))
    if parts:
        raise Refusal(Reason.INPUT_CHANGED, f"Since the run started, {': '.join(parts)}. {FORK_ADVICE}")
