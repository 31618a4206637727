"""Opens a text file in whatever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import chardet

from rljob.envs.dataset.options import ReadOptions
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

SAMPLE_BYTES = 200_000
WESTERN = "Windows-1252"
# A few accents say little, and Western text is the likeliest by far. Without this, £5 is read as Polish.
WESTERN_PRIOR = 0.04
# Letters of other scripts come in runs. Without a run, a lone à could still pass for Cyrillic.
WITHOUT_RUNS = (
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "ascii",
    "cp1250",
    "cp1252",
    "cp1254",
    "cp1257",
)
FIX = "Save the file as UTF-8, or name its encoding in dataset.encoding."


def open_text(file: IO[bytes], name: str, options: ReadOptions, notice: Callable[[str], None]) -> IO[str]:
    encoding = options.encoding or _detected(file, name, options.rules, notice)
    file.seek(0)
    try:
        codec = codecs.lookup(encoding).name
        return io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec, newline=None)
    except LookupError:
        raise Refusal(
            Reason.INVALID_SPEC, f"dataset.encoding: {encoding!r} is no encoding. Use one such as cp1250."
        ) from None


def _detected(file: IO[bytes], name: str, rules: int, notice: Callable[[str], None]) -> str:
    numbered = list(_telling_lines(file))
    lines = [line for _, line in numbered]
    sample = b"".join(lines)
    candidates = None if re.search(rb"[\x80-\xff]{3}", sample) else WITHOUT_RUNS
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, encoding_era=chardet.EncodingEra.MODERN_WEB, include_encodings=candidates
    )
    best = max(guesses, key=lambda guess: guess["confidence"] + WESTERN_PRIOR * (guess["encoding"] == WESTERN))
    encoding = best["encoding"] or "ascii"
    if encoding.lower().startswith(("utf", "ascii")):
        return "utf-8" if encoding == "ascii" else encoding
    if rules == 1:
        return WESTERN
    others = [number for number, line in numbered if line.decode(errors="replace").encode() != line]
    # A line in an encoding of several bytes a letter may be valid UTF-8 by chance.
    is_mixed = len(others) < len(lines) if encoding.startswith("Windows") else 2 * len(others) <= len(lines)
    if is_mixed or (encoding != WESTERN and best["confidence"] < 0.01):
        raise Refusal(
            Reason.INVALID_DATA,
            f"{name}, line {min(others, default=1)}: this is not UTF-8, and its encoding is unclear. {FIX}",
        )
    example = lines[0].decode(encoding, "replace").strip()[:80]
    notice(f"{name} was read as {encoding}, as in {example!r}. If that looks wrong, set dataset.encoding.")
    return encoding


def _telling_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """The first lines that are not plain ASCII. They may come late, and the others would drown them out."""
    room, number = SAMPLE_BYTES, 1
    for line in iter(partial(file.readline, 2**16), b""):
        if not line.isascii() or b"\0" in line:
            yield number, line
            if (room := room - len(line)) < 0:
                return
        number += line.endswith(b"\n")
