"""Converts chat messages into a model's token ids, and sampled ids back into text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec

# The template for a model that has none: the messages' contents, separated by blank lines.
PLAIN_TEMPLATE = "{{ bos_token or '' }}{{ messages | map(attribute='content') | join('\n\n') }}"
# Tokenising takes over 200 bytes of memory for each character, so a long text is measured in pieces.
PIECE_CHARACTERS = 2**15
# An upper bound on the number of extra tokens that cutting a text between two pieces can cause.
TOKENS_PER_CUT = 64


class ChatTokenizer:
    """A model's tokenizer, together with its chat template and the tokens that end a reply."""

    def __init__(self, folder: Path, model: ModelSpec) -> None:
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        except (ValueError, OSError) as error:
            cause = " ".join(str(error).split())[:300]
            raise Refusal(
                Reason.INVALID_MODEL, f"spec.model.name: its tokenizer is missing or damaged. {cause}"
            ) from None
        self.has_template = bool(model.chat_template or self.tokenizer.chat_template)
        self.tokenizer.chat_template = model.chat_template or self.tokenizer.chat_template or PLAIN_TEMPLATE
        self._template_args = model.chat_template_args
        self.end_tokens = _end_tokens(folder, model, self.tokenizer.eos_token_id)
        self.end_texts = [self.tokenizer.decode([token]) for token in self.end_tokens]

    def render(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> str:
        """Applies the chat template, and returns the prompt for the model's next reply."""
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages), list(tools) or None, tokenize=False, add_generation_prompt=True, **self._template_args
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise Refusal(Reason.INVALID_PROMPT, f"The chat template fails on these messages: {error}") from error
        return text

    def encode(self, text: str) -> list[int]:
        # The template has already written the start token.
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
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


def _end_tokens(folder: Path, model: ModelSpec, tokenizer_eos: int | None) -> tuple[int, ...]:
    """Returns all end-of-sequence ids. Chat models often have two, and each of their files may name only one."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code).get_text_config()
    declared = [tokenizer_eos, getattr(config, "eos_token_id", None)]
    if (folder / "generation_config.json").exists():
        declared.append(GenerationConfig.from_pretrained(folder).eos_token_id)
    tokens = {token for ids in declared for token in (ids if isinstance(ids, list) else [ids])}
    return tuple(sorted(token for token in tokens if token is not None))
