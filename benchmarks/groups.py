"""What it costs to stop a large group: the fence beside a group of one's, and the clean-up that follows."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Iterator

import uvloop

import rescind
from rescind_controlplane.local.launch import temporary_stack

AT_ONCE = 128


async def seconds(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def fill(owner: rescind.Client, group: str, members: int) -> None:
    async def create(numbers: Iterator[int]) -> None:
        for number in numbers:
            await owner.create("Benchmark", id=f"{group}-{number}", groups=[group])

    numbers = iter(range(members))
    await asyncio.gather(*(create(numbers) for _ in range(AT_ONCE)))


async def cleaned_up(owner: rescind.Client, group: str) -> None:
    while (status := await owner.group(group)).reached < status.intents:  # noqa: ASYNC110
        await asyncio.sleep(0.2)


async def main(members: int, samples: int) -> None:
    with temporary_stack() as stack:
        profile = stack.profiles["owner"]
        async with rescind.connect(profile.url, profile.token, timeout=60) as owner:
            await fill(owner, "many", members)
            small = []
            for number in range(samples):
                await fill(owner, f"one-{number}", 1)
                await asyncio.sleep(0.3)
                small.append(await seconds(owner.cancel_group(f"one-{number}")) * 1000)
            await asyncio.sleep(0.3)
            large = await seconds(owner.cancel_group("many")) * 1000
            spread = f"{min(small):.1f} to {max(small):.1f} over {samples} groups"
            print(f"fence, group of 1: median {statistics.median(small):.1f} ms ({spread})")
            print(f"fence, group of {members}: {large:.1f} ms", flush=True)
            print(f"clean-up reached all in {await seconds(cleaned_up(owner, 'many')):.0f} s", flush=True)

            started, receipt = time.perf_counter(), await owner.group_receipt("many")
            if receipt.outcomes != {rescind.Outcome.CANCELLED_BEFORE_EXECUTION: members}:
                raise SystemExit(f"the receipt does not cover the group: {receipt.outcomes}")
            print(f"receipt of {members} intents in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=20)
    uvloop.run(main(**vars(parser.parse_args())))
