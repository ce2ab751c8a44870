"""Checking the options that the SDK's own calls take."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import TypeVar

from rescind_fence.errors import Invalid

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)


def choice(kind: type[E], what: str, value: str) -> E:
    if value not in list(kind):
        raise Invalid(f"{what} must be one of {', '.join(kind)}, not {value!r}")
    return kind(value)


def sequence(what: str, values: Iterable[T]) -> tuple[T, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Invalid(f"{what} takes a list, as in {what}=[{values!r}]")
    return tuple(values)


def require_known(given: Mapping[str, object], kind: type) -> None:
    if unknown := sorted(given.keys() - kind.__annotations__.keys()):
        raise Invalid(f"there is no option {unknown[0]!r}; there are {', '.join(kind.__annotations__)}")
