"""Builds each prompt of an episode from its messages, and from the exact tokens of the turn that it continues."""

import hashlib
import itertools
import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rljob.episodes import ModelInput, Turn
from rljob.images import images_of
from rljob.models.chat import ChatTokenizer
from rljob.models.template_markup import ASK, TOOL, assistant_message, call_id, result_message
from rljob.models.tool_calls.reader import ParsedReply
from rljob_api.base import Json
from rljob_api.errors import Refusal

# The tool name under which a template shows the error for a call that did not parse.
UNPARSED_CALL_NAME = "unknown"
# An argument by which a call can be found in a rendered conversation.
_CALL_MARKER = uuid.uuid4().hex


@dataclass(frozen=True)
class Prompt:
    """The prompt for one reply."""

    messages: Sequence[Json]
    tools: Sequence[Json]
    rendered: str
    """The messages as the chat template renders them. After tool results, `tokens` may differ from this."""
    tokens: ModelInput
    previous: Turn | None
    """The turn whose tokens `tokens` starts with."""
    prefilled: str
    """The start of the reply, if the template has written one."""


class PromptBuilder:
    """Renders and tokenises the prompts of one episode.

    Tokenising a reply's text again may not give the tokens that were sampled. So when a prompt continues an earlier
    turn, that turn's tokens are reused, and only the new text is tokenised. Tool results always continue the turn that
    made the calls. Other messages do if the template keeps that turn as it was, and does not drop its thinking, say.

    In the messages that this class takes, a sampled reply is one text, with its thinking and its tool calls.
    """

    def __init__(self, chat: ChatTokenizer, max_length: int) -> None:
        self._chat = chat
        self._max_length = max_length
        # A prompt may continue any earlier turn. Keeping digests, and not texts, makes memory grow linearly.
        self._turns_by_messages: dict[bytes, Turn] = {}
        """The turns, by the digest of their tools and their messages, which end with the reply."""
        self._turns_by_text: dict[tuple[int, bytes], Turn] = {}
        """The turns, by the size and the digest of their rendered prompt and reply."""
        self._sampled: dict[str, Json] = {}
        """The message that the template gets for each sampled reply, by the reply's text."""

    def build(self, messages: Sequence[Json], tools: Sequence[Json]) -> Prompt:
        """Returns the prompt. If it cannot fit in the context, only enough of it is tokenised to show that."""
        messages = list(messages)
        for_template = list(self._template_messages(messages))
        rendered = self._chat.render(for_template, tools)
        previous, new_text = self._after_tool_calls(messages, for_template, tools) or self._after_prefix(rendered)
        prefilled = self._chat.prefilled_text(new_text)
        new_text = self._chat.prefix_longer_than(new_text, self._max_length)
        if previous and previous.tokens[-1] in self._chat.end_tokens:
            # The sampled end token replaces the one that the template writes, which may be a different end token.
            template_end = next((end for end in self._chat.end_texts if new_text.startswith(end)), "")
            new_text = new_text.removeprefix(template_end)
        tokens = self._chat.to_input(new_text, images_of(messages), previous.as_input if previous else None)
        return Prompt(messages, tools, rendered, tokens, previous, prefilled)

    def add_reply(self, prompt: Prompt, turn: Turn) -> str:
        """Records a turn that later prompts may continue. Returns its reply's text, including any prefilled start."""
        sampled_text = self._chat.decode(turn.reply.tokens)
        reply = prompt.prefilled + sampled_text
        messages = [*prompt.messages, {"role": "assistant", "content": reply}]
        self._turns_by_messages[_digest(messages, prompt.tools)] = turn
        rendered = (prompt.rendered + self._chat.as_rendered(sampled_text, bool(turn.images))).encode()
        self._turns_by_text[len(rendered), hashlib.sha256(rendered).digest()] = turn
        if reply not in self._sampled:
            thinking, answer = self._split(reply)
            self._sampled[reply] = assistant_message(answer, thinking)
        return reply

    def add_tool_calls(self, reply: str, parsed: ParsedReply) -> None:
        """Records the calls in a reply, which many templates need in order to show their results."""
        calls = [(call.name, call.arguments) for call in parsed.calls] + [(UNPARSED_CALL_NAME, {})] * parsed.unparsed
        if not self._chat.markup.call_end:
            self._sampled[reply] = assistant_message(reply)
            return
        thinking, answer = self._split(parsed.preamble)
        # A template may refuse what a model has written, such as a second call. The tokens stay exact all the same.
        fullest_first = [
            assistant_message(answer, thinking, calls),
            assistant_message("", thinking, calls),
            assistant_message(answer, thinking, calls[:1]),
        ]
        accepted = (message for message in fullest_first if self._is_accepted(message))
        self._sampled[reply] = next(accepted, assistant_message("", calls=[(calls[0][0], {})]))

    def _template_messages(self, messages: Sequence[Json]) -> Iterator[Json]:
        """Yields the messages as a server would pass them to the template, with each tool result tied to its call."""
        calls: Sequence[Json] = ()
        answered = 0
        for message in messages:
            if message["role"] == "assistant":
                message = message if message.get("tool_calls") else self._sampled.get(message["content"], message)
                calls = message.get("tool_calls") or ()
                answered = 0
            elif message["role"] == "tool" and calls:
                call = calls[min(answered, len(calls) - 1)]
                answered += 1
                name = message.get("name") or call.get("function", call).get("name")
                message = {"tool_call_id": call.get("id", call_id(0))} | message | {"name": name}
            yield message

    def _split(self, text: str) -> tuple[str, str]:
        """Returns the thinking and the rest, if the template writes a message's thinking from a field of its own."""
        return self._chat.split_own_thinking(text) if self._chat.markup.thinking else ("", text)

    def _is_accepted(self, message: Json) -> bool:
        try:
            self._chat.render([ASK, message, result_message(0)], [TOOL])
        except Refusal:
            return False
        return True

    def _after_tool_calls(
        self, messages: Sequence[Json], for_template: Sequence[Json], tools: Sequence[Json]
    ) -> tuple[Turn, str] | None:
        """Returns the turn whose calls the last messages answer, and the text from that turn's end token on."""
        call_end = self._chat.markup.call_end
        last_reply = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)
        history = messages[: last_reply + 1]
        calls = for_template[last_reply].get("tool_calls")
        if not call_end or not calls or len(history) == len(messages):
            return None
        turn = self._turns_by_messages.get(_digest(history, tools))
        if turn is None:
            return None
        marked_calls = [(call["function"]["name"], {"text": _CALL_MARKER}) for call in calls]
        marked = list(for_template)
        marked[last_reply] = assistant_message("", calls=marked_calls)
        after_calls = self._chat.render(marked, tools).rpartition(_CALL_MARKER)[2]
        return turn, call_end + after_calls.partition(call_end)[2]

    def _after_prefix(self, rendered: str) -> tuple[Turn | None, str]:
        """Returns the longest turn that a rendered prompt starts with, if any, and the text after it."""
        data = rendered.encode()
        sizes = sorted({size for size, _ in self._turns_by_text if size < len(data)})
        hasher = hashlib.sha256()
        prefixes = []
        for start, size in itertools.pairwise([0, *sizes]):
            hasher.update(data[start:size])
            if turn := self._turns_by_text.get((size, hasher.digest())):
                prefixes.append((turn, size))
        if not prefixes:
            return None, rendered
        turn, size = prefixes[-1]
        return turn, data[size:].decode()


def _digest(messages: Sequence[Json], tools: Sequence[Json]) -> bytes:
    return hashlib.sha256(json.dumps([messages, list(tools)], default=str).encode()).digest()
