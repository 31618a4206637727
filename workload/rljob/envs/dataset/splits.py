"""Sorts the files of a folder or a glob into subsets and splits by their names, as on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence

from rljob.envs.rules import CURRENT_RULES
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

HELD_OUT_SPLITS = ("validation", "test")
# Matches words that only happen to end in "test", such as contest, latest and pytest.
_WORDS_ENDING_IN_TEST = (
    "(con|pro|at|de|py|unit|la|grea|shor|fas|hot|smar|[lt]igh|brigh|sof|cu|stric|nea|quie|fit|swee|swif"
    "|whi)tests?(?![a-z])"
)
# Matches the extension of a data file, for each edition of the rules.
_DATA_EXTENSION = {
    1: r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?$",
    2: r"\.(jsonl|ndjson|json|parquet|pq|csv|tsv|arrow|feather|xlsx|xls|ods)(\.(gz|bz2|xz|zst|zip))?$",
}
# Matches a word that names each split, such as trainset, dev, mytest or holdout, for each edition of the rules.
_SPLIT_WORDS = {
    1: {"train": "train|training", "validation": "validation|valid|val|dev|eval|evaluation", "test": "test|testing"},
    2: {
        "train": "train(ing|val)?(set|data|split)?s?",
        "validation": "(val(id(ation|ate)?)?|dev(elopment)?|eval(uation)?)(set|data|split)?s?|[a-z]+validation",
        "test": (
            rf"(?!{_WORDS_ENDING_IN_TEST})[a-z]*test(ing|set|data|split|mini|question|problem|sample|example|task)?s?"
            rf"|h[eo]ld ?out"
        ),
    },
}
# Matches names that start with . or _, Excel's lock files, and the metadata and caches that `datasets` saves.
_NOT_DATA = re.compile(r"(^|/)(\.|_|~\$|dataset_(infos?|dict)\.json$|state\.json$|(cache|indices)\b[^/]*\.arrow$)")


def select_files(
    names: Sequence[str], subset: str | None, path: str, field: str, rules: int = CURRENT_RULES
) -> dict[str, list[str]]:
    """Selects the data files of one subset from a folder's file `names`, and groups them as `group_by_split` does.

    A file's subset is its first folder that is named neither "data" nor after a split, or else "default". `path` and
    `field` are for messages.
    """
    by_subset: dict[str, list[str]] = {}
    for name in sorted(names):
        if has_data_extension(name, rules) and not _NOT_DATA.search(name):
            folders = (part for part in name.split("/")[:-1] if part != "data" and not splits_named_in(part, rules))
            by_subset.setdefault(next(folders, "default"), []).append(name)
    if not by_subset:
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: {path} holds no JSONL, JSON, Parquet, Arrow, CSV or Excel file."
        )
    if not subset and len(by_subset) == 1:
        [subset] = by_subset
    if (subset or "default") not in by_subset:
        problem = f"has no subset {subset!r}" if subset else "has several subsets"
        raise Refusal(
            Reason.DATA_NOT_FOUND, f"{field}: {path} {problem}. Set subset to one of: {', '.join(by_subset)}."
        )
    return group_by_split(by_subset[subset or "default"], path, field, rules)


def has_data_extension(name: str, rules: int = CURRENT_RULES) -> bool:
    return re.search(_DATA_EXTENSION[rules], name, re.IGNORECASE) is not None


def group_by_split(names: Sequence[str], path: str, field: str, rules: int = CURRENT_RULES) -> dict[str, list[str]]:
    """Groups file names under "train", "validation" and "test". Those that name no split are under the key ""."""
    if rules > 1:
        _require_one_format(names, path, field)
    by_split: dict[str, list[str]] = {}
    for name in names:
        splits = splits_named_in(name, rules)
        if "train" in splits and len(splits) > 1 and rules > 1:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{field}: in {path}, the name {name} says both train and {splits[1]}. "
                "Rename it, or name the files in path and evalPath.",
            )
        by_split.setdefault(splits[0] if splits else "", []).append(name)
    return by_split


def splits_named_in(name: str, rules: int = CURRENT_RULES) -> list[str]:
    """Returns the splits that a file's or folder's name mentions as a whole word."""
    if rules > 1:
        # Separate camel case, as in mathTest, and turn held-out and hold_out into two words.
        name = re.sub(r"(?<=[a-z])(?=Train|Test|Val|Dev)|(?<=held)[-_](?=out)|(?<=hold)[-_](?=out)", " ", name)
    return [
        split
        for split, words in _SPLIT_WORDS[rules].items()
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())
    ]


def _require_one_format(names: Sequence[str], path: str, field: str) -> None:
    """Refuses files that differ only in their extension, because a table in two formats would be read twice."""
    name_by_stem: dict[str, str] = {}
    for name in names:
        stem = os.path.normcase(re.sub(_DATA_EXTENSION[CURRENT_RULES], "", name, flags=re.IGNORECASE))
        first_name = name_by_stem.setdefault(stem, name)
        if first_name != name:
            problem = f"{path} has both {first_name} and {name}, which may hold the same tasks"
            raise Refusal(Reason.INVALID_DATA, f"{field}: {problem}. Name the files in path and evalPath.")
