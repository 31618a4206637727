"""`rljob episodes`."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from rljob.storage import episodes
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec
from rljob_api.status import plain
from rljob_cli import terminal
from rljob_cli.jobs.runs import Run

SHOWN_CHARACTERS = 20_000


@dataclass(frozen=True)
class Filter:
    steps: range
    split: str | None = None
    environment: str | None = None
    stop_reason: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    faults: bool = False
    contains: str | None = None
    part: str | None = None
    """The label of a part of the reward. The bounds then apply to that part."""

    def passes(self, episode: Json) -> bool:
        reward = episode["rewards"].get(self.part) if self.part else episode["reward"]
        texts = (text.casefold() for text in (episode.get("error", ""), *map(_text_of, episode["messages"])))
        return (
            self.environment in (None, episode["environment"])
            and self.stop_reason in (None, episode["stopReason"])
            and (episode["reward"] is None or not self.faults)
            and (reward is not None or not self.part)
            and (self.min_reward is None or (reward is not None and reward >= self.min_reward))
            and (self.max_reward is None or (reward is not None and reward <= self.max_reward))
            and (self.contains is None or any(self.contains.casefold() in text for text in texts))
        )


def steps_in(text: str | None) -> range:
    if not (match := re.fullmatch(r"([0-9]{0,10})(-?)([0-9]{0,10})", text or "-")) or (match[3] and not match[2]):
        raise Refusal(Reason.INVALID_OPTION, f"--step {text}: write it as 12, 10-20 or 10-")
    return range(int(match[1] or 0), int(match[3] or 2**31 if match[2] else match[1]) + 1)


def show(run: Run, wanted: Filter, limit: int, as_json: bool) -> None:
    names = [each["name"] for each in run.record.spec["environments"]]
    if wanted.environment not in (None, *names):
        raise Refusal(Reason.INVALID_OPTION, f"--environment {wanted.environment}: the run has {', '.join(names)}.")
    if wanted.part:
        _require_part(run, wanted.part)
    count = 0
    for episode in itertools.islice(_matching(run, wanted), limit or None):
        if as_json:
            print(json.dumps(episode))
        else:
            terminal.out.print(Text("\n" * bool(count)) + _drawn(episode))
        count += 1
    if not count:
        terminal.notice("No episode matches.")


def _require_part(run: Run, part: str) -> None:
    environments = run.record.spec["environments"]
    datasets = [DatasetSpec.model_validate(each["dataset"]) for each in environments if "dataset" in each]
    labels = dict.fromkeys(label for dataset in datasets for label in dataset.reward_labels)
    # Only its verifiers know an agent's parts.
    if part not in labels and not any("agent" in each for each in environments):
        raise Refusal(
            Reason.INVALID_OPTION, f"--part {part}: the run's rewards have the parts {', '.join(labels) or 'none'}."
        )


def _matching(run: Run, wanted: Filter) -> Iterator[Json]:
    steps = {name: step for name in run.folder.names(episodes.FOLDER) if (step := episodes.step_of(name)) is not None}
    for name in sorted(steps, key=lambda name: (-steps[name], not name.startswith("train"))):
        if steps[name] in wanted.steps and name.startswith(wanted.split or ""):
            yield from filter(wanted.passes, run.lines(f"{episodes.FOLDER}/{name}"))


def _drawn(episode: Json) -> Text:
    reward = episode["reward"]
    parts = ", ".join(f"{name} {value:.3g}" for name, value in episode["rewards"].items() if value is not None)
    score = "fault" if reward is None else f"reward {reward:.3g}" + f" ({parts})" * bool(parts)
    where = f"step {episode['step']} {episode['split']}  {episode['environment']}  {episode['task']}"
    where += f" (id {episode['rowId']})" if "rowId" in episode else ""
    length = f"{episode['tokens']} tokens" if episode["messages"] else f"{episode['turns']} turns"
    title = f"{where}  {score}  {episode['stopReason']}, {length}"
    lines = [Text(plain(title).replace("\n", " "), "bold")]
    replies = [place for place, message in enumerate(episode["messages"]) if message["role"] == "assistant"]
    sampled = replies[max(len(replies) - episode["turns"], 0) :]
    for place, message in enumerate(episode["messages"]):
        lines.append(_quoted(message["role"], _text_of(message), "cyan" if place in sampled else ""))
    if "reference" in episode:
        lines.append(_quoted("reference", episode["reference"], "green"))
    lines += [_quoted(name, text, "dim") for name, text in episode.get("outputs", {}).items()]
    return Text("\n").join(lines + [_quoted("error", episode.get("error", ""), "red")] * ("error" in episode))


def _quoted(speaker: str, text: str, style: str) -> Text:
    """Behind the margin, no text can pass for another speaker's or another episode."""
    body = plain(text.expandtabs(), SHOWN_CHARACTERS).replace("\n", f"\n{'':10} | ")
    return Text.assemble((f"{plain(speaker, 10).replace(chr(10), ' '):>10} | ", "dim"), (body, style))


def _text_of(message: Json) -> str:
    content, calls = message.get("content") or "", message.get("tool_calls", [])
    pieces = [content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)]
    return "\n".join(filter(None, pieces + [json.dumps(call, ensure_ascii=False) for call in calls]))
