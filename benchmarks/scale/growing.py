"""A store with few operations beside one with very many, both filled through the SDK and the gate."""

import asyncio
import itertools
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import rescind
from benchmarks.scale.site import Site, for_each, require
from benchmarks.scale.working import cancel_running, perform

# Of every ten batches, nine go to an intent each and one to the largest intent.
BATCH, SHARE = 100, 10
_FILLING_AT_ONCE = 128


class Store(NamedTuple):
    operations: int
    in_largest: int
    fill_seconds: float
    bytes_each: float
    # By what was timed: a figure from each round.
    seconds: dict[str, list[float]]


class _Filled:
    def __init__(self, site: Site) -> None:
        self.site, self.operations, self.in_largest = site, 0, 0
        self._version, self._next_key = 1, 0
        self._rounds: dict[str, list[float]] = defaultdict(list)

    async def fill(self, wanted: int, seconds: float) -> None:
        site, began = self.site, time.monotonic()
        self._largest, empty = await site.new_intent(), await site.stored_bytes()
        intents = [self._largest]

        def batches() -> Iterator[int]:
            for number in range(math.ceil(wanted / BATCH)):
                if time.monotonic() > began + seconds and number:
                    return
                if number and number % 1000 == 0:
                    print(f"stored {self.operations:,} of {wanted:,}", file=sys.stderr, flush=True)
                yield number

        async def store(number: int) -> None:
            if number % SHARE:
                intents.append(intent := await site.new_intent())
                await perform(site, intent, range(BATCH))
            else:
                await perform(site, self._largest, self._new_keys(BATCH))
                self.in_largest += BATCH
            self.operations += BATCH

        with site.filling():
            await for_each(batches(), store, _FILLING_AT_ONCE)
        took = time.monotonic() - began
        each = (await site.stored_bytes() - empty) / self.operations
        self.figures = Store(self.operations, self.in_largest, took, each, self._rounds)
        await site.require_committed(intents, self.operations)

    async def time_a_round(self, samples: int, idle_seconds: float) -> None:
        # The stores share the machine: one that kept it busy would slow both, and only its CPU would tell.
        working, _ = await self.site.cpu_during(self._time_requests(samples))
        idle, took = await self.site.cpu_during(asyncio.sleep(idle_seconds))
        self._rounds["The servers' CPU for all that"].append(working.servers)
        self._rounds["Their CPU in an idle second"].append(idle.servers / took)

    async def _time_requests(self, samples: int) -> None:
        site = self.site
        found = {
            "An effect": await perform(site, await site.new_intent(), range(samples)),
            "A cancel": [(await cancel_running(site, await site.new_intent()))[0] for _ in range(samples)],
            "An effect, in the largest intent": await self._effects_in_largest(samples),
            "A cancel of the largest intent": [
                await self._cancel_largest() for _ in range(samples // 10 + 1)
            ],
        }
        for what, took in found.items():
            self._rounds[what].append(statistics.median(took))
        await site.caught_up()

    async def _effects_in_largest(self, count: int) -> list[float]:
        return await perform(self.site, self._largest, self._new_keys(count), self._version)

    async def _cancel_largest(self) -> float:
        took, receipt = await cancel_running(self.site, self._largest, self._version)
        require(receipt.counts[rescind.State.COMMITTED] == self._next_key, receipt.summary)
        cancelled = self._version + 1
        self._version = (await self.site.owner.reopen(self._largest, expected_version=cancelled)).version
        return took

    def _new_keys(self, count: int) -> range:
        self._next_key += count
        return range(self._next_key - count, self._next_key)


async def bytes_each(operations: int, fill_seconds: float) -> float:
    async with Site() as site:
        await (store := _Filled(site)).fill(operations, fill_seconds)
        return store.figures.bytes_each


async def compare(
    few: int, many: int, fill_seconds: float, rounds: int, samples: int, idle_seconds: float
) -> tuple[Store, Store]:
    """The two take turns, so that a drift in the machine does not pass for growth."""
    async with Site() as large_site:
        await (large := _Filled(large_site)).fill(many, fill_seconds)
        async with Site() as small_site:
            await (small := _Filled(small_site)).fill(few, fill_seconds)
            for _, store in itertools.product(range(rounds), (small, large)):
                await store.time_a_round(samples, idle_seconds)
            return small.figures, large.figures
