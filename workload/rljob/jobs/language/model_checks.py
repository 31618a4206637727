"""Checks a model's tokenizer and chat template against the model, and the user's settings against all three."""

import difflib
from collections.abc import Collection
from typing import Any

from rljob.models import preparation, template_markup
from rljob.models.chat import ChatTokenizer
from rljob.models.files import ADAPTER_CONFIG, ModelFiles
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import ModelSpec

# transformers reads this argument itself, to choose among a tokenizer's named templates.
TEMPLATE_NAME_ARGUMENT = "chat_template"


def require_tokens_in_embeddings(chat: ChatTokenizer, embeddings: int) -> None:
    """Refuses a tokenizer that can put an id into a prompt for which the model has no embedding.

    A special token that the template never writes may lie beyond them, as Gemma 3's image token does.
    """
    tokenizer = chat.tokenizer
    special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    conversation = [template_markup.ASK, template_markup.assistant_message("!"), template_markup.ASK]
    written = chat.encode(template_markup.try_render(chat.apply_template, conversation, generation_prompt=True))
    reachable = {*written, *(token_id for token_id in tokenizer.get_vocab().values() if token_id not in special)}
    if beyond := sorted(token_id for token_id in reachable if token_id >= embeddings):
        raise Refusal(
            Reason.INVALID_MODEL,
            f"spec.model.name: its tokenizer has the token {tokenizer.convert_ids_to_tokens(beyond[0])!r} with the id "
            f"{beyond[0]}, and the model has only {embeddings} embeddings. If tokens were added, call "
            "resize_token_embeddings on the model and save it again.",
        )


def unread_template_argument(chat: ChatTokenizer) -> str | None:
    """Returns a message about a key of spec.model.chatTemplateArgs that the template never reads, if there is one."""
    if not chat.template_args:
        return None
    templates = chat.tokenizer.chat_template
    texts = templates.values() if isinstance(templates, dict) else [templates]
    read = set().union(*map(template_markup.variables, texts))
    unread = sorted(chat.template_args.keys() - read - {TEMPLATE_NAME_ARGUMENT})
    if not unread:
        return None
    return (
        f"spec.model.chatTemplateArgs: the chat template never reads {unread[0]}, so it has no effect. "
        f"{_suggestion(unread[0], read) or 'Remove it.'}"
    )


def discarded_adapter(files: ModelFiles, settings: ModelSpec) -> str | None:
    """Returns a message if an adapter lies beside the model's weights, and the job would not use it."""
    if not (files.published() / ADAPTER_CONFIG).exists() or (settings.lora and settings.lora.adapter):
        return None
    return (
        f"spec.model.name: {settings.name} holds a LoRA adapter beside the weights, and it would be left out. "
        "To train it further, name that folder in spec.model.lora.adapter too. Otherwise merge it, or move it away."
    )


def require_known_overrides(files: ModelFiles, settings: ModelSpec, published_config: Any) -> None:
    """Refuses a key of spec.model.configOverrides that the model's config does not have."""
    text_config = published_config.get_text_config()
    known = {*published_config.to_dict(), *text_config.to_dict(), *text_config.attribute_map, *preparation.ROPE_KEYS}
    known |= preparation.read_config(files.published()).keys()
    if unknown := sorted((settings.config_overrides or {}).keys() - known):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.model.configOverrides: the model's config has no {unknown[0]}. "
            f"{_suggestion(unknown[0], known) or 'Remove it.'}",
        )


def _suggestion(name: str, known: Collection[str]) -> str | None:
    matches = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"Did you mean {matches[0]}?" if matches else None
