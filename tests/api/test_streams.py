"""What event streams cost, and where they may start."""

import resource
from contextlib import AsyncExitStack

import psutil
import pytest

from tests.support.api import following, ok, problem
from tests.support.harness import until


async def test_a_place_past_the_last_event_is_refused(world):
    intent, api = await world.intent(), await world.http()
    last = (await world.owner.history(intent))[-1].sequence
    assert ok(await api.get(f"/intents/{intent}/history?cursor={last}"))["items"] == []
    for path, headers in (
        ("events", {"Last-Event-ID": str(last + 1)}),
        (f"events?after={last + 1}", {}),
        (f"history?cursor={last + 1}", {}),
    ):
        problem(await api.get(f"/intents/{intent}/{path}", headers=headers), 409, "conflict")


async def test_idle_streams_share_one_poll_and_all_hear_what_is_not_broadcast(own, worlds):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    intent, api, agent = await world.intent(), await world.http(), await world.http("worker")

    def calls():
        found = own.db.info("commandstats")
        return [found.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("llen", "lrange")]

    async def polled(times):
        start = calls()[0]
        await until(lambda: calls()[0] >= start + times)

    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(following(api, intent)) for _ in range(30)]
        for stream in streams:
            await anext(stream)
        await polled(3)
        reads = calls()[1]
        await polled(4)
        assert calls()[1] == reads

        ok(await agent.post(f"/intents/{intent}/runs", json={"version": 1}), 201)
        assert [(await anext(stream))[1]["kind"] for stream in streams] == ["run_opened"] * 30
        assert calls()[1] == reads + 1

        own.redis.child.kill()
        assert [message for stream in streams async for message in stream] == []


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="it sets another process's limit")
async def test_streams_are_capped_for_each_tenant_and_in_all_and_leave_room_for_a_cancel(own, worlds):
    psutil.Process(own.start_plane().process.pid).rlimit(resource.RLIMIT_NOFILE, (120, 120))
    world = await worlds(own)
    apis = [await world.http(tenant=tenant) for tenant in "abc"]
    for api in apis:
        ok(await api.post("/intents", json={"id": "i", "objective": "Pay"}), 201)

    async with AsyncExitStack() as stack:
        for api in apis[:2]:
            for _ in range(30):
                await stack.enter_async_context(following(api, "i"))
            full = problem(await api.get("/intents/i/events"), 503, "unavailable")
            assert "30 event streams for one tenant" in full["detail"]
        full = problem(await apis[2].get("/intents/i/events"), 503, "unavailable")
        assert "60 event streams in all" in full["detail"]
        assert ok(await apis[0].post("/intents/i/cancel"))["fenced"]

    async def has_room():
        async with apis[0].stream("GET", "/intents/i/events") as response:
            return response.status_code == 200

    await until(has_room)
