"""What a job takes over from an sft run that it descends from: its KL reference, and the prompts not to evaluate on."""

import numpy as np
from numpy.typing import NDArray

from rljob.storage.backend import Checksum
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.layout import REFERENCE_FOLDER, TRAINED_PROMPTS_FILE
from rljob.storage.origin import COPY_FOLDER, WARM_STARTED, is_supervised
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


def descends_from_sft(origin: Checkpoint | None) -> bool:
    return origin is not None and (is_supervised(origin) or bool(origin.manifest.state.get(WARM_STARTED)))


def find_reference(origin: Checkpoint | None) -> Checkpoint | None:
    """Returns the sft checkpoint that is a job's KL reference, or None if that is the untrained model.

    It is the origin, or else the one that the origin's own run started from. A run keeps a copy of either.
    """
    if origin is None or not descends_from_sft(origin):
        return None
    copies = (Checkpoint.open(origin.folder, path) for path in (REFERENCE_FOLDER, COPY_FOLDER))
    reference = origin if is_supervised(origin) else next(filter(is_supervised, filter(None, copies)), None)
    if reference is None:
        raise Refusal(
            Reason.ORIGIN_NOT_FOUND,
            f"spec.from: the reference model is the sft checkpoint that {origin.folder.uri} descends from, and that "
            "folder has no copy. Remove the KL term, or remove spec.from and name that run's export as the model.",
        )
    return reference


def trained_prompts(origin: Checkpoint) -> NDArray[np.int64]:
    """Returns the hashes of the prompts that an sft checkpoint was trained on. They are found in any other data."""
    content = origin.folder.with_retries(lambda: b"".join(origin.read(TRAINED_PROMPTS_FILE)))
    if Checksum.of([content]) != origin.manifest.files[TRAINED_PROMPTS_FILE]:
        message = f"spec.from: in {origin.saved.uri}, {TRAINED_PROMPTS_FILE} does not match its checksum."
        raise Refusal(Reason.CHECKPOINT_DAMAGED, message)
    return np.frombuffer(content, "<i8")
