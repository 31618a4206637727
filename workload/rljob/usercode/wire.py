"""The frames between a pool and its processes: a length, then JSON."""

import json
import struct
from typing import IO, Any

HEADER = struct.Struct("!I")
MAX_TEXT = 8 * 2**20


def pack(message: Any) -> bytes:
    data = json.dumps(message, default=_as_json).encode()
    return HEADER.pack(len(data)) + data


def copy(message: Any) -> Any:
    """The message as another process would get it."""
    return json.loads(pack(message)[HEADER.size :])


def read(stream: IO[bytes]) -> Any:
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        raise EOFError
    return json.loads(stream.read(HEADER.unpack(header)[0]))


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def bounded_text(text: str) -> str:
    """Text that a tokenizer takes. What is cut is longer than any model's context, so the episode ends either way."""
    return text[:MAX_TEXT].encode(errors="replace").decode()
