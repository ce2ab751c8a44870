"""A receipt names the abilities that its work had outside the gate, and is then not certain."""

import pytest

from rescind_fence import limits
from rescind_fence.store.store import open_store
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support.harness import until
from tests.support.tool_calls import caller
from tests.tools.test_failed_calls import STOPS


@pytest.mark.parametrize("stop", STOPS)
async def test_every_receipt_names_them_and_lists_no_operation(world, stop):
    run = await caller(world, await world.intent(groups=["eu"]))
    assert await run.declare("web_search", "shell", scope="trip/out") is None
    await run.end()
    await STOPS[stop](world.owner, run.intent)
    receipt = await world.receipt_when(run.intent, lambda receipt: receipt.reconciled)
    assert (receipt.outcome, receipt.unfenced) == ("no_effect_found", ("shell", "web_search"))
    assert (receipt.settled, receipt.certain, receipt.incomplete) == (True, False, False)
    assert (receipt.operations, any(receipt.counts.values())) == ([], False)
    assert receipt.summary.startswith("What was done outside the gate is not known; the work had 'shell', ")
    assert not (await world.owner.operations(run.intent)).items
    assert not (await world.owner.search_operations()).items


async def test_they_count_in_their_own_scope_from_their_own_epoch_and_hold_nothing_back(world):
    intent, owner = await world.intent(), world.owner
    earlier = await owner.supersede(intent, "Fly later", expected_version=1)
    await (await caller(world, intent, version=2)).declare("shell", scope="trip")
    assert (await owner.receipt(intent, epoch=earlier.epoch)).certain
    await owner.supersede(intent, "Fly sooner", expected_version=2)
    await (await caller(world, intent, version=3)).commit("seat", scope="trip")
    assert (await owner.cancel(intent, scope="hotel")).certain
    receipt = await owner.cancel(intent)
    assert (receipt.outcome, receipt.certain, receipt.unfenced) == (
        "committed_before_cancel",
        False,
        ("shell",),
    )


@pytest.mark.parametrize("stop", STOPS)
async def test_after_a_stop_they_are_refused_so_a_certain_receipt_stays_true(world, stop):
    run = await caller(world, await world.intent(groups=["eu"]))
    await STOPS[stop](world.owner, run.intent)
    assert (await run.declare("shell", scope="trip"))["reason_code"]
    assert (await world.owner.receipt(run.intent)).certain


async def test_saying_it_again_writes_nothing_but_is_still_refused_after_a_stop(world):
    run = await caller(world)
    for _ in range(2):
        await run.declare("shell")
    assert [event.details["names"] for event in await world.events(run.intent, "unfenced")] == [["shell"]]
    await world.owner.cancel(run.intent)
    assert (await run.declare("shell"))["reason_code"] == "intent_cancelled"


async def test_a_groups_receipt_names_them_and_does_not_say_that_data_was_lost(world):
    for name in ("shell", "web_search"):
        await (await caller(world, await world.intent(groups=["eu"]))).declare(name)
    await world.owner.cancel_group("eu")
    receipt = await world.owner.group_receipt("eu")
    assert (receipt.settled, receipt.certain, receipt.incomplete) == (True, False, False)
    assert (receipt.unfenced, receipt.outcomes) == (("shell", "web_search"), {"no_effect_found": 2})
    assert not any(receipt.counts.values())


async def test_progress_a_packet_an_undo_and_the_forensics_tell_of_them(world):
    run, owner = await caller(world), world.owner
    await run.declare("shell")
    progress = await owner.progress(run.intent)
    assert (progress.line.endswith("; outside the gate: shell"), progress.writes) == (True, [])
    assert "outside the gate is not known: shell" in str(await owner.packet(run.intent))
    assert "outside the gate is not known" in (await owner.undo(run.intent, dry_run=True)).summary
    await run.commit("seat")
    replay = await owner.replay(run.intent)
    assert ([each.unfenced for each in replay.runs], replay.unknown_kinds) == ([["shell"]], {})
    assert "outside the gate, where it had 'shell'." in " ".join(
        (await owner.explain(run.intent, "seat")).sentences
    )


async def test_once_archived_a_cancel_is_still_not_certain_and_the_archive_has_the_names(world, tmp_path):
    run = await caller(world)
    await run.declare("web_search")
    await run.end()
    await world.owner.cancel(run.intent)
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await until(lambda: retire(store, store.intent(world.tenant, run.intent), Retention(0, tmp_path)))
    receipt = await world.owner.cancel(run.intent)
    assert (receipt.outcome, receipt.certain, any(receipt.counts.values())) == (
        "no_effect_found",
        False,
        False,
    )
    assert "web_search" in next(tmp_path.glob("*/*.jsonl")).read_text()


async def test_the_most_that_can_be_declared_is_taken_and_more_is_named(world):
    run, names = await caller(world), [f"tool {n}" for n in range(limits.NAMED_KEYS)]
    assert await run.declare(*names, scope="/".join("a" * limits.SCOPE_DEPTH)) is None
    for bad, cause in (([*names, "one more"], "limit is 256"), ([""], "is empty"), (["a\0b"], "U+0000")):
        assert cause in (await run.send("run.unfenced", names=bad))["problem"]["message"]
    receipt = await world.owner.cancel(run.intent)
    assert (len(receipt.unfenced), " and more." in receipt.summary) == (limits.LISTED, True)
