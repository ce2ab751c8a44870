"""A digest of what a tool's probe, seal and compensation act on: their names, and all that they captured.

Two processes get the same digest just if nothing tells their functions apart.
"""

import contextlib
import functools
import inspect
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from rescind_fence import limits

_MOST_PARTS = 200
_SCALARS = (str, bytes, int, float, Decimal, UUID, Enum, date, timedelta, os.PathLike, type(None))
# Set on a class that was defined in Python, or could have been.
_HEAP_TYPE = 1 << 9


class _Opaque(Exception):
    """It holds something that cannot be compared across processes, such as a connection."""


def target_digest(hooks: Iterable[Callable[..., Any]], renamed: tuple[str, str] = ("", "")) -> str:
    """Random if that cannot be told, so that no other process answers.

    With `renamed`, it is the digest from when their names had the second word in the place of the first.
    """
    try:
        found = [_Reader(renamed).read(hook) for hook in hooks]
    except _Opaque:
        return secrets.token_hex(16)
    return limits.digest(found)[:32] if found else ""


class _Reader:
    def __init__(self, renamed: tuple[str, str]) -> None:
        self._left, self._renamed = _MOST_PARTS, renamed

    def read(self, value: Any) -> Any:
        self._left -= 1
        if self._left < 0:
            raise _Opaque
        if isinstance(value, _SCALARS):
            return hex(value) if type(value) is int else ascii(value)
        if inspect.ismodule(value):
            return value.__name__
        if inspect.isclass(value):
            # One that a function made may have captured anything.
            if "<locals>" in value.__qualname__:
                raise _Opaque
            return value.__qualname__
        if isinstance(value, set | frozenset):
            return sorted(limits.canonical(self.read(part)) for part in value)
        return [self.read(part) for part in _parts(value, self._renamed)]


def _parts(value: Any, renamed: tuple[str, str]) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__.__qualname__.replace(*renamed), value.__self__
    if inspect.isfunction(value):
        captured = [value.__qualname__.replace(*renamed), value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                captured.append(cell.cell_contents)
        if value.__name__ == "<lambda>":
            # It has no name to tell it from the next one.
            captured += value.__code__.co_names, value.__code__.co_consts
        return captured
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return type(value), *(getattr(value, name, None) for name in value.__dataclass_fields__)
    if hasattr(value, "__dict__") and _all_in_its_dict(type(value)):
        return type(value), vars(value)
    raise _Opaque


def _all_in_its_dict(kind: type) -> bool:
    return all(
        base.__flags__ & _HEAP_TYPE and "__new__" not in vars(base) and not vars(base).get("__slots__")
        for base in kind.__mro__[:-1]
    )
