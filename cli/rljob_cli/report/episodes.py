"""A run's episodes for the page: a short line for each group, and the text in packs that are opened when asked for."""

import base64
import gzip
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rljob.storage import episodes
from rljob_api import redaction
from rljob_api.base import Json
from rljob_cli.jobs.runs import Run

PACK_BYTES = 2**19
MOST_ERRORS = 20
# In these, an earlier release stored addresses with their tokens.
LABELS = ("task", "error")


@dataclass
class Shelf:
    groups: list[Json] = field(default_factory=list)
    errors: list[Json] = field(default_factory=list)
    count: int = 0
    files_left_out: int = 0


def shelve(run: Run, budget: int, packs: list[str]) -> Shelf:
    """Reads at most `budget` bytes, and adds to `packs`."""
    sizes = run.folder.place.sizes(episodes.FOLDER)
    sizes = {name: size for name, size in sizes.items() if episodes.step_of(name) is not None}
    chosen = sorted(_within(sizes, budget), key=lambda name: (episodes.step_of(name), name.startswith("eval")))
    shelf, errors = Shelf(files_left_out=len(sizes) - len(chosen)), Counter[tuple[str, str]]()
    waiting: list[str] = []
    size = 0
    for group in (group for name in chosen for group in _groups(run, name)):
        shelf.groups.append(_line(group) | {"pack": len(packs), "place": len(waiting)})
        shelf.count += len(group)
        errors.update((each["environment"], each["error"]) for each in group if each.get("error"))
        waiting.append(json.dumps(group, separators=(",", ":")))
        if (size := size + len(waiting[-1])) > PACK_BYTES:
            packs.append(_packed(waiting))
            waiting, size = [], 0
    packs += [_packed(waiting)] if waiting else []
    shelf.errors = [
        {"environment": environment, "error": error, "count": count}
        for (environment, error), count in errors.most_common(MOST_ERRORS)
    ]
    return shelf


def _within(sizes: dict[str, int], budget: int) -> Iterator[str]:
    """The first and the last step, and then ever closer ones between them."""
    steps = {name: episodes.step_of(name) or 0 for name in sizes}
    ends = (0, max(steps.values(), default=0))
    for name in sorted(sizes, key=lambda name: (steps[name] in ends, episodes.worth(steps[name])), reverse=True):
        if sizes[name] <= budget:
            budget -= sizes[name]
            yield name


def _groups(run: Run, name: str) -> list[list[Json]]:
    found: dict[int, list[Json]] = defaultdict(list)
    stored = list(run.lines(f"{episodes.FOLDER}/{name}"))
    labels = redaction.hide_in_json([{key: episode[key] for key in LABELS if key in episode} for episode in stored])
    for episode, own_labels in zip(redaction.hide_values(stored), labels, strict=True):
        found[episode["group"]].append(episode | own_labels)
    return list(found.values())


def _line(group: list[Json]) -> Json:
    rewards = [each["reward"] for each in group if each["reward"] is not None]
    return {name: group[0][name] for name in ("step", "split", "environment", "task")} | {
        "reward": round(statistics.fmean(rewards), 4) if rewards else None,
        "varied": len(set(rewards)) > 1,
        "faults": len(group) - len(rewards),
        "ends": sorted({each["stopReason"] for each in group}),
    }


def _packed(groups: list[str]) -> str:
    return base64.b64encode(gzip.compress(f"[{','.join(groups)}]".encode(), 6, mtime=0)).decode()
