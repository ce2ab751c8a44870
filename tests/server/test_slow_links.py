"""A burst on a slow link is carried once, and stops do not wait behind it."""

import asyncio
import secrets

import pytest

import rescind
from benchmarks.slow_link import SlowLink
from rescind._connection import calls
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Change
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.runs import Heartbeat
from tests.support.harness import PATIENCE

RATE = 1_500_000


@pytest.fixture
async def link(world):
    return await world.enter_async_context(SlowLink(world.deployment.nats.port, RATE))


async def test_checkpoints_that_outlast_the_timeout_are_sent_once(world, link):
    worker, intent = await world.connect(via=link, timeout=3), await world.intent()
    runs = [(await world.idle_run(worker, intent, scope=f"s{n}"))[0] for n in range(16)]
    value = secrets.token_hex(200_000)
    async with asyncio.timeout(30):
        await asyncio.gather(*(run.checkpoint(value) for run in runs))
    assert link.up < 1.3 * len(runs) * len(value)


async def test_a_cancel_overtakes_a_burst_and_the_burst_is_all_made(world, link):
    owner, intent = await world.connect("owner", via=link), await world.intent()
    objective = secrets.token_hex(25_000)
    creating = [world.spawn(owner.create(objective)) for _ in range(100)]
    await creating[0]
    assert (await owner.cancel(intent, wait=0)).fenced
    assert link.up < 50 * len(objective)
    await asyncio.gather(*creating)
    assert link.up < 1.3 * len(creating) * len(objective)


async def test_a_large_supersede_overtakes_a_burst(world, link):
    owner, intent = await world.connect("owner", via=link, timeout=30), await world.intent()
    objective = secrets.token_hex(25_000)
    creating = [world.spawn(owner.create(objective)) for _ in range(100)]
    await creating[0]
    await owner.supersede(intent, objective, expected_version=1)
    assert link.up < 70 * len(objective)
    await asyncio.gather(*creating)


async def test_large_answers_are_not_asked_for_again_while_they_arrive(world, link):
    reader = await world.connect("owner", via=link)
    intent = await world.intent(objective := secrets.token_hex(30_000))
    await asyncio.gather(*(reader.get(intent) for _ in range(80)))
    assert link.down < 1.3 * 80 * len(objective)


async def test_calls_that_wait_for_a_dead_link_time_out_and_changed_nothing(own, worlds):
    own.start_plane("--role", "gate", "--partitions", "2")
    world = await worlds(own)
    owner = await world.connect("owner")
    owner._session.caller.timeout = 0.5
    own.nats.child.freeze()
    creating = (owner.create(secrets.token_hex(25_000)) for _ in range(20))
    errors = await asyncio.gather(*creating, return_exceptions=True)
    own.nats.child.thaw()
    owner._session.caller.timeout = PATIENCE
    assert {type(error) for error in errors} == {rescind.Unavailable}
    unsent = sum(not error.result_unknown for error in errors)
    assert unsent >= 10
    await owner.create("Pay")
    assert len(await world.owner.list()) <= 21 - unsent


def test_stops_and_heartbeats_are_urgent():
    requests = [Cancel(Change("i")), Heartbeat("session", 30, []), GetIntent("i")]
    assert [calls._is_urgent(request, b"{}") for request in requests] == [True, True, False]
