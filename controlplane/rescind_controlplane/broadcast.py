"""Publishing events. Every subscriber gets each one; they are never load-balanced."""

import asyncio
from collections.abc import Sequence

import msgspec

from rescind._bus import Bus
from rescind_fence import subjects, wire
from rescind_fence.groups.model import GroupNotice
from rescind_fence.history import records as history
from rescind_fence.history.model import Notice
from rescind_fence.intents.model import Revocation
from rescind_fence.store import codec
from rescind_fence.store.store import Announcement
from rescind_fence.store.txn import Txn


async def at_once(bus: Bus, txn: Txn, announcements: Sequence[Announcement]) -> None:
    """From the replica that made the change. Best effort, since the outbox has them too."""
    for announcement in announcements:
        await _publish(bus, announcement)
    for subject in txn.nudges:
        await bus.publish(subject, b"")
    if announcements:
        # Let it reach the socket before this replica turns to the receipt.
        await asyncio.sleep(0)


async def confirmed(bus: Bus, announcements: Sequence[Announcement]) -> None:
    for announcement in announcements:
        if not await _publish(bus, announcement):
            raise bus.unreachable()
    await bus.flush()


async def _publish(bus: Bus, announcement: Announcement) -> bool:
    if not announcement.position:
        notice = GroupNotice(wire.FORMAT, codec.parser(Revocation)(announcement.record))
        return await bus.publish(subjects.group_events(announcement.topic), msgspec.json.encode(notice))
    tenant, event = history.announced(*announcement)
    return await bus.publish(
        subjects.events(tenant, event.intent), msgspec.json.encode(Notice(wire.FORMAT, event))
    )
