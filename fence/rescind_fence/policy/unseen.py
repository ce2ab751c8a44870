"""Keeping a condition from being decided on arguments that are secret, or too large to be stored."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from rescind_fence.encoding import Path

# The field that a rewritten condition fails to find.
UNSEEN = "unseen"
_ERROR = f"{{}}.{UNSEEN}.{UNSEEN}"
_WORD = re.compile(r"\bargs\b")
# These are matched from a place that is known to be code. What they do not cover counts as reading it all.
_GAP = r"(?:\s|//[^\n]*+)*+"
_STEP = re.compile(
    rf"""{_GAP}(?:\.{_GAP}(\w++)(?!{_GAP}\()|\[\s*(?:'([^'\\\n]*)'|"([^"\\\n]*)"|([0-9]{{1,9}}))\s*\])"""
)
_CLOSES = re.compile(rf"{_GAP}\)")
_GOES_ON = re.compile(rf"{_GAP}[.\[]")
# On the same line, so that they cannot be the end of a comment.
_HAS = re.compile(r"(?<![\w.])has[ \t]*\([ \t]*\Z")
_IN = re.compile(r"(?<![\w.])in[ \t]+\Z")


def without(source: str, omitted: Sequence[Path]) -> Any:
    """A program in which whatever would read an omitted value is an error, and so cannot decide."""
    for start, end in reversed(_mentions(source)):
        read: Path = ()
        while step := _STEP.match(source, end):
            text = step[step.lastindex or 0]
            read, end = (*read, int(text) if step[4] else text), step.end()
        if _reads_any(omitted, read, source[:start], source[end:]):
            source = source[:start] + _ERROR + source[end:]
    return _compiled(source)


def _reads_any(omitted: Sequence[Path], read: Path, before: str, after: str) -> bool:
    within = [path for path in omitted if path == read[: len(path)]]
    if _HAS.search(before) and _CLOSES.match(after):
        # That a field is there is known, even if its value is not.
        return any(path != read for path in within)
    below = [path[len(read)] for path in omitted if len(path) > len(read) and read == path[: len(read)]]
    if _IN.search(before) and not _GOES_ON.match(after):
        # It looks at a mapping's keys, and at a list's items.
        below = [place for place in below if isinstance(place, int)]
    return bool(within or below)


@functools.lru_cache(maxsize=256)
def _mentions(source: str) -> list[tuple[int, int]]:
    """Each `args` gets a name of its own, and CEL's parser says which are neither comment nor string."""
    variables = _compiled(_WORD.sub(lambda word: f"args{word.start()}", source)).variables()
    if "args" in variables:
        raise ValueError("a mention of the arguments was not found")
    return [word.span() for word in _WORD.finditer(source) if f"args{word.start()}" in variables]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    import cel

    return cel.compile(source)
