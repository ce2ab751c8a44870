"""Conversations and observe-only work, as the command line shows them."""

import asyncio
import re
import subprocess

import pytest

import rescind
from tests.support.chats import Chat
from tests.support.harness import RESCIND

HOSTILE = "[red]x\x1b[2J"


@rescind.effect(reversibility="compensatable")
async def refund(op) -> None: ...


@refund.compensate
async def charge_again(op) -> None: ...


@rescind.effect(timeout=0.2)
async def mail(op) -> None:
    raise ConnectionError("no reply")


async def test_turns_are_listed_and_stopped_and_no_view_calls_that_a_cancel_or_an_achievement(world, cli):
    chat = Chat(world, await world.connect(turns=True), "c")
    async with chat.turn(HOSTILE, idle=1) as turn:
        await turn.perform(refund(), "early")
    await world.status_becomes("c", "completed")
    shown, listed = await asyncio.gather(cli("get", "c"), cli("list"))
    assert ("idle" in shown, "idle" in listed, "completed" in shown + listed) == (True, True, False)

    async with chat.turn("write to her") as turn:
        with pytest.raises(rescind.Ambiguous):
            await turn.perform(mail(), "letter")
    await world.owner.resolve("c", "letter", "not_committed", reason="not sent")
    running = await chat.running("refund it", lambda turn: turn.perform(refund(), "late"), id="m3")
    stopped = await cli("stop-turn", "c", "m3", "-r", "wrong order")
    assert (await running.task).kind == "cancelled"
    assert "turn 3 alone" in stopped
    assert ("late" in stopped, "early" in stopped, "undo ID --key" in stopped) == (True, False, True)

    views = [("turns", "c"), ("get", "c"), ("history", "c"), ("replay", "c"), ("explain", "c", "late")]
    turns, *rest = await asyncio.gather(*(cli(*view) for view in views))
    third, second, first = turns.split("\n\n")
    assert ("stopped" in third, "'late': committed" in third, "not_committed" in second) == (True,) * 3
    assert (first.count("\ndid"), "'early'" in first, "[red]x\\x1b[2J" in first) == (1, True, True)
    for shown in rest:
        assert ("turn 3 stopped" in shown, "turn 1 stopped" in shown) == (True, False)
        assert not re.search(r"\b(cancelled|cancel_requested|completed)", shown), shown
    assert "no conversation 'typo'" in await cli("stop-turn", "typo")


async def test_a_turns_settled_receipt_warns_of_doubt_in_another_turn(world, cli):
    chat = Chat(world, await world.connect(turns=True), "c")
    async with chat.turn("write to her") as turn:
        with pytest.raises(rescind.Ambiguous):
            await turn.perform(mail(), "letter")
    await chat.say("thanks", wait=0)
    command = [*RESCIND, "stop-turn", "c", "--json"]
    ended = await asyncio.to_thread(subprocess.run, command, env=cli.env, capture_output=True, text=True)
    assert (ended.returncode, '"settled":true' in ended.stdout) == (0, True)
    assert "whole conversation, 1 operation is unsettled" in ended.stderr
    page = await cli("turns", "c", "--json")
    assert [[op["key"] for op in turn["operations"]] for turn in page["items"]] == [[], ["letter"]]


async def test_observe_only_work_is_never_shown_as_fenced(world, cli):
    assert "NOT FENCED" in await cli("create", "Refund", "--id", "o", "--group", "g", "--observe-only")
    assert "NOT be fenced" in await cli("group", "cancel", "g", "--dry-run")
    async with (await world.connect()).run("o", version=1) as run:
        await world.owner.cancel_group("g")
        await run.perform(refund(), "late")
    stops = await asyncio.gather(
        cli("cancel", "o", "--wait", "0", exits=9), cli("group", "receipt", "g", exits=9)
    )
    assert all("not fenced" in shown and "outside the gate" not in shown for shown in stops)
    listed, ledger, explained = await asyncio.gather(
        cli("list"), cli("operations", "o"), cli("explain", "o", "late")
    )
    assert "NOT FENCED" in ledger
    assert ("NOT FENCED" in listed, "NOT FENCED" in explained, "raised the" in explained) == (
        True,
        True,
        False,
    )
    assert all("would have been refused: intent_cancelled" in shown for shown in (stops[0], explained))
