"""A call that guesses its key needs no request to find it, and gets the key that it would have been given."""

import asyncio
import random

import pytest

import rescind
from rescind.tools import Tool, ToolGate, operation
from rescind_fence import limits
from rescind_fence.model import call_keys
from tests.support.tool_calls import caller


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent()))[0]


async def test_a_write_is_two_requests_and_a_read_is_none(run, monkeypatch):
    sender, sent = run._state.session.caller, []
    send = sender.send

    def counted(request, *rest):
        if request.method.startswith(("call.", "operation.")):
            sent.append(request.method.partition(".")[2])
        return send(request, *rest)

    monkeypatch.setattr(sender, "send", counted)
    tools = {"pay": Tool(key=lambda seat: seat), "look": Tool(read_only=True)}
    gate, positions = ToolGate(run, tools), iter("abcdefgh")

    async def requests(name, seat):
        sent.clear()
        await gate.call(name, {"seat": seat}, lambda: seat, call_id="0", position=next(positions))
        return " ".join(sent)

    assert await requests("look", "14C") == ""
    assert await requests("pay", "14C") == await requests("book", "14C") == "admit report"
    assert await requests("book", "14C") == "admit identify admit report"
    assert await requests("book", "14C") == await requests("book", "15C") == "identify admit report"
    assert await requests("book", "16C") == "admit report"


@pytest.mark.parametrize("seed", range(2))
async def test_guessing_changes_neither_what_runs_nor_what_is_answered(world, seed):
    client = await world.connect()

    async def play(guessing):
        run, dice, ran = (await world.idle_run(client, await world.intent()))[0], random.Random(seed), []

        async def make(gate, seat, call_id, position, ending):
            async def book():
                ran.append(key := operation().key)
                if ending:
                    raise ending
                return key

            gate._shared.guessing = guessing
            try:
                return await gate.call("book", {"seat": seat}, book, call_id=call_id, position=position)
            except (rescind.RescindError, KeyError) as error:
                return type(error).__name__

        gates, answers = [ToolGate(it, default=Tool(wait=0)) for it in (run, run.within("part"))], []
        for _ in range(20):
            gate, seat, position = dice.choice(gates), dice.randrange(6), dice.choice("ab")
            ending = dice.choice([None, None, None, KeyError("taken"), TimeoutError()])
            together = [dice.choice("012") for _ in range(1 if ending else dice.randint(1, 2))]
            calls = (make(gate, seat, id, position, ending) for id in dict.fromkeys(together))
            answers.append(await asyncio.gather(*calls))
        return sorted(ran), answers

    assert await play(guessing=True) == await play(guessing=False)


async def test_a_wrong_guess_leaves_nothing_and_stays_wrong_for_a_resend(world):
    run, stem = await caller(world), call_keys.stem("book", {})
    key, call_id = call_keys.key(stem, "", "", 0), limits.digest("call_1")
    body = {"authority": run.authority, "scope": "", "key": key, "effect": {"name": "book"}, "arguments": {}}
    body |= {"link": {"call": "1" * 32}, "first": {"call_id": call_id, "written": limits.digest(stem)}}

    # As release 0.1 keyed this call.
    await run.commit(f"{stem}:{call_id[:12]}")
    assert await run.line.ok(run.token, "operation.admit", body, "a" * 24) == {}
    assert await run.line.ok(run.token, "operation.admit", body | {"first": {}}, "a" * 24) == {}
    for _ in ("sent", "resent"):
        admission = await run.line.ok(run.token, "operation.admit", body | {"first": {}}, "b" * 24)
        assert admission["attempt"] == 1
    for wrong, cause in [({"key": "seat"}, "first call"), ({"link": None}, "linked call")]:
        answer = await run.line.call(run.token, "operation.admit", body | wrong)
        assert cause in answer["problem"]["message"]
