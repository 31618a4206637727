"""Sorts a folder's or a glob's files into subsets and splits, by their names."""

import os
import re
from collections.abc import Sequence

from rljob.envs.dataset.options import RULES
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

HELD_OUT = ("validation", "test")
_ENGLISH = (
    "(con|pro|at|de|py|unit|la|grea|shor|fas|hot|smar|[lt]igh|brigh|sof|cu|stric|nea|quie|fit|swee|swif"
    "|whi)tests?(?![a-z])"
)
# By the edition of the rules.
_DATA = {
    1: r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?$",
    2: r"\.(jsonl|ndjson|json|parquet|pq|csv|tsv|arrow|feather|xlsx|xls|ods)(\.(gz|bz2|xz|zst|zip))?$",
}
_SPLITS = {
    1: {"train": "train|training", "validation": "validation|valid|val|dev|eval|evaluation", "test": "test|testing"},
    2: {
        "train": "train(ing|val)?(set|data|split)?s?",
        "validation": "(val(id(ation|ate)?)?|dev(elopment)?|eval(uation)?)(set|data|split)?s?|[a-z]+validation",
        "test": (
            rf"(?!{_ENGLISH})[a-z]*test(ing|set|data|split|mini|question|problem|sample|example|task)?s?"
            rf"|h[eo]ld ?out"
        ),
    },
}
_NOT_DATA = re.compile(r"(^|/)(\.|_|~\$|dataset_(infos?|dict)\.json$|state\.json$|(cache|indices)\b[^/]*\.arrow$)")


def choose(names: Sequence[str], subset: str | None, path: str, field: str, rules: int = RULES) -> dict[str, list[str]]:
    """The data files of each split. Those that name none come under the key ''."""
    by_subset: dict[str, list[str]] = {}
    for name in sorted(names):
        if re.search(_DATA[rules], name, re.IGNORECASE) and not _NOT_DATA.search(name):
            folders = (part for part in name.split("/")[:-1] if part != "data" and not splits_in(part, rules))
            by_subset.setdefault(next(folders, "default"), []).append(name)
    if not by_subset:
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: {path} holds no JSONL, JSON, Parquet, Arrow, CSV or Excel file."
        )
    subset = subset or (next(iter(by_subset)) if len(by_subset) == 1 else None)
    if (subset or "default") not in by_subset:
        problem = f"has no subset {subset!r}" if subset else "has several subsets"
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: {path} {problem}. Set subset to one of: {', '.join(by_subset)}."
        )
    chosen = by_subset[subset or "default"]
    return by_split(chosen, path, field, rules)


def by_split(names: Sequence[str], path: str, field: str, rules: int = RULES) -> dict[str, list[str]]:
    if rules > 1:
        _require_one_format(names, path, field)
    found: dict[str, list[str]] = {}
    for name in names:
        named = splits_in(name, rules)
        if "train" in named and len(named) > 1 and rules > 1:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{field}: in {path}, the name {name} says both train and {named[1]}. "
                "Rename it, or name the files in path and evalPath.",
            )
        found.setdefault(named[0] if named else "", []).append(name)
    return found


def splits_in(name: str, rules: int = RULES) -> list[str]:
    """The splits that a name speaks of."""
    if rules > 1:
        name = re.sub(r"(?<=[a-z])(?=Train|Test|Val|Dev)|(?<=held)[-_](?=out)|(?<=hold)[-_](?=out)", " ", name)
    return [
        split for split, words in _SPLITS[rules].items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())
    ]


def _require_one_format(names: Sequence[str], path: str, field: str) -> None:
    """A table that is there in two formats would count twice."""
    seen: dict[str, str] = {}
    for name in names:
        stem = os.path.normcase(re.sub(_DATA[RULES], "", name, flags=re.IGNORECASE))
        if seen.setdefault(stem, name) != name:
            problem = f"{path} has both {seen[stem]} and {name}, which may hold the same tasks"
            raise Refusal(Reason.INVALID_DATA, f"{field}: {problem}. Name the files in path and evalPath.")
