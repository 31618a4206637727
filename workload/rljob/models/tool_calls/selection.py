"""Chooses the tool-call parser for a model, by writing calls with its chat template and reading them back."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rljob.models import template_markup as markup
from rljob.models.chat import ChatTokenizer
from rljob.models.tool_calls.parsers import Parser, ParserLibrary, has_vllm
from rljob.models.tool_calls.reader import CallOpener, ToolCall, ToolCallReader
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

PLAIN_ARGUMENTS = {"text": markup.ARGUMENT}
# A parser must read the first of these. Of those that do, the one that reads most of the others is chosen.
SAMPLE_CALLS: Sequence[Sequence[Json]] = (
    [PLAIN_ARGUMENTS],
    [{"text": "12", "limit": 3, "fields": ["a", "b"]}],
    [{"text": 'if a < b:\n    print("<b>{x}</b> & </think> é")'}],
    [PLAIN_ARGUMENTS, {"text": markup.FOLLOW_UP}],
)
# For a template that never writes calls itself: how its instructions ask for a format, and how calls in that begin.
INSTRUCTED_FORMATS = {
    "hermes": (r'<tool_call>\s*\{"name"', CallOpener("<tool_call>")),
    "llama3_json": (r'\{"name": function name, "parameters"', CallOpener(r'\{\s*"name":\s*"', before_name=True)),
}
NO_OPENER = CallOpener("(?!)")
TEMPLATE_FIX = "Use a model that calls tools, or set spec.model.chatTemplate."


@dataclass(frozen=True)
class _Sample:
    """A reply as the chat template writes it, and the calls in it."""

    reply: str
    calls: list[ToolCall]

    def is_read_by(self, reader: ToolCallReader) -> bool:
        parsed = reader.read(self.reply, [markup.TOOL])
        return list(parsed.calls) == self.calls and not parsed.unparsed


def choose_reader(chat: ChatTokenizer, name: str | None, users_parser: Any = None) -> ToolCallReader:
    """Returns the reader with the parser `name` or, without a name, with the parser that reads the template's calls.

    `users_parser` is the object that `name` refers to, if that is in the user's code. Refuses a template that does not
    show tools and their results, and a named parser that cannot read the template's calls.
    """
    _require_tool_support(chat)
    library = ParserLibrary(chat.tokenizer, chat.template_args)
    samples = list(_write_samples(chat))
    if not samples:
        name = name or _instructed_format(chat)
    opener = _call_opener(chat, samples[0].reply) if samples else INSTRUCTED_FORMATS.get(name or "", ("", NO_OPENER))[1]

    def reader_with(parser_name: str, parser: Parser) -> ToolCallReader:
        return ToolCallReader(parser_name, parser, opener, chat.thinking_marks)

    candidates = (reader_with(candidate, library.get(candidate)) for candidate in library.names())
    if not name:
        return _best_reader(candidates, samples) or _refuse_format(samples[0])
    if users_parser is None:
        _require_known(name, list(library.names()))
    reader = reader_with(name, library.adapt(users_parser) if users_parser else library.get(name))
    if samples and not samples[0].is_read_by(reader):
        better = _best_reader(candidates, samples)
        fix = f" Remove it, and {better.parser_name} will be used." if better else ""
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.toolParser: {name} cannot read a call as the chat template writes it, "
            f"{samples[0].reply!r:.300}.{_error_of(reader, samples[0])}{fix}",
        )
    return reader


def _require_tool_support(chat: ChatTokenizer) -> None:
    if chat.render([markup.ASK], [markup.TOOL]) == chat.render([markup.ASK]):
        raise Refusal(Reason.INVALID_PROMPT, f"The model's chat template does not show tools. {TEMPLATE_FIX}")
    call = markup.call_message([PLAIN_ARGUMENTS]) if chat.markup.call_end else markup.assistant_message("!")
    if markup.RESULT not in chat.render([markup.ASK, call, markup.result_message(0)], [markup.TOOL]):
        raise Refusal(
            Reason.INVALID_PROMPT, f"The model's chat template does not show what tools return. {TEMPLATE_FIX}"
        )


def _write_samples(chat: ChatTokenizer) -> Iterator[_Sample]:
    """Yields those of `SAMPLE_CALLS` that the template can write. Some write only one call in a reply, or none."""
    for calls in SAMPLE_CALLS:
        results = [markup.result_message(index) for index in range(len(calls))]
        reply = _reply_text(chat, [markup.call_message(calls), *results])
        if markup.ARGUMENT not in reply and calls == [PLAIN_ARGUMENTS]:
            return
        if reply.count(markup.TOOL_NAME) >= len(calls):
            yield _Sample(reply, [ToolCall(markup.TOOL_NAME, arguments) for arguments in calls])


def _reply_text(chat: ChatTokenizer, messages: Sequence[Json]) -> str:
    """Returns the first of the messages, a reply to a question, as the model would write it, without its end token."""
    prompt = chat.render([markup.ASK], [markup.TOOL]).partition(markup.QUESTION)[2]
    conversation = markup.try_render(chat.apply_template, [markup.ASK, *messages], [markup.TOOL])
    text = conversation.partition(markup.QUESTION)[2].partition(markup.RESULT)[0]
    # The prompt may end with markup that the template leaves out of past replies. A tag is never cut in two.
    header = os.path.commonprefix([prompt, text])  # noqa: RUF071 (these are not paths)
    if header != prompt:
        header = re.sub(r"[<\[][^<>\[\]]*\Z", "", header)
    reply = markup.token_pattern(chat.end_texts).split(text.removeprefix(header))[0]
    return chat.prefilled_text(header) + reply


def _call_opener(chat: ChatTokenizer, reply: str) -> CallOpener:
    """Returns the first tag of a call that an answer does not have or, if there is none, what precedes the name."""
    answer = _reply_text(chat, [markup.assistant_message(markup.ANSWER, markup.THOUGHT)])
    thinking = "".join(marks.open + marks.close for marks in chat.thinking_marks)
    for tag in markup.TAG.findall(reply.partition(markup.ARGUMENT)[0]):
        if tag not in answer + thinking:
            return CallOpener(re.escape(tag.partition(markup.TOOL_NAME)[0]))
    before_name = markup.TAG.split(reply.partition(markup.TOOL_NAME)[0])[-1]
    return CallOpener(r"\s*".join(map(re.escape, before_name.split())), before_name=True)


def _best_reader(candidates: Iterator[ToolCallReader], samples: Sequence[_Sample]) -> ToolCallReader | None:
    """Returns the first candidate that reads the most samples, among those that read the first sample."""
    best = None
    best_count = 0
    for reader in candidates:
        if samples[0].is_read_by(reader):
            count = sum(sample.is_read_by(reader) for sample in samples)
            if count == len(samples):
                return reader
            if count > best_count:
                best = reader
                best_count = count
    return best


def _instructed_format(chat: ChatTokenizer) -> str:
    prompt = chat.render([markup.ASK], [markup.TOOL])
    for name, (instruction, _) in INSTRUCTED_FORMATS.items():
        if re.search(instruction, prompt):
            return name
    raise Refusal(
        Reason.INVALID_PROMPT,
        "The chat template shows tools but never writes a call, so the format of the model's calls is unknown. "
        "Name its parser in spec.model.toolParser.",
    )


def _require_known(name: str, names: Sequence[str]) -> None:
    if name in names:
        return
    if matches := difflib.get_close_matches(name, names, n=1):
        hint = f"Did you mean {matches[0]}?"
    else:
        hint = f"There are {', '.join(names)}."
    without_vllm = "" if has_vllm() else ' vLLM has more: pip install ".[vllm]"'
    raise Refusal(Reason.INVALID_SPEC, f"spec.model.toolParser: there is no parser {name}. {hint}{without_vllm}")


def _refuse_format(sample: _Sample) -> ToolCallReader:
    install = "" if has_vllm() else 'Install vLLM, which has parsers for many more formats: pip install ".[vllm]". '
    raise Refusal(
        Reason.INVALID_PROMPT,
        f"No parser can read a tool call as the chat template writes it, {sample.reply!r:.300}. "
        f"{install}spec.model.toolParser can name a parser of your own.",
    )


def _error_of(reader: ToolCallReader, sample: _Sample) -> str:
    """Returns a sentence with the error that the parser raises for the sample, if it raises one."""
    try:
        reader.parser(sample.reply, [markup.TOOL])
    except Exception as error:
        return f" It raised {error!r:.200}."
    return ""
