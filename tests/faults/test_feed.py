"""The tenant's feed, through the loss of a replica and of Redis's data."""

import asyncio

import pytest

import rescind
from rescind_controlplane.journal import stream
from tests.faults.test_erasure import SMALL, jetstream
from tests.faults.test_rollback import lose_journal, needing_admin
from tests.support.feed import by_intent, drain
from tests.support.harness import until


async def test_a_follower_misses_nothing_when_its_replica_dies_and_redis_is_restored(own, worlds):
    plane = own.start_plane("--partitions", "2")
    world, seen, ids = await worlds(own), [], [f"order-{n}" for n in range(9)]

    viewer = await world.connect("viewer", timeout=5)

    async def follow():
        async for entry in viewer.watch_all(cursor="oldest"):
            seen.append(entry)

    async def create(some):
        for id in some:
            await world.intent(id=id)
        await until(lambda: following.done() or {entry.intent for entry in seen} >= set(some))
        assert not following.done(), following.result()

    following = world.spawn(follow())
    await create(ids[:3])
    backup = own.back_up()
    await world.journalled()
    plane.kill()
    await asyncio.to_thread(own.start_plane)
    await create(ids[3:6])
    await world.journalled()
    before = {entry.id: entry.event for entry in seen}

    await asyncio.to_thread(own.restore, backup)
    await world.no_stop_was_unjournalled()
    await world.reopened()
    await create(ids[6:])
    histories = {id: await world.owner.history(id) for id in ids}
    await until(lambda: len(seen) >= sum(map(len, histories.values())))
    assert by_intent(seen) == histories
    assert "recovered" in {entry.kind for entry in seen}
    assert before.items() <= {entry.id: entry.event for entry in (await drain(world.owner))[0]}.items()


async def test_a_cursor_from_a_lost_future_skips_nothing_that_came_after(own, worlds):
    own.start_plane("--partitions", "1")
    world = await worlds(own)
    await world.intent(id="kept")
    await world.journalled()
    backup = own.back_up()
    for n in range(4):
        await world.intent(id=f"lost-{n}")
    lost, cursor = await drain(world.owner)

    await asyncio.to_thread(own.redis.child.kill)
    await asyncio.to_thread(lose_journal, own)
    await asyncio.to_thread(own.restore, backup)
    await needing_admin(world)
    await world.root.recover("accept_loss", reason="both were lost")
    await world.reopened()

    # First the cursor is past the end of the list, and then new entries have its place.
    expected = [("kept", "recovered")] * len(await world.events("kept", "recovered"))
    assert 0 < len(expected) < 4
    for new in ([], [f"new-{n}" for n in range(6)]):
        expected += [(await world.intent(id=id), "created") for id in new]
        entries, _ = await drain(world.owner, cursor)
        assert [(entry.intent, entry.kind) for entry in entries] == expected
        assert not {entry.id for entry in entries} & {entry.id for entry in lost}

    # No rollback explains this, so there is no telling what the reader has seen.
    own.db.delete(*own.db.keys("*:feed:*"))
    with pytest.raises(rescind.CursorExpired, match="no longer has the feed"):
        await world.owner.events(cursor=entries[-1].cursor)


async def test_ids_and_cursors_hold_when_a_restore_moves_entries(own, worlds):
    own.start_plane(*SMALL)
    world = await worlds(own)
    js = await jetstream(world)

    async def create(*ids):
        for id in ids:
            await world.intent(id=id)
        await world.journalled()

    async def created(*cursor):
        entries, _ = await drain(world.owner, *cursor)
        return {entry.intent: entry.id for entry in entries if entry.kind == "created"}

    # Release 0.1 journals its events and makes no pointers, so a rebuild puts some in front.
    await create("old")
    own.db.delete(*own.db.keys("*:feed:*"))
    await create("new")
    [new], after_new = await drain(world.owner)
    await asyncio.to_thread(own.restore, None)
    await world.no_stop_was_unjournalled()
    await world.reopened()
    assert ((await created())["new"], await created(after_new)) == (new.id, {})

    # A gap in the journal takes some from the middle.
    await world.journalled()
    backup = own.back_up()
    await create("lost-1", "lost-2", "lost-3")
    _, cursor = await drain(world.owner)
    gap_ends = (await js.stream_info(stream.NAME)).state.last_seq
    await create("unread-1", "unread-2")
    unread = await created(cursor)
    await js.purge_stream(stream.NAME, seq=gap_ends + 1)
    await asyncio.to_thread(own.restore, backup)
    await needing_admin(world)
    await world.root.recover("accept_loss", reason="the pages are gone")
    await world.reopened()
    assert list(await created()) == ["old", "new", "unread-1", "unread-2"]
    assert await created(cursor) == unread
