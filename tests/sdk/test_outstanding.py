"""Progress says what is open in the whole intent, and what steps that were set aside had done."""

import pytest

import rescind
from rescind_fence.model.outstanding import Outstanding
from tests.support.harness import perform, until


def refusing(name, **options):
    @rescind.effect(name=name, **options)
    def refuse(op):
        raise rescind.NotCommitted("closed today")

    return refuse


async def test_a_failed_undo_and_a_failed_clean_up_lead_until_they_are_dealt_with(world, board):
    book, release = board.effect("book", undo="unbook", reversibility="compensatable"), refusing("release")
    intent, agent = await world.intent(), await world.connect(effects=[book, release])
    async with agent.run(intent, version=1) as run:
        await run.perform(book(1), key="room")
        await run.register_cleanup(release())
    await world.policy("rules: [{effect: book.undo, then: deny, reason: no refunds}]")
    assert (await world.owner.undo(intent)).operations[0].remedy == "failed"

    async def both():
        progress = await world.owner.progress(intent)
        return len(progress.outstanding.setbacks) == 2 and progress

    progress = await until(both)
    assert progress.line.startswith("the undo of book 'room' failed, the clean-up release failed; active")
    undo, cleanup = progress.outstanding.setbacks
    assert ("no refunds" in undo.detail, undo.by, cleanup.undo) == (True, None, False)
    assert (
        (await world.owner.packet(intent)).unknown.items[0].text.startswith("the undo of book 'room' failed")
    )

    await world.policy("rules: []")
    await world.owner.undo(intent)
    assert (await world.owner.progress(intent)).outstanding.setbacks == (cleanup,)


async def test_an_operation_in_flight_is_outstanding_only_once_it_has_been_stopped(world, hold):
    @rescind.effect(timeout=120)
    def slow(op):
        hold()

    intent = await world.intent()
    world.spawn(perform(await world.connect(), intent, slow(), "slow", scope="a"))
    await until(lambda: hold.arrivals)
    assert (await world.owner.progress(intent)).outstanding == Outstanding()
    await world.owner.cancel(intent, scope="a")
    await world.owner.pause(intent, scope="b")
    assert (await world.owner.receipt(intent)).settled
    outstanding = (await world.owner.progress(intent)).outstanding
    assert (outstanding.unsettled, [op.key for op in outstanding.operations]) == (1, ["slow"])


async def test_a_step_that_is_set_aside_or_planned_again_says_what_took_effect(world, board):
    intent, agent, charge = await world.intent(), await world.connect(), board.effect("charge")

    async def steps():
        found = (await world.owner.progress(intent)).steps
        return {step.name: (step.state, step.reached, step.writes) for step in found}

    async with agent.run(intent, version=1) as run:
        await run.plan(["deposit", "rest"])
        await run.perform(charge(1), key="deposit")
        await run.mark("rest", "in_progress")
        await run.perform(charge(2), key="c2")
    await world.owner.amend(intent, expected_version=1, objective="Pay 400")
    assert await steps() == {
        "deposit": ("replaced", "pending", "charge 'deposit' took effect"),
        "rest": ("replaced", "in_progress", "in this step or another, charge 'c2' took effect"),
    }
    async with agent.run(intent, version=2) as run:
        await run.plan(["deposit"])
    assert (await steps())["deposit"] == ("pending", None, "charge 'deposit' took effect")
    assert "'c2' took effect" in (await steps())["rest"][2]


async def test_the_scopes_in_use_are_listed_and_offered_for_one_that_is_mistyped(world, board, cli):
    intent, agent = await world.intent(), await world.connect()
    await perform(agent, intent, board.effect("book")(1), "room", scope="trip/hotel")
    await world.idle_run(agent, intent, scope="trip-b")
    await world.owner.submit(rescind.TaskCall("later", {}), intent, version=1, scope="gifts")
    # Enough to put those out of the stretch of history that is read.
    async with agent.run(intent, version=1, scope="notes") as run:
        for n in range(201):
            await run.checkpoint(n)
    await world.owner.pause(intent, scope="gfits")
    assert await world.owner.scopes(intent) == ["gifts", "notes", "trip", "trip-b", "trip/hotel"]
    assert (await world.owner.scopes(intent, near="Trip/hotel "))[0] == "trip/hotel"
    with pytest.raises(rescind.Invalid, match="empty segment"):
        await world.owner.scopes(intent, near="trip/")

    offer = f"Nothing matches the scope 'gifts ' in '{intent}'. Its work has used 'gifts', "
    assert offer in await cli("pause", intent, "--dry-run", "--scope", "gifts ")
    assert offer in await cli("cancel", intent, "--scope", "gifts ")
    assert "Nothing matches" not in await cli("pause", intent, "--scope", "gifts")
    assert (await cli("cancel", intent, "--scope", "gifts ", "--json"))["cause"]["scope_unused"]
    assert [hold.scope for hold in (await world.owner.get(intent)).holds] == ["gfits", "gifts", "gifts "]
