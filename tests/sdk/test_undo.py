import pytest

import rescind
from tests.support.harness import calls, perform, refusal, until
from tests.support.shop import charge_effect


def remedies(report):
    return {op.key: op.remedy for op in report.operations}


async def test_many_operations_are_undone_once_each_in_reverse_order_across_versions(world, board):
    intent, agent, book = await world.intent(), await world.connect(), board.effect("book", undo="unbook")
    for version, numbers in ((1, range(40)), (2, range(40, 70))):
        async with agent.run(intent, version=version) as run:
            for n in numbers:
                await run.perform(book(n), key=f"k{n}")
        await world.owner.amend(intent, expected_version=version, objective="Next")
    await perform(agent, await world.intent(), book("another intent's"), "k1")

    assert set(remedies(await world.owner.undo(intent, dry_run=True)).values()) == {"offered"}
    await world.owner.undo(intent, wait=0)
    report = await world.owner.undo(intent, wait=120)
    assert board.writes[71:] == [f"unbook {n}" for n in reversed(range(70))]
    assert (report.finished, report.summary.endswith("may do more.")) == (True, True)
    assert (await refusal(perform(agent, intent, book(1), "k1", version=3))).reason_code == "key_compensated"


async def test_what_cannot_be_undone_safely_is_named_and_left(world, board, bank):
    intent, agent, book = await world.intent(), await world.connect(), board.effect("book", undo="unbook")
    async with agent.run(intent, version=1) as run:
        await run.perform(board.effect("plain", reversibility="reversible")(1), key="no hook")
        await run.perform(book(2), key="shared", idempotency_key="spans intents")
        await run.within("other").perform(book(3), key="elsewhere")
        with pytest.raises(rescind.Ambiguous):
            await run.perform(
                charge_effect(bank.port, checks=None, lose_reply=True)(intent, 5), key="unknown"
            )
    assert remedies(await world.owner.undo(intent, scope="other")) == {"elsewhere": "compensated"}
    report = await world.owner.undo(intent)
    assert remedies(report) == {
        "unknown": "unsettled",
        "elsewhere": "compensated",
        "shared": "by_hand",
        "no hook": "by_hand",
    }
    assert (report.finished, board.writes[3:]) == (False, ["unbook 3"])
    assert remedies(await world.owner.undo(intent, keys=["shared"])) == {"shared": "compensated"}
    with pytest.raises(rescind.NotFound, match="no operation 'typo'"):
        await world.owner.undo(intent, keys=["typo"])


@pytest.mark.parametrize("sealed", [True, False])
async def test_a_refund_whose_answer_is_lost_is_never_sent_again(world, board, sealed):
    charge = board.effect("charge")
    charge.seal(lambda op, what: rescind.Absent())

    @charge.compensate
    def refund(op, what):
        board.write(f"refund {op.undoes.key}")
        raise ConnectionError("the answer was lost")

    if sealed:
        refund.seal(
            lambda op, what: (
                rescind.Committed() if f"refund {op.undoes.key}" in board.writes else rescind.Absent()
            )
        )
    await perform(await world.connect(), intent := await world.intent(), charge(5), "pay")
    for _ in range(2):
        [entry] = (await world.owner.undo(intent)).operations
        assert entry.remedy == ("compensated" if sealed else "failed")
    if not sealed:
        assert (await world.owner.operation(intent, "pay")).state == "committed"
        await world.owner.resolve(intent, entry.by, "committed", reason="it is on the statement")
    await world.reaches(intent, "pay", "compensated")
    assert board.writes == ["charge 5", "refund pay"]


async def test_an_undo_that_certainly_failed_is_tried_again_when_asked(world, board):
    book, broken = board.effect("book"), [True]

    @book.compensate
    def unbook(op, what):
        if broken:
            raise rescind.NotCommitted("closed")
        board.write("unbook")

    await perform(await world.connect(), intent := await world.intent(), book(1), "k")
    [failed] = (await world.owner.undo(intent)).operations
    assert (failed.remedy, failed.detail.endswith(": closed")) == ("failed", True)
    broken.clear()
    preview = await world.owner.undo(intent, dry_run=True)
    await perform(await world.connect(), intent, book(2), "after the preview")
    assert (remedies(await world.owner.undo(intent, as_of=preview.as_of)), board.writes) == (
        {"k": "compensated"},
        ["book 1", "book 2", "unbook"],
    )


@pytest.mark.parametrize("by_hand", [False, True])
async def test_an_undo_waits_for_a_process_that_has_it_and_yields_to_a_person(world, board, by_hand):
    book, intent = board.effect("book", undo="unbook"), await world.intent()
    profile = await world.profile("worker", grants=[rescind.Grant("book", "default")])
    async with rescind.connect(profile.url, profile.token) as gone:
        await perform(gone, intent, book(1), "first")
        await perform(gone, intent, book(2), "second")
    assert set(remedies(await world.owner.undo(intent, wait=0)).values()) == {"pending"}
    if by_hand:
        await world.owner.resolve(intent, "second", "compensated", reason="phoned them")
    async with rescind.connect(profile.url, profile.token, effects=[book]):
        assert (await world.owner.undo(intent)).finished
    assert board.writes[2:] == ["unbook 2", "unbook 1"][by_hand:]


async def test_undo_is_an_owners_and_passes_the_gate(world, reviewer, board):
    await world.policy("rules: [{effect: charge.undo, then: require_approval}]")
    charge, intent, agent = board.effect("charge"), await world.intent(), await world.connect()
    refund = charge.compensate(lambda op, what: board.write("refund"))
    await perform(agent, intent, charge(5), "pay")
    assert (await refusal(perform(agent, intent, refund(5), "own refund"))).reason_code == "not_delegated"
    for role in ("worker", "reviewer", "system"):
        with pytest.raises(rescind.Forbidden):
            await (await world.connect(role)).undo(intent)
    await world.owner.cancel(intent)
    await world.owner.undo(intent, wait=0)
    request = await world.request(intent)
    assert (request.effect, board.writes) == ("charge.undo", ["charge 5"])
    await reviewer.approve(intent, request)
    await until(lambda: board.writes == ["charge 5", "refund"])


def test_an_irreversible_effect_has_no_compensation(board):
    with pytest.raises(rescind.Invalid, match="irreversible"):
        board.effect("mail", undo="recall", reversibility="irreversible")


async def test_undo_and_resolve_work_in_bulk_and_one_failure_stops_no_other(world, board, bank):
    agent, book = await world.connect(), board.effect("book", undo="unbook")
    intents = [await world.intent() for _ in range(3)]
    for intent in intents:
        await perform(agent, intent, book(intent), "book")
        with pytest.raises(rescind.Ambiguous):
            await perform(
                agent, intent, charge_effect(bank.port, checks=None, lose_reply=True)(intent, 5), "pay"
            )
    found = await world.owner.search_operations(state="ambiguous")
    resolved = await world.owner.resolve_many([("nope", "pay"), *found], "committed", reason="the statement")
    assert isinstance(resolved.pop(("nope", "pay")), rescind.NotFound)
    assert [entry.state for entry in resolved.values()] == ["committed"] * 3

    undone = await world.owner.undo_many(["nope", *intents], effect="book")
    assert isinstance(undone.pop("nope"), rescind.NotFound)
    assert [remedies(report) for report in undone.values()] == [{"book": "compensated"}] * 3
    assert sorted(board.writes[3:]) == sorted(f"unbook {intent}" for intent in intents)


async def test_an_operation_in_flight_keeps_its_place_and_earlier_ones_wait_for_it(world, board, hold):
    @rescind.effect(reversibility="reversible")
    def put(op, old, new):
        if new == 2:
            hold()
        board.write(str(new))

    put.compensate(lambda op, old, new: board.write(str(old)))
    intent, agent = await world.intent(), await world.connect()
    await perform(agent, intent, put(0, 1), "one")
    second = world.spawn(perform(agent, intent, put(1, 2), "two"))
    await until(lambda: hold.arrivals)
    assert remedies(await world.owner.undo(intent, wait=1)) == {"two": "unsettled", "one": "pending"}
    hold.release()
    await second
    await until(lambda: len(board.writes) == 4)
    assert board.writes == ["1", "2", "1", "0"]


async def test_a_refund_on_its_way_to_the_gate_is_refused_once_a_person_has_made_it(world, board):
    proxy, charge, intent = await world.proxy(), board.effect("charge", undo="refund"), await world.intent()
    await perform(await world.connect(via=proxy), intent, charge(5), "pay")
    with proxy.trap(calls("operation.admit")) as trap:
        await world.owner.undo(intent, wait=0)
        admission = await trap.first()
        await world.owner.resolve(intent, "pay", "compensated", reason="refunded at the till")
    admission.deliver()
    await until(lambda: world.events(intent, "refused"))
    assert board.writes == ["charge 5"]


async def test_an_undo_that_the_gate_refuses_fails_with_the_reason_and_holds_up_no_other(world, board):
    await world.policy("rules: [{effect: charge.undo, then: deny, reason: no refunds}]")
    intent, agent, edit, heads = await world.intent(), await world.connect(), board.effect("edit"), ["a", "b"]
    edit.read_state(lambda op, what: heads.pop(0))
    edit.compensate(lambda op, what: board.write("revert")).read_state(lambda op, what: "someone else's")
    async with agent.run(intent, version=1) as run:
        await run.perform(board.effect("book", undo="unbook")(1), key="room")
        await run.perform(edit(1), key="page", state="a")
        await run.perform(board.effect("charge", undo="refund")(1), key="pay")
    report = await world.owner.undo(intent)
    assert remedies(report) == {"pay": "failed", "page": "failed", "room": "compensated"}
    assert [op.detail.partition(":")[0] for op in report.operations] == [
        "blocked_by_policy",
        "stale_state_reference",
        "",
    ]
    assert board.writes[3:] == ["unbook 1"]


async def test_work_that_was_undone_is_neither_kept_nor_complete(world, board):
    intent, agent, book = (
        await world.intent(done_when=["booked"]),
        await world.connect(),
        board.effect("book", undo="unbook"),
    )
    async with agent.run(intent, version=1) as run:
        await run.plan(["book"])
        await run.step("book", run.perform, book(1), "room")
        await run.verify("booked", True)
    await world.owner.undo(intent)
    assert "0 of 1 steps done" in (await world.owner.progress(intent)).line
    async with agent.run(intent, version=1) as run:
        assert (
            await refusal(run.step("book", run.perform, book(1), "room"))
        ).reason_code == "key_compensated"
        with pytest.raises(rescind.Conflict, match="work has been undone"):
            await run.complete("booked")
