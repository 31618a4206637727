"""Exports the policies of a Gymnasium or PettingZoo run from a checkpoint, for `rljob export`."""

import asyncio
from pathlib import Path

from rljob.jobs.base import JobInputs
from rljob.jobs.gym.plan import IMPORT_SECONDS, PROBE, GymPlan
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.usercode.base import UserCodeError
from rljob.usercode.pool import UserCodePool
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

WEIGHTS_FILE = "weights-00001.safetensors"


def files_of(checkpoint: Checkpoint, plan: GymPlan, inputs: JobInputs) -> list[PendingFile]:
    """Returns the export's files. They are made in a child process, which can import the user's network."""
    output = inputs.scratch / "export"
    output.mkdir()
    pool = UserCodePool(PROBE, PROBE, {}, inputs.bundle.install(inputs.scratch / "exporting"), 1, IMPORT_SECONDS)

    async def write_files() -> list[str]:
        try:
            names: list[str] = await pool.call(
                "export",
                IMPORT_SECONDS,
                mapping=plan.policy_mapping.to_json(),
                settings=plan.spec.network.as_written(),
                weights=str(Path(checkpoint.folder.backend.location, checkpoint.path, WEIGHTS_FILE)),
                folder=str(output),
            )
        except UserCodeError as error:
            raise Refusal(Reason.INVALID_NETWORK, f"The run's network {error}.") from None
        finally:
            pool.close()
        return names

    return [PendingFile.of(name, (output / name).read_bytes()) for name in asyncio.run(write_files())]
