"""Two primaries are at work, or NATS is away, and under default settings a stop still binds."""

import asyncio

import pytest

import rescind
from rescind_controlplane.devtools.local.forwarder import Forwarder
from rescind_controlplane.devtools.local.servers import HOST
from rescind_controlplane.devtools.local.topologies import Replicas, command
from rescind_fence import subjects
from rescind_fence.records.recovery import UNHEARD
from tests.support.api import ok, problem
from tests.support.harness import perform, until

PAY = {"key": "pay", "effect": {"name": "pay"}}


class Side:
    """A replica of the control plane, with its own way to NATS, and what reaches it over HTTP."""

    async def start(self, world, redis_url):
        self.nats, own = await world.proxy(), world.deployment
        flags = "--partitions", "1", "--redis", redis_url
        self.plane = await asyncio.to_thread(own.start_plane, *flags, nats_port=self.nats.port)
        self.owner, self.agent = await world.http(), await world.http("worker")
        return self

    async def run(self, intent):
        run = ok(await self.agent.post(f"/intents/{intent}/runs", json={"version": 1}), 201)["run"]
        return lambda key="pay": self.agent.post(
            f"/intents/{intent}/runs/{run}/admit", json=PAY | {"key": key}
        )

    async def cancel(self, intent):
        async def answered():
            response = await self.owner.post(f"/intents/{intent}/cancel")
            return response.status_code != 503 and ok(response)["cause"]["epoch"] and response.json()

        return await until(answered)


def journal_pages(message):
    return message.subject.startswith(subjects.JOURNAL)


async def started(own, worlds):
    """With one side, and no replica of the control plane but that."""
    first = await asyncio.to_thread(own.start_plane, "--partitions", "1")
    world = await worlds(own)
    world.old = await Side().start(world, own.redis.url)
    await asyncio.to_thread(first.stop)
    await world.accounted_for(1)
    return world


@pytest.fixture
async def world(deploy, worlds):
    return await started(await asyncio.to_thread(deploy, Replicas), worlds)


@pytest.fixture
async def lone(own, worlds):
    return await started(own, worlds)


async def promote(world):
    """As a failover by name or address does: the old primary is not told."""
    _, new, other = world.deployment.redis.nodes
    command(new, "REPLICAOF", "NO", "ONE")
    command(other, "REPLICAOF", HOST, new.port)
    await until(lambda: "state=online" in command(new, "INFO", "replication"))
    return new.url


@pytest.mark.parametrize("admitted_meanwhile", [False, True])
async def test_the_old_primary_admits_nothing_once_the_new_one_has_answered_a_stop(world, admitted_meanwhile):
    intent = await world.intent()
    admit, url = await world.old.run(intent), await promote(world)
    if admitted_meanwhile:
        ok(await admit("early"), 201)
    receipt = await (await Side().start(world, url)).cancel(intent)
    assert (await admit()).status_code == 503
    if admitted_meanwhile:
        assert not receipt["certain"]
    else:
        assert receipt["outcome"] == "cancelled_before_execution"


async def test_a_replica_that_is_cut_off_with_the_old_primary_is_waited_out_and_leaves_doubt(world):
    intent, other = await world.intent(), await world.intent()
    admit, url = await world.old.run(intent), await promote(world)
    with world.old.nats.severed():
        receipt = await (await Side().start(world, url)).cancel(intent)
        assert "without a lease" in problem(await admit(), 503, "unavailable")["detail"]
        assert (receipt["certain"], receipt["incomplete"]) == (False, True)
        problem(
            await world.old.agent.post(f"/intents/{intent}/runs", json={"version": 1}), 503, "unavailable"
        )
        refused = problem(await world.old.owner.post(f"/intents/{other}/cancel"), 503, "unavailable")
        assert "has no other primary" in refused["detail"]
    # It was never acknowledged, so it is no lost stop.
    await world.accounted_for(2)
    assert (await world.register()).partitions[0].stop == (0, "")


async def test_a_new_primary_that_cannot_reach_nats_confirms_no_cancel(world):
    """Though it has as many replicas as the old one had."""
    intent, own = await world.intent(), world.deployment
    await world.journalled()
    nats, api = await world.proxy(), await world.http()
    url = await promote(world)
    await asyncio.to_thread(own.redis._add, replicaof=f"{HOST} {own.redis.nodes[1].port}")
    await until(lambda: command(own.redis.nodes[1], "INFO", "replication").count("state=online") == 2)
    with nats.severed():
        plane = await asyncio.to_thread(own.start_plane, "--redis", url, nats_port=nats.port)
        refused = await api.post(f"{own.http}/v1/intents/{intent}/cancel")
        plane.kill()
    problem(refused, 503, "unavailable")


async def test_a_replica_that_starts_on_the_old_primary_neither_admits_nor_takes_it_back(world):
    intent, own = await world.intent(), world.deployment
    await asyncio.to_thread(world.old.plane.stop)
    await asyncio.to_thread(own.start_plane, "--redis", await promote(world))
    await world.owner.cancel(intent, wait=20)
    claimed, agent = (await world.register()).partitions[0].primary, await world.http("worker")
    await asyncio.to_thread(own.start_plane, "--role", "gate")
    response = await agent.post(f"{own.http}/v1/intents/{intent}/runs", json={"version": 1})
    assert response.status_code == 503
    assert (await world.register()).partitions[0].primary == claimed


async def test_a_replaced_primary_takes_over_again_once_its_successor_has_gone(world):
    kept, cancelled = await world.intent(), await world.intent()
    await world.journalled()
    new = await Side().start(world, await promote(world))
    await new.cancel(cancelled)
    await asyncio.to_thread(new.plane.stop)
    await world.reopened()
    statuses = [(await world.owner.get(intent)).status for intent in (kept, cancelled)]
    assert statuses == ["active", "cancelled"]


async def test_a_cancel_that_waits_at_the_old_primary_is_made_on_the_new_one(world):
    own, intent = world.deployment, await world.intent()
    await asyncio.to_thread(world.old.plane.stop)
    name = await world.enter_async_context(Forwarder(own.redis.nodes[0].port))
    old = await Side().start(world, f"{own.redis.url.rpartition(':')[0]}:{name.port}")
    world.callback(old.plane.kill)
    new = await Side().start(world, await promote(world))
    await until(lambda: not own.db.hget("rescind:{0}:continuity", "primary"))
    assert (
        "has replaced"
        in problem(await old.owner.post(f"/intents/{intent}/cancel"), 503, "unavailable")["detail"]
    )
    cancelling = world.spawn(old.cancel(intent))
    # Its connection stays open, so the replica has to look the name up again by itself.
    name.upstream = own.redis.nodes[1].port
    await cancelling
    assert ok(await new.owner.get(f"/intents/{intent}"))["status"] != "active"


@pytest.mark.parametrize("stack", ["lone", "replicated"])
async def test_without_nats_admissions_end_and_cancels_go_on(deploy, worlds, stack):
    world = await started(
        await asyncio.to_thread(deploy, Replicas if stack == "replicated" else None), worlds
    )
    admit = await world.old.run(await world.intent())
    intent, keys = await world.intent(), iter(range(10_000))

    async def refused():
        return (await admit(str(next(keys)))).status_code == 503

    with world.old.nats.severed():
        await until(refused)
        receipt = ok(await world.old.owner.post(f"/intents/{intent}/cancel"))
        assert (receipt["fenced"], receipt["unjournalled"]) == (True, True)
        assert ok(await world.old.owner.get(f"/intents/{intent}/receipt"))["fenced"]
    await world.reopened()
    ok(await admit(), 201)


async def test_an_unjournalled_stop_that_is_lost_with_its_replica_closes_the_partition(lone):
    own, intent = lone.deployment, await lone.intent()
    await lone.journalled()
    backup = own.back_up()
    with lone.old.nats.severed():
        assert ok(await lone.old.owner.post(f"/intents/{intent}/cancel"))["unjournalled"]
        lone.old.plane.kill()
    await asyncio.to_thread(own.restore, backup)
    await asyncio.to_thread(own.start_plane)

    async def closed():
        return [p.closed for p in await lone.root.partitions() if p.needs_admin]

    assert await until(closed) == [UNHEARD]
    with pytest.raises(rescind.Unavailable):
        await (await lone.connect(timeout=1)).run(intent, version=1).__aenter__()
    await lone.owner.cancel(intent)
    await lone.root.recover("nothing_lost", reason="cancelled again")
    await lone.reopened()
    receipt = await lone.owner.receipt(intent)
    # The ruling was about stops. An admission may have been lost too.
    assert (receipt.fenced, receipt.certain, receipt.incomplete) == (True, False, True)


async def test_a_crash_of_everything_needs_nobody_and_leaves_no_doubt(lone, board):
    own, intent = lone.deployment, await lone.intent()
    await perform(await lone.connect(), intent, board.effect("pay")(1), "pay")
    for child in (lone.old.plane, own.redis.child, own.nats.child):
        child.kill()
    for start in (own.redis.start, own.nats.start, own.start_plane):
        await asyncio.to_thread(start)
    await lone.reopened()
    assert (await lone.owner.cancel(intent, wait=20)).certain


async def test_no_receipt_tells_of_a_stop_that_the_new_primary_will_never_have(world):
    """The lease on the old primary still holds, and the journal takes nothing."""
    intent = await world.intent()
    await world.journalled()
    url = await promote(world)
    with world.old.nats.trap(journal_pages):
        problem(await world.old.owner.post(f"/intents/{intent}/cancel"), 503, "unavailable")
        problem(await world.old.owner.get(f"/intents/{intent}/receipt"), 503, "unavailable")
        world.old.plane.kill()
    new = await Side().start(world, url)
    await world.reopened()
    assert ok(await new.owner.get(f"/intents/{intent}"))["status"] == "active"


async def test_the_old_primary_does_not_say_that_there_is_nothing_to_stop(world):
    url = await promote(world)
    with world.old.nats.severed():
        new = await Side().start(world, url)
        await world.reopened()
        ok(await new.owner.post("/intents", json={"id": "late", "objective": "Pay"}), 201)
        problem(await world.old.owner.post("/intents/late/cancel"), 503, "unavailable")


async def test_a_revoked_token_or_a_policy_is_not_acknowledged_without_the_journal(lone):
    """Their answers cannot say `unjournalled`, so nobody would know to make them again after a loss."""
    admin = await lone.connect("admin", timeout=4)
    token, principal = await admin.create_token("leaver", "owner")
    with lone.old.nats.trap(journal_pages):
        for _ in range(2):
            with pytest.raises(rescind.Unavailable):
                await admin.revoke_token(principal.id)
        with pytest.raises(rescind.Unavailable):
            await admin.apply_policy("default: deny")
        with pytest.raises(rescind.Forbidden):
            await rescind.connect(lone.deployment.nats.url("people"), token).__aenter__()
    with pytest.raises(rescind.NotFound):
        await (await lone.connect("admin")).revoke_token(principal.id)
