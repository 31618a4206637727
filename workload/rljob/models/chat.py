"""Converts chat messages into a model's token ids, and sampled ids back into text."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from rljob.episodes import ModelInput
from rljob.images import Image, images_of
from rljob.models import image_prompts, thinking
from rljob.models import template_markup as markup
from rljob.models.escaping import BREAK, TokenEscaper
from rljob.models.image_processor import ImageProcessor, has_vision
from rljob.models.image_prompts import MARK_START, ImagePrompts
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

    def __init__(self, folder: Path, model: ModelSpec, has_tower: bool = True) -> None:
        """`has_tower` is False in a running job that has not loaded the model's vision tower, and so takes no image."""
        self._folder = folder
        self._model = model
        self._has_tower = has_tower
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        self.sees_images = has_vision(config)
        """Whether the model can read images at all."""
        self.takes_images = self.sees_images and has_tower
        """Whether this job can show the model an image."""
        self.has_rendered_images = False
        """Whether any prompt so far had an image. The preflight learns from this that the job needs the tower."""
        self.tokenizer: Any = load_tokenizer(folder, model.trust_remote_code)
        template = model.chat_template or self.tokenizer.chat_template or _processor_template(folder)
        self.has_template = bool(template)
        self.tokenizer.chat_template = template or PLAIN_TEMPLATE
        self.image_template = model.chat_template or _processor_template(folder) or self.tokenizer.chat_template
        """The template for prompts with images. If the processor has its own, the tokenizer's may be for text only."""
        self.template_args = model.chat_template_args
        self._takes_only_parts = False
        if self.sees_images:
            self._takes_only_parts = markup.QUESTION not in markup.try_render(self.apply_template, [markup.ASK])
        added_tokens = self.tokenizer.added_tokens_decoder
        ids_by_text = {token.content: token_id for token_id, token in added_tokens.items()}
        declared_ends = _declared_end_tokens(folder, config, self.tokenizer.eos_token_id)
        declared_texts = [self.tokenizer.decode([token]) for token in declared_ends]
        self.markup = markup.discover(self.apply_template, ids_by_text, declared_texts)
        template_ends = {ids_by_text[text] for text in self.markup.end_tokens}
        self.end_tokens = (*declared_ends, *sorted(template_ends - set(declared_ends)))
        """The ids that end a reply: those that the model's files name, and those that the template closes one with."""
        self.end_texts = [self.tokenizer.decode([token]) for token in self.end_tokens]
        own_marks = [self.markup.thinking] if self.markup.thinking else []
        self.thinking_marks = list(dict.fromkeys([*own_marks, *thinking.COMMON_MARKS]))
        in_vocabulary = [marks for marks in thinking.COMMON_MARKS if marks.close in ids_by_text and not marks.answer]
        self.own_marks = next(iter(own_marks + in_vocabulary), None)
        """The marks that the model thinks in, if its template or its vocabulary has any."""

        special = {token.content for token in added_tokens.values() if token.special}
        framing = {*self.end_texts, *(special & self.markup.turn_tokens)}
        # A prompt may tell the model which marks to think in.
        marks = {text for pair in self.thinking_marks if not pair.answer for text in (pair.open, pair.close)}
        # If the template has no special tokens of its own, the messages are meant to supply them.
        frames_turns = bool(self.markup.turn_tokens)
        self._escape_all = TokenEscaper({MARK_START, *((special | framing) - marks if frames_turns else ())}).escape
        self._escape_framing = TokenEscaper({MARK_START, *(framing - marks if frames_turns else ())}).escape

    @functools.cached_property
    def image_prompts(self) -> ImagePrompts:
        """The model's processor, which is loaded at the first image. Refuses a model or a job that cannot read one."""
        if not self.sees_images:
            raise Refusal(Reason.INVALID_PROMPT, f"A prompt has an image, and {self._model.name} reads only text.")
        if not self._has_tower:
            raise Refusal(
                Reason.INVALID_PROMPT,
                "A prompt has an image, and the job has not loaded the model's vision tower. "
                "Set spec.model.readsImages to true. A run then goes on from its last checkpoint.",
            )
        return ImagePrompts(ImageProcessor(self._folder, self._model.trust_remote_code))

    def render(self, messages: Sequence[Json], tools: Sequence[Json] = (), generation_prompt: bool = True) -> str:
        """Applies the chat template, and returns the prompt for the model's next reply, as `encode` takes it.

        Text that spells a special token is escaped. System and assistant messages may use those that frame no turn.
        An image becomes a mark, which `image_prompts` describes. Without `generation_prompt`, no reply is begun.
        """
        escaped = [
            self._escape_framing(message) if message["role"] in ("system", "assistant") else self._escape_all(message)
            for message in messages
        ]
        tools = self._escape_all(tools)
        if not images_of(messages):
            return self.apply_template(escaped, tools, generation_prompt)
        tools = self.image_prompts.escape(tools)
        self.has_rendered_images = True
        return self.image_prompts.render(escaped, lambda shown: self.apply_template(shown, tools, generation_prompt))

    def prompt_length(self, messages: Sequence[Json], tools: Sequence[Json] = ()) -> int:
        """Returns the number of tokens in the prompt for the model's next reply. See `count_tokens`."""
        return self.count_tokens(self.render(messages, tools))

    def count_tokens(self, rendered: str) -> int:
        """Returns the length of `encode(rendered)` without processing an image. Each can make it a token or two off."""
        text, sizes = image_prompts.split_marks(rendered)
        return len(self.encode(text)) + sum(self.image_prompts.processor.count_tokens(size) for size in sizes)

    def to_input(self, rendered: str, images: Sequence[Image], after: ModelInput | None = None) -> ModelInput:
        """Tokenises a rendered prompt, or the part of one that continues `after`. `images` must include its own."""
        start = after or ModelInput(())
        ids = self.encode_continuation(rendered) if after else self.encode(rendered)
        placed = self.image_prompts.place(rendered, ids, images, len(start)) if images else ()
        return ModelInput((*start.tokens, *ids), start.images + placed)

    def apply_template(self, messages: Sequence[Json], tools: Sequence[Json], generation_prompt: bool) -> str:
        """Applies the chat template without escaping anything."""
        options = {"chat_template": self.image_template} if isinstance(self.image_template, str) else {}
        options = (options if images_of(messages) else {}) | self.template_args
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(map(image_prompts.with_parts, messages) if self._takes_only_parts else messages),
                list(tools) or None,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **options,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise Refusal(Reason.INVALID_PROMPT, f"The chat template fails on these messages: {error}") from error
        return text

    def as_rendered(self, reply: str, beside_images: bool = False) -> str:
        """Returns a reply's text as `render` has it, if the template keeps the reply as it is."""
        text: str = self._escape_framing(self.image_prompts.escape(reply) if beside_images else reply)
        return text

    def as_model_reads(self, rendered: str) -> str:
        """Returns a rendered prompt decoded from its ids, which shows anything that the tokenizer changes or loses."""
        if MARK_START in rendered:
            rendered = image_prompts.describe_marks(rendered, self.image_prompts.processor.count_tokens)
        text: str = self.tokenizer.decode(self.encode(rendered), clean_up_tokenization_spaces=False)
        return text

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text. It adds no start token, because the template writes that."""
        if self.sees_images and MARK_START in text:
            text = self.image_prompts.expand(text)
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
        marks = self.own_marks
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


def _declared_end_tokens(folder: Path, config: Any, tokenizer_eos: int | None) -> tuple[int, ...]:
    """Returns all end-of-sequence ids. Chat models often have two, and each of their files may name only one."""
    declared = [tokenizer_eos, *(getattr(part, "eos_token_id", None) for part in (config, config.get_text_config()))]
    if (folder / "generation_config.json").exists():
        declared.append(GenerationConfig.from_pretrained(folder).eos_token_id)
    tokens = {token for ids in declared for token in (ids if isinstance(ids, list) else [ids])}
    return tuple(sorted(token for token in tokens if token is not None))
