"""Compares the turns of a new conversation with those of a long one, and what retention spends on each.

It exits with 1 if some work was not really done. A missed target is printed, and is no error.
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import uvloop

import rescind
from benchmarks import machine, options
from benchmarks.options import size
from benchmarks.scale.report import FLAT
from benchmarks.scale.site import PATIENCE
from benchmarks.turns.conversation import CYCLE, POLICY, Conversation
from benchmarks.turns.stack import Stack

Figures = dict[str, float]


@dataclass(frozen=True)
class Sizes:
    turns: int = size(1000, "that the long conversation has had before it is measured")
    rounds: int = size(9, f"of {CYCLE} turns in each conversation, counted; and as many again, timed")


async def grown(stack: Stack, id: str, turns: int) -> Conversation:
    await (chat := Conversation(stack, id)).say()
    while chat.turns + CYCLE <= turns + 1:
        await chat.cycle()
    await stack.settled(id)
    return chat


async def counted(stack: Stack, chat: Conversation) -> Figures:
    async with stack.counting() as counts:
        await chat.cycle()
        await stack.settled(chat.id)
    figures = {
        f"{sender}: {measure} a turn": counts[chat.id, sender, measure] / CYCLE
        for sender, measure in itertools.product(("gate", "reconciler"), ("commands", "bytes"))
    }
    return figures | {"jobs left waiting": len(stack.jobs(chat.id))}


async def timed(stack: Stack, chat: Conversation) -> Figures:
    """Apart from the counts, since watching Redis slows it and adds to what it sends."""
    sent, began = stack.bytes_out(), time.monotonic()
    await chat.cycle()
    took = time.monotonic() - began
    await stack.settled(chat.id)
    return {"bytes out of Redis a turn": (stack.bytes_out() - sent) / CYCLE, "ms a turn": took * 1000 / CYCLE}


async def compare_turns(stack: Stack, long: Conversation, rounds: int) -> None:
    """The two alternate, so that a drift in the machine does not pass for growth."""
    first, found = long.turns + 1, defaultdict[str, tuple[list[float], list[float]]](lambda: ([], []))
    for number, measure in enumerate([counted, timed] * rounds):
        pair = [(0, await grown(stack, f"new-{number:03}", 1)), (1, long)]
        for side, chat in pair if number // 2 % 2 else reversed(pair):
            for what, figure in (await measure(stack, chat)).items():
                found[what][side].append(figure)
    print(
        f"\nTurns 2 to {1 + CYCLE}, and turns {first:,} to {long.turns:,}: median (and range) of the rounds"
    )
    for what, (early, late) in found.items():
        row(what, early, late)


async def compare_retention(stack: Stack, short: Conversation, long: Conversation) -> None:
    chats = short, long
    stack.serve("--role", "reconciler", "--retain", "1s", "--archive", "none")
    async with stack.counting() as looking:
        await asyncio.sleep(3)
    for chat in chats:
        await chat.say(idle=1)
    async with stack.counting() as removing, asyncio.timeout(10 * PATIENCE):
        for chat in chats:
            with contextlib.suppress(rescind.Archived):
                while await stack.person.get(chat.id):  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
            await stack.settled(chat.id)
    print(f"\nRetention's commands, for conversations of {short.turns:,} and of {long.turns:,} turns")
    row("to pass over it for 3 s", *([looking[c.id, "reconciler", "commands"]] for c in chats))
    row("to remove it, a turn", *([removing[c.id, "reconciler", "commands"] / c.turns] for c in chats))


def row(what: str, early: list[float], late: list[float]) -> None:
    ratio = statistics.median(late) / statistics.median(early)
    cells = (
        f"{statistics.median(side):,.1f} ({min(side):,.1f} to {max(side):,.1f})" for side in (early, late)
    )
    verdict = f"{ratio:.2f}x {'MET' if ratio <= FLAT else 'MISSED'}"
    print(f"  {what:30}{''.join(f'{cell:36}' for cell in cells)}{verdict}", flush=True)


async def main(sizes: Sizes) -> None:
    print(f"{machine.describe()}, {machine.servers()}", flush=True)
    async with Stack() as stack:
        await stack.person.apply_policy(POLICY)
        # Their ids are as long as those of the new ones, since every key has the id.
        short, long = (
            await grown(stack, "shorter", sizes.turns // 10),
            await grown(stack, "longest", sizes.turns),
        )
        await compare_turns(stack, long, sizes.rounds)
        await compare_retention(stack, short, long)


if __name__ == "__main__":
    _, given = options.parse(
        argparse.ArgumentParser("python -m benchmarks.turns", description=__doc__), Sizes
    )
    uvloop.run(main(given))
