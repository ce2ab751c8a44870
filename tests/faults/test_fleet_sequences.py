"""Seeded sequences of changes and crashes, over a tree of tasks that retry and register clean-up."""

import asyncio
import contextlib
import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

import rescind
from tests.support.harness import until

SCOPES = ["", "a", "b", "a/b"]
DECLINED = (rescind.Conflict, rescind.Revoked, rescind.NotFound, rescind.Invalid)


@pytest.mark.parametrize("seed", range(3))
async def test_no_task_is_stranded_or_doubled_and_each_clean_up_runs_once_afterwards(own, worlds, seed):
    planes = [own.start_plane(), own.start_plane()]
    world, chance = await worlds(own), random.Random(seed)
    owner, intent = world.owner, await world.intent(groups=["g"])
    await (await world.connect("admin")).set_limits(running=4, speculative=1)
    inside, overlaps, registered, tidied = {}, [], set(), Counter()

    @rescind.effect
    async def tidy(op, task: str, version: int) -> None:
        tidied[task, version] += 1
        if inside.get(task) == version:
            overlaps.append(("clean-up", task))

    worker = rescind.Worker(effects=[tidy], timeout=20)

    @worker.task(backoff=0.02)
    async def job(run, depth: int):
        if (id := run.task.id) in inside:
            overlaps.append(("attempt", id))
        inside[id] = run.version
        try:
            await run.register_cleanup(tidy(id, run.version))
            registered.add((id, run.version))
            await run.step("think", asyncio.sleep, chance.random() / 10)
            if depth:
                await run.within(chance.choice("ab")).spawn(job(depth - 1), speculative=chance.random() < 0.2)
            if chance.random() < 0.2:
                raise ConnectionError
        finally:
            inside.pop(id, None)

    async def move(version, scope, task):
        moment = datetime.now(UTC) + timedelta(seconds=0.2)
        weighted = {
            lambda: owner.submit(job(1), intent, version=version, scope=scope): 6,
            lambda: owner.supersede(intent, "Other", expected_version=version, scope=scope): 2,
            lambda: owner.adopt(intent, task, version=version): 2,
            lambda: owner.cancel(intent, scope=scope): 1,
            lambda: owner.reopen(intent, expected_version=version, scope=scope): 4,
            lambda: owner.pause(intent, scope=scope): 1,
            lambda: owner.defer(intent, moment, scope=scope): 1,
            lambda: owner.resume(intent, scope=scope): 3,
            lambda: owner.pause_group("g"): 1,
            lambda: owner.resume_group("g"): 3,
        }
        await chance.choices(list(weighted), list(weighted.values()))[0]()

    await world.serve(worker), await world.serve(worker)
    for number in range(80):
        if number == 40:
            planes[0].kill()
        known = [task.id for task in await owner.tasks(intent)] or ["none"]
        with contextlib.suppress(*DECLINED):
            await move((await owner.get(intent)).version, chance.choice(SCOPES), chance.choice(known))
        await asyncio.sleep(chance.random() / 30)

    with contextlib.suppress(*DECLINED):
        await owner.resume_group("g")
    for scope in SCOPES:
        with contextlib.suppress(*DECLINED):
            await owner.reopen(intent, expected_version=(await owner.get(intent)).version, scope=scope)
        with contextlib.suppress(*DECLINED):
            await owner.resume(intent, scope=scope)
    await owner.submit(job(1), intent, version=(await owner.get(intent)).version)

    async def all_over():
        counts = await owner.count_tasks(intent)
        return not counts.waiting and not counts.running and registered <= tidied.keys()

    await until(all_over)
    assert (overlaps, set(tidied.values())) == ([], {1})
