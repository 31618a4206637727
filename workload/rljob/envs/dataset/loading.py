"""Reads a dataset's files into training and held-out tasks."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rljob import seeds
from rljob.envs import splitting
from rljob.envs.dataset import sources
from rljob.envs.dataset.columns import ColumnMapping, expected_columns
from rljob.envs.dataset.read_options import ReadOptions
from rljob.envs.dataset.row_checks import RowChecks
from rljob.envs.dataset.row_images import ImageRow, ImageRowReader
from rljob.envs.dataset.row_values import BadRow
from rljob.envs.splitting import MEASURED_PROMPTS, LoadContext, TaskTable
from rljob.envs.tasks import DiskTaskList, Task, TaskSplits
from rljob.images import images_of, text_of
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, EnvironmentSpec

# Turns rows into tasks, given the environment's name, its dataset, the files and their options, and the spec's field.
TableReader = Callable[[str, DatasetSpec, Sequence[sources.DataFile], ReadOptions, str, LoadContext], TaskTable]


def load(
    environment: EnvironmentSpec,
    dataset: DatasetSpec,
    field: str,
    context: LoadContext,
    read_table: TableReader | None = None,
) -> TaskSplits:
    """Reads and splits a dataset. `field` is the dataset's path in the spec, for messages.

    Held-out tasks come from `evalPath`, or else from the validation or test files under `path`. If there are no such
    separate files, they are taken from the main ones. By default a task is a row's prompt.
    """
    read_table = read_table or _read_table
    files = sources.find(dataset.path, dataset.subset, f"{field}.path", context.resolve, context.rules)
    if context.trains:
        files.require_trainable(dataset.path, f"{field}.path")
    main_files = files.main or files.held_out
    separate_files = files.held_out if files.main else ()
    main_options = ReadOptions(dataset.encoding, None if files.is_folder else dataset.subset, context.rules)
    separate_options = main_options
    if dataset.eval_path:
        subset = dataset.subset if dataset.eval_path == dataset.path else None
        eval_files = sources.find(dataset.eval_path, subset, f"{field}.evalPath", context.resolve, context.rules)
        separate_files = (eval_files.held_out or eval_files.main) if eval_files.is_folder else eval_files.all_files
        separate_options = replace(main_options, sheet=None if eval_files.is_folder else subset)
    if context.shared_limit is not None and not separate_files:
        context.notice(f"{environment.name} has another environment's training tasks, so only some are evaluated.")
        context = replace(context, held_out_limit=context.shared_limit)

    is_benchmark = environment.weight == 0  # It is only evaluated, so its held-out data is its main data.
    if is_benchmark and context.rules > 1 and separate_files:
        main_files = separate_files if dataset.eval_path or files.is_folder else files.all_files
        main_options = separate_options
        separate_files = ()
    elif is_benchmark and not files.is_folder:
        main_files = files.all_files

    main = read_table(environment.name, dataset, main_files, main_options, field, context)
    separate = None
    if separate_files:
        separate = read_table(environment.name, dataset, separate_files, separate_options, field, context)

    train_files = () if is_benchmark else main_files
    held_out_files = separate_files or main_files
    used = {file.location for file in (*train_files, *held_out_files)}
    file_names = {
        "train": [file.name for file in train_files],
        "heldOut": [file.name for file in held_out_files] if context.held_out_limit else [],
        "ignored": [file.name for file in files.all_files if file.location not in used],
    }
    return replace(splitting.split(environment, main, separate, context), files=file_names)


def _read_table(
    environment: str,
    dataset: DatasetSpec,
    files: Sequence[sources.DataFile],
    options: ReadOptions,
    field: str,
    context: LoadContext,
) -> TaskTable:
    """Turns every row of `files` into a task, and measures and hashes it. Raises a `Refusal` for an invalid row."""
    tasks = DiskTaskList(environment)
    digest = hashlib.sha256()
    lengths = array("i")
    hashes = array("q")
    checks = RowChecks(dataset, field, context.notice) if context.rules > 1 else None
    unscorable: list[int] = []
    unseen_columns: list[str] = []
    for file in files:
        columns = None
        for number, image_row in enumerate(_read_rows(file, dataset, options, field, context), 1):
            row = image_row.row
            task_id = f"{file.name}, row {number}"
            try:
                columns = columns or ColumnMapping.detect(dataset, row, field, context.rules)
                text_messages = columns.messages(image_row.for_template)
                messages = image_row.place(text_messages, len(dataset.examples))
                task = Task(environment, task_id, messages, columns.with_answer(row), columns.is_conversational(row))
                lengths.append(prompt_length(task, context, exact=len(tasks) < MEASURED_PROMPTS))
                if checks and not checks.check_row(task, row, columns):
                    unscorable.append(len(tasks))
            except BadRow as error:
                raise Refusal(Reason.INVALID_DATA, f"{task_id} {error}.") from None
            if not tasks:
                unseen_columns = [
                    name for name in columns.unseen_columns(row, text_messages) if name not in image_row.columns
                ]
            tasks.append(task)
            hashes.append(prompt_hash(task.messages, len(dataset.examples)))
            row_json = image_row.to_text()
            hashes.append(seeds.derive(row_json))
            digest.update(row_json.encode())
    description = files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else "")
    if not tasks:
        raise Refusal(Reason.INVALID_DATA, f"{files[0].field}: there are no rows in {description}.")
    if checks:
        checks.finish(len(tasks))
    table = splitting.build_table(tasks, lengths, hashes, digest.hexdigest(), description, context)
    usable = np.setdiff1d(table.usable, np.asarray(unscorable, np.intp))
    return replace(table, usable=usable, unseen_columns=unseen_columns)


def _read_rows(
    file: sources.DataFile, dataset: DatasetSpec, options: ReadOptions, field: str, context: LoadContext
) -> Iterator[ImageRow]:
    """Returns a file's rows with their images, which edition 1 of the rules left out."""
    reads_images = context.rules > 1
    rows = file.rows(expected_columns(dataset), context.notice, replace(options, keeps_bytes=reads_images))
    if not reads_images:
        return map(ImageRow, rows)
    return ImageRowReader(dataset, field, file, context.chat.sees_images, context.notice).read(rows)


def prompt_hash(messages: Sequence[Json], examples: int) -> int:
    """Hashes a prompt and its images, ignoring system messages, few-shot `examples` and differences in whitespace."""
    without_system = [message for message in messages if message["role"] != "system"]
    without_examples = without_system[2 * examples :]
    texts = (" ".join(text_of(message["content"]).split()) for message in without_examples)
    return seeds.derive(*texts, *(image.digest for image in images_of(without_examples)))


def prompt_length(task: Task, context: LoadContext, *, exact: bool) -> int:
    """Returns the length of the task's prompt in tokens, including the schemas of tools.

    Without `exact`, an upper bound is returned for a prompt that clearly fits. The length of a prompt that is far too
    long is always estimated.
    """
    try:
        text = context.chat.render(task.messages)
        byte_count = len(text.encode())
        if images_of(task.messages):
            return context.chat.count_tokens(text) + context.tool_tokens
    except Refusal as error:
        raise BadRow(f"cannot be shown to the model. {error}") from None
    except UnicodeEncodeError as error:
        raise BadRow(f"has half of a character, {error.object[error.start]!r}, in its prompt. Remove it") from None
    # Tokenising takes most of the time of loading. A token holds at least one byte, so a short text cannot be too long.
    upper_bound = byte_count + 1 + context.tool_tokens
    if not exact and upper_bound <= context.max_prompt_tokens:
        return upper_bound
    # If the text is far too long, only a prefix is tokenised, and the count is extrapolated from it.
    prefix = context.chat.prefix_longer_than(text, context.max_prompt_tokens)
    return len(context.chat.encode(prefix)) * len(text) // max(len(prefix), 1) + context.tool_tokens
