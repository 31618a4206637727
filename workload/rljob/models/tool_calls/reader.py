"""Turns a reply into tool calls, and detects the calls that the parser could not read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rljob.models.thinking import ThinkingMarks, end_of_leading_thinking
from rljob.models.tool_calls.parsers import Parser
from rljob_api.base import Json


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, as the model wrote it."""

    name: str
    arguments: Json = field(default_factory=dict)


@dataclass(frozen=True)
class ParsedReply:
    """A reply's tool calls."""

    preamble: str
    """The text before the calls, including any thinking."""
    calls: Sequence[ToolCall] = ()
    unparsed: int = 0
    """The number of further calls that the model began, and that the parser did not return."""


@dataclass(frozen=True)
class CallOpener:
    """The text with which a format begins a call, or a block of calls."""

    pattern: str
    """A regular expression."""
    before_name: bool = False
    """Whether the text is so ordinary that it begins a call only if a tool's name follows it."""

    def compile(self, tools: Sequence[Json]) -> re.Pattern[str]:
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        return re.compile(rf"{self.pattern}(?:{names})\b" if self.before_name else self.pattern)


@dataclass(frozen=True)
class ToolCallReader:
    """Reads the tool calls of one model."""

    parser_name: str
    parser: Parser
    opener: CallOpener
    thinking_marks: Sequence[ThinkingMarks]

    def read(self, reply: str, tools: Sequence[Json]) -> ParsedReply:
        """Returns the calls in a reply, except those that the model only considered while thinking."""
        opener = self.opener.compile(tools)
        start = end_of_leading_thinking(reply, self.thinking_marks, opener)
        text = reply[start:]
        calls = self._parse(text, tools)
        openers = list(opener.finditer(text))
        quoted = sum(len(opener.findall(str(call.arguments))) for call in calls)
        unparsed = max(len(openers) - quoted - len(calls), 0)
        if openers:
            return ParsedReply(reply[: start + openers[0].start()], calls, unparsed)
        return ParsedReply(reply[:start] if calls else reply, calls)

    def _parse(self, text: str, tools: Sequence[Json]) -> list[ToolCall]:
        try:
            found = [(call["name"], call["arguments"]) for call in self.parser(text, tools)]
        except Exception:  # Each parser has its own errors for text that it cannot read.
            return []
        return [
            ToolCall(name, arguments)
            for name, arguments in found
            if isinstance(name, str) and name and name.isprintable() and isinstance(arguments, dict)
        ]
