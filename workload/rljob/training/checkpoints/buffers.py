"""Host memory for the files of a checkpoint that are waiting to be written."""

import contextlib
import mmap
from collections import deque

BUFFER_BYTES = 256 * 2**20


class BufferPool:
    """Lends out buffers of `BUFFER_BYTES`, which take memory only as far as they are written to. It is thread-safe.

    Copying into fresh memory is many times slower than copying into memory that was used before. So a returned buffer
    is kept for the next save, but its pages are marked as free, and the kernel takes them back if it runs short.
    """

    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque()

    @property
    def idle_bytes(self) -> int:
        """An upper bound of the memory that the returned buffers still take."""
        return len(self._idle) * BUFFER_BYTES

    def take(self) -> mmap.mmap:
        with contextlib.suppress(IndexError):
            return self._idle.popleft()
        buffer = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _advise(buffer, "MADV_HUGEPAGE")
        return buffer

    def give_back(self, buffer: mmap.mmap) -> None:
        if _advise(buffer, "MADV_FREE"):
            self._idle.append(buffer)


def _advise(buffer: mmap.mmap, advice: str) -> bool:
    """Calls madvise, and returns whether this system supports that advice."""
    try:
        buffer.madvise(getattr(mmap, advice))
    except (AttributeError, OSError):
        return False
    return True
