"""Whether a tool call is the same as an earlier one, and whose probe or seal speaks for it."""

import asyncio
import functools
import subprocess
import sys

import pytest

import rescind
from rescind._tools.made_for import made_for
from rescind.tools import Tool, ToolGate
from tests.harness import until


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


async def make(gate, board, name, call_id="0", position=None, **arguments):
    write = functools.partial(board.write, " ".join([name, *map(str, arguments.values())]))
    return await gate.call(name, arguments, write, call_id=call_id, position=position)


@pytest.mark.parametrize("fresh", [False, True], ids=["one gate", "a gate for each"])
@pytest.mark.parametrize("by_name", [False, True], ids=["one tool", "two tools"])
async def test_open_close_open_under_one_id_all_run(run, board, fresh, by_name):
    gate, states = ToolGate(run), ["open", "close"] * 2 + ["open"]
    for state in states:
        gate = ToolGate(run) if fresh else gate
        await (make(gate, board, state) if by_name else make(gate, board, "valve", state=state))
    assert [write.split()[-1] for write in board.writes] == states


async def test_an_id_that_comes_round_again_is_a_new_call_unless_a_checkpoint_was_resumed(run, board):
    gate = ToolGate(run)
    for resumed in (False, False, True):
        if resumed:
            gate.resume(gate.stamp)
        for name in "ab":
            await make(gate, board, name, call_id=name)
    assert board.writes == list("abab")


async def test_a_position_tells_a_replay_from_the_same_call_in_the_next_response(run, board):
    for position in "1212":
        await make(ToolGate(run), board, "ring", position=position)
    assert board.writes == ["ring"] * 2


async def test_calls_made_together_each_run_and_are_each_replayed(run, board):
    gate = ToolGate(run)
    for _ in range(2):
        await asyncio.gather(*(make(gate, board, "ring", call_id=id) for id in "abc"))
    assert board.writes == ["ring"] * 3


async def test_equal_numbers_are_one_call_however_they_are_spelled(run, board):
    for cents in (5, 5.0):
        await make(ToolGate(run), board, "pay", cents=cents)
    assert board.writes == ["pay 5"]


async def test_a_result_that_a_pause_kept_from_the_model_is_what_its_retry_gets(world, board, hold):
    client, intent = await world.connect(), await world.intent()

    async def agent(call_id):
        async with client.run(intent, version=1) as run:
            return await ToolGate(run).call("pay", {}, lambda: hold() or board.write("paid"), call_id=call_id)

    run, _ = await world.idle_run(client, intent)
    first = world.spawn(agent("1"))
    await until(lambda: hold.arrivals)
    await world.owner.pause(intent)
    await until(lambda: run.token.revoked)
    hold.release()
    with pytest.raises(rescind.Revoked):
        await first
    await world.owner.resume(intent)
    assert (await agent("2"), board.writes) == ("paid", ["paid"])


class Shop:
    def __init__(self, url=None):
        self.url, self.paid, self.refunded = url, [], []

    def seal(self, op):
        return rescind.Committed("paid") if op.key in self.paid else rescind.Absent()

    def pay(self):
        self.paid.append(rescind.tools.operation().key)
        raise TimeoutError

    def tool(self):
        return Tool(seal=self.seal, compensate=lambda op: self.refunded.append(op.undoes.key))


@pytest.mark.parametrize("urls", [("http://a", "http://b"), (None, None)], ids=["named", "alike"])
async def test_each_operation_is_sealed_and_undone_at_its_own_shop(world, urls):
    client, shops = await world.connect(), [Shop(url) for url in urls]
    for number, shop in enumerate(shops):
        run, _ = await world.idle_run(client, intent := await world.intent())
        with pytest.raises(rescind.Ambiguous) as unknown:
            await ToolGate(run, {"pay": shop.tool()}).call("pay", {}, shop.pay, call_id=str(number))
        await world.reaches(intent, unknown.value.key, "committed")
        await world.owner.undo(intent)
        assert shop.refunded == shop.paid == [unknown.value.key]


async def test_a_process_that_has_another_shops_seal_does_not_answer(world):
    intent, here, there = await world.intent(), Shop("http://a"), Shop("http://b")

    async def know(shop):
        run, _ = await world.idle_run(await world.connect(), await world.intent())
        await ToolGate(run, {"pay": shop.tool()}).call("pay", {}, lambda: None)

    await know(there)
    profile = await world.profile("worker")
    async with rescind.connect(profile.url, profile.token) as client, client.run(intent, version=1) as run:
        # As if it had died before it could be asked.
        client._session.answerer.closing = True
        with pytest.raises(rescind.Ambiguous) as unknown:
            await ToolGate(run, {"pay": here.tool()}).call("pay", {}, here.pay)
    receipt = await world.owner.cancel(intent, wait=2)
    assert (receipt.certain, receipt.counts.get("not_committed", 0)) == (False, 0)
    await know(here)
    await world.reaches(intent, unknown.value.key, "committed")


def test_what_a_seal_was_made_for_is_the_same_in_every_process_and_as_it_is_used():
    script = "from tests.test_tool_identity import *; print(made_for([Shop('http://a').seal]), end='')"
    shop = Shop("http://a")
    shop.paid.append("one")
    elsewhere = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert elsewhere == made_for([shop.seal]) != made_for([Shop("http://b").seal])
