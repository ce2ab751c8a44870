"""A tool call that failed is settled, asks for nobody, and is never given as not having happened."""

import pytest

import rescind
from rescind_fence.store.store import open_store
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support.harness import until
from tests.support.tool_calls import ERROR, caller

STOPS = {
    "cancel": lambda owner, id: owner.cancel(id),
    "cancel of its scope": lambda owner, id: owner.cancel(id, scope="trip"),
    "supersede": lambda owner, id: owner.supersede(id, "Fly later", expected_version=1),
    "pause": lambda owner, id: owner.pause(id),
    "completion": lambda owner, id: owner.complete(id),
    "cancel of its group": lambda owner, id: owner.cancel_group("eu"),
}


def claims(receipt):
    return receipt.settled, receipt.certain, receipt.needs_person, receipt.failed


def counts(receipt):
    return {state: count for state, count in receipt.counts.items() if count}


@pytest.mark.parametrize("stop", STOPS)
async def test_every_receipt_lists_it_as_failed_and_is_settled_but_not_certain(world, stop):
    run = await caller(world, await world.intent(groups=["eu"]))
    await run.fail("seat", scope="trip/out")
    await run.end()
    await STOPS[stop](world.owner, run.intent)
    receipt = await world.receipt_when(run.intent, lambda receipt: receipt.reconciled)
    assert (claims(receipt), counts(receipt)) == ((True, False, 0, 1), {"ambiguous": 1})
    assert receipt.outcome == "no_effect_found"
    [op] = receipt.operations
    assert (op.failed, op.detail, op.needs_person, op.waiting_for) == (True, ERROR, False, "")
    assert receipt.summary.startswith("1 operation failed with an error, and may have taken effect in part")
    assert f"book 'seat' ({ERROR!r})." in receipt.summary
    assert not await world.events(run.intent, "handed_over")
    assert (await world.owner.replay(run.intent)).status == (await world.owner.get(run.intent)).status


async def test_the_receipt_of_another_scope_or_of_an_earlier_stop_is_still_certain(world):
    intent = await world.intent()
    earlier = await world.owner.supersede(intent, "Fly later", expected_version=1)
    await (await caller(world, intent, version=2)).fail("seat", scope="trip")
    assert (await world.owner.receipt(intent, epoch=earlier.epoch)).certain
    assert (await world.owner.cancel(intent, scope="hotel")).certain


async def test_it_holds_nothing_back_even_if_it_fails_after_the_stop_or_after_a_timeout(world):
    old = await caller(world)
    await old.fail("before")
    await old.admit("after")
    await old.admit("late")
    await old.report("late", "unknown")
    await world.owner.supersede(old.intent, "Fly later", expected_version=1)
    new = await caller(world, old.intent, version=2)
    assert sorted((await new.admit("next"))["refusal"]["keys"]) == ["after", "late"]
    await old.report_failure("after")
    await old.report_failure("late", heard=False)
    await new.commit("next")
    receipt = await world.receipt_when(old.intent, lambda receipt: receipt.reconciled)
    assert claims(receipt) == (True, False, 0, 3)
    assert not (await world.owner.search_operations(needs_person=True)).items


async def test_resent_reports_change_nothing_and_its_key_is_not_used_again(world):
    run = await caller(world)
    await run.fail("seat")
    await run.report_failure("seat")
    await run.report("seat", "unknown")
    assert len(await world.events(run.intent, "reported")) == 1
    refusal = (await run.admit("seat"))["refusal"]
    assert (refusal["reason_code"], refusal["required_next_action"]) == ("key_failed", "use_another_key")
    await run.commit("seat again")
    receipt = await world.owner.cancel(run.intent)
    assert (receipt.outcome, claims(receipt)) == ("committed_before_cancel", (True, False, 0, 1))


async def test_an_effect_that_can_be_checked_is_checked_instead(world):
    run = await caller(world)
    await run.fail("seat", checkable=True)
    assert claims(await world.owner.cancel(run.intent)) == (False, False, 0, 0)


@pytest.mark.parametrize(
    ("state", "outcome"),
    [("committed", "committed_before_cancel"), ("not_committed", "cancelled_before_execution")],
)
async def test_a_person_who_has_looked_may_resolve_it(world, state, outcome):
    run = await caller(world)
    await run.fail("seat")
    await world.owner.cancel(run.intent)
    assert not (await world.owner.resolve(run.intent, "seat", state, reason="I looked")).failed
    await run.report_failure("seat")
    receipt = await world.owner.receipt(run.intent)
    assert (receipt.outcome, claims(receipt), counts(receipt)) == (outcome, (True, True, 0, 0), {state: 1})
    assert not (await world.owner.search_operations(failed=True)).items
    assert not (await world.owner.explain(run.intent, "seat")).operation.failed


async def test_it_does_not_hide_an_earlier_attempt_that_turns_out_to_have_landed(world):
    run = await caller(world)
    await run.admit("seat")
    await run.report("seat", "unknown")
    first = run.tickets["seat"]
    await world.owner.resolve(run.intent, "seat", "not_committed", reason="I saw no booking")
    await run.fail("seat")
    await run.report("seat", "committed", ticket=first)
    receipt = await world.owner.cancel(run.intent)
    assert (receipt.outcome, counts(receipt)) == ("committed_before_cancel", {"committed": 1})
    assert (await world.owner.explain(run.intent, "seat")).operation.state == "committed"


async def test_a_retry_under_a_later_version_fails_on_that_versions_receipt_alone(world):
    old = await caller(world)
    await old.admit("seat")
    await old.report("seat", "absent")
    change = await world.owner.supersede(old.intent, "Fly later", expected_version=1)
    await (await caller(world, old.intent, version=2)).fail("seat")
    last, first = (
        await world.owner.cancel(old.intent),
        await world.owner.receipt(old.intent, epoch=change.epoch),
    )
    assert (claims(first), counts(first)) == ((True, True, 0, 0), {"not_committed": 1})
    assert (claims(last), counts(last)) == ((True, False, 0, 1), {"ambiguous": 1})
    assert [op.failed for op in (*first.operations, *last.operations)] == [False, True]


async def test_pages_have_each_once_and_a_search_can_ask_for_them(world):
    run = await caller(world)
    await run.commit("paid")
    for n in range(60):
        await run.fail(f"seat {n}")
    receipt = await world.owner.cancel(run.intent)
    rest = await world.owner.operations(run.intent, epoch=receipt.cause.epoch, cursor=receipt.cursor)
    listed = [op.key for op in (*receipt.operations, *rest)]
    assert (listed[0], len(listed), len(set(listed))) == ("paid", 61, 61)
    assert [op.failed for op in await world.owner.search_operations(failed=True)] == [True] * 60
    assert not (await world.owner.search_operations(state="not_found")).items
    admin = await world.connect("admin")
    rehearsed = await admin.check_policy(
        "rules: [{effect: book, then: deny}]", since=receipt.operations[0].admitted_at
    )
    assert len(rehearsed.objections) == 61


async def test_a_groups_receipt_counts_them_and_names_the_intent(world):
    run = await caller(world, await world.intent(groups=["eu"]))
    await run.fail("seat")
    await world.intent(groups=["eu"])
    assert (await world.owner.preview(run.intent)).unsettled_operations == 0
    await world.owner.cancel_group("eu")
    receipt = await world.owner.group_receipt("eu")
    assert (claims(receipt), receipt.notable) == ((True, False, 0, 1), [(run.intent, "no_effect_found")])
    assert receipt.summary.startswith("1 operation failed with an error, and may have taken effect")


async def test_an_undo_finishes_without_it_and_says_that_it_may_stand(world):
    run = await caller(world)
    await run.admit("seat", compensable=True)
    await world.owner.cancel(run.intent)
    assert not (await world.owner.undo(run.intent, wait=0)).finished
    await run.report_failure("seat")
    report = await world.owner.undo(run.intent, dry_run=True)
    assert (report.finished, [entry.call_failed for entry in report.operations]) == (True, [True])
    assert report.summary.startswith("Failed with an error, so not undone, and may have taken effect in part")
    assert "whether it changed anything first is not known" in report.operations[0].detail
    await run.end()
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await until(lambda: retire(store, store.intent(world.tenant, run.intent), Retention(0, None)))


async def test_progress_a_packet_and_an_explanation_tell_of_it(world):
    run = await caller(world)
    await run.admit("seat")
    await world.owner.pause(run.intent)
    await run.report_failure("seat")
    progress = await world.owner.progress(run.intent)
    assert progress.line.endswith("; 1 failed, which may have taken effect in part")
    assert progress.write_count == 1
    assert "1 tool call failed, and may have taken effect in part" in str(
        await world.owner.packet(run.intent)
    )
    story = " ".join((await world.owner.explain(run.intent, "seat")).sentences)
    assert "failed with an error, and may have taken effect in part before that." in story
    assert "'worker' reported that attempt 1 failed with an error, which settled it." in story
    assert not [word for word in ("ambiguous", "needs a person") if word in story]


async def test_it_is_archived_and_a_later_cancel_is_still_not_certain(world, tmp_path):
    run = await caller(world, await world.intent(groups=["eu"]))
    await run.fail("seat")
    await run.end()
    await world.owner.cancel_group("eu")
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await until(lambda: retire(store, store.intent(world.tenant, run.intent), Retention(0, tmp_path)))
    receipt = await world.owner.cancel(run.intent)
    assert receipt.archived_at
    assert (claims(receipt), counts(receipt)) == ((True, False, 0, 1), {"ambiguous": 1})
    assert not (await world.owner.group_receipt("eu")).certain
    with pytest.raises(rescind.Archived):
        await world.owner.operation(run.intent, "seat")
    tag = f"*{run.intent}*"
    await until(lambda: not any(next(db.zscan_iter(key, tag), None) for db, key in listings(world)))


def listings(world):
    """The tenant's listings of operations, in every partition."""
    clients = world.deployment.clients()
    return [(db, key) for db in clients for key in db.scan_iter("*:intents:*", 10_000, "zset")]


async def test_only_an_unknown_outcome_can_be_a_failure(world):
    run = await caller(world)
    await run.admit("seat")
    named = {"intent": run.intent, "key": "seat", "ticket": run.tickets["seat"]}
    answer = await run.send("operation.report", **named, finding={"found": "absent"}, failed=True)
    assert "is reported as unknown" in answer["problem"]["message"]
    await run.report_failure("seat", "x" * 100_000)
    assert len((await world.owner.operation(run.intent, "seat")).detail) <= 501
