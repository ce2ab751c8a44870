"""Settled intents are archived and removed, and nothing that is still in doubt is."""

import asyncio
import json
import shutil
from urllib.parse import quote

import nats
import pytest

import rescind
from rescind_controlplane.cli.inputs.retention import retention_of
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal.stream import NAME
from rescind_fence import timestamps
from rescind_fence.actions import receipts
from rescind_fence.actions import retention as actions
from rescind_fence.forensics import export
from rescind_fence.model.findings import Partial
from rescind_fence.model.history import EventKind
from rescind_fence.model.operations import Admit, Report
from rescind_fence.model.runs import OpenRun
from rescind_fence.records import fences, history, operations
from rescind_fence.rules import retention as rules
from rescind_fence.store.store import open_store
from rescind_fence.transactions import tombstones
from rescind_fence.transactions.context import system
from rescind_fence.transactions.steps import Announce
from rescind_fence.transactions.txn import Txn
from rescind_reconciler.jobs import archive
from rescind_reconciler.jobs.retention import Retention, retire
from scripts import format_fixture, story
from tests.support.api import problem
from tests.support.harness import perform, until

AT_ONCE = Retention(0, None)


@pytest.fixture
async def store(world):
    async with open_store(world.deployment.redis.url, watched=True) as opened:
        yield opened


async def retired(world, store, id, folder=None):
    await until(lambda: retire(store, store.intent(world.tenant, id), Retention(0, folder)))


async def verdict_on(store, keys):
    return await until(lambda: actions.judge(store, keys, store.now(), store.now()))


async def attempt_at(world, store, id, key):
    keys = store.intent(world.tenant, id)
    return (await store.read(keys.partition, operations.operation(keys, key))).record.deciding


async def is_archived(client, id):
    try:
        await client.get(id)
    except rescind.Archived:
        return True
    return False


def traces(deployment, id):
    """The kinds of key that mention an id. Streams and feeds are bounded, and answers expire."""
    found = format_fixture.snapshot(deployment.redis.url)
    return {
        key.split(":")[2]
        for key, stored in found.items()
        if stored["type"] != "stream" and stored["lifetime"] < 0 and ":feed:" not in key
        if quote(id, safe="") in key or json.dumps(id)[1:-1] in json.dumps(stored["value"])
    }


async def test_an_archive_is_the_export_and_only_a_tombstone_is_left(world, store, tmp_path, cli):
    id = "../Order: {881}/é"
    await story.eventful(world, id)
    await world.owner.cancel_group(story.GROUP)
    keys = store.intent(world.tenant, id)
    await verdict_on(store, keys)
    exported = "".join([line async for line in world.owner.export(id)])
    assert {"intent", "intents", "chores"} <= traces(world.deployment, id)

    await retired(world, store, id, tmp_path)
    [file] = tmp_path.glob("*/*")
    assert file.read_text() == exported
    assert (await cli("replay", "--from", str(file), "--json"))["intent"] == id
    await until(lambda: traces(world.deployment, id) == {"tombstones"})
    assert not [*await world.owner.list(), *await world.owner.search_operations()]
    assert file.name in await cli("get", id, exits=3)
    [created] = [
        e for e in (await world.owner.events(cursor="oldest", kinds=["created"])).items if e.intent == id
    ]
    assert (created.event, created.missing) == (None, "archived")


async def test_an_archived_intent_says_so_and_is_never_used_again(world, store, board, cli):
    owner, agent, id = world.owner, await world.connect(), await world.intent()
    pay = board.effect("pay")
    async with agent.run(id, version=1) as run:
        await run.perform(pay(1), key="pay")
    before = await owner.cancel(id, reason="private", wait=20)
    paid = await attempt_at(world, store, id, "pay")
    await retired(world, store, id)

    reads = "get history receipt operations tasks artifacts ledgers kept budget inbox packet progress replay"
    for call in [*reads.split(), "preview", "undo", "pause", "resume", "complete"]:
        with pytest.raises(rescind.Archived, match=r"archived on \d{4}-\d\d-\d\d"):
            await getattr(owner, call)(id)
    for attempt in (
        owner.operation(id, "pay"),
        owner.resolve(id, "pay", "compensated", reason="by hand"),
        agent._call(Report(id, "", "pay", paid.ticket, Partial("half"))),
        owner.reopen(id, expected_version=2),
        owner.cancel(id, leave_fence=True),
        perform(agent, id, pay(2), "again"),
    ):
        with pytest.raises(rescind.Archived):
            await attempt
    with pytest.raises(rescind.Conflict, match="never used again"):
        await owner.create("Again", id=id)
    refused = await agent._call(Admit(run._state.authority, "", "pay", paid.effect, {"what": 1}))
    assert (refused.refusal.reason_code, "archived on" in refused.refusal.message) == ("intent_missing", True)
    problem(await (await world.http()).get(f"/intents/{id}"), 404, "archived")

    after = await owner.cancel(id, wait=20)
    same = ("outcome", "fenced", "settled", "certain", "counts", "runs")
    assert [getattr(after, name) for name in same] == [getattr(before, name) for name in same]
    assert (after.archived_at > before.cause.at, after.cause.reason) == (True, "")
    assert after.summary.startswith("1 operation took effect.")
    assert "archived on" in await cli("cancel", id)
    assert board.writes == ["pay 1"]
    assert (await (await world.connect("owner", tenant=f"{world.tenant}b")).create("Mine", id=id)).epoch == 1


async def test_what_is_live_recent_or_in_doubt_stays(world, store, board):
    owner, agent = world.owner, await world.connect()

    @rescind.effect
    def vanish(op):
        raise ConnectionError

    vanish.probe(lambda op: rescind.Absent())

    @rescind.effect
    def half(op):
        raise ConnectionError

    half.probe(lambda op: rescind.Partial("one of two"))
    ids = {name: await world.intent() for name in ("active", "paused", "scope", "recent", "cleanup", "undo")}
    await owner.pause(ids["paused"])
    await owner.cancel(ids["scope"], scope="part")
    for state, call in {"not_found": vanish(), "partial": half(), "ambiguous": story.mail("x")}.items():
        ids[state] = await world.intent()
        with pytest.raises((rescind.RescindError, ConnectionError)):
            await perform(agent, ids[state], call, "key", wait=0)
        await owner.cancel(ids[state])
        await world.reaches(ids[state], "key", state)
    ids["running"] = await world.intent()
    await agent._call(OpenRun(ids["running"], version=1, scope="", session="a" * 24, lease_seconds=600))
    await owner.hold(effect="tidy")
    async with agent.run(ids["cleanup"], version=1) as run:
        await run.register_cleanup(board.effect("tidy")(1))
    await perform(
        agent, ids["undo"], board.effect("pay", undo="refund", reversibility="compensatable")(1), "k"
    )
    await world.policy("rules: [{effect: pay.undo, then: require_approval}]")
    for name in ("recent", "running", "cleanup", "undo"):
        await owner.cancel(ids[name])
    await owner.undo(ids["undo"], wait=0)

    for name, id in ids.items():
        if name != "active":
            await world.receipt_when(id, lambda receipt: receipt.reconciled)
        retention = Retention(3_600_000, None) if name == "recent" else AT_ONCE
        assert not await retire(store, store.intent(world.tenant, id), retention), name
    await owner.resolve(ids["ambiguous"], "key", "committed", reason="it arrived")
    await owner.release(effect="tidy")
    for name in ("ambiguous", "cleanup", "recent"):
        await retired(world, store, ids[name])


@pytest.mark.parametrize("what", ["reopen", "undo", "resolve", "report", "note"])
async def test_whatever_happens_after_the_export_keeps_the_intent(world, store, tmp_path, monkeypatch, what):
    owner, id = world.owner, await world.intent()
    await perform(agent := await world.connect(), id, story.pay(1), "pay")
    await owner.cancel(id, wait=20)
    late = Report(id, "", "pay", (await attempt_at(world, store, id, "pay")).ticket, Partial("half"))
    keys, write = store.intent(world.tenant, id), archive.write
    await verdict_on(store, keys)
    meanwhile = {
        "reopen": lambda: owner.reopen(id, expected_version=2),
        "undo": lambda: owner.undo(id, wait=0),
        "resolve": lambda: owner.resolve(id, "pay", "compensated", reason="by hand"),
        "report": lambda: agent._call(late),
        "note": lambda: owner.observe(id, "row", 1),
    }

    async def write_and_then(path, parts):
        await write(path, parts)
        await meanwhile[what]()

    monkeypatch.setattr(archive, "write", write_and_then)
    assert not await retire(store, keys, Retention(0, tmp_path))
    assert (len(await owner.operations(id)) >= 1, list(tmp_path.glob("*/*"))) == (True, [])


async def test_a_request_that_straddles_the_removal_reads_and_writes_nothing(world, store):
    id = await world.intent(id="straddled")
    cause = (await world.owner.cancel(id, wait=20)).cause
    keys = store.intent(world.tenant, id)
    verdict = await verdict_on(store, keys)
    await retired(world, store, id)
    with pytest.raises(rescind.Archived), tombstones.checking(keys):
        await receipts.of(store, keys, cause)
    late = history.append(keys, system(world.tenant), store.now(), EventKind.REFUSED, cause)
    assert not await store.commit(keys.partition, Txn(writes=[late]))
    again = rules.archive_intent(keys, verdict, tombstones.Marker(timestamps.to_date(store.now()), ""))
    assert not await store.commit(keys.partition, again)
    await until(lambda: traces(world.deployment, id) == {"tombstones"})


async def test_a_failed_write_removes_nothing(world, store, tmp_path):
    id = await world.intent()
    await world.owner.cancel(id, wait=20)
    keys = store.intent(world.tenant, id)
    verdict = await verdict_on(store, keys)
    with pytest.raises(FileNotFoundError):
        await retire(store, keys, Retention(0, tmp_path / "unmounted"))
    (in_the_way := tmp_path / archive.file_for(world.tenant, id, verdict.sequence)).mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        await retire(store, keys, Retention(0, tmp_path))
    assert (list(tmp_path.glob("*/*")), (await world.owner.get(id)).status) == ([in_the_way], "cancelled")


@pytest.mark.parametrize("stops", [["g"], [rescind.WHOLE_TENANT], [rescind.WHOLE_TENANT, "g"]])
async def test_a_group_receipt_owns_up_to_archived_members(world, store, stops):
    paid, _ = [await world.intent(groups=["g"]) for _ in range(2)]
    await perform(await world.connect(), paid, story.pay(1), "pay")
    for group in stops:
        await world.owner.cancel_group(group)
    await retired(world, store, paid)
    receipt = await world.owner.group_receipt("g")
    assert (receipt.archived, receipt.certain) == (1, False)
    assert sum(receipt.outcomes.values()) + receipt.already_ended == 1
    assert receipt.summary.startswith("This leaves out what was done in 1 intent since archived.")
    assert "Nothing took effect" not in receipt.summary


async def test_a_message_from_a_cancelled_intent_stays_stale(world, store):
    agent, sender, receiver = await world.connect(), await world.intent(), await world.intent()
    async with agent.run(sender, version=1) as run:
        await run.send("box", "go ahead", intent=receiver)
    await world.owner.cancel(sender)
    await retired(world, store, sender)
    async with agent.run(receiver, version=1) as run:
        assert (await run.receive("box", wait=0)).stale
        with pytest.raises(rescind.Archived):
            await run.send("box", "done", intent=sender)


async def test_a_large_removal_goes_in_steps_and_any_replica_finishes_it(own, worlds, tmp_path):
    first = own.start_plane("--partitions", "2")
    world = await worlds(own)
    id = await world.intent(id="large one")
    async with (await world.connect()).run(id, version=1) as run:
        await asyncio.gather(*(run.perform(story.pay(n), key=str(n)) for n in range(200)))
    await world.owner.submit_many([story.crew()[1](n) for n in range(200)], id, version=1)
    await world.owner.cancel(id)
    async with open_store(own.redis.url, watched=True) as store:
        await verdict_on(store, keys := store.intent(world.tenant, id))
        first.kill()
        await asyncio.to_thread(own.start_plane, "--role", "gate")
        (folder := tmp_path / "archive").mkdir()
        racing = await asyncio.gather(*(retire(store, keys, Retention(0, folder)) for _ in range(3)))
        assert sorted(racing) == [False, False, True]
        assert await actions.clear_away(store, keys)
    assert {"remains", "intents"} <= traces(own, id)
    assert (await is_archived(world.owner, id), (await world.owner.search_operations()).items) == (True, [])
    [file] = folder.glob("*/*")
    assert export.read(file.read_text().splitlines()).fold.sequence > 400
    await asyncio.to_thread(own.start_plane)
    await until(lambda: traces(own, id) == {"tombstones"})


async def test_serve_archives_what_ended_earlier_and_a_restore_does_not_undo_that(own, worlds, tmp_path):
    own.start_plane("--partitions", "1")
    world = await worlds(own)
    live = [await world.intent() for _ in range(70)]
    ids = [await world.intent(id=f"gone {n}", groups=[str(n)]) for n in range(3)]
    await world.owner.cancel(ids[0])
    await world.owner.complete(ids[1])
    await world.owner.cancel_group("2")
    await world.owner.cancel("gone 3", leave_fence=True)
    ids.append("gone 3")
    backup = own.back_up()

    (folder := tmp_path / "archive").mkdir()
    planes = [
        await asyncio.to_thread(own.start_plane, "--retain", "1s", "--archive", str(folder)) for _ in range(2)
    ]
    await until(lambda: traces(own, "gone ") == {"tombstones"})
    assert len(list(folder.glob("*/*.jsonl"))) == 4
    for plane in planes:
        plane.kill()
    await world.journalled()
    await asyncio.to_thread(own.restore, backup)
    await world.no_stop_was_unjournalled()
    await world.reopened()
    assert all([await is_archived(world.owner, id) for id in ids])
    assert traces(own, "gone ") == {"tombstones"}
    assert {intent.id for intent in await world.owner.list(limit=100)} == set(live)


async def test_the_outbox_and_the_journal_are_bounded(own):
    async def bounds():
        async with await nats.connect(own.nats.url(CONTROL_PLANE_USER)) as bus:
            config = (await bus.jetstream().stream_info(NAME)).config
        return config.max_bytes, config.max_age, config.discard

    own.start_plane("--role", "gate", "--partitions", "1").kill()
    assert await bounds() == (2**30, 7 * 86400, "old")
    own.start_plane("--role", "gate", "--journal-megabytes", "16", "--journal-days", "0.5")
    assert await bounds() == (2**24, 43200, "old")
    async with open_store(own.redis.url, watched=True) as store:
        for batch in range(12):
            events = [Announce(store.home.outbox, "topic", f"{batch} {n}") for n in range(1000)]
            assert await store.commit(store.home, Txn(writes=events))
    assert 10_000 <= own.db.xlen(store.home.outbox) <= 10_100
    assert own.db.xrevrange(store.home.outbox, count=1)[0][1]["record"] == "11 999"


def test_file_names_are_safe_and_distinct():
    names = ["a", "A", "..", "../a", "a/b", "a\\b", "-rf", "CON", "é" * 200, "x" * 200, "x" * 199, " "]
    files = {archive.file_for(tenant, id, 7).lower() for tenant in names for id in names}
    assert len(files) == len(names) ** 2
    for file in files:
        folder, name = file.removesuffix(".jsonl").split("/")
        assert all(p.isascii() and p.replace("-", "").isalnum() and p[0] != "-" for p in (folder, name))
        assert len(file) < 200


@pytest.mark.parametrize(
    ("retain", "folder", "role", "cause"),
    [
        ("30d", None, "all", "needs --archive"),
        ("30d", "", "all", "needs --archive"),
        (None, "none", "all", "without --retain"),
        ("30d", "none", "gate", "--role gate"),
        ("30d", "no/such/folder", "all", "can be written to"),
        *((bad, "none", "all", "must look like") for bad in ("30", "0d", "-1d", "1.5h", "10001d", "")),
    ],
)
def test_bad_options_are_refused(retain, folder, role, cause):
    with pytest.raises(rescind.Invalid, match=cause):
        retention_of(retain, folder, role)


def test_retention_is_off_unless_asked_for():
    assert retention_of(None, None, "all") is None
    assert retention_of("30d", "none", "reconciler") == Retention(30 * 86_400_000, None)


async def test_nothing_goes_while_its_partition_waits_for_an_admin(own, worlds):
    plane = own.start_plane("--partitions", "1")
    world = await worlds(own)
    id = await world.intent()
    assert (await world.owner.cancel(id, wait=20)).certain
    async with open_store(own.redis.url, watched=True) as store:
        await verdict_on(store, store.intent(world.tenant, id))
    await world.journalled()
    backup = own.back_up()
    await world.owner.reopen(id, expected_version=(await world.owner.get(id)).version)
    plane.kill()
    own.nats.child.kill()
    shutil.rmtree(own.nats.folder)
    await asyncio.to_thread(own.nats.start)
    await asyncio.to_thread(own.restore, backup)
    await asyncio.to_thread(own.start_plane)

    async def undecided():
        return all(p.verified and p.needs_admin for p in await world.root.partitions())

    await until(undecided)
    async with open_store(own.redis.url, watched=True) as store:
        keys = store.intent(world.tenant, id)
        assert not await retire(store, keys, AT_ONCE)
        await world.root.recover("accept_loss", reason="both were lost")
        await world.reopened()
        await retired(world, store, id)
    assert (await world.owner.cancel(id)).incomplete


async def test_a_damaged_intent_keeps_no_other_from_going(own, worlds):
    own.start_plane("--partitions", "1")
    world = await worlds(own)
    damaged, whole = await world.intent(), await world.intent()
    for id in (damaged, whole):
        await world.owner.cancel(id, wait=20)
    async with open_store(own.redis.url, watched=True) as store:
        for read in fences.along(store.intent(world.tenant, damaged), "").reads:
            own.db.hset(read.key, read.field, "{")
    await asyncio.to_thread(own.start_plane, "--retain", "1s", "--archive", "none")
    await until(lambda: is_archived(world.owner, whole))
    with pytest.raises(rescind.RescindError, match="stored record"):
        await world.owner.get(damaged)
