"""Primaries fail, slots move and NATS servers die, and what was acknowledged stands."""

import asyncio
import contextlib
import itertools
from functools import partial

import nats
import pytest

import rescind
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST
from rescind_controlplane.devtools.local.topologies import Cluster, NatsCluster, Sentinels, command
from rescind_controlplane.journal.stream import NAME
from rescind_fence.errors import Invalid
from rescind_fence.store.router import RedisRouter
from rescind_fence.store.script import Command
from rescind_fence.store.topology import Topology
from rescind_fence.transactions import keys
from tests.support.api import ok
from tests.support.harness import PATIENCE, STORE, perform, states, until

PARTITIONS = 4


@pytest.fixture
def start(deploy, worlds):
    async def started(*flags, planes=1, **servers):
        own = await asyncio.to_thread(deploy, **servers)
        for _ in range(planes):
            await asyncio.to_thread(own.start_plane, "--partitions", str(PARTITIONS), *flags)
        world = await worlds(own)
        await world.reopened()
        return world

    return started


def ids_in(world, partition):
    names = (f"order-{n}" for n in itertools.count())
    return (id for id in names if keys.partition_of(world.tenant, id, PARTITIONS) == partition)


async def primary_of(world, partition):
    store = world.deployment.redis
    _, port = await Topology(store.url).primary(keys.PartitionKeys(partition).continuity)
    return next(node for node in store.nodes if node.port == port)


async def promoted(world, partition, old):
    async def successor():
        return (found := await primary_of(world, partition)) is not old and found

    return await until(successor)


async def answered(send):
    with contextlib.suppress(rescind.Unavailable):
        return await send()


class Traffic:
    """Pays and cancels in every partition without a break, and keeps what was acknowledged."""

    def __init__(self, world, board):
        self.world, self.board, self.receipts, self.stopping = world, board, {}, False
        self.rounds = [0] * PARTITIONS

    async def __aenter__(self):
        self.worker = await self.world.connect(timeout=PATIENCE)
        self.owner = await self.world.connect("owner", timeout=PATIENCE)
        self.loops = [self.world.spawn(self._go(partition)) for partition in range(PARTITIONS)]
        await self.goes_on()
        return self

    async def _go(self, partition):
        for id in ids_in(self.world, partition):
            await self.owner.create("Pay", id=id)
            # A long outage ends the lease. The target's own rows then say whether it was paid.
            with contextlib.suppress(rescind.Revoked):
                await perform(self.worker, id, self.board.effect("pay")(id), "pay")
            self.receipts[id] = await self.owner.cancel(id)
            self.rounds[partition] += 1
            if self.stopping:
                return

    async def goes_on(self):
        wanted = [rounds + 2 for rounds in self.rounds]
        await until(
            lambda: any(loop.done() for loop in self.loops) or all(map(int.__ge__, self.rounds, wanted))
        )
        assert not [loop.result() for loop in self.loops if loop.done()]

    async def __aexit__(self, kind, *_):
        if kind:
            return
        await self.goes_on()
        self.stopping = True
        await asyncio.gather(*self.loops)
        paid = self.board.writes
        assert len(paid) == len(set(paid)) >= 2 * PARTITIONS
        for id, acknowledged in self.receipts.items():
            receipt = await self.world.receipt_when(id, lambda receipt: receipt.settled)
            assert (receipt.cause, receipt.incomplete) == (acknowledged.cause, False)
            assert (("pay", "committed", "reported") in states(receipt)) == (f"pay {id}" in paid)
            with pytest.raises(rescind.Revoked, match="cancelled"):
                await perform(self.worker, id, self.board.effect("pay")("revived"), "again")
        # Redis kept it all by itself: the journal had nothing to put back.
        assert [p.incarnation for p in await self.world.root.partitions()] == [0] * PARTITIONS


def test_the_store_is_the_one_that_was_asked_for(deployment):
    info = deployment.db.info()
    version = tuple(map(int, str(info["redis_version"]).split(".")))
    assert version >= ((8, 0) if STORE == "latest" else (7, 0))
    assert bool(info["cluster_enabled"]) == (STORE == "cluster")
    if STORE:
        assert STORE in ("latest", "valkey", "cluster")
    if STORE in ("latest", "valkey"):
        assert ("valkey_version" in info) == (STORE == "valkey")


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://127.0.0.1:1",
        "redis+sentinel://127.0.0.1/name",
        "redis+cluster://127.0.0.1:1/name",
        "redis+cluster://127.0.0.1:1,",
        "redis+cluster://127.0.0.1:1,127.0.0.1:99999",
        "redis+ring://:secret@127.0.0.1:1",
        "redis+sentinel://:secret/1@127.0.0.1:1/name",
        *(
            f"redis://:{word}@127.0.0.1:1"
            for word in ("secret/1", "secret#1", "secret?1", "a[secret]", "/secret")
        ),
    ],
)
def test_a_malformed_url_is_refused_with_the_right_forms(url):
    with pytest.raises(Invalid, match="must look like") as refused:
        Topology(url)
    assert "secret" not in str(refused.value)


async def test_sentinel_replaces_a_killed_primary(start, board):
    world = await start(store=Sentinels)
    async with Traffic(world, board):
        (old := await primary_of(world, 0)).child.kill()
        await promoted(world, 0, old)


async def test_a_failover_on_request_loses_nothing(start, board):
    world = await start(store=Sentinels)
    async with Traffic(world, board):
        old = await primary_of(world, 0)
        command(world.deployment.redis.sentinels[0], "SENTINEL", "FAILOVER", "rescind")
        await promoted(world, 0, old)


async def test_a_replica_that_has_just_left_is_still_waited_for(deploy):
    """Sentinel promotes it, and tells the other replica only a second or more later."""
    store = (await asyncio.to_thread(deploy, Sentinels)).redis
    old, successor, _ = store.nodes
    link = RedisRouter(store.url, watched=False, replicas=None)
    send = partial(link.send, keys.PartitionKeys(0), Command.of(0, (), (), ()), essential=True)
    await send()
    successor.child.kill()
    await until(lambda: command(old, "INFO", "replication").count("state=online") == 1)
    with pytest.raises(rescind.Unavailable):
        await send()
    assert (await until(partial(answered, send)))[0] == "applied"
    await link.close()


async def test_a_frozen_primary_that_comes_back_acknowledges_nothing(start, board):
    world = await start(store=Sentinels)
    own, old = world.deployment, await primary_of(world, 0)
    intent = await world.intent()
    async with Traffic(world, board) as traffic:
        old.child.freeze()
        await promoted(world, 0, old)
        await traffic.goes_on()
        await world.owner.cancel(intent)

        # With no sentinel to demote it, it stays a primary, on which the intent is still active.
        for sentinel in own.redis.sentinels:
            sentinel.child.freeze()
        old.child.thaw()
        assert command(old, "ROLE")[0] == "master"
        link = RedisRouter(old.url, watched=True, replicas=1)
        with pytest.raises(rescind.Unavailable, match="0 of the 1 replicas"):
            await link.send(keys.PartitionKeys(0), Command.of(0, (), (), ()), essential=True)
        await link.close()
        for sentinel in own.redis.sentinels:
            sentinel.child.thaw()
    assert (await world.owner.get(intent)).status == "cancelled"


async def test_a_primary_that_is_left_one_of_three_replicas_admits_nothing(deploy, worlds, board):
    own = await asyncio.to_thread(deploy, Sentinels)
    old, successor, follower = own.redis.nodes
    await asyncio.to_thread(own.redis._add, replicaof=f"{HOST} {old.port}")
    await until(lambda: own.redis.online() == 3)
    await asyncio.to_thread(own.start_plane, "--partitions", "1")
    world = await worlds(own)
    await world.reopened()
    run, _ = await world.idle_run(await world.connect(timeout=4), await world.intent())
    # The other side of a split, where a cancel could now be acknowledged.
    for sentinel in own.redis.sentinels:
        sentinel.child.kill()
    command(successor, "REPLICAOF", "NO", "ONE")
    command(follower, "REPLICAOF", HOST, successor.port)
    await until(lambda: command(old, "INFO", "replication").count("state=online") == 1)
    with pytest.raises(rescind.Unavailable, match="effect was not called"):
        await run.perform(board.effect("pay")(1), key="pay")
    assert board.writes == []


async def test_a_lagging_replica_is_not_the_one_that_is_promoted(start, board):
    world = await start("--replicas", "1", store=Sentinels)
    old, lagging, level = world.deployment.redis.nodes
    async with Traffic(world, board) as traffic:
        # It answers the sentinels, and can no longer sign in to its primary.
        command(lagging, "CONFIG", "SET", "masterauth", "wrong")
        command(lagging, "CLIENT", "KILL", "TYPE", "master")
        await traffic.goes_on()
        old.child.kill()
        command(lagging, "CONFIG", "SET", "masterauth", lagging.password)
        assert await promoted(world, 0, old) is level


async def test_a_lossy_failover_is_restored_from_the_journal(start, board):
    world = await start("--replicas", "0", store=Sentinels)
    old, *replicas = world.deployment.redis.nodes
    intent, worker = await world.intent(), await world.connect()
    while (await world.owner.get(intent)).epoch < 41:
        await world.owner.pause(intent, scope="elsewhere")
        await world.owner.resume(intent, scope="elsewhere")
    db = world.deployment.db
    assert db.pipeline(transaction=False).set("mark", 1).wait(2, 30_000).execute() == [True, 2]
    for replica in replicas:
        command(replica, "CONFIG", "SET", "masterauth", "wrong")
        command(replica, "CLIENT", "KILL", "TYPE", "master")
    await perform(worker, intent, board.effect("pay")(1), "pay")
    cancelled = await world.owner.cancel(intent, wait=20)
    assert (cancelled.cause.epoch, cancelled.unjournalled) == (42, False)
    old.child.kill()
    for replica in replicas:
        command(replica, "CONFIG", "SET", "masterauth", replica.password)
    await promoted(world, 0, old)

    with pytest.raises(rescind.Revoked, match="cancelled"):
        await perform(worker, intent, board.effect("pay")(2), "revived")
    receipt = await world.owner.receipt(intent)
    assert (receipt.cause, states(receipt)) == (cancelled.cause, [("pay", "committed", "reported")])
    assert (board.writes, len(await world.events(intent, "recovered"))) == (["pay 1"], 1)


async def test_a_cluster_replaces_a_killed_primary(start, board):
    world = await start(store=partial(Cluster, replicas=1))
    async with Traffic(world, board):
        (old := await primary_of(world, keys.HOME)).child.kill()
        await promoted(world, keys.HOME, old)
        # Its successor has no replica to confirm anything until it is back.
        await asyncio.to_thread(old.start)


async def test_a_cluster_failover_on_request_loses_nothing(start, board):
    world = await start(store=partial(Cluster, replicas=1))
    async with Traffic(world, board):
        old = await primary_of(world, keys.HOME)
        [[_, port, _]] = command(old, "ROLE")[2]
        successor = next(node for node in world.deployment.redis.nodes if node.port == int(port))
        command(successor, "CLUSTER", "FAILOVER")
        assert await promoted(world, keys.HOME, old) is successor


async def test_a_partition_follows_its_slot_to_another_node_and_back(start, board):
    world = await start("--replicas", "0", store=Cluster)
    nodes, first = world.deployment.redis.nodes, await primary_of(world, 1)
    second = next(node for node in nodes if node is not first)
    slot = command(first, "CLUSTER", "KEYSLOT", keys.PartitionKeys(1).continuity)

    def move(source, target):
        giver, taker = (command(node, "CLUSTER", "MYID") for node in (source, target))
        command(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", giver)
        command(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", taker)
        # A few at a time, so that transactions arrive while the partition is on two nodes.
        while some := command(source, "CLUSTER", "GETKEYSINSLOT", slot, 2):
            command(source, "MIGRATE", HOST, target.port, "", 0, 5000, "AUTH", target.password, "KEYS", *some)
        for node in (target, source, *nodes):
            command(node, "CLUSTER", "SETSLOT", slot, "NODE", taker)

    async with Traffic(world, board) as traffic:
        for source, target in ((first, second), (second, first)):
            await asyncio.to_thread(move, source, target)
            await traffic.goes_on()
            assert command(source, "CLUSTER", "COUNTKEYSINSLOT", slot) == 0


@pytest.mark.parametrize("how", ["kill", "freeze"])
async def test_a_lost_cluster_node_holds_up_no_other_partition(start, board, how):
    world = await start("--replicas", "0", store=Cluster)
    lost, worker = await primary_of(world, 3), await world.connect()
    assert lost not in [await primary_of(world, partition) for partition in range(3)]
    stranded = await world.intent(id=next(ids_in(world, 3)))
    getattr(lost.child, how)()
    with pytest.raises(rescind.Unavailable):
        await (await world.connect("owner", timeout=1)).cancel(stranded)

    for partition in range(3):
        intent = await world.intent(id=next(ids_in(world, partition)))
        await perform(worker, intent, board.effect("pay")(partition), "pay")
        receipt = await world.owner.cancel(intent, wait=20)
        assert (receipt.settled, receipt.certain, receipt.unjournalled) == (True, True, False)
        await until(partial(world.events, intent, "reconciliation_finished"))
    assert board.writes == ["pay 0", "pay 1", "pay 2"]


async def test_a_cancel_does_not_need_the_cluster_node_that_its_idempotency_key_falls_on(start):
    world = await start("--replicas", "0", store=Cluster)
    homes = [await primary_of(world, partition) for partition in range(PARTITIONS)]
    lost = next(partition for partition, node in enumerate(homes) if node is not homes[0])
    api, intent = await world.http(), await world.intent(id=next(ids_in(world, 0)))
    homes[lost].child.kill()
    answer = await api.post(
        f"/intents/{intent}/cancel", headers={"Idempotency-Key": next(ids_in(world, lost))}
    )
    assert ok(answer)["fenced"]


async def test_nobody_queues_for_a_cluster_node_that_has_fallen_silent(deploy):
    """The reconciler reads every partition in each round, so a wait for one would slow them all."""
    cluster = (await asyncio.to_thread(deploy, Cluster)).redis
    link = RedisRouter(cluster.url, watched=False, replicas=0)
    send = partial(link.send, keys.PartitionKeys(3), Command.of(0, (), (), ()), essential=True)
    await send()
    cluster.nodes[0].child.freeze()
    with pytest.raises(rescind.Unavailable, match="timed out"):
        await send()
    assert (refused := send()).done()
    assert not refused.exception().result_unknown
    cluster.nodes[0].child.thaw()
    assert (await until(partial(answered, send)))[0] == "applied"
    await link.close()


async def test_cancels_are_journalled_without_any_one_nats_server(start):
    world = await start(planes=2, bus=NatsCluster)
    own = world.deployment

    async def journal():
        client = await nats.connect(own.nats.url(CONTROL_PLANE_USER).split(","), error_cb=ignore)
        try:
            with contextlib.suppress(nats.errors.Error):
                return (await client.jetstream(timeout=1).stream_info(NAME)).cluster
        finally:
            await client.close()

    async def ignore(error):
        pass

    async def whole():
        found = await journal()
        return found and found.leader and [r.current for r in found.replicas or ()] == [True] * 2 and found

    async def journalled():
        intent = await world.intent()
        cancelled.append(intent)
        return not (await world.owner.cancel(intent)).unjournalled

    cancelled, left = [], list(own.nats.nodes)
    while left:
        leader = (await until(whole)).leader
        # The leader first, and then whichever have not had their turn.
        left.sort(key=lambda node: leader in (node.folder / "server.conf").read_text())
        (lost := left.pop()).child.kill()
        await until(journalled)
        if left:
            await asyncio.to_thread(lost.start)

    await world.journalled()
    for db in own.clients():
        db.flushall()
    await until(lambda: any(db.hlen(keys.TOKENS) for db in own.clients()))
    await world.reopened()
    assert {(await world.owner.get(intent)).status for intent in cancelled} == {"cancelled"}
