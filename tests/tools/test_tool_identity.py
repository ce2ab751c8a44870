"""Whether a tool call is the same as an earlier one, and whose probe or seal speaks for it."""

import asyncio
import contextlib
import functools
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import pytest

import rescind
from benchmarks.frameworks.agents import FRAMEWORKS
from rescind.tools import Tool, ToolGate
from rescind.tools._target_digest import target_digest
from tests.support.harness import until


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


@pytest.mark.parametrize("position", [None, "turn 1"])
async def test_agents_in_other_scopes_may_use_the_same_id(run, board, position):
    for scope in ("alice", "bob", "alice"):
        await make(ToolGate(run.within(scope)), board, "ring", position=position)
    assert board.writes == ["ring"] * 2


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
async def test_a_new_conversation_makes_new_calls_though_it_repeats_an_old_one(run, board, framework):
    def ring() -> str:
        return board.write("ring")

    for _ in range(2):
        await framework([ring], [[("ring", {})]], ToolGate(run)).run()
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
    def tool(url):
        return Tool(seal=lambda op: rescind.Committed("paid") if url == "http://a" else rescind.Absent())

    intent, here, there = await world.intent(), "http://a", "http://b"

    async def know(url):
        run, _ = await world.idle_run(await world.connect(), await world.intent())
        await ToolGate(run, {"pay": tool(url)}).call("pay", {}, lambda: None)

    await know(there)
    profile = await world.profile("worker")
    async with rescind.connect(profile.url, profile.token) as client, client.run(intent, version=1) as run:
        # As if it had died before it could be asked.
        client._session.responder.closing = True
        with pytest.raises(rescind.Ambiguous) as unknown:
            await ToolGate(run, {"pay": tool(here)}).call("pay", {}, Shop().pay)
    receipt = await world.owner.cancel(intent, wait=2)
    assert (receipt.certain, receipt.counts.get("not_committed", 0)) == (False, 0)
    await know(here)
    await world.reaches(intent, unknown.value.key, "committed")


def seal_of(setting):
    return lambda op: setting


class Account:
    def __init__(self, tenant):
        self.tenant = tenant


SETTINGS = [
    *("1", "2", 1, 2, {"account": "1"}, {"account": "2"}, ["1"], ["2"], {"1", "a"}, {"2", "a"}),
    *(Account(1), Account(2), Account({"deep": [Account(1)]}), Account({"deep": [Account(2)]})),
]


def test_what_a_seal_was_made_for_is_the_same_in_every_process_just_if_its_settings_are():
    script = (
        "from tests.tools.test_tool_identity import *; "
        "print(*(target_digest([seal_of(s)]) for s in SETTINGS))"
    )
    elsewhere = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    here = [target_digest([seal_of(setting)]) for setting in SETTINGS]
    assert (elsewhere.stdout.split(), len(set(here))) == (here, len(SETTINGS))


def test_a_seal_whose_settings_cannot_be_read_matches_no_other():
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        for setting in (db, SimpleNamespace(db=db), Account(db), list(range(10_000))):
            assert target_digest([seal_of(setting)]) != target_digest([seal_of(setting)])
