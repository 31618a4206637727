"""Host memory for the files of a checkpoint that are waiting to be written."""

import bisect
import contextlib
import mmap
import threading


class BufferPool:
    """Lends out buffers, and keeps those that come back. It is thread-safe.

    Copying into fresh memory is many times slower than copying into memory that was used before. Marking the kept pages
    as free would not do: the kernel would give them up for the page cache of the checkpoint's own files.
    """

    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []
        """The buffers that are not lent out, smallest first."""
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            return sum(map(len, self._idle))

    def take(self, size: int) -> mmap.mmap:
        """Returns the smallest idle buffer of at least `size` bytes, or else a new one in place of a smaller one."""
        with self._lock:
            index = bisect.bisect_left(self._idle, size, key=len)
            if index < len(self._idle):
                return self._idle.pop(index)
            del self._idle[-1:]
        buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer

    def give_back(self, buffer: mmap.mmap) -> None:
        with self._lock:
            bisect.insort(self._idle, buffer, key=len)

    def shrink_to(self, max_bytes: float) -> None:
        """Frees idle buffers until the others total at most `max_bytes`."""
        with self._lock:
            while sum(map(len, self._idle)) > max_bytes:
                del self._idle[0]
