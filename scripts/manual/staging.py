"""Copies the manual for the site.

The site has no repository to link to. So each file outside docs/ that a page links to becomes a page too,
under repository/, and the link is pointed at that.
"""

import os
import shutil
from pathlib import Path

from scripts.manual import DOCS, ROOT, links

IMAGES = {".png", ".svg"}
# The files of a larger folder are named without being copied, which keeps the build short.
MOST_FILES_OF_A_FOLDER = 30
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def copy_manual(destination: Path) -> None:
    waiting = list(DOCS.rglob("*.md"))
    while waiting:
        source = waiting.pop()
        copy = destination / _place(source)
        if copy.exists():
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix in IMAGES:
            shutil.copy(source, copy)
        elif source.suffix == ".md":
            copy.write_text(_page(source, waiting))
        else:
            body = _folder(source, waiting) if source.is_dir() else _code(source)
            copy.write_text(f"{UNSEARCHED}# `{source.relative_to(ROOT)}`\n\n{body}\n")


def _place(source: Path) -> Path:
    is_copied = source.suffix in {".md", *IMAGES}
    if is_copied and source.is_relative_to(DOCS):
        return source.relative_to(DOCS)
    # Zensical leaves out whatever has a name that starts with a dot.
    name = f"repository/{source.relative_to(ROOT)}".replace("/.", "/dot-")
    return Path(name if is_copied else f"{name}.md")


def _link(source: Path, target: Path) -> str:
    return os.path.relpath(_place(target), _place(source).parent)


def _page(source: Path, waiting: list[Path]) -> str:
    text = source.read_text()
    for link, target, anchor in links.relative(source):
        waiting.append(target)
        text = text.replace(f"]({link})", f"]({_link(source, target)}{'#' if anchor else ''}{anchor})")
    return for_python_markdown(text)


def _folder(folder: Path, waiting: list[Path]) -> str:
    files = sorted(file for file in folder.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    if len(files) > MOST_FILES_OF_A_FOLDER:
        return "\n".join(f"- `{file.relative_to(folder)}`" for file in files)
    waiting += files
    return "\n".join(f"- [`{file.relative_to(folder)}`]({_link(folder, file)})" for file in files)


def _code(file: Path) -> str:
    language = {".mjs": "js"}.get(file.suffix, file.suffix[1:])
    return f"``````{language}\n{file.read_text(errors='replace').rstrip()}\n``````"


def for_python_markdown(text: str) -> str:
    """Unlike a Git host, Zensical needs a blank line before a list or table, and indents of four."""
    lines = text.split("\n")
    starts = []
    for token in links.MARKDOWN.parse(text):
        first, end = token.map or (0, 0)
        if token.type == "list_item_open" and not lines[first].startswith(">"):
            padding = " " * (3 - len(token.info + token.markup))
            lines[first + 1 : end] = [line and padding + line for line in lines[first + 1 : end]]
        elif token.level == 0 and token.type in ("bullet_list_open", "ordered_list_open", "table_open"):
            starts.append(first)
    return "\n".join(f"\n{line}" if n in starts else line for n, line in enumerate(lines))
