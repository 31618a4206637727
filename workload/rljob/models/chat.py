"""Converts chat messages into a model's token ids, and sampled ids back into text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from rljob.models import template_markup as markup
from rljob.models import thinking
from rljob.models.escaping import BREAK, TokenEscaper
from rljob.models.tokenizer import load_tokenizer
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec

# The template for a model that has none: the messages' contents, separated by blank lines.
PLAIN_TEMPLATE = "{{ bos_token or '' }}{{ messages | map(attribute='content') | join('\n\n') }}"
# Where older models that read images keep their template. Only their processor loads it.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
# Tokenising takes over 200 bytes of memory for each character, so a long text is measured in pieces.
PIECE_CHARACTERS = 2**15
# An upper bound on the number of extra tokens that cutting a text between two pieces can cause.
TOKENS_PER_CUT = 64


class ChatTokenizer:
    """A model's tokenizer, together with its chat template and the tokens that end a reply."""

    def __init__(self, folder: Path, model: ModelSpec) -> None:
        self.tokenizer: Any = load_tokenizer(folder, model.trust_remote_code)
        template = model.chat_template or self.tokenizer.chat_template or _processor_template(folder)
        self.has_template = bool(template)
        self.tokenizer.chat_template = template or PLAIN_TEMPLATE
        self.template_args = model.chat_template_args
        added_tokens = self.tokenizer.added_tokens_decoder
        ids_by_text = {token.content: token_id for token_id, token in added_tokens.items()}
        declared_ends = _declared_end_tokens(folder, model, self.tokenizer.eos_token_id)
        declared_texts = [self.tokenizer.decode([token]) for token in declared_ends]
        self.markup = markup.discover(self.apply_template, ids_by_text, declared_texts)
        template_ends = {ids_by_text[text] for text in self.markup.end_tokens}
        self.end_tokens = (*declared_ends, *sorted(template_ends - set(declared_ends)))
        """The ids that end a reply: those that the model's files name, and those that the template closes one with."""
        self.end_texts = [self.tokenizer.decode([token]) for token in self.end_tokens]
        own_marks = [self.markup.thinking] if self.markup.thinking else []
        self.thinking_marks = list(dict.fromkeys([*own_marks, *thinking.COMMON_MARKS]))
        in_vocabulary = [marks for marks in thinking.COMMON_MARKS if marks.close in ids_by_text and not marks.answer]
        self._own_marks = next(iter(own_marks + in_vocabulary), None)

        special = {token.content for token in added_tokens.values() if token.special}
        framing = {*self.end_texts, *(special & self.markup.turn_tokens)}
        # A prompt may tell the model which marks to think in.
        marks = {text for pair in self.thinking_marks if not pair.answer for text in (pair.open, pair.close)}
        # If the template has no special tokens of its own, the messages are meant to supply them.
        frames_turns = bool(self.markup.turn_tokens)
        self._escape_all = TokenEscaper((special | framing) - marks if frames_turns else ()).escape
        self._escape_framing = TokenEscaper(framing - marks if frames_turns else ()).escape

    def render(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> str:
        """Applies the chat template, and returns the prompt for the model's next reply, as `encode` takes it.

        Text that spells a special token is escaped. System and assistant messages may use those that frame no turn.
        """
        escaped = [
            self._escape_framing(message) if message["role"] in ("system", "assistant") else self._escape_all(message)
            for message in messages
        ]
        return self.apply_template(escaped, self._escape_all(tools), True)

    def apply_template(self, messages: Sequence[Json], tools: Sequence[Json], generation_prompt: bool) -> str:
        """Applies the chat template without escaping anything."""
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                list(tools) or None,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **self.template_args,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Refusal(Reason.INVALID_PROMPT, f"The chat template fails on these messages: {error}") from error
        return text

    def as_rendered(self, reply: str) -> str:
        """Returns a reply's text as `render` has it, if the template keeps the reply as it is."""
        text: str = self._escape_framing(reply)
        return text

    def as_model_reads(self, rendered: str) -> str:
        """Returns a rendered prompt decoded from its ids, which shows anything that the tokenizer changes or loses."""
        text: str = self.tokenizer.decode(self.encode(rendered), clean_up_tokenization_spaces=False)
        return text

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text. It adds no start token, because the template writes that."""
        first, *others = text.split(BREAK)
        ids = self._encode_piece(first)
        for piece in others:
            ids += self._encode_after_break(piece)
        return ids

    def prefix_longer_than(self, text: str, limit: int) -> str:
        """Returns a prefix of the text that certainly has more than `limit` tokens, or else the whole text.

        A caller can then find out that a huge text is too long without tokenising all of it.
        """
        count = 0
        for end in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            count += len(self.encode(text[end - PIECE_CHARACTERS : end])) - TOKENS_PER_CUT
            if count > limit:
                return text[:end]
        return text

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that continues a sequence.

        Some tokenizers prepend a space at the start of a sequence, so the text is encoded after an end token.
        """
        anchor = self.end_texts[0] if self.end_texts else ""
        ids = self.encode(anchor + text)
        return ids[1:] if anchor and ids[0] == self.end_tokens[0] else self.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns a reply's text without its end token. Other special tokens, such as thinking tags, are kept."""
        if ids and ids[-1] in self.end_tokens:
            ids = ids[:-1]
        text: str = self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def prefilled_text(self, prompt: str) -> str:
        """Returns the opening mark, such as <think>, that a prompt ends with, or an empty string.

        Without it, the reply would close a mark that it never opened.
        """
        openers = "|".join(re.escape(text) for text in ("<answer>", *(marks.open for marks in self.thinking_marks)))
        match = re.search(rf"(?:{openers})\s*\Z", prompt[-100:])
        return match[0] if match else ""

    def split_reply(self, reply: str) -> tuple[str, str]:
        """Returns a reply's thinking and its answer, without the markup around either."""
        thought, answer = thinking.split_thinking(reply, self.thinking_marks)
        return thought, answer.removesuffix(self.markup.answer_suffix)

    def split_own_thinking(self, reply: str) -> tuple[str, str]:
        """Splits off only the thinking that the model's format begins a reply with. Any other tag stays in the text."""
        marks = self._own_marks
        if marks and marks.answer:
            thought, answer = thinking.split_thinking(reply, [marks])
        elif marks and reply.lstrip().startswith(marks.open):
            thought, _, answer = reply.lstrip().removeprefix(marks.open).partition(marks.close)
            thought, answer = thought.strip("\n"), answer.lstrip("\n")
        else:
            thought, answer = "", reply
        return thought, answer.removesuffix(self.markup.answer_suffix)

    def _encode_after_break(self, text: str) -> list[int]:
        """Encodes text within a word. Some tokenizers put a space after any special token, so a newline leads it."""
        lead = self._encode_piece("\n")
        ids = self._encode_piece("\n" + text)
        return ids[len(lead) :] if ids[: len(lead)] == lead else self._encode_piece(text)

    def _encode_piece(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


def _processor_template(folder: Path) -> str | None:
    path = folder / PROCESSOR_TEMPLATE_FILE
    template: str | None = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    return template


def _declared_end_tokens(folder: Path, model: ModelSpec, tokenizer_eos: int | None) -> tuple[int, ...]:
    """Returns all end-of-sequence ids. Chat models often have two, and each of their files may name only one."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    declared = [tokenizer_eos, *(getattr(part, "eos_token_id", None) for part in (config, config.get_text_config()))]
    if (folder / "generation_config.json").exists():
        declared.append(GenerationConfig.from_pretrained(folder).eos_token_id)
    tokens = {token for ids in declared for token in (ids if isinstance(ids, list) else [ids])}
    return tuple(sorted(token for token in tokens if token is not None))
