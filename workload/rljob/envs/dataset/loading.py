"""Reads an environment's files into training tasks and held-out ones."""

import hashlib
import json
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rljob import seeds
from rljob.envs.dataset import sources
from rljob.envs.dataset.columns import BadRow, Columns, names_to_expect
from rljob.envs.dataset.options import RULES, ReadOptions
from rljob.envs.dataset.row_checks import RowChecks
from rljob.envs.tasks import DiskTaskList, Task, TaskList, TaskSplits, TaskSubset
from rljob.models.chat import Chat
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, EnvironmentSpec

# Without held-out tasks of its own, at most one task in this many is held out.
HELD_OUT_ONE_IN = 5
MEASURED_PROMPTS = 10_000


@dataclass(frozen=True)
class LoadContext:
    chat: Chat
    max_prompt_tokens: int
    held_out_limit: int
    resolve: Callable[[str, str], Path]
    notice: Callable[[str], None]
    tool_tokens: int = 0
    """What the tools' descriptions add to every prompt."""
    trains: bool = False
    rules: int = RULES
    shared_limit: int | None = None
    """For a benchmark whose path another environment trains on, the most that it may hold out of those tasks."""


@dataclass(frozen=True)
class Table:
    tasks: TaskList
    lengths: NDArray[np.int32]
    """In tokens for the first prompts and for any that could be too long. For the others, a bound."""
    prompts: NDArray[np.int64]
    """For each task a hash of its prompt and one of its row, by which its copies are found under any template."""
    usable: NDArray[np.intp]
    digest: str
    too_long: int
    unseen_columns: Sequence[str] = ()


def load(environment: EnvironmentSpec, dataset: DatasetSpec, field: str, context: LoadContext) -> TaskSplits:
    found = sources.find(dataset.path, dataset.subset, f"{field}.path", context.resolve, context.rules)
    if context.trains:
        found.require_trainable(dataset.path, f"{field}.path")
    own, apart = (found.main, found.held_out) if found.main else (found.held_out, ())
    options = apart_options = ReadOptions(dataset.encoding, None if found.is_folder else dataset.subset, context.rules)
    if dataset.eval_path:
        subset = dataset.subset if dataset.eval_path == dataset.path else None
        named = sources.find(dataset.eval_path, subset, f"{field}.evalPath", context.resolve, context.rules)
        apart = (named.held_out or named.main) if named.is_folder else named.everything
        apart_options = replace(options, sheet=None if named.is_folder else subset)
    if context.shared_limit is not None and not apart:
        context.notice(f"{environment.name} has another environment's training tasks, so only some are evaluated.")
        context = replace(context, held_out_limit=context.shared_limit)
    if environment.weight == 0 and context.rules > 1 and apart:  # A benchmark has only held-out tasks.
        own = apart if dataset.eval_path or found.is_folder else found.everything
        options, apart = apart_options, ()
    elif environment.weight == 0 and not found.is_folder:
        own = found.everything
    main = _read(environment.name, dataset, own, options, field, context)
    other = _read(environment.name, dataset, apart, apart_options, field, context) if apart else None
    trained = own if environment.weight else ()
    held_out = apart or own
    files = {"train": trained, "heldOut": held_out if context.held_out_limit else ()}
    used = {source.location for source in (*trained, *held_out)}
    files["ignored"] = [source for source in found.everything if source.location not in used]
    names = {use: [source.name for source in listed] for use, listed in files.items()}
    return replace(split(environment, main, other, context), files=names)


def split(environment: EnvironmentSpec, main: Table, other: Table | None, context: LoadContext) -> TaskSplits:
    """Holds out tasks of `other`, or else some of `main`."""
    if other:
        barred, held_out = other.prompts, TaskSubset(other.tasks, _sample(other, context.held_out_limit))
    else:
        distinct = len(np.unique(main.prompts[main.usable, 0]))
        most = distinct if environment.weight == 0 else min(max(distinct // HELD_OUT_ONE_IN, 1), distinct - 1)
        chosen = _sample(main, min(context.held_out_limit, most))
        barred, held_out = main.prompts[chosen], TaskSubset(main.tasks, chosen)
    if context.held_out_limit and not held_out:
        context.notice(f"{environment.name} has only one prompt, so nothing is held out for evaluation.")
    return TaskSplits(
        train=TaskSubset(main.tasks, main.usable if environment.weight else main.usable[:0]),
        held_out=held_out,
        everything=main.tasks,
        digest=hashlib.sha256((main.digest + (other.digest if other else "")).encode()).hexdigest()[:16],
        prompt_tokens=main.lengths[:MEASURED_PROMPTS].tolist(),
        too_long=main.too_long,
        apart=other.tasks if other else (),
        unseen_columns=main.unseen_columns,
        prompts=main.prompts,
        barred=barred,
    )


def without_held_out(supplies: dict[str, TaskSplits], notice: Callable[[str], None]) -> dict[str, TaskSplits]:
    """A prompt that any environment holds out is trained on in none."""
    barred = np.concatenate([supply.barred.ravel() for supply in supplies.values()])
    kept = dict(supplies)
    for name, supply in supplies.items():
        if isinstance(train := supply.train, TaskSubset) and len(train):
            indices = train.indices[~np.isin(supply.prompts[train.indices], barred).any(axis=1)]
            if len(indices) == 0:
                raise Refusal(
                    Reason.INVALID_DATA,
                    f"Every task of {name} is also held out, and held-out tasks are never trained on.",
                )
            own = len(supply.held_out) if getattr(supply.held_out, "tasks", None) is train.tasks else 0
            if shared := len(train) - len(indices) - own:
                notice(f"{name}: {shared} training tasks have the prompt of a held-out one, and are left out.")
            kept[name] = replace(supply, train=TaskSubset(train.tasks, indices))
    return kept


def _sample(table: Table, count: int) -> NDArray[np.intp]:
    """The tasks whose prompts hash lowest: the same ones whatever the seed or the order of the file."""
    _, firsts = np.unique(table.prompts[table.usable, 0], return_index=True)
    return np.sort(table.usable[firsts[:count]])


def _read(
    name: str,
    dataset: DatasetSpec,
    files: Sequence[sources.DataFile],
    options: ReadOptions,
    field: str,
    context: LoadContext,
) -> Table:
    tasks, digest, lengths, prompts = DiskTaskList(name), hashlib.sha256(), array("i"), array("q")
    checks = RowChecks(dataset, field, context.notice) if context.rules > 1 else None
    unscorable: list[int] = []
    unseen: list[str] = []
    for source in files:
        columns = None
        for number, row in enumerate(source.rows(names_to_expect(dataset), context.notice, options), 1):
            place = f"{source.name}, row {number}"
            try:
                columns = columns or Columns.recognise(dataset, row, field, context.rules)
                task = Task(name, place, columns.messages(row), columns.with_answer(row), columns.is_conversation(row))
                lengths.append(length_of(task, context, exact=len(tasks) < MEASURED_PROMPTS))
                if checks and not checks.can_score(task, row, columns):
                    unscorable.append(len(tasks))
            except BadRow as error:
                raise Refusal(Reason.INVALID_DATA, f"{place} {error}.") from None
            if not tasks:
                unseen = columns.unseen(row, task.messages)
            tasks.append(task)
            own = [each for each in task.messages if each["role"] != "system"][2 * len(dataset.examples) :]
            prompts.append(seeds.derive(*(" ".join(message["content"].split()) for message in own)))
            prompts.append(seeds.derive(content := json.dumps(row, sort_keys=True)))
            digest.update(content.encode())
    path = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    if not tasks:
        raise Refusal(Reason.INVALID_DATA, f"{files[0].field}: there are no rows in {path}.")
    if checks:
        checks.finish(len(tasks))
    table = table_of(tasks, lengths, prompts, digest.hexdigest(), path, context)
    return replace(table, usable=np.setdiff1d(table.usable, np.asarray(unscorable, np.intp)), unseen_columns=unseen)


def table_of(
    tasks: TaskList, lengths: Sequence[int], prompts: Sequence[int], digest: str, path: str, context: LoadContext
) -> Table:
    usable = np.flatnonzero(np.asarray(lengths) <= context.max_prompt_tokens)
    room = f"the {context.max_prompt_tokens} tokens that model.maxLength leaves beside sampling.maxNewTokens"
    if len(usable) == 0:
        raise Refusal(
            Reason.PROMPTS_TOO_LONG, f"{path}: every prompt is longer than {room}. The shortest has {min(lengths)}."
        )
    if too_long := len(tasks) - len(usable):
        context.notice(
            f"{path}: {too_long} of {len(tasks)} prompts are longer than {room}, and are left out. "
            f"The longest has {max(lengths)}."
        )
    return Table(tasks, np.asarray(lengths), np.asarray(prompts).reshape(-1, 2), usable, digest, too_long)


def length_of(task: Task, context: LoadContext, exact: bool) -> int:
    try:
        text = context.chat.render(task.messages)
        size = len(text.encode())
    except Refusal as error:
        raise BadRow(f"cannot be shown to the model. {error}") from None
    except UnicodeEncodeError as error:
        raise BadRow(f"has half of a character, {error.object[error.start]!r}, in its prompt. Remove it") from None
    # A token holds at least one byte, so a short text cannot be too long, and tokenising is most of the work here.
    bound = size + 1 + context.tool_tokens
    if not exact and bound <= context.max_prompt_tokens:
        return bound
    # Of a text that is far too long, only the start is counted, and the rest is estimated from it.
    start = context.chat.start_beyond(text, context.max_prompt_tokens)
    return len(context.chat.encode(start)) * len(text) // max(len(start), 1) + context.tool_tokens
