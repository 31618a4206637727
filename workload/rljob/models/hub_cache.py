"""Checks whether the local Hugging Face cache has all of a model's configuration and tokenizer files.

transformers silently loads a folder that lacks a chat template or generation settings, so each such file must be
either cached or known not to exist.
"""

import functools
import json
import logging
from collections.abc import Collection
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

log = logging.getLogger(__name__)
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SETTINGS = (TOKENIZER_CONFIG, TEMPLATE, GENERATION_CONFIG, "special_tokens_map.json", "added_tokens.json")
# The settings with which a model prepares images or sound. Training on text does not use them, but the export has them.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
REQUEST_TIMEOUT_SECONDS = 30


def complete_snapshot(name: str, revision: str, with_code: bool) -> Path | None:
    """Returns the cached folder of that revision, or None if it lacks any needed file other than the weights.

    With `with_code`, the model's own Python modules are needed too.
    """
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    try:
        listing = [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
    except errors.CachedRepoTreeNotFoundError:
        return folder if _is_complete_without_listing(name, folder) else None
    needed = _needed_files(listing) + (_imported_code(listing, folder) if with_code else [])
    return folder if all((folder / file).exists() for file in needed) else None


def commit_of(name: str, file: str, revision: str | None) -> str | None:
    """Asks the hub for a file's commit at `revision`. Retries if the hub is busy, but not if it is unreachable."""
    get_metadata = functools.partial(
        hub.get_hf_file_metadata, hub.hf_hub_url(name, file, revision=revision), timeout=REQUEST_TIMEOUT_SECONDS
    )
    try:
        return get_metadata().commit_hash
    except errors.HfHubHTTPError as error:
        if not _is_busy(error):
            raise
    return get_metadata(retry_on_errors=True).commit_hash


def _needed_files(listing: Collection[str]) -> list[str]:
    """Returns the listed files that transformers itself would fetch, so that a cache it filled counts as complete."""
    names = [*SETTINGS, *PROCESSOR_FILES, "tokenizer.json"]
    if WEIGHTS not in listing:
        names.append(INDEX)
    if "tokenizer.json" not in listing:
        names += ["vocab.json", "vocab.txt", "merges.txt"]
        names += [file for file in listing if file.endswith((".model", ".tiktoken")) and "/" not in file]
    return [file for file in names if file in listing]


def _imported_code(listing: Collection[str], folder: Path) -> list[str]:
    """Returns the listed Python files that a configuration's auto_map names, or that a cached module imports."""
    sources = [*folder.glob("*config.json"), *folder.glob("*.py")]
    text = "".join(path.read_text(errors="replace") for path in sources if path.exists())
    modules = [file.removesuffix(".py") for file in listing if file.endswith(".py") and "/" not in file]
    return [f"{module}.py" for module in modules if f'"{module}.' in text or f"from .{module} " in text]


def _is_complete_without_listing(name: str, folder: Path) -> bool:
    """Checks a cache without a listing of the repository's files: one filled file by file, or by an older client."""
    if not any((folder / file).exists() for file in VOCABULARIES):
        return False
    uncertain = [
        file
        for file in (TOKENIZER_CONFIG, TEMPLATE, GENERATION_CONFIG)
        if hub.try_to_load_from_cache(name, file, revision=folder.name) is None
    ]
    if TEMPLATE in uncertain and _has_inline_template(folder):
        uncertain.remove(TEMPLATE)
    for file in uncertain:
        exists = _exists_on_hub(name, file, folder.name)
        if exists is None:
            return _is_probably_complete(name, folder, uncertain)
        if exists:
            return False
    return True


def _has_inline_template(folder: Path) -> bool:
    config = folder / TOKENIZER_CONFIG
    return config.exists() and bool(json.loads(config.read_bytes()).get("chat_template"))


@functools.cache
def _exists_on_hub(name: str, file: str, commit: str) -> bool | None:
    """Returns whether the file exists, or None if the hub cannot be asked.

    Raises if the hub stays busy, since a later retry will get an answer.
    """
    try:
        commit_of(name, file, commit)
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.HfHubHTTPError as error:
        if _is_busy(error):
            raise
        return None
    except Exception:  # The hub's client raises its HTTP library's errors, and the library differs by version.
        return None
    return True


def _is_probably_complete(name: str, folder: Path, uncertain: list[str]) -> bool:
    """Decides without the hub whether the `uncertain` files, neither cached nor marked as absent, can be done without.

    transformers leaves a marker for each file that the hub lacks. If there are markers but none for the chat template,
    then the template exists and its download failed.
    """
    has_markers = (folder.parents[1] / ".no_exist" / folder.name).exists()
    if TOKENIZER_CONFIG in uncertain or (TEMPLATE in uncertain and has_markers):
        return False
    log.warning("The cache has no %s of %s, and the hub cannot be asked if there is one.", " or ".join(uncertain), name)
    return True


def _is_busy(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code in (408, 429) or error.response.status_code >= 500
