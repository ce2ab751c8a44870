"""What a replica or a client keeps on behalf of others does not grow without bound."""

import asyncio
import tracemalloc

import msgspec

from rescind._connection.calls import encode, new_id
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.server import service
from rescind_controlplane.server.estimates import MIB
from rescind_fence import subjects
from rescind_fence.model.gateways import Delegate, GatewayCall
from rescind_fence.model.intents import Level
from rescind_fence.model.runs import Authority
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from rescind_fence.wire import Call
from tests.server.test_overload import alone  # noqa: F401
from tests.support.api import ok, problem
from tests.support.counting import bytes_read
from tests.support.harness import CONTROL_PLANE_USER, PATIENCE, until


async def test_a_history_too_large_to_replay_in_the_replica_is_replayed_by_the_client(alone, own):  # noqa: F811
    intent, api = await alone.intent(), await alone.http()
    await alone.owner.pause(intent, reason="x" * 4096)
    [history] = own.db.keys("*:history")
    own.db.rpush(history, *[own.db.lindex(history, -1)] * 4000)
    for path in ("replay", "operations/key/explanation"):
        refused = problem(await api.get(f"/intents/{intent}/{path}"), 422, "invalid")
        assert "rescind replay" in refused["detail"]
    assert ok(await api.get(f"/intents/{intent}/replay?at=600"))["sequence"] == 600
    assert (await alone.owner.replay(intent)).sequence == 4002


async def test_a_call_that_waits_for_its_gateway_is_not_kept_decoded(own):
    authority = Authority("i", new_id(), 1, 1, "", Level.PRIVILEGED, new_id(), new_id())
    arguments, asked = {"rows": [{}] * 20_000}, []
    body = encode(
        Delegate(new_id(), GatewayCall(authority, "", "act", "default", arguments, "k"), follow="gateway")
    )

    async def ask(tenant, question):
        asked.append((tracemalloc.get_traced_memory()[0], msgspec.json.encode(question)))

    async with open_store(own.redis.url) as store:
        call = Call(new_id(), Delegate.method, body, store.now() + 5000)
        tracemalloc.start()
        try:
            answer = await service.answer(store, Principal("id", "tenant", "admin", Role.ADMIN), call, ask)
        finally:
            tracemalloc.stop()
    assert answer.problem is None
    [(held, question)] = asked
    assert held < 8 * len(body)
    assert msgspec.json.decode(question)["commission"]["request"] == msgspec.json.decode(body)


async def test_a_subscription_whose_handler_waits_keeps_few_messages(own):
    bus, handled, release = NatsConnection(own.nats.url(CONTROL_PLANE_USER)), [], asyncio.Event()

    async def handle(message):
        await release.wait()
        handled.append(len(message.data))

    running = asyncio.create_task(bus.run())
    try:
        await bus.wait_connected(PATIENCE)
        await bus.listen(subjects.ROLL_CALL, handle)
        for _ in range(48):
            await bus.publish(subjects.ROLL_CALL, bytes(MIB // 2))
            await bus.flush()
        release.set()
        await until(lambda: handled)
        await bus.publish(subjects.ROLL_CALL, b"")
        await until(lambda: 0 in handled)
    finally:
        running.cancel()
        await asyncio.wait([running])
    assert sum(handled) <= 9 * MIB


async def test_an_urgent_message_leaves_at_once_but_waits_for_a_server_that_is_not_reading(own):
    bus = NatsConnection(own.nats.url(CONTROL_PLANE_USER))

    async def flood():
        for _ in range(128):
            await bus.publish(subjects.ROLL_CALL, bytes(MIB // 2), urgent=True)

    running = asyncio.create_task(bus.run())
    try:
        await bus.wait_connected(PATIENCE)
        assert await bus.publish(subjects.ROLL_CALL, b"", urgent=True)
        assert not bus._client.pending_data_size
        own.nats.child.freeze()
        flooding = asyncio.create_task(flood())
        # With no bound, it would never have to wait, and would end in its first step.
        await asyncio.sleep(0)
        waited = not flooding.done()
        own.nats.child.thaw()
        await flooding
        assert waited
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_a_page_of_large_events_reads_little_more_than_it_gives(alone, own):  # noqa: F811
    # Each character is six in JSON.
    await alone.owner.pause(intent := await alone.intent(), reason="\x01" * 4096)
    await alone.journalled()
    [history] = own.db.keys("*:history")
    own.db.rpush(history, *[own.db.lindex(history, -1)] * 300)
    api, start = await alone.http(), bytes_read(own)
    assert ok(await api.get(f"/intents/{intent}/history?limit=1000"))["cursor"]
    assert bytes_read(own) - start < 2 * MIB
