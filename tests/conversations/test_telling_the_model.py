"""What a model is told of calls that a stop cut short, and what it may do once it has been told."""

import asyncio
import json

import pytest
from agents import RunConfig, Runner, SQLiteSession
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.test import TestModel

import rescind
from rescind.integrations.langchain import Fence as LangChainFence
from rescind.integrations.openai_agents import fence
from rescind.integrations.pydantic_ai import Fence
from rescind.tools import TOOL_ERRORS, Tool, ToolGate
from tests.conversations.test_long_conversations import archived
from tests.support.chat_agents import AGENTS, LangChain, OpenAIAgents, PydanticAI
from tests.support.chats import Chat
from tests.support.harness import forever, until

every_agent = pytest.mark.parametrize("kind", AGENTS)
PAY, NOTIFY = ("pay", {"cents": 500}, "a"), ("notify", {}, "b")
DECLARED = {
    "refund": Tool(key=lambda order, cents: f"refund {order}"),
    "credit": Tool(replaces=lambda order, cents: f"credit {order}"),
    "look": Tool(read_only=True),
    # Not a hold, which could be filed first and keep back the calls that are made with it.
    "wire": Tool(authority="privileged"),
}


class Shop:
    """Tools that reach the board at once, and answer when they are released."""

    def __init__(self, world, chat, board):
        self.world, self.chat, self.board, self.released = world, chat, board, asyncio.Event()

        async def act(what):
            board.write(what)
            await self.released.wait()
            return what

        async def pay(cents: int) -> str:
            """Pays."""
            return await act(f"paid {cents}")

        async def refund(order: int, cents: int) -> str:
            """Refunds."""
            return await act(f"refunded {cents}")

        async def bounce() -> str:
            """Fails."""
            raise ValueError(await act("bounced"))

        async def notify() -> str:
            """Notifies."""
            return board.write("notified")

        async def wire() -> str:
            """Needs an approval."""
            return board.write("wired")

        async def look() -> str:
            """Reads."""
            return await forever()

        async def credit(order: int, cents: int) -> str:
            """Replaces an earlier credit."""
            return board.write(f"credited {cents}")

        self.tools = pay, refund, bounce, notify, wire, look, credit

    def begin(self, agent, text, *script, **options):
        return self.chat.send(
            text, lambda turn: agent.answer(ToolGate(turn, DECLARED), text, *script), **options
        )

    async def interrupted(self, agent, *script, writes=1, **options):
        sent = self.begin(agent, "Pay", *script, **options)
        await until(lambda: len(self.board.writes) == writes or (sent.task.done() and sent.task.result()))
        return sent

    async def late_commit(self, agent):
        """A payment that commits after a message has interrupted its turn, and that no model knows of."""
        sent = await self.interrupted(agent, [PAY])
        await self.chat.say("Wait", wait=0)
        await self.release(sent)

    async def release(self, sent):
        await until(lambda: sent.turn.token.revoked)
        self.released.set()
        assert isinstance(await sent.task, rescind.Revoked)

    async def say(self, agent, *script, text="Go on", briefed=False, **options):
        # Through a client of its own, which shares nothing with the earlier turns'.
        client = await self.world.connect(turns=True)
        async with client.turn(self.chat.id, text, wait=0) as turn:
            briefing = turn.briefing if briefed else None
            await agent.answer(ToolGate(turn, DECLARED), text, *script, instructions=briefing, **options)


@pytest.fixture
def shop(world, chat, board):
    return Shop(world, chat, board)


@every_agent
async def test_each_dangling_call_gets_what_the_ledger_has_and_the_model_can_write_again(shop, world, kind):
    agent = kind(*shop.tools)
    calls = [PAY, ("refund", {"order": 1, "cents": 9}, "r"), ("bounce", {}, "e"), ("look", {}, "l")]
    sent = await shop.interrupted(agent, [*calls, ("wire", {}, "w")], writes=3)
    await world.request(shop.chat.id)
    await shop.chat.say("Wait", wait=0)
    await shop.release(sent)
    # A like call is now a new one.
    await shop.say(agent, [NOTIFY], [("pay", {"cents": 500}, "again")])
    told = [agent.result(id) for id in "arelw"]
    assert told == ["paid 500", "refunded 9", "error", "interrupted", "not_run"]
    assert "ValueError: bounced" in dict(agent.results)["e"]
    assert shop.board.writes[3:] == ["notified", "paid 500"]
    for n in range(3):
        await shop.say(agent, [("notify", {}, f"n{n}")])
    assert ([agent.result(id) for id in "arelw"], len(agent.results)) == (told, 10)
    assert shop.board.writes[5:] == ["notified"] * 3
    explained = await world.owner.explain(shop.chat.id, "refund 1")
    assert "acknowledged that it had committed" in str(explained)


@every_agent
async def test_an_unknown_is_corrected_and_a_turn_that_was_cut_short_has_told_nobody(shop, world, kind):
    agent = kind(*shop.tools)
    first = await shop.interrupted(agent, [PAY])
    await shop.chat.stop()
    await until(lambda: kind is not PydanticAI or agent.stored != b"[]")
    await shop.say(agent)
    assert agent.result("a") == "unknown"
    await shop.release(first)
    second = shop.begin(agent, "Well?", forever)
    await until(lambda: agent.result("a") == "paid 500")
    await shop.chat.stop()
    await second.task
    assert not await world.events(shop.chat.id, "acknowledged")
    await shop.say(agent, [NOTIFY])
    assert (agent.result("a"), shop.board.writes) == ("paid 500", ["paid 500", "notified"])


@every_agent
async def test_a_model_that_was_not_sent_the_result_must_face_a_refusal_first(shop, kind):
    await shop.late_commit(agent := kind(*shop.tools))
    await shop.say(agent, [NOTIFY, ("notify", {}, "c")], [("notify", {}, "d")], forget=True)
    assert [agent.result(id) for id in "bcd"] == ["refused", "refused", "notified"]
    refusal = json.loads(dict(agent.results)["b"])
    assert refusal["earlier"] == ['"pay" with {"cents":500}: DONE: it took effect. Result: "paid 500".']
    assert "make the same call again" in refusal["next"]
    assert shop.board.writes == ["paid 500", "notified"]


@every_agent
async def test_a_briefing_that_was_sent_acknowledges_for_later_turns_too(shop, kind):
    await shop.late_commit(kind(*shop.tools))
    await shop.say(agent := kind(*shop.tools), briefed=True)
    assert (await shop.chat.say("And?")).briefing == ""
    await shop.say(agent, [NOTIFY])
    assert shop.board.writes == ["paid 500", "notified"]


@every_agent
async def test_a_call_that_replaces_another_runs_once_the_model_has_read_of_that_one(shop, kind):
    agent, half = kind(*shop.tools), {"order": 1, "cents": 50}
    await shop.say(agent, [("credit", {"order": 1, "cents": 100}, "a")])
    await shop.say(agent, [("credit", half, "b")], [("credit", half, "c")])
    assert "credited 100" in json.loads(dict(agent.results)["b"])["earlier"][0]
    assert (agent.result("c"), shop.board.writes) == ("credited 50", ["credited 100", "credited 50"])


@pytest.mark.parametrize("kind", [PydanticAI, LangChain])
async def test_a_reused_id_is_not_given_an_earlier_calls_result(shop, kind):
    agent = kind(*shop.tools)
    shop.released.set()

    async def stopped_as_it_answers():
        shop.released.clear()
        return [PAY, ("pay", {"cents": 7}, "c")]

    sent = await shop.interrupted(agent, [("pay", {"cents": 1}, "a")], stopped_as_it_answers, writes=3)
    await shop.chat.stop()
    await shop.release(sent)
    await shop.say(agent)
    assert agent.results == [("a", "paid 1"), ("a", "paid 500"), ("c", "paid 7")]


async def test_a_history_that_ends_in_calls_takes_a_new_message_and_they_are_not_run(shop):
    """As when a stop comes between the model's answer and its tools."""
    agent = PydanticAI(*shop.tools)
    async with shop.chat.turn("Pay") as turn:
        async with Agent(TestModel(), tools=shop.tools[:1]).iter(
            "Pay", capabilities=[Fence(ToolGate(turn))]
        ) as run:
            async for node in run:
                if Agent.is_call_tools_node(node):
                    break
        stored = ModelMessagesTypeAdapter.dump_json(run.all_messages())
    for text in ("No", None):
        agent.stored = stored
        async with shop.chat.turn("No") as turn:
            await agent.answer(ToolGate(turn), text)
        assert (agent.result(agent.results[0][0]), shop.board.writes) == ("not_run", [])


async def test_a_thread_that_is_resumed_under_a_new_message_does_not_make_its_pending_call(shop, world):
    sent = shop.begin(agent := LangChain(*shop.tools), "Wire it", [("wire", {}, "w")])
    await until(lambda: sent.turn)
    await world.request(shop.chat.id)
    async with shop.chat.turn("No") as turn:
        await sent.task
        await agent.answer(ToolGate(turn), None)
    assert (agent.result("w"), shop.board.writes) == ("not_run", [])


async def test_a_run_state_that_is_resumed_under_a_new_message_does_not_make_its_pending_call(shop):
    agent, config = OpenAIAgents(*shop.tools), RunConfig(tracing_disabled=True)
    agent.script, bare = [[NOTIFY]], agent.agent()
    bare.tools[3].needs_approval = True
    async with shop.chat.turn("Notify") as turn:
        state = (await Runner.run(fence(bare, ToolGate(turn)), "Notify", run_config=config)).to_state()
    async with shop.chat.turn("No") as turn:
        fenced = fence(bare, ToolGate(turn))
        state = await type(state).from_json(fenced, state.to_json())
        state.approve(state.get_interruptions()[0])
        await Runner.run(fenced, state, run_config=config)
    assert (agent.result("b"), shop.board.writes) == ("not_run", [])


async def test_a_session_drops_the_call_so_the_refusal_tells_of_it(shop):
    agent = OpenAIAgents(*shop.tools)
    agent.session = SQLiteSession("chat")
    await shop.late_commit(agent)
    await shop.say(agent, [NOTIFY], [("notify", {}, "c")])
    agent.session.close()
    assert [agent.result(id) for id, _ in agent.results] == ["refused", "notified"]


async def test_a_history_outlives_its_ledger_and_then_nothing_is_said_not_to_have_run(own, worlds, board):
    own.start_plane("--partitions", "2", "--retain", "1s", "--archive", "none")
    world, waiting = await worlds(own), []
    client = await world.connect(turns=True)
    for kind in AGENTS:
        shop = Shop(world, Chat(world, client, kind.__name__), board)
        agent = kind(*shop.tools)
        sent = await shop.interrupted(agent, [PAY], writes=len(waiting) + 1, idle=1)
        await shop.chat.stop()
        await shop.release(sent)
        waiting.append((shop, agent))
    for shop, agent in waiting:
        await until(lambda shop=shop: archived(world, shop.chat.id))
        await shop.say(agent, [NOTIFY])
        assert (agent.result("a"), agent.result("b")) == ("unknown", "notified")


async def notify(gate, board):
    try:
        return await gate.call("notify", {}, lambda: board.write("notified"))
    except TOOL_ERRORS as error:
        return gate.explain(error)


async def test_a_loop_of_ones_own_recovers_its_calls_and_says_what_it_sent(shop, chat, board):
    saved = {}

    async def first(turn):
        gate = ToolGate(turn)
        saved.update(gate.stamp)
        await gate.call("pay", {"cents": 500}, lambda: shop.tools[0](500), call_id="a", position="1")

    sent = chat.send("Pay", first)
    await until(lambda: board.writes)
    async with chat.turn("No", wait=0) as turn:
        gate = ToolGate(turn)

        def recover(id, stamp=saved):
            return gate.recover("pay", call_id=id, position="1", stamp=stamp)

        assert gate.resume(saved) is False
        with pytest.raises(rescind.Conflict, match="earlier turn"):
            await notify(gate, board)
        with pytest.raises(rescind.Conflict):
            gate.resume(saved | {"conversation": "another"})
        gate.check()
        unknown = await recover("a")
        others = [await recover("b"), await recover("b", None), await recover("b", {"version": 1})]
        assert [each["status"] for each in (unknown, *others)] == ["unknown", "not_run", "unknown", "unknown"]
        await shop.release(sent)
        # Both said that it was under way.
        await gate.told([turn.briefing, unknown])
        done = await recover("a")
        await gate.told("paid 500")
        assert (done["result"], (await notify(gate, board))["status"]) == ("paid 500", "refused")
        await gate.told([{"role": "tool", "content": json.dumps(done)}])
        assert await notify(gate, board) == "notified"


async def test_a_call_is_not_said_not_to_have_run_while_its_run_could_yet_make_it(world):
    client, intent = await world.connect(), await world.intent()
    (one, _), (other, _) = [await world.idle_run(client, intent) for _ in range(2)]
    told = await ToolGate(other).recover("pay", call_id="a", position="1", stamp=ToolGate(one).stamp)
    assert told["status"] == "unknown"


async def test_a_call_is_not_given_the_result_of_another_with_its_key(shop, chat):
    shop.released.set()
    async with chat.turn("Refund") as turn:
        gate = ToolGate(turn, DECLARED)

        def refund(id, cents):
            arguments = {"order": 1, "cents": cents}
            return gate.call("refund", arguments, lambda: shop.tools[1](1, cents), call_id=id, position="1")

        await refund("a", 9)
        with pytest.raises(rescind.Refused):
            await refund("b", 5)
    async with chat.turn("Well?") as turn:
        told = await ToolGate(turn, DECLARED).recover("refund", call_id="b", position="1", stamp=gate.stamp)
    assert ("result" in told, "refunded 9" in told["operations"][0]) == (False, True)


async def test_what_a_sub_agent_was_told_does_not_count_for_its_caller(shop, chat, board):
    await shop.late_commit(PydanticAI(*shop.tools))
    async with chat.turn("Go on") as turn:
        gate = ToolGate(turn, {"ask": Tool(read_only=True)})

        async def ask(then_write):
            await gate.told(str(await notify(gate, board)))
            return then_write and await notify(gate, board)

        await gate.call("ask", {}, lambda: ask(False))
        assert (await notify(gate, board))["status"] == "refused"
        assert await gate.call("ask", {}, lambda: ask(True)) == "notified"


@pytest.mark.parametrize("slow", ["model", "tool"])
async def test_a_blocking_langchain_turn_that_ends_late_leaves_the_next_turn_in_the_thread(world, hold, slow):
    profile, saver = await world.profile("worker", turns=True), InMemorySaver()
    thread = {"configurable": {"thread_id": "chat"}}

    class Model(GenericFakeChatModel):
        def bind_tools(self, *_, **__):
            return self

    def pay() -> str:
        """Pays."""
        hold()
        return "paid"

    def first_answers():
        if slow == "model":
            hold()
        yield AIMessage("", tool_calls=[{"name": "pay", "args": {}, "id": "a"}])

    def say(text, answers):
        with (
            rescind.blocking.connect(profile.url, profile.token) as client,
            client.turn("chat", text, wait=0) as turn,
        ):
            fenced = [LangChainFence(ToolGate(turn))]
            agent = create_agent(Model(messages=answers), [pay], middleware=fenced, checkpointer=saver)
            agent.invoke({"messages": [text]}, thread)

    first = world.spawn(asyncio.to_thread(say, "one", first_answers()))
    await until(lambda: hold.arrivals)
    await asyncio.to_thread(say, "two", iter(["answer two"]))
    hold.release()
    with pytest.raises(rescind.Revoked):
        await first
    assert saver.get(thread)["channel_values"]["messages"][-1].content == "answer two"
