"""What input is accepted. The SDK and the control plane apply the same checks."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypeVar

import msgspec

from rescind_fence.errors import Invalid

T = TypeVar("T")

OLDEST_REDIS = 7, 0

KIB = 1024
NAME_LENGTH = 200
REASON_BYTES = 4 * KIB
DETAIL_LENGTH = 500
OBJECTIVE_BYTES = 64 * KIB
ARGUMENTS_BYTES = 64 * KIB
RESULT_BYTES = 256 * KIB
TOOL_BYTES = 16 * KIB * KIB
CHECKPOINT_BYTES = 512 * KIB
NESTING = 64
SCOPE_DEPTH = 16
GROUPS = 8
LABELS = 16
NAMED_KEYS = 256
ATTEMPTS = 100
PAGE_ITEMS = 1000
EFFECTS = 500
WATCHES = 500
BATCH = 128
CLEANUPS = 100
TASK_NAMES = 100
TASK_DEPTH = 32
PRIORITY = 10
DEPENDENCIES = 256
ARTIFACT_DEPTH = 1000
CONSTRAINTS = 100
PLAN_STEPS = 100
LISTED = 32
FORMER_NAMES = 8
WAITING_TURNS = 32
POLICY_BYTES = 256 * KIB
AMOUNT = 9_000_000_000
DELAY_SECONDS = 3650 * 86400
# Redis's Lua counts in doubles, which are exact up to here.
LARGEST_NUMBER = 2**53 - 1
REQUEST_SECONDS = 300
LEASE_SECONDS = 3600
EFFECT_SECONDS = 30 * 86400
# Half of what NATS carries by default, which leaves room for whatever surrounds a page.
_PAGE_BYTES = 512 * KIB

# Control characters, lone surrogates, line separators and direction overrides. Joiners and wide
# spaces are ordinary text in many scripts, so `str.isprintable` would be too strict.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_IDENTIFIER = re.compile("[0-9a-f]{16,64}")

_NUMBERS = int, float

_canonical = msgspec.json.Encoder(order="sorted").encode


def name(what: str, value: str) -> None:
    """Check an id, key, group, actor or scope segment."""
    if not isinstance(value, str):
        raise Invalid(f"{what} must be text, not {type(value).__name__}")
    if not value:
        raise Invalid(f"{what} is empty")
    if len(value) > NAME_LENGTH:
        raise Invalid(f"{what} is {len(value)} characters long; the limit is {NAME_LENGTH}")
    if not value.isprintable() and (found := UNPRINTABLE.search(value)):
        raise Invalid(f"{what} {value!r} has the unprintable character U+{ord(found.group()):04X}")


def names(what: str, values: Sequence[str], most: int) -> None:
    if len(values) > most:
        count(f"{what}s", len(values), most)
    for value in values:
        name(what, value)


def identifier(what: str, value: str) -> None:
    """Check a random id that a program made up: a request, a run, a session."""
    if not _IDENTIFIER.fullmatch(value):
        raise Invalid(f"{what} must be 16 to 64 lower-case hexadecimal digits")


def count(what: str, found: int, most: int) -> None:
    if found > most:
        raise Invalid(f"there are {found} {what}; the limit is {most}")


def between(what: str, value: float | None, least: float, most: float = LARGEST_NUMBER) -> None:
    if value is not None and not (isinstance(value, _NUMBERS) and least <= value <= most):
        raise Invalid(f"{what} must be a number from {least} to {most}, not {value!r}")


def seconds(what: str, value: float, least: float = 0, most: float = math.inf) -> None:
    if not (isinstance(value, int | float) and least <= value <= most):
        raise Invalid(f"{what} must be a number of seconds from {least} to {most}, not {value!r}")


def moment(what: str, value: datetime | None) -> None:
    if value is not None and not (isinstance(value, datetime) and value.tzinfo and 1970 < value.year < 2500):
        raise Invalid(f"{what} must be a datetime from 1971 to 2499, with a time zone, not {value!r}")


def text(what: str, value: str, most: int) -> None:
    _size(what, len(value.encode()), most)


def statement(what: str, value: str) -> None:
    """Check words that are required, and are meant for a person."""
    if not value.strip():
        raise Invalid(f"{what} is empty")
    text(what, value, REASON_BYTES)


def statements(what: str, values: Sequence[str]) -> None:
    count(f"items in {what}", len(values), LISTED)
    text(what, "".join(values), REASON_BYTES)
    for value in values:
        statement(f"an item of {what}", value)


def digest(*values: object) -> str:
    """Equal for values that are equal as JSON."""
    return hashlib.sha256(_canonical(values)).hexdigest()[:32]


def document(what: str, value: object, most: int) -> str:
    """Return decoded JSON as text, with its objects in the order that they were given in."""
    try:
        encoded = msgspec.json.encode(value)
    except RecursionError:
        _nesting(what, value)
        raise
    # First, since it is far quicker than walking a document that is too large.
    _size(what, len(encoded), most)
    if encoded.count(b"{") + encoded.count(b"[") > NESTING:
        _nesting(what, value)
    return encoded.decode()


def canonical(value: object) -> str:
    """The same text for values that are equal as JSON."""
    return _canonical(value).decode()


def clip(value: str) -> str:
    """Shorten text that must never be the reason for losing a report, such as an exception's."""
    value = value[: DETAIL_LENGTH + 1].encode(errors="replace").decode()
    return value if len(value) <= DETAIL_LENGTH else value[: DETAIL_LENGTH - 1] + "…"


def fit(items: Iterable[T], most: int = _PAGE_BYTES) -> list[T]:
    """Take as many leading items as one message can carry, and at least one."""
    taken: list[T] = []
    for item in items:
        most -= len(msgspec.json.encode(item))
        if most < 0 and taken:
            break
        taken.append(item)
    return taken


def _size(what: str, size: int, most: int) -> None:
    if size > most:
        raise Invalid(f"{what}: {size} bytes; the limit is {most // KIB} KiB")


def _nesting(what: str, value: object) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    raise Invalid(f"{what}: nested too deeply; the limit is {NESTING} levels")
