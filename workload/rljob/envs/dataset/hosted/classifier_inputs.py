"""Turns a conversation into the inputs of a sequence classifier, with the classifier's own tokenizer and template."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Literal

from rljob.inference.classifier_engine import ClassifierInput
from rljob.models.chat import ChatTokenizer
from rljob.models.escaping import BREAK, TokenEscaper
from rljob.models.frozen import FrozenPlan
from rljob.models.image_prompts import MARK_START
from rljob.rewards.markers import last_prompt
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import ModelSpec

InputFormat = Literal["chat", "pair", "reply"]
# A prompt that takes more than the first fraction of the classifier's length is cut down to the second.
MAX_PROMPT_FRACTION = 7 / 8
CUT_PROMPT_FRACTION = 1 / 2
ELLIPSIS = "\n...\n"
# A piece of a reply has at most this many characters for each token of the classifier's length.
MAX_CHARACTERS_PER_TOKEN = 32


def load_chat(plan: FrozenPlan, template_args: Json | None = None) -> ChatTokenizer:
    """Returns a frozen model's own tokenizer and chat template."""
    settings = ModelSpec(name=plan.files.name).updated(
        trust_remote_code=plan.files.trust_remote_code, chat_template_args=template_args or {}
    )
    return ChatTokenizer(plan.files.without_weights(), settings)


class ClassifierEncoder:
    """Encodes conversations for one classifier, in one format. All contents must be text."""

    def __init__(self, plan: FrozenPlan, input_format: InputFormat | None) -> None:
        """Without a format, it uses `chat` if the model has a template, and otherwise `pair`."""
        self._chat = load_chat(plan)
        self.has_template = self._chat.has_template
        self.format = input_format or ("chat" if self.has_template else "pair")
        self.max_length = plan.max_length
        tokenizer = self._chat.tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        # Replies are escaped too. One that spelt a separator or a pad token would decide where the model looks.
        self._escape = TokenEscaper({MARK_START, *special, *tokenizer.all_special_tokens, *self._chat.end_texts}).escape

    def encode(self, prompt: Sequence[Json], added: Sequence[Json]) -> list[ClassifierInput]:
        """Returns one input for a prompt and the messages that an episode added, or several if they are too long.

        Each of several has the prompt and a piece of the episode's text, and together they have all of that text. The
        first is a reply that would have fitted. So if the worst of their scores counts, writing more gains nothing.
        """
        prompt = self.fitted_prompt(prompt)
        with contextlib.suppress(Refusal):  # If the template refuses a tool's result, the text below stands in.
            whole = self._encode(prompt, added)
            if len(whole.tokens) <= self.max_length:
                return [whole]
        shown = added if self.format == "chat" else added[-1:]
        text = _joined(shown)

        def encode_piece(piece: str) -> ClassifierInput:
            return self._encode(prompt, [_assistant(piece)])

        pieces = _split(text, self.max_length, lambda piece: len(encode_piece(piece).tokens))
        return [encode_piece(piece) for piece in pieces]

    def fitted_prompt(self, prompt: Sequence[Json]) -> Sequence[Json]:
        """Returns the prompt or, if it leaves too little room, only both ends of its last user message.

        That never depends on the reply, which could otherwise push the question out of the classifier's sight.
        """
        question = last_prompt(prompt)
        try:
            tokens = self.prompt_tokens(prompt)
        except Refusal:  # Some templates, such as Gemma 2's, take no system message.
            prompt = [{"role": "user", "content": _joined(prompt)}]
            tokens = self.prompt_tokens(prompt)
        if tokens <= MAX_PROMPT_FRACTION * self.max_length:
            return prompt

        def shortened(characters: int) -> list[Json]:
            half = characters // 2
            ends = question[:half] + ELLIPSIS + question[len(question) - half :]
            return [{"role": "user", "content": question if characters == len(question) else ends}]

        limit = CUT_PROMPT_FRACTION * self.max_length
        return shortened(_largest(len(question), lambda count: self.prompt_tokens(shortened(count)) <= limit))

    def prompt_tokens(self, prompt: Sequence[Json]) -> int:
        """Returns the length of an input with this prompt and an empty reply."""
        return len(self._encode(prompt, [_assistant("")]).tokens)

    def _encode(self, prompt: Sequence[Json], added: Sequence[Json]) -> ClassifierInput:
        if self.format == "chat":  # The template writes any start token, so the tokenizer must add none.
            text = self._chat.apply_template(self._escape([*prompt, *added]), (), generation_prompt=False)
            return ClassifierInput(tuple(self._chat.encode(text)) or self._empty())
        reply = self._as_plain_text(added[-1]["content"])
        # Outside a list, the tokenizer would take an empty reply for no second text at all.
        texts = [[self._as_plain_text(last_prompt(prompt))], [reply]] if self.format == "pair" else [[reply]]
        encoded = self._chat.tokenizer(*texts, verbose=False)
        segments = encoded.get("token_type_ids", [[]])[0]
        return ClassifierInput(tuple(encoded["input_ids"][0]) or self._empty(), tuple(segments) or None)

    def _as_plain_text(self, text: str) -> str:
        escaped: str = self._escape(text)
        return escaped.replace(BREAK, " ")

    def _empty(self) -> tuple[int, ...]:
        """Returns the tokens that stand for an empty text, as a model cannot read none at all."""
        return tuple(self._chat.encode(" ")) or (0,)


def _split(text: str, max_length: int, count_tokens: Callable[[str], int]) -> list[str]:
    """Returns pieces that cover the text, each as long as fits. So the last may overlap the one before it."""

    def longest_piece(rest: str, from_end: bool = False) -> str:
        def cut(characters: int) -> str:
            return rest[len(rest) - characters :] if from_end else rest[:characters]

        most = min(len(rest), MAX_CHARACTERS_PER_TOKEN * max_length)
        piece = cut(_largest(most, lambda characters: count_tokens(cut(characters)) <= max_length))
        if rest and not piece:
            raise ValueError(f"No part of the reply fits within the model's {max_length} tokens")
        return piece

    last = longest_piece(text, from_end=True)
    pieces = []
    start = 0
    while start < len(text) - len(last):
        pieces.append(longest_piece(text[start:]))
        start += len(pieces[-1])
    return [*pieces, last]


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """Returns a number up to `most` that fits while the next does not, or 0. It tests only a few, by bisection."""
    low = 0
    high = most
    while low < high:
        middle = (low + high + 1) // 2
        if fits(middle):
            low = middle
        else:
            high = middle - 1
    return low


def _joined(messages: Sequence[Json]) -> str:
    return "\n\n".join(message["content"] for message in messages)


def _assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}
