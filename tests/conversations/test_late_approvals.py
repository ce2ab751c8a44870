"""Approvals of tool calls that come after the tool has stopped waiting."""

import asyncio
import uuid
from functools import partial

import pytest
from pydantic import Field
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import rescind
from rescind import tools
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import Tool, ToolGate
from tests.support.chats import Chat
from tests.support.harness import refusal, until

HOLD = Tool(hold=True, wait=0)
either = pytest.mark.parametrize("tool", [HOLD, Tool(wait=0)], ids=["hold", "policy"])


@pytest.fixture
async def policy(world):
    await world.policy("rules: [{effect: pay, then: require_approval}]")


def pay(run, board, tool=HOLD, cents=5, **call):
    call.setdefault("call_id", uuid.uuid4().hex)
    return ToolGate(run, default=tool).call("pay", {"cents": cents}, partial(board.write, "paid"), **call)


async def asks(calling):
    """Gives the id of the request that the call waits for."""
    decision = await refusal(calling)
    assert decision.reason_code == "approval_required"
    return decision.awaits


@either
async def test_a_late_approval_is_used_once_by_the_next_like_call_anywhere(
    world, chat, reviewer, board, policy, tool
):
    other = Chat(world, await world.connect(actor="second backend", turns=True))
    async with chat.turn("Pay 5") as turn:
        request = await asks(pay(turn, board, tool, call_id="a", position="1"))
        repeated = [pay(turn, board, tool), pay(turn, board, tool), pay(turn, board, tool, cents=5.0)]
        assert await asyncio.gather(*map(asks, repeated)) == [request] * 3
    assert [open.id for open in await reviewer.inbox(chat.id)] == [request]
    await reviewer.approve(chat.id, request)
    async with other.turn() as turn:
        assert "has now been approved" in turn.briefing
        assert await pay(turn, board, tool, cents=5.0) == "paid"
        # The checkpoint that had asked for it.
        assert await pay(turn, board, tool, call_id="a", position="1") == "paid"
    async with chat.turn() as turn:
        assert "approved" not in turn.briefing
        assert await asks(pay(turn, board, tool)) != request
    assert board.writes == ["paid"]


@either
async def test_calls_that_race_for_an_approval_pay_once(world, reviewer, board, policy, tool):
    intent = await world.intent()
    runs = [(await world.idle_run(await world.connect(), intent))[0] for _ in range(2)]
    for done in range(1, 5):
        await reviewer.approve(intent, await asks(pay(runs[0], board, tool)))
        ended = await asyncio.gather(
            *(pay(runs[n % 2], board, tool) for n in range(4)), return_exceptions=True
        )
        assert "paid" in ended
        assert len(board.writes) == done
        assert len(await reviewer.inbox(intent)) <= 1


async def test_an_approved_call_runs_with_the_generated_values_that_were_shown(chat, reviewer, board):
    def respond(messages, info):
        call = ToolCallPart("send", {"cents": 5})
        return ModelResponse([call if len(messages) == 1 else TextPart(str(messages[-1].parts[0].content))])

    async def send(cents: int, reference: str = Field(default_factory=lambda: uuid.uuid4().hex)):
        return board.write(reference)

    async def answer(text=None):
        async with chat.turn(text) as turn:
            fence = Fence(ToolGate(turn, default=HOLD))
            return (await Agent(FunctionModel(respond), tools=[send]).run("Pay", capabilities=[fence])).output

    for text in ("Pay 5", None):
        assert "once it is approved, make the very same call again" in await answer(text)
    [request] = await reviewer.inbox(chat.id)
    await reviewer.approve(chat.id, request)
    assert [await answer()] == board.writes == [request.arguments["reference"]]
    assert "approval_required" in await answer()


@either
async def test_a_rejection_is_told_and_remembered_and_the_chat_goes_on(chat, reviewer, board, policy, tool):
    note = "Too much. " * 60 + "Offer 3."
    async with chat.turn("Pay 5") as turn:
        await reviewer.reject(chat.id, await asks(pay(turn, board, tool)), reason=note)
    async with chat.turn() as turn:
        for decision in await asyncio.gather(*(refusal(pay(turn, board, tool)) for _ in range(2))):
            told = ToolGate(turn).explain(rescind.Refused(decision))
            assert (told["status"], told["reason_code"]) == ("refused", "approval_rejected")
            assert note in told["reason"]
            assert "asks for a different call, you may make that" in told["next"]
        assert not await reviewer.inbox(chat.id)
        await reviewer.approve(chat.id, await asks(pay(turn, board, tool, cents=3)))
        await pay(turn, board, tool, cents=3)
    async with chat.turn("Please, pay 5") as turn:
        await asks(pay(turn, board, tool))
    assert board.writes == ["paid"]


@pytest.mark.parametrize("scope", ["", "billing"])
async def test_a_rejection_ends_the_calls_that_it_held_and_not_the_turn(world, chat, reviewer, board, scope):
    def mail(gate, position):
        return gate.call(
            "mail", {"to": position}, partial(board.write, f"mail {position}"), position=position
        )

    async with chat.turn("Pay, and say so") as turn:
        run = turn.within(scope) if scope else turn
        gate = ToolGate(run, {"pay": Tool(hold=True)})
        paying = world.spawn(gate.call("pay", {}, partial(board.write, "paid"), position="1"))
        request = await world.request(chat.id)
        # The second knows nothing of the first gate's calls.
        held = [world.spawn(mail(gate, "1")), world.spawn(mail(ToolGate(run), "elsewhere"))]

        async def both_wait():
            refused = await world.events(chat.id, "refused")
            return [e.details["reason_code"] for e in refused].count("held_for_approval") == 2

        await until(both_wait)
        await reviewer.reject(chat.id, request)
        assert (await refusal(paying)).reason_code == "approval_rejected"
        # The last is from the same response, in a framework that makes one call at a time.
        for call in (*held, mail(gate, "1")):
            assert (await refusal(call)).reason_code == "held_call_rejected"
        await mail(gate, "2")
    async with chat.turn("Never mind") as turn:
        await mail(ToolGate(turn.within(scope) if scope else turn), "3")
    assert board.writes == ["mail 2", "mail 3"]
    assert [state for _, state in await chat.states()] == ["finished"] * 2


async def test_a_call_that_waits_behind_two_holds_does_not_miss_a_rejection(world, chat, reviewer, board):
    async with chat.turn("Pay both, and say so") as turn:
        gate = ToolGate(turn, {"pay": Tool(hold=True)})
        paying = [world.spawn(gate.call("pay", {"to": to}, lambda: "paid")) for to in "ab"]
        mailing = world.spawn(gate.call("mail", {}, partial(board.write, "mail")))

        async def awaited():
            refused = await world.events(chat.id, "refused")
            return [e.details["awaits"] for e in refused if e.details["reason_code"] == "held_for_approval"]

        [watched] = await until(awaited)
        [other] = [request for request in await reviewer.inbox(chat.id) if request.id != watched]
        await reviewer.reject(chat.id, other)
        await refusal(paying["ab".index(other.arguments["to"])])
        await reviewer.approve(chat.id, watched)
        assert ((await refusal(mailing)).reason_code, board.writes) == ("held_call_rejected", [])


@pytest.mark.parametrize("approved_first", [True, False])
async def test_an_approval_dies_with_its_instruction(world, chat, reviewer, board, approved_first):
    async def cancel():
        await world.owner.cancel(chat.id)
        await world.owner.reopen(chat.id, "Pay 5", expected_version=(await world.owner.get(chat.id)).version)

    async def supersede():
        await world.owner.supersede(chat.id, "Pay", expected_version=(await world.owner.get(chat.id)).version)

    for end in (partial(chat.say, "Wait"), chat.stop, supersede, cancel):
        async with chat.turn("Pay 5") as turn:
            request = await asks(pay(turn, board))
        if approved_first:
            await reviewer.approve(chat.id, request)
        await end()
        assert (await reviewer.approve(chat.id, request)).state == "void"
        with pytest.raises((rescind.Revoked, rescind.Refused)):
            async with chat.turn(id=turn.id) as again:
                await pay(again, board)
        async with chat.turn("Pay 5") as turn:
            # Its hold has gone with it.
            await ToolGate(turn, default=Tool(wait=0)).call("note", {}, lambda: None)
            assert await asks(pay(turn, board)) != request
    assert board.writes == []


@pytest.mark.parametrize("key", [None, lambda order: f"pay {order}"], ids=["no key", "key"])
async def test_an_approval_is_good_for_the_state_that_was_shown(world, chat, reviewer, board, key):
    versions = {7: 1}

    async def version(order):
        return versions[order]

    def call(turn, order=7, wait=0):
        state = version if key else lambda order: versions[order]
        gate = ToolGate(turn, default=Tool(hold=True, wait=wait, key=key, state=state))
        return gate.call("pay", {"order": order}, lambda: board.write(f"at {tools.operation().state}"))

    async with chat.turn("Pay 7") as turn:
        unread = await refusal(call(turn, order=8, wait=600))
        assert (unread.reason_code, "KeyError" in unread.message) == ("state_unreadable", True)
        first = await reviewer.approve(chat.id, await asks(call(turn)))
        assert first.target_state.reference == "1"
    versions[7] = 2
    async with chat.turn() as turn:
        decision = await refusal(call(turn))
        assert f"has changed since request {first.id}" in decision.message
        assert (await reviewer.approve(chat.id, first)).state == "void"
        # It changes again, while the call waits.
        waiting = world.spawn(call(turn, wait=30))

        async def joined():
            refused = await world.events(chat.id, "refused")
            return [e.details.get("awaits") for e in refused].count(decision.awaits) == 3

        await until(joined)
        versions[7] = 3
        await reviewer.approve(chat.id, decision.awaits)
        third = await world.request(chat.id)
        assert (third.target_state.reference, board.writes) == ("3", [])
        await reviewer.approve(chat.id, third)
        assert [await waiting] == board.writes == ["at 3"]
