"""Discovers the markup of a chat template, by rendering small conversations with it.

Each part of those conversations is a placeholder word, so whatever stands between two such words is markup.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template

from rljob.models.thinking import ThinkingMarks
from rljob_api.base import Json
from rljob_api.errors import Refusal

# Renders messages and tools, with or without the prompt for the next reply. Raises a `Refusal` if the template fails.
Render = Callable[[Sequence[Json], Sequence[Json], bool], str]

QUESTION = "RljobQuestion"
FOLLOW_UP = "RljobFollowUp"
THOUGHT = "RljobThought"
ANSWER = "RljobAnswer"
ARGUMENT = "RljobArgument"
RESULT = "RljobResult"
TOOL_NAME = "look_up"
TOOL: Json = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Looks something up.",
        "parameters": {
            "type": "object",
            "properties": {
                "text": {"type": "string", "description": "What to look up."},
                "limit": {"type": "integer", "description": "How many results to return."},
                "fields": {"type": "array", "items": {"type": "string"}, "description": "Where to look."},
            },
            "required": ["text"],
        },
    },
}
ASK: Json = {"role": "user", "content": QUESTION}
# Templates disagree on the field of a message that holds its thinking.
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class TemplateMarkup:
    """What a chat template writes around the parts of a conversation."""

    turn_tokens: frozenset[str]
    """The added tokens that frame messages."""
    end_tokens: tuple[str, ...]
    """The added tokens that end a reply, with an answer or with tool calls."""
    call_end: str | None
    """The one of those that follows tool calls. None if the template writes no calls, or no such token."""
    answer_suffix: str
    """What a model writes between its answer and its end token."""
    thinking: ThinkingMarks | None
    """The marks around a message's thinking, if the template writes it."""
    generation_prompt: str
    """What follows the user's last message."""


def discover(render: Render, added_tokens: Collection[str], declared_ends: Collection[str]) -> TemplateMarkup:
    """Returns the template's markup. `declared_ends` are the end tokens that the model's files name."""
    tokens = token_pattern(added_tokens)
    plain_reply = assistant_message(ANSWER)
    prompt = try_render(render, [ASK], generation_prompt=True)
    last_turn = try_render(render, [ASK, plain_reply])
    history = try_render(render, [ASK, plain_reply, {"role": "user", "content": FOLLOW_UP}], generation_prompt=True)
    with_thought = try_render(render, [ASK, assistant_message(ANSWER, THOUGHT)])
    one_call = try_render(render, [ASK, call_message([{"text": ARGUMENT}]), result_message(0)], [TOOL])
    two_calls = try_render(render, [ASK, call_message([{"text": ARGUMENT}, {"text": FOLLOW_UP}])], [TOOL])

    # A token that also separates the parts of one reply cannot be its end.
    within_reply = set(tokens.findall(between(with_thought, THOUGHT, ANSWER)))
    within_calls = within_reply | set(tokens.findall(between(two_calls, ARGUMENT, FOLLOW_UP)))
    after_answer = [last_turn.partition(ANSWER)[2], between(history, ANSWER, FOLLOW_UP)]
    answer_ends = [_end_token(gap, tokens, declared_ends, within_reply) for gap in after_answer]
    # The last argument's closing quotes and brackets come before the first token.
    after_call = "".join(tokens.findall(between(one_call, ARGUMENT, RESULT)))
    call_end = _end_token(after_call, tokens, [*declared_ends, *filter(None, answer_ends)], within_calls)
    suffixes = [gap.partition(end)[0] for gap, end in zip(after_answer, answer_ends, strict=True) if end]
    framing = between(history, QUESTION, FOLLOW_UP)
    return TemplateMarkup(
        turn_tokens=frozenset(tokens.findall(framing)),
        end_tokens=tuple(dict.fromkeys(filter(None, [*answer_ends, call_end]))),
        call_end=call_end,
        answer_suffix=min(suffixes, key=len, default="").strip(),
        thinking=_thinking_marks(prompt, last_turn, with_thought),
        generation_prompt=prompt.partition(QUESTION)[2],
    )


def variables(template: str) -> set[str]:
    """Returns the names of the variables that a chat template reads."""
    syntax_tree = _compile_jinja_template(template).environment.parse(template)
    return {node.name for node in syntax_tree.find_all(nodes.Name) if node.ctx == "load"}


def assistant_message(content: str, thinking: str = "", calls: Sequence[tuple[str, object]] = ()) -> Json:
    """Returns an assistant message as chat templates take it. `calls` has the name and arguments of each tool call."""
    message: Json = {"role": "assistant", "content": content}
    if thinking:
        message |= dict.fromkeys(THINKING_FIELDS, thinking)
    if calls:
        message["tool_calls"] = [
            {"id": call_id(index), "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    return message


def call_id(index: int) -> str:
    """Returns the id of a message's tool call. Mistral's templates require nine letters or digits."""
    return f"call{index:05d}"


def call_message(arguments: Sequence[Json], thinking: str = "") -> Json:
    """Returns a message that calls `TOOL` once with each set of arguments."""
    return assistant_message("", thinking, [(TOOL_NAME, call_arguments) for call_arguments in arguments])


def result_message(index: int) -> Json:
    """Returns the result of a call in `call_message`."""
    return {"role": "tool", "name": TOOL_NAME, "tool_call_id": call_id(index), "content": RESULT}


def try_render(
    render: Render, messages: Sequence[Json], tools: Sequence[Json] = (), generation_prompt: bool = False
) -> str:
    """Returns the rendered conversation, or an empty string if the template refuses it."""
    try:
        return render(messages, tools, generation_prompt)
    except Refusal:
        return ""


def between(text: str, first: str, second: str) -> str:
    """Returns the text between two words, or an empty string if either is missing."""
    inner, found, _ = text.partition(first)[2].partition(second)
    return inner if found else ""


def token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of the tokens, except those that are only whitespace."""
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _end_token(gap: str, tokens: re.Pattern[str], known: Collection[str], excluded: Collection[str]) -> str | None:
    """Returns the token that ends a reply, from the markup after it: a `known` one, or else the first not `excluded`.

    Only tokens and whitespace may precede it. Other text is a later message's header.
    """
    if known_end := next((token for token in tokens.findall(gap) if token in known), None):
        return str(known_end)
    while match := tokens.match(gap.lstrip()):
        if match[0] not in excluded:
            return match[0]
        gap = gap.lstrip().removeprefix(match[0])
    return None


def _thinking_marks(prompt: str, without_thought: str, with_thought: str) -> ThinkingMarks | None:
    """Returns the marks around the thinking in a rendered reply, or None if there are none."""
    separator = between(with_thought, THOUGHT, ANSWER)
    closing_tag = TAG.search(separator)
    header = with_thought.partition(THOUGHT)[0]
    header_tags = list(TAG.finditer(header))
    if not closing_tag or not header_tags:
        return None
    # A prompt that does not lead up to the opening mark already contains it, or has turned thinking off.
    after_prompt = header.removeprefix(prompt).strip() if header.startswith(prompt) else ""
    opening = after_prompt or header[header_tags[-1].start() :].strip()
    answer_header = between(without_thought, prompt, ANSWER).strip() if prompt else ""
    has_channels = answer_header and separator.rstrip().endswith(answer_header) and closing_tag[0] not in answer_header
    return ThinkingMarks(opening, closing_tag[0], answer_header if has_channels else "")
