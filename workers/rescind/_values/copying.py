"""Copying arguments, so that what the caller does to them afterwards does not reach the effect."""

import copy
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, NoReturn

from rescind._values import records

_IMMUTABLE = frozenset((str, int, float, bool, bytes, type(None)))


def snapshot(values: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Also says whether the copy still shares a part that can change."""
    if _IMMUTABLE.issuperset(map(type, values.values())):
        return dict(values), False
    copier = _Copier()
    try:
        return {name: copier.copy(value) for name, value in values.items()}, copier.shares
    except Exception:
        return dict(values), True


def without_streams(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy through which no iterator or open file of the original can be used up."""
    copier = _StreamHider()
    return {name: copier.copy(value) for name, value in values.items()}


class _Copier:
    """Not `deepcopy`, which would also copy a connection that an object keeps beside its fields."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self.shares = False

    def copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._compound(value)
        return self._copies[id(value)]

    def _compound(self, value: Any) -> Any:
        kind = type(value)
        known = records.layout(kind)
        if known and known.bare and (state := vars(value)).keys() == known.by_name.keys():
            bare = object.__new__(kind)
            vars(bare).update({name: self.copy(part) for name, part in state.items()})
            return bare
        if isinstance(value, tuple):
            return tuple.__new__(kind, [*map(self.copy, value)])
        if isinstance(value, set | bytearray):
            return copy.copy(value)
        if isinstance(value, dict):
            made = copy.copy(value)
            for key, part in value.items():
                made[key] = self.copy(part)
            return made
        if isinstance(value, list | deque):
            (items := copy.copy(value)).clear()
            items.extend(map(self.copy, value))
            return items
        if known is None:
            self.shares |= isinstance(value, memoryview) or hasattr(kind, "model_dump")
            return value
        # A copy of a row that an ORM tracks, or of an object that equals only itself, is not the same thing.
        if not records.compares_by_value(kind) or (records.other_state(value) and not known.is_model):
            self.shares = True
            return value
        record = copy.copy(value)
        for name, part in records.values_of(value).items():
            records.put(record, name, self.copy(part))
        return record


class _StreamHider(_Copier):
    def _compound(self, value: Any) -> Any:
        return _Stream(value) if isinstance(value, Iterator | AsyncIterator) else super()._compound(value)


class _Stream:
    """Has a file's name, and nothing else."""

    def __init__(self, stream: object) -> None:
        if hasattr(stream, "name"):
            self.name = stream.name

    def __repr__(self) -> NoReturn:
        raise TypeError("a stream cannot be shown")
