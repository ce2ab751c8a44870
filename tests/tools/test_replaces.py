"""`Tool(replaces=...)`: a call has to face the earlier ones that it would add to."""

import asyncio
from functools import partial

import pytest

import rescind
from rescind.tools import Tool, ToolGate
from rescind_fence.records.shared_names import KEPT
from tests.support.chats import Chat
from tests.support.harness import refusal

REFUND = Tool(replaces=lambda order, **_: f"refund {order}")


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent()))[0]


def refund(gate, board, percent, order=7, work=None, **call):
    write = work or partial(board.write, f"{percent}% of {order}")
    return gate.call("refund", {"order": order, "percent": percent}, write, **call)


@pytest.mark.parametrize("interrupted", [False, True])
async def test_half_after_a_full_refund_is_refused_until_the_model_has_faced_it(world, board, interrupted):
    chat, paying, paid = Chat(world, await world.connect(turns=True)), asyncio.Event(), asyncio.Event()

    async def pay():
        paying.set()
        await paid.wait()
        board.write("100% of 7")

    first = chat.send("Refund 7", lambda turn: refund(ToolGate(turn, default=REFUND), board, 100, work=pay))
    await paying.wait()
    if interrupted:
        await chat.stop()
    paid.set()
    await (first.task if interrupted else first.finish())

    async with chat.turn("Make it 50%") as turn:
        gate, [earlier] = ToolGate(turn, default=REFUND), await world.owner.operations(chat.id)
        # As a briefing does. It does not say that the next call would add to this one.
        gate.acknowledge([earlier.key])
        await refund(gate, board, 50, order=8)
        # The second is from the same response, so the model has yet to see why the first was refused.
        for percent in (50, 40):
            decision = await refusal(refund(gate, board, percent, call_id=str(percent), position="1"))
            assert (decision.reason_code, decision.keys) == ("predecessor_committed", (earlier.key,))
        assert board.writes == ["100% of 7", "50% of 8"]
        await refund(gate, board, 50, call_id="again", position="2")
    assert board.writes[2:] == ["50% of 7"]
    assert not any("replaces_nothing" in e.details for e in await world.owner.history(chat.id))


async def test_of_calls_made_at_once_in_one_process_or_two_just_one_runs(world, run, board):
    other, _ = await world.idle_run(await world.connect(), run.intent.id)
    gates = [ToolGate(each, default=REFUND) for each in (run, other)]
    for order in range(4):
        calls = (refund(gates[n % 2], board, n, order) for n in range(4))
        ended = await asyncio.gather(*calls, return_exceptions=True)
        refused = [error.decision.reason_code for error in ended if isinstance(error, rescind.Refused)]
        assert (refused, len(board.writes)) == (["predecessor_committed"] * 3, order + 1)


async def test_a_name_matches_a_key_too_and_a_call_is_not_its_own_predecessor(run, board):
    keyed = Tool(key=lambda order, **_: f"refund {order}", replaces=REFUND.replaces)
    for _ in range(2):
        await refund(ToolGate(run, default=keyed), board, 100)
        await refund(ToolGate(run, default=REFUND), board, 100, order=8, call_id="a", position="1")
    await refund(ToolGate(run, default=Tool(key=keyed.key)), board, 100, order=9)
    several = ToolGate(run, default=Tool(replaces=lambda orders: (f"refund {n}" for n in orders)))
    decision = await refusal(several.call("void", {"orders": [9, 7, 6]}, lambda: board.write("void")))
    assert decision.keys == ("refund 7", "refund 9")
    assert board.writes == ["100% of 7", "100% of 8", "100% of 9"]


async def test_what_an_earlier_call_holds_back_depends_on_how_it_ended(world, run, board):
    def gate():
        return ToolGate(run, default=Tool(replaces=REFUND.replaces, harmless=(KeyError,), wait=0))

    def raising(kind):
        raise kind

    for order, (kind, comes_out, code) in enumerate(
        [
            (KeyError, KeyError, None),
            (ValueError, ValueError, "predecessor_committed"),
            (TimeoutError, rescind.Ambiguous, "predecessor_unresolved"),
        ]
    ):
        with pytest.raises(comes_out):
            await refund(gate(), board, 100, order, partial(raising, kind))
        second = refund(gate(), board, 50, order)
        assert (await refusal(second)).reason_code == code if code else await second
    # The very same call meets its own operation.
    with pytest.raises(rescind.Ambiguous):
        await refund(gate(), board, 100, 2)
    with pytest.raises(rescind.Refused) as refused:
        await refund(again := gate(), board, 50, 1)
    told = again.explain(refused.value)
    assert ("failed" in str(told).lower(), "took effect" in str(told)) == (True, False)
    assert "make it again" in told["next"]
    await refund(again, board, 50, 1)
    assert board.writes == ["50% of 0", "50% of 1"]


async def test_a_model_that_was_given_the_outcome_goes_on_and_no_other_does(run, board):
    gate = ToolGate(run, {"refund": REFUND})
    with pytest.raises(ZeroDivisionError):
        await refund(gate, board, 0, work=lambda: 1 / 0, position="1")
    await refund(gate, board, 10, position="2")
    await refusal(refund(gate, board, 20, position="2"))
    await refusal(refund(gate, board, 20))
    # A sub-agent has a history of its own.
    await gate.call("delegate", {}, lambda: refusal(refund(gate, board, 20, position="inner")))
    await refund(gate, board, 30, position="3")
    assert board.writes == ["10% of 7", "30% of 7"]


async def test_a_name_keeps_its_latest_calls_and_first_drops_those_that_did_nothing(world, run, board):
    gate = ToolGate(run, default=Tool(replaces=REFUND.replaces, harmless=(KeyError,)))
    for n in range(KEPT + 3):
        await refund(gate, board, n, position=str(n))
    for n in range(KEPT):
        with pytest.raises(KeyError):
            await refund(gate, board, -n - 1, work=lambda: {}[0], position=f"nothing {n}")
    decision = await refusal(refund(ToolGate(run, default=REFUND), board, 99))
    shown = [(await world.owner.operation(run.intent.id, key)).arguments["percent"] for key in decision.keys]
    assert shown == list(range(4, KEPT + 3))


async def test_bad_names_are_refused_before_the_tool_runs(run, board):
    for function, words in [
        (lambda **_: 7, "must be text, not int"),
        (lambda **_: "", "name"),
        (lambda **_: map(str, range(17)), "16"),
        (lambda order: order, "unexpected keyword"),
    ]:
        with pytest.raises(rescind.Invalid, match=f"`replaces` of 'refund'.*{words}"):
            await refund(ToolGate(run, default=Tool(replaces=function)), board, 1)
    for options in ({"replaces": "refund 7"}, {"state": 3}, {"replaces": str, "read_only": True}):
        with pytest.raises(rescind.Invalid):
            Tool(**options)
    for percent in (1, 2):
        await refund(ToolGate(run, default=Tool(replaces=lambda **_: None)), board, percent)
    assert board.writes == ["1% of 7", "2% of 7"]
