"""Prepares a run's episodes for the report.

The page gets a short summary of each group. The episodes themselves are stored in packs: compressed JSON lists of
groups, which the page decompresses on demand.
"""

import base64
import gzip
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from rljob.storage import episode_files, episode_images
from rljob.storage.layout import SUSPECTS_FOLDER
from rljob_api import redaction
from rljob_api.base import Json
from rljob_cli.jobs import suspects
from rljob_cli.jobs.episodes import is_fault
from rljob_cli.jobs.runs import RunReader

PACK_BYTES = 2**19
"""A pack is closed once its JSON exceeds this size."""
MAX_ERRORS = 20
MAX_FINDINGS = 200
# An earlier release stored URLs together with their access tokens in these fields of an episode.
FIELDS_WITH_URLS = ("task", "error")


@dataclass
class EpisodeIndex:
    """What the page knows about a run's episodes without opening a pack."""

    groups: list[Json] = field(default_factory=list)
    """A summary of each group. Its `pack` is the number of its pack, `place` is its index in that pack, `varied` says
    whether its rewards differ, and `ends` lists its episodes' stop reasons."""
    errors: list[Json] = field(default_factory=list)
    """The most common errors, each with its environment and count."""
    episode_count: int = 0
    omitted_file_count: int = 0
    image_paths: list[str] = field(default_factory=list)
    """The images that the episodes show, with those of the most telling steps first."""


def pack_episodes(run: RunReader, max_bytes: int, packs: list[str]) -> EpisodeIndex:
    """Reads at most `max_bytes` of a run's episode files, appends their groups to `packs`, and returns the index."""
    sizes = run.folder.backend.sizes(episode_files.FOLDER)
    sizes = {name: size for name, size in sizes.items() if episode_files.step_of(name) is not None}
    # The files are in the order of their priority here, and are read in the order of their steps.
    image_paths: dict[str, list[str]] = {name: [] for name in _select_files(sizes, max_bytes)}
    file_names = sorted(image_paths, key=lambda name: (episode_files.step_of(name), name.startswith("eval")))
    index = EpisodeIndex(omitted_file_count=len(sizes) - len(file_names))
    error_counts: Counter[tuple[str, str]] = Counter()
    pending_groups: list[str] = []
    pending_bytes = 0
    for name in file_names:
        for group in _read_groups(run, name):
            index.groups.append(_summarize_group(group) | {"pack": len(packs), "place": len(pending_groups)})
            index.episode_count += len(group)
            image_paths[name] += episode_images.paths_in(
                message for episode in group for message in episode["messages"]
            )
            error_counts.update((episode["environment"], episode["error"]) for episode in group if episode.get("error"))
            group_json = json.dumps(group, separators=(",", ":"))
            pending_groups.append(group_json)
            pending_bytes += len(group_json)
            if pending_bytes > PACK_BYTES:
                packs.append(_encode_pack(pending_groups))
                pending_groups = []
                pending_bytes = 0
    if pending_groups:
        packs.append(_encode_pack(pending_groups))
    index.image_paths = [path for paths in image_paths.values() for path in paths]
    index.errors = [
        {"environment": environment, "error": error, "count": count}
        for (environment, error), count in error_counts.most_common(MAX_ERRORS)
    ]
    return index


def pack_findings(run: RunReader, max_bytes: int, packs: list[str]) -> Json:
    """Returns the audit's newest findings and the numbers of findings and of their tasks.

    At most `max_bytes` of their episodes are appended to `packs`, each as a pack with one group of one episode.
    """
    findings = suspects.read_findings(run)
    sizes = run.folder.backend.sizes(SUSPECTS_FOLDER)
    remaining_bytes = max_bytes
    listed = []
    for finding in findings[:MAX_FINDINGS]:
        entry = redaction.redact_json(finding)
        size = sizes.get(suspects.episode_file_name(finding), 0)
        if size <= remaining_bytes and (episode := suspects.read_episode(run, finding)):
            remaining_bytes -= size
            entry["pack"] = len(packs)
            packs.append(_encode_pack([json.dumps([redaction.redact_known_secrets(episode)])]))
        listed.append(entry)
    tasks = {(finding["split"], finding["environment"], finding["task"]) for finding in findings}
    return {"listed": listed, "count": len(findings), "tasks": len(tasks)}


def _select_files(sizes: dict[str, int], max_bytes: int) -> Iterator[str]:
    """Yields files that together fit into `max_bytes`.

    The first and the last step come first. The steps between them follow, evenly spaced and at increasing density.
    """
    steps = {name: episode_files.step_of(name) or 0 for name in sizes}
    end_steps = (0, max(steps.values(), default=0))
    remaining_bytes = max_bytes
    for name in sorted(
        sizes, key=lambda name: (steps[name] in end_steps, episode_files.retention_priority(steps[name])), reverse=True
    ):
        if sizes[name] <= remaining_bytes:
            remaining_bytes -= sizes[name]
            yield name


def _read_groups(run: RunReader, name: str) -> list[list[Json]]:
    """Returns the episodes of one file in their groups, with secrets redacted."""
    groups: dict[int, list[Json]] = defaultdict(list)
    stored = list(run.read_jsonl(f"{episode_files.FOLDER}/{name}"))
    url_fields = [{key: episode[key] for key in FIELDS_WITH_URLS if key in episode} for episode in stored]
    redacted_url_fields = redaction.redact_json(url_fields)
    for episode, redacted_fields in zip(redaction.redact_known_secrets(stored), redacted_url_fields, strict=True):
        groups[episode["group"]].append(episode | redacted_fields)
    return list(groups.values())


def _summarize_group(group: list[Json]) -> Json:
    rewards = [episode["reward"] for episode in group if episode["reward"] is not None]
    return {name: group[0][name] for name in ("step", "split", "environment", "task")} | {
        "reward": round(statistics.fmean(rewards), 4) if rewards else None,
        "varied": len(set(rewards)) > 1,
        "faults": sum(map(is_fault, group)),
        "ends": sorted({episode["stopReason"] for episode in group}),
    }


def _encode_pack(groups_as_json: list[str]) -> str:
    content = f"[{','.join(groups_as_json)}]".encode()
    return base64.b64encode(gzip.compress(content, compresslevel=6, mtime=0)).decode()
