"""Which columns hold the prompt and the answer, and how a row becomes chat messages."""

import contextlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from rljob.envs.answers import as_text
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import Dataset

# In order of preference. ROLL has both `messages` and `prompt`, and only the first has its system message.
PROMPTS = ("messages", "prompt", "question", "problem", "query")
ANSWERS = (
    "answer",
    "ground_truth",
    "reward_model.ground_truth",
    "final_answer",
    "solution",
    "canonical_solution",
    "target",
    "label",
)


class BadRow(Exception):
    """The message reads on from the row's place."""


def fold(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", column).lower()


def names_to_expect(dataset: Dataset) -> list[str]:
    return [name for name in (dataset.prompt_column, dataset.answer_column, *PROMPTS, *ANSWERS) if name]


@dataclass(frozen=True)
class Columns:
    dataset: Dataset
    prompt: str | None
    answer: str | None
    template: jinja2.Template | None

    @classmethod
    def recognise(cls, dataset: Dataset, row: Json, field: str) -> Self:
        def choose(named: str | None, usual: Iterable[str], setting: str, needed: bool) -> str | None:
            paths = (path for name in ([named] if named else usual) if (path := _path(row, name)))
            if (found := next(paths, None)) or not (named or needed):
                return found
            problem = f"has no column {named!r}" if named else f"has no column that is known to hold the {setting}"
            raise BadRow(f"{problem}. Its columns are: {', '.join(row)}. Name one in {field}.{setting}Column")

        prompt = choose(dataset.prompt_column, PROMPTS, "prompt", needed=not dataset.prompt_template)
        answer = choose(dataset.answer_column, ANSWERS, "answer", dataset.needs_answers)
        return cls(dataset, prompt, answer, _compile(dataset.prompt_template, field))

    def is_conversation(self, row: Json) -> bool:
        return self.prompt is not None and isinstance(_parsed(_cell(row, self.prompt)), list)

    def messages(self, row: Json) -> list[Json]:
        messages = _as_messages(_cell(row, self.prompt), self.prompt) if self.prompt else [{"role": "user"}]
        if self.template:
            last = next(message for message in reversed(messages) if message["role"] == "user")
            last["content"] = _fill(self.template, row | ({"prompt": last["content"]} if self.prompt else {}))
        system = messages[:1] if messages[0]["role"] == "system" else []
        own = messages[len(system) :]
        if not system and self.dataset.system_prompt:
            system = [{"role": "system", "content": self.dataset.system_prompt}]
        examples = [
            {"role": role, "content": content}
            for example in self.dataset.examples
            for role, content in (("user", example.prompt), ("assistant", example.reply))
        ]
        return [*system, *examples, *own]

    def with_answer(self, row: Json) -> Json:
        """Every column, and the reference answer as `answer`, whatever its column is called."""
        if self.answer is None:
            return row
        answer = _cell(row, self.answer)
        if _is_empty(answer) and self.dataset.needs_answers:
            raise BadRow(f"has nothing in the column {self.answer!r}. Fill it in, or remove the row")
        return {**row, "answer": answer}


def _compile(template: str | None, field: str) -> jinja2.Template | None:
    if template is None:
        return None
    if "{{" not in template:
        raise Refusal("InvalidSpec", f"{field}.promptTemplate uses no column. Write one as {{{{ question }}}}.")
    try:
        return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise Refusal("InvalidSpec", f"{field}.promptTemplate, line {error.lineno}: {error.message}") from None


def _fill(template: jinja2.Template, row: Json) -> str:
    present = {column: value for column, value in row.items() if value is not None}
    try:
        return template.render(present | {"row": present})
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise BadRow(f"does not fit promptTemplate: {error}. Its columns are: {', '.join(present)}") from None


def _path(row: Json, name: str) -> str | None:
    """The column as the file spells it. A dot reaches into a column that holds an object."""
    if name in row:
        return name
    spellings = {fold(column): column for column in row}
    if found := spellings.get(fold(name)):
        return found
    outer, _, inner = name.partition(".")
    if (found := spellings.get(fold(outer))) and isinstance(nested := _parsed(row[found]), dict):
        return f"{found}.{rest}" if (rest := _path(nested, inner)) else None
    return None


def _cell(row: Json, path: str) -> Any:
    if path in row:
        return row[path]
    outer, _, inner = path.partition(".")
    nested = _parsed(row.get(outer))
    return _cell(nested, inner) if isinstance(nested, dict) else None


def _parsed(value: Any) -> Any:
    """CSV, and ROLL's files, hold objects as JSON text."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value)) or not as_text(value)


def _as_messages(value: Any, column: str) -> list[Json]:
    if _is_empty(value):
        raise BadRow(f"has nothing in the column {column!r}. Fill it in, or remove the row")
    parsed = _parsed(value)
    if not (isinstance(parsed, list) and all(isinstance(each, dict) and "role" in each for each in parsed)):
        if isinstance(value, list | dict) or re.match(r"\[\{'(role|content)': ", str(value)):
            raise BadRow(f"has neither text nor a JSON list of messages with role and content in the column {column!r}")
        return [{"role": "user", "content": value if isinstance(value, str) else as_text(value)}]
    messages = [_message(each, column) for each in parsed]
    # Data for supervised training ends with the reply, which the policy must not see.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise BadRow(f"has no user's message in the column {column!r}")
    return messages


def _message(message: Json, column: str) -> Json:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise BadRow(f"has a message in the column {column!r} whose content is not text")
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}
