import asyncio

import pytest

from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.records.fences import Fence
from rescind_fence.store.store import open_store
from rescind_fence.transactions import codec, index
from rescind_fence.transactions.jobs import BAND
from rescind_fence.transactions.steps import Add, AtMost, Due, Empty, Equals, Get, Put, Scored
from rescind_fence.transactions.txn import Txn, one

HASH, SET = "rescind:{0}:hash", "rescind:{0}:set"


@pytest.fixture
async def store(own):
    async with open_store(own.redis.url) as opened:
        yield opened


async def test_writes_apply_only_if_every_guard_holds(store, own):
    largest = index.EVER
    await store.commit(
        store.home, Txn(writes=[Put(HASH, "n", str(largest)), Add(SET, "a\0x"), Add(SET, "b", largest)])
    )
    for guard, holds in [
        (Equals(HASH, "n", str(largest)), True),
        (Equals(HASH, "n", None), False),
        (Equals(HASH, "missing", None), True),
        (Equals(HASH, "missing", ""), False),
        (AtMost(HASH, "n", largest), True),
        (AtMost(HASH, "n", largest - 1), False),
        (AtMost(HASH, "missing", 0), True),
        (Empty(SET, index.starting("a\0")), False),
        (Empty(SET, index.starting("a\0"), ["a\0x"]), True),
        (Scored(SET, "b", largest), True),
        (Scored(SET, "b", largest - 1), False),
        (Scored(SET, "missing", 0), False),
    ]:
        own.db.hdel(HASH, "written")
        txn = Txn([Equals(HASH, "written", None), guard], [Put(HASH, "written", "yes")])
        assert await store.commit(store.home, txn) is holds, guard
        assert own.db.hexists(HASH, "written") == holds


async def test_a_transaction_past_its_deadline_does_nothing(store, own):
    with pytest.raises(Unavailable, match="deadline"):
        await store.commit(store.home, Txn(writes=[Put(HASH, "late", "yes")]), deadline=store.now() - 1)
    assert not own.db.exists(HASH)


async def test_waiting_transactions_share_a_call_and_a_failing_one_fails_alone(store, own):
    own.db.set(SET, "not a sorted set")
    own.db.config_resetstat()
    good = [Txn([Equals(HASH, "winner", None)], [Put(HASH, "winner", str(n))]) for n in range(100)]
    commits = (store.commit(store.home, txn) for txn in [Txn([Scored(SET, "a", 0)]), *good])
    failed, *applied = await asyncio.gather(*commits, return_exceptions=True)

    assert "WRONGTYPE" in str(failed)
    assert applied == [True] + [False] * 99
    assert own.db.info("commandstats")["cmdstat_evalsha"]["calls"] == 1


async def test_a_value_that_is_not_text_fails_its_own_read_and_no_other_order(store, own):
    own.db.hset(HASH, "damaged", b"\xff")
    failed, applied = await asyncio.gather(
        store.read(store.home, one(Get(HASH, "damaged"), str)),
        store.commit(store.home, Txn(writes=[Put(HASH, "a", "1")])),
        return_exceptions=True,
    )
    assert applied is True
    assert "partition 0 is damaged: it is not UTF-8" in str(failed)


async def test_due_jobs_come_by_rank_and_then_by_time(store):
    now = store.now()
    jobs = {"later": now + 10**6, "second": 2 * BAND + now - 1, "first": 2 * BAND + 5, "third": 23 * BAND + 1}
    await store.commit(store.home, Txn(writes=[Add(SET, name, score) for name, score in jobs.items()]))
    due = await store.read(store.home, one(Due(SET, BAND, 10), list))
    assert due == [[name, jobs[name]] for name in ("first", "second", "third")]


async def test_scripts_are_loaded_again_after_redis_forgets_them(store, own):
    own.db.script_flush()
    assert await store.commit(store.home, Txn(writes=[Put(HASH, "a", "1")]))
    assert await store.read(store.home, one(Get(HASH, "a"), str)) == "1"


async def test_the_number_of_partitions_is_fixed_at_first_start(own):
    async with open_store(own.redis.url, 4), open_store(own.redis.url) as later:
        assert {later.intent("t", str(n)).partition.number for n in range(100)} == {0, 1, 2, 3}
    with pytest.raises(Invalid, match="created with 4 partitions, not 8"):
        await open_store(own.redis.url, 8).__aenter__()


async def test_a_fence_costs_the_same_with_much_work_beneath_it_as_with_none(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    worker, costs = await world.connect(), []
    for runs in (1, 300):
        intent = await world.intent()
        await asyncio.gather(*(world.idle_run(worker, intent, scope=f"part/{n}") for n in range(runs)))
        with own.recording() as commands:
            await world.owner.pause(intent)
        # Up to its event, after which the runs end. Their heartbeats are the SETs.
        costs.append([command for command in commands[: commands.index("XADD")] if command != "SET"])
    assert costs[0] == costs[1] != []


def test_a_record_tolerates_unknown_fields_but_not_an_unknown_format():
    assert codec.parser(Fence)('[1,{"scope":"a","added_later":true}]') == Fence("a")
    with pytest.raises(RescindError, match="later release"):
        codec.parser(Fence)('[2,{"scope":"a"}]')
