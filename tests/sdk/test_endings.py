import asyncio

import pytest

import rescind
from tests.support.harness import perform
from tests.support.shop import charge_effect


async def test_completion_waits_for_its_postcondition(world, board):
    intent, agent = await world.intent(done_when=["healthy"]), await world.connect()
    async with agent.run(intent, version=1) as run:
        await run.perform(board.effect("deploy")(1), key="deploy", final=True)
        assert (await world.owner.get(intent)).status == "committed"
        with pytest.raises(rescind.Conflict, match="'healthy' has not been made"):
            await run.complete("deployed")
        await run.verify("healthy", False, "500s")
        with pytest.raises(rescind.Conflict, match="'healthy' failed"):
            await run.complete("deployed")
        await run.verify("healthy", True)
        assert (await run.complete("deployed")).status == "completed"


async def test_work_that_is_done_but_for_someone_elses_step_says_so(world):
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        with pytest.raises(rescind.Invalid, match="its owner"):
            await run.complete("built", needs="switch DNS")
        await run.complete("built", needs="switch DNS", owner="ops")
    now = await world.owner.get(intent)
    assert (now.status, now.waiting_for, now.holds[0].remainder.owner) == (
        "conditionally_complete",
        "switch DNS",
        "ops",
    )
    assert (await world.owner.complete(intent, reason="DNS is switched")).status == "completed"


@pytest.mark.parametrize("how", ["already_satisfied", "unachievable"])
async def test_a_root_task_may_end_the_intent_and_keeps_its_result(world, worker, how):
    @worker.task
    async def look(run):
        if how == "unachievable":
            with pytest.raises(rescind.Invalid, match="what was tried"):
                await run.end(how, "no route")
        await run.end(how, "I looked", tried=["the API", "the form"])
        return "reported"

    intent = await world.intent()
    _, other = await world.idle_run(await world.connect(), intent, scope="beside")
    await world.serve(worker)
    task = await world.owner.submit(look(), intent, version=1)
    assert ((await other).kind, (await other).cause.remainder.tried) == (how, ("the API", "the form"))
    await world.task_when(intent, task, "succeeded")
    now = await world.owner.get(intent)
    assert (now.status, now.holds[0].source) == (how, "worker")
    assert (await world.owner.reopen(intent, expected_version=now.version)).status == "active"


async def test_an_ending_does_not_hide_an_operation_that_needs_a_person(world, bank):
    intent, agent = await world.intent(), await world.connect()
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, charge_effect(bank.port, checks=None, lose_reply=True)(intent, 5), "pay")
    await world.owner.end(intent, "already_satisfied", reason="paid by post")
    assert (await world.owner.get(intent)).status == "reconciliation_required"
    await world.owner.resolve(intent, "pay", "committed", reason="saw it")
    assert (await world.owner.get(intent)).status == "already_satisfied"


async def test_a_child_never_ends_or_blocks_the_intent(world, worker):
    @worker.task
    async def child(run):
        for ending in (run.complete("done"), run.block("evidence", "stuck", needs="logs")):
            with pytest.raises(rescind.Conflict, match="a child task"):
                await ending
        return "tried"

    @worker.task
    async def parent(run):
        return (await run.result(await run.spawn(child()))).value

    await world.serve(worker)
    task = await world.owner.submit(parent(), intent := await world.intent(), version=1)
    assert ((await world.owner.result(intent, task)).value, (await world.owner.get(intent)).status) == (
        "tried",
        "active",
    )


@pytest.mark.parametrize("freed_by", ["resume", "amend"])
async def test_a_blocked_task_says_what_it_needs_and_goes_on_when_freed(world, worker, freed_by):
    @worker.task
    async def fetch(run):
        if len(run.task.attempts) == 1:
            await run.block("authority", "403 from the vault", needs="a key", tried=["the old key"])
        return "fetched"

    await world.serve(worker)
    task = await world.owner.submit(fetch(), intent := await world.intent(), version=1)
    await world.status_becomes(intent, "blocked")
    packet = await world.owner.packet(intent)
    assert packet.unknown.items[0].text == "authority: 403 from the vault; tried: the old key"
    assert "Needed: a key" in packet.next.items[0].text
    await (
        world.owner.resume(intent)
        if freed_by == "resume"
        else world.owner.amend(intent, expected_version=1, parameters={"key": "k"})
    )
    assert (await world.owner.result(intent, task)).value == "fetched"


async def test_a_block_by_policy_outlasts_an_amendment_and_no_block_replaces_a_pause(world):
    intent, system = await world.intent(), await world.connect("system")
    await system.block(intent, "authority", reason="freeze", needs="Monday", source="policy")
    assert (
        await world.owner.amend(intent, expected_version=1, objective="Other")
    ).status == "blocked_by_policy"
    await world.owner.pause(intent)
    with pytest.raises(rescind.Conflict, match="resume it first"):
        await system.block(intent, "decision", reason="unsure", needs="a word")


async def test_policy_can_have_an_owner_confirm_an_ending(world, board):
    await world.policy("confirm_endings: true")
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        assert (await run.complete("all done")).status == "active"
    proposal = await world.request(intent)
    assert (proposal.stop, proposal.text) == ("completed", "all done")
    await world.owner.accept(intent, proposal)
    now = await world.owner.get(intent)
    assert (now.status, now.holds[0].source, now.holds[0].actor) == ("completed", "accepted_proposal", "ana")


async def test_a_report_is_not_accepted_once_its_check_has_failed(world):
    await world.policy("confirm_endings: true")
    async with (await world.connect()).run(intent := await world.intent(done_when=["ci"]), version=1) as run:
        await run.verify("ci", True)
        await run.complete("green")
        await run.verify("ci", False)
    with pytest.raises(rescind.Conflict, match="'ci' failed"):
        await world.owner.accept(intent, await world.request(intent))


async def test_which_tasks_may_complete_an_intent(world, worker):
    go = asyncio.Event()

    @worker.task
    async def finish(run):
        await go.wait()
        await run.plan(["finish"])
        return (await run.step("finish", run.complete, "done")).status

    await world.serve(worker)
    plain, guess, amended = [await world.intent() for _ in range(3)]
    for intent in (plain, guess, amended):
        await world.owner.submit(finish(), intent, version=1, task_id="t", speculative=intent == guess)
    await world.task_when(amended, "t", "running")
    await world.owner.amend(amended, expected_version=1, scope="part", parameters={"a": 1})
    go.set()
    assert (await world.owner.result(plain, "t")).value == "completed"
    assert "1 of 1 steps done" in (await world.owner.progress(plain)).line
    assert "speculative" in (await world.task_when(guess, "t", "failed")).error
    assert ((await world.owner.result(amended, "t")).value, (await world.request(amended)).stop) == (
        "active",
        "completed",
    )
