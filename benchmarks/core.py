"""Cancel-to-token latency, effect latency and effects a second, on a throwaway `rescind dev` stack.

Authentication, history and fsync are all on. The effect does nothing, so the time is Rescind's alone.
"""

import argparse
import asyncio
import itertools
import os
import platform
import statistics
import time
from collections.abc import Sequence

import uvloop

import rescind
from rescind_controlplane.local import programs
from rescind_controlplane.local.launch import temporary_stack

WARM_UP = 50
_ids = itertools.count()


@rescind.effect
async def nothing(op: rescind.Operation, order: str, cents: int) -> str:
    return "done"


async def new_intent(owner: rescind.Client) -> str:
    return (await owner.create("Benchmark", id=f"intent-{next(_ids)}")).id


async def cancel_to_token(owner: rescind.Client, worker: rescind.Client, rest: float) -> float:
    """From calling `cancel` on one connection to the cancellation of a run's body on another."""
    intent = await new_intent(owner)
    try:
        async with worker.run(intent, version=1):
            await asyncio.sleep(rest)
            started = time.perf_counter()
            cancelling = asyncio.create_task(owner.cancel(intent))
            try:
                await asyncio.Event().wait()
            finally:
                stopped = time.perf_counter()
    except rescind.Revoked:
        await cancelling
    return stopped - started


async def effect_latencies(owner: rescind.Client, worker: rescind.Client, count: int) -> list[float]:
    """From calling `perform` to its return: admitted, called and recorded, with an fsync for each write."""
    intent, took = await new_intent(owner), []
    async with worker.run(intent, version=1) as run:
        for number in range(count):
            started = time.perf_counter()
            await run.perform(nothing("881", 500), key=f"pay-{number}")
            took.append(time.perf_counter() - started)
    # Speed means nothing unless the work was done.
    receipt = await owner.cancel(intent)
    if receipt.counts[rescind.State.COMMITTED] != count:
        raise SystemExit(f"{count} effects were performed, and the ledger says {receipt.counts}")
    return took


async def effects_a_second(owner: rescind.Client, worker: rescind.Client, at_once: int, each: int) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(effect_latencies(owner, worker, each) for _ in range(at_once)))
    return at_once * each / (time.perf_counter() - started)


def milliseconds(samples: Sequence[float]) -> str:
    cuts = statistics.quantiles(samples[WARM_UP:], n=100)
    return f"p50 {cuts[49] * 1000:.2f} ms, p99 {cuts[98] * 1000:.2f} ms ({len(samples) - WARM_UP} samples)"


async def main(samples: int, at_once: int, rounds: int) -> None:
    redis, nats = (
        "{}.{}".format(*programs.find(need).version() or (0, 0)) for need in (programs.REDIS, programs.NATS)
    )
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, Redis {redis}, NATS {nats}")
    with temporary_stack() as stack:
        as_owner, as_worker = stack.profiles["owner"], stack.profiles["worker"]
        async with (
            rescind.connect(as_owner.url, as_owner.token) as owner,
            rescind.connect(as_worker.url, as_worker.token) as worker,
        ):
            # Idle processes must be woken, which on a virtual machine can cost more than the work.
            for label, rest in (("cancel to token", 0), ("  after 10 ms idle", 0.01)):
                stops = [await cancel_to_token(owner, worker, rest) for _ in range(WARM_UP + samples)]
                print(f"{label:19}{milliseconds(stops)}")
            print(
                f"one effect         {milliseconds(await effect_latencies(owner, worker, WARM_UP + samples))}"
            )
            rates = [await effects_a_second(owner, worker, at_once, samples // 10) for _ in range(rounds)]
            spread = f"median of {rounds} rounds, {min(rates):,.0f} to {max(rates):,.0f}"
            print(f"effects a second   {statistics.median(rates):,.0f} ({spread}, {at_once} runs at once)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    uvloop.run(main(**vars(parser.parse_args())))
