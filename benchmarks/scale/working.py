"""The requests that are measured, and the CPU that each takes in every part."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import rescind
from benchmarks.scale.site import PATIENCE, Cpu, Site, for_each

AT_ONCE = 64


class Costs(NamedTuple):
    """CPU for each, above what the stack uses when idle."""

    lone_effect: Cpu
    effect: Cpu
    create: Cpu
    run: Cpu
    cancel: Cpu


@rescind.effect(reversibility="compensatable")
async def charge(op: rescind.Operation, order: str, cents: int) -> str:
    return f"payment-{order}"


async def perform(site: Site, intent: str, keys: range, version: int = 1) -> list[float]:
    """Effects in turn, in one run. Returns how long each took."""
    took = []
    async with site.worker.run(intent, version=version) as run:
        for key in keys:
            began = time.monotonic()
            await run.perform(charge(intent, 500), key=f"pay-{key}")
            took.append(time.monotonic() - began)
    return took


async def cancel_running(site: Site, intent: str, version: int = 1) -> tuple[float, rescind.Receipt]:
    """Opens a run and cancels its intent. The time is the cancel's, from its call to its return."""

    async def cancel() -> tuple[float, rescind.Receipt]:
        began = time.monotonic()
        receipt = await site.owner.cancel(intent)
        return time.monotonic() - began, receipt

    with contextlib.suppress(rescind.Revoked):
        async with asyncio.timeout(PATIENCE), site.worker.run(intent, version=version):
            cancelling = asyncio.create_task(cancel())
            await asyncio.Event().wait()
    return await cancelling


async def costs(count: int, seconds: float) -> Costs:
    async with Site() as site:
        used, took = await site.cpu_during(asyncio.sleep(seconds / 2))
        idle = used.times(1 / took)

        async def each(work: Awaitable[object], requests: int) -> Cpu:
            async def with_its_aftermath() -> None:
                await work
                await asyncio.sleep(seconds / 5)

            used, took = await site.cpu_during(with_its_aftermath())
            return used.less(idle.times(took)).times(1 / requests)

        async def each_of(
            intents: list[str], work: Callable[[str], Awaitable[object]], times: int = 1
        ) -> Cpu:
            return await each(for_each(intents, work, AT_ONCE), len(intents) * times)

        alone, *together = await site.new_intents(1 + AT_ONCE)
        keys = range(count * 4 // AT_ONCE + 1)
        lone_effect = await each(perform(site, alone, range(count)), count)
        effect = await each_of(together, lambda intent: perform(site, intent, keys), len(keys))
        create = await each(making := asyncio.create_task(site.new_intents(count)), count)
        run = await each_of(making.result(), lambda intent: perform(site, intent, range(0)))
        run_and_cancel = await each_of(making.result(), lambda intent: cancel_running(site, intent))

        await site.require_committed([alone, *together], count + AT_ONCE * len(keys))
        return Costs(lone_effect, effect, create, run, run_and_cancel.less(run))
