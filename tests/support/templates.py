"""Tokenizers for the chat templates that TRL ships, which are those of published models."""

import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from rljob.models.chat import ChatTokenizer
from rljob_api.spec import ModelSpec

SPECIAL = re.compile(r"<[|｜][^<>\s'{}~]*[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>")  # noqa: RUF001
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def trl_folder():
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def names():
    return sorted(path.stem for path in trl_folder().glob("*.jinja"))


def read(name):
    return (trl_folder() / f"{name}.jinja").read_text()


def make_tokenizer(template, eos="<eos>", special=()):
    """Returns a byte-level tokenizer in which the template's control tokens are single tokens, as in the real one."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<bos>", eos, *special, *SPECIAL.findall(template)}))
    core.add_tokens(sorted(set(ADDED.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=eos, chat_template=template)


def chat_for(folder, template, eos="<eos>", special=(), **settings):
    """Returns the `ChatTokenizer` of a model whose files name only `eos` as an end token."""
    tokenizer = make_tokenizer(template, eos, special)
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(tokenizer), eos_token_id=None, bos_token_id=None).save_pretrained(folder)
    return ChatTokenizer(folder, ModelSpec.model_validate({"name": "m", **settings}))
