"""A turn through an outage of the control plane that is shorter than its lease."""

import logging
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

import rescind
from benchmarks.frameworks.agents import FRAMEWORKS, Scripted
from rescind.tools import TOOL_ERRORS, Tool, ToolGate
from tests.support.chats import Chat
from tests.support.harness import answers, calls, refusal, until


class PlainLoop(Scripted):
    name = "plain loop"

    async def run(self):
        tools, answered = {tool.__name__: tool for tool in self.tools}, set()
        while self.gate.check() or (made := self.next_calls(answered)):
            for name, arguments, id in made:
                try:
                    result = await self.gate.call(
                        name, arguments, partial(tools[name], **arguments), call_id=id
                    )
                except TOOL_ERRORS as error:
                    result = self.gate.explain(error)
                self.results.append(str(result))
                answered.add(id)


@pytest.fixture
async def chat(world):
    proxy = await world.proxy()
    chat = Chat(world, await world.connect(turns=True, via=proxy))
    chat.proxy = proxy
    return chat


@contextmanager
def outage(chat, fault):
    """Calls give up sooner meanwhile, so that the test is short."""
    caller = chat.client._session.caller
    usual, caller.timeout = caller.timeout, 0.3
    with fault:
        yield
    caller.timeout = usual


@pytest.mark.parametrize("framework", [*FRAMEWORKS, PlainLoop], ids=lambda each: each.name)
async def test_reads_and_the_model_go_on_and_writes_wait_for_the_end_of_it(chat, board, framework):
    down = ExitStack()

    async def look(what: str) -> str:
        if what == "first":
            down.enter_context(outage(chat, chat.proxy.severed()))
        elif what == "last":
            down.close()
        return f"saw {what}"

    def pay(cents: int) -> str:
        return board.write(f"paid {cents}")

    def book(seat: int) -> str:
        return board.write(f"booked {seat}")

    writes = [("pay", {"cents": 5}), ("book", {"seat": 14})]
    looks = [[("look", {"what": what})] for what in ("first", "more", "last")]
    async with chat.turn("Pay 5") as turn:
        gate = ToolGate(turn, {"look": Tool(read_only=True), "book": Tool(key=lambda seat: f"seat {seat}")})
        agent = framework([look, pay, book], [looks[0], writes, *looks[1:], writes[:1], writes[1:]], gate)
        await agent.run()
    first, *refused, more, last, paid, booked = agent.results
    assert [first, more, last] == ["saw first", "saw more", "saw last"]
    assert [paid, booked] == board.writes == ["paid 5", "booked 14"]
    for told in refused:
        assert ("the tool was not run" in told, "unknown" in told) == (True, False)
        assert "Tools that only read still work" in told
    assert await chat.states() == [("Pay 5", "finished")]


@pytest.mark.parametrize(
    "lost", [calls("operation.admit"), answers('"attempt":1')], ids=["request", "answer"]
)
async def test_a_write_whose_admission_went_unanswered_is_never_called_unknown(chat, board, lost, caplog):
    async with chat.turn("Pay 5") as turn:
        gate = ToolGate(turn, default=Tool(wait=0, key=lambda: "pay"))
        pay = partial(gate.call, "pay", {}, partial(board.write, "paid"))
        # Its withdrawal is the last thing to get through.
        with chat.proxy.trap(calls("operation.report")):
            with outage(chat, chat.proxy.trap(lost)), pytest.raises(rescind.Unavailable):
                await pay()
            with outage(chat, ExitStack()), pytest.raises(rescind.Unavailable):
                await pay()
        assert [await pay()] == board.writes == ["paid"]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_tool_that_goes_to_a_gateway_is_not_sent_into_an_outage(world, board):
    @rescind.effect
    def refund(op, percent: int) -> str:
        return board.write(f"{percent}%")

    def call(percent, **options):
        tool = Tool(key=lambda percent: f"refund {percent}", replaces=lambda percent: "refund", **options)
        return ToolGate(turn, default=tool).call("refund", {"percent": percent}, lambda: None)

    await world.connect("gateway", effects=[refund])
    proxy = await world.proxy()
    chat = Chat(world, await world.connect(turns=True, via=proxy, grants=[rescind.Grant(remote=True)]))
    async with chat.turn("Refund it") as turn:
        with outage(chat, proxy.trap(lambda message: True)), pytest.raises(rescind.Unavailable):
            await call(100)
        with pytest.raises(rescind.Invalid, match="cannot have a `state`"):
            await call(100, state=lambda percent: 1)
        await call(100)
        assert (await refusal(call(50))).keys == ("refund 100",)
    assert board.writes == ["100%"]


async def test_a_tool_and_a_turn_that_end_in_an_outage_are_recorded_after_it(world, chat, board):
    with ExitStack() as down:

        async def pay():
            down.enter_context(outage(chat, chat.proxy.severed()))
            return board.write("paid")

        async with chat.turn("Pay 5") as turn:
            assert await ToolGate(turn).call("pay", {}, pay) == "paid"
        with pytest.raises(rescind.Unavailable):
            await chat.say("Too soon")

    async def finished():
        return await chat.states() == [("Pay 5", "finished")]

    # The two reports are resent apart, and may arrive in either order.
    await until(finished)
    [paid] = await world.owner.operations(chat.id)
    await world.reaches(chat.id, paid.key, "committed")
    assert (await chat.say("Thanks")).briefing == ""
