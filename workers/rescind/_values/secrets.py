"""Values of pydantic's secret types, which are never stored, and keeping them out of text that is."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from rescind._values import records

# What pydantic writes in a secret's place, and so what the first release stored.
STARS = "**********"
# A shorter secret is looked for only as a whole string, since it would be found in ordinary words.
_SHORTEST = 4


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def spellings(content: object) -> set[str]:
    """The ways in which a secret's content may turn up in a message."""
    if isinstance(content, bytes):
        return ({repr(content)[2:-1], content.hex()} | spellings(content.decode(errors="replace"))) - {""}
    if isinstance(content, str):
        return {content, repr(content)[1:-1], json.dumps(content)[1:-1]} - {""}
    if parts := _parts(content):
        return {text for part in parts for text in spellings(part)}
    return set() if content is None or isinstance(content, bool) else {str(content)}


def found_in(text: str, secrets: Collection[str]) -> bool:
    return any(secret in text if len(secret) >= _SHORTEST else secret == text for secret in secrets)


def redact(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, STARS)
    return text


def contents(value: Any) -> Iterator[Any]:
    """Of every secret in a value that was made from JSON."""
    if is_secret(value):
        yield value.get_secret_value()
    for part in _parts(value):
        yield from contents(part)


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set | frozenset) else records.values_of(value).values()
