"""The measurements. Each is the same for every system, and checks that the work was done."""

import asyncio
import itertools
import math
import random
import signal
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import psutil

from benchmarks.options import size
from benchmarks.peers.driver import Driver
from benchmarks.peers.stage import Broken
from benchmarks.peers.target import PAYMENT_SECONDS
from benchmarks.peers.work import Job

T = TypeVar("T")

# Lets the writes that started a job end before its cancel begins.
REST_SECONDS = 0.005
_STARTED_TOGETHER = 100
_ids = itertools.count()


@dataclass(frozen=True)
class Sizes:
    rounds: int = size(3, "turns for each system")
    samples: int = size(300, "timed cancels in a round")
    seconds: float = size(1.5, "how long effects, and a peer's cancels, are timed in a round")
    at_once: int = size(64, "jobs that perform effects together")
    crowd: int = size(1000, "jobs that are stopped together")
    freezes: int = size(2, "frozen workers in a round")
    interruptions: int = size(10, "cancels of a paying job in a round")
    patience: float = size(10, "seconds to wait for a stop")

    @property
    def grace(self) -> float:
        """How long a system has to record an effect that has happened."""
        return self.patience / 10


class Result(NamedTuple):
    figures: dict[str, float]
    samples: int
    remark: str = ""
    # CPU seconds for each effect, by process.
    cpu: dict[str, float] | None = None


class OutOfTime(Exception):
    """The system did not get there within the bounded wait."""


def percentile(samples: Sequence[float], percent: int) -> float:
    return sorted(samples)[math.ceil(percent / 100 * len(samples)) - 1]


def new_jobs(kind: str, count: int | None = None) -> list[Job]:
    """One alone, or else a crowd of `count`."""
    crowd = f"crowd-{next(_ids)}" if count else ""
    return [Job(f"job-{next(_ids)}", kind, crowd) for _ in range(count or 1)]


async def cancel_to_stop(driver: Driver, sizes: Sizes) -> Result:
    """From calling cancel in one process to the `finally` of the work in another."""

    async def once() -> float:
        [job] = await _started(driver, new_jobs("wait"), "started", sizes)
        await asyncio.sleep(REST_SECONDS + random.uniform(0, driver.polls_every))
        began = time.monotonic()
        await driver.cancel(job)
        return await _until_stopped(driver, [job], began, sizes.patience)

    async def several(count: int, seconds: float) -> list[float]:
        took, give_up = [await once()], time.monotonic() + seconds
        while len(took) < count and time.monotonic() < give_up:
            took.append(await once())
        return took

    await several(sizes.samples // 10, sizes.seconds / 10)
    took = await several(sizes.samples, sizes.seconds if driver.peer else math.inf)
    return Result({"stop_p50": statistics.median(took), "stop_p99": percentile(took, 99)}, len(took))


async def one_effect(driver: Driver, sizes: Sizes) -> Result:
    """From one empty effect to the next of the same job: all that the system does to record one."""
    [ticks], _ = await _ticks(driver, new_jobs("tick"), sizes)
    took = [later - earlier for earlier, later in itertools.pairwise(ticks)]
    if not took:
        raise OutOfTime(f"under two effects in {sizes.seconds:g} s")
    return Result({"effect_p50": statistics.median(took)}, len(took))


async def effects_a_second(driver: Driver, sizes: Sizes) -> Result:
    ticks, cpu = await _ticks(driver, new_jobs("tick", sizes.at_once), sizes)
    if not (count := sum(map(len, ticks))):
        raise OutOfTime(f"no effect in {sizes.seconds:g} s")
    return Result({"rate": count / sizes.seconds}, count, cpu={name: cpu[name] / count for name in cpu})


async def all_stopped(driver: Driver, sizes: Sizes) -> Result:
    """From the first call to the last `finally`."""
    jobs = new_jobs("wait", sizes.crowd)
    for first in range(0, len(jobs), _STARTED_TOGETHER):
        await _started(driver, jobs[first : first + _STARTED_TOGETHER], "started", sizes, first)
    await asyncio.sleep(sizes.seconds / 4 + random.uniform(0, driver.polls_every))
    began = time.monotonic()
    try:
        await asyncio.wait_for(driver.cancel_crowd(jobs), 4 * sizes.patience)
    except TimeoutError:
        raise OutOfTime(f"over {4 * sizes.patience:g} s") from None
    return Result({"all_stopped": await _until_stopped(driver, jobs, began, 4 * sizes.patience)}, 1)


async def frozen_worker(driver: Driver, sizes: Sizes) -> Result:
    """A worker freezes past its last check, and thaws once the system has had its last word on the cancel."""
    stage, target, words, landed = driver.stage, driver.stage.target, set(), {}
    for _ in range(sizes.freezes):
        [job] = await _started(driver, new_jobs("freeze"), "freezing", sizes)
        worker = psutil.Process(stage.worker.process.pid)
        if not await stage.until(lambda worker=worker: _has_frozen(worker), sizes.patience):
            raise Broken("the worker did not freeze")
        # All of it, as when its machine is paused. A pool's parent would otherwise kill its child.
        worker.suspend()
        try:
            await driver.cancel(job)
            word = await _eventually(lambda job=job: driver.last_word(job), bool, sizes.patience)
        finally:
            stage.worker.signal_group(signal.SIGCONT)
        if not word:
            raise OutOfTime(f'no "cancelled" in {sizes.patience:g} s')
        await stage.until(lambda id=job.id: target.landed[id] or target.refused[id], sizes.grace)
        words.add(word + (", and the target refused the payment" if target.refused[job.id] else ""))
        landed[job] = set(target.landed[job.id])
    return Result(await _account(driver, "frozen", landed, sizes), sizes.freezes, "; ".join(sorted(words)))


async def late_effects(driver: Driver, sizes: Sizes) -> Result:
    """A healthy worker makes payments in turn, and is cancelled at a random moment."""
    target, returned = driver.stage.target, {}
    for _ in range(sizes.interruptions):
        await driver.start(jobs := new_jobs("pay"))
        if not await driver.stage.until(lambda id=jobs[0].id: target.landed[id], sizes.patience):
            raise OutOfTime(f"no payment in {sizes.patience:g} s")
        await asyncio.sleep(random.uniform(0, 3 * PAYMENT_SECONDS))
        await driver.cancel(jobs[0])
        returned[jobs[0]] = time.monotonic()

    def late() -> dict[Job, set[int]]:
        return {
            job: {number for number, at in dict(target.landed[job.id]).items() if at > then}
            for job, then in returned.items()
        }

    seen = None
    while seen != (seen := late()):  # noqa: ASYNC110
        await asyncio.sleep(10 * PAYMENT_SECONDS)
    return Result(await _account(driver, "late", seen, sizes), sizes.interruptions)


async def _started(driver: Driver, jobs: list[Job], sign: str, sizes: Sizes, earlier: int = 0) -> list[Job]:
    """Starting is not measured, so it may take any time for as long as it gets on."""

    def under_way() -> int:
        return sum(bool(driver.stage.times(sign, job.id)) for job in jobs)

    await driver.start(jobs)
    while (so_far := under_way()) < len(jobs):
        if not await driver.stage.until(lambda so_far=so_far: under_way() > so_far, sizes.patience):
            raise OutOfTime(f"only {earlier + so_far} started")
    return jobs


async def _until_stopped(driver: Driver, jobs: Sequence[Job], began: float, seconds: float) -> float:
    if not await driver.stage.all_marked("stopped", jobs, began + seconds - time.monotonic()):
        raise OutOfTime(f"over {seconds:g} s")
    stops = [at for job in jobs for at in driver.stage.times("stopped", job.id)]
    if min(stops) < began:
        raise Broken("a job ended before it was cancelled")
    return max(stops) - began


async def _ticks(driver: Driver, jobs: list[Job], sizes: Sizes) -> tuple[list[list[float]], Counter[str]]:
    """When each job's effects happened, and the CPU time spent, while all the jobs were under way."""
    stage = driver.stage
    await _started(driver, jobs, "tick", sizes)
    cpu_so_far = stage.cpu_meter()
    await asyncio.sleep(sizes.seconds / 10)
    before, began = cpu_so_far(), time.monotonic()
    await asyncio.sleep(sizes.seconds)
    cpu = cpu_so_far() - before
    stage.enough(jobs[0])
    if not await stage.all_marked("done", jobs, 2 * sizes.patience):
        raise OutOfTime(f"not finished in {2 * sizes.patience:g} s")
    for job in jobs:
        await _require_recorded(driver, job, sizes)
    ticks = [[at for at in stage.times("tick", job.id) if 0 <= at - began < sizes.seconds] for job in jobs]
    return ticks, cpu


async def _require_recorded(driver: Driver, job: Job, sizes: Sizes) -> None:
    done = set(range(len(driver.stage.times("tick", job.id))))
    found = await _eventually(
        lambda: driver.recorded(job), lambda them: len(them) >= len(done), sizes.patience
    )
    if found != done:
        raise Broken(
            f"its record lacks {len(done - found)} of the effects, and has {len(found - done)} others"
        )


async def _account(driver: Driver, name: str, landed: dict[Job, set[int]], sizes: Sizes) -> dict[str, float]:
    async def count_reported() -> int:
        return sum([len(numbers & await driver.recorded(job)) for job, numbers in landed.items()])

    count = sum(map(len, landed.values()))
    reported = await _eventually(count_reported, count.__eq__, sizes.grace)
    return {name: count, f"{name}_reported": reported}


async def _eventually(ask: Callable[[], Awaitable[T]], good: Callable[[T], bool], seconds: float) -> T:
    """The first good answer, or else the last."""
    give_up = time.monotonic() + seconds
    while not good(answer := await ask()) and time.monotonic() < give_up:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return answer


def _has_frozen(worker: psutil.Process) -> bool:
    return any(each.status() == psutil.STATUS_STOPPED for each in (worker, *worker.children()))


# In the order in which they run. The crowd is last, since it can leave a system with a backlog.
TRIALS: dict[str, Callable[[Driver, Sizes], Awaitable[Result]]] = {
    "effect": one_effect,
    "stop": cancel_to_stop,
    "rate": effects_a_second,
    "late": late_effects,
    "frozen": frozen_worker,
    "crowd": all_stopped,
}
