"""A group's receipt counts idle members without reading them, and is still the sum of their own receipts."""

import asyncio
import contextlib
import random
from collections import Counter
from functools import partial

import pytest

import rescind
import rescind.tools
from rescind._client.groups import _group
from rescind_fence.actions import current_state, group_receipts, groups
from rescind_fence.model.groups import Action, ChangeGroup
from rescind_fence.model.receipts import ReadGroupReceipt
from rescind_fence.records import group_summaries
from rescind_fence.store.store import open_store
from rescind_fence.transactions import Txn, constant, system
from rescind_fence.transactions.jobs import Job
from rescind_reconciler import Pacing
from rescind_reconciler.claims import Claim
from rescind_reconciler.jobs.groups import walk
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support.group_histories import GROUPS, SEED
from tests.support.harness import perform

_ACTS = {
    **dict.fromkeys(["create", "cancel_group", "pause_group", "resume_group", "reach", "reopen"], 3),
    **dict.fromkeys(["pay", "submit", "open", "idle_run", "cancel", "archive"], 2),
    **dict.fromkeys(["complete", "pause", "supersede", "unfenced", "observe", "turn", "erase"], 1),
}


async def sum_of_members(owner, group, stop):
    """From each member's own receipt, by the manual's table."""
    try:
        lines = await owner.group_outcomes(group, limit=1000)
    except rescind.NotFound:
        lines = []
    total = Counter({"created_since": len(await owner.group_members(group)) - len(lines)})
    for line in lines:
        own = await owner.receipt(line.intent, epoch=line.epoch)
        total["reopened_since"] += line.reopened_since
        acted = any(own.counts.values()) or own.unfenced
        if not acted and own.cause.group not in (_group(group).key, stop.group):
            total["already_ended"] += 1
            continue
        total.update({own.outcome: 1, "observed": not own.fenced, **own.counts})
        if (own.cause.group, own.cause.generation) == (stop.group, stop.generation):
            total.update(runs=own.runs.total, dropped_tasks=own.dropped_tasks)
        else:
            total["ended_earlier"] += 1
    return +total


def figures(receipt):
    names = "created_since", "reopened_since", "already_ended", "ended_earlier", "observed", "dropped_tasks"
    named = {name: getattr(receipt, name) for name in names}
    return +Counter({**named, **receipt.outcomes, **receipt.counts, "runs": receipt.runs.total})


class Story:
    """It looks at no intent but the one that it acts on, so most stops stay unapplied."""

    def __init__(self, world, admin, worker, store, board, seed):
        self.world, self.owner, self.worker, self.store, self.board = world, world.owner, worker, store, board
        self.admin, self.random, self.ids = admin, random.Random(seed), []

    async def play(self, steps):
        for act in ["create", *self.random.choices(list(_ACTS), list(_ACTS.values()), k=steps)]:
            id, group = self.random.choice(self.ids[-12:] or [""]), self.random.choice(GROUPS)
            # An act that the state does not allow is refused, and changes nothing.
            with contextlib.suppress(rescind.Conflict, rescind.Revoked, rescind.Archived):
                await self._act(act, id, group)

    async def _act(self, act, id, group):
        owner, worker, keys = self.owner, self.worker, self.store.intent(self.world.tenant, id)
        groups = self.random.choice([[], ["eu"], ["eu"], ["us"], ["eu", "us"]])
        if act in ("create", "observe"):
            for _ in range(2):
                made = await self.admin.create(
                    "Pay", id=f"order-{len(self.ids)}", groups=groups, observe_only=act == "observe"
                )
                self.ids.append(made.id)
        elif act.endswith("_group"):
            await getattr(owner, act)(group)
        elif act == "reach":
            await current_state.read(self.store, keys, constant(None))
        elif act == "turn":
            async with worker.turn("chat", "hello", groups=groups):
                pass
        elif act == "archive":
            await retire(self.store, keys, Retention(0, None))
        elif act == "erase":
            await self.admin.erase(id, reason="asked", wait=0)
        elif act in ("cancel", "complete", "pause"):
            await getattr(owner, act)(id)
        else:
            await self._work(act, id, await owner.get(id))

    async def _work(self, act, id, intent):
        owner, version = self.owner, intent.version
        if act == "reopen":
            await owner.reopen(id, expected_version=version)
        elif act == "supersede":
            await owner.supersede(id, "Something else", expected_version=version)
        elif act == "submit":
            await owner.submit(rescind.TaskCall("unserved", {}), id, version=version)
        elif act == "pay":
            key = f"pay {self.random.random()}"
            await perform(self.worker, id, self.board.effect("pay")(key), key, version=version)
        elif act == "idle_run" and not intent.observe_only:
            if not intent.holds:
                _, stopped = await self.world.idle_run(self.worker, id, version=version)
                stop = self.random.choice([owner.pause_group, owner.cancel_group])
                await stop(self.random.choice([*intent.groups, rescind.WHOLE_TENANT]))
                await stopped
                await self.world.receipt_when(id, lambda receipt: not receipt.runs.running)
        else:
            async with self.worker.run(id, version=version) as run:
                if act == "unfenced":
                    await rescind.tools.ToolGate(run).unfenced(["shell"])


@pytest.mark.parametrize("reconciled", [False, True], ids=["unswept", "swept"])
async def test_a_receipt_is_the_sum_of_its_members_after_a_random_history(request, worlds, board, reconciled):
    deployment = request.getfixturevalue("deployment" if reconciled else "own")
    if not reconciled:
        deployment.start_plane("--role", "gate", "--partitions", "2")
    async with open_store(deployment.redis.url, watched=True) as store:
        for seed in range(SEED, SEED + 2):
            world = await worlds(deployment)
            story = Story(
                world,
                await world.connect("admin"),
                await world.connect(turns=True),
                store,
                board,
                f"{seed} {reconciled}",
            )
            for _ in range(8):
                await story.play(5)
                receipts = {}
                # All before any member is read, and again to see the summaries that the first left.
                for group in GROUPS * 2:
                    with contextlib.suppress(rescind.NotFound):
                        receipts.setdefault(group, []).append(await world.owner.group_receipt(group))
                for group, both in receipts.items():
                    if both:
                        expected = await sum_of_members(world.owner, group, both[0].cause)
                        assert list(map(figures, both)) == [expected] * 2, (seed, group)


async def members_read(world, group):
    """The receipt, and the intents whose own keys were read for it."""
    with world.deployment.db.monitor() as monitor:
        receipt = await world.owner.group_receipt(group)
        world.deployment.db.echo("that is all")
        read = set()
        while (command := monitor.next_command()["command"]) != "ECHO that is all":
            if command.startswith("ZLEXCOUNT") and ":intent:" in (key := command.split()[1]):
                read.add(key.split(":")[4])
    return receipt, read


@pytest.fixture
async def unswept(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "2")
    return await worlds(own)


async def test_only_members_with_something_to_say_are_read(unswept, board):
    world, owner, worker = unswept, unswept.owner, await unswept.connect()
    paid, queued, ended, *idle = await asyncio.gather(*(world.intent(groups=["g"]) for _ in range(40)))
    await perform(worker, paid, board.effect("pay")(1), "pay")
    await owner.submit(rescind.TaskCall("unserved", {}), queued, version=1)
    await owner.complete(ended)
    await owner.pause_group("g")
    await owner.resume_group("g")
    await owner.cancel_group("g")
    await world.intent(groups=["g"])

    first, read = await members_read(world, "g")
    assert read == {paid, queued, ended}
    assert await members_read(world, "g") == (first, {paid})
    assert (first.outcomes["cancelled_before_execution"], first.dropped_tasks) == (38, 1)
    assert (first.already_ended, first.created_since) == (1, 1)
    assert [line.intent for line in await owner.group_outcomes("g", notable=True)] == [paid]

    for id in (queued, idle[0]):
        await owner.reopen(id, expected_version=2)
    receipt, read = await members_read(world, "g")
    assert (receipt.reopened_since, read) == (2, {paid, queued, idle[0]})


async def walked_through(world, group):
    async with open_store(world.deployment.redis.url, watched=True) as store:
        for partition in store.partitions:
            await walk(
                store, Pacing(), Claim(partition, partition.jobs, Job("walk", world.tenant, group, ""), 0)
            )


async def test_an_unused_member_that_an_earlier_cancel_ended_is_not_counted_as_stopped(unswept):
    world, owner = unswept, unswept.owner
    # An earlier stop of the same group.
    twice = await world.intent(groups=["twice"])
    await owner.cancel_group("twice")
    await owner.get(twice)
    await owner.cancel_group("twice")
    assert (await owner.group_receipt("twice")).ended_earlier == 1
    await walked_through(world, "twice")

    # Another group's cancel, first once its walk is over, and then before it has reached the member.
    for group, walked in (("a", True), ("b", False)):
        await world.intent(groups=["other", group])
        await owner.cancel_group("other")
        if walked:
            await walked_through(world, "other")
        await owner.cancel_group(group)
        assert (await owner.group_receipt(group)).already_ended == 1
        await walked_through(world, group)


async def test_a_write_by_an_older_release_ends_every_summary(unswept):
    world, db = unswept, unswept.deployment.db
    id, _ = [await world.intent(groups=["g"]) for _ in range(2)]
    await world.owner.cancel_group("g")
    await world.owner.get(id)
    async with open_store(world.deployment.redis.url, watched=True) as store:
        keys = store.intent(world.tenant, id)
        summaries = await store.read(keys.partition, group_summaries.of(keys))
        await world.owner.reopen(id, expected_version=2)
        # Release 0.1 would have left the summaries, and would not have noted where it left the partition.
        await store.commit(
            keys.partition, Txn(writes=[w for s in summaries for w in group_summaries.add(keys, s)])
        )
    assert (await world.owner.group_receipt("g")).reopened_since == 0
    db.hincrby(keys.partition.continuity, "left_at", -1)
    assert (await world.owner.group_receipt("g")).reopened_since == 1


async def test_pages_neither_miss_a_member_nor_count_one_twice(unswept):
    world, owner = unswept, unswept.owner
    ids = await asyncio.gather(*(world.intent(groups=["g"]) for _ in range(260)))
    await asyncio.gather(*(owner.submit(rescind.TaskCall("unserved", {}), id, version=1) for id in ids[:230]))
    await owner.cancel_group("g")
    # A plane may serve a request twice, and would then count the first page by the summaries that it left.
    async with open_store(world.deployment.redis.url, watched=True) as store:
        read_page = partial(group_receipts.group_receipt, store, system(world.tenant))
        first = await read_page(ReadGroupReceipt(_group("g")))
        # Every other member gets its summary between the pages.
        assert (await owner.group_receipt("g")).dropped_tasks == 230
        second = await read_page(ReadGroupReceipt(_group("g"), first.cursor))
    assert (first.dropped_tasks, second.dropped_tasks, second.cursor) == (200, 30, None)
    assert sum(first.outcomes.values()) + sum(second.outcomes.values()) == 260

    await owner.cancel_group("g")
    assert (await owner.group_receipt("g")).ended_earlier >= 230


async def test_progress_is_told_between_pages(unswept):
    world, owner = unswept, unswept.owner
    ids = await asyncio.gather(*(world.intent(groups=["g"]) for _ in range(201)))
    await owner.cancel_group("g")
    # A reopened member gets no summary, so it takes a place on a page however often that is served.
    await asyncio.gather(*(owner.reopen(id, expected_version=2) for id in ids))
    counted = []
    assert (await owner.group_receipt("g", progress=counted.append)).reopened_since == 201
    assert counted == [200]


async def test_a_page_that_is_read_before_a_stop_has_been_copied_hides_no_member(unswept, board):
    world, owner = unswept, unswept.owner
    await owner.cancel_group("g")
    paid = await world.intent(groups=["g"])
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    async with open_store(world.deployment.redis.url, watched=True) as store:
        # Someone is still paging through the first stop's receipt as a second stop is made.
        fence = await groups.decide(store, system(world.tenant), ChangeGroup(_group("g"), Action.CANCEL))
        await owner._call(ReadGroupReceipt(_group("g"), "0."))
        await groups.spread(store, world.tenant, fence)
    receipt = await owner.group_receipt("g")
    assert (receipt.counts["committed"], receipt.created_since) == (1, 0)
