"""A conversation that goes quiet, and one that goes on and on."""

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
    for text in ("one", "two"):
        async with chat.turn(text, idle=1) as turn:
            keys.add(await turn.perform(note(), "same"))
        await until(lambda turn=turn: archived(world, turn.intent.id))
    running = await chat.running("three")
    assert (len(keys), running.turn.conversation, await chat.states()) == (2, chat.id, [("three", "running")])
    assert (await world.owner.cancel(chat.id)).intent == running.turn.intent.id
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
    (early, size), *_, (late, grown) = [await cost() for _ in range(60)]
    assert (late, grown - size < 16) == (early, True)
