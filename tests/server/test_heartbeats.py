"""A heartbeat costs nothing for an idle run, and the very next one brings any stop whose event was lost.

The tests send each heartbeat themselves, and no reconciler runs, so nothing else can bring the news.
"""

import asyncio
import json
import re
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

import rescind
from rescind._connection import watcher
from rescind._connection.standby import Standby
from rescind_controlplane.devtools.local.proxy import events
from rescind_fence.model.runs import Cursor
from rescind_fence.transactions import PartitionKeys
from rescind_fence.transactions.keys import partition_of
from tests.support.harness import answers, calls, forever, until

PARTITIONS = [PartitionKeys(0), PartitionKeys(1)]
is_beat, is_reply = calls("heartbeat"), answers('"lost_leases"')


class Process:
    """A connection that hears no events."""

    def __init__(self, world, wire, client):
        self.world, self.wire, self.client, self.runs = world, wire, client, {}
        self._sent, self._unknown, self.loses_lists = {}, (), None
        self._ids = (f"mine-{n}" for n in range(10**6))

    def ids(self, partition, count):
        here = (id for id in self._ids if partition_of(self.world.tenant, id, 2) == partition)
        return [next(here) for _ in range(count)]

    async def open(self, each, **options):
        """So many runs in each partition, with an intent each."""

        async def one(id):
            await self.world.intent(id=id, **options)
            self.runs[id], _ = await self.world.idle_run(self.client, id, scope="a/b")
            return id

        return await asyncio.gather(*map(one, self.ids(0, each) + self.ids(1, each)))

    async def beat(self):
        """Gives the intents whose tokens this has fired, with the kind of each stop."""
        beating = self.client._session.watcher
        while await beating._beat_all(beating._to_renew()):
            pass
        fired = {id: self.runs.pop(id).token for id, run in list(self.runs.items()) if run.token.revoked}
        assert {token.via for token in fired.values()} <= {"heartbeat"}
        return {id: token.kind for id, token in fired.items()}

    async def settle(self):
        """Until its cursors are in use."""
        assert await self.beat() == await self.beat() == {}

    async def cost(self):
        """Of one heartbeat: its requests, its answers, and the Redis commands that it takes."""
        sent, db = self._sent, self.world.deployment.db
        sent.clear()
        with db.monitor() as monitor:
            assert await self.beat() == {}
            db.echo("that is all")
            commands = []
            while not (command := monitor.next_command()["command"]).startswith("ECHO"):
                commands += re.findall(r"^(?!EVAL)\w+ (?:STREAM )?\S+:(?:intent:|lease:|groups:)", command)
                commands += re.findall(r"^XINFO|^XRANGE \S+-topics", command)
        asked, told = ([body for (out, _), body in sent.items() if out is way] for way in (True, False))
        return asked, told, commands

    @contextmanager
    def served_by_release_0_1(self):
        """It ignores the fields that it does not know, and sends none of them."""
        self._unknown = "since", "renews", "changes"
        yield
        self._unknown = ()

    def relay(self, message):
        bundle = json.loads(message.payload)
        for call in bundle.get("calls") or bundle["answers"]:
            if isinstance(body := call.get("body"), dict) and {"watches", "missed"} & body.keys():
                call["body"] = {name: value for name, value in body.items() if name not in self._unknown}
                self._sent[message.to_server, call["id"]] = json.dumps(call["body"])
                if self.loses_lists and body.get("renews") is False:
                    self.loses_lists.set()
                    return
        message.saying(json.dumps(bundle).encode()).deliver()


@pytest.fixture
async def process(own, worlds, monkeypatch):
    monkeypatch.setattr(watcher.Watcher, "run", lambda self: forever())
    monkeypatch.setattr(Standby, "start", lambda self: None)
    own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    wire = await world.proxy()
    client = await world.connect(via=wire, lease=600)
    # A long list is spread over half of this, and a heartbeat is resent after it.
    client._session.watcher._interval = 0.2
    made = Process(world, wire, client)
    with wire.trap(events), wire.divert(lambda m: is_beat(m) or is_reply(m), made.relay):
        yield made


def size(bodies):
    return sum(map(len, bodies))


async def test_a_heartbeats_cost_follows_neither_its_runs_nor_the_work_of_others(process, worlds):
    world, owner = process.world, process.world.owner
    # So that no heartbeat is resent, and counted twice.
    process.client._session.watcher._interval = 60
    cost = process.cost
    await process.open(5)
    await process.settle()
    few = await cost()
    await process.open(45)
    await process.settle()
    asked, told, commands = await cost()
    assert len(asked) == 1
    assert size(asked + told) <= size(few[0] + few[1]) + 20
    assert len(commands) == len(few[2]) == 10
    with process.served_by_release_0_1():
        await process.beat()
        listed = await cost()
    assert len(listed[2]) > 100

    # Others' stops are named, but for those of another tenant. None makes it list its own.
    await process.settle()
    stranger = await worlds(world.deployment)
    await stranger.owner.cancel(await stranger.intent(id="secret"))
    await owner.cancel(await world.intent(id="theirs"))
    asked, told, commands = await process.cost()
    assert ("theirs" in told[0], "secret" in told[0]) == (True, False)
    assert len(asked) == 1
    assert not [command for command in commands if ":intent:" in command]

    # With more changes than it has intents, it lists those, and then goes back to its cursors.
    for _ in range(2):
        await asyncio.gather(*(world.intent(id=id) for id in process.ids(0, 51) + process.ids(1, 51)))
        asked, told, commands = await process.cost()
    assert len(asked) == 1
    assert size(asked + told) < size(listed[0] + listed[1]) + 150 * len(PARTITIONS)
    assert not [command for command in commands if "topics" in command]
    await process.settle()
    assert len((await cost())[2]) == 10


async def test_the_next_heartbeat_brings_each_kind_of_stop(process):
    world, owner, db = process.world, process.world.owner, process.world.deployment.db
    await process.open(5)
    later = datetime.now(UTC) + timedelta(hours=1)
    stops = [
        ("cancelled", owner.cancel),
        ("cancelled", lambda id: owner.cancel(id, scope="a")),
        ("paused", owner.pause),
        ("deferred", lambda id: owner.defer(id, later)),
        ("superseded", lambda id: owner.supersede(id, "Pay 450", expected_version=1)),
        ("superseded", lambda id: owner.amend(id, expected_version=1, objective="Pay 450")),
        ("completed", owner.complete),
        ("blocked", lambda id: owner.block(id, next(iter(rescind.Blocker)), reason="r", needs="n")),
    ]
    ids = await process.open(len(stops) // 2)
    await process.settle()
    for id, (kind, stop) in zip(ids, stops, strict=True):
        await stop(id)
        assert await process.beat() == {id: kind}

    # A stop beneath the run is taken in, and one that was lifted before the heartbeat still counts.
    first, second = await process.open(1)
    await process.settle()
    await owner.cancel(first, scope="a/b/task")
    await owner.pause(second)
    await owner.resume(second)
    assert await process.beat() == {second: "paused"}
    assert list(process.runs[first].revoked_scopes) == ["a/b/task"]

    now = db.time()[0]

    def date_last_group_change(seconds_ago):
        for partition in PARTITIONS:
            db.hset(partition.groups(world.tenant), "changed-at", 1000 * (now - seconds_ago))

    members = await process.open(1, groups=["eu"])
    await process.settle()
    await owner.pause_group("eu")
    assert await process.beat() == dict.fromkeys(members, "paused")

    # Two changes may bear the same time, with a heartbeat between them.
    members = await process.open(1, groups=["us"])
    date_last_group_change(-3600)
    await process.settle()
    await owner.cancel_group("us")
    date_last_group_change(-3600)
    assert await process.beat() == dict.fromkeys(members, "cancelled")

    date_last_group_change(30)
    await process.settle()
    everyone = list(process.runs)
    await owner.cancel_group(rescind.WHOLE_TENANT)
    date_last_group_change(20)
    assert await process.beat() == dict.fromkeys(everyone, "cancelled")


async def test_a_stop_arrives_when_the_cursor_cannot_show_it(process, monkeypatch):
    world, owner, db = process.world, process.world.owner, process.world.deployment.db
    # So that a list takes several requests.
    monkeypatch.setattr(watcher, "HEARTBEAT_BATCH", 4)
    await process.open(14)

    def leave_no_topic(partition):
        """As release 0.1 does."""
        (last, _), (before, _) = db.xrevrange(partition.topics, count=2)
        db.xdel(partition.topics, last)
        db.execute_command("XSETID", partition.topics, before)

    async def stopped(then=lambda partition: None):
        await process.settle()
        id = next(id for id in reversed(process.runs) if partition_of(world.tenant, id, 2) == 1)
        await owner.cancel(id)
        then(PARTITIONS[1])
        return {id: "cancelled"}

    assert await stopped(leave_no_topic) == await process.beat()
    expected = await stopped(leave_no_topic)
    await world.intent(id=process.ids(1, 1)[0])
    assert await process.beat() == expected
    assert await stopped(lambda p: db.xtrim(p.topics, 0, approximate=False)) == await process.beat()
    assert await stopped(lambda p: db.set(p.topics, "damaged")) == await process.beat()
    assert await stopped() == await process.beat()
    db.delete(PARTITIONS[1].topics)
    db.execute_command("ACL", "SETUSER", "default", "-xinfo")
    assert await stopped() == await process.beat()
    db.execute_command("ACL", "SETUSER", "default", "+xinfo")
    expected = await stopped()
    with process.served_by_release_0_1():
        assert await process.beat() == expected

    # The cursor has passed the stop by the time that the run is known to be open.
    [late] = process.ids(0, 1)
    await world.intent(id=late)
    await process.settle()
    with process.wire.trap(answers('"authority":{')) as held:
        opening = world.spawn(world.idle_run(process.client, late))
        answer = await held.first()
        await owner.cancel(late)
        await process.settle()
        await until(lambda: answer.deliver() or opening.done())
    process.runs[late], _ = await opening
    assert await process.beat() == {late: "cancelled"}

    # The cursor has moved, and the list that should have followed is lost.
    expected = await stopped()
    process.loses_lists = asyncio.Event()
    beating = world.spawn(process.beat())
    await process.loses_lists.wait()
    beating.cancel()
    await asyncio.wait([beating])
    process.loses_lists = None
    assert await process.beat() == expected

    # A restore starts a new generation, in which the same counts may stand for other events.
    expected = await stopped()
    for held in process.client._session.watcher._held.values():
        generation, announced, noted, groups = held._cursor
        held._cursor = Cursor(generation - 1, announced + 1, noted + 1, groups)
    assert await process.beat() == expected
