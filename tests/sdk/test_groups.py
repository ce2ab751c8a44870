"""Stopping a group or a tenant is a handful of writes, and each member is fenced as if stopped by itself."""

import asyncio
import contextlib

import pytest

import rescind
from rescind_controlplane.devtools.local.proxy import events
from rescind_fence.model.groups import Action, ChangeGroup, Kind, Selector
from rescind_fence.records import groups as records
from rescind_fence.rules import groups as rules
from rescind_fence.store.store import open_store
from rescind_fence.transactions.context import RequestContext
from tests.support.harness import PATIENCE, answers, calls, news, perform, states, until
from tests.support.shop import charge_effect, unreachable


@pytest.fixture
async def unswept(own, worlds):
    """A world with no reconciler, so that nothing can be owed to its having visited the members."""
    own.start_plane("--role", "gate")
    return await worlds(own)


@pytest.mark.parametrize("via", ["event", "heartbeat", "gate"])
@pytest.mark.parametrize("group", ["checkout", rescind.WHOLE_TENANT], ids=["group", "tenant"])
async def test_a_members_run_is_stopped_the_same_whichever_way_it_hears(unswept, bank, group, via):
    world, wire = unswept, await unswept.proxy()
    intent = await world.intent(groups=["eu", "checkout"])
    run, stopped = await world.idle_run(await world.connect(via=wire), intent, scope="payment")

    with wire.trap({"event": answers('"missed":[['), "heartbeat": events, "gate": news}[via]):
        await world.owner.cancel_group(group, reason="incident")
        if via == "gate":
            with pytest.raises(rescind.Revoked):
                await run.perform(charge_effect(bank.port)(intent, 500), key="pay")
        stop = await stopped

    assert (stop.kind, stop.actor, stop.reason, run.token.via) == ("cancelled", "ana", "incident", via)
    assert stop.cause.group == ("checkout" if group == "checkout" else "")
    assert bank.paid(intent) == []
    receipt = await world.receipt_when(intent, lambda receipt: receipt.runs.stopped)
    assert (receipt.cause.epoch, receipt.cause.at, receipt.runs.total) == (2, stop.cause.at, 1)
    [learned] = await world.events(intent, "run_learned")
    assert learned.details["revocation"] == 2


async def test_a_group_cancel_spares_other_groups_and_intents_created_later(world, bank):
    member, other = await world.intent(groups=["a"]), await world.intent(groups=["a.b", "*"])
    worker, charge = await world.connect(), charge_effect(bank.port)
    beside, _ = await world.idle_run(worker, other)
    await world.owner.cancel_group("a")
    later = await world.intent(groups=["a"])

    await beside.perform(charge(other, 1), key="pay")
    await perform(worker, later, charge(later, 2), "pay")
    assert [(await world.owner.get(i)).status for i in (member, other, later)] == [
        "cancelled",
        "active",
        "active",
    ]
    assert (await world.owner.group_receipt("a")).outcomes == {"cancelled_before_execution": 1}

    await world.owner.reopen(member, expected_version=2)
    await perform(worker, member, charge(member, 3), "pay", version=3)
    assert bank.paid(other) + bank.paid(later) + bank.paid(member) == [1, 2, 3]


async def test_a_member_that_nothing_has_visited_cannot_be_changed_or_run_as_if_it_were_live(unswept):
    owner, worker = unswept.owner, await unswept.connect()
    intents = [await unswept.intent(groups=["g"]) for _ in range(4)]
    await owner.cancel_group("g")

    with pytest.raises(rescind.Conflict):
        await owner.supersede(intents[0], "Escape", expected_version=1)
    with pytest.raises(rescind.Conflict, match="with its group 'g'"):
        await owner.complete(intents[1])
    with pytest.raises(rescind.Revoked, match="with its group 'g'"):
        await worker.run(intents[2], version=1).__aenter__()
    assert [event.kind for event in await owner.history(intents[3])] == ["created", "cancel_requested"]


async def test_a_paused_group_holds_later_intents_too_and_a_resume_leaves_their_own_pauses(unswept, bank):
    world, owner, worker, charge = unswept, unswept.owner, await unswept.connect(), charge_effect(bank.port)
    running, paused, untouched = [await world.intent(groups=["g"]) for _ in range(3)]
    old, stopped = await world.idle_run(worker, running)
    await owner.pause(paused)
    first = await owner.pause_group("g")
    later = await owner.create("Later", groups=["g"])

    assert ((await stopped).kind, later.status) == ("paused", "paused")
    with pytest.raises(rescind.Revoked, match="paused with its group"):
        await perform(worker, later.id, charge(later.id, 1), "pay")
    with pytest.raises(rescind.Conflict, match="paused with its group 'g'"):
        await owner.resume(running)
    await owner.pause_group("g")
    with pytest.raises(rescind.Conflict, match="stays paused"):
        await owner.resume_group("g", pause=first.generation)
    assert [fence.selector.name for fence in await owner.holds()] == ["g"]

    await owner.resume_group("g")
    for intent in (running, untouched, later.id):
        await perform(worker, intent, charge(intent, 1), "pay")
    with pytest.raises(rescind.Revoked):
        await old.perform(charge(running, 2), key="other")
    assert ((await owner.get(paused)).status, (await owner.holds()).items) == ("paused", [])
    assert [event.action for event in (await owner.group("g")).history] == ["pause", "pause", "resume"]


async def test_a_late_group_event_stops_no_run_that_opened_after_it(world):
    wire, intent = await world.proxy(), await world.intent(groups=["g"])
    worker = await world.connect(via=wire)
    with wire.trap(events) as late:
        await world.owner.pause_group("g")
        await world.owner.resume_group("g")
        run, _ = await world.idle_run(worker, intent)
        # The intent's own events may be trapped ahead of it.
        pauses = await until(lambda: [each for each in late.caught if each.subject.endswith(".groups")])
        pauses[0].deliver()

    await run.check()
    assert not run.token.revoked


async def test_a_group_cancel_cut_off_half_way_is_finished_and_no_member_escapes_by_being_superseded(
    own, unswept
):
    owner = unswept.owner
    intents = [await unswept.intent(groups=["g"]) for _ in range(48)]
    # What a replica leaves behind if it dies after copying the stop to half of the partitions.
    async with open_store(own.redis.url) as store:
        origin, request = (
            RequestContext(owner.principal, "0" * 24, 0, ""),
            ChangeGroup(Selector(Kind.GROUP, "g"), Action.CANCEL),
        )
        plan = rules.change(store.home, origin, request, (None, 0), store.now())
        assert await store.commit(store.home, plan.txn)
        for partition in store.partitions[:8]:
            assert await store.commit(
                partition, records.copy(partition, unswept.tenant, plan.answer, store.now())
            )

    tries = await asyncio.gather(
        *(owner.supersede(i, "Escape", expected_version=1) for i in intents), return_exceptions=True
    )
    assert {type(result) for result in tries} == {rescind.Intent, rescind.Conflict}
    await asyncio.to_thread(own.start_plane, "--role", "reconciler")

    async def finished():
        return (await owner.group("g")).reached == len(intents)

    await until(finished)
    assert {intent.status for intent in await owner.list(limit=100)} == {"cancelled"}


async def test_the_fence_is_the_same_writes_for_a_group_of_many_as_for_a_group_of_one(own, unswept):
    costs = []
    for group, size in (("one", 1), ("many", 300)):
        await asyncio.gather(*(unswept.intent(groups=[group]) for _ in range(size)))
        with own.recording() as commands:
            await unswept.owner.cancel_group(group)
        costs.append(sorted(commands))
    assert costs[0] == costs[1] != []


async def test_a_frozen_members_payment_is_sealed_though_nobody_asks_about_that_member(world, bank):
    intent, looks = await world.intent(groups=["g"]), []
    await world.connect(effects=[charge_effect(bank.port, looking=lambda: looks.append(1))])
    agent = await world.agent(bank=bank.port, intent=intent, wait_at="before", timeout=3600)
    await agent.reaches("waiting")
    agent.freeze()

    await world.owner.cancel_group("g")
    await until(lambda: looks)

    assert states(await world.owner.receipt(intent, wait=PATIENCE)) == [("pay", "not_committed", "sealed")]
    agent.go_on()
    agent.thaw()
    await agent.reaches("done:")
    assert bank.paid(intent) == []


async def test_a_payment_that_lands_after_a_group_cancel_must_be_acknowledged_like_any_other(unswept, bank):
    world, wire, intent = unswept, await unswept.proxy(), await unswept.intent(groups=["g"])
    worker, charge = await world.connect(via=wire), charge_effect(bank.port)
    run, _ = await world.idle_run(worker, intent)
    with wire.trap(news):
        with wire.trap(calls("operation.report")) as slow:
            paying = world.spawn(run.perform(charge(intent, 500), key="old"))
            await slow.first()
            await world.owner.cancel_group("g")
        await paying

    await world.owner.reopen(intent, "Pay 450", expected_version=2)
    with pytest.raises(rescind.Refused, match="predecessor_committed"):
        await perform(worker, intent, charge(intent, 450), "new", version=3)


async def test_nothing_is_admitted_after_a_group_cancel_has_returned(world):
    worker, started = await world.connect(), []
    step = rescind.effect(name="step")(lambda op: started.append(op.intent))
    intents = [await world.intent(groups=["g"]) for _ in range(24)]

    async def work(intent):
        with contextlib.suppress(rescind.Revoked):
            async with worker.run(intent, version=1) as run:
                for number in range(10_000):
                    await run.perform(step(), key=f"{number}")

    working = asyncio.gather(*map(work, intents))
    await until(lambda: set(started) == set(intents))
    await world.owner.cancel_group("g")
    in_the_ledger = {(op.intent, op.key) for op in await world.owner.search_operations(limit=1000)}
    await working

    assert {(op.intent, op.key) for op in await world.owner.search_operations(limit=1000)} == in_the_ledger
    receipt = await world.owner.group_receipt("g")
    assert (receipt.counts["committed"], receipt.runs.total) == (len(started), len(intents))


async def test_a_dry_run_and_a_group_receipt_count_every_member(world, bank):
    owner, worker = world.owner, await world.connect()
    paid, unknown, running, ended, *_ = await asyncio.gather(
        *(world.intent(groups=["g"]) for _ in range(230))
    )
    await perform(worker, paid, charge_effect(bank.port)(paid, 500), "pay")
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker,
            unknown,
            charge_effect(bank.port, name="other", checks=None, before=unreachable)(unknown, 5),
            "pay",
        )
    run, stopped = await world.idle_run(worker, running)
    await owner.cancel(ended)

    assert await owner.preview_group("g") == rescind.Impact(229, 1, 1, 0, 1, 1)
    assert await owner.preview(running, scope="unused") == rescind.Impact(intents=1)
    await run.check()

    await owner.cancel_group("g")
    await stopped
    receipt = await owner.group_receipt("g")
    assert receipt.already_ended == 1
    assert receipt.outcomes == {
        "cancelled_before_execution": 227,
        "committed_before_cancel": 1,
        "reconciliation_required": 1,
    }
    assert receipt.notable == [(unknown, "reconciliation_required"), (paid, "committed_before_cancel")]
    assert (receipt.settled, receipt.certain, receipt.needs_person) == (False, False, 1)
    assert receipt.summary.startswith("1 operation took effect. The outcome of 1 operation is unknown")


async def test_stops_in_quick_succession_all_finish_their_clean_up(world):
    groups = [f"g{number}" for number in range(8)]
    await asyncio.gather(*(world.intent(groups=groups) for _ in range(30)))
    for group in groups:
        await world.owner.pause_group(group)
        await world.owner.cancel_group(group)

    async def all_reached():
        return [(await world.owner.group(group)).reached for group in groups] == [30] * 8

    await until(all_reached)


@pytest.mark.parametrize(
    "look", [lambda owner: owner.group("g"), lambda owner: owner.holds()], ids=["group", "holds"]
)
async def test_a_stop_that_was_cut_off_is_in_force_by_the_time_it_is_shown(own, unswept, look):
    intent = await unswept.intent(groups=["g"])
    async with open_store(own.redis.url) as store:
        request = ChangeGroup(Selector(Kind.GROUP, "g"), Action.PAUSE)
        plan = rules.change(
            store.home,
            RequestContext(unswept.owner.principal, "0" * 24, 0, ""),
            request,
            (None, 0),
            store.now(),
        )
        assert await store.commit(store.home, plan.txn)
    assert (await unswept.owner.get(intent)).status == "active"

    await look(unswept.owner)
    assert (await unswept.owner.get(intent)).status == "paused"


async def test_a_run_that_completed_its_intent_is_not_told_that_it_was_cancelled(world):
    intent, other, worker = (
        await world.intent(groups=["g"]),
        await world.intent(groups=["g"]),
        await world.connect(),
    )
    _, stopped = await world.idle_run(worker, other)
    async with worker.run(intent, version=1) as run:
        await run.complete("paid")
        await world.owner.cancel_group("g")
        await stopped

    receipt = await world.owner.group_receipt("g")
    assert receipt.summary.endswith(
        "It covers 1 intent, and leaves out 1 that had already ended with no effect."
    )
