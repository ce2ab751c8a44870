"""Tool calls across an upgrade: the first release's are recognised, and it is not misled by newer ones."""

import asyncio
import json

import pytest

from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_fence.store.store import open_store
from rescind_reconciler.jobs.retention import Retention, retire
from scripts import format_fixture, tool_call_fixture
from tests.formats.test_stored_data import FIXTURES
from tests.support import first_release
from tests.support.harness import until
from tests.support.tool_calls import caller


@pytest.fixture
async def upgraded(own, worlds):
    """A run in the stored intent, and the key of each seat's operation."""
    stored = {
        path.stem: json.loads(path.read_text()) for path in (FIXTURES / "tool-calls-0.1").glob("*.json")
    }
    format_fixture.load_snapshot(own.redis.url, stored["redis"])
    await format_fixture.load_journal(own.nats.url(CONTROL_PLANE_USER), stored["journal"])
    await asyncio.to_thread(own.start_plane, "--partitions", str(format_fixture.PARTITIONS))
    world = await worlds(own)
    world.tenant = tool_call_fixture.TENANT
    await world.reopened()
    return await caller(world, tool_call_fixture.INTENT), stored["keys"]


async def test_replays_of_the_first_releases_calls_repeat_nothing(upgraded):
    run, keys = upgraded
    assert len(keys) == 4
    for seat, key in keys.items():
        call_id = "the retry" if seat == "retried" else seat
        for _ in range(2):
            assert await run.identify(call_id, arguments={"seat": seat}) == key, seat
        admission = await run.admit(key, arguments={"seat": seat})
        if seat == "unknown":
            assert admission["refusal"]["reason_code"] == "operation_unresolved"
        else:
            assert admission["recorded"]["result"] == "booked"


async def test_a_new_call_meets_one_of_the_first_releases_only_if_that_was_never_answered(upgraded):
    run, keys = upgraded
    met = {
        seat
        for seat, key in keys.items()
        if await run.identify(f"new {seat}", arguments={"seat": seat}) == key
    }
    assert met == {"settled since", "unknown"}


@pytest.mark.parametrize("doubt", ["none", "a failed call", "an unfenced ability"])
async def test_the_first_release_is_certain_of_no_more_than_this_one(world, doubt):
    run = await caller(world, await world.intent(groups=["eu"]), scope="trip/out")
    if doubt == "a failed call":
        await run.fail("seat")
    elif doubt == "an unfenced ability":
        await run.declare("shell")
    await run.end()
    await world.owner.cancel_group("eu")
    receipt = await world.owner.receipt(run.intent)
    assert receipt.certain == (doubt == "none")

    part = await run.ok("group.receipt", selector={"kind": "group", "name": "eu"})
    assert first_release.certain_of_group(part) == receipt.certain
    async with open_store(world.deployment.redis.url, watched=True) as store:
        keys = store.intent(world.tenant, run.intent)
        db = next(
            db
            for db in world.deployment.clients()
            if next(db.scan_iter(f"*{run.intent}:state", 10_000), None)
        )
        for scope in ("", "trip", "trip/out"):
            listed = first_release.listed(db, keys, receipt.cause.epoch, scope)
            assert first_release.certain(bucket for bucket, _ in listed) == receipt.certain
            assert not [attempt for _, attempt in listed if attempt["state"] == "not_committed"]
        await until(lambda: retire(store, keys, Retention(0, None)))
    assert first_release.certain(first_release.buried(db, keys)) == receipt.certain
