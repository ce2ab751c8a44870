"""What the commonest calls take, one at a time: tool calls, the start of a turn, and effects over HTTP.

It exits with 1 if some work was not really done.
"""

import argparse
import asyncio
import contextlib
import gc
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

import uvloop

import rescind
from benchmarks import machine, options, tables
from benchmarks.http_client import HttpClient
from benchmarks.options import size
from benchmarks.scale.site import PATIENCE, Site, require
from rescind.tools import Tool, ToolGate

EFFECT = "An effect, through the SDK"


@dataclass(frozen=True)
class Sizes:
    rounds: int = size(10, "in which the rows take turns, after one that warms up")
    samples: int = size(50, "calls for each row in a round")


@contextlib.contextmanager
def timing(took: list[float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    took.append(time.perf_counter() - began)


class Calls:
    """Each public method makes `count` calls of one kind, checks them, and returns how long each took."""

    def __init__(self, site: Site, backend: rescind.Client, file: IO[bytes], count: int) -> None:
        self._site, self._backend, self._file, self._count = site, backend, file, count
        self._chats = 0

    async def effects(self) -> list[float]:
        @rescind.effect(reversibility="compensatable")
        async def refund(op: rescind.Operation, order: int) -> str:
            return self._write()

        intent = await self._site.new_intent()
        async with self._site.worker.run(intent, version=1) as run:
            took = await self._each(lambda order: run.perform(refund(order), key=f"refund-{order}"))
        return await self._checked(took, intent)

    async def bare_tools(self, writes: bool) -> list[float]:
        return await self._checked(await self._each(lambda _: self._tool(writes)), writes=writes)

    async def fenced_tools(self, writes: bool) -> list[float]:
        intent = await self._site.new_intent()
        async with self._site.worker.run(intent, version=1) as run:
            gate, tool = ToolGate(run, {"tool": Tool(read_only=not writes)}), partial(self._tool, writes)
            took = await self._each(
                lambda n: gate.call("tool", {"order": n}, tool, call_id=f"call-{n}", position=f"response-{n}")
            )
        return await self._checked(took, intent, writes)

    async def over_http(self, tools: bool) -> list[float]:
        intent = await self._site.new_intent()
        return await self._checked(await asyncio.to_thread(self._as_http_agent, intent, tools), intent)

    async def first_turns(self) -> list[float]:
        return [await self._turn(self._new_chat(), 1) for _ in range(self._count)]

    async def later_turns(self) -> list[float]:
        chat = self._new_chat()
        return [await self._turn(chat, number + 1) for number in range(self._count + 1)][1:]

    async def interrupting_turns(self) -> list[float]:
        chat, took = self._new_chat(), []

        async def until_interrupted(running: asyncio.Future[None]) -> None:
            with contextlib.suppress(rescind.Revoked):
                async with self._backend.turn(chat, "Refund my order"):
                    running.set_result(None)
                    await asyncio.Event().wait()

        for number in range(self._count):
            async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as tasks:
                tasks.create_task(until_interrupted(running := asyncio.Future()))
                await running
                took.append(await self._turn(chat, 2 * number + 2))
        return took

    def _write(self) -> str:
        self._file.write(b".")
        return "refunded"

    async def _tool(self, writes: bool) -> str:
        if writes:
            return self._write()
        self._file.seek(0)
        return self._file.read().decode()

    async def _each(self, call: Callable[[int], Awaitable[object]]) -> list[float]:
        took: list[float] = []
        for number in range(self._count):
            with timing(took):
                await call(number)
        return took

    def _as_http_agent(self, intent: str, tools: bool) -> list[float]:
        path, took = f"/v1/intents/{intent}", list[float]()
        with contextlib.closing(HttpClient(self._site.http, self._site.profile("worker").token)) as api:
            run = f"{path}/runs/{api.post(f'{path}/runs', version=1, lease=PATIENCE)['run']}"

            def effect(n: int) -> None:
                key, declared = f"refund-{n}", {"name": "refund", "reversibility": "compensatable"}
                ticket = api.post(f"{run}/admit", key=key, effect=declared, arguments={"order": n})["ticket"]
                report = {"ticket": ticket, "outcome": "committed", "result": self._write()}
                api.post(f"{path}/operations/{key}/report", **report)

            def tool(n: int) -> None:
                call = {"arguments": {"order": n}, "call_id": f"call-{n}", "position": f"response-{n}"}
                op = api.post(f"{run}/calls", name="tool", **call)["operation"]
                report = {"ticket": op["ticket"], "outcome": "returned", "result": self._write()}
                api.post(f"{run}/calls/report", key=op["key"], **report)

            for number in range(self._count):
                with timing(took):
                    (tool if tools else effect)(number)
            api.post(f"{run}/close", ending="finished")
        return took

    def _new_chat(self) -> str:
        self._chats += 1
        return f"chat-{self._chats}"

    async def _turn(self, chat: str, number: int) -> float:
        began = time.perf_counter()
        async with self._backend.turn(chat, "No, only half") as turn:
            took = time.perf_counter() - began
            require(turn.number == number, f"turn {number} of a conversation came as turn {turn.number}")
        return took

    async def _checked(self, took: list[float], intent: str = "", writes: bool = True) -> list[float]:
        wanted, written = self._count * writes, self._file.tell()
        require(written == wanted, f"{written} writes reached the file, and not {wanted}")
        self._file.truncate(self._file.seek(0))
        if intent:
            await self._site.require_committed([intent], wanted)
        return took


async def measure(sizes: Sizes) -> dict[str, list[float]]:
    async with Site() as site:
        admin = await site.connect("admin")
        token, _ = await admin.create_token("chat", "worker", grants=[rescind.Grant()], turns=True)
        file = site.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        calls = Calls(site, await site.connect("worker", token), file, sizes.samples)
        rows = {
            EFFECT: calls.effects,
            "A tool that writes, bare": partial(calls.bare_tools, writes=True),
            "A tool that writes, fenced": partial(calls.fenced_tools, writes=True),
            "A tool that reads, bare": partial(calls.bare_tools, writes=False),
            "A tool that reads, fenced": partial(calls.fenced_tools, writes=False),
            "Starting a conversation's first turn": calls.first_turns,
            "Starting a later turn": calls.later_turns,
            "Starting a turn that interrupts another": calls.interrupting_turns,
            "An effect, over HTTP": partial(calls.over_http, tools=False),
            "A tool that writes, over HTTP": partial(calls.over_http, tools=True),
        }
        found = defaultdict[str, list[float]](list)
        for number in range(sizes.rounds + 1):
            for what, row in rows.items():
                took = await row()
                found[what] += took if number else []
                # One row's background work is not to be timed as the next one's.
                await site.caught_up()
        return found


def show(found: dict[str, list[float]]) -> None:
    def cells(what: str, took: list[float]) -> list[str]:
        p50, p99 = statistics.median(took), sorted(took)[math.ceil(0.99 * len(took)) - 1]
        times = (f"{seconds * 1000:.{3 if seconds < 0.0001 else 2}f}" for seconds in (p50, p99))
        return [what, *times, f"{p50 / statistics.median(found[EFFECT]):.2f}x"]

    headings = f"{len(found[EFFECT]):,} calls of each", "p50, ms", "p99, ms", "p50, beside the first row"
    tables.table(headings, (cells(*row) for row in found.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.everyday", description=__doc__)
    _, given = options.parse(parser, Sizes)
    print(f"{machine.describe()}, {machine.servers()}", flush=True)
    # As `rescind worker` has it.
    gc.freeze()
    gc.set_threshold(20_000)
    show(uvloop.run(measure(given)))
