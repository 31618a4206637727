"""An episode's messages, kept in step with the exact tokens that the model saw and sampled."""

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rljob import seeds
from rljob.envs.tasks import Task
from rljob.episodes import Episode, ModelInput, Reply, Rollout, Turn
from rljob.inference.engine import Decoding, SampleRequest
from rljob.models.chat import Chat
from rljob_api.base import Json

Generate = Callable[[SampleRequest], Awaitable[Reply]]
# An agent may keep several conversations going.
BRANCHES = 8
PROMPT_TOO_LONG = "the first prompt is longer than model.maxLength"
# A template may open a tag for the model. The reply then closes a tag that it never opened.
_PREFILLED = re.compile(r"<(think|thinking|reasoning|answer)>\s*\Z")


@dataclass(frozen=True)
class Sampler:
    """How one episode gets its replies."""

    chat: Chat
    generate: Generate
    decoding: Decoding
    max_length: int
    seed: int


class ContextOverflow(Exception):
    """The prompt has at least this many tokens, and leaves none for a reply."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


class Conversation:
    def __init__(self, policy: Sampler, messages: Sequence[Json] = (), tools: Sequence[Json] = ()) -> None:
        self.messages = list(messages)
        self.turns: list[Turn] = []
        self._policy, self._chat, self._tools = policy, policy.chat, tools
        self._tips: deque[tuple[str, Turn]] = deque(maxlen=BRANCHES)
        self._prefilled: list[int] = []
        self._calls = itertools.count()

    async def reply(self) -> str | None:
        """Samples the next reply, and returns its text. None means that the context has run out."""
        decoding = self._policy.decoding
        try:
            content, turn = await self.sample(self.messages, self._tools, decoding)
        except ContextOverflow:
            return None
        self.messages.append({"role": "assistant", "content": content})
        cramped = self._policy.max_length - turn.prompt_length < decoding.max_new_tokens
        return None if turn.reply.stop_reason == "length" and cramped else content

    async def sample(self, messages: Sequence[Json], tools: Sequence[Json], decoding: Decoding) -> tuple[str, Turn]:
        """For any messages, and beside other calls. It records the turn, and leaves `self.messages` to the caller."""
        text = self._chat.render(messages, tools)
        prompt, previous = self._tokens_of(text)
        if (room := min(self._policy.max_length - len(prompt), decoding.max_new_tokens)) < 1:
            raise ContextOverflow(len(prompt))
        seed = seeds.derive(self._policy.seed, next(self._calls))
        reply = await self._policy.generate(
            SampleRequest(prompt, dataclasses.replace(decoding, max_new_tokens=room), seed)
        )
        said = self._chat.decode(reply.tokens)
        prefilled = _PREFILLED.search(text[-100:])
        content = (prefilled[0] if prefilled else "") + said
        self.turns.append(turn := Turn.of(prompt, reply, previous))
        self._prefilled.append(len(content) - len(said))
        self._tips.append((text + said, turn))
        return content, turn

    def _tokens_of(self, text: str) -> tuple[ModelInput, Turn | None]:
        """The text's tokens, and the recent turn that they go on from, unless what led to it has been rewritten.

        Of a text that cannot fit, only enough is tokenised to show that.
        """
        limit = self._policy.max_length
        tips = [tip for tip in reversed(self._tips) if text.startswith(tip[0]) and text != tip[0]]
        if not tips:
            return ModelInput(tuple(self._chat.encode(self._chat.start_beyond(text, limit)))), None
        known, last = max(tips, key=lambda tip: len(tip[0]))
        rest, so_far = text[len(known) :], last.tokens
        if so_far[-1] in self._chat.end_tokens:
            # The sampled end token stands for the template's own, which may be another of the model's.
            rest = rest.removeprefix(next((end for end in self._chat.end_texts if rest.startswith(end)), ""))
        added = self._chat.encode_continuation(self._chat.start_beyond(rest, limit))
        return ModelInput((*so_far, *added)), last

    def episode(self, task: Task, stop_reason: str, goes_on: bool = False, **outcome: Any) -> Rollout:
        """`goes_on` says that the task had not ended, so the state that it reached is still worth something."""
        episode = Episode(
            environment=task.environment,
            task=task.id,
            messages=self.messages,
            stop_reason=stop_reason,
            tokens=sum(len(turn.reply.tokens) for turn in self.turns),
            turns=len(self.turns),
            versions=tuple(turn.reply.version for turn in self.turns),
            prefilled=tuple(self._prefilled),
            **outcome,
        )
        if not goes_on:
            return Rollout(episode, self.turns)
        if self.messages[-1]["role"] == "assistant":
            state = ModelInput(tuple(self.turns[-1].tokens))
        else:
            state, _ = self._tokens_of(self._chat.render(self.messages, self._tools))
        return Rollout(episode, self.turns, state.truncated(self._policy.max_length - 1))
