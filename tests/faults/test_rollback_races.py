"""Losses at awkward moments. Replicas run in this process, so that a test can hold one at any step."""

import asyncio
import itertools
import secrets
from contextlib import asynccontextmanager

import pytest
import redis
from msgspec.structs import replace

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal.journal import Journal
from rescind_controlplane.journal.recovery import PartitionRecovery
from rescind_controlplane.journal.restoration import Restoration
from rescind_controlplane.journal.stream import Bounds, Stream
from rescind_controlplane.journal.writer import JournalWriter
from rescind_controlplane.server import service
from rescind_controlplane.transports.nats import broadcast
from rescind_fence.actions import recovery
from rescind_fence.errors import Unavailable
from rescind_fence.model.budgets import Pot, SetBudget
from rescind_fence.model.groups import Action, ChangeGroup, GetGroup, Kind, Selector
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Change, Create, Level, Pause, Wanted
from rescind_fence.model.notes import Constrain, WriteNote
from rescind_fence.model.operations import Admit, EffectSpec
from rescind_fence.model.policy import ApplyPolicy
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.recovery import Recover, Redeclare, Ruling
from rescind_fence.model.runs import Authority, CheckRun, Mandate, OpenRun
from rescind_fence.model.tokens import (
    TOKEN_ID_LENGTH,
    CreateToken,
    DeclareToken,
    DeclareTokenSet,
    Grant,
    Principal,
    RotateToken,
    SetMember,
    digest,
)
from rescind_fence.model.unfenced import DeclareUnfenced
from rescind_fence.records import group_summaries, operations
from rescind_fence.records import policy as policies
from rescind_fence.records import recovery as records
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from rescind_fence.transactions import positions
from rescind_fence.transactions.keys import partition_of
from rescind_fence.transactions.steps import Put
from rescind_fence.transactions.txn import Txn
from tests.support.harness import PATIENCE, until

ID = "0" * 24
ADMIN, GROUP = Principal("", "t", "ana", Role.ADMIN, grants=(Grant(),)), Selector(Kind.GROUP, "g")
ROOT = replace(ADMIN, root=True)
AT_HOME, AWAY = (
    next(f"i{n}" for n in itertools.count() if partition_of("t", f"i{n}", 2) == p) for p in (0, 1)
)


@asynccontextmanager
async def running(work):
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


class Replica:
    """Its journal writers and recoveries work only when told to."""

    def __init__(self, store, bus):
        self.store, self.bus, self.stream = store, bus, Stream(bus, Bounds(), 2)
        self.journal = Journal(store, bus, self.stream, trusting=False)
        self.lease = self.journal.lease

    async def __call__(self, request):
        envelope = service.Envelope(secrets.token_hex(8), self.store.now() + PATIENCE * 1000)
        return await service.perform(self.store, ADMIN, request, envelope)

    def working(self):
        return running(self.journal.run())

    async def catch_up(self):
        async def level():
            found = await recovery.status(self.store)
            return all(p.verified and not (p.closed or p.unjournalled) for p in found)

        async with self.working():
            await until(level)

    async def restore(self, partition, stream=None):
        await Restoration(self.store, stream or self.stream, self.lease, partition, trusting=False).run()

    async def state(self, partition):
        return await self.store.read(partition, records.continuity(partition), "either")

    async def cancelled(self, *intents):
        return [(await self(GetIntent(id))).status.startswith("cancel") for id in intents]


@asynccontextmanager
async def replica(own):
    bus = NatsConnection(own.nats.url(CONTROL_PLANE_USER))
    async with open_store(own.redis.url, 2, watched=True) as store, running(bus.run()):
        await bus.wait_connected(PATIENCE)
        made = Replica(store, bus)
        async with running(made.lease.run()):
            yield made
            await made.lease.leave()


def create(id):
    return Create(Change(id), Wanted(objective="Pay"), groups=("g",))


@pytest.fixture
async def one(own):
    async with replica(own) as made:
        await made.catch_up()
        for id in (AT_HOME, AWAY):
            await made(create(id))
        await made.catch_up()
        yield made


def lose(own, *partitions):
    """As the flush of a Cluster's shard would."""
    own.db.delete(*(key for p in partitions for key in own.db.keys(f"rescind:{{{p}}}:*")))


async def nats_down(own, replica):
    own.nats.child.kill()
    await until(lambda: not replica.bus.connected)


async def test_a_cancel_that_is_lost_before_its_answer_is_made_again(own, one):
    async def frozen_through_a_loss(txn, announcements):
        one.store.listeners.clear()
        lose(own, 1)
        async with replica(own) as other:
            await other.restore(other.store.partitions[1])
        thawed.set()

    async def work_once_thawed():
        await thawed.wait()
        await one.journal.run()

    thawed = asyncio.Event()
    one.store.listeners.append(frozen_through_a_loss)
    async with running(work_once_thawed()):
        receipt = await one(Cancel(Change(AWAY)))
    assert (await one.cancelled(AWAY), receipt.certain, receipt.unjournalled) == ([True], False, False)


async def test_a_change_decided_before_a_loss_cannot_take_the_epoch_back(own, one):
    # The restoration will count a change of its own in place of this one, which the journal never gets.
    one.store.with_journal = None
    await one(Pause(Change(AWAY)))
    commit = one.store._apply

    async def frozen_through_a_loss(*txn, **terms):
        one.store._apply = commit
        lose(own, 1)
        async with replica(own) as other:
            await other.restore(other.store.partitions[1])
        return await commit(*txn, **terms)

    one.store._apply = frozen_through_a_loss
    receipt = await one(Cancel(Change(AWAY)))
    assert receipt.cause.epoch > positions.STRIDE


async def test_a_cancel_of_an_id_that_a_loss_took_is_not_certain(own, one):
    lost = next(id for n in itertools.count() if partition_of("t", id := f"lost{n}", 2) == 1)
    await one(create(lost))
    lose(own, 1)
    await one.restore(one.store.partitions[1])
    async with one.working():
        receipt = await one(Cancel(Change(lost), leave_fence=True))
    assert (receipt.certain, receipt.incomplete) == (False, True)


async def test_a_group_is_cancelled_over_copies_of_changes_that_its_home_lost(own, one):
    # Its replica died before it could have this journalled.
    with_journal, one.store.with_journal = one.store.with_journal, None
    await one(ChangeGroup(GROUP, Action.PAUSE))
    one.store.with_journal = with_journal
    lose(own, 0)
    await one.restore(one.store.home)
    async with one.working():
        await one(ChangeGroup(GROUP, Action.CANCEL))
    assert await one.cancelled(AT_HOME, AWAY) == [True, True]
    assert [event.action for event in (await one(GetGroup(GROUP))).history] == ["cancel"]


async def test_a_policy_is_applied_over_copies_of_ones_that_its_home_lost(own, one):
    one.store.with_journal = None
    await one(ApplyPolicy("rules: []"))
    await one.catch_up()
    for effect in "ab":
        await one(ApplyPolicy(f"rules: [{{effect: {effect}, then: deny}}]"))
    lose(own, 0)
    await one.restore(one.store.home)
    made = await one(ApplyPolicy("rules: []"))
    in_force = [await one.store.read(p, policies.in_force(p, "t")) for p in one.store.partitions]
    assert (made.version, in_force) == (4, [(4, 4)] * 2)


async def test_a_waiting_cancel_that_neither_witness_kept_is_made_by_its_replica(own, one):
    await nats_down(own, one)
    lose(own, 1)
    assert (await one(Cancel(Change(AWAY)))).unjournalled
    lose(own, 1)
    await asyncio.to_thread(own.nats.start)
    await one.catch_up()
    assert await one.cancelled(AWAY) == [True]


async def test_a_waiting_copy_of_a_cancel_that_was_made_is_remembered_for_as_long(own, one):
    request, away = Cancel(Change(AWAY)), one.store.partitions[1]
    envelope = service.Envelope(ID, one.store.now() + PATIENCE * 1000)
    async with one.working():
        await service.perform(one.store, ADMIN, request, envelope)
    lose(own, 1)
    assert not (await service.perform(one.store, ADMIN, request, envelope)).cause.epoch
    await one.catch_up()
    # Its copy may linger in the journal, and be read again after the intent has been reopened.
    assert own.db.ttl(away.answer("t", "ana", ID)) > 365 * 86_400


@pytest.mark.parametrize("step", ["_revoke_leases", "_advance"])
async def test_a_ruling_in_the_middle_of_a_restoration_is_acted_on(own, one, step):
    away, ruled = one.store.partitions[1], []
    closed = records.note(away, closed=records.lost_stops(["a cancel"], ""))
    await one.store.commit(away, Txn(writes=closed))
    own.db.hset(away.continuity, "finding", "behind")
    own.db.hdel(away.continuity, "primary")
    restoration = Restoration(one.store, one.stream, one.lease, away, trusting=False)
    carry_on = getattr(restoration, step)

    async def rule_first(*arguments):
        envelope = service.Envelope(ID, one.store.now() + PATIENCE * 1000)
        ruled.extend(await service.perform(one.store, ROOT, Recover(Ruling.ACCEPT_LOSS, "why"), envelope))
        await carry_on(*arguments)

    setattr(restoration, step, rule_first)
    with pytest.raises(Unavailable, match="changed while it was being restored"):
        await restoration.run()
    assert ruled == [1]
    await one.catch_up()


async def test_every_lost_stop_is_named(own, one):
    await nats_down(own, one)
    async with one.working():
        await one(Cancel(Change(AWAY, "flights")))
        await one(ChangeGroup(GROUP, Action.PAUSE))
    lose(own, 1)
    await asyncio.to_thread(own.nats.start)

    async def closed():
        return "; " in (why := (await one.state(one.store.partitions[1])).closed) and why

    async with one.working():
        why = await until(closed)
    assert f"intent.cancel of {AWAY!r} in the scope 'flights'" in why
    assert "pause of the group 'g'" in why


async def test_a_lost_rotation_names_its_token(own, one):
    old = await one(CreateToken(digest("old"), "bot", Role.VIEWER))
    await one.catch_up()
    await nats_down(own, one)
    async with one.working():
        await one(RotateToken(old.id, digest("new")))
    lose(own, 0)
    await asyncio.to_thread(own.nats.start)

    async def closed():
        return (state := await one.state(one.store.home)).needs_admin and state.closed

    async with one.working():
        assert f"token.rotate of {old.id!r}" in await until(closed)


@pytest.mark.parametrize("asking", ["journal", "relay"])
async def test_a_loop_that_is_cancelled_just_as_nats_answers_it_ends(one, asking):
    """Otherwise a replica that was told to stop would wait for it for ever."""
    client = one.bus._client
    work = one.stream.tip(0) if asking == "journal" else broadcast.confirmed(one.bus, [])
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    *_, answer = client._resp_map.values() if asking == "journal" else client._pongs
    answer.add_done_callback(lambda _: task.cancel())
    await asyncio.wait([task])
    assert task.cancelled()


async def test_a_recovery_that_slept_through_a_second_loss_does_not_open_the_partition(own, one):
    away = one.store.partitions[1]

    class Sleepy(Stream):
        async def cancels(self, partition, after):
            if slept.is_set():
                woke.set()
                await asyncio.Event().wait()
            found = await super().cancels(partition, after)
            lose(own, 1)
            await one(Cancel(Change(AWAY)))
            lose(own, 1)
            await one.restore(away)
            slept.set()
            return found

    slept, woke = asyncio.Event(), asyncio.Event()
    own.db.hdel(away.continuity, "primary")
    partition_recovery = PartitionRecovery(
        one.store,
        Sleepy(one.bus, Bounds(), 2),
        one.lease,
        away,
        JournalWriter(one.store, one.stream, away),
        trusting=False,
    )
    async with running(partition_recovery.run()):
        await until(lambda: woke.is_set() or partition_recovery.settled.is_set())
    await one.catch_up()
    assert await one.cancelled(AWAY) == [True]


async def test_a_restoration_keeps_its_lock_while_it_searches_the_journal(own, one):
    away = one.store.partitions[1]

    class Long(Stream):
        async def pages(self, partition, place):
            first = own.db.pexpiretime(lock := away.key("restoring"))
            await until(lambda: own.db.pexpiretime(lock) != first)
            async for page in super().pages(partition, place):
                yield page

    lose(own, 1)
    await one.restore(away, Long(one.bus, Bounds(), 2))
    assert (await one.state(away)).verified


@pytest.mark.parametrize("unverified", [(1,), (0, 1)])
async def test_a_group_cancel_is_taken_while_partitions_are_unverified(own, one, unverified):
    lose(own, *unverified)
    async with running(one.journal._writers[one.store.home].run()):
        fence = await one(ChangeGroup(GROUP, Action.CANCEL, "enough"))
    assert (fence.cancel.reason, fence.unjournalled, fence.generation) == (
        "enough",
        False,
        0 not in unverified,
    )

    # Now only the journal has it, and another replica has to make it.
    lose(own, *unverified)
    async with replica(own) as other:
        await other.catch_up()
        assert await other.cancelled(AT_HOME, AWAY) == [True, True]
        assert len((await other(GetGroup(GROUP))).history) == 1


async def test_a_group_cancel_that_an_open_partition_cannot_be_given_is_refused(own, one):
    lose(own, 0)
    with pytest.raises(Unavailable, match="partition 0"):
        await one(ChangeGroup(GROUP, Action.CANCEL))
    assert not own.db.keys("*:waiting-cancels")


async def test_a_declared_operation_still_belongs_to_its_task(own, one):
    lose(own, 1)
    await one.restore(one.store.partitions[1])
    run = Authority(AWAY, ID, 1, 1, "", Level.PRIVILEGED, ID, ID, mandate=Mandate(task="job"))
    keys = one.store.intent("t", AWAY)
    era = await one.store.read(keys.partition, query := group_summaries.era(keys.partition, "t"))
    assert await one(Redeclare(Admit(run, "", "pay", EffectSpec("pay"), {}), ID, 1))
    # Or a group's receipt could go on counting the intent as idle.
    assert await one.store.read(keys.partition, query) > era
    stored = await one.store.read(keys.partition, operations.operation(keys, "pay"))
    assert [attempt.task for attempt in stored.record.attempts] == ["job"]


async def test_a_write_that_took_the_place_of_a_lost_stop_does_not_hide_its_loss(own):
    """As when a proxy hands a round to a replica that has just been promoted."""
    async with replica(own) as first:
        await first.catch_up()
        await first(create(AWAY))
        await first.catch_up()
        away = first.store.partitions[1]
        dumps = redis.Redis.from_url(own.redis.url)
        before = {key: dumps.dump(key) for key in own.db.keys("rescind:{1}:*") if not key.endswith(":stamp")}
        async with first.working():
            await first(Cancel(Change(AWAY)))
    with dumps:
        dumps.delete(*(key for key in own.db.keys("rescind:{1}:*") if not key.endswith(":stamp")))
        for key, dump in before.items():
            dumps.restore(key, 0, dump)
    async with open_store(own.redis.url, 2, watched=True) as store:
        await store.commit(store.partitions[1], Txn(writes=[Put(away.key("other"), "a", "b")]))
    own.db.hdel(away.continuity, "primary")
    async with replica(own) as second:
        await second.restore(second.store.partitions[1])
        assert (await second.state(second.store.partitions[1])).closed == records.DIVERGED


async def test_no_run_is_told_to_go_on_by_what_may_be_an_old_primary(own, one):
    opening = OpenRun(AWAY, 1, "", ID, 60)
    run = (await one(opening)).authority
    # A replica that has left, and may have been promoted.
    own.db.zadd(one.store.partitions[1].key("followers"), {"gone:6379": 2**50})
    await nats_down(own, one)
    await until(lambda: not one.lease.fresh)
    for request in (DeclareUnfenced(run, "", ("shell",)), CheckRun(run, ""), opening):
        with pytest.raises(Unavailable, match="has no other primary"):
            await one(request)


async def test_whatever_takes_authority_away_is_journalled_before_it_is_answered(one):
    wanted = CreateToken(digest("pool"), "pool", Role.WORKER)
    async with one.working():
        for request in (
            WriteNote(AWAY, "", Constrain("no payments", None, ("pay",))),
            SetBudget(AWAY, {Pot.EXECUTION: 0}),
            DeclareToken(wanted),
            DeclareTokenSet("pools", (SetMember(wanted.digest[:TOKEN_ID_LENGTH]),)),
            DeclareTokenSet("pools", ()),
        ):
            await one(request)
            for number, position in list(one.store.router.known.seen.items()):
                assert (await one.stream.tip(number)).position >= position, request
