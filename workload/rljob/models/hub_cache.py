"""Tells whether the hub's cache has all of a model's configuration and tokenizer.

transformers loads a folder that lacks a chat template or generation settings without a word, so each such file must
be either present or known not to exist.
"""

import functools
import json
import logging
from collections.abc import Collection
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

log = logging.getLogger(__name__)
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_CONFIG, TEMPLATE, GENERATION_CONFIG = "tokenizer_config.json", "chat_template.jinja", "generation_config.json"
SETTINGS = (TOKENIZER_CONFIG, TEMPLATE, GENERATION_CONFIG, "special_tokens_map.json", "added_tokens.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
ANSWER_SECONDS = 30


def whole_snapshot(name: str, revision: str, with_code: bool) -> Path | None:
    """The cached folder of that revision, unless it lacks a file other than weights."""
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        listing = [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return folder if _is_whole_without_listing(name, folder) else None
    needed = _needed(listing) + (_imported_code(listing, folder) if with_code else [])
    return folder if all((folder / file).exists() for file in needed) else None


def commit_of(name: str, file: str, revision: str | None) -> str | None:
    """Asks the hub. A busy hub is asked again, and one that cannot be reached is not."""
    ask = functools.partial(
        hub.get_hf_file_metadata, hub.hf_hub_url(name, file, revision=revision), timeout=ANSWER_SECONDS
    )
    try:
        return ask().commit_hash
    except errors.HfHubHTTPError as error:
        if not _is_busy(error):
            raise
    return ask(retry_on_errors=True).commit_hash


def _needed(listing: Collection[str]) -> list[str]:
    """The files of a repository that transformers itself would fetch, so that a cache which it filled is whole."""
    names = [*SETTINGS, "tokenizer.json"]
    if WEIGHTS not in listing:
        names.append(INDEX)
    if "tokenizer.json" not in listing:
        names += ["vocab.json", "vocab.txt", "merges.txt"]
        names += [file for file in listing if file.endswith((".model", ".tiktoken")) and "/" not in file]
    return [file for file in names if file in listing]


def _imported_code(listing: Collection[str], folder: Path) -> list[str]:
    """The modules that an auto_map names, or that another module imports."""
    sources = [*folder.glob("*config.json"), *folder.glob("*.py")]
    text = "".join(path.read_text(errors="replace") for path in sources if path.exists())
    modules = [file.removesuffix(".py") for file in listing if file.endswith(".py") and "/" not in file]
    return [f"{module}.py" for module in modules if f'"{module}.' in text or f"from .{module} " in text]


def _is_whole_without_listing(name: str, folder: Path) -> bool:
    """Judges a cache that was filled file by file, or by a release of the hub's client that kept no listing."""
    if not any((folder / file).exists() for file in VOCABULARIES):
        return False
    doubtful = [
        file
        for file in (TOKENIZER_CONFIG, TEMPLATE, GENERATION_CONFIG)
        if hub.try_to_load_from_cache(name, file, revision=folder.name) is None
    ]
    if TEMPLATE in doubtful and _has_inline_template(folder):
        doubtful.remove(TEMPLATE)
    for file in doubtful:
        exists = _exists_on_hub(name, file, folder.name)
        if exists is None:
            return _is_plausible(name, folder, doubtful)
        if exists:
            return False
    return True


def _has_inline_template(folder: Path) -> bool:
    config = folder / TOKENIZER_CONFIG
    return config.exists() and bool(json.loads(config.read_bytes()).get("chat_template"))


@functools.cache
def _exists_on_hub(name: str, file: str, commit: str) -> bool | None:
    """None if the hub cannot be asked. A hub that stays busy raises, since a later try will tell."""
    try:
        commit_of(name, file, commit)
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.HfHubHTTPError as error:
        if _is_busy(error):
            raise
        return None
    except Exception:  # The hub's client raises its HTTP library's errors, and that library has changed.
        return None
    return True


def _is_plausible(name: str, folder: Path, doubtful: list[str]) -> bool:
    """transformers notes each file that the hub lacks. Where it has, a template without a note failed to download."""
    has_notes = (folder.parents[1] / ".no_exist" / folder.name).exists()
    if TOKENIZER_CONFIG in doubtful or (TEMPLATE in doubtful and has_notes):
        return False
    log.warning("The cache has no %s of %s, and the hub cannot be asked if there is one.", " or ".join(doubtful), name)
    return True


def _is_busy(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code in (408, 429) or error.response.status_code >= 500
