"""Opens a text file in whatever encoding it was saved."""

import codecs
import io
import re
from typing import IO

from rljob_api.errors import Refusal

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(file: IO[bytes], name: str) -> str:
    """Reads the whole file, since its first accent may come late."""
    start = file.read(4)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) == 4 and start.count(0) == 2:
        return "utf-16-le" if start[0] else "utf-16-be"
    file.seek(0)
    first_bad, has_utf8, western = 0, False, True
    for number, line in enumerate(file, 1):
        if line.isascii():
            continue
        try:
            line.decode()
            has_utf8 = True
        except UnicodeDecodeError:
            first_bad = first_bad or number
            # In Western text accents stand alone or in pairs. Longer runs are another script's, and would be misread.
            western = western and not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d\x00]", line)
    if first_bad and (has_utf8 or not western):
        raise Refusal("InvalidData", f"{name}, line {first_bad}: this is not UTF-8 text. Save the file as UTF-8.")
    return "cp1252" if first_bad else "utf-8"


def open_text(file: IO[bytes], encoding: str) -> IO[str]:
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline=None)
