import asyncio
import dataclasses
import datetime
import threading

import pytest

import rescind
from tests.support.harness import PATIENCE, answers, attempts, news, perform, states, until
from tests.support.shop import charge_effect, unreachable


async def refusal_of(work):
    with pytest.raises(rescind.Refused) as refused:
        await work
    return refused.value.decision


async def test_a_key_commits_once_across_workers_and_versions(world, bank):
    intent, sent = await world.intent(), []
    charge = charge_effect(bank.port, before=lambda: sent.append(1))
    workers = [await world.connect() for _ in range(4)]

    results = await asyncio.gather(*(perform(w, intent, charge(intent, 500), "pay") for w in workers * 4))
    await world.owner.supersede(intent, "Pay, and say thanks", expected_version=1)
    results.append(await perform(workers[0], intent, charge(order=intent, cents=500), "pay", version=2))

    assert set(results) == {f"payment-{bank.payments(intent)[0].id}"}
    assert sent == [1]
    decision = await refusal_of(perform(workers[0], intent, charge(intent, 450), "pay", version=2))
    assert (decision.reason_code, decision.required_next_action) == ("key_conflict", "use_another_key")


async def test_an_attempt_that_certainly_failed_frees_its_key_for_any_arguments(world):
    intent, worker, seen = await world.intent(), await world.connect(), []

    @rescind.effect(key=lambda cents: "pay")
    async def pay(op, cents):
        seen.append(op)
        if cents > 450:
            raise rescind.NotCommitted("over the limit")
        return cents

    for _ in range(2):
        with pytest.raises(rescind.NotCommitted, match="over the limit"):
            await perform(worker, intent, pay(500), None)
    assert await perform(worker, intent, pay(450), None) == 450
    assert await perform(worker, await world.intent(), pay(450), None) == 450
    await perform(worker, await world.intent(), pay(450), None, idempotency_key="spans-intents")

    assert [(op.key, op.attempt) for op in seen[:3]] == [("pay", 1), ("pay", 2), ("pay", 3)]
    keys = [op.idempotency_key for op in seen]
    assert (keys[0], len(set(keys)), keys[4]) == (keys[1], 4, "spans-intents")


async def test_an_ambiguous_operation_is_never_retried_blindly(world, bank):
    intent, worker, sent = await world.intent(), await world.connect(), []
    charge = charge_effect(bank.port, checks=None, lose_reply=True, before=lambda: sent.append(1))
    for _ in range(2):
        with pytest.raises(rescind.Ambiguous):
            await perform(worker, intent, charge(intent, 500), "pay")
    assert (await refusal_of(perform(worker, intent, charge(intent, 450), "pay"))).keys == ("pay",)
    assert sent == [1]

    await world.owner.resolve(intent, "pay", "committed", reason="it is on the statement", result="payment-7")
    assert await perform(worker, intent, charge(intent, 500), "pay") == "payment-7"


async def test_a_retry_waits_for_the_seal_and_then_goes_ahead(world, bank):
    intent, worker, faults = await world.intent(), await world.connect(), [unreachable]
    charge = charge_effect(bank.port, before=lambda: faults and faults.pop()())
    with pytest.raises(rescind.Ambiguous) as raised:
        await perform(worker, intent, charge(intent, 500), "pay")
    assert isinstance(raised.value.__cause__, ConnectionError)

    await perform(worker, intent, charge(intent, 500), "pay")
    operation = await world.owner.operation(intent, "pay")
    assert attempts(operation) == [("not_committed", "sealed"), ("committed", "reported")]
    assert ([attempt.number for attempt in operation.attempts], bank.paid(intent)) == ([1, 2], [500])


@pytest.mark.parametrize("declared", [None, "idempotent", "trust_probe"])
async def test_not_found_frees_a_retry_only_if_the_author_said_that_it_may(world, bank, declared):
    intent, worker = await world.intent(), await world.connect()
    options = {"checks": "probe"} | ({declared: True} if declared else {})
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker,
            intent,
            charge_effect(bank.port, before=unreachable, timeout=0.3, **options)(intent, 500),
            "pay",
        )
    await world.reaches(intent, "pay", "not_found")

    retry = perform(worker, intent, charge_effect(bank.port, **options)(intent, 500), "pay")
    if declared:
        await retry
    else:
        with pytest.raises(rescind.Ambiguous, match="not_found"):
            await retry
    assert bank.paid(intent) == ([500] if declared else [])


async def test_an_async_effect_is_cancelled_at_its_timeout_and_counts_as_ambiguous(world):
    intent, worker, ended = await world.intent(), await world.connect(), asyncio.Event()

    @rescind.effect(timeout=0.1)
    async def hang(op):
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    with pytest.raises(rescind.Ambiguous, match=r"did not finish within 0\.1 s"):
        await perform(worker, intent, hang(), "k")
    await ended.wait()
    assert (await world.owner.operation(intent, "k")).state == "ambiguous"


async def test_a_thread_that_outlasts_its_timeout_is_still_recorded(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker,
            intent,
            charge_effect(bank.port, checks=None, before=hold, timeout=0.1)(intent, 500),
            "pay",
        )

    hold.release()
    assert (await world.reaches(intent, "pay", "committed")).evidence == "reported"


async def test_native_cancellation_of_the_caller_reaches_neither_the_effect_nor_its_report(world):
    intent, worker = await world.intent(), await world.connect()
    started, finish = asyncio.Event(), asyncio.Event()

    @rescind.effect
    async def slow(op):
        started.set()
        await finish.wait()
        return "done"

    caller = world.spawn(perform(worker, intent, slow(), "k"))
    await started.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert caller.cancelled()
    assert not await world.events(intent, "run_ended")

    finish.set()
    await until(lambda: world.events(intent, "run_ended"))
    assert (await world.owner.operation(intent, "k")).result == "done"


async def test_the_token_is_looked_at_once_more_between_admission_and_the_call(world, bank):
    wire, intent = await world.proxy(), await world.intent()
    run, _ = await world.idle_run(await world.connect(via=wire), intent)

    with wire.trap(answers("idempotency_key")) as slow:
        paying = world.spawn(run.perform(charge_effect(bank.port, checks=None)(intent, 500), key="pay"))
        admission = await slow.first()
        await world.owner.cancel(intent)
        await run.token.wait()
        admission.deliver()

    with pytest.raises(rescind.Revoked) as stop:
        await paying
    assert (stop.value.unresolved, bank.paid(intent)) == ((), [])
    assert states(await world.owner.receipt(intent, wait=PATIENCE)) == [("pay", "not_committed", "reported")]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "result", ["x" * 300_000, object(), nested(100), "\ud800"], ids=["huge", "object", "deep", "surrogate"]
)
async def test_a_result_that_cannot_be_stored_never_loses_the_commit(world, result):
    intent, worker, called = await world.intent(), await world.connect(), []

    @rescind.effect
    async def make(op):
        called.append(1)
        return result

    assert await perform(worker, intent, make(), "k") is result
    with pytest.raises(rescind.ResultLost, match="'k' has committed, but the result"):
        await perform(worker, intent, make(), "k")
    assert (states(await world.owner.cancel(intent)), called) == ([("k", "committed", "reported")], [1])


@dataclasses.dataclass
class Booking:
    day: datetime.date
    guests: set[str]


async def test_arguments_and_results_come_back_as_the_types_that_were_declared(world):
    intent, worker, probed = await world.intent(), await world.connect(), []
    booking = Booking(datetime.date(2030, 1, 2), {"ana", "ben"})

    @rescind.effect
    def book(op, wanted: Booking, *days: datetime.date, note: str = "none") -> Booking:
        assert threading.current_thread() is not threading.main_thread()
        raise TimeoutError

    @book.probe
    async def find(op, wanted, *days, note):
        probed.append((wanted, days, note))
        return rescind.Committed(wanted)

    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, book(booking, booking.day), "k")
    assert await perform(worker, intent, book(booking, booking.day), "k") == booking
    assert probed[0] == (booking, (booking.day,), "none")


async def test_levels_decide_how_far_an_effect_is_checked(world):
    wire, intent = await world.proxy(), await world.intent(ceiling="minor")
    run, _ = await world.idle_run(await world.connect(via=wire), intent)

    def at(level):
        return rescind.effect(name=level, authority=level)(lambda op: level)()

    assert [await run.perform(at(level), key=level) for level in ("observe", "propose", "minor")]
    assert [op.key for op in await world.owner.operations(intent)] == ["minor"]
    decision = await refusal_of(run.perform(at("bounded"), key="b"))
    assert (decision.reason_code, decision.expected, decision.current) == (
        "above_ceiling",
        "bounded",
        "minor",
    )
    decision = await refusal_of(
        perform(await world.connect(), await world.intent(), at("privileged"), "p", wait=0)
    )
    assert decision.reason_code == "approval_required"

    with wire.trap(news):
        await world.owner.cancel(intent)
        assert await run.perform(at("observe")) == "observe"
        for level in ("propose", "observe"):
            with pytest.raises(rescind.Revoked):
                await run.perform(at(level))


async def test_replaces_holds_an_operation_back_for_the_one_that_it_names(world, bank, hold):
    intent, worker, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    old = world.spawn(perform(worker, intent, charge_effect(bank.port, before=hold)(intent, 500), "old"))
    await until(lambda: hold.arrivals)

    decision = await refusal_of(perform(worker, intent, charge(intent, 450), "new", replaces=["old"], wait=0))
    assert (decision.reason_code, decision.retryable) == ("predecessor_unresolved", True)
    hold.release()
    await old
    decision = await refusal_of(perform(worker, intent, charge(intent, 450), "new", replaces=["old"]))
    assert decision.reason_code == "predecessor_committed"
    await perform(worker, intent, charge(intent, 450), "new", replaces=["old"], after=["old"])
    assert bank.paid(intent) == [500, 450]


async def lands_after(world, bank, hold, worker, intent, change):
    old = world.spawn(
        perform(worker, intent, charge_effect(bank.port, checks=None, before=hold)(intent, 500), "old")
    )
    await until(lambda: hold.arrivals)
    await change
    hold.release()
    with pytest.raises(rescind.Revoked):
        await old


async def test_an_acknowledgement_from_a_narrower_scope_does_not_speak_for_its_siblings(world, bank, hold):
    intent, worker, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    await lands_after(
        world, bank, hold, worker, intent, world.owner.supersede(intent, "450", expected_version=1)
    )

    async with worker.run(intent, version=2, scope="email") as run:
        await run.perform(charge(intent, 1), key="first", after=["old"])
        await run.perform(charge(intent, 2), key="second")
    decision = await refusal_of(
        perform(worker, intent, charge(intent, 450), "new", version=2, scope="payment")
    )
    assert (decision.reason_code, bank.paid(intent)) == ("predecessor_committed", [500, 1, 2])


async def test_a_step_that_finished_during_a_pause_needs_no_acknowledgement(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    await lands_after(world, bank, hold, worker, intent, world.owner.pause(intent))
    await world.owner.resume(intent)

    await perform(worker, intent, charge_effect(bank.port)(intent, 20), "tip")
    assert bank.paid(intent) == [500, 20]


async def test_a_person_can_strengthen_evidence_and_never_weaken_it(world, bank, hold):
    owner, intent, worker = world.owner, await world.intent(), await world.connect()
    charge = charge_effect(bank.port, before=hold)
    paying = world.spawn(perform(worker, intent, charge(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    with pytest.raises(rescind.Conflict, match="still in flight"):
        await owner.resolve(intent, "pay", "not_committed", reason="looked too early")
    hold.release()
    await paying

    with pytest.raises(rescind.Conflict, match="never weakens"):
        await owner.resolve(intent, "pay", "not_committed", reason="cannot find it")
    with pytest.raises(rescind.Conflict, match="stands on attempt 1"):
        await owner.resolve(intent, "pay", "compensated", reason="refunded", attempt=2)
    assert (
        await owner.resolve(intent, "pay", "compensated", reason="refunded by hand")
    ).evidence == "attested"
    assert (
        await refusal_of(perform(worker, intent, charge(intent, 500), "pay"))
    ).reason_code == "key_compensated"
    assert (await owner.cancel(intent)).outcome == "committed_before_cancel"


async def test_a_late_report_overturns_a_person_who_said_that_it_did_not_happen(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker,
            intent,
            charge_effect(bank.port, checks=None, before=hold, timeout=0.1)(intent, 500),
            "pay",
        )
    await world.owner.resolve(intent, "pay", "not_committed", reason="not on the statement")

    hold.release()
    await world.reaches(intent, "pay", "committed")
    assert len(await world.events(intent, "receipt_corrected")) == 1


async def test_a_large_receipt_is_counted_whole_and_paged_with_what_changed_the_world_first(world):
    intent, worker = await world.intent(), await world.connect()

    @rescind.effect(reversibility="reversible")
    async def touch(op, number):
        if number % 3:
            raise rescind.NotCommitted

    async with worker.run(intent, version=1) as run:
        await asyncio.gather(*(run.perform(touch(n), key=f"{n}") for n in range(180)), return_exceptions=True)
    receipt = await world.owner.cancel(intent)

    assert receipt.outcome == "cancelled_after_partial_work"
    assert {state: count for state, count in receipt.counts.items() if count} == {
        "committed": 60,
        "not_committed": 120,
    }
    assert receipt.summary.startswith(
        "60 operations took effect: touch '0', touch '102', touch '105' and 57 more."
    )
    listed, cursor = list(receipt.operations), receipt.cursor
    while cursor:
        page = await world.owner.operations(intent, epoch=receipt.cause.epoch, cursor=cursor, limit=40)
        listed, cursor = [*listed, *page], page.cursor
    assert [op.state for op in listed] == ["committed"] * 60 + ["not_committed"] * 120
    assert len({op.key for op in listed}) == 180


async def test_an_effect_that_forgot_to_await_is_finished_before_it_is_recorded(world):
    intent, paid = await world.intent(), []

    async def bank_call():
        paid.append(500)
        return {12: "receipt"}

    @rescind.effect
    async def forgetful(op) -> dict[int, str]:
        return bank_call()

    worker = await world.connect()
    assert [await perform(worker, intent, forgetful(), "k") for _ in range(2)] == [{12: "receipt"}] * 2
    assert paid == [500]


@pytest.mark.parametrize(
    "returned",
    [
        rescind.NotCommitted("no"),
        rescind.NotCommitted,
        rescind.Absent(),
        rescind.effect(lambda op: 0)(),
        (n for n in ()),
    ],
    ids=["exception", "class", "absent", "call", "generator"],
)
async def test_a_value_returned_by_mistake_is_not_taken_for_a_commit(world, returned):
    intent = await world.intent()
    with pytest.raises(rescind.Ambiguous, match="the effect returned"):
        await perform(await world.connect(), intent, rescind.effect(lambda op: returned)(), "k")
    assert states(await world.owner.cancel(intent)) == [("k", "ambiguous", None)]


async def test_replacing_a_key_that_was_never_used_goes_ahead_and_is_noted(world, bank):
    intent = await world.intent()
    await perform(
        await world.connect(), intent, charge_effect(bank.port)(intent, 450), "new", replaces=["olb"]
    )
    [admitted] = await world.events(intent, "admitted")
    assert (admitted.details["replaces_nothing"], bank.paid(intent)) == (["olb"], [450])
