"""Detects which columns of a dataset hold the replies to train on, and builds each row's demonstration."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rljob.envs.dataset.columns import PROMPT_COLUMNS, TOOL_COLUMNS, ColumnMapping, names_in_template
from rljob.envs.dataset.row_values import BadRow, find_column, get_cell, is_empty
from rljob.envs.supervised.demonstrations import Demonstration
from rljob.envs.supervised.messages import TRAINED, is_conversation, read_conversation, read_tools
from rljob.models.template_markup import assistant_message
from rljob.rewards import cells
from rljob.rewards.answers import as_text
from rljob_api.base import Json
from rljob_api.spec import DatasetSpec

# The usual names of columns, in order of preference. A worked solution comes before a bare answer.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
COMPLETION_COLUMNS = ("completion", "response", "output", "reply", "solution", "extra_info.answer", "answer", "target")
# Alpaca's layout has the prompt in two parts, of which the second is often empty.
ALPACA_COLUMNS = ("instruction", "input")
# LLaMA-Factory adds the earlier turns to that layout, as pairs of a prompt and a reply.
HISTORY_COLUMN = "history"


@dataclass(frozen=True)
class DemonstrationColumns:
    """How the columns of one file map to a demonstration. Methods may raise `BadRow`."""

    prompt_column: str | None
    """The column with the prompt or the whole conversation. None if the prompt comes from the template alone."""
    completion_column: str | None
    """None if the conversation has its replies."""
    tools_column: str | None
    reads_history: bool
    prompts: ColumnMapping
    """Completes a prompt as it would be for RL, and finds the answer for the rewards."""

    @classmethod
    def detect(cls, dataset: DatasetSpec, row: Json, field: str) -> Self:
        """Creates the mapping from the spec and a file's first row."""
        usual_prompts = (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, *(() if dataset.prompt_template else ALPACA_COLUMNS))
        prompt_column = _choose(row, dataset.prompt_column, usual_prompts)
        if prompt_column is None and (dataset.prompt_column or not dataset.prompt_template):
            raise _no_column(row, dataset.prompt_column, "prompt", field)
        completion_column = _choose(row, dataset.completion_column, COMPLETION_COLUMNS)
        if not dataset.completion_column and _has_own_replies(row, prompt_column, completion_column):
            completion_column = None
        elif completion_column is None:
            raise _no_column(row, dataset.completion_column, "completion", field)
        ignored = list(dataset.ignore_columns or ())
        tools_column = _choose(row, None, [name for name in TOOL_COLUMNS if name not in ignored])
        # Replies that are sampled for the rewards can call only the tools in dataset.tools.
        if tools_column and (dataset.tools or not dataset.rewards):
            ignored.append(tools_column)
        is_history_withheld = HISTORY_COLUMN in (*ignored, *names_in_template(dataset.prompt_template or ""))
        reads_history = not (is_history_withheld or is_conversation(get_cell(row, prompt_column or "")))
        if reads_history:
            ignored.append(HISTORY_COLUMN)
        settings = dataset.updated(prompt_column=prompt_column, ignore_columns=[*ignored, completion_column or ""])
        prompts = ColumnMapping.detect(settings, row, field)
        return cls(prompt_column, completion_column, tools_column, reads_history, prompts)

    def demonstration(self, row: Json, end_texts: Sequence[str]) -> Demonstration | None:
        """Returns the row's conversation up to its last reply to train on, or None if it has no such reply.

        A reply that already ends with one of the model's `end_texts` loses it, because the template adds its own.
        """
        self._refuse_undesirable(row)
        prompt = self._prompt(row)
        completion = self._completion(row)
        if self.prompt_column and not any(message["role"] == "user" for message in prompt):
            return None
        if self.completion_column and not is_conversation(get_cell(row, self.completion_column)):
            prompt = prompt[: _length_without_last_replies(prompt)]  # The completion replaces the conversation's reply.
        written = [*prompt, *completion]
        while written and not written[-1].get(TRAINED):
            written.pop()
        if not written:
            return None
        if self._has_plain_prompt(row):
            messages = [*self.prompts.messages(row), *written[len(prompt) :]]
        else:
            length = _length_without_last_replies(written)
            if not any(message["role"] == "user" for message in written[:length]):
                return None
            messages = [*self.prompts.messages(row | {self.prompt_column or "": written[:length]}), *written[length:]]

        first_question = next(index for index, message in enumerate(messages) if message["role"] == "user")
        if self.reads_history:
            after_examples = first_question + 2 * len(self.prompts.dataset.examples)
            messages[after_examples:after_examples] = _read_history(row.get(HISTORY_COLUMN))
        marked = [index for index, message in enumerate(messages) if message.pop(TRAINED, False)]
        trained = [index for index in marked if index > first_question]  # A greeting has no prompt to follow.
        for index in trained:
            messages[index]["content"] = _without_end_token(messages[index]["content"], end_texts)
        if not trained:
            return None
        tools = read_tools(row.get(self.tools_column), self.tools_column) if self.tools_column else []
        return Demonstration(messages, trained, tools, _template_args(row))

    def _refuse_undesirable(self, row: Json) -> None:
        """Refuses a row that TRL's layout of unpaired preferences marks as a reply to avoid."""
        is_ignored = "label" in (self.prompts.dataset.ignore_columns or ())
        if self.completion_column == "completion" and str(row.get("label")).lower() == "false" and not is_ignored:
            raise BadRow(
                "has the label false, which in preference data marks a completion to avoid. Remove such rows, "
                f"or to train on them list label in {self.prompts.field}.ignoreColumns"
            )

    def _has_plain_prompt(self, row: Json) -> bool:
        """Whether a template makes the user's message from the row's columns, none of which is a conversation."""
        return bool(self.prompts.template) and not is_conversation(get_cell(row, self.prompt_column or ""))

    def _prompt(self, row: Json) -> list[Json]:
        cell = get_cell(row, self.prompt_column or "")
        if self.prompt_column is None or is_empty(cell):
            return []
        if is_conversation(cell):
            return read_conversation(cell, self.prompt_column, trained=self.completion_column is None)
        return [{"role": "user", "content": "\n\n".join([_text(cell, self.prompt_column), *self._alpaca_input(row)])}]

    def _completion(self, row: Json) -> list[Json]:
        cell = get_cell(row, self.completion_column or "")
        if self.completion_column is None or is_empty(cell):
            return []
        if is_conversation(cell):
            return read_conversation(cell, self.completion_column, trained=True)
        return [assistant_message(_text(cell, self.completion_column)) | {TRAINED: True}]

    def _alpaca_input(self, row: Json) -> list[str]:
        instruction, second_part = (find_column(row, name) for name in ALPACA_COLUMNS)
        is_wanted = second_part and second_part not in (self.prompts.dataset.ignore_columns or ())
        if self.prompt_column != instruction or self.prompts.template or not is_wanted:
            return []
        value = get_cell(row, second_part or "")
        return [] if is_empty(value) else [as_text(value)]


def _text(cell: object, column: str) -> str:
    if isinstance(cell, dict) or (isinstance(cell, list) and (len(cell) > 1 or isinstance(cell[0], dict))):
        raise BadRow(f"has neither text nor a list of messages in the column {column!r}")
    return cell if isinstance(cell, str) else as_text(cell)


def _read_history(cell: object) -> list[Json]:
    """Returns the earlier turns in a cell of pairs. Their replies are trained too, as in LLaMA-Factory."""
    pairs = cells.parse_structured(cell)
    if is_empty(pairs):
        return []
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        raise BadRow(
            f"has something other than pairs of a prompt and a reply in the column {HISTORY_COLUMN!r}. "
            "Show it with promptTemplate, or list it in ignoreColumns"
        )
    messages = [
        {"role": role, "content": _text(text, HISTORY_COLUMN)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_conversation(messages, HISTORY_COLUMN, trained=True)


def _length_without_last_replies(messages: Sequence[Json]) -> int:
    return max((index + 1 for index, message in enumerate(messages) if message["role"] != "assistant"), default=0)


def _choose(row: Json, configured: str | None, usual: Sequence[str]) -> str | None:
    return next(filter(None, (find_column(row, name) for name in ([configured] if configured else usual))), None)


def _no_column(row: Json, configured: str | None, setting: str, field: str) -> BadRow:
    problem = f"has no column {configured!r}" if configured else f"has no column that is known to hold the {setting}"
    return BadRow(f"{problem}. Its columns are: {', '.join(row)}. Name one in {field}.{setting}Column")


def _has_own_replies(row: Json, prompt_column: str | None, completion_column: str | None) -> bool:
    """Whether the prompt's column is a whole conversation, so that any other column is not its completion."""
    if prompt_column is None or not is_conversation(get_cell(row, prompt_column)):
        return False
    messages = read_conversation(get_cell(row, prompt_column), prompt_column, trained=True)
    has_completion = completion_column is not None and is_conversation(get_cell(row, completion_column))
    return completion_column is None or (messages[-1]["role"] == "assistant" and not has_completion)


def _without_end_token(content: str, end_texts: Sequence[str]) -> str:
    end = next((text for text in end_texts if content.rstrip().endswith(text)), None)
    return content.rstrip().removesuffix(end) if end else content


def _template_args(row: Json) -> Json:
    """Returns the row's variables for the chat template, from TRL's column and from verl's."""
    written = cells.parse_structured(row.get("chat_template_kwargs")) or {}
    if not isinstance(written, dict):
        raise BadRow("has something other than an object in the column 'chat_template_kwargs'")
    thinks = row.get("enable_thinking")
    if isinstance(thinks, str):  # A CSV file has no booleans.
        thinks = {"true": True, "false": False}.get(thinks.strip().lower())
    return {name: value for name, value in ({"enable_thinking": thinks} | written).items() if value is not None}
