"""Values of pydantic's secret types, which are never stored, and keeping them out of text that is."""

import base64
import html
import json
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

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
        own = {repr(content)[2:-1], content.hex(), base64.b64encode(content).decode()}
        return (own | spellings(content.decode(errors="replace"))) - {""}
    if isinstance(content, str):
        return {content, repr(content)[1:-1], json.dumps(content)[1:-1], html.escape(content)} - {""}
    if parts := _parts(content):
        return {text for part in parts for text in spellings(part)}
    return set() if content is None or isinstance(content, bool) else {str(content)}


def found_in(text: str, secrets: Collection[str]) -> bool:
    if any(secret in text if len(secret) >= _SHORTEST else secret == text for secret in secrets):
        return True
    return any(re.search(pattern, text) for pattern in _in_a_url(text, secrets))


def shown_in(text: str, secrets: Collection[str]) -> bool:
    """Wider than `found_in`: also trimmed or in another case, and a short one as a word or a number."""
    trimmed = {" ".join(secret.casefold().split()) for secret in secrets} - {""}
    folded = text.casefold()

    def stands_alone(secret: str) -> bool:
        edge = r"\d" if secret.isdigit() else r"[^\W_]"
        return bool(re.search(f"(?<!{edge}){re.escape(secret)}(?!{edge})", folded))

    short = (secret for secret in trimmed if len(secret) < _SHORTEST)
    return found_in(text, secrets) or found_in(folded, trimmed) or any(map(stands_alone, short))


def redact(text: str, secrets: Collection[str]) -> str:
    longest_first = sorted(secrets, key=len, reverse=True)
    for pattern in _in_a_url(text, longest_first):
        text = re.sub(pattern, STARS, text)
    for secret in longest_first:
        text = text.replace(secret, STARS)
    return text


def _in_a_url(text: str, secrets: Collection[str]) -> list[str]:
    """As patterns, since no two libraries quote the same characters."""
    if not secrets or ("%" not in text and "+" not in text):
        return []
    # A pattern is slow to make, so it is made just for a secret that may be there.
    plain = [each.replace("+", " ") for each in (unquote(text), unquote(unquote(text)))]
    likely = [secret for secret in secrets if any(secret.replace("+", " ") in each for each in plain)]
    return ["".join(map(_quoted_or_not, secret)) for secret in likely if len(secret) >= _SHORTEST]


def _quoted_or_not(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    # Twice, in a URL that is a parameter of another.
    quoted = "".join(f"%(?:25)?(?i:{byte:02x})" for byte in character.encode(errors="replace"))
    plus = r"|\+|%2[Bb]" if character == " " else ""
    return f"(?:{quoted}|{re.escape(character)}{plus})"


def contents(value: Any) -> Iterator[Any]:
    """Of every secret in a value that has no cycle."""
    if is_secret(value):
        yield value.get_secret_value()
    for part in _parts(value):
        yield from contents(part)


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set | frozenset) else records.values_of(value).values()
