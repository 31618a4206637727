"""Collects demonstrations as tasks, and leaves out those that are too long or have nothing to train on."""

import hashlib
from array import array

import numpy as np

from rljob import seeds
from rljob.envs.dataset.row_values import BadRow
from rljob.envs.splitting import LoadContext, TaskTable
from rljob.envs.supervised.demonstrations import Demonstration, TooLong
from rljob.envs.tasks import DiskTaskList, Task
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The number of rows, from the start of the data, that are always tokenised to be measured.
MEASURED_ROWS = 1000
# How many more tokens the schemas of tools may take beside a row's own system message than they take alone.
TOOL_MARGIN = 16


class DemonstrationTable:
    """Builds the `TaskTable` of one source. Call `add` or `skip` for each row, and then `finish`."""

    def __init__(self, environment: str, context: LoadContext) -> None:
        self.tasks = DiskTaskList(environment)
        self._context = context
        self._digest = hashlib.sha256()
        self._lengths = array("i")
        self._hashes = array("q")
        self._keeps_thinking: bool | None = None
        """Whether the thinking of the first row that has any is trained."""
        self._skipped = 0
        self._first_skipped = ""

    def add(self, task: Task, prompt_hash: int, content: str) -> None:
        """Adds a task that has a demonstration. `content` identifies its row. Raises `BadRow`."""
        demonstration = Demonstration.of(task)
        self._lengths.append(self._measure(demonstration))
        if self._keeps_thinking is None and self._lengths[-1] <= self._context.max_length:
            self._keeps_thinking = demonstration.keeps_thinking(self._context.chat)
        self.tasks.append(task)
        self._hashes.extend((prompt_hash, seeds.derive(content)))
        self._digest.update(content.encode())

    def skip(self, task_id: str) -> None:
        """Counts a row that has no reply to train on."""
        self._skipped += 1
        self._first_skipped = self._first_skipped or task_id

    def finish(self, source: str) -> TaskTable:
        """Returns the table, with a notice about any rows that are left out. Raises a `Refusal` if all of them are."""
        notice = self._context.notice
        count = len(self.tasks) + self._skipped
        if not self.tasks:
            raise Refusal(
                Reason.INVALID_DATA,
                f"{source}: none of its {count} rows has both a user's message and a reply to train on. "
                "If the replies are in a column of their own, name it in dataset.completionColumn.",
            )
        if self._skipped:
            notice(
                f"{source}: {self._skipped} of {count} rows lack a user's message or a reply to train on, and are "
                f"left out. The first is {self._first_skipped}."
            )
        if self._keeps_thinking is False:
            notice(
                f"{source}: the replies' thinking is left out, because the chat template turns thinking off. "
                "To train on it, turn it on in spec.model.chatTemplateArgs."
            )
        lengths = np.asarray(self._lengths)
        fits = lengths <= self._context.max_length
        limit = f"model.maxLength of {self._context.max_length} tokens"
        if not fits.any():
            raise Refusal(
                Reason.PROMPTS_TOO_LONG,
                f"{source}: every row is longer than {limit}. The shortest has at least {lengths.min()}.",
            )
        too_long = int((~fits).sum())
        if too_long:
            notice(
                f"{source}: {too_long} of {count} rows are longer than {limit}, and are left out. The first is "
                f"{self.tasks[int(fits.argmin())].id}, and the longest has at least {lengths.max()}."
            )
        hashes = np.asarray(self._hashes).reshape(-1, 2)
        return TaskTable(self.tasks, lengths, hashes, np.flatnonzero(fits), self._digest.hexdigest(), too_long)

    def _measure(self, demonstration: Demonstration) -> int:
        """Returns the length of the longest row. After the first rows, it is only a bound for one that clearly fits."""
        context = self._context
        tool_tokens = context.tool_tokens + TOOL_MARGIN if context.tool_tokens and not demonstration.tools else 0
        try:
            bound = demonstration.byte_bound(context.chat) if len(self.tasks) >= MEASURED_ROWS else None
            if bound and bound + tool_tokens <= context.max_length:
                return bound + tool_tokens
            return max(map(len, demonstration.rows(context.chat, context.max_length))) + tool_tokens
        except TooLong as error:
            return error.tokens + tool_tokens
        except Refusal as error:
            raise BadRow(f"cannot be shown to the model. {error.message.rstrip('.')}") from None
        except UnicodeEncodeError as error:
            raise BadRow(f"has half of a character, {error.object[error.start]!r}. Remove it") from None
