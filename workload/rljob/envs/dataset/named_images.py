"""Finds the image files that local data files name, so that they can be shipped together."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rljob import images
from rljob.envs.dataset import image_cells, splits, tables
from rljob.envs.dataset.read_options import ReadOptions
from rljob_api import paths
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import DatasetSpec

MAX_PATH_CHARACTERS = 4096
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")


def find(dataset: DatasetSpec, files: Sequence[Path]) -> list[Path]:
    """Returns the existing images that rows name by a relative path, apart from those among `files` themselves.

    It is for the preflight to say what is wrong with a file. Data may come from anyone, so a named file that is no
    image is left out.
    """
    named: dict[str, None] = {}
    is_single = len(files) == 1
    expected = [name for name in ("image", "images", dataset.image_column, dataset.prompt_column) if name]
    for data_file in files:
        if not (is_single or splits.has_data_extension(data_file.name)):
            continue
        sheet = dataset.subset if data_file.suffix.lower() in WORKBOOK_SUFFIXES and is_single else None
        # The command line alone has no reader for Parquet, Arrow and Excel.
        with contextlib.suppress(Refusal, OSError, ImportError), data_file.open("rb") as file:
            options = ReadOptions(dataset.encoding, sheet, keeps_bytes=True)
            for row in tables.read(file, data_file.name, expected, lambda _: None, options):
                for reference in _relative_paths(row, dataset):
                    named[os.path.abspath(data_file.parent / reference)] = None
    included = set(map(os.path.abspath, files))
    return [Path(path) for path in named if path not in included and _is_image_file(path)]


def _relative_paths(row: Json, dataset: DatasetSpec) -> Iterator[str]:
    for column, cell in row.items():
        if column in (dataset.ignore_columns or ()):
            continue
        if image_cells.is_configured(column, dataset.image_column) or image_cells.may_be_image_column(column, cell):
            entries = image_cells.entries(cell)
        else:
            parts = image_cells.parts_in(image_cells.messages_with_media(cell) or [])
            entries = list(filter(image_cells.is_image_part, parts))
        for reference in map(image_cells.reference_in, entries):
            if isinstance(reference, str) and len(reference) < MAX_PATH_CHARACTERS and paths.is_relative(reference):
                yield reference


def _is_image_file(path: str) -> bool:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return images.looks_like_image(file.read(16))
    return False
