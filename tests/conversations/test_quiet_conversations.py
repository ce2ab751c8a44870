"""What a conversation keeps, and what it stops paying for, as its turns go by."""

import rescind
from tests.support.harness import calls, refusal


@rescind.effect
async def note(op) -> None:
    pass


async def test_a_turn_that_ended_with_an_idle_conversation_still_has_its_own_receipt(world, chat):
    for id in ("m1", "m2"):
        async with chat.turn("Note it", id=id, idle=1) as turn:
            await turn.perform(note(), id)
    await world.status_becomes(chat.id, "completed")
    assert (await world.owner.replay(chat.id)).status == "completed"
    for _ in ("ended", "reopened"):
        assert [op.key for op in (await chat.stop("m2")).operations] == ["m2"]
        await chat.say("Again")


async def test_a_lapsed_approval_is_told_until_a_turn_finishes_and_then_costs_nothing(world, chat):
    await world.policy("rules: [{effect: note, then: require_approval}]")
    async with chat.turn("Note it") as turn:
        await refusal(turn.perform(note(), "asked", wait=0))
    assert "has lapsed" in (await chat.running("No")).turn.briefing
    assert "has lapsed" in (await chat.say("Really")).briefing

    proxy = await world.proxy()
    chat.client = await world.connect(turns=True, via=proxy)
    asked = []
    with proxy.divert(calls("turn.briefing"), lambda message: (asked.append(message), message.deliver())):
        assert ((await chat.say("Thanks")).briefing, asked) == ("", [])
