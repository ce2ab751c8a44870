"""Which of a tenant's events call for a message, and when a stop's receipt has settled."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rescind_controlplane.webhooks.reading import Reader, selector
from rescind_fence import scopes, timestamps
from rescind_fence.actions import feed
from rescind_fence.errors import Conflict, NotFound
from rescind_fence.model.feed import GroupEventKind
from rescind_fence.model.history import Event, EventKind
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.receipts import ReadGroupReceipt
from rescind_fence.model.webhooks import WebhookEvent
from rescind_fence.records import intents, receipts
from rescind_fence.records.cleanups import Progress
from rescind_fence.records.feed import Pointer
from rescind_fence.records.ledger import UNSETTLED
from rescind_fence.records.webhooks import MISSED, Awaited, Notice
from rescind_fence.transactions import together
from rescind_fence.transactions.codec import Unreadable

# The kinds of event that each lane reads.
KINDS: dict[str, tuple[str, ...]] = {
    "requests": (EventKind.ASKED,),
    "problems": (EventKind.HANDED_OVER, EventKind.UNDO_FAILED),
    "reports": (
        # Most of these call for nothing, and a mass stop makes many.
        EventKind.CLEANUP_ENDED,
        EventKind.RECONCILIATION_FINISHED,
        EventKind.RECEIPT_CORRECTED,
        GroupEventKind.CANCEL,
        GroupEventKind.PAUSE,
    ),
}
# Each of these may be what a receipt was waiting for. Their events are not read.
SETTLING = (EventKind.REPORTED, EventKind.EXAMINED, EventKind.RESOLVED, EventKind.UNDONE)

_REQUESTS = {
    "approval": WebhookEvent.APPROVAL,
    "question": WebhookEvent.QUESTION,
    "proposal": WebhookEvent.PROPOSAL,
}
_OF_OPERATIONS: dict[str, str] = {
    EventKind.HANDED_OVER: WebhookEvent.DOUBT,
    EventKind.UNDO_FAILED: WebhookEvent.UNDO_FAILED,
    EventKind.CLEANUP_ENDED: WebhookEvent.CLEANUP_FAILED,
}
_STOPS = (StopKind.CANCELLED, StopKind.PAUSED, StopKind.DEFERRED)
AWAITED_DAYS = 30


class Found(NamedTuple):
    notices: Sequence[Notice] = ()
    awaited: Sequence[Awaited] = ()


async def of_pointer(read: Reader, floor: int, pointer: Pointer) -> Found:
    """Events before the time `floor` have been dealt with."""
    entry = await feed.entry(read.store, read.tenant, pointer)
    if entry.at is None:
        return _missed(read) if entry.missing == "damaged" else Found()
    if (at := timestamps.from_date(entry.at)) < floor:
        return Found()
    if entry.event:
        try:
            return await _of_event(read, entry.event, at)
        except (Unreadable, KeyError):
            # One event that cannot be understood must not hold up all that follow it.
            return _missed(read)
    if entry.change and entry.selector and entry.selector.has_members:
        return Found(awaited=[Awaited("", entry.change.generation, at, entry.selector.name)])
    return Found()


async def _of_event(read: Reader, event: Event, at: int) -> Found:
    def notice(type: str, name: str = "", epoch: int = 0, unfenced: bool = False) -> Notice:
        return Notice(type, at, event.sequence, event.intent, name, epoch, unfenced=unfenced)

    if event.kind == EventKind.ASKED:
        return Found([notice(_REQUESTS[event.details["about"]], event.details["request"])])
    if type := _OF_OPERATIONS.get(event.kind):
        # The reason is how it ended.
        fine = event.kind == EventKind.CLEANUP_ENDED and event.reason != Progress.FAILED
        return Found([] if fine else [notice(type, event.details["key"])])

    corrected = event.kind == EventKind.RECEIPT_CORRECTED
    cause = await (_corrected(read, event) if corrected else _revocation(read, event.intent, event.epoch))
    if cause is None or not (corrected or _is_own_stop(cause)):
        return Found()
    # A receipt that waits for a person has been reconciled, and has not settled.
    tally = await _tally(read, event.intent, cause)
    waiting = _is_own_stop(cause) and tally.count(*UNSETTLED)
    awaited = [Awaited(event.intent, cause.epoch, timestamps.from_date(cause.at))] if waiting else []
    if corrected:
        return Found([notice(WebhookEvent.CORRECTED, event.details["key"], cause.epoch)], awaited)
    type = WebhookEvent.WAITING if waiting else WebhookEvent.SETTLED
    return Found([notice(type, epoch=cause.epoch, unfenced=tally.observed)], awaited)


async def look_again(read: Reader, stop: Awaited) -> Found:
    """What there is to tell of a stop, and what is still to be waited for."""
    try:
        found = await (_look_at_intent(read, stop) if stop.group is None else _look_at_group(read, stop))
    except NotFound:
        return Found()
    except Unreadable:
        return _missed(read)
    if stop in found.awaited and read.store.now() - stop.at >= AWAITED_DAYS * 86400_000:
        return Found([replace(_about(read, stop, WebhookEvent.WAITING), last=True)])
    return found


async def _look_at_intent(read: Reader, stop: Awaited) -> Found:
    if (cause := await _revocation(read, stop.intent, stop.epoch)) is None:
        return Found()
    if (tally := await _tally(read, stop.intent, cause)).count(*UNSETTLED):
        return Found(awaited=[stop])
    return Found([replace(_about(read, stop, WebhookEvent.SETTLED), unfenced=tally.observed)])


async def _look_at_group(read: Reader, stop: Awaited) -> Found:
    """A page at a time, staying at one that cannot be passed, so that waiting costs no whole count."""
    assert stop.group is not None
    if (stops := await read.stops(stop.group, stop.epoch)) is None:
        return Found()
    own, latest = stops
    from_the_start = replace(stop, page=None, needs_person=False)
    if (under := 0 if latest == own else latest.generation) != stop.under:
        return Found(awaited=[replace(from_the_start, under=under)])
    try:
        part = await read(ReadGroupReceipt(selector(stop.group), stop.page))
    except Conflict:
        return Found(awaited=[from_the_start])
    left = part.unsettled - part.failed
    stopped_again = not part.cause.is_group_stop(latest)
    if stopped_again or left > (0 if stop.told else part.needs_person):
        return Found(awaited=[stop])
    needs_person = stop.needs_person or left > 0
    if part.cursor:
        return Found(awaited=[replace(stop, page=part.cursor, needs_person=needs_person)])
    if needs_person:
        return Found([_about(read, stop, WebhookEvent.WAITING)], [replace(from_the_start, told=True)])
    return Found([_about(read, stop, WebhookEvent.SETTLED)])


def _about(read: Reader, stop: Awaited, type: str) -> Notice:
    return Notice(type, read.store.now(), intent=stop.intent, epoch=stop.epoch, group=stop.group)


def _is_own_stop(cause: Revocation) -> bool:
    """Not a change of course, a chat's next message, an ending, or a member's part in its group's stop."""
    return cause.kind in _STOPS and cause.group is None and not cause.closes_idle_turn


async def _revocation(read: Reader, intent: str, epoch: int) -> Revocation | None:
    keys = read.store.intent(read.tenant, intent)
    return await read.store.read(keys.partition, intents.revocation(keys, epoch))


async def _tally(read: Reader, intent: str, cause: Revocation) -> receipts.Tally:
    keys = read.store.intent(read.tenant, intent)
    return await read.store.read(keys.partition, receipts.tally(keys, cause))


async def _corrected(read: Reader, event: Event) -> Revocation | None:
    """The latest revocation whose receipt had the operation wrong. None if no receipt had it."""
    keys = read.store.intent(read.tenant, event.intent)
    query = together(intents.head(keys), intents.revocations_after(keys, event.scope, event.epoch))
    head, first = await read.store.read(keys.partition, query)
    causes = [*first, head.last_revocation] if head and head.last_revocation else []
    covering = [
        cause
        for cause in causes
        if cause.since <= event.epoch < cause.epoch
        and scopes.covers(cause.scope, event.scope)
        and cause.at <= event.at
    ]
    return max(covering, key=lambda cause: (cause.kind in _STOPS, cause.epoch), default=None)


def _missed(read: Reader) -> Found:
    return Found([Notice(MISSED, read.store.now())])
