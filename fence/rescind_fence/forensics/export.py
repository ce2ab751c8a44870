"""The export: a header, the versions, the events, and a count, each a line of JSON in ASCII.

Files outlast releases. Add fields and types of line freely; anything else takes a new format number.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from rescind_fence.errors import Invalid
from rescind_fence.forensics.fold import Fold, follows
from rescind_fence.model.history import Event
from rescind_fence.model.intents import Version

T = TypeVar("T")

FORMAT = 1


class Header(Struct, frozen=True):
    format: int
    tenant: str
    intent: str


class End(Struct, frozen=True):
    versions: int
    events: int


class Contents(NamedTuple):
    header: Header
    versions: dict[int, Version]
    fold: Fold


_TYPES = {Header: "rescind.history", Version: "version", Event: "event", End: "end"}
_PARTS = {name: kind for kind, name in _TYPES.items()}


def line(part: Header | Version | Event | End) -> str:
    # In ASCII, so that no line separator, escape or direction override in users' text is ever live.
    fields = {"type": _TYPES[type(part)], **msgspec.to_builtins(part)}
    return json.dumps(fields, separators=(",", ":")) + "\n"


def read(lines: Iterable[str], until: int | None = None) -> Contents:
    """Fold the events up to `until`. Order and completeness are checked to the end of the file."""
    reader, number = _Reader(until), 0
    # A line whose type was damaged looks like one from a later release, and is missed further down.
    skipped = ""
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            reader.take(fields := _fields(text, first=reader.contents is None))
        except Invalid as error:
            raise Invalid(f"line {number}: {str(error)[:600]}{skipped}") from None
        if fields["type"] not in _PARTS:
            skipped = f" (line {number} was passed over, since its type is {fields['type'][:80]!r})"
    if reader.contents is None:
        raise Invalid("it is empty; make an export with `rescind export ID`")
    if not reader.ended:
        raise Invalid(
            f"line {number}: the file stops after {reader.events} events, without its last line. "
            f"It was cut short; export it again{skipped}"
        )
    return reader.contents


class _Reader:
    def __init__(self, until: int | None) -> None:
        self.until, self.events, self.sequence, self.ended = until, 0, 0, False
        self.contents: Contents | None = None

    def take(self, fields: dict[str, Any]) -> None:
        kind = _PARTS.get(fields["type"])
        if self.ended:
            raise Invalid("there is more after the export's last line; keep each export in a file of its own")
        if self.contents is None:
            header = _header(fields)
            self.contents = Contents(header, {}, Fold(header.intent))
        elif kind is Header:
            raise Invalid("another export begins here, before the first has ended")
        elif kind is Version:
            self._version(self.contents.versions, _part(fields, Version))
        elif kind is Event:
            self._event(self.contents, _part(fields, Event))
        elif kind is End:
            self._end(End(len(self.contents.versions), self.events), _part(fields, End))

    def _version(self, versions: dict[int, Version], version: Version) -> None:
        if self.events:
            raise Invalid(f"version {version.version} comes after an event; the lines are out of order")
        _require_next("version", version.version, len(versions) + 1)
        versions[version.version] = version

    def _event(self, contents: Contents, event: Event) -> None:
        self.events += 1
        _require_next("event", follows(event) + 1, self.sequence + 1)
        self.sequence = event.sequence
        if event.intent != contents.header.intent:
            raise Invalid(f"the event is of intent {event.intent!r}, not {contents.header.intent!r}")
        if event.new_version not in contents.versions:
            raise Invalid(f"the event is of version {event.new_version}, which no line above gives")
        if event.at.tzinfo is None:
            raise Invalid(f"the time {event.at.isoformat()} has no zone")
        if self.events == 1 and event.old_version == event.new_version:
            raise Invalid("the first event does not make a version")
        if self.until is None or event.sequence <= self.until:
            contents.fold.apply(event)

    def _end(self, found: End, stated: End) -> None:
        if found != stated:
            raise Invalid(
                f"the export had {stated.versions} versions and {stated.events} events, "
                f"and the file has {found.versions} and {found.events}"
            )
        if not found.events:
            raise Invalid("the export has no events")
        self.ended = True


def _fields(text: str, first: bool) -> dict[str, Any]:
    hint = "An export has one whole JSON object to a line, as `rescind export ID` writes it"
    try:
        fields = msgspec.json.decode(text)
    except UnicodeError:
        raise Invalid("it is not UTF-8 text") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = "" if first else ", so the file was cut or changed here"
        raise Invalid(f"it is not JSON ({error}){cause}. {hint}") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        raise Invalid(f'it is not an object with a "type". {hint}')
    return fields


def _header(fields: dict[str, Any]) -> Header:
    if fields["type"] != _TYPES[Header]:
        raise Invalid(f"an export begins with a line of type {_TYPES[Header]!r}, not {fields['type'][:80]!r}")
    # Before the rest, which another format may have changed.
    if isinstance(found := fields.get("format"), int) and found != FORMAT:
        raise Invalid(f"the export is in format {found}, and this release reads format {FORMAT}")
    return _part(fields, Header)


def _part(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise Invalid(f"malformed {fields['type']} line: {str(error)[:300]}") from None


def _require_next(what: str, found: int, expected: int) -> None:
    if found != expected:
        cause = "missing or out of order" if found > expected else "repeated or out of order"
        raise Invalid(f"{what} {found} stands where {what} {expected} should; a line is {cause}")
