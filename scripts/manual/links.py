"""The links of a Markdown page, read as a Git host reads them."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from scripts.manual import ROOT

MARKDOWN = MarkdownIt().enable("table")


def relative(page: Path) -> Iterator[tuple[str, Path, str]]:
    """Each link or image that stays in the repository: as it is written, its file, and its anchor."""
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or []:
            link = str(token.attrs.get("href") or token.attrs.get("src") or "")
            parts = urlsplit(link)
            if link and not parts.scheme:
                target = page.parent / (unquote(parts.path) or page.name)
                yield link, target.resolve(), unquote(parts.fragment)


def anchors(page: Path) -> set[str]:
    tokens = MARKDOWN.parse(page.read_text())
    headings = (
        tokens[n + 1].children or [] for n, token in enumerate(tokens) if token.type == "heading_open"
    )
    titles = ("".join(part.content for part in heading).lower() for heading in headings)
    slugs = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken(page: Path) -> Iterator[str]:
    for link, target, anchor in relative(page):
        exists = target.is_relative_to(ROOT) and target.exists()
        if not exists or (anchor and (target.suffix != ".md" or anchor not in anchors(target))):
            yield link
