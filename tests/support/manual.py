"""Reads the manual's pages, and the source that they describe."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SOURCE = ("cli", "crds", "operator", "sandbox", "workload")


@dataclass(frozen=True)
class Page:
    path: Path
    text: str

    @classmethod
    def read(cls, path):
        return cls(path, path.read_text(encoding="utf-8"))

    @functools.cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    @property
    def languages(self):
        return {token.info for token in self.tokens if token.type == "fence"}

    def blocks(self, language):
        return [token.content for token in self.tokens if token.type == "fence" and token.info == language]

    @functools.cached_property
    def spans(self):
        """Each piece of inline code, with the heading of its column if it is in a table."""
        found, headings, column, before = [], [], -1, None
        for token in self.tokens:
            if token.type == "table_open":
                headings = []
            elif token.type == "tr_open":
                column = -1
            elif token.type == "inline":
                if before == "th_open":
                    headings.append(token.content)
                column += 1
                heading = headings[column] if before == "td_open" else None
                found += [(each.content, heading) for each in token.children if each.type == "code_inline"]
            before = token.type
        return found

    @property
    def links(self):
        inline = (each for token in self.tokens for each in token.children or ())
        return [each.attrs.get("href") or each.attrs["src"] for each in inline if each.type in ("link_open", "image")]

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        names = []
        for opening, token in zip(self.tokens, self.tokens[1:], strict=False):
            if opening.type == "heading_open":
                title = "".join(each.content for each in token.children)
                names.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        return {f"{name}-{n}" if (n := names[:index].count(name)) else name for index, name in enumerate(names)}


def pages():
    return [Page.read(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]


def source():
    return {str(path.relative_to(ROOT)): path.read_text() for top in SOURCE for path in (ROOT / top).rglob("*.py")}
