"""The keys of tool calls that have no business key. Calls with the same tool and arguments share a stem."""

import re
from typing import Any

from rescind_fence import limits

_STEM = re.compile(r".+:[0-9a-f]{20}")
_KEY = re.compile(rf"({_STEM.pattern}):[0-9a-f]{{12}}")


def stem(tool: str, arguments: Any) -> str:
    return f"{tool[:120]}:{limits.digest(arguments)[:20]}"


def is_stem(text: str) -> bool:
    return _STEM.fullmatch(text) is not None


def key(stem: str, *distinction: object) -> str:
    return f"{stem}:{limits.digest(*distinction)[:12]}"


def stem_of(key: str) -> str | None:
    """None for a key of any other form."""
    found = _KEY.fullmatch(key)
    return found[1] if found else None
