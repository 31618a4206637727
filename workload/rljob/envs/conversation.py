"""An episode's chat messages, kept consistent with the exact tokens that the model read and sampled."""

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rljob import seeds
from rljob.envs.tasks import Task
from rljob.episodes import Episode, ModelInput, Reply, Rollout, Turn
from rljob.inference.engine import Decoding, SampleRequest
from rljob.models.chat import ChatTokenizer
from rljob_api.base import Json

# Sends one request to an inference engine.
Generate = Callable[[SampleRequest], Awaitable[Reply]]
# How many of the latest turns a prompt can continue. One episode may interleave several threads of conversation.
MAX_RECENT_TURNS = 8
PROMPT_TOO_LONG = "the first prompt is longer than model.maxLength"
# Matches an opening tag, such as <think>, at the end of a prompt. A chat template may write one for the model, and
# without it the reply would close a tag that it never opened.
_PREFILLED_TAG = re.compile(r"<(think|thinking|reasoning|answer)>\s*\Z")


@dataclass(frozen=True)
class Sampler:
    """Everything that one episode needs to sample replies from the policy."""

    chat: ChatTokenizer
    generate: Generate
    decoding: Decoding
    max_length: int
    """The context length in tokens, for prompt and reply together."""
    seed: int
    """The episode's seed, from which that of each request is derived."""


class ContextOverflow(Exception):
    """Raised when a prompt leaves no room for a reply. `tokens` is a lower bound on the prompt's length."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class _RenderedTurn(NamedTuple):
    """A turn, with the text of its prompt and reply."""

    text: str
    turn: Turn


class Conversation:
    """The messages and turns of one episode.

    Tokenising a reply's text again may not give the tokens that were sampled. So when a prompt continues an earlier
    turn, that turn's tokens are reused, and only the new text is tokenised.
    """

    def __init__(self, sampler: Sampler, messages: Sequence[Json] = (), tools: Sequence[Json] = ()) -> None:
        self.messages = list(messages)
        self.turns: list[Turn] = []
        self._sampler = sampler
        self._chat = sampler.chat
        self._tools = tools
        self._recent_turns: deque[_RenderedTurn] = deque(maxlen=MAX_RECENT_TURNS)
        self._prefilled_lengths: list[int] = []
        self._request_numbers = itertools.count()

    async def reply(self) -> str | None:
        """Samples the next reply, appends it to `messages`, and returns its text.

        Returns None if the context is full: either there was no room for a reply, or the one appended was cut short.
        """
        decoding = self._sampler.decoding
        try:
            content, turn = await self.sample(self.messages, self._tools, decoding)
        except ContextOverflow:
            return None
        self.messages.append({"role": "assistant", "content": content})
        limited_by_context = self._sampler.max_length - turn.prompt_length < decoding.max_new_tokens
        return None if turn.reply.stop_reason == "length" and limited_by_context else content

    async def sample(self, messages: Sequence[Json], tools: Sequence[Json], decoding: Decoding) -> tuple[str, Turn]:
        """Samples a reply to arbitrary `messages`, and returns its text and its turn.

        Calls may run concurrently. The turn is recorded, but updating `self.messages` is left to the caller.
        """
        prompt_text = self._chat.render(messages, tools)
        prompt, previous = self._tokenise(prompt_text)
        max_new_tokens = min(self._sampler.max_length - len(prompt), decoding.max_new_tokens)
        if max_new_tokens < 1:
            raise ContextOverflow(len(prompt))
        seed = seeds.derive(self._sampler.seed, next(self._request_numbers))
        request = SampleRequest(prompt, dataclasses.replace(decoding, max_new_tokens=max_new_tokens), seed)
        reply = await self._sampler.generate(request)
        reply_text = self._chat.decode(reply.tokens)
        tag = _PREFILLED_TAG.search(prompt_text[-100:])
        prefilled = tag[0] if tag else ""
        turn = Turn.create(prompt, reply, previous)
        self.turns.append(turn)
        self._prefilled_lengths.append(len(prefilled))
        self._recent_turns.append(_RenderedTurn(prompt_text + reply_text, turn))
        return prefilled + reply_text, turn

    def _tokenise(self, text: str) -> tuple[ModelInput, Turn | None]:
        """Returns the tokens of a rendered prompt, and the recent turn that they continue.

        There is no such turn for a first prompt, or if earlier messages have been rewritten. If the text cannot fit in
        the context, only enough of it is tokenised to show that.
        """
        limit = self._sampler.max_length
        prefixes = [
            recent for recent in reversed(self._recent_turns) if text.startswith(recent.text) and text != recent.text
        ]
        if not prefixes:
            return ModelInput(tuple(self._chat.encode(self._chat.prefix_longer_than(text, limit)))), None
        longest = max(prefixes, key=lambda recent: len(recent.text))
        prefix_tokens = longest.turn.tokens
        new_text = text[len(longest.text) :]
        if prefix_tokens[-1] in self._chat.end_tokens:
            # The sampled end token replaces the one that the template writes, which may be a different end token.
            template_end = next((end for end in self._chat.end_texts if new_text.startswith(end)), "")
            new_text = new_text.removeprefix(template_end)
        new_tokens = self._chat.encode_continuation(self._chat.prefix_longer_than(new_text, limit))
        return ModelInput((*prefix_tokens, *new_tokens)), longest.turn

    def to_rollout(self, task: Task, stop_reason: str, *, cut_off: bool = False, **outcome: Any) -> Rollout:
        """Returns the finished conversation as a rollout. `outcome` holds further fields of `Episode`.

        `cut_off` means that the task had not ended. The state that was reached is then recorded for a critic to value.
        """
        episode = Episode(
            environment=task.environment,
            task=task.id,
            messages=self.messages,
            stop_reason=stop_reason,
            tokens=sum(len(turn.reply.tokens) for turn in self.turns),
            turns=len(self.turns),
            versions=tuple(turn.reply.version for turn in self.turns),
            prefilled=tuple(self._prefilled_lengths),
            **outcome,
        )
        if not cut_off:
            return Rollout(episode, self.turns)
        if self.messages[-1]["role"] == "assistant":
            state = ModelInput(tuple(self.turns[-1].tokens))
        else:
            state, _ = self._tokenise(self._chat.render(self.messages, self._tools))
        return Rollout(episode, self.turns, state.truncated(self._sampler.max_length - 1))
