"""A conversation to imitate, and its conversion to the rows that the trainer learns from."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from rljob.envs.prompts import PromptBuilder
from rljob.envs.supervised.reply_text import reply_text, split_thinking, with_inline_thinking
from rljob.envs.tasks import Task
from rljob.episodes import Reply, Row, Trajectory, Turn, to_rows
from rljob.images import images_of
from rljob.models.chat import ChatTokenizer
from rljob.models.tool_calls.reader import ParsedReply, ToolCall
from rljob_api.base import Json
from rljob_api.errors import Refusal


class TooLong(Exception):
    """Raised for a demonstration that does not fit in the context. `tokens` is a lower bound on its length."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens


@dataclass(frozen=True)
class Demonstration:
    """A conversation that ends with a reply to train on."""

    messages: Sequence[Json]
    trained: Sequence[int]
    """The indices of the assistant messages to train on, in order. Any others are only context."""
    tools: Sequence[Json] = ()
    template_args: Json = field(default_factory=dict)
    """Variables for the chat template that override the job's."""

    @classmethod
    def of(cls, task: Task) -> Self:
        """Returns the demonstration that `to_task` has put into a task."""
        assert task.demonstration
        rest = dict(task.demonstration)
        return cls([*task.messages, *rest.pop("messages")], **rest)

    def to_task(self, environment: str, task_id: str, prompt_length: int, row: Json, conversational: bool) -> Task:
        """Returns a task whose prompt is the first `prompt_length` messages, and which carries all the rest."""
        rest = vars(self) | {"messages": self.messages[prompt_length:]}
        return Task(environment, task_id, self.messages[:prompt_length], row, conversational, demonstration=rest)

    def with_default_tools(self, tools: Sequence[Json]) -> Self:
        """Returns a copy that shows the environment's `tools`, unless it has its own."""
        return replace(self, tools=self.tools or tools)

    def rows(self, chat: ChatTokenizer, max_length: int) -> list[Row]:
        """Returns the rows that an episode would have if the model sampled exactly these replies.

        So each reply is trained after the prompt that RL would give the model. That is one row, unless the template
        rewrites earlier turns. Raises `TooLong`, and what `reply_text` raises.
        """
        chat = self.chat_for(chat)
        prompts = PromptBuilder(chat, max_length)
        history: list[Json] = []
        turns = []
        for index, message in enumerate(self.messages):
            if index not in self.trained:
                history.append(message)
                continue
            prompt = prompts.build(history, self.tools)
            text = reply_text(chat, history, message, self.tools)
            tokens = chat.encode_continuation(chat.prefix_longer_than(text, max_length))
            if len(prompt.tokens) + len(tokens) > max_length:
                raise TooLong(len(prompt.tokens) + len(tokens))
            turn = Turn.create(prompt.tokens, Reply(tuple(tokens), (0.0,) * len(tokens), "stop", 0), prompt.previous)
            turns.append(turn)
            sampled_text = prompts.add_reply(prompt, turn)
            if calls := [ToolCall(**call["function"]) for call in message.get("tool_calls", ())]:
                prompts.add_tool_calls(sampled_text, ParsedReply(with_inline_thinking(chat, message), calls))
            history.append({"role": "assistant", "content": sampled_text})
        return to_rows(turns)

    def byte_bound(self, chat: ChatTokenizer) -> int | None:
        """Returns an upper bound on the length of the rows without tokenising, or None if there is no such bound.

        It raises what `reply_text` raises.
        """
        if images_of(self.messages):
            return None
        chat = self.chat_for(chat)
        # The last prompt may lack parts of earlier replies that a row has, such as their thinking.
        texts = [reply_text(chat, self.messages[:index], self.messages[index], self.tools) for index in self.trained]
        try:
            texts.append(chat.render(self.messages[:-1], self.tools))
        except Refusal:  # A template may need tool calls in the form that `PromptBuilder` gives them.
            return None
        return sum(len(text.encode()) + 1 for text in texts)

    def keeps_thinking(self, chat: ChatTokenizer) -> bool | None:
        """Whether the last reply's thinking is trained, or None if it has none. A prompt may turn thinking off."""
        chat = self.chat_for(chat)
        thinking, _ = split_thinking(chat, self.messages[-1])
        if not thinking.strip():
            return None
        return chat.as_rendered(thinking.strip()) in reply_text(chat, self.messages[:-1], self.messages[-1], self.tools)

    def chat_for(self, chat: ChatTokenizer) -> ChatTokenizer:
        """Returns the tokenizer with this conversation's own template variables."""
        if not self.template_args:
            return chat
        own = copy.copy(chat)
        own.template_args = chat.template_args | self.template_args
        return own


def to_trajectory(environment: str, rows: Sequence[Row]) -> Trajectory:
    """Returns a demonstration's rows in the form that the trainer takes. Each row counts as a turn without reward."""
    lengths = tuple(len(row.log_mu_N) for row in rows)
    return Trajectory(environment, tuple(rows), lengths, turn_rewards=(0.0,) * len(rows))
