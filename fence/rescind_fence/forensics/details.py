"""The details of events, typed. An export may have been edited, so nothing is taken on trust."""

from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rescind_fence.errors import Invalid
from rescind_fence.model.history import Event
from rescind_fence.model.intents import Remainder, Revocation, TurnRef

T = TypeVar("T")
Moment = Annotated[datetime, Meta(tz=True)]


class OfStop(Struct):
    scope_unused: bool = False
    run: str | None = None
    group: str | None = None
    generation: int = 0
    until: Moment | None = None
    remainder: Remainder | None = None
    turn: TurnRef | None = None
    idle: bool = False
    issued_at: Moment | None = None


class OfRun(Struct):
    run: str
    task: str | None = None


class OfLearning(Struct):
    run: str
    revocation: int
    via: str
    learned_at: Moment
    of_group: bool = False


class OfUnfenced(Struct):
    names: list[str]


class OfTask(Struct):
    task: str
    parent: str | None = None


class OfRefusal(Struct, kw_only=True):
    reason_code: str | None = None
    expected: int | str | None = None
    current: int | str | None = None
    keys: tuple[str, ...] = ()
    awaits: str | None = None
    revocation: int | None = None


class OfGate(OfRefusal, kw_only=True):
    run: str
    key: str
    effect: str
    target: str | None = None
    task: str | None = None
    holder: str | None = None
    attempt: int | None = None
    cleanup: bool = False
    undoes: str | None = None
    policy: int | None = None
    approval: str | None = None
    candidate: str | None = None
    checks: tuple[str, ...] = ()
    reasoned_on: str | None = msgspec.field(default=None, name="state")
    final: bool = False
    would_refuse: str | None = None
    resent: bool = False


class OfEvidence(Struct):
    key: str
    attempt: int
    state: str
    evidence: str | None = None
    needs_person: bool = False
    failed: bool = False
    said: str | None = None
    was: str | None = None
    pending: bool = False
    aborted: bool = False
    by: str | None = None
    # Number, state, evidence, and whether it needs a person.
    others: tuple[tuple[int, str, str | None, bool], ...] = ()


class OfKey(Struct):
    key: str
    by: str | None = None


class OfAcknowledgement(Struct):
    key: str
    predecessor: str


class OfRequest(Struct):
    request: str
    about: str
    state: str
    key: str | None = None
    hold: str | None = None
    expires: Moment | None = None


def read(event: Event, kind: type[T]) -> T:
    try:
        return msgspec.convert(event.details, kind)
    except msgspec.ValidationError as error:
        raise malformed(event, f"has malformed details: {error}") from None


def revocation(event: Event) -> Revocation | None:
    """As the store holds it: a group's stop is dated when it was issued."""
    if (bare := Revocation.of(replace(event, details={}))) is None:
        return None
    found: dict[str, Any] = msgspec.structs.asdict(read(event, OfStop))
    return replace(bare, at=found.pop("issued_at") or event.at, **found)


def malformed(event: Event, problem: str) -> Invalid:
    return Invalid(f"event {event.sequence} ({event.kind}) {problem}")
