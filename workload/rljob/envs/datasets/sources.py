"""From a data set's `path` to its rows."""

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from rljob.envs.datasets import builtin, tables
from rljob_api.base import Json
from rljob_api.errors import Refusal


@dataclass(frozen=True)
class Source:
    name: str
    rows: Iterator[Json]


def sources(
    path: str, field: str, resolve: Callable[[str, str], Path], expected: Collection[str], notice: Callable[[str], None]
) -> Iterator[Source]:
    if path.startswith(builtin.SCHEME):
        if (make := builtin.DATASETS.get(path.removeprefix(builtin.SCHEME))) is None:
            known = ", ".join(builtin.SCHEME + name for name in builtin.DATASETS)
            raise Refusal("DataNotFound", f"{field}: there is no {path}. The built-in data sets are: {known}.")
        yield Source(path, make())
        return
    if "://" in path:
        raise Refusal("DataNotFound", f"{field}: {path} is an address. Download the file, and give its path.")
    file = resolve(path, field)
    try:
        stream = file.open("rb")
    except OSError as error:
        raise Refusal("DataNotFound", f"{field}: cannot read {os.path.normpath(file)}: {error.strerror}.") from None
    with stream:
        yield Source(path, tables.read(stream, path, expected, notice))
