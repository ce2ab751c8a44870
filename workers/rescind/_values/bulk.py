"""Long tables of plain values. One that is too large to be kept needs no shape, nor a walk in Python."""

import contextlib
import math
from datetime import date, datetime
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec

_MANY = 256
_CONTAINERS = frozenset((list, tuple, dict))
# Those whose view is what msgspec writes, and is their identity too.
_PLAIN = _CONTAINERS | {str, int, float, bool, type(None), date, datetime, UUID}


def as_json(value: Any, over: int) -> bytes | None:
    """None unless it is such a table, of more bytes than `over`."""
    if type(value) in _CONTAINERS and len(value) > _MANY:
        with contextlib.suppress(Exception):
            # First, since this refuses a cycle.
            text = msgspec.json.encode(value)
            return text if len(text) > over and _is_plain(value) else None
    return None


def _is_plain(value: Any) -> bool:
    level = [value]
    while level:
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return False
        if float in kinds and not all(math.isfinite(each) for each in level if type(each) is float):
            return False
        inner = [each for each in level if type(each) in _CONTAINERS] if kinds & _CONTAINERS else []
        keys = chain.from_iterable(each for each in inner if type(each) is dict)
        if dict in kinds and not set(map(type, keys)) <= {str}:
            return False
        level = [*chain.from_iterable(each.values() if type(each) is dict else each for each in inner)]
    return True
