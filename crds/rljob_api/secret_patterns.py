"""Finds secrets in text by their format: in URLs, as well-known tokens, and in command lines and headers."""

import re
from collections.abc import Iterable, Iterator

from rljob_api.secret_names import HIDDEN, is_secret

Span = tuple[int, int]

_URL_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s/:@\"?#]{0,256}:(?!\d+[?#])([^\s/\"]{1,2048})(?=@)",
        # In a URL without a password, the user name is the token. With ssh and some object stores, it is only a name.
        r"https?://([^\s/:@\"?#]{1,2048})(?=(?::|:x-oauth-basic)?@)",
        r"(?<!abfs)(?<!abfss)(?<!wasbs)://([\w-]{20,2048})(?=(?::[^\s/\"]{0,2048})?@)",
        r"[?&](?:[\w-]{0,32}(?:signature|token|secret|password|credential|(?:api|access|subscription)[-_]?key)"
        r"|sig|key|auth|pass|passwd|pwd|jwt)=([^\s&\"'\\]+)",
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/([\w/-]+)",
    )
]
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])("
    r"hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abeprs]-[\w-]{10,}"
    r"|sk-(?=[\w-]{0,200}[A-Za-z0-9]{16})[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|gsk_\w{20,}|xai-\w{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w-]{20,}|wandb_v1_\w{20,}|pypi-[\w-]{50,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,2048}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[^-]|-(?!----))*(?:-----END [A-Z ]*-----)?"
    r")"
)
_VALUE = r"""(?:"([^"]*)"|'([^']*)'|([^\s;&"']+))"""
_NAME_VALUE_PATTERNS = [
    re.compile(rf"(?<![\w-])([\w-]{{1,80}})={_VALUE}"),
    re.compile(rf"(?<![\w-])--([\w.-]{{1,80}}) +(?!-){_VALUE}"),
    re.compile(rf"""["']([\w-]{{1,80}})["']: *(?=["']){_VALUE}"""),
    re.compile(r"""(?im)(?:^|["'=])((?:\w+-){1,5}\w+|authorization|cookie|apikey): *([^"'\n]+)"""),
]
_COMMAND_PATTERNS = [
    re.compile(r"\bBearer +((?=[A-Za-z]*[\d_.=-]\w)[\w.~+/=-]{6,})"),
    re.compile(r"""(?:^|\s)(?:-u|--user)[ =]["']?[^\s:"']+:(?![$\d]+\b|\$)([^\s"']+)"""),
    re.compile(r"(?:\b(?:docker|podman) login|\bsshpass|\bmysql)\b[^\n;&|]{0,200}? -p ?(?![-$])(\S+)"),
    re.compile(r"\bwandb login +(?![-$])(\w+)"),
    re.compile(r"^[\w.-]+:([^\s/]+)@(?:tcp\(|[\w.-]+:\d)"),
]


def find_in_urls(text: str) -> Iterator[Span]:
    """Yields the spans of passwords, tokens and signatures in URLs."""
    return (match.span(1) for pattern in _URL_PATTERNS for match in pattern.finditer(text))


def find_tokens(text: str) -> Iterator[Span]:
    """Yields the spans of private keys, and of API tokens that have a well-known prefix."""
    return (match.span(1) for match in _TOKEN.finditer(text))


def find_in_prose(text: str) -> list[Span]:
    """Returns the spans that are secrets in any kind of text."""
    return [*find_in_urls(text), *find_tokens(text)]


def find_in_setting(text: str) -> list[Span]:
    """Returns the spans of `find_in_prose`, plus secrets in command lines, headers and connection strings."""
    spans = find_in_prose(text)
    spans += [match.span(1) for pattern in _COMMAND_PATTERNS for match in pattern.finditer(text)]
    return spans + list(_find_by_name(text))


def _find_by_name(text: str) -> Iterator[Span]:
    """Yields the spans of values that are secrets by their names, as in NAME=VALUE, --name VALUE or a header."""
    for pattern in _NAME_VALUE_PATTERNS:
        for match in pattern.finditer(text):
            value_group = match.lastindex or 0
            value = match[value_group]
            if is_secret(match[1], value) and not re.fullmatch(r"\w+ \$\S+", value):
                yield match.span(value_group)
            elif pattern is _NAME_VALUE_PATTERNS[0]:  # As in --env=TOKEN=abc.
                inner = re.match(r"([\w.-]+)[=:] *(.+)", value)
                if inner and is_secret(inner[1], inner[2]):
                    yield match.start(value_group) + inner.start(2), match.end(value_group)


def redact_spans(text: str, spans: Iterable[Span]) -> str:
    """Returns the text with each span replaced by [hidden]. Overlapping spans are replaced together."""
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    return "".join(pieces) + text[position:]
