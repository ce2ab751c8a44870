"""What the receipt of a group of idle members costs, for a large group beside small ones."""

import argparse
import asyncio
import dataclasses
import statistics
import time

import uvloop

import rescind
from benchmarks import machine, options
from benchmarks.options import size
from benchmarks.scale.site import PATIENCE, Site, for_each, require

TARGET = 3


@dataclasses.dataclass(frozen=True)
class Sizes:
    small: int = size(200, "members of each small group")
    large: int = size(10_000, "members of the large group")
    rounds: int = size(9, "small groups, and readings of each size once collected")


async def fill(site: Site, group: str, members: int) -> None:
    await for_each(range(members), lambda _: site.owner.create("Pay for an order", groups=[group]))


async def read(site: Site, group: str, members: int) -> float:
    began = time.monotonic()
    receipt = await site.owner.group_receipt(group)
    took = time.monotonic() - began
    whole = receipt.outcomes == {rescind.Outcome.CANCELLED_BEFORE_EXECUTION: members}
    require(whole and receipt.certain, f"the receipt of {group} is wrong: {receipt.summary}")
    return took


async def just_after(site: Site, group: str, members: int) -> float:
    """It returns once the group is collected, so that the next one is not measured beside that work."""
    await site.caught_up()
    await site.owner.cancel_group(group)
    took = await read(site, group, members)
    queues = list(site.db.scan_iter("rescind:{*}:chores", count=10_000))
    async with asyncio.timeout(10 * PATIENCE):
        while (await site.owner.group(group)).reached < members or any(map(site.db.zcard, queues)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    await site.caught_up()
    return took


def show(when: str, small: list[float], large: list[float]) -> None:
    little, big = statistics.median(small), statistics.median(large)
    missed = "" if big <= TARGET * little else "  MISSED"
    print(
        f"{when:<22}{little * 1000:>11.1f} ms{big * 1000:>11.1f} ms{big / little:>8.1f}x{missed}", flush=True
    )


async def main() -> None:
    _, sizes = options.parse(argparse.ArgumentParser(description=__doc__), Sizes)
    print(f"{machine.describe()}, {machine.servers()}")
    small = [f"small-{number}" for number in range(sizes.rounds)]
    async with Site() as site:
        for group in small:
            await fill(site, group, sizes.small)
        await fill(site, "large", sizes.large)
        print(f"{f'Members (at most {TARGET}x)':<22}{sizes.small:>14,}{sizes.large:>14,}")
        first = [await just_after(site, group, sizes.small) for group in small]
        show("Just after the cancel", first, [await just_after(site, "large", sizes.large)])
        pairs = [(await read(site, g, sizes.small), await read(site, "large", sizes.large)) for g in small]
        show("Once collected", [little for little, _ in pairs], [big for _, big in pairs])


if __name__ == "__main__":
    uvloop.run(main())
