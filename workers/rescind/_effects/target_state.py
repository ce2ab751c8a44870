"""Reading a target's state with the effect's own reader, to compare it with what the agent says it saw."""

import asyncio
from typing import Any

from rescind._effects.dependencies import state_ref
from rescind._effects.effect import Call, Operation
from rescind._effects.invoke import describe, invoke
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import call_keys
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.operations import Admit, Binding

Seen = StateRef | str | int

# For a tool, whose model names no state. Whatever the reader finds is what an approval is bound to.
AS_FOUND = StateRef("its target", "unread")


def require_fitting(call: Call[Any], seen: Seen | None) -> None:
    if call.effect._reader and seen is None:
        raise Invalid(f"{call.effect.name!r} is bound to its target's state: pass state=, with what you read")


def require_unbound(call: Call[Any]) -> None:
    if call.effect._reader:
        raise Invalid(f"{call.effect.name!r} is bound to a state, which a clean-up cannot know beforehand")


def expectation(request: Admit, seen: Seen) -> StateRef:
    if seen is AS_FOUND:
        return StateRef(call_keys.stem_of(request.key) or request.key, AS_FOUND.reference)
    return seen if isinstance(seen, StateRef) else state_ref(request.key, seen)


async def bind(call: Call[Any], request: Admit, seen: Seen) -> Binding:
    """A bare reference is about whatever resource the other side names, or else about the key."""
    expected = expectation(request, seen)
    if call.effect._reader is None:
        return Binding(expected)
    try:
        found = await read(call, request, expected)
    except Exception as error:
        return Binding(expected, unreadable=limits.clip(call._redact(describe(error))))
    if seen is AS_FOUND:
        return Binding(found, found, binds_approval=True)
    return Binding(
        expected if isinstance(seen, StateRef) else StateRef(found.resource, expected.reference), found
    )


async def read(call: Call[Any], request: Admit, expected: StateRef) -> StateRef:
    assert call.effect._reader is not None
    held = request.authority
    operation = Operation(held.intent, request.key, 0, held.version, held.epoch, request.scope, "")
    async with asyncio.timeout(request.effect.timeout):
        found = await invoke(call.effect._reader, operation, call.bound)
    if isinstance(found, StateRef):
        return state_ref(found.resource, found.reference)
    return state_ref(expected.resource, found)
