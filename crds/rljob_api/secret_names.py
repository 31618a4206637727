"""Heuristics that decide from a setting's name and value whether it is a secret."""

import re

HIDDEN = "[hidden]"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Words that make a following "key" or "token" a credential.
_KEY_QUALIFIERS = "api|access|secret|private|auth|client|account|subscription|license|signing|encryption|master|app|ssh"
# Words that make a following "token" a credential.
_TOKEN_QUALIFIERS = (
    "bearer|refresh|session|security|oauth|sas|hf|hub|github|gitlab|gh|slack|bot|service|wandb|openai|anthropic"
)
# The next patterns are matched against the result of `split_words`. They go from the strongest evidence to the weakest.
_CERTAIN = (
    r"pass ?(word|wd|phrase|code)s?|\b(pw|creds|authorization|cookies?|credentials?|secrets)"
    r"|(?<=\w) pwd|(?<=\w) ?secret"
    rf"|\b({_KEY_QUALIFIERS}|wandb|openai|anthropic) ?keys?|apikey"
    rf"|\b({_KEY_QUALIFIERS}|{_TOKEN_QUALIFIERS}) ?token|\bapi tokens"
    r"|^x .*\b(key|token|auth|signature)"
)
_ENDS_CERTAIN = re.compile(rf"({_CERTAIN})$")
_HAS_CERTAIN = re.compile(rf"({_CERTAIN}|\bsecret|\btoken)\b")
_LIKELY = re.compile(r"\b(secret|token|auth|bearer|jwt|pwd)$")
_POSSIBLE = re.compile(r"\b(keys?|tokens|pat|sig|signature|session|session id)$")
# Machine learning terms that only sound like secrets, such as "eos token" and "forward pass".
_ML_TERM = re.compile(
    r"\b(eos|bos|eot|pad|unk|sep|cls|mask|stop|end|start|begin|think|thinking|special|image|max|min|num|new|per|answer"
    r"|sort|input|output|prompt|column|obs|observation|action|reward|label|text|info|metric|group|cache|public|row"
    r"|first|second|last|on|must|to|if|all|forward|backward|single|multi) (tokens?|keys?|pass|pat)$"
)
_METADATA_NAME = re.compile(
    r"\b(env|var|variable|file|path|dir|folder|name|ref|url|uri|host|endpoint|type|kind|mode|method|scheme|column|field"
    r"|header|prefix|pattern|regex|length|user|username|email|region|scopes?|ids?)$"
)
# The remaining patterns are matched against values.
_PATH = re.compile(
    r"/[\w.-]+/[\w./-]*\.\w+|/(run|var|etc|mnt|home|secrets)/.*|(~|\.\.?)/[\w./-]+"
    r"|[\w./-]*\.(json|ya?ml|toml|ini|txt|pem|key|env|p12|jsonl|csv|parquet)"
)
_PLACEHOLDER = re.compile(r"\$[A-Z_]+|\$\{[^}]*\}|\$\(.*|\{+\w+\}+|<[^<>]*>|\[\w*\]|\W*|(?i:true|false|null|none)")
_SHORT_WORD = re.compile(r"[A-Za-z][a-z]{0,6}|[\d.]{1,7}")
_READABLE_WORDS = re.compile(r"(([A-Z]?[a-z]{2,15}+|[A-Z]{2,12}+(?![a-z]))[-_./]?)++\d{0,2}")


def split_words(name: str) -> str:
    """Splits a name into lower-case words. X-Api-Key, apiKey and API_KEY all give text that ends in "api key"."""
    return " ".join(_WORD.findall(name)).lower()


def is_path(value: str) -> bool:
    """Returns whether a value looks like the path of a file."""
    return bool(_PATH.fullmatch(value))


def is_secret_name(name: str) -> bool:
    """Returns whether a name alone shows that its value is secret."""
    return bool(_ENDS_CERTAIN.search(split_words(name))) or split_words(name) == "auth"


def is_metadata_name(name: str) -> bool:
    """Returns whether a name refers to metadata of a secret, such as its file or its user."""
    return bool(_METADATA_NAME.search(split_words(name)))


def is_secret(name: str, value: object) -> bool:
    """Returns whether a setting holds a secret.

    The vaguer the name is, the more random the value must look. For example, `key: position` is not a secret.
    """
    name_words = split_words(name)
    if isinstance(value, int) and not isinstance(value, bool):
        return bool(re.search(r"(pass ?(word|wd|code)|\bpwd?|\bapi ?key)$", name_words))
    if not isinstance(value, str) or HIDDEN in value or _PLACEHOLDER.fullmatch(value) or is_path(value):
        return False
    if name_words == "pwd" and value.startswith("/"):  # The working directory.
        return False
    if _ENDS_CERTAIN.search(name_words):
        return True
    if _ML_TERM.search(name_words):
        return False
    if re.search(r"\bpass$", name_words):
        return True
    if _LIKELY.search(name_words):
        return not _SHORT_WORD.fullmatch(value)
    if _POSSIBLE.search(name_words) or (_HAS_CERTAIN.search(name_words) and not is_metadata_name(name)):
        return looks_generated(value)
    return False


def looks_generated(value: str) -> bool:
    """Returns whether a value looks more like a generated key than like a word, a column name or a number."""
    if not re.fullmatch(r"[\w+/=.:~!@#%-]{6,}", value, re.ASCII) or re.fullmatch(r"[\d.]{,15}", value):
        return False
    return not _READABLE_WORDS.fullmatch(value) or bool(
        re.search(".secret|secret.|.password|password.", value, re.IGNORECASE)
    )
