"""Loads a model's tokenizer, and checks it against the model's tokenizer.json."""

import tempfile
import textwrap
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

TOKENIZER_FILE = "tokenizer.json"
MISTRAL_FILE = "tekken.json"
# None starts with a space, since a tokenizer's `legacy` setting rightly overrides the file about that.
SAMPLE_TEXTS = (
    "def add(a, b):\n    return a + b  # It's 12345.678\n\n\tdone",
    "Größe, naïve café: 你好，世界! Привет 🙂\r\nDON'T split/camelCase_names.",  # noqa: RUF001
)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Returns the tokenizer that tokenizer.json describes or, without that file, the one that transformers builds.

    transformers builds a tokenizer from its class's name and the file's vocabulary, and ignores the file's other rules.
    If the name is wrong, as in DeepSeek-R1-Distill-Llama, every space is lost. The file is then loaded as it is.
    """
    try:
        tokenizer = _load_by_class(folder, trust_remote_code)
        if not matches_file(tokenizer, folder):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises a plain Exception for a damaged file.
        cause = textwrap.shorten(str(error), 300)
        raise Refusal(Reason.INVALID_MODEL, f"spec.model.name: its tokenizer is missing or damaged. {cause}") from None
    return tokenizer


def corrected_copy(folder: Path, trust_remote_code: bool) -> tempfile.TemporaryDirectory[str] | None:
    """Returns a folder from which transformers loads the right tokenizer, or None if it does so from `folder`."""
    if matches_file(_load_by_class(folder, trust_remote_code), folder):
        return None
    copy = tempfile.TemporaryDirectory(prefix="rljob-tokenizer-")
    load_tokenizer(folder, trust_remote_code).save_pretrained(copy.name)
    return copy


def matches_file(tokenizer: Any, folder: Path) -> bool:
    """Returns whether the tokenizer encodes and decodes sample texts as the folder's tokenizer.json does, if any."""
    if not (folder / TOKENIZER_FILE).exists():
        return True
    reference = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    reference.no_padding()
    reference.no_truncation()
    for text in SAMPLE_TEXTS:
        ids = reference.encode(text, add_special_tokens=False).ids
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if tokenizer.encode(text, add_special_tokens=False) != ids or decoded != reference.decode(ids, False):
            return False
    return True


def _load_by_class(folder: Path, trust_remote_code: bool) -> Any:
    # Mistral's own tokenizer takes no chat template, and reads the control tokens in a rendered prompt as text.
    options = {"mistral_format": False} if (folder / MISTRAL_FILE).exists() else {}
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
