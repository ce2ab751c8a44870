"""The order of turns, and who may start one."""

import asyncio

import pytest

import rescind
from rescind_fence import limits
from tests.support.chats import Chat
from tests.support.harness import calls, refusal, until


async def test_the_first_turn_creates_the_conversation_and_each_message_is_a_version(world, chat):
    first, second = await chat.say("Pay 500", groups=["ana"]), await chat.say("Thanks")
    assert isinstance(first, rescind.Run)
    assert [(t.number, t.version, t.intent.objective, t.briefing) for t in (first, second)] == [
        (1, 1, "Pay 500", ""),
        (2, 2, "Thanks", ""),
    ]
    intent = await world.owner.get(chat.id)
    assert (intent.status, intent.groups, intent.source) == ("active", ("ana",), "user")
    assert await chat.states() == [("Pay 500", "finished"), ("Thanks", "finished")]


async def test_a_message_interrupts_the_running_turn_and_those_that_wait(chat):
    running, waiting = await chat.running("one"), await chat.queued("two")
    await chat.say("three")
    assert [(await sent.task).kind for sent in (running, waiting)] == ["superseded"] * 2
    assert waiting.turn is None
    assert await chat.states() == [("one", "interrupted"), ("two", "dropped"), ("three", "finished")]


async def test_of_messages_that_come_at_once_the_last_in_order_alone_has_authority(world, chat):
    other = Chat(world, await world.connect(turns=True))
    sent = [(chat, other)[n % 2].send(f"message {n}") for n in range(10)]
    await until(
        lambda: sum(one.task.done() for one in sent) == 9 and any(not o.task.done() and o.turn for o in sent)
    )
    [left] = [one for one in sent if not one.task.done()]
    await left.turn.check()
    assert (left.turn.number, left.turn.version) == (10, 10)
    assert {one.task.result().kind for one in sent if one is not left} == {"superseded"}


async def test_enqueued_turns_run_one_at_a_time_in_order(chat):
    sent = [await chat.running("0"), *[await chat.queued(str(n)) for n in range(1, 4)]]
    for n, one in enumerate(sent):
        await until(lambda one=one: one.worked)
        assert [other.worked for other in sent] == [at <= n for at in range(4)]
        await one.finish()
    assert [one.turn.briefing for one in sent] == [""] * 4


async def test_a_turn_whose_process_has_gone_does_not_hold_up_the_queue(world, chat):
    proxy = await world.proxy()
    dying = Chat(world, await world.connect(turns=True, via=proxy, lease=1))
    running = await dying.running("running")
    silent = await Chat(world, await world.connect(turns=True, via=proxy)).queued("silent")
    last = await chat.queued("last")
    with proxy.trap(lambda message: True):
        await until(lambda: last.worked)
    assert [(await sent.task).kind for sent in (running, silent)] == ["lease_lost"] * 2
    assert silent.turn is None


async def test_a_caller_that_leaves_the_queue_gives_up_its_place(chat):
    await chat.running("one")
    (await chat.queued("two")).task.cancel()

    async def dropped():
        return (await chat.states())[1] == ("two", "dropped")

    await until(dropped)


async def test_reject_refuses_only_while_a_turn_has_authority(chat):
    running = await chat.running("one")
    assert (await refusal(chat.say("two", when_busy="reject", id="m2"))).reason_code == "conversation_busy"
    await running.turn.check()
    await running.finish()
    assert (await chat.say("two", when_busy="reject", id="m2")).number == 2


async def test_the_queue_has_a_limit(chat):
    await chat.running("running")
    sent = [chat.send(str(n), when_busy="enqueue") for n in range(limits.WAITING_TURNS + 1)]
    [turned_away] = await until(lambda: [one for one in sent if one.task.done()])
    assert "32 turns are waiting" in str(turned_away.task.result())


async def test_a_message_that_is_delivered_twice_is_one_turn(chat):
    running = await chat.running("one", id="m1")
    await chat.queued("two", id="m2")
    for text, id in (("one", "m1"), ("two", "m2")):
        assert (await refusal(chat.say(text, id=id))).reason_code == "duplicate_message"
    await running.turn.check()
    assert running.turn.id == "m1"
    assert await chat.states() == [("one", "running"), ("two", "queued")]


async def test_a_message_whose_first_delivery_never_opened_its_run_is_not_lost(world, chat):
    proxy = await world.proxy()
    first = Chat(world, await world.connect(turns=True, via=proxy))
    with proxy.trap(calls("turn.open")):
        stuck = first.send("one", id="m1")
        await until(lambda: world.owner.list())
        again = await chat.running("one", id="m1")
    assert (await stuck.task).kind == "lease_lost"
    await again.turn.check()
    assert (again.turn.number, again.turn.version) == (1, 1)


async def test_a_message_whose_first_delivery_left_before_it_had_its_briefing_is_not_lost(world, chat):
    await chat.running("one")
    proxy = await world.proxy()
    first = Chat(world, await world.connect(turns=True, via=proxy))
    with proxy.trap(calls("turn.briefing")) as trap:
        leaving = first.send("two", id="m2")
        await trap.first()
        again = chat.send("two", id="m2")
        leaving.task.cancel()
        await until(lambda: again.worked)
    assert (await refusal(chat.say("two", id="m2"))).reason_code == "duplicate_message"


async def test_a_later_turn_can_join_a_group_and_a_pause_empties_the_queue(world, chat):
    await chat.say("one")
    running, waiting = await chat.running("two", groups=["g"]), await chat.queued("three", id="m3")
    await world.owner.pause_group("g")
    assert [(await sent.task).kind for sent in (running, waiting)] == ["paused"] * 2
    await world.owner.resume_group("g")
    assert (await chat.say("three", id="m3", when_busy="reject")).intent.groups == ("g",)


async def test_a_turn_with_no_text_goes_on_under_the_same_instruction_once_it_is_free(chat):
    with pytest.raises(rescind.NotFound, match="no turn to go on with"):
        await chat.say()
    running = await chat.running("one")
    assert (await refusal(chat.say(when_busy="reject"))).reason_code == "conversation_busy"
    again = chat.send()
    await running.finish()
    await until(lambda: again.worked)
    assert (again.turn.id, again.turn.version) == (running.turn.id, 1)
    await chat.stop()
    assert (await again.task).kind == "cancelled"
    with pytest.raises(rescind.Revoked, match="cancelled in turn 1"):
        await chat.say()


@pytest.mark.parametrize(
    ("text", "ending"),
    [(" ", "(a message with no text)"), ("é" * 40_000, "é\n(and 7264 more characters)")],
    ids=["empty", "long"],
)
async def test_no_message_is_too_short_or_too_long(chat, text, ending):
    assert (await chat.say(text)).intent.objective.endswith(ending)


async def test_a_plain_worker_can_neither_start_nor_stop_a_turn(world, chat):
    running, plain = await chat.running("one"), Chat(world, await world.connect())
    for asking in (plain.say("two"), plain.stop()):
        with pytest.raises(rescind.Forbidden, match="--turns"):
            await asking
    await running.turn.check()


async def test_a_backend_cannot_take_over_an_intent_that_is_no_conversation(world, chat):
    other = Chat(world, chat.client, await world.intent())
    for asking in (other.say("mine now"), other.stop()):
        with pytest.raises(rescind.Conflict, match="not a conversation"):
            await asking
    assert (await world.owner.get(other.id)).version == 1


@pytest.mark.parametrize(("stop", "kind"), [("cancel", "cancelled"), ("pause", "paused")])
async def test_no_message_lifts_an_owners_stop(world, chat, stop, kind):
    await chat.running("one")
    await chat.stop()
    await getattr(world.owner, stop)(chat.id)
    await chat.stop()
    with pytest.raises(rescind.Revoked) as refused:
        await chat.say("two")
    assert refused.value.kind == kind


async def test_the_blocking_client_has_turns(world):
    profile = await world.profile("worker", turns=True)

    def converse():
        with rescind.blocking.connect(profile.url, profile.token) as client:
            with pytest.raises(rescind.Revoked), client.turn("chat", "one", id="m1") as turn:
                receipt = client.stop_turn("chat", turn.id)
            with client.turn("chat", "two") as second:
                return receipt.cause.turn.id, second.number, second.briefing, client.turns("chat")[1].state

    assert await asyncio.to_thread(converse) == ("m1", 2, "", "stopped")
