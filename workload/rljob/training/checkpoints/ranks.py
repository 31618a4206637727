"""The driver's view of the trainer's ranks, for saving and restoring."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from rljob.storage import ownership
from rljob.storage.folder import RunFolder
from rljob.storage.tensor_files import TensorRange
from rljob.training.checkpoints.rank_state import R, RankCaller, RankState
from rljob.training.messages import NetworkRole

log = logging.getLogger(__name__)
# The number of files, or of batches of reads, that each rank moves at once if it reaches the storage itself.
STREAMS_PER_RANK = 2
# The number of streams through the driver otherwise. Each holds one chunk in the driver's object store.
DRIVER_STREAMS = 4


class CheckpointRanks:
    """Knows what the `count` ranks hold, and whether they can reach the run folder. It asks them once."""

    def __init__(self, call: RankCaller, count: int, folder: RunFolder) -> None:
        self.call = call
        self.count = count
        self.folder = folder

    def on_all(self, function: Callable[[int], R]) -> list[R]:
        """Calls `function` with each rank's number, all at once."""
        with ThreadPoolExecutor(self.count) as pool:
            return list(pool.map(function, range(self.count)))

    @cached_property
    def pieces(self) -> dict[NetworkRole, list[list[TensorRange]]]:
        """For each trained network, the ranges of its tensors that each rank holds."""
        by_rank = self.on_all(lambda rank: self.call(rank, RankState.ranges))
        return {role: [ranges[role] for ranges in by_rank] for role in by_rank[0]}

    @cached_property
    def reach_storage(self) -> bool:
        """Whether every rank can read what the driver writes to the run folder, and write there itself.

        They can in a bucket if they have the credentials, and on a volume if they mount it too.
        """
        backend = self.folder.backend
        probe = ownership.partial_name()
        source = f"{probe}/driver"
        # The retries wait out an outage of the storage, which would otherwise look like a lack of access.
        self.folder.with_retries(backend.write, source, [b"probe"])
        problems = self.on_all(
            lambda rank: self.call(rank, RankState.probe, backend.location, source, f"{probe}/{rank}")
        )
        self.folder.with_retries(backend.remove, probe)
        problem = next(filter(None, problems), None)
        if problem:
            # Only the driver mounts a ReadWriteOnce claim, so on a volume this is no surprise.
            level = logging.INFO if backend.supports_rename else logging.WARNING
            log.log(level, "Checkpoints pass through the driver, which is slower. For the trainer, %s", problem)
        return problem is None

    def streams(self, is_direct: bool) -> int:
        """Returns how many transfers to run at once, between the storage and the ranks or through the driver."""
        return STREAMS_PER_RANK * self.count if is_direct else DRIVER_STREAMS
