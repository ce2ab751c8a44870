import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider

import rescind
from tests.support.harness import PATIENCE, answers, perform, until
from tests.support.shop import charge_effect


async def test_each_change_makes_a_version_and_leaves_the_earlier_ones_as_they_were(world):
    owner = world.owner
    first = await owner.create(
        "Pay 500", id="o", parameters={"cents": 500}, constraints=["no cards"], groups=["g"]
    )
    second = await owner.supersede(
        "o", "Pay 450", expected_version=1, parameters={"cents": 450}, reason="typo"
    )

    assert (first.version, first.epoch, first.status) == (1, 1, "active")
    assert (second.version, second.epoch, second.actor, second.source, second.reason) == (
        2,
        2,
        "ana",
        "user",
        "typo",
    )
    assert (second.parameters, second.constraints, second.groups) == ({"cents": 450}, ("no cards",), ("g",))
    assert await owner.get("o") == await owner.get("o", 2) == second
    past = await owner.get("o", 1)
    assert (past.objective, past.parameters, past.at) == ("Pay 500", {"cents": 500}, first.at)
    assert (past.status, past.latest_version) == ("superseded", 2)


async def test_versions_say_what_is_wanted_and_epochs_who_may_act(world):
    owner, intent = world.owner, await world.intent()

    async def now():
        current = await owner.get(intent)
        return current.version, current.epoch, current.status

    await owner.pause(intent)
    assert await now() == (1, 2, "paused")
    await owner.supersede(intent, "Pay 450", expected_version=1)
    assert await now() == (2, 3, "paused")
    await owner.resume(intent)
    assert await now() == (2, 3, "active")
    await owner.cancel(intent)
    assert await now() == (3, 4, "cancelled")
    await owner.reopen(intent, expected_version=3)
    assert await now() == (4, 4, "active")
    await owner.complete(intent)
    assert await now() == (4, 5, "completed")


async def test_a_repeated_cancel_changes_nothing(world):
    intent = await world.intent()
    receipts = await asyncio.gather(
        *(world.owner.cancel(intent, expected_version=1, reason=f"{n}") for n in range(8))
    )
    receipts.append(await world.owner.cancel(intent, expected_version=1))

    assert len({receipt.cause for receipt in receipts}) == 1
    assert len(await world.events(intent, "cancel_requested")) == 1
    assert (await world.owner.get(intent)).version == 2


async def test_reopen_is_the_one_way_on_from_a_cancel(world):
    owner, intent = world.owner, await world.intent()
    with pytest.raises(rescind.Conflict, match="nothing to reopen"):
        await owner.reopen(intent, expected_version=1)
    await owner.cancel(intent)

    for change in (
        owner.supersede(intent, "Pay 450", expected_version=2),
        owner.supersede(intent, "Pay 450", expected_version=2, scope="a"),
        owner.reopen(intent, expected_version=2, scope="a"),
        owner.pause(intent),
        owner.resume(intent),
        owner.complete(intent),
    ):
        with pytest.raises(rescind.Conflict, match="reopen that first"):
            await change
    assert (await owner.reopen(intent, expected_version=2)).objective == "Pay 500"


async def test_a_cancelled_scope_stays_closed_through_changes_above_it(world):
    owner, intent, worker = world.owner, await world.intent(), await world.connect()
    await owner.cancel(intent)
    await owner.cancel(intent, scope="a")
    await owner.reopen(intent, expected_version=3)
    latest = await owner.supersede(intent, "Pay 450", expected_version=4)

    assert [(hold.scope, hold.kind) for hold in latest.holds] == [("a", "cancelled")]
    with pytest.raises(rescind.Revoked):
        await worker.run(intent, version=5, scope="a/b").__aenter__()
    assert (await owner.reopen(intent, expected_version=5, scope="a")).holds == ()
    await world.idle_run(worker, intent, version=6, scope="a/b")


async def test_a_resume_lifts_the_pause_that_it_names_and_no_other(world):
    owner, intent = world.owner, await world.intent()
    first, second = await owner.pause(intent), await owner.pause(intent)

    with pytest.raises(rescind.Conflict, match="stays paused"):
        await owner.resume(intent, pause=first.epoch)
    with pytest.raises(rescind.Conflict, match="no pause to lift in scope 'a'; it was paused"):
        await owner.resume(intent, scope="a")
    assert (await owner.resume(intent, pause=second.epoch)).status == "active"


async def test_a_resume_straight_after_someone_elses_pause_lifts_it(world):
    intent, ben = await world.intent(), await world.connect("owner", actor="ben")
    for _ in range(50):
        await world.owner.pause(intent)
        assert (await ben.resume(intent)).status == "active"


async def test_a_pause_stops_runs_and_a_resume_admits_new_ones_at_the_same_version(world, bank):
    intent, worker, charge = await world.intent(), await world.connect(), charge_effect(bank.port)
    old, stopped = await world.idle_run(worker, intent)
    await world.owner.pause(intent, reason="lunch")

    assert (await stopped).kind == "paused"
    with pytest.raises(rescind.Revoked, match="paused"):
        await perform(worker, intent, charge(intent, 500), "pay")
    await world.owner.resume(intent)
    with pytest.raises(rescind.Revoked):
        await old.perform(charge(intent, 500), key="pay")
    await perform(worker, intent, charge(intent, 500), "pay")
    assert bank.paid(intent) == [500]


async def test_revoking_a_scope_that_nothing_used_says_so(world):
    intent = await world.intent()
    await world.idle_run(await world.connect(), intent, scope="backend/api")

    assert "check its spelling" in (await world.owner.cancel(intent, scope="bakend")).summary
    assert (await world.owner.pause(intent, scope="bakend2")).last_revocation.scope_unused
    assert not (await world.owner.cancel(intent, scope="backend")).cause.scope_unused


async def test_an_intent_is_not_complete_while_an_operation_is_unsettled(world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    paying = world.spawn(perform(worker, intent, charge_effect(bank.port, before=hold)(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    with pytest.raises(rescind.Conflict, match="unsettled"):
        await world.owner.complete(intent)
    hold.release()
    await paying

    await world.owner.complete(intent)
    with pytest.raises(rescind.Conflict):
        await world.owner.cancel(intent, expected_version=2)
    receipt = await world.owner.cancel(intent)
    assert "stays completed" in receipt.summary
    assert (receipt.cause.kind, receipt.outcome) == ("completed", "committed_before_cancel")
    assert (await world.owner.get(intent)).status == "completed"


async def test_a_root_run_may_complete_the_intent_which_stops_the_others_but_not_itself(world):
    intent, worker = await world.intent(), await world.connect()
    child, stopped = await world.idle_run(worker, intent, scope="child")
    with pytest.raises(rescind.Conflict, match="only a root run"):
        await child.complete("my part is done")
    with pytest.raises(rescind.Forbidden, match="through its run"):
        await worker.complete(intent)

    async with worker.run(intent, version=1) as root:
        assert (await root.complete("payment 7 is at the bank")).status == "completed"
        assert (await stopped).kind == "completed"


async def test_the_history_tells_the_whole_story_in_order(world, bank):
    intent, worker = await world.intent(), await world.connect(actor="robot")
    run, stopped = await world.idle_run(worker, intent, scope="payment")
    await run.perform(charge_effect(bank.port)(intent, 31337), key="pay")
    with TracerProvider().get_tracer("test").start_as_current_span("stop button") as span:
        await world.owner.cancel(intent, scope="payment", reason="by mistake", wait=PATIENCE)
    await stopped
    await until(lambda: world.events(intent, "reconciliation_finished"))
    await until(lambda: world.events(intent, "run_ended"))

    history = await world.owner.history(intent)
    kinds = [event.kind for event in history]
    assert kinds[:5] == ["created", "run_opened", "admitted", "reported", "cancel_requested"]
    assert [kind for kind in kinds[5:] if kind.startswith("run")] == ["run_learned", "run_ended"]
    assert [kind for kind in kinds[5:] if kind.startswith("rec")] == [
        "reconciliation_started",
        "reconciliation_finished",
    ]
    assert [event.sequence for event in history] == list(range(1, 10))
    assert all(event.intent == intent and len(event.trace_id) == 32 for event in history)
    cancel = history[4]
    assert (cancel.old_version, cancel.new_version, cancel.epoch, cancel.scope) == (1, 2, 2, "payment")
    assert (cancel.actor, cancel.source, cancel.reason) == ("ana", "user", "by mistake")
    traced = {event.kind for event in history if event.trace_id == f"{span.get_span_context().trace_id:032x}"}
    assert traced == {"cancel_requested", "reconciliation_started", "reconciliation_finished"}
    assert (history[2].actor, history[2].source) == ("robot", "worker")
    assert 31337 not in [value for event in history for value in event.details.values()]
    assert await world.owner.history(intent, after=3, limit=2) == history[3:5]


async def test_watch_follows_the_history_without_gap_or_repeat(world):
    intent, seen = await world.intent(), []

    async def follow():
        async for event in world.owner.watch(intent):
            seen.append(event)

    world.spawn(follow())
    await world.owner.cancel(intent)
    await until(lambda: seen and seen[-1].kind == "reconciliation_finished")
    assert seen == await world.owner.history(intent)


@pytest.mark.parametrize("change", ["create", "supersede", "pause", "cancel"])
async def test_a_change_whose_answer_was_lost_is_made_once_and_answered_as_it_was(world, change):
    wire = await world.proxy()
    owner = await world.connect("owner", via=wire)
    if change != "create":
        await world.intent(id="o")
    making = {
        "create": lambda: owner.create("Pay", id="o"),
        "supersede": lambda: owner.supersede("o", "Pay 450", expected_version=1),
        "pause": lambda: owner.pause("o"),
        "cancel": lambda: owner.cancel("o"),
    }[change]

    with wire.trap(answers("")) as lost:
        first = world.spawn(making())
        await lost.first()
        # Someone else moves on meanwhile, so a resend that was decided afresh would differ or undo it.
        await world.owner.cancel("o")
        reopened = await world.owner.reopen("o", expected_version=(await world.owner.get("o")).version)

    answer = await first
    version = answer.cause.version if change == "cancel" else answer.version
    assert version == (1 if change in ("create", "pause") else 2)
    assert await world.owner.get("o") == reopened


async def test_listing_is_newest_first_and_pages_across_partitions(world):
    made = [await world.owner.create("Work", groups=["odd"] if n % 2 else []) for n in range(25)]
    await world.owner.pause(made[3].id)

    async def everything(**filters):
        found, cursor = [], None
        while True:
            page = await world.owner.list(limit=4, cursor=cursor, **filters)
            found += page
            if (cursor := page.cursor) is None:
                return found

    listed = await everything()
    assert sorted(intent.id for intent in listed) == sorted(intent.id for intent in made)
    assert [intent.at for intent in listed] == sorted((intent.at for intent in made), reverse=True)
    assert {intent.id for intent in await everything(group="odd")} == {intent.id for intent in made[1::2]}
    assert [intent.id for intent in await everything(status="paused")] == [made[3].id]


async def test_a_page_of_the_largest_intents_still_fits_in_a_message(world):
    for _ in range(12):
        await world.intent("\n" * 65535 + "x")
    first = await world.owner.list()
    assert 0 < len(first) < 12
    assert first[0].id not in [intent.id for intent in await world.owner.list(cursor=first.cursor)]
