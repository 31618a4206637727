"""Names a run's episode files, and limits their total size, together with that of their images."""

import re
from collections.abc import Iterator

from rljob.storage.episode_images import ImageLedger

FOLDER = "episodes"
MAX_TOTAL_BYTES = 8 * 2**30
# The files of this many latest steps are never deleted.
RECENT_STEPS = 10


def name_of(split: str, step: int) -> str:
    """Returns the name of the file that holds a step's `train` or `eval` episodes."""
    return f"{split}-{step:08d}.jsonl"


def step_of(name: str) -> int | None:
    """Returns the step in the name of an episode file, or None for any other name."""
    match = re.fullmatch(r"(?:train|eval)-(\d{8,})\.jsonl", name)
    return int(match[1]) if match else None


def retention_priority(step: int) -> tuple[int, int]:
    """Returns a sort key for a step's episode files. Those with the lowest keys are deleted first.

    Odd steps sort first, then every second remaining step, and so on, so the files that remain still span the run.
    """
    largest_power_of_two_divisor = step & -step
    return largest_power_of_two_divisor, step


class EpisodeFileBudget:
    """Tracks the sizes of a run's episode files, and chooses which to delete when they exceed `MAX_TOTAL_BYTES`."""

    def __init__(self, sizes: dict[str, int], images: ImageLedger | None = None) -> None:
        self.images = images or ImageLedger({}, (), lambda paths: ())
        self._sizes = sizes
        self._total = sum(sizes.values())

    def add(self, name: str, size: int) -> Iterator[list[str]]:
        """Records a new file, and yields batches of paths to delete, in order. Step 0's files are always kept."""
        self._total += size - self._sizes.get(name, 0)
        self._sizes[name] = size
        if self._fits:
            return
        yield self.images.drop_unused()
        last_deletable_step = (step_of(name) or 0) - RECENT_STEPS
        steps = {file: step_of(file) or 0 for file in self._sizes}
        candidates = [
            (retention_priority(step), file) for file, step in steps.items() if 0 < step <= last_deletable_step
        ]
        for _, file in sorted(candidates):
            if self._fits:
                return
            self._total -= self._sizes.pop(file)
            yield [f"{FOLDER}/{file}"]
            yield self.images.release(file)

    @property
    def _fits(self) -> bool:
        return self._total + self.images.total_bytes <= MAX_TOTAL_BYTES
