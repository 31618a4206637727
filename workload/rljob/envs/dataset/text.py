"""Opens a text file, and detects its encoding unless the user has named it."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import chardet

from rljob.envs.dataset.read_options import ReadOptions
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

SAMPLE_BYTES = 200_000
WESTERN = "Windows-1252"
# Added to chardet's confidence in Windows-1252. A few accented letters are weak evidence, and Western European text is
# by far the most likely. Without it, "£5" is read as Polish.
WESTERN_PRIOR = 0.04
# The only candidates for text without three non-ASCII bytes in a row. Words in non-Latin scripts always have such runs,
# and a lone "à" could otherwise be detected as Cyrillic.
LATIN_AND_UNICODE_ENCODINGS = (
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
ENCODING_HINT = "Save the file as UTF-8, or name its encoding in dataset.encoding."


def open_text(file: IO[bytes], name: str, options: ReadOptions, notice: Callable[[str], None]) -> IO[str]:
    """Wraps `file` in a text stream with universal newlines. A UTF-8 byte order mark is skipped."""
    encoding = options.encoding or _detect_encoding(file, name, options.rules, notice)
    file.seek(0)
    try:
        codec = codecs.lookup(encoding).name
        return io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec, newline=None)
    except LookupError:
        raise Refusal(
            Reason.INVALID_SPEC, f"dataset.encoding: {encoding!r} is no encoding. Use one such as cp1250."
        ) from None


def _detect_encoding(file: IO[bytes], name: str, rules: int, notice: Callable[[str], None]) -> str:
    """Returns the file's encoding, with a notice if it is not Unicode. Refuses one that is mixed or unclear."""
    numbered_lines = list(_non_ascii_lines(file))
    lines = [line for _, line in numbered_lines]
    sample = b"".join(lines)
    candidates = None if re.search(rb"[\x80-\xff]{3}", sample) else LATIN_AND_UNICODE_ENCODINGS
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, encoding_era=chardet.EncodingEra.MODERN_WEB, include_encodings=candidates
    )
    best = max(guesses, key=_confidence_with_prior)
    encoding = best["encoding"] or "ascii"
    if encoding.lower().startswith(("utf", "ascii")):
        return "utf-8" if encoding == "ascii" else encoding
    if rules == 1:
        return WESTERN
    not_utf8 = [number for number, line in numbered_lines if line.decode(errors="replace").encode() != line]
    # Lines of valid UTF-8 mean that the file mixes encodings. In a multi-byte encoding a line may be valid UTF-8 by
    # chance, so there it takes half of the lines.
    is_mixed = len(not_utf8) < len(lines) if encoding.startswith("Windows") else 2 * len(not_utf8) <= len(lines)
    if is_mixed or (encoding != WESTERN and best["confidence"] < 0.01):
        raise Refusal(
            Reason.INVALID_DATA,
            f"{name}, line {min(not_utf8, default=1)}: this is not UTF-8, and its encoding is unclear. {ENCODING_HINT}",
        )
    example = lines[0].decode(encoding, "replace").strip()[:80]
    notice(f"{name} was read as {encoding}, as in {example!r}. If that looks wrong, set dataset.encoding.")
    return encoding


def _confidence_with_prior(guess: Any) -> float:
    prior = WESTERN_PRIOR if guess["encoding"] == WESTERN else 0.0
    return float(guess["confidence"] + prior)


def _non_ascii_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields the first lines that have a non-ASCII or NUL byte, with their numbers, up to about `SAMPLE_BYTES`.

    Only these lines reveal the encoding. They may come late in the file, and ASCII lines would dilute the sample.
    """
    remaining_bytes = SAMPLE_BYTES
    number = 1
    for line in iter(partial(file.readline, 2**16), b""):
        if not line.isascii() or b"\0" in line:
            yield number, line
            remaining_bytes -= len(line)
            if remaining_bytes < 0:
                return
        if line.endswith(b"\n"):  # A very long line is read in several pieces.
            number += 1
