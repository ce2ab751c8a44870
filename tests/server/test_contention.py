"""Changes that race for one record cost in proportion to their number."""

import asyncio
import secrets

import pytest
from msgspec.structs import replace

from rescind_fence.actions import intent_batches
from rescind_fence.actions.intents import cancel, create, pause
from rescind_fence.errors import Conflict
from rescind_fence.model.intents import Change, Create, Pause, Wanted
from rescind_fence.model.receipts import Cancel
from rescind_fence.records import intents as records
from rescind_fence.requests import Priority
from rescind_fence.rules import intents as rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.contention import Contender, Contention
from rescind_fence.store.fair_queue import queue_as, serving_stop
from rescind_fence.store.store import open_store
from rescind_fence.transactions.context import system
from rescind_fence.transactions.steps import Equals, Get, Put
from rescind_fence.transactions.txn import Plan, Txn, optional
from tests.support.counting import commands
from tests.support.harness import forever, until

HASH = "rescind:{0}:hash"
COUNT = optional(Get(HASH, "n"), str)


@pytest.fixture
async def store(own):
    async with open_store(own.redis.url) as opened:
        yield opened


def ctx():
    return replace(system("tenant"), request=secrets.token_hex(12))


async def add_one(store, attempts, priority=Priority.WORK, load=COUNT, **options):
    def decide(seen, now):
        attempts.append(seen)
        after = int(seen or 0) + 1
        return Plan(after, Txn([Equals(HASH, "n", seen)], [Put(HASH, "n", str(after))]))

    queue_as(priority, "tenant")
    return await store.transact(store.home, load, decide, system("tenant"), **options)


@pytest.mark.parametrize("priority", [Priority.STOP, Priority.WORK])
async def test_any_changes_to_one_record_make_a_few_attempts_each(store, priority):
    attempts = []
    made = await asyncio.gather(*(add_one(store, attempts, priority) for _ in range(200)))
    assert sorted(made) == list(range(1, 201))
    assert len(attempts) <= 3 * 200
    assert not store._contention._queues


async def test_those_that_lost_to_one_change_go_on_together(store, own):
    def decide(name):
        return lambda seen, now: Plan(None, Txn([Equals(HASH, "n", seen)], [Put(HASH, name, "1")]))

    own.db.config_resetstat()
    names = ["n", *map(str, range(300))]
    await asyncio.gather(*(store.transact(store.home, COUNT, decide(name), system("t")) for name in names))
    assert own.db.info("commandstats")["cmdstat_evalsha"]["calls"] < 60


async def test_a_stop_waits_neither_for_other_work_nor_for_a_change_that_was_given_up(store):
    def change(priority, load=COUNT):
        return asyncio.create_task(add_one(store, [], priority, load, contender=Contender(HASH)))

    stuck = [change(Priority.WORK, forever), change(Priority.STOP, forever), change(Priority.STOP)]
    stop = change(Priority.STOP)
    await until(lambda: len(store._contention._queues) == 2)
    stuck[2].cancel()
    stuck[1].cancel()
    assert await stop == 1
    stuck[0].cancel()
    await asyncio.wait(stuck)
    assert not store._contention._queues


async def test_a_change_whose_wait_ran_out_waits_again_in_its_old_place():
    contention, order = Contention(), []
    holder, early, late = (Contender(HASH) for _ in range(3))

    async def attempt(contender, seconds=None):
        async with contention.turn(contender, seconds):
            order.append(contender)

    async with contention.turn(holder, None):
        await attempt(early, 0)
        waiting = asyncio.gather(attempt(late), attempt(early))
        await asyncio.sleep(0)
    await waiting
    assert order == [early, early, late]
    assert not contention._queues


async def test_each_step_of_a_stop_is_one_round_trip_beside_other_traffic(store, own):
    async def chatter():
        while True:
            await asyncio.gather(store.read(store.home, COUNT))

    others = [asyncio.create_task(chatter()) for _ in range(2)]
    await store.read(store.home, COUNT)
    others.append(asyncio.create_task(chatter()))
    own.db.config_resetstat()
    with serving_stop():
        for _ in range(50):
            await store.read(store.home, COUNT)
    assert own.db.info("commandstats")["cmdstat_evalsha"]["calls"] < 60
    for task in others:
        task.cancel()
    await asyncio.wait(others)


async def test_cancels_of_many_scopes_cost_about_as_much_together_as_in_turn(own, worlds):
    for _ in range(2):
        own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    owners = [await world.connect("owner") for _ in range(8)]
    in_turn, together, start = await world.intent(), await world.intent(), commands(own)
    for n in range(20):
        await world.owner.cancel(in_turn, scope=f"s{n}", wait=0)
    each, start = (commands(own) - start) / 20, commands(own)
    await asyncio.gather(*(owners[n % 8].cancel(together, scope=f"s{n}", wait=0) for n in range(200)))
    assert commands(own) - start < 3 * 200 * each
    assert (await world.owner.get(together)).epoch == 201
    assert len({event.scope for event in await world.events(together, "cancel_requested")}) == 200


@pytest.mark.parametrize("change", [Cancel, Pause])
async def test_changes_to_one_intent_share_their_round_trips(store, own, change):
    await create(store, ctx(), Create(Change("i"), Wanted("Pay")))
    act = {Cancel: cancel, Pause: pause}[change]
    queue_as(Priority.STOP, "tenant")
    own.db.config_resetstat()
    await asyncio.gather(*(act(store, ctx(), change(Change("i", f"s{n}"))) for n in range(200)))
    assert own.db.info("commandstats")["cmdstat_evalsha"]["calls"] < 100


async def test_a_change_decided_on_one_that_then_loses_is_decided_again(store):
    """The revision that it expects is reached all the same, by a cancel of its own scope."""
    keys = store.intent("tenant", "i")
    await create(store, ctx(), Create(Change("i"), Wanted("Pay")))
    state = await store.read(keys.partition, records.state(keys, "b"))

    def edit(scope):
        return Edit(keys, ctx(), Change("i", scope), state, store.now())

    rival = rules.cancel(edit("b"), leave_fence=False)
    chained = [intent_batches.decide(store, edit(scope), rules.pause) for scope in "ab"]
    applied = [await store.commit(keys.partition, plan.txn) for plan in (rival, *chained)]
    assert applied == [True, False, False]


async def test_a_change_decided_on_a_resume_that_then_loses_is_decided_again(store):
    """A rival resume leaves the very same head, and the answer would show the wrong scope as resumed."""
    keys = store.intent("tenant", "i")
    await create(store, ctx(), Create(Change("i"), Wanted("Pay")))
    for scope in "abc":
        await pause(store, ctx(), Pause(Change("i", scope)))
    states = {scope: await store.read(keys.partition, records.state(keys, scope)) for scope in "abc"}

    def edit(scope):
        return Edit(keys, ctx(), Change("i", scope), states[scope], store.now())

    def lift(edit):
        return rules.lift(edit, edit.fence.hold)

    rival, chained = lift(edit("b")), [intent_batches.decide(store, edit(scope), lift) for scope in "ac"]
    applied = [await store.commit(keys.partition, plan.txn) for plan in (rival, *chained)]
    assert applied == [True, False, False]


async def test_racing_changes_leave_what_they_would_have_left_in_turn(world):
    intent, scopes = await world.intent(), ["a", "a/x", "b", "b/y", "c"] * 8
    owners = [await world.connect("owner") for _ in range(4)]
    pauses = [owners[n % 4].pause(intent, scope=scope) for n, scope in enumerate(scopes)]
    cancels = [owners[n].cancel(intent, scope="b", wait=0) for n in range(4)]
    done = await asyncio.gather(*pauses[:20], *cancels, *pauses[20:], return_exceptions=True)
    assert all(isinstance(each, Conflict) for each in done if isinstance(each, Exception))
    events = await world.events(intent, "paused", "cancel_requested")
    assert [event.epoch for event in events] == list(range(2, len(events) + 2))
    [at] = [event.epoch for event in events if event.kind == "cancel_requested"]
    assert not [event for event in events if event.epoch > at and event.scope.startswith("b")]
    holds = {hold.scope: hold.epoch for hold in (await world.owner.get(intent)).holds}
    assert holds == {event.scope: event.epoch for event in events}


async def test_runs_that_end_among_many_cancels_cost_no_more_each_than_among_few(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    worker, each = await world.connect(), []
    for count in (10, 80):
        intent, scopes = await world.intent(), [f"s{n}" for n in range(count)]
        runs = await asyncio.gather(*(world.idle_run(worker, intent, scope=scope) for scope in scopes))
        start = commands(own)
        await asyncio.gather(*(world.owner.cancel(intent, scope=scope, wait=0) for scope in scopes))
        assert all(await asyncio.gather(*(stopped for _, stopped in runs)))
        each.append((commands(own) - start) / count)
    assert each[1] < 2 * each[0]


async def test_a_cancel_of_the_whole_intent_goes_ahead_of_those_of_its_scopes(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    intent = await world.intent()
    scopes = [*(f"s{n}" for n in range(60)), ""]
    receipts = await asyncio.gather(*(world.owner.cancel(intent, scope=scope, wait=0) for scope in scopes))
    assert receipts[-1].cause.epoch < 10
