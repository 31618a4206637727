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
    """A Markdown page of the manual."""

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
        """The languages of the page's fenced code blocks."""
        return {token.info for token in self.tokens if token.type == "fence"}

    def blocks(self, language):
        """Returns the contents of the fenced code blocks in that language."""
        return [token.content for token in self.tokens if token.type == "fence" and token.info == language]

    @functools.cached_property
    def spans(self):
        """Pairs of each inline code span and the heading of its table column, which is None outside a table's body."""
        spans = []
        headings = []
        column = -1
        previous_type = None
        for token in self.tokens:
            if token.type == "table_open":
                headings = []
            elif token.type == "tr_open":
                column = -1
            elif token.type == "inline":
                if previous_type == "th_open":
                    headings.append(token.content)
                column += 1
                heading = headings[column] if previous_type == "td_open" else None
                spans += [(child.content, heading) for child in token.children if child.type == "code_inline"]
            previous_type = token.type
        return spans

    @property
    def links(self):
        """The targets of all links and images."""
        inline = (child for token in self.tokens for child in token.children or ())
        return [
            child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")
        ]

    @property
    def anchors(self):
        """The anchors that GitHub generates for the page's headings."""
        names = []
        for opening, token in zip(self.tokens, self.tokens[1:], strict=False):
            if opening.type == "heading_open":
                title = "".join(child.content for child in token.children)
                names.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        anchors = set()
        for index, name in enumerate(names):
            repeats = names[:index].count(name)
            anchors.add(f"{name}-{repeats}" if repeats else name)
        return anchors


def pages():
    return [Page.read(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]


def source():
    """Returns the text of each Python file of the five packages, by its path in the repository."""
    return {str(path.relative_to(ROOT)): path.read_text() for top in SOURCE for path in (ROOT / top).rglob("*.py")}
