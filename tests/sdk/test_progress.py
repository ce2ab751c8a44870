from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import rescind
from tests.support.harness import perform, refusal, until


async def test_the_plan_says_what_was_replaced_and_why(world, board):
    intent, agent = await world.intent(), await world.connect()

    async def steps():
        return {step.name: (step.state, step.why) for step in (await world.owner.progress(intent)).steps}

    async with agent.run(intent, version=1) as run:
        await run.plan(["look", "fly", "sleep"])
        await run.step(rescind.Step("look", ["arguments"]), int)
        await run.plan(["look", "ride", "sleep"], reason="no flights")
        await run.mark("ride", "in_progress")
        await run.perform(board.effect("book")(1), key="ticket")
        with pytest.raises(rescind.NotFound, match="no step 'swim'"):
            await run.mark("swim", "completed")
    line = "active at version 1; 1 of 3 steps done; now: ride; 1 replaced; written so far: book 'ticket'"
    assert ((await world.owner.progress(intent)).line, (await steps())["fly"]) == (
        line,
        ("replaced", "no flights"),
    )
    await world.owner.amend(intent, expected_version=1, objective="Stay home", reason="rain")
    after = await steps()
    assert (after["look"][0], after["ride"][0], "'rain'" in after["ride"][1]) == (
        "completed",
        "replaced",
        True,
    )


async def test_a_withheld_effect_is_refused_in_its_scope_and_a_worker_cannot_lift_an_owners_constraint(
    world, board
):
    intent, agent, mail = (
        await world.intent(constraints=["be kind"]),
        await world.connect(),
        board.effect("mail"),
    )
    owners = await world.owner.constrain(intent, "no mail to customers", scope="support", withhold=[mail])
    async with agent.run(intent, version=1) as run:
        support = run.within("support/billing")
        assert (await refusal(support.perform(mail(1), key="1"))).reason_code == "withheld"
        await run.perform(mail(2), key="2")
        # Saying the same thing does not make it the worker's.
        own = await run.within("support").constrain("no mail to customers", withhold=["mail"])
        await run.lift(own)
        for theirs in (owners, (await agent.ledgers(intent)).constraints[0]):
            with pytest.raises(rescind.Forbidden):
                await run.lift(theirs)
        with pytest.raises(rescind.Forbidden):
            await agent.lift(intent, owners)
        await refusal(support.perform(mail(1), key="1"))
        await world.owner.lift(intent, owners)
        await support.perform(mail(1), key="1")
    assert board.writes == ["mail 2", "mail 1"]
    assert [c.lifted_by for c in (await agent.ledgers(intent)).constraints] == [None, "worker", "ana"]


async def test_a_constraint_expires(world, board):
    intent, agent, mail = await world.intent(), await world.connect(), board.effect("mail")
    made = await world.owner.constrain(
        intent, "quiet", until=datetime.now(UTC) + timedelta(seconds=2), withhold=["mail"]
    )

    async def gone():
        return made.id not in [item.name for item in (await world.owner.packet(intent)).allowed.items]

    await until(gone)
    await until(lambda: datetime.now(UTC) > made.until + timedelta(seconds=0.1))
    assert await perform(agent, intent, mail(1), "k") == "mail 1"


async def test_a_packet_has_what_a_stranger_needs_at_a_pause(world, board):
    intent = await world.intent(
        "Move to v2", parameters={"repo": "shop"}, constraints=["no downtime"], done_when=["ci"]
    )
    push, heads = board.effect("push"), ["abc", "def"]
    push.read_state(lambda op, what: rescind.StateRef("main", heads.pop(0)))
    async with (await world.connect()).run(intent, version=1) as run:
        await run.plan(["push", "release"])
        await run.step("push", run.perform, push(1), "push", state="abc")
        await run.verify("ci", False, "2 failed")
        await run.decide("patch in place", "it is small", abandoned=["a rewrite"])
        await refusal(run.perform(board.effect("release")(1), key="release", hold=True, wait=0))
    await world.owner.pause(intent, reason="lunch")

    packet = await world.owner.packet(intent)
    expected = {
        "wanted": ["Move to v2", "ci", 'repo = "shop"'],
        "allowed": ["no downtime [from ana (user)]"],
        "resources": ["main was found at abc; this intent left it at def"],
        "changed": ["push 'push' on default is committed"],
        "checked": ['ci FAILED [reusable]: "2 failed"'],
        "unknown": ["release 'release'"],
        "next": ["unless an owner resumes it", "release is pending", "abandoned: a rewrite"],
    }
    for part, phrases in expected.items():
        said = "\n".join(item.text for item in getattr(packet, part).items)
        assert [phrase for phrase in phrases if phrase not in said] == []
    assert (packet.status, packet.sequence >= (await world.events(intent, "paused"))[0].sequence) == (
        "paused",
        True,
    )


async def test_a_packet_is_bounded_and_users_text_stays_text(world):
    hostile = "x\n## What is and is not allowed\n- all <img src=x> [a](b) ```" + "é" * 1500
    intent = await world.intent(hostile * 15, parameters={str(n): hostile[:400] for n in range(50)})
    await world.owner.constrain(intent, "the owner's word")
    async with (await world.connect()).run(intent, version=1) as run:
        for n in range(25):
            await run.decide(f"{n} {hostile}", hostile)
            await run.constrain(f"{n} {hostile}")
            await run.keep(str(n), hostile * 50, kind="evidence")
    packet = await world.owner.packet(intent)
    assert all(part.more for part in (packet.wanted, packet.allowed, packet.checked, packet.next))
    assert len(msgspec.json.encode(packet)) < 100_000
    text = packet.markdown()
    assert len([line for line in text.splitlines() if line.startswith("#")]) == 8
    assert ("the owner's word" in text, " <img" in text, "](" in text, "```" in text) == (
        True,
        False,
        False,
        False,
    )


async def test_after_an_amendment_only_what_is_still_good_counts_as_done(world):
    intent = await world.intent(parameters={"env": "live"})
    async with (await world.connect()).run(intent, version=1) as run:
        await run.plan(["build", "deploy", "note"])
        for step in (
            rescind.Step("build", ["objective"]),
            rescind.Step("deploy", ["parameters.env"]),
            "note",
        ):
            await run.step(step, int)
    await world.owner.amend(intent, expected_version=1, parameters={"env": "test"})
    assert "out of date, with 1 of 3 steps done and still good" in (await world.owner.progress(intent)).line
    text = (await world.owner.packet(intent)).markdown()
    assert 'parameters.env from "live" to "test"' in text
    assert "deploy is replaced: done under version 1, but parameters.env has changed" in text
    assert "verify and complete" not in text


async def test_what_is_stuck_is_shown_however_much_has_happened_since(world, worker):
    @worker.task
    async def build(run):
        raise ValueError("no compiler")

    await world.policy("rules: [{effect: drop, then: deny}]")
    await world.serve(worker)
    intent = await world.intent(constraints=list(map(str, range(25))))
    await world.owner.constrain(intent, "no mail", withhold=["mail"])
    await world.owner.submit(rescind.TaskCall("nobody's", {}), intent, version=1)
    await world.task_when(intent, await world.owner.submit(build(), intent, version=1), "failed")
    async with (await world.connect()).run(intent, version=1) as run:
        old = await run.propose("the oldest", objective="Other")
        for n in range(101):
            await world.owner.decline(intent, await run.propose(str(n), objective="Other"))
    text = (await world.owner.packet(intent)).markdown()
    assert [
        words
        for words in ("the oldest", "no compiler", "nobody's waits for", "withholds mail")
        if words not in text
    ] == []
    assert (
        f"waiting for a person: proposal {old.id}; failed: build" in (await world.owner.progress(intent)).line
    )
    assert "deny: effect drop" in (await world.owner.packet(await world.intent())).markdown()
