"""A conversation that goes quiet, and one that goes on and on."""

from datetime import UTC, datetime, timedelta

import pytest

import rescind
from tests.support.chats import Chat
from tests.support.harness import until


@rescind.effect
async def note(op) -> str:
    return op.idempotency_key


async def archived(world, intent):
    try:
        await world.owner.get(intent)
    except rescind.Archived:
        return True


async def test_an_idle_conversation_ends_and_a_message_reopens_it_unless_it_was_cancelled(world, chat):
    await chat.say("one", idle=1)
    await world.status_becomes(chat.id, "completed")
    assert await chat.stop() is None
    assert (await chat.say("two", idle=1)).number == 2
    await world.status_becomes(chat.id, "completed")
    assert (await world.owner.progress(chat.id)).line.startswith("idle at version")
    assert "idle ending has fenced" in (await chat.stop((await chat.client.turns(chat.id))[0].id)).summary
    assert (await world.owner.preview(chat.id)).intents == 1
    assert (await world.owner.cancel(chat.id)).cause.kind == "cancelled"
    with pytest.raises(rescind.Revoked, match="cancelled"):
        await chat.say("three")
    assert await chat.states() == [("one", "finished"), ("two", "finished")]


async def test_an_owners_stop_reaches_an_idle_conversation(world, chat):
    chats = {name: Chat(world, chat.client, name) for name in ("group", "paused", "late")}
    for name, one in chats.items():
        await one.say("one", idle=1, groups=[name])
    for name in chats:
        await world.status_becomes(name, "completed")
    await world.owner.cancel_group("group")
    await world.owner.pause("paused")
    soon = datetime.now(UTC) + timedelta(seconds=2)
    await world.owner.supersede(
        "late", "one", deadline=soon, expected_version=(await world.owner.get("late")).version
    )
    await world.status_becomes("late", "cancelled")
    for one, kind in zip(chats.values(), ("cancelled", "paused", "cancelled"), strict=True):
        with pytest.raises(rescind.Revoked, match=kind):
            await one.say("two")
    await world.owner.resume("paused")
    await world.status_becomes("paused", "completed")


async def test_a_conversation_is_not_idle_while_a_turn_runs(world, chat):
    running = await chat.running("one", idle=1)
    other = Chat(world, chat.client, "begun later")
    await other.say("one", idle=2)
    await world.status_becomes(other.id, "completed")
    await running.turn.check()


async def test_a_message_works_after_retention_has_taken_its_conversation(own, worlds):
    own.start_plane("--partitions", "2", "--retain", "1s", "--archive", "none")
    world = await worlds(own)
    chat, keys = Chat(world, await world.connect(turns=True)), set()
    await (limited := Chat(world, chat.client, "limited")).say("one", idle=1)
    await world.owner.set_budget(limited.id, {"execution": 1})
    for text in ("one", "two"):
        async with chat.turn(text, idle=1, groups=["g"] * (text == "one")) as turn:
            keys.add(await turn.perform(note(), "same"))
        await until(lambda turn=turn: archived(world, turn.intent.id))
    assert await chat.states() == []
    with pytest.raises(rescind.Archived, match="Later messages of its conversation are in 'chat 1~"):
        await world.owner.pause(chat.id)
    await world.owner.pause_group("g")
    with pytest.raises(rescind.Revoked, match="paused"):
        await chat.say("held back")
    await world.owner.resume_group("g")
    running = await chat.running("three")
    assert (len(keys), running.turn.conversation, await chat.states()) == (2, chat.id, [("three", "running")])
    assert (await chat.stop(wait=20)).certain
    whole = await world.owner.cancel(chat.id, wait=20)
    assert (whole.intent, whole.certain) == (running.turn.intent.id, False)
    assert whole.summary.startswith("This leaves out what was done in earlier turns")
    assert (await world.owner.get(limited.id)).status == "completed"
    assert (await running.task).kind == "cancelled"


async def test_a_late_turn_costs_what_an_early_one_does(own, worlds):
    own.start_plane("--partitions", "1", "--role", "gate")
    world = await worlds(own)
    chat = Chat(world, await world.connect(turns=True))

    async def cost():
        with own.recording() as writes:
            async with chat.turn("again") as turn:
                await turn.perform(note(), f"k{turn.number:03}")
        return len(writes), own.db.hstrlen(next(own.db.scan_iter("*:values")), "conversation")

    await chat.say("first")
    costs = [await cost() for _ in range(60)]
    # The least of several, since a heartbeat may fall within any one.
    (early, size), (late, grown) = min(costs[:8]), min(costs[-8:])
    assert (late, grown - size < 16) == (early, True)
