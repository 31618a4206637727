"""The message format between a `UserCodePool` and its processes: a 4-byte length, then JSON."""

import json
import struct
from typing import IO, Any

HEADER = struct.Struct("!I")
MAX_TEXT_CHARACTERS = 8 * 2**20


def pack(message: Any) -> bytes:
    """Serializes a message, including its length header."""
    data = json.dumps(message, default=_to_json).encode()
    return HEADER.pack(len(data)) + data


def round_trip(message: Any) -> Any:
    """Serializes and deserializes a message, which gives the copy that another process would receive."""
    return json.loads(pack(message)[HEADER.size :])


def read(stream: IO[bytes]) -> Any:
    """Reads one message. Raises EOFError if the stream has ended."""
    header = stream.read(HEADER.size)
    if len(header) < HEADER.size:
        raise EOFError
    (size,) = HEADER.unpack(header)
    return json.loads(stream.read(size))


def _to_json(value: Any) -> Any:
    """Converts a value that JSON cannot serialize: arrays and tensors to lists, anything else to a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def sanitize_text(text: str) -> str:
    """Makes text safe for a tokenizer, by truncating it and replacing lone surrogates.

    The limit is longer than any model's context, so truncation only affects an episode that would overflow anyway.
    """
    return text[:MAX_TEXT_CHARACTERS].encode(errors="replace").decode()
