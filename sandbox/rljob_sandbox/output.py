"""Captures a process's output in bounded memory."""

import asyncio
import os
from collections.abc import Callable
from typing import IO

CHUNK_BYTES = 2**16
MAX_CHUNKS_IN_PIPE = 16


class OutputBuffer:
    """Reads a pipe in the background, and keeps the first and the last `limit / 2` bytes.

    Reading continues until the last writer closes the pipe, so a server that a command left running can keep printing.
    """

    def __init__(self, pipe: IO[bytes], limit: int, on_data: Callable[[], None] | None = None) -> None:
        self._pipe = pipe
        self._on_data = on_data
        self.reset(limit)
        os.set_blocking(pipe.fileno(), False)
        asyncio.get_running_loop().add_reader(pipe, self._read)

    def reset(self, limit: int) -> None:
        """Discards the output read so far, and sets a new limit."""
        self._half_limit = max(limit // 2, 1)
        self._head = bytearray()
        self._tail = bytearray()
        self.total_bytes = 0

    def text(self) -> str:
        """Returns the output so far. If it is over the limit, its middle is replaced by a note."""
        # Drain the pipe. The loop is bounded because a process that is still printing would keep it going forever.
        for _ in range(MAX_CHUNKS_IN_PIPE):
            if self._pipe.closed or not self._read():
                break
        omitted_bytes = self.total_bytes - len(self._head) - len(self._tail)
        note = f"\n[{omitted_bytes} bytes left out]\n".encode() if omitted_bytes else b""
        return (self._head + note + self._tail).decode(errors="replace")

    def _read(self) -> bool:
        """Reads one chunk without blocking, and returns whether there was any data."""
        try:
            chunk = os.read(self._pipe.fileno(), CHUNK_BYTES)
        except BlockingIOError:
            return False
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._pipe)
            self._pipe.close()
            return False
        head_space = self._half_limit - len(self._head)
        self.total_bytes += len(chunk)
        self._head += chunk[:head_space]
        self._tail += chunk[head_space:]
        del self._tail[: -self._half_limit]
        if self._on_data:
            asyncio.get_running_loop().call_soon(self._on_data)
        return True
