"""`rljob episodes`: prints the episodes that a run has stored."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from rljob.storage import episode_files
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec
from rljob_api.status import sanitize_text
from rljob_cli import terminal
from rljob_cli.jobs import suspects
from rljob_cli.jobs.runs import RunReader

MAX_MESSAGE_CHARACTERS = 20_000
MAX_STEP = 2**31


@dataclass(frozen=True)
class EpisodeFilter:
    """The conditions that an episode must meet to be printed. None means that there is no condition."""

    steps: range
    split: str | None = None
    environment: str | None = None
    stop_reason: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    only_faults: bool = False
    only_suspects: bool = False
    contains: str | None = None
    part: str | None = None
    """The label of a part of the reward. `min_reward` and `max_reward` then apply to that part."""

    def matches(self, episode: Json) -> bool:
        """Checks every condition except `steps`, `split` and `only_suspects`, which select whole files."""
        reward = episode["rewards"].get(self.part) if self.part else episode["reward"]
        texts = (text.casefold() for text in (episode.get("error", ""), *map(_message_text, episode["messages"])))
        return (
            self.environment in (None, episode["environment"])
            and self.stop_reason in (None, episode["stopReason"])
            and (is_fault(episode) or not self.only_faults)
            and (reward is not None or not self.part)
            and (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
            and (self.contains is None or any(self.contains.casefold() in text for text in texts))
        )


def is_fault(episode: Json) -> bool:
    """Returns whether a stored episode is a fault. One of an environment without rewards has no reward either."""
    return episode["reward"] is None and not episode.get("withoutReward")


def parse_step_range(text: str | None) -> range:
    """Parses the --step option, which is "12", "10-20", "10-" or "-20". Without the option, all steps match."""
    match = re.fullmatch(r"(?P<first>[0-9]{0,10})(?P<dash>-?)(?P<last>[0-9]{0,10})", text or "-")
    if not match or (match["last"] and not match["dash"]):
        raise Refusal(Reason.INVALID_OPTION, f"--step {text}: write it as 12, 10-20 or 10-")
    first = int(match["first"] or 0)
    last = int(match["last"] or MAX_STEP) if match["dash"] else first
    return range(first, last + 1)


def show(run: RunReader, episode_filter: EpisodeFilter, limit: int, as_json: bool) -> None:
    """Prints up to `limit` matching episodes, or all of them if `limit` is 0."""
    names = [environment["name"] for environment in run.record.spec["environments"]]
    if episode_filter.environment not in (None, *names):
        raise Refusal(
            Reason.INVALID_OPTION, f"--environment {episode_filter.environment}: the run has {', '.join(names)}."
        )
    if episode_filter.part:
        _require_reward_part(run, episode_filter.part)
    count = 0
    find_episodes = _matching_suspects if episode_filter.only_suspects else _matching_episodes
    for episode in itertools.islice(find_episodes(run, episode_filter), limit or None):
        if as_json:
            print(json.dumps(episode))
        else:
            separator = Text("\n" if count else "")
            terminal.out.print(separator + _render_episode(episode))
        count += 1
    if not count:
        terminal.notice("No episode matches.")


def _require_reward_part(run: RunReader, part: str) -> None:
    """Raises `Refusal` if the spec shows that no reward of the run has a part with this label."""
    environments = run.record.spec["environments"]
    datasets = [
        DatasetSpec.model_validate(environment["dataset"]) for environment in environments if "dataset" in environment
    ]
    labels = dict.fromkeys(label for dataset in datasets for label in dataset.reward_labels)
    # The parts of an agent's reward are named by its tasks' verifiers, so the spec does not list them.
    if part not in labels and not any("agent" in environment for environment in environments):
        raise Refusal(
            Reason.INVALID_OPTION, f"--part {part}: the run's rewards have the parts {', '.join(labels) or 'none'}."
        )


def _matching_episodes(run: RunReader, episode_filter: EpisodeFilter) -> Iterator[Json]:
    """Yields the matching episodes from the newest step backwards, with a step's training before its evaluation."""
    step_by_file = {}
    for name in run.folder.names(episode_files.FOLDER):
        if (step := episode_files.step_of(name)) is not None:
            step_by_file[name] = step
    for name in sorted(step_by_file, key=lambda name: (-step_by_file[name], not name.startswith("train"))):
        if step_by_file[name] in episode_filter.steps and name.startswith(episode_filter.split or ""):
            yield from filter(episode_filter.matches, run.read_jsonl(f"{episode_files.FOLDER}/{name}"))


def _matching_suspects(run: RunReader, episode_filter: EpisodeFilter) -> Iterator[Json]:
    """Yields the matching episodes of the audit's findings, from the newest step backwards."""
    for finding in suspects.read_findings(run):
        if finding["step"] in episode_filter.steps and episode_filter.split in (None, finding["split"]):
            episode = suspects.read_episode(run, finding)
            if episode and episode_filter.matches(episode):
                yield episode


def _render_episode(episode: Json) -> Text:
    """Returns an episode's title and transcript, with the replies that the model sampled in colour."""
    blocks = [Text(sanitize_text(_episode_title(episode)).replace("\n", " "), "bold")]
    if finding := episode.get("finding"):
        blocks.append(_render_block("finding", f"{finding['cause']}: {finding['message']}", "yellow"))
    elif "suspect" in episode:
        blocks.append(_render_block("suspect", episode["suspect"], "yellow"))
    # The model's replies are the last of the assistant's messages. Any before them are examples in the prompt.
    assistant_indexes = [index for index, message in enumerate(episode["messages"]) if message["role"] == "assistant"]
    sampled_indexes = assistant_indexes[max(len(assistant_indexes) - episode["turns"], 0) :]
    for index, message in enumerate(episode["messages"]):
        blocks.append(
            _render_block(message["role"], _message_text(message), "cyan" if index in sampled_indexes else "")
        )
    if "reference" in episode:
        blocks.append(_render_block("reference", episode["reference"], "green"))
    blocks += [_render_block(name, text, "dim") for name, text in episode.get("outputs", {}).items()]
    if "error" in episode:
        blocks.append(_render_block("error", episode["error"], "red"))
    return Text("\n").join(blocks)


def _episode_title(episode: Json) -> str:
    origin = f"step {episode['step']} {episode['split']}  {episode['environment']}  {episode['task']}"
    if "rowId" in episode:
        origin += f" (id {episode['rowId']})"
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode["rewards"].items() if value is not None)
    if episode["reward"] is None:
        score = "fault" if is_fault(episode) else "no reward"
    elif parts:
        score = f"reward {episode['reward']:.3g} ({parts})"
    else:
        score = f"reward {episode['reward']:.3g}"
    length = f"{episode['tokens']} tokens" if episode["messages"] else f"{episode['turns']} turns"
    return f"{origin}  {score}  {episode['stopReason']}, {length}"


def _render_block(label: str, text: str, style: str) -> Text:
    """Indents every line of `text` behind a margin, so that it cannot pose as another speaker or another episode."""
    single_line_label = sanitize_text(label, 10).replace("\n", " ")
    body = sanitize_text(text.expandtabs(), MAX_MESSAGE_CHARACTERS).replace("\n", f"\n{'':10} | ")
    return Text.assemble((f"{single_line_label:>10} | ", "dim"), (body, style))


def _message_text(message: Json) -> str:
    """Returns a chat message's content, followed by its tool calls as JSON."""
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else [_part_text(part) for part in content]
    parts += [json.dumps(call, ensure_ascii=False) for call in message.get("tool_calls", [])]
    return "\n".join(part for part in parts if part)


def _part_text(part: Json) -> str:
    """Returns a content part's text, or the size of its image and its path in the run folder."""
    if part.get("type") == "image":
        return f"[image, {part.get('width')} x {part.get('height')}: {part.get('file')}]"
    return str(part.get("text", "")).strip("\n")
