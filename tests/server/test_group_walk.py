"""The walk that brings a group's stop to its members, beside the jobs that would do the same one by one."""

import asyncio
from collections import Counter

import pytest

import rescind
from rescind import TaskCall
from rescind_fence.records import intents, tasks
from rescind_fence.rules import groups, sweeps
from rescind_fence.store.store import open_store
from rescind_fence.transactions import together
from rescind_fence.transactions.jobs import Job
from rescind_reconciler import Pacing
from rescind_reconciler.claims import Claim
from rescind_reconciler.jobs.dispatch import sweep
from tests.support.group_histories import archive

CALL = TaskCall("t", {})
PAY = rescind.effect(name="pay")(lambda op: None)
START = rescind.effect(name="start")(lambda op: rescind.Pending())


@pytest.fixture
async def world(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "1")
    return await worlds(own)


@pytest.fixture
async def store(own, world):
    async with open_store(own.redis.url, watched=True) as opened:
        yield opened


def jobs(own, store, *kinds):
    queued = own.db.zrange(store.home.jobs, 0, -1, withscores=True)
    claims = (Claim(store.home, store.home.jobs, Job.parse(job), int(score)) for job, score in queued)
    return [claim for claim in claims if claim.job.kind in kinds]


async def do(own, store, *kinds):
    """One step of each job of these kinds."""
    for kind in kinds:
        for claim in jobs(own, store, kind):
            await sweep(store, Pacing(), claim)


async def members(world, worker, group):
    owner = world.owner
    shapes = "idle", "one", "scoped", "many", "superseded", "completed", "paid", "pending", "asking"
    made = {shape: await world.intent(id=f"{group}-{shape}", groups=[group]) for shape in shapes}
    for shape, scope, count in [
        *[(shape, "", 1) for shape in ("one", "superseded", "completed", "pending")],
        *[("scoped", scope, 1) for scope in ("", "a", "a/b")],
        ("many", "", 6),
    ]:
        await owner.submit_many([CALL] * count, made[shape], version=1, scope=scope)
    await owner.supersede(made["superseded"], "Pay less", expected_version=1)
    await owner.complete(made["completed"])
    for shape, effect in (("paid", PAY), ("pending", START)):
        async with worker.run(made[shape], version=1) as run:
            await run.perform(effect(), key="k")
    async with worker.run(made["asking"], version=1) as run:
        await run.propose("It costs more", objective="Pay 600")
    return made


async def account(own, world, store, id):
    keys, receipt = store.intent(world.tenant, id), await world.owner.receipt(id)
    details = "count", "open", "relation"
    families = [entry.partition("\0")[0] for entry in own.db.zrange(keys.index, 0, -1)]
    return {
        "events": sorted(
            (e.epoch, e.kind, e.new_version, e.actor, e.reason, repr(list(map(e.details.get, details))))
            for e in await world.owner.history(id)
        ),
        "receipt": (receipt.outcome, receipt.reconciled, receipt.dropped_tasks, receipt.counts),
        "status": (await world.owner.get(id)).status,
        "index": [family for family in families if family != "summary"],
        "tasks": sorted(
            (stored.record.scope, stored.record.state, stored.record.dropped)
            for _, stored in await store.read(
                store.home, tasks.indexed(keys, tasks.spans(list(tasks.Family), ""), 10)
            )
        ),
        "listed": any(id in entry for key in own.db.keys("*:ready:*") for entry in own.db.zrange(key, 0, -1)),
    }


@pytest.mark.parametrize("stops", [["cancel"], ["pause"], ["pause", "cancel"]], ids="+".join)
async def test_the_walk_leaves_what_a_members_own_jobs_would(own, world, store, stops):
    worker, sweeping = await world.connect(), ("revocation", "revocation", "restart", "collect", "review")
    walked, visited = [await members(world, worker, group) for group in ("walked", "visited")]
    await do(own, store, *sweeping)
    for stop in stops:
        for group in ("walked", "visited"):
            await getattr(world.owner, f"{stop}_group")(group, reason="enough")
    # Reading a member applies its stops, and leaves their sweeps to jobs.
    await asyncio.gather(*map(world.owner.get, visited.values()))

    await do(own, store, "walk")
    if len(stops) == 1:
        left = {claim.job.owner for claim in jobs(own, store, "revocation", "collect")} & {*walked.values()}
        assert left == {walked["pending"], *([walked["many"]] if stops == ["cancel"] else [])}
    await do(own, store, *sweeping)
    for shape, id in walked.items():
        assert await account(own, world, store, id) == await account(own, world, store, visited[shape]), shape


async def test_the_walk_summarises_idle_members_and_archiving_leaves_nothing(own, world, store):
    owner, worker = world.owner, await world.connect()
    queued, ended, paid, _ = ids = [await world.intent(groups=["g"]) for _ in range(4)]
    await owner.submit_many([CALL] * 2, queued, version=1)
    await owner.complete(ended)
    async with worker.run(paid, version=1) as run:
        await run.perform(PAY(), key="k")

    def listed(start):
        return [e for e in own.db.zrange(store.home.intents(world.tenant), 0, -1) if e.startswith(start)]

    for group, said in [
        ("g", {"stopped 0 2": 1, "0 0": 1, "ended 0 0": 1}),
        ("g", {"earlier 0 0": 2, "ended 0 0": 1}),
        (rescind.WHOLE_TENANT, {"earlier 0 0": 2, "ended 0 0": 1}),
    ]:
        await owner.cancel_group(group)
        await do(own, store, "walk", "revocation")
        assert Counter(entry.split("\0")[4] for entry in listed("summary\0g\0")) == said
    await do(own, store, "revocation")
    for id in ids:
        await archive(world, store, id)
    assert listed(("summary", "cancelling")) == []


async def test_a_task_that_is_queued_between_the_walks_read_and_its_write_is_not_missed(world, store):
    keys = store.intent(world.tenant, await world.intent(groups=["g"]))
    await world.owner.cancel_group("g")
    state, found = await store.read(store.home, together(intents.state(keys, ""), sweeps.leftovers(keys)))
    edit, stop = groups.apply_stop(keys, state, store.now())
    sweeps.finish_with(stop, edit, edit.revocation, found, look_again=0)
    # As by the end of a run that was decided just before the group's stop.
    assert await store.commit(store.home, tasks.save(keys, None, tasks.Record("late", "t", version=1)))
    assert not await store.commit(store.home, stop)


async def test_a_damaged_member_holds_up_neither_the_walk_nor_a_worker(own, world, store, worker):
    ids = [await world.intent(id=f"order-{n}", groups=["g"]) for n in range(3)]
    queued = [await world.owner.submit(CALL, id, version=1) for id in ids]
    for id, field in ((ids[0], "fence\0"), (ids[1], f"task\0{queued[1].id}")):
        own.db.hset(store.intent(world.tenant, id).state, field, "{")
    await world.owner.cancel_group("g")

    await do(own, store, "walk")
    epochs = [await store.read(store.home, intents.epoch(store.intent(world.tenant, id))) for id in ids]
    assert epochs == [1, 2, 2]
    assert [claim.job.owner for claim in jobs(own, store, "walk", "revocation")] == [ids[1]]

    worker.task(name="t")(lambda run: "done")
    worker.concurrency = 1
    task = await world.owner.submit(CALL, intent := await world.intent(), version=1)
    await world.serve(worker)
    await world.task_when(intent, task, "succeeded")
