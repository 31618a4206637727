"""Splits an environment's tasks into training and held-out ones, and leaves out those that are too long."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rljob.envs.tasks import TaskList, TaskSplits, TaskSubset
from rljob.models.chat import Chat
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec

# Without held-out tasks of its own, at most one task in this many is held out.
HELD_OUT_ONE_IN = 5
MEASURED_PROMPTS = 10_000
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class LoadContext:
    chat: Chat
    max_prompt_tokens: int
    held_out_limit: int
    base: Path
    """Where relative paths start."""
    resolve: Callable[[str, str], Path]
    notice: Callable[[str], None]
    rules: int
    """The edition of the rules for reading data that the run started with."""
    tool_tokens: int = 0
    """What the tools' descriptions add to every prompt."""
    trains: bool = False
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


def without_trained(supply: TaskSplits, trained: NDArray[np.int64], usable: TaskList | None) -> TaskSplits:
    """The supply with no held-out task among those whose hashes are `trained`. Any of `usable` may replace one."""
    held_out = supply.held_out
    if not isinstance(held_out, TaskSubset):
        return supply
    is_carved_out = held_out.tasks is supply.everything
    hashes = supply.prompts if is_carved_out else supply.barred

    def unseen(indices: Indices) -> Indices:
        kept: Indices = indices[~np.isin(hashes[indices], trained).any(axis=1)]
        return kept

    chosen = unseen(held_out.indices)
    if len(chosen) < len(held_out) and is_carved_out and isinstance(usable, TaskSubset):
        # Another template or length limit picks other tasks, while those held out so far are still unseen.
        spare = unseen(np.setdiff1d(usable.indices, held_out.indices))
        chosen = np.union1d(chosen, spare[: len(held_out) - len(chosen)])
    return replace(supply, held_out=TaskSubset(held_out.tasks, chosen))


def _sample(table: Table, count: int) -> NDArray[np.intp]:
    """The tasks whose prompts hash lowest: the same ones whatever the seed or the order of the file."""
    _, firsts = np.unique(table.prompts[table.usable, 0], return_index=True)
    return np.sort(table.usable[firsts[:count]])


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
