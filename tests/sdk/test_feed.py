"""A tenant's feed: every event once and in order, over the SDK, HTTP and the command line."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import rescind
from rescind_fence.model.feed import ReadFeed
from rescind_fence.records.feed import places
from rescind_fence.transactions import IntentKeys, PartitionKeys, keys
from rescind_fence.transactions.keys import LAYOUT
from tests.support.api import ok, problem
from tests.support.feed import by_intent, drain
from tests.support.harness import perform, until

ODD = 'a: {b} "é" %41'


def stored(world, intent, partitions=4):
    """An intent's keys, and a client of the node that has them."""
    found = IntentKeys(
        PartitionKeys(keys.partition_of(world.tenant, intent, partitions)), world.tenant, intent
    )
    [db] = [db for db in world.deployment.clients() if found.history in db.scan_iter("*:history", 10_000)]
    return found, db


async def recorded(world, intent, kind, times):
    async def enough():
        return len(await world.events(intent, kind)) == times

    await until(enough)


@asynccontextmanager
async def streaming(api, query="", **headers):
    """Gives each message's id and data. The latter is None if it has just an id."""

    async def messages(response):
        fields = {}
        async for line in response.aiter_lines():
            if not line and "id" in fields:
                yield fields["id"], json.loads(fields.get("data", "null"))
            fields = fields | dict([line.partition(": ")[::2]]) if line else {}

    async with api.stream("GET", f"/events{query}", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield (stream := messages(response))
        await stream.aclose()


async def test_it_has_every_history_in_order_however_often_it_is_resumed(world, board):
    await world.intent(id="before")
    viewer, worker, pay = await world.connect("viewer"), await world.connect(), board.effect("pay")
    start, seen, ids = (await viewer.events()).cursor, [], [ODD, *(f"order-{n}" for n in range(7))]

    async def work(id):
        await world.intent(id=id)
        await asyncio.gather(*(perform(worker, id, pay(n), f"pay {n}") for n in range(3)))
        await recorded(world, id, "run_ended", 3)
        await world.owner.cancel(id)
        await recorded(world, id, "reconciliation_finished", 1)

    async def follow(cursor):
        while True:
            # Each time from an entry in the middle of a page.
            entries = viewer.watch_all(cursor=cursor)
            for _ in range(7):
                seen.append(await anext(entries))
            await entries.aclose()
            cursor = seen[-1].cursor

    world.spawn(follow(start))
    await asyncio.gather(*map(work, ids))
    histories = {id: await world.owner.history(id) for id in ids}
    await until(lambda: len(seen) >= sum(map(len, histories.values())))
    assert by_intent(seen) == histories
    assert all(entry.kind == entry.event.kind for entry in seen)

    again, end = await drain(viewer, start, limit=5)
    assert {e.id: e.event for e in again} == {e.id: e.event for e in seen}
    assert len(again) == len({e.id for e in again})
    assert set(by_intent((await drain(viewer))[0])) == {"before", *ids}
    chosen, past = await drain(viewer, start, kinds=["created", "cancel_requested"], limit=3)
    assert (sorted(e.kind for e in chosen), past) == (["cancel_requested"] * 8 + ["created"] * 8, end)


async def test_changes_to_groups_the_tenant_and_holds_are_in_it(world):
    await world.owner.cancel_group(ODD, reason="bad prices")
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    await world.owner.resume_group(rescind.WHOLE_TENANT)
    await world.owner.hold(effect="pay")
    await world.owner.release(effect="pay")
    entries, _ = await drain(world.owner)
    assert [(e.kind, e.selector.kind, e.selector.name, e.change.generation, e.intent) for e in entries] == [
        ("group_cancel", "group", ODD, 1, None),
        ("group_pause", "tenant", "", 1, None),
        ("group_resume", "tenant", "", 2, None),
        ("group_pause", "effect", "pay", 1, None),
        ("group_resume", "effect", "pay", 2, None),
    ]
    assert (entries[0].change.actor, entries[0].change.reason) == ("ana", "bad prices")


async def test_a_bad_cursor_or_kind_is_refused_and_tenants_are_apart(world):
    other = await world.connect("owner", tenant=f"{world.tenant}:2")
    await world.intent(id="ours")
    await other.create("Theirs", id="theirs")
    [entry], cursor = await drain(other)
    assert entry.intent == "theirs"
    ours = (await drain(world.owner))[1]
    changed = (ours[:at] + "AB"[ours[at] == "A"] + ours[at + 1 :] for at in range(0, len(ours), 5))
    for bad in (cursor, "", "17", "é", ours[:-1], ours + "A", *changed):
        with pytest.raises(rescind.Invalid, match="damaged, or is not from this tenant"):
            await anext(world.owner.watch_all(cursor=bad))
    with pytest.raises(rescind.Invalid, match="no event has the kind 'cancelled'"):
        await world.owner.events(kinds=["cancelled"])


async def test_an_event_that_cannot_be_read_is_named_and_blocks_no_other(world):
    for id in ("damaged", "archived", "whole"):
        await world.intent(id=id)
    damaged, db = stored(world, "damaged")
    db.lset(damaged.history, 0, "[1,{]")
    archived, db = stored(world, "archived")
    tombstones = archived.partition.tombstones(world.tenant)
    db.hset(tombstones, "archived", '[1,{"at":"2030-01-01T00:00:00Z","file":""}]')
    entries, _ = await drain(world.owner)
    db.delete(tombstones)
    assert {(e.intent, e.kind, e.missing, bool(e.event)) for e in entries} == {
        ("damaged", "created", "damaged", False),
        ("archived", "created", "archived", False),
        ("whole", "created", None, True),
    }


async def test_it_is_bounded_and_a_cursor_that_fell_off_is_told_so(world, cli):
    api, empty = await world.http(), (await world.owner.events()).cursor
    await world.intent(id="busy")
    old = (await world.owner.events()).cursor
    busy, db = stored(world, "busy")
    world.callback(db.unlink, feed := busy.partition.feed(world.tenant))
    assert db.memory_usage(feed) < 500

    def passed(entry):
        count = json.loads(db.hget(LAYOUT, "layout"))[1]["partitions"]
        return places(world.tenant, entry.cursor, count)[busy.partition.number].passed

    for version in (1, 2):
        db.rpush(feed, *[db.lindex(feed, -1)] * (51_000 - db.llen(feed)))
        recent = (await world.owner.events()).cursor
        await world.owner.supersede("busy", "Pay less", expected_version=version)
        await recorded(world, "busy", "reconciliation_finished", version)
        assert 50_000 < db.llen(feed) < 50_010
        entries, _ = await drain(world.owner, recent)
        assert [e.event for e in entries] == (await world.owner.history("busy"))[-3:]
        assert passed(entries[0]) == 50_001 + 1000 * version

    assert passed((await world.owner.events(cursor="oldest", limit=1)).items[0]) == 2003
    for cursor in (empty, old):
        with pytest.raises(rescind.CursorExpired, match="no longer has the events"):
            await anext(world.owner.watch_all(cursor=cursor))
    problem(await api.get("/events", headers={"Last-Event-ID": old}), 404, "cursor_expired")
    assert "cursor_expired" in await cli("events", "--cursor", old, exits=3)


async def test_over_http_a_stream_resumes_filters_and_ends_with_its_token(world):
    api = await world.http("viewer")
    await world.intent(id="before")
    async with streaming(api) as stream:
        start, nothing = await anext(stream)
        await world.intent(id="a")
        after_a, entry = await anext(stream)
    assert (nothing, entry["intent"], entry["event"]["sequence"], entry["cursor"]) == (None, "a", 1, after_a)

    await world.intent(id="b")
    async with streaming(api, "?cursor=oldest", **{"Last-Event-ID": after_a}) as stream:
        assert (await anext(stream))[1]["intent"] == "b"
    page = ok(await api.get("/events/page", params={"cursor": start}))
    assert ({entry["intent"] for entry in page["items"]}, page["more"]) == ({"a", "b"}, False)
    problem(await api.get("/events", headers={"Last-Event-ID": "17"}), 422, "invalid")
    problem(await api.get("/events?kinds=created,nothing"), 422, "invalid")

    async with streaming(api, "?cursor=oldest&kinds=group_pause,asked") as stream:
        await world.intent(id="c")
        await world.owner.pause_group("g")
        while (entry := (await anext(stream))[1]) is None:
            pass
        assert entry["selector"] == {"kind": "group", "name": "g"}
        await world.root.revoke_token(ok(await api.get("/me"))["principal"]["id"])
        assert [entry async for _, entry in stream if entry] == []


async def test_the_command_line_prints_entries_and_resumes(world, cli):
    await world.intent(id="first")
    first = await cli("events", "--no-follow", "--json")
    await world.owner.hold(effect="pay", reason="\x1b[2Jaudit")
    await world.intent(id="second")
    second = await cli("events", "--cursor", first["cursor"], "--kind", "created", "--limit", "1", "--json")
    assert (first["intent"], second["intent"]) == ("first", "second")
    shown = await cli("events", "--no-follow")
    assert len(shown.splitlines()) == 3
    assert "group_pause  ana  \\x1b[2Jaudit" in shown


async def test_idle_followers_share_their_polls(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    api, cursor = await world.http(), (await world.owner.events()).cursor

    def calls(name):
        return own.db.info("commandstats").get(f"cmdstat_{name}", {}).get("calls", 0)

    # However slow the machine, one of so many comes soon enough after another.
    async def answered_without_a_scan():
        scans = calls("lindex")
        await world.owner._call(ReadFeed(cursor, polling=True))
        return calls("lindex") == scans

    await until(answered_without_a_scan)
    await world.intent(id="a")
    assert (await world.owner.events(cursor=cursor)).items

    async def polled(times):
        start = calls("lrange") - calls("lindex")
        await until(lambda: calls("lrange") - calls("lindex") >= start + 2 * times)

    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(streaming(api)) for _ in range(20)]
        await polled(3)
        scans = calls("lindex")
        await polled(2)
        assert calls("lindex") == scans
        await world.intent(id="b")
        for stream in streams:
            assert [await anext(stream), await anext(stream)][1][1]["intent"] == "b"
        assert calls("lindex") - scans < len(streams)
