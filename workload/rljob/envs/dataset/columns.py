"""Which columns hold the prompt and the answer, and how a row becomes chat messages."""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from rljob.envs.dataset.options import RULES
from rljob.rewards import cells
from rljob.rewards.answers import as_text
from rljob.rewards.options import OPTION_COLUMNS, Options
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import DatasetSpec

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
    "answerKey",
    "answers",
    "golden_answers",
)
# LiveCodeBench, open-r1, CodeContests and MBPP.
CODE_PROMPTS = ("question_content", "problem_statement", "description", "text")
# If one of these differs from row to row and the prompt does not, the wrong column was taken.
OTHER_PROMPTS = (*PROMPTS, "instruction", "input", "text", "task", "content", "problemstatement", "problemdescription")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_MEDIA = re.compile(r"(decoded)?(image|img|picture|video|audio)s?(\d+|(url|path|file|name|byte|data)s?|base64)?")
TOOL_COLUMNS = ("tools", "functions")
CONTEXT_COLUMNS = (
    "context",
    "contexts",
    "passage",
    "passages",
    "documents",
    "article",
    "paragraph",
    "input",
    "instruction",
)


class BadRow(Exception):
    """The message reads on from the row's place."""


@functools.lru_cache(maxsize=2**16)
def fold(column: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", column).lower()


_KINDS = {
    fold(name): kind
    for kind, names in (
        ("system", SYSTEM_COLUMNS),
        ("tools", TOOL_COLUMNS),
        ("context", CONTEXT_COLUMNS),
        ("options", OPTION_COLUMNS),
        ("starter code", ["starter_code"]),
    )
    for name in names
}
_WAYS_TO_SHOW = {
    "system": "It is not text, or the prompt has another system message",
    "media": "Only text is supported",
    "tools": "Tools come from dataset.tools, as functions",
    "context": "Show it with promptTemplate",
    "options": "Show it with promptTemplate",
}


@functools.lru_cache(maxsize=2**16)
def _kind_of(column: str) -> str | None:
    """What a column's name says that it holds for the model."""
    return "media" if _MEDIA.fullmatch(fold(column)) else _KINDS.get(fold(column))


def names_to_expect(dataset: DatasetSpec) -> list[str]:
    return [name for name in (dataset.prompt_column, dataset.answer_column, *PROMPTS, *ANSWERS) if name]


@dataclass(frozen=True)
class Columns:
    dataset: DatasetSpec
    prompt: str | None
    answer: str | None
    template: jinja2.Template | None
    seen: frozenset[str]
    """The columns that the prompt or its template is made of."""
    field: str
    rules: int

    @classmethod
    def recognise(cls, dataset: DatasetSpec, row: Json, field: str, rules: int = RULES) -> Self:
        def choose(named: str | None, usual: Iterable[str], setting: str, needed: bool) -> str | None:
            paths = (path for name in ([named] if named else usual) if (path := _path(row, name)))
            if (found := next(paths, None)) or not (named or needed):
                return found
            problem = f"has no column {named!r}" if named else f"has no column that is known to hold the {setting}"
            raise BadRow(f"{problem}. Its columns are: {', '.join(row)}. Name one in {field}.{setting}Column")

        prompts: tuple[str, ...] = PROMPTS
        if dataset.runs_code and not dataset.prompt_template and rules > 1:
            # LeetCodeDataset's `prompt` is the start of the program.
            prompts = ("query",) if {"query", "prompt", "entry_point"} <= row.keys() else (*PROMPTS, *CODE_PROMPTS)
        prompt = choose(dataset.prompt_column, prompts, "prompt", needed=not dataset.prompt_template)
        answer = choose(dataset.answer_column, ANSWERS if rules > 1 else ANSWERS[:8], "answer", dataset.needs_answers)
        template = _compile(dataset.prompt_template, field)
        words = re.findall(r"\w+", " ".join(re.findall(r"(?s)\{[{%].*?[%}]\}", dataset.prompt_template or "")))
        return cls(
            dataset, prompt, answer, template, frozenset([*words, (prompt or "").partition(".")[0]]), field, rules
        )

    def is_conversation(self, row: Json) -> bool:
        return self.prompt is not None and isinstance(_parsed(_cell(row, self.prompt)), list)

    def messages(self, row: Json) -> list[Json]:
        messages = _as_messages(_cell(row, self.prompt), self.prompt) if self.prompt else [{"role": "user"}]
        last = next(message for message in reversed(messages) if message["role"] == "user")
        if self.template:
            last["content"] = _fill(self.template, row | ({"prompt": last["content"]} if self.prompt else {}))
        system = messages[:1] if messages[0]["role"] == "system" else []
        own = messages[len(system) :]
        if self.rules > 1:
            system = self._with_other_columns(row, system, last)
        if not system and self.dataset.system_prompt:
            system = [{"role": "system", "content": self.dataset.system_prompt}]
        examples = [
            {"role": role, "content": content}
            for example in self.dataset.examples
            for role, content in (("user", example.prompt), ("assistant", example.reply))
        ]
        return [*system, *examples, *own]

    def unseen(self, row: Json, messages: Sequence[Json]) -> list[str]:
        """The columns, apart from the answer's, of which the model sees nothing."""
        shown = "\n".join(message["content"] for message in messages)
        used = {*self.seen, (self.answer or "").partition(".")[0], *(OPTION_COLUMNS if self._lists_options else ())}
        return [
            name
            for name, value in row.items()
            if name not in used and not (len(str(value)) > 8 and as_text(value) in shown)
        ]

    @property
    def _lists_options(self) -> bool:
        is_ignored = not set(OPTION_COLUMNS).isdisjoint(self.dataset.ignore_columns or ())
        return not (self.template or is_ignored) and any(reward.name == "choice" for reward in self.dataset.rewards)

    def _with_other_columns(self, row: Json, system: list[Json], last: Json) -> list[Json]:
        """Adds to the `last` user's message what else the model is meant to see, and returns the system message."""
        for name, value in row.items():
            kind = _kind_of(name)
            is_settled = name in (*self.seen, self.answer, *(self.dataset.ignore_columns or ()))
            if not kind or is_settled or _is_empty(cells.parsed(value)):
                continue
            text = as_text(value)
            if kind == "system" and isinstance(value, str) and (not system or system[0]["content"].strip() == text):
                system = system or [{"role": "system", "content": value}]
            elif kind == "starter code":
                if self.dataset.runs_code and not self.template and text not in last["content"]:
                    last["content"] += f"\n\n```python\n{text}\n```"
            elif not self._is_accounted_for(kind, name, row, "\n".join(each["content"] for each in (*system, last))):
                raise BadRow(
                    f"has the column {name!r}, which the model would not see. {_WAYS_TO_SHOW[kind]}. "
                    f"To train without it, list it in {self.field}.ignoreColumns"
                )
        options = Options.of(row) if self._lists_options else None
        if options and options.texts and not options.are_listed_in(last["content"]):
            last["content"] += f"\n\n{options.listing()}"
        return system

    def _is_accounted_for(self, kind: str, name: str, row: Json, prompt: str) -> bool:
        """Whether the model sees a column's text anyway, or a template or a reward shows that it is not meant to."""
        if kind not in ("context", "options"):
            return False
        if kind == "options" and (
            self._lists_options
            or all(text in prompt for text in Options.of(row).texts)
            or Options.of(row).are_listed_in(prompt)
        ):
            return True
        is_for_a_reward = name == "input" and any(
            reward.function or reward.name == "code" for reward in self.dataset.rewards
        )
        return bool(self.template) or is_for_a_reward or as_text(row[name]) in prompt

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
        raise Refusal(Reason.INVALID_SPEC, f"{field}.promptTemplate uses no column. Write one as {{{{ question }}}}.")
    try:
        return SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise Refusal(Reason.INVALID_SPEC, f"{field}.promptTemplate, line {error.lineno}: {error.message}") from None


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
    """CSV, and ROLL's files, hold objects as text."""
    return cells.parsed(value) if isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value) else value


def _is_empty(value: Any) -> bool:
    return value in (None, [], {}) or (isinstance(value, float) and math.isnan(value)) or not as_text(value)


def _as_messages(value: Any, column: str) -> list[Json]:
    if _is_empty(value):
        raise BadRow(f"has nothing in the column {column!r}. Fill it in, or remove the row")
    parsed = _parsed(value)
    if not (isinstance(parsed, list) and all(isinstance(each, dict) and "role" in each for each in parsed)):
        if isinstance(value, list | dict) or re.match(r"\[\{'(role|content)': ", str(value)):
            raise BadRow(f"has neither text nor a list of messages with role and content in the column {column!r}")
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
