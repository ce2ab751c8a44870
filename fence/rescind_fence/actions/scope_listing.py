"""Finds the scopes that work has used. They are not indexed, which would add a write to every admission."""

from difflib import SequenceMatcher

from rescind_fence import limits, scopes
from rescind_fence.actions.registry import serves
from rescind_fence.model.scope_listing import ListScopes
from rescind_fence.records import fences, history, intents, operations, tasks
from rescind_fence.records.runs import RunState
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, each, index, queries, together
from rescind_fence.transactions.steps import Span

_MOST = 100
_EVENTS = 200
_FAMILIES = (*(f"run.{state}" for state in RunState), *tasks.Family, *operations.LISTED)


@serves(ListScopes)
async def listing(store: Store, ctx: RequestContext, request: ListScopes) -> list[str]:
    keys, near = store.intent(ctx.tenant, request.intent), request.near
    _, length = await store.read(keys.partition, together(intents.existing_head(keys), history.length(keys)))
    # A run that ended by itself, and performed nothing, is in no index.
    events = await store.read(keys.partition, history.events(keys, max(length - _EVENTS, 0), _EVENTS))
    trimmed = "/".join(segment.strip() for segment in near.split("/"))
    seen = {near, trimmed, *(event.scope for event in events), *await _indexed(store, keys)}
    named = sorted({above for scope in seen for above in scopes.path(scope)[1:]})
    unused = await store.read(keys.partition, each([fences.unused(keys, scope) for scope in named]))
    used = [scope for scope, never in zip(named, unused, strict=True) if not never]
    return sorted(used, key=lambda scope: (scope != near, -_likeness(scope, trimmed)))[:_MOST]


async def _indexed(store: Store, keys: IntentKeys) -> list[str]:
    """Each read skips the rest of a scope's entries, so the cost follows the number of scopes."""
    found: list[str] = []
    while len(found) < _MOST:
        after = f"{found[-1]}/\1" if found else "\1"
        spans = [Span(f"[{family}\0{after}", f"({family}\1") for family in _FAMILIES]
        firsts = await store.read(keys.partition, each([queries.members(keys.index, [s], 1) for s in spans]))
        if not (following := [index.split(first[0])[1] for first in firsts if first]):
            break
        found.append(min(following, key=lambda scope: f"{scope}/"))
    return found


def _likeness(scope: str, other: str) -> float:
    one, two = (name[-limits.NAME_LENGTH :].casefold() for name in (scope, other))
    return SequenceMatcher(None, one, two).ratio()
