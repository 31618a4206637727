"""The dataset environment of a supervised job: conversations from files, and optional rewards to evaluate with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rljob.envs.base import CheckContext, EnvironmentCheck
from rljob.envs.dataset import loading, sources
from rljob.envs.dataset.columns import expected_columns
from rljob.envs.dataset.environment import DatasetEnvironment, refuse_rendered_prompt
from rljob.envs.dataset.read_options import ReadOptions
from rljob.envs.dataset.row_checks import RowChecks
from rljob.envs.dataset.row_images import ImageRow, ImageRowReader
from rljob.envs.dataset.row_values import BadRow
from rljob.envs.splitting import LoadContext, TaskTable
from rljob.envs.supervised import preview
from rljob.envs.supervised.columns import COMPLETION_COLUMNS, CONVERSATION_COLUMNS, DemonstrationColumns
from rljob.envs.supervised.table import DemonstrationTable
from rljob.envs.tasks import Task, TaskSplits
from rljob.models.chat import ChatTokenizer
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec, EnvironmentSpec


class SupervisedDatasetEnvironment(DatasetEnvironment):
    """A dataset whose rows have replies. A task's prompt ends with the last user's message, for the rewards' sake."""

    @staticmethod
    def has_replies(settings: EnvironmentSpec) -> bool:
        """Whether a dataset of a supervised job is of this kind. A benchmark with rewards needs only prompts."""
        return settings.dataset is not None and (settings.weight > 0 or not settings.has_rewards)

    def tasks(self, context: LoadContext, field: str) -> TaskSplits:
        return loading.load(self.settings, self.dataset, f"{field}.dataset", context, _read_table)

    async def open(self, chat: ChatTokenizer) -> None:
        if self.dataset.rewards:
            await super().open(chat)
        else:  # No reply is sampled, so the model needs no parser for its tool calls.
            await self.tools.open()

    async def check(self, context: CheckContext) -> EnvironmentCheck:
        if self.dataset.rewards:
            check: EnvironmentCheck = await super().check(context)
        else:
            task = context.splits.all_tasks[0]
            refuse_rendered_prompt(task, context)
            check = EnvironmentCheck(task.messages, context.chat.render(task.messages, self.tool_schemas))
        rows = preview.describe_first_task(context.splits, context.chat, context.max_length, self.tool_schemas)
        return replace(check, trained_rows=rows)


def _read_table(
    environment: str,
    dataset: DatasetSpec,
    files: Sequence[sources.DataFile],
    options: ReadOptions,
    field: str,
    context: LoadContext,
) -> TaskTable:
    """Turns every row of `files` into a task with a demonstration. Raises a `Refusal` for an invalid row."""
    table = DemonstrationTable(environment, context)
    checks = RowChecks(dataset, field, context.notice)
    unscorable: list[int] = []
    expected = [*expected_columns(dataset), *CONVERSATION_COLUMNS, *COMPLETION_COLUMNS]
    for file in files:
        columns = None
        rows = file.rows(expected, context.notice, replace(options, keeps_bytes=True))
        reader = ImageRowReader(dataset, field, file, context.chat.sees_images, context.notice)
        for number, image_row in enumerate(reader.read(rows), 1):
            task_id = f"{file.name}, row {number}"
            row = image_row.row
            try:
                columns = columns or DemonstrationColumns.detect(dataset, row, field)
                task = _to_task(environment, task_id, image_row, columns, context)
                if task is None:
                    table.skip(task_id)
                    continue
                if not checks.check_row(task, row, columns.prompts):
                    unscorable.append(len(table.tasks))
                table.add(task, loading.prompt_hash(task.messages, len(dataset.examples)), image_row.to_text())
            except BadRow as error:
                raise Refusal(Reason.INVALID_DATA, f"{task_id} {error}.") from None
    result = table.finish(files[0].name + (f" and {len(files) - 1} more" if len(files) > 1 else ""))
    checks.finish(len(table.tasks))
    return replace(result, usable=np.setdiff1d(result.usable, np.asarray(unscorable, np.intp)))


def _to_task(
    environment: str, task_id: str, image_row: ImageRow, columns: DemonstrationColumns, context: LoadContext
) -> Task | None:
    """Returns a row's task, or None if it has nothing to train on."""
    dataset = columns.prompts.dataset
    demonstration = columns.demonstration(image_row.for_template, context.chat.end_texts)
    if demonstration is None:
        return None
    messages = image_row.place(demonstration.messages, len(dataset.examples))
    prompt_length = 1 + max(index for index, message in enumerate(messages) if message["role"] == "user")
    row = columns.prompts.with_answer(image_row.row) if dataset.rewards else {}
    conversational = columns.prompts.is_conversational(image_row.row)
    return replace(demonstration, messages=messages).to_task(environment, task_id, prompt_length, row, conversational)
