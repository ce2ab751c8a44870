"""Publishing events. Every subscriber gets each one; they are never load-balanced."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from rescind._shared.nats_connection import NatsConnection, propagating_cancellation
from rescind_fence import subjects, tracing, wire
from rescind_fence.errors import RescindError
from rescind_fence.model.groups import GroupNotice
from rescind_fence.model.history import Notice
from rescind_fence.model.intents import Revocation
from rescind_fence.records import history
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import current_priority
from rescind_fence.store.store import Announcement
from rescind_fence.transactions import Txn, codec

log = logging.getLogger("rescind")


async def at_once(bus: NatsConnection, txn: Txn, announcements: Sequence[Announcement]) -> None:
    """Publish from the replica that made the change. Best effort, since the outbox has the events too."""
    urgent = bool(announcements) and current_priority() is Priority.STOP
    for announcement in announcements:
        await _publish(bus, announcement, urgent=urgent)
    for subject in txn.wakeups:
        await bus.publish(subject, b"")
    if announcements and not urgent:
        # Let it reach the socket before this replica turns to the answer.
        await asyncio.sleep(0)


async def confirmed(bus: NatsConnection, announcements: Sequence[Announcement]) -> None:
    for announcement in announcements:
        try:
            published = await _publish(bus, announcement)
        except RescindError as error:
            # It would stop every replica in turn. Workers also learn of each stop by heartbeat.
            log.error("an event in the outbox is passed over: %s", error)
            continue
        if not published:
            raise bus.unreachable()
    with propagating_cancellation():
        await bus.flush()


async def _publish(bus: NatsConnection, announcement: Announcement, *, urgent: bool = False) -> bool:
    notice: Notice | GroupNotice
    if announcement.position:
        tenant, event = history.announced(*announcement)
        subject, notice = subjects.events(tenant, event.intent), Notice(wire.FORMAT, event)
        parent = event.details.get("traceparent") or ""
    else:
        stop = codec.parser(Revocation)(announcement.record)
        subject, notice = subjects.group_events(announcement.topic), GroupNotice(wire.FORMAT, stop)
        parent = stop.traceparent or ""
    with tracing.continuing(f"publish {subjects.EVENTS}", parent, SpanKind.PRODUCER):
        notice = replace(notice, traceparent=tracing.current() or parent) if parent else notice
        return await bus.publish(subject, msgspec.json.encode(notice), urgent=urgent)
