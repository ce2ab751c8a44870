"""Redis as other people run it, each way on a real server that is set up to behave so."""

import asyncio
import os
import subprocess
from functools import partial

import pytest

from rescind_controlplane.devtools.local import programs
from rescind_controlplane.devtools.local.servers import HOST, Redis
from rescind_controlplane.devtools.local.topologies import Cluster, Replicas, Sentinels, command
from rescind_fence.store import durability
from rescind_fence.store.router import RedisRouter
from rescind_fence.store.script import Command
from rescind_fence.store.store import open_store
from rescind_fence.store.topology import Topology
from rescind_fence.transactions.keys import PartitionKeys
from rescind_fence.transactions.steps import Get, Increment, Keep, Slice
from tests.support.harness import perform, until
from tests.support.programs import program

HOME = PartitionKeys(0)


async def serving(own, worlds, *flags):
    await asyncio.to_thread(own.start_plane, "--partitions", "1", *flags)
    world = await worlds(own)
    await world.reopened()
    return world


async def pays_and_cancels(world, board):
    intent = await world.intent()
    await perform(await world.connect(), intent, board.effect("pay")(1), "pay")
    receipt = await world.owner.cancel(intent, wait=20)
    assert (receipt.outcome, receipt.certain) == ("committed_before_cancel", True)
    return intent


async def test_no_script_asks_for_info(own, worlds, board):
    world, callers = await serving(own, worlds), set()
    with own.db.monitor() as monitor:
        await pays_and_cancels(world, board)
        own.db.echo("that is all")
        while not (seen := monitor.next_command())["command"].startswith("ECHO"):
            callers |= {seen["client_type"]} if seen["command"].startswith("INFO") else set()
    assert callers == {"tcp"}


async def test_replicas_and_the_journal_stand_in_for_an_append_only_file(deploy, worlds, board):
    own = await asyncio.to_thread(deploy, Replicas)
    primary = own.redis.nodes[0]
    for node in own.redis.nodes:
        command(node, "CONFIG", "SET", "appendonly", "no")
    world = await serving(own, worlds)
    intent = await pays_and_cancels(world, board)
    # It comes back empty, and empties its replicas.
    primary.child.kill()
    primary.settings["appendonly"], primary.keeps_config = "no", False
    (primary.folder / "dump.rdb").unlink(missing_ok=True)
    await asyncio.to_thread(primary.start)
    await world.reopened()
    assert (await world.owner.receipt(intent)).outcome == "committed_before_cancel"


async def test_round_numbers_reach_redis_7_2_4_whole(tmp_path, monkeypatch):
    (tmp_path / "redis-server").symlink_to(program("redis-server", "redis-server=7.2.4", latest=True))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with Redis(tmp_path / "redis", "word") as server:
        assert "redis_version:7.2.4" in command(server, "INFO", "server")
        router, key = RedisRouter(server.url, watched=False, replicas=None), HOME.key
        send = partial(router.send, HOME, essential=True)
        await send(Command.of(0, (), (), [Increment(key("sum"), "n", 10**8), Keep(key("kept"), "", 10**8)]))
        found = await send(Command.of(0, [Get(key("sum"), "n"), Slice(key("list"), 10**8, 1)], (), ()))
        await router.close()
    assert found == ("applied", ["100000000", []])


@pytest.mark.parametrize("silence", ["loading", "frozen"])
async def test_a_silent_replica_holds_nothing_up(deploy, worlds, board, silence):
    own = await asyncio.to_thread(deploy, Replicas)
    primary, _, silent = own.redis.nodes
    command(primary, "CONFIG", "SET", "repl-timeout", 600)
    world = await serving(own, worlds)
    if silence == "frozen":
        silent.child.freeze()
    else:
        own.db.mset({f"ballast:{n}": n for n in range(600)})
        # A second for each key. One that has been a primary cannot go on from where it was.
        command(
            silent, "CONFIG", "SET", "key-load-delay", 10**6, "loading-process-events-interval-bytes", 1024
        )
        command(silent, "REPLICAOF", "NO", "ONE")
        command(silent, "SET", "apart", 1)
        command(silent, "REPLICAOF", HOST, primary.port)
        # By its port, since the other's offset is also 0 until its first acknowledgement.
        loading = f"port={silent.port},state=online,offset=0,"
        await until(lambda: loading in command(primary, "INFO", "replication"))
    world.callback(silent.child.kill)
    await pays_and_cancels(world, board)
    assert command(primary, "INFO", "replication").count("state=online") == 2


async def test_a_backup_is_not_taken_for_a_failover(own, worlds, board, tmp_path):
    world, server = await serving(own, worlds), programs.find(programs.REDIS)
    before = own.db.info("replication")["master_replid"]
    own.db.config_set("repl-diskless-sync-delay", 0)
    cli = [os.path.join(os.path.dirname(server.path), "redis-cli"), "-p", str(own.redis.port), "--rdb"]
    env = server.env | {"REDISCLI_AUTH": own.redis.password}
    await asyncio.to_thread(subprocess.run, [*cli, tmp_path / "backup.rdb"], env=env, check=True)
    assert own.db.info("replication")["master_replid"] != before
    await pays_and_cancels(world, board)
    assert [p.generation for p in await world.root.partitions()] == [1]


async def test_a_cluster_may_keep_its_endpoints_to_itself(deploy):
    cluster = (await asyncio.to_thread(deploy, Cluster)).redis
    named = await Topology(cluster.url).primary(HOME.continuity)
    for node in cluster.nodes:
        command(node, "CONFIG", "SET", "cluster-preferred-endpoint-type", "unknown-endpoint")
    assert await Topology(cluster.url).primary(HOME.continuity) == named


async def test_sentinel_takes_a_user_name(deploy):
    store = (await asyncio.to_thread(deploy, Sentinels)).redis
    for sentinel in store.sentinels:
        command(sentinel, "ACL", "SETUSER", "reader", "on", ">other", "+sentinel", "+client")
    url = store.url.partition("?")[0] + "?sentinel_username=reader&sentinel_password=other"
    assert await Topology(url).primary(HOME.continuity) == (HOST, store.nodes[0].port)


@pytest.mark.parametrize("option", ["decode_responses=true", "protocol=3", "socket_timeout=0.000001"])
async def test_a_url_may_have_options_that_were_meant_for_another_application(own, option):
    async with open_store(f"{own.redis.url}?{option}", 1) as store:
        [primary] = await durability.primaries(store.router.topology, store.partitions)
    assert primary.fsyncs
