"""Stops one fleet, and prints each figure beside its target."""

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import anyio

import rescind
from benchmarks.fleet import programs
from benchmarks.fleet.fleet import GROUP, Cost, Fleet, Process, until
from benchmarks.scale.site import require
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.local.proxy import Message, Proxy, events
from rescind_reconciler import Limit

DEAF_RUNS = 50


def show(what: str, figure: str, met: bool | None = None, target: str = "") -> None:
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}{target and ': '}{target}]"
    print(f"  {what:38}{figure}{verdict}", flush=True)


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


async def collect(fleet: Fleet) -> float:
    """The same fleet and stop as in `judge`, with nothing else asked of it. Returns what that does."""
    await fleet.create(fleet.intents)
    await fleet.queue(fleet.intents)
    await fleet.put_in_flight()
    await fleet.start_workers()
    await fleet.start_neighbour()
    fleet.require_everything_on()
    before, began = fleet.cost(), time.monotonic()
    await fleet.cancel(GROUP)
    show("stops recorded", f"{await until(fleet.all_recorded) - began:.1f} s")
    done = await _collected(fleet, before, began)
    show("operations settled", f"{max(end for *_, end in await fleet.workers_saw('seals')) - began:.0f} s")
    return done - began


async def judge(fleet: Fleet, quiet_seconds: float, samples: int) -> float:
    """Returns the seconds from the cancel until everything was collected."""
    neighbour, quiet_from = await fleet.start_neighbour(), time.monotonic()
    await asyncio.sleep(quiet_seconds)
    quiet = await _rounds(neighbour, quiet_from, time.monotonic())
    lone = await fleet.start_worker()
    small = statistics.median([await _fence_of_one(fleet, n) for n in range(5 * samples + 1)])
    lone.kill()
    neighbour.kill()
    bare = statistics.median([await _bare_anyio(fleet.running) for _ in range(2 * samples - 1)])

    await _queue(fleet)
    await fleet.put_in_flight()
    show("tasks started", f"{await fleet.start_workers():,.0f} a second")
    try_late = await _deaf_runs(fleet)
    neighbour = await fleet.start_neighbour()
    fleet.require_everything_on()

    before, began = fleet.cost(), time.monotonic()
    await fleet.cancel(GROUP)
    fenced = time.monotonic()
    admitted = await try_late()
    new, queued_at = (await fleet.owner.create("Something new")).id, time.monotonic()
    await fleet.owner.result(new, await fleet.owner.submit(programs.quick(), new, version=1))
    show("a new task of the same tenant", f"{time.monotonic() - queued_at:.2f} s from submit to result")
    recorded = await until(fleet.all_recorded)
    show("stops recorded", f"{recorded - began:.1f} s")
    done = await _collected(fleet, before, began)

    started, stopped = await fleet.workers_saw("started"), await fleet.workers_saw("stopped")
    admitted += sum(at > fenced for at in started)
    tried = f"{DEAF_RUNS} tries and {fleet.tasks - fleet.running:,} queued"
    show("admitted after the fence", f"{admitted}, of {tried}", not admitted)
    require(not admitted and len(started) == len(stopped) == fleet.running, "the fence admits nothing")
    took = max(stopped) - began
    figure = f"{took:.2f} s, {took / bare:.1f}x bare anyio's {bare:.2f} s"
    show("running tasks stopped", figure, took <= 3 * bare, "3x")
    _judge_seals(await fleet.workers_saw("seals"), fleet.operations, began)
    await _judge_neighbour(neighbour, quiet, began, recorded, done)
    show("control plane during the stop", f"at most {fleet.peak:.0f} MB")
    await _check_receipt(fleet)

    # Another group would take minutes to create.
    fences = [
        fenced - began,
        *[await _fence_again(fleet, n) for n in range(1, 1 if fleet.grouped else samples)],
    ]
    took, each = statistics.median(fences), ", ".join(f"{fence * 1000:.1f}" for fence in fences)
    figure = f"{took * 1000:.1f} ms, {took / small:.1f}x the {small * 1000:.1f} ms of one (samples: {each})"
    show("fence", figure, took <= 2 * small, "2x")
    return done - began


async def _collected(fleet: Fleet, before: Cost, began: float) -> float:
    done = await until(fleet.all_collected, 0.5)
    each = Cost(*((now - then) / fleet.tasks for now, then in zip(fleet.cost(), before, strict=True)))
    show("everything recorded and collected", f"{done - began:.1f} s")
    cpu = f"{each.plane * 1000:.2f} ms in the control plane, {each.redis * 1000:.2f} ms in Redis"
    show("for each task", f"{cpu}, {each.commands:.0f} commands")
    return done


async def _bare_anyio(count: int) -> float:
    """Seconds to cancel this many idle tasks in one task group, with no network and nothing to record."""
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(anyio.sleep_forever)
        await anyio.sleep(0.5)
        began = time.monotonic()
        group.cancel_scope.cancel()
    return time.monotonic() - began


async def _fence_of_one(fleet: Fleet, number: int) -> float:
    await fleet.owner.create("One", id=(name := f"one-{number}"), groups=[name])
    await fleet.owner.submit(programs.wait(name), name, version=1)
    await asyncio.sleep(0.3)
    began = time.monotonic()
    await fleet.cancel(name)
    return time.monotonic() - began


async def _fence_again(fleet: Fleet, number: int) -> float:
    """Of another intent with as many tasks, and as many of them running, once the last is collected."""
    await until(fleet.all_collected, 0.5)
    for worker in fleet.workers:
        worker.kill()
    await fleet.create([name := f"{GROUP}-{number}"])
    await fleet.queue([name] * fleet.tasks)
    await fleet.start_workers()
    await asyncio.sleep(0.5)
    began = time.monotonic()
    await fleet.cancel(name)
    return time.monotonic() - began


async def _queue(fleet: Fleet) -> None:
    fifth = fleet.tasks // 5
    parts = fleet.intents[:fifth], fleet.intents[fifth:]
    await fleet.create(parts[0])
    early = fleet.megabytes()
    await fleet.create(parts[1] if fleet.grouped else [])
    empty = await fleet.stored_bytes()
    await fleet.queue(parts[0])
    early = early if fleet.grouped else fleet.megabytes()
    await fleet.queue(parts[1])
    late, each = fleet.megabytes(), (await fleet.stored_bytes() - empty) / fleet.tasks
    show("a queued task in Redis", f"{each:,.0f} bytes, its intent apart", each <= 1024, "1 KiB")
    growth = f"{early:.0f} MB at {fifth:,}, {late:.0f} MB at {fleet.tasks:,}"
    show("control plane", growth, late <= 1.1 * early, "flat")


async def _deaf_runs(fleet: Fleet) -> Callable[[], Awaitable[int]]:
    """Runs that hear no event and no heartbeat, so that nothing but the gate can stop them."""
    profile = fleet.stack.profiles["worker"]
    proxy = await fleet.enter_async_context(Proxy(port := urlsplit(profile.url).port))
    client = await fleet.connect(Profile(profile.url.replace(f":{port}", f":{proxy.port}"), profile.token))
    opened, go = asyncio.Semaphore(0), asyncio.Event()

    def news(message: Message) -> bool:
        return events(message) or b'"missed":[[' in message.payload

    async def late(intent: str) -> bool:
        try:
            async with client.run(intent, version=1) as run:
                opened.release()
                await go.wait()
                await run.perform(programs.nothing(), key=run.id)
                return True
        except rescind.Revoked:
            require(run.token.via == "gate", "only the gate stops a deaf run")
        return False

    async def try_late() -> int:
        go.set()
        return sum(await tries)

    fleet.enter_context(proxy.trap(news))
    tries = asyncio.gather(*map(late, fleet.intents[:: fleet.tasks // DEAF_RUNS]))
    for _ in range(DEAF_RUNS):
        await opened.acquire()
    return try_late


def _judge_seals(seals: list[Any], operations: int, began: float) -> None:
    require(len(seals) >= operations, "each operation is sealed")
    limit, at_once, a_second, early = Limit(), 0, 0, 0
    for target in programs.TARGETS:
        own = sorted((start, end, kind) for name, kind, start, end in seals if name == target)
        changes = sorted(change for start, end, _ in own for change in ((start, 1), (end, -1)))
        at_once = max(at_once, *itertools.accumulate(step for _, step in changes))
        a_second = max(
            a_second, *(sum(t < own[n][0] + 1 for t, _, _ in own[n : n + 999]) for n in range(len(own)))
        )
        last_grave = max(start for start, _, kind in own if kind == "irreversible")
        early += sum(start < last_grave - 0.1 for start, _, kind in own if kind == "reversible")
    within = at_once <= limit.at_once and a_second <= limit.a_second
    seen = f"{at_once} at once, {a_second} in a second"
    show("most that a target saw", seen, within, f"{limit.at_once} and {limit.a_second}")
    require(within, "no target sees more than its limit")
    show("reversible sealed before irreversible", f"{early} of {operations // 2:,}", not early)
    show("operations settled", f"{max(end for *_, end in seals) - began:.0f} s")


async def _rounds(neighbour: Process, start: float, end: float) -> list[Any]:
    await asyncio.sleep(end + 1 - time.monotonic())
    return [found for found in await neighbour.seen("rounds") if start <= found[0] < end]


async def _judge_neighbour(
    neighbour: Process, quiet: list[Any], began: float, recorded: float, done: float
) -> None:
    refused = len(await neighbour.seen("refused"))
    show("other tenant refused", f"{refused} times", not refused)
    for period, end in (("while stopping", recorded), ("throughout", done)):
        during = await _rounds(neighbour, began, max(end, began + 1))
        for column, what in ((1, "effect"), (2, "task")):
            calm, busy = (p99([found[column] for found in rounds]) for rounds in (quiet, during))
            figure = f"{busy * 1000:.0f} ms, {busy / calm:.1f}x the quiet {calm * 1000:.0f} ms"
            show(f"its {what}, p99 {period}", f"{figure} ({len(during)} samples)", busy <= 5 * calm, "5x")


async def _check_receipt(fleet: Fleet) -> None:
    began = time.monotonic()
    receipt = await (fleet.owner.group_receipt(GROUP) if fleet.grouped else fleet.owner.receipt(GROUP))
    show("receipt", f"{time.monotonic() - began:.2f} s")
    sealed = receipt.counts[rescind.State.NOT_COMMITTED]
    found = receipt.certain, sealed, receipt.dropped_tasks, receipt.runs.stopped
    expected = True, fleet.operations, fleet.tasks - fleet.running, fleet.running + DEAF_RUNS
    require(found == expected, f"the receipt accounts for everything: {receipt.summary}")
