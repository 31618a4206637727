"""Reads an environment's files into training tasks and held-out ones."""

import hashlib
import json
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rljob import seeds
from rljob.envs.datasets.columns import BadRow, Columns, names_to_expect
from rljob.envs.datasets.sources import sources
from rljob.envs.tasks import Selection, Spool, Task, Tasks
from rljob.models.chat import Chat
from rljob_api.errors import Refusal
from rljob_api.spec import Environment

# Without an evalPath, at most one task in this many is held out.
HELD_OUT_ONE_IN = 5


@dataclass(frozen=True)
class Context:
    chat: Chat
    max_prompt_tokens: int
    held_out_limit: int
    resolve: Callable[[str, str], Path]
    notice: Callable[[str], None]


@dataclass(frozen=True)
class Loaded:
    train: Tasks
    held_out: Tasks
    everything: Tasks
    """All tasks of `path`, in the order of the file."""
    prompt_tokens: NDArray[np.int64]
    too_long: int
    digest: str


@dataclass(frozen=True)
class _Table:
    tasks: Spool
    lengths: NDArray[np.int64]
    prompts: NDArray[np.int64]
    """A hash of each prompt, by which its copies are found."""
    usable: NDArray[np.intp]
    digest: str


def load(environment: Environment, field: str, context: Context) -> Loaded:
    dataset = environment.dataset
    main = _read(environment, dataset.path, field, "path", context)
    other = _read(environment, dataset.eval_path, field, "evalPath", context) if dataset.eval_path else None
    if other:
        barred, held_out = other.prompts, Selection(other.tasks, _sample(other, context.held_out_limit).tolist())
    else:
        distinct = len(np.unique(main.prompts[main.usable]))
        most = distinct if environment.weight == 0 else min(max(distinct // HELD_OUT_ONE_IN, 1), distinct - 1)
        chosen = _sample(main, min(context.held_out_limit, most))
        barred, held_out = main.prompts[chosen], Selection(main.tasks, chosen.tolist())

    train = main.usable[~np.isin(main.prompts[main.usable], barred)]
    if environment.weight > 0:
        if len(train) == 0:
            raise Refusal(
                "InvalidData", f"{field}: every task is also in evalPath, and held-out tasks are never trained on."
            )
        if other and (shared := len(main.usable) - len(train)):
            context.notice(f"{environment.name}: {shared} training tasks are also in evalPath, and are not trained on.")
    if context.held_out_limit and not held_out:
        context.notice(f"{environment.name} has only one prompt, so nothing is held out for evaluation.")
    digest = hashlib.sha256((main.digest + (other.digest if other else "")).encode()).hexdigest()[:16]
    too_long = len(main.tasks) - len(main.usable)
    return Loaded(Selection(main.tasks, array("q", train)), held_out, main.tasks, main.lengths, too_long, digest)


def _sample(table: _Table, count: int) -> NDArray[np.intp]:
    """The tasks whose prompts hash lowest: the same ones whatever the seed or the order of the file."""
    _, firsts = np.unique(table.prompts[table.usable], return_index=True)
    return np.sort(table.usable[firsts[:count]])


def _read(environment: Environment, path: str, field: str, key: str, context: Context) -> _Table:
    dataset, tasks, digest = environment.dataset, Spool(environment.name), hashlib.sha256()
    lengths, prompts = array("q"), array("q")
    for source in sources(path, f"{field}.{key}", context.resolve, names_to_expect(dataset), context.notice):
        columns = None
        for number, row in enumerate(source.rows, 1):
            place = f"{source.name}, row {number}"
            try:
                columns = columns or Columns.recognise(dataset, row, field)
                task = Task(environment.name, place, columns.messages(row), columns.with_answer(row))
                lengths.append(_length(task, context.chat))
            except BadRow as error:
                raise Refusal("InvalidData", f"{place} {error}.") from None
            tasks.append(task)
            said = [" ".join(message["content"].split()) for message in task.messages if message["role"] != "system"]
            prompts.append(seeds.derive(*said))
            digest.update(json.dumps(row, sort_keys=True).encode())
    if not tasks:
        raise Refusal("InvalidData", f"{field}.{key}: {path} has no rows.")

    usable = np.flatnonzero(np.asarray(lengths) <= context.max_prompt_tokens)
    room = f"the {context.max_prompt_tokens} tokens that model.maxLength leaves beside sampling.maxNewTokens"
    if len(usable) == 0:
        raise Refusal("PromptsTooLong", f"{path}: every prompt is longer than {room}. The shortest has {min(lengths)}.")
    if too_long := len(tasks) - len(usable):
        context.notice(
            f"{path}: {too_long} of {len(tasks)} prompts are longer than {room}, and are left out. "
            f"The longest has {max(lengths)}."
        )
    return _Table(tasks, np.asarray(lengths), np.asarray(prompts), usable, digest.hexdigest())


def _length(task: Task, chat: Chat) -> int:
    try:
        text = chat.render(task.messages)
        text.encode()
    except Refusal as error:
        raise BadRow(f"cannot be shown to the model. {error}") from None
    except UnicodeEncodeError as error:
        raise BadRow(f"has half of a character, {error.object[error.start]!r}, in its prompt. Remove it") from None
    return len(chat.encode(text))
