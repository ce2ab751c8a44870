"""What the control plane knows of how users' values are stored.

A value is stored as JSON, which is what policy, people and other languages see. Beside that it may have a
note, `$exact`, from which the SDK rebuilds what JSON cannot say, such as that a list was a tuple. A part that
is not stored, because it is secret or too large, is replaced by an object with the key `$omitted`.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

from rescind_fence import limits

OMITTED = "$omitted"
_EXACT = "$exact"
_VALUE = "$value"

Path = tuple[str | int, ...]


def join(value: Any, exact: Any) -> Any:
    """The stored form of a value and its note."""
    is_object = isinstance(value, dict)
    if exact is None and not (is_object and _EXACT in value):
        return value
    if is_object and _EXACT not in value and _VALUE not in value:
        return {**value, _EXACT: exact}
    return {_VALUE: value, _EXACT: exact}


def split(stored: Any) -> tuple[Any, Any]:
    if not isinstance(stored, dict) or _EXACT not in stored:
        return stored, None
    rest = {name: part for name, part in stored.items() if name != _EXACT}
    return rest[_VALUE] if rest.keys() == {_VALUE} else rest, stored[_EXACT]


def visible(stored: Any) -> Any:
    return split(stored)[0]


def visible_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    shown = visible(stored)
    return shown if isinstance(shown, dict) else stored


def identity(stored: dict[str, Any]) -> str | None:
    """For the arguments of a task or a clean-up: a digest that leaves out those at their defaults."""
    exact = split(stored)[1]
    found = exact.get("identity") if isinstance(exact, dict) else None
    return found if isinstance(found, str) else None


def defaults(stored: dict[str, Any]) -> tuple[str, ...]:
    """The names of those that are at their defaults."""
    exact = split(stored)[1]
    found = exact.get("defaults") if isinstance(exact, dict) else None
    return tuple(name for name in found if isinstance(name, str)) if isinstance(found, list) else ()


def fingerprint(effect: str, target: str, arguments: Any, idempotency_key: str = "") -> str:
    """Two calls with the same one ask the same of their target."""
    parts = effect, target, limits.canonical(arguments), idempotency_key
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def omissions(value: Any, path: Path = ()) -> Iterator[Path]:
    if isinstance(value, dict) and OMITTED in value:
        yield path
    elif isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(part, dict | list):
                yield from omissions(part, (*path, name))
