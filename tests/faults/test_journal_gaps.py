"""Recovery makes no gap in the journal. If an admin accepts one, no sequence comes to name another event."""

import asyncio

import pytest

from rescind_controlplane.journal import stream
from rescind_fence.forensics.fold import follows
from tests.faults.test_erasure import SMALL, jetstream
from tests.faults.test_rollback import needing_admin
from tests.support.feed import drain
from tests.support.harness import perform
from tests.support.personal import keys_with


@pytest.fixture
async def world(own, worlds):
    own.start_plane(*SMALL)
    return await worlds(own)


async def pay(world, board, intent, key):
    await perform(await world.connect(), intent, board.effect("pay")(1), key)


async def last_page(world):
    await world.journalled()
    return (await (await jetstream(world)).stream_info(stream.NAME)).state.last_seq


async def restore(world, backup):
    await world.journalled()
    await asyncio.to_thread(world.deployment.restore, backup)
    await world.reopened()


async def meet_gap(world, backup, pages):
    """Restore a backup, when the journal has lost its first so many pages."""
    await world.journalled()
    await (await jetstream(world)).purge_stream(stream.NAME, seq=pages + 1)
    await asyncio.to_thread(world.deployment.restore, backup)
    assert "does not reach back" in (await needing_admin(world))[0].closed


async def accept(world):
    await world.root.recover("accept_loss", reason="the pages are gone")
    await world.reopened()


async def restore_without(world, backup, pages):
    await meet_gap(world, backup, pages)
    await accept(world)


async def history_since(world, intent, *earlier):
    """Checks it against itself, against earlier readings and against the feed."""
    events = await world.owner.history(intent)
    assert [follows(event) for event in events] == [0, *(event.sequence for event in events[:-1])]
    now = {event.sequence: event for event in events}
    assert [event for read in earlier for event in read if now.get(event.sequence, event) != event] == []
    entries, _ = await drain(world.owner)
    assert [entry.event for entry in entries if entry.intent == intent] == events
    assert len({entry.id for entry in entries}) == len(entries)
    return events


def admitted(events):
    return [event.details["key"] for event in events if event.kind == "admitted"]


@pytest.mark.parametrize("recovered", ["never", "in the gap", "after the gap"])
async def test_events_after_a_gap_get_numbers_that_nobody_has_seen(world, own, board, recovered):
    intent = await world.intent()
    await pay(world, board, intent, "kept")
    backup = own.back_up()
    await pay(world, board, intent, "lost")
    if recovered == "in the gap":
        await restore(world, backup)
    gap = await last_page(world)
    cursor = (await world.owner.history(intent))[-1].sequence
    await pay(world, board, intent, "unread")
    made_since = await world.intent()
    if recovered == "after the gap":
        await restore(world, backup)
    for id in (intent, made_since):
        await pay(world, board, id, "last")
    before, whole = [await world.owner.history(id) for id in (intent, made_since)]

    await restore_without(world, backup, gap)
    after = await history_since(world, intent, before)
    assert admitted(after) == ["kept", "unread", "last"]
    assert admitted(await world.owner.history(intent, after=cursor)) == ["unread", "last"]
    assert (await history_since(world, made_since))[: len(whole)] == whole

    await restore_without(world, backup, gap)
    assert admitted(await history_since(world, intent, before, after)) == ["kept", "unread", "last"]


async def test_a_backup_that_has_the_gap_is_restored_after_the_loss_was_accepted(world, own, board):
    intent = await world.intent()
    too_old = own.back_up()
    await pay(world, board, intent, "lost")
    gap, newer = await last_page(world), own.back_up()
    await pay(world, board, intent, "later")
    before = await world.owner.history(intent)
    await restore_without(world, too_old, gap)
    await pay(world, board, intent, "last")
    between = await history_since(world, intent, before)

    await restore(world, newer)
    assert admitted(await history_since(world, intent, before, between)) == ["lost", "later", "last"]


@pytest.mark.parametrize("recovered", ["never", "in the gap", "after the gap"])
async def test_an_erasure_after_a_gap_leaves_its_history_in_order(world, own, board, recovered):
    marker = "Ada of 12 Hill Road"
    intent = (await world.owner.create(marker)).id
    backup = own.back_up()
    await pay(world, board, intent, "lost")
    if recovered == "in the gap":
        await restore(world, backup)
    gap = await last_page(world)
    if recovered == "after the gap":
        await restore(world, backup)
    await world.owner.cancel(intent, reason=marker, wait=20)
    await (await world.connect("admin")).erase(intent, reason="asked for")
    before = await world.owner.history(intent)

    await restore_without(world, backup, gap)
    after = await world.owner.history(intent)
    assert after[: len(before)] == before
    assert [follows(event) for event in after[1:]] == [event.sequence for event in after[:-1]]
    assert keys_with(own, marker) == []


async def test_a_waiting_cancel_is_made_once_and_nothing_is_deleted_from_the_journal(world, own, board):
    """A cluster's copies may differ in their sequences, so a deletion could take a page from some."""
    intent, backup = await world.intent(), own.back_up()
    await pay(world, board, intent, "lost")
    gap, js = await last_page(world), await jetstream(world)
    await pay(world, board, intent, "later")
    await meet_gap(world, backup, gap)
    await world.owner.cancel(intent)
    # Nothing is left of this one in Redis, since there is no intent to leave it on.
    await world.owner.cancel("not yet", scope="refunds")
    await accept(world)
    assert (await world.owner.get(intent)).status == "cancelled"

    backup = own.back_up()
    await world.owner.reopen(intent, expected_version=2)
    await world.intent(id="not yet")
    await restore(world, backup)
    assert (await world.owner.get(intent)).status == "active"
    assert "cancel_requested" not in [event.kind for event in await world.owner.history("not yet")]
    state = (await js.stream_info(stream.NAME)).state
    assert state.messages == state.last_seq - gap


@pytest.mark.parametrize("field", ["head", "skips"])
async def test_a_record_that_is_damaged_in_the_backup_is_mended_by_the_journal(world, own, field):
    intent = await world.intent()
    await world.journalled()
    sound = own.back_up()
    own.db.hset(*own.db.keys(f"*:{intent}:state"), field, "damaged")
    damaged = own.back_up()
    await world.intent()
    await restore(world, sound)
    await restore(world, damaged)
    assert (await world.owner.get(intent)).status == "active"
    assert [event.kind for event in await history_since(world, intent)] == ["created", *["recovered"] * 2]
