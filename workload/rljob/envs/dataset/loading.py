"""Reads an environment's files into training tasks and held-out ones."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rljob import seeds
from rljob.envs import splitting
from rljob.envs.dataset import sources
from rljob.envs.dataset.columns import BadRow, Columns, names_to_expect
from rljob.envs.dataset.options import ReadOptions
from rljob.envs.dataset.row_checks import RowChecks
from rljob.envs.splitting import MEASURED_PROMPTS, LoadContext, Table
from rljob.envs.tasks import DiskTaskList, Task, TaskSplits
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, EnvironmentSpec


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
    return replace(splitting.split(environment, main, other, context), files=names)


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
    table = splitting.table_of(tasks, lengths, prompts, digest.hexdigest(), path, context)
    return replace(table, usable=np.setdiff1d(table.usable, np.asarray(unscorable, np.intp)), unseen_columns=unseen)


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
