"""Judges by a setting's name and value whether it is a secret."""

import re

HIDDEN = "[hidden]"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GRANTING = "api|access|secret|private|auth|client|account|subscription|license|signing|encryption|master|app|ssh"
_ISSUERS = "bearer|refresh|session|security|oauth|sas|hf|hub|github|gitlab|gh|slack|bot|service|wandb|openai|anthropic"
# These are matched against a name's words, in lower case and joined by spaces.
_CERTAIN = (
    r"pass ?(word|wd|phrase|code)s?|\b(pw|creds|authorization|cookies?|credentials?|secrets)"
    r"|(?<=\w) pwd|(?<=\w) ?secret"
    rf"|\b({_GRANTING}|wandb|openai|anthropic) ?keys?|apikey|\b({_GRANTING}|{_ISSUERS}) ?token|\bapi tokens"
    r"|^x .*\b(key|token|auth|signature)"
)
_ENDS_CERTAIN = re.compile(rf"({_CERTAIN})$")
_HAS_CERTAIN = re.compile(rf"({_CERTAIN}|\bsecret|\btoken)\b")
_LIKELY = re.compile(r"\b(secret|token|auth|bearer|jwt|pwd)$")
_POSSIBLE = re.compile(r"\b(keys?|tokens|pat|sig|signature|session|session id)$")
_OF_LEARNING = re.compile(
    r"\b(eos|bos|eot|pad|unk|sep|cls|mask|stop|end|start|begin|think|thinking|special|image|max|min|num|new|per|answer"
    r"|sort|input|output|prompt|column|obs|observation|action|reward|label|text|info|metric|group|cache|public|row"
    r"|first|second|last|on|must|to|if|all|forward|backward|single|multi) (tokens?|keys?|pass|pat)$"
)
_DESCRIBES = re.compile(
    r"\b(env|var|variable|file|path|dir|folder|name|ref|url|uri|host|endpoint|type|kind|mode|method|scheme|column|field"
    r"|header|prefix|pattern|regex|length|user|username|email|region|scopes?|ids?)$"
)
_PATH = re.compile(
    r"/[\w.-]+/[\w./-]*\.\w+|/(run|var|etc|mnt|home|secrets)/.*|(~|\.\.?)/[\w./-]+"
    r"|[\w./-]*\.(json|ya?ml|toml|ini|txt|pem|key|env|p12|jsonl|csv|parquet)"
)
_PLACEHOLDER = re.compile(r"\$[A-Z_]+|\$\{[^}]*\}|\$\(.*|\{+\w+\}+|<[^<>]*>|\[\w*\]|\W*|(?i:true|false|null|none)")
_SHORT_WORD = re.compile(r"[A-Za-z][a-z]{0,6}|[\d.]{1,7}")
_WORDS = re.compile(r"(([A-Z]?[a-z]{2,15}+|[A-Z]{2,12}+(?![a-z]))[-_./]?)++\d{0,2}")


def words(name: str) -> str:
    """A name in any spelling as lower-case words: X-Api-Key, apiKey and API_KEY all end in "api key"."""
    return " ".join(_WORD.findall(name)).lower()


def is_path(value: str) -> bool:
    return bool(_PATH.fullmatch(value))


def names_secrets(name: str) -> bool:
    """Whether the name alone says that what it holds is secret."""
    return bool(_ENDS_CERTAIN.search(words(name))) or words(name) == "auth"


def describes(name: str) -> bool:
    """Whether the name is of something about a secret, such as its file or its user."""
    return bool(_DESCRIBES.search(words(name)))


def is_secret(name: str, value: object) -> bool:
    """The vaguer the name, the more the value must look made up. `key: position` is a setting."""
    spoken = words(name)
    if isinstance(value, int) and not isinstance(value, bool):
        return bool(re.search(r"(pass ?(word|wd|code)|\bpwd?|\bapi ?key)$", spoken))
    if not isinstance(value, str) or HIDDEN in value or _PLACEHOLDER.fullmatch(value) or is_path(value):
        return False
    if spoken == "pwd" and value.startswith("/"):  # The working folder.
        return False
    if _ENDS_CERTAIN.search(spoken):
        return True
    if _OF_LEARNING.search(spoken):
        return False
    if re.search(r"\bpass$", spoken):
        return True
    if _LIKELY.search(spoken):
        return not _SHORT_WORD.fullmatch(value)
    if _POSSIBLE.search(spoken) or (_HAS_CERTAIN.search(spoken) and not describes(name)):
        return looks_made_up(value)
    return False


def looks_made_up(value: str) -> bool:
    """Whether the value is more like a key than like a word, a column or a number."""
    if not re.fullmatch(r"[\w+/=.:~!@#%-]{6,}", value, re.ASCII) or re.fullmatch(r"[\d.]{,15}", value):
        return False
    return not _WORDS.fullmatch(value) or bool(re.search(".secret|secret.|.password|password.", value, re.IGNORECASE))
