"""Picks a subset and a split from a folder of data files, as the hub lays them out."""

import re
from collections.abc import Sequence

from rljob_api.errors import Refusal

_DATA = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(^|/)(\.|_|dataset_(infos?|dict)\.json$|state\.json$)")
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev|eval|evaluation", "test": "test|testing"}


def choose(names: Sequence[str], subset: str | None, path: str, field: str) -> dict[str, list[str]]:
    """The files of each split. Those that name none come under the key ''."""
    by_subset: dict[str, dict[str, list[str]]] = {}
    for name in sorted(names):
        if _DATA.search(name) and not _NOT_DATA.search(name):
            folder = next((part for part in name.split("/")[:-1] if part != "data" and not _split(part)), "default")
            by_subset.setdefault(folder, {}).setdefault(_split(name), []).append(name)
    if not by_subset:
        raise Refusal("DataNotFound", f"{field}: {path} holds no JSONL, JSON, Parquet, CSV or TSV file.")
    if subset is None and len(by_subset) == 1:
        return next(iter(by_subset.values()))
    if (subset or "default") not in by_subset:
        problem = f"has no subset {subset!r}" if subset else "has several subsets"
        raise Refusal("DataNotFound", f"{field}: {path} {problem}. Set subset to one of: {', '.join(by_subset)}.")
    return by_subset[subset or "default"]


def _split(name: str) -> str:
    found = (split for split, words in _SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()))
    return next(found, "")
