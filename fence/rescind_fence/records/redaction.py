"""What is left of each stored record once its intent is erased.

The tables here list what stays. A text, a field or a record that they do not name goes, so one that is added
later is erased without a change here. Numbers, times and members of enumerations stay.
"""

import functools
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rescind_fence.model import differences
from rescind_fence.model.artifacts import VERSION, Dependencies
from rescind_fence.model.erasure import ERASED, ERASED_FIELDS
from rescind_fence.model.history import Event, EventKind
from rescind_fence.model.inbox import InboxRequest, RequestState
from rescind_fence.model.intents import Revocation, Uptake, Version
from rescind_fence.model.notes import Note, PlanStep, Resource, Wait, WaitState
from rescind_fence.model.operations import State
from rescind_fence.model.tasks import TaskState
from rescind_fence.records import (
    artifacts,
    checkpoints,
    cleanups,
    fences,
    intents,
    ledger,
    runs,
    tasks,
    turns,
)
from rescind_fence.transactions import IntentKeys, codec

T = TypeVar("T")

# Ids, actors, codes and the names that a program gives, in records and in events' details alike.
_NAMES = frozenset({
    "id", "intent", "key", "keys", "scope", "scopes", "group", "groups", "run", "task", "parent", "ticket",
    "actor", "source", "asked_by", "decided_by", "approved_by", "lifted_by", "holder", "sender", "by",
    "continues",
    "effect", "effects", "target", "withholds", "worker_class", "checks", "done_when", "accounts",
    "undoes", "predecessor", "changed_by", "operations", "approval", "request", "hold", "awaits",
    "artifact", "artifacts", "candidate", "subject", "slot", "stamp", "trace_id", "traceparent",
    "would_refuse", "reported", "ending", "evidence", "relation", "blocker",
})  # fmt: skip
_OF_ANY_RECORD = _NAMES | {"authority", "name", "submitted_as", "previous"}
_OF_ONE_RECORD: dict[type, set[str]] = {
    # Late reports are told apart by the fingerprint, and a target knows the operation by these.
    ledger.Attempt: {"fingerprint", "chosen_idempotency_key", "former_stems"},
    cleanups.CleanupJob: {"fingerprint"},
    Version: {"needs"},
    tasks.Record: {"needs"},
}
_OF_AN_EVENT = _NAMES | {
    "name", "names", "step", "checkpoint", "about", "as", "ledger", "pot", "reason_code", "said", "via",
    "others", "replaces_nothing", "until", "expires", "issued_at", "learned_at",
}  # fmt: skip
# Details whose fields are judged one by one.
_NESTED = ("remainder", "turn", "budget")
# `state` and `was` are one of these, or else a reference to a target's state.
_STATES = frozenset({*State, *RequestState, *TaskState, *WaitState})
# Their reasons are Rescind's own codes, or the admin's account of the erasure.
_REASON_STAYS = (EventKind.RUN_ENDED, EventKind.RUN_LEARNED, EventKind.CLEANUP_ENDED, EventKind.ERASED)
# The fields that `history` stores for an event.
_EVENT_FIELDS = 11


def record(found: T) -> T:
    """A copy with no content."""
    assert isinstance(found, Struct)
    kept = _OF_ANY_RECORD | _OF_ONE_RECORD.get(type(found), set())
    changes = {
        name: _value(getattr(found, name), typed)
        for name, typed in _fields(type(found))
        if name not in kept or (name == "hold" and isinstance(found, fences.Fence))
    }
    return _adjusted(found, replace(found, **changes))  # type: ignore[no-any-return]


@functools.cache
def _fields(kind: type[Struct]) -> list[tuple[str, bool]]:
    return [(field.name, field.type is not Any) for field in msgspec.structs.fields(kind)]


def _value(value: Any, typed: bool = True) -> Any:
    if not typed:
        return None if value is None else ERASED
    if isinstance(value, Struct):
        return record(value)
    if isinstance(value, tuple | list):
        return tuple(map(_value, value))
    if isinstance(value, dict):
        return value and ERASED_FIELDS
    return ERASED if value and isinstance(value, str) and not isinstance(value, Enum) else value


def _adjusted(before: Any, after: Any) -> Any:
    """Where the general rule would leave a record wrong."""
    match after:
        case Version():
            parts = differences.parts(after)
            return replace(after, set_by={part: before.set_by.get(part, after.version) for part in parts})
        case ledger.Attempt():
            # Each of these would need its arguments.
            effect = replace(after.effect, checkable=False, abortable=False, compensable=False)
            waiting_for = "a person" if after.needs_person else after.waiting_for
            return replace(after, effect=effect, waiting_for=waiting_for, erased=True)
        case Dependencies():
            return replace(after, parts=(VERSION,) * len(after.parts))
        case checkpoints.Item():
            return replace(after, read={})
        case Resource() | Wait():
            return replace(after, id=ERASED)
        case PlanStep():
            return replace(after, name=ERASED)
    return after


def event(stored: str) -> str:
    """An entry of a history. One that cannot be read keeps its place, and nothing else."""
    try:
        fields = codec.parser(list[Any])(stored)
    except codec.Unreadable:
        fields = []
    if len(fields) < _EVENT_FIELDS or not isinstance(fields[_EVENT_FIELDS - 1], dict):
        return codec.dump((ERASED, 0, 1, 1, 1, "", "", "", "", "", {}))
    kind, *where, reason, trace_id, details = fields[:_EVENT_FIELDS]
    reason = reason if kind in _REASON_STAYS else reason and ERASED
    return codec.dump((kind, *where, reason, trace_id, _details(details)))


def exported_event(found: Event) -> Event:
    reason = found.reason if found.kind in _REASON_STAYS else found.reason and ERASED
    return replace(found, reason=reason, details=_details(found.details))


def _details(found: dict[str, Any]) -> dict[str, Any]:
    def left(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _details(value) if name in _NESTED else value and ERASED_FIELDS
        if name in _OF_AN_EVENT or (name in ("state", "was") and isinstance(value, str) and value in _STATES):
            return value
        return _value(value)

    return {name: left(name, value) for name, value in found.items()}


# Gives what is left of a field's stored text.
_Rule = Callable[[str], str]


def _as(kind: Any) -> _Rule:
    return lambda stored: codec.dump(record(codec.parser(kind)(stored)))


def _always(value: object) -> _Rule:
    text = msgspec.json.encode(value).decode()
    return lambda stored: stored if stored in ("null", "{}") else text


# By the start of a field's name, up to its first NUL or colon.
_STATE: dict[str, _Rule] = {
    "head": _as(intents.Head),
    "version": _as(Version),
    "revocation": _as(Revocation),
    "fence": _as(fences.Fence),
    "task": _as(tasks.Record),
    "errand": _as(cleanups.CleanupJob),
    "artifact": _as(artifacts.Node),
    "uptake": _as(Uptake),
    **dict.fromkeys(("stage", "final", "calls-marked", "skips"), str),
}
_VALUES: dict[str, _Rule] = {
    # An operation's arguments are not here. Their absence is what tells a search or an undo of the erasure.
    **dict.fromkeys(("task-arguments", "task-handoff", "cleanup-arguments"), _always(ERASED_FIELDS)),
    **dict.fromkeys(("result", "task-result", "artifact-value"), _always(ERASED)),
    "kept": _as(checkpoints.Item),
    "matter": _as(InboxRequest),
    "note": _as(Note),
    "conversation": _as(turns.Conversation),
    "turn": _as(turns.Turn),
}


def early_stop(stored: str) -> str | None:
    try:
        return _as(Revocation)(stored)
    except codec.Unreadable:
        return None


def hashes(keys: IntentKeys) -> tuple[str, ...]:
    return keys.state, keys.runs, keys.operations, keys.values


def field(key: str, name: str, stored: str) -> str | None:
    """What is left of a field of one of an intent's `hashes`. None if it goes, as a damaged one does."""
    family, rule = name.partition("\0")[0].partition(":")[0], None
    match key.rpartition(":")[2]:
        case "state":
            rule = str if stored.removeprefix("-").isdecimal() else _STATE.get(family)
        case "values":
            rule = _VALUES.get(family)
        case "runs":
            rule = str if family == "binding" else _as(runs.Run)
        case "operations":
            rule = _as(ledger.Record)
    try:
        return rule(stored) if rule else None
    except codec.Unreadable:
        return None
