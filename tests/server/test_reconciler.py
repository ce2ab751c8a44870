import asyncio
import contextlib

import pytest

import rescind
from tests.support.harness import PATIENCE, perform, states, until
from tests.support.shop import charge_effect, unreachable


class Cluster:
    """A target whose work goes on after the call that starts it."""

    def __init__(self, when_aborted=rescind.Partial("3 of 10 pods")):  # noqa: B008
        self.finding, self.calls = rescind.Pending(), []

        @rescind.effect(reversibility="irreversible")
        async def roll_out(op, build: str):
            return rescind.Pending({"rollout": 7})

        @roll_out.probe
        async def progress(op, build):
            self.calls.append(("probe", op.handle))
            return self.finding

        @roll_out.abort
        async def halt(op, build):
            self.calls.append(("abort", op.handle))
            self.finding = when_aborted

        self.roll_out = roll_out


async def test_a_pending_operation_stays_open_and_is_probed_to_its_end(world):
    intent, worker, cluster = await world.intent(), await world.connect(), Cluster()
    assert await perform(worker, intent, cluster.roll_out("v1"), "deploy") == rescind.Pending({"rollout": 7})
    await until(lambda: len(cluster.calls) > 1)
    assert (await world.owner.operation(intent, "deploy")).state == "in_flight"

    cluster.finding = rescind.Committed("all 10 pods")
    assert await perform(worker, intent, cluster.roll_out("v1"), "deploy") == "all 10 pods"
    assert all(call == ("probe", {"rollout": 7}) for call in cluster.calls)


async def test_a_cancel_aborts_a_pending_operation_and_a_pause_does_not(world):
    intent, worker, cluster = await world.intent(), await world.connect(), Cluster()
    await perform(worker, intent, cluster.roll_out("v1"), "deploy")
    await world.owner.pause(intent)
    await world.receipt_when(intent, lambda receipt: receipt.operations[0].open_when_revoked)
    looks = len(cluster.calls)
    await until(lambda: len(cluster.calls) > looks + 1)
    assert cluster.finding == rescind.Pending()

    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.needs_person)
    assert ("abort", {"rollout": 7}) in cluster.calls
    assert (receipt.outcome, states(receipt)) == (
        "reconciliation_required",
        [("deploy", "partial", "probed")],
    )
    assert receipt.operations[0].detail == "3 of 10 pods"
    assert (await world.owner.get(intent)).status == "partially_committed"

    await world.owner.resolve(intent, "deploy", "compensated", reason="rolled the 3 pods back")
    assert (await world.owner.get(intent)).status == "cancelled"


async def test_a_pending_operation_that_nothing_can_check_goes_to_a_person_once_cancelled(world):
    intent, worker = await world.intent(), await world.connect()
    await perform(worker, intent, rescind.effect(name="start")(lambda op: rescind.Pending("job-1"))(), "job")

    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.needs_person)
    assert states(receipt) == [("job", "ambiguous", None)]


async def test_a_failing_or_senseless_check_proves_nothing_and_is_tried_again(world):
    intent, worker = await world.intent(), await world.connect()
    script = [ConnectionError("down"), None, False, rescind.Unknown("busy"), rescind.Committed("at last")]

    @rescind.effect
    async def send(op):
        raise ConnectionError

    @send.seal
    async def seal(op):
        if isinstance(answer := script.pop(0) if script[1:] else script[0], Exception):
            raise answer
        return answer

    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, send(), "k")
    assert await perform(worker, intent, send(), "k") == "at last"
    assert [event.details["state"] for event in await world.events(intent, "examined")] == ["committed"]


async def test_a_probe_that_finds_nothing_is_not_believed_while_the_target_may_still_be_settling(world, bank):
    intent, worker, looks = await world.intent(), await world.connect(), []
    charge = charge_effect(
        bank.port,
        checks="probe",
        before=unreachable,
        looking=lambda: looks.append(1),
        timeout=0.2,
        settles_within=3600,
    )
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, charge(intent, 500), "pay")

    await until(lambda: len(looks) > 4)
    assert states(await world.owner.cancel(intent)) == [("pay", "ambiguous", None)]


async def test_a_late_landing_that_nobody_reports_is_found_by_looking_again(world):
    intent, worker, landed = await world.intent(), await world.connect(), []
    send = rescind.effect(name="send", timeout=0.2)(lambda op: unreachable())
    send.probe(lambda op: rescind.Committed() if landed else rescind.Absent())
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, send(), "k")
    assert (await world.owner.cancel(intent, wait=PATIENCE)).outcome == "no_effect_found"

    landed.append(True)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.certain)
    assert states(receipt) == [("k", "committed", "probed")]


async def test_a_case_goes_to_a_person_when_patience_runs_out(own, worlds, bank):
    own.start_plane("--patience", "0.5")
    world = await worlds(own)
    intent, charge = await world.intent(), charge_effect(bank.port, lose_reply=True, looking=unreachable)
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, charge(intent, 500), "pay")

    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.outcome == "reconciliation_required")
    assert "the bank is unreachable" in receipt.summary


async def test_the_queue_is_durable_ordered_by_consequence_and_worked_at_a_bounded_rate(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    worker, order, at_once = await world.connect(), [], {"now": 0, "most": 0}

    def declare(reversibility, level):
        @rescind.effect(name=f"{reversibility} {level}", reversibility=reversibility, authority=level)
        async def act(op):
            raise ConnectionError

        @act.seal
        async def seal(op):
            order.append(act.name)
            at_once["now"] += 1
            at_once["most"] = max(at_once.values())
            await asyncio.sleep(0.05)
            at_once["now"] -= 1
            return rescind.Absent()

        return act

    by_consequence = [
        declare("irreversible", "consequential"),
        declare("irreversible", "minor"),
        declare("unknown", "consequential"),
        declare("compensatable", "consequential"),
        declare("reversible", "consequential"),
    ]
    intents = []
    for effect in by_consequence[::-1] * 6:
        intents.append(intent := await world.intent())
        with contextlib.suppress(rescind.Ambiguous):
            await perform(worker, intent, effect(), "k")
    await worker._session.responder.offer()

    await asyncio.to_thread(own.start_plane, "--role", "reconciler", "--concurrency", "3", "--ageing", "3600")
    for intent in intents:
        await world.reaches(intent, "k", "not_committed")

    assert at_once["most"] <= 3
    # Three are under way together, so any may be overtaken by two that were taken up with it.
    names = [effect.name for effect in by_consequence]
    for position, name in enumerate(order):
        assert sum(names.index(later) < names.index(name) for later in order[position:]) <= 2


async def test_a_look_that_died_with_its_reconciler_is_taken_up_by_the_next(own, worlds, bank):
    own.start_plane("--role", "gate")
    doomed = own.start_plane("--role", "reconciler", "--answer-within", "1")
    world = await worlds(own)
    intent, looks = await world.intent(), []

    def looking():
        if not looks:
            doomed.process.kill()
        looks.append(1)

    with pytest.raises(rescind.Ambiguous):
        await perform(
            await world.connect(),
            intent,
            charge_effect(bank.port, lose_reply=True, looking=looking)(intent, 5),
            "pay",
        )
    await until(lambda: looks)
    await asyncio.to_thread(own.start_plane, "--role", "reconciler")

    await world.reaches(intent, "pay", "committed")
    assert len(looks) == 2


async def test_new_work_waits_for_its_predecessors_and_nothing_else_with_no_reconciler_running(
    own, worlds, bank
):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    intent, worker, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker, intent, charge_effect(bank.port, before=unreachable)(intent, 500), "old", scope="a/b"
        )
    await world.owner.supersede(intent, "Pay 450", expected_version=1)

    for scope in ("", "a", "a/b", "a/b/c"):
        with pytest.raises(rescind.Refused, match="predecessor_unresolved"):
            await perform(worker, intent, charge(intent, 450), "new", version=2, scope=scope, wait=0)
    await perform(worker, intent, charge(intent, 1), "beside", version=2, scope="a/bc", wait=0)
    assert bank.paid(intent) == [1]


async def leave_ambiguous(world, worker, effect, count):
    async def one():
        intent = await world.intent()
        with contextlib.suppress(rescind.Ambiguous):
            await perform(worker, intent, effect(), "k")

    await asyncio.gather(*(one() for _ in range(count)))
    await worker._session.responder.offer()


async def none_left(world, effect):
    async def settled():
        return not await world.owner.search_operations(effect=effect.name, state="ambiguous")

    await until(settled)


async def test_a_targets_limits_hold_across_replicas(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    worker, under_way, seen = await world.connect(), [], []

    async def seal(op):
        under_way.append(op)
        seen.append(len(under_way))
        await asyncio.sleep(0.03)
        under_way.pop()
        return rescind.Absent()

    effects = [
        rescind.effect(name=name, target="bank")(lambda op: unreachable()) for name in ("pay", "refund")
    ]
    for effect in effects:
        effect.seal(seal)
        await leave_ambiguous(world, worker, effect, 40)
    flags = "--role", "reconciler", "--limit", "bank=3/40"
    await asyncio.gather(*(asyncio.to_thread(own.start_plane, *flags) for _ in range(3)))

    for effect in effects:
        await none_left(world, effect)
    assert max(seen) <= 3
    assert len(seen) >= 80
    # With the backlog gone, nothing of its queues is left to poll, and the charge is given up.
    await until(lambda: not own.db.keys("*:lanes") + own.db.keys("*:inquiries:*") + own.db.keys("*:charge:*"))


async def test_a_target_that_hangs_holds_up_neither_another_target_nor_another_tenant(own, worlds):
    own.start_plane("--role", "gate")
    crowded, quiet = await worlds(own), await worlds(own)
    hanging = []

    def declare(name, target, seal):
        effect = rescind.effect(
            name=name, target=target, reversibility="irreversible" if name == "stuck" else "reversible"
        )(lambda op: unreachable())
        effect.seal(seal)
        return effect

    async def hang(op):
        hanging.append(op)
        await asyncio.Event().wait()

    worker, other_worker = await crowded.connect(), await quiet.connect()
    await leave_ambiguous(crowded, worker, declare("stuck", "bank", hang), 50)
    await asyncio.to_thread(
        own.start_plane,
        "--role",
        "reconciler",
        "--concurrency",
        "6",
        "--limit",
        "4/100",
        "--answer-within",
        "3600",
    )
    await until(lambda: len(hanging) == 4)

    for world, client, target in ((crowded, worker, "mail"), (quiet, other_worker, "bank")):
        await leave_ambiguous(
            world, client, effect := declare("sound", target, lambda op: rescind.Absent()), 10
        )
        await none_left(world, effect)
    assert len(hanging) == 4
