"""`rescind doctor` on deployments that are well, and on each way of being unwell."""

import asyncio
import json
import shutil

import pytest

import rescind
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST
from rescind_controlplane.devtools.local.topologies import Cluster, NatsCluster, Sentinels, command
from rescind_controlplane.doctor import examination, redis_checks
from rescind_controlplane.doctor.model import CheckOptions
from rescind_fence.store.durability import Node
from tests.support import forked
from tests.support.harness import perform, until
from tests.support.shop import charge_effect
from tests.support.tool_calls import caller


def doctor(own, *flags, exits, **variables):
    env = own.environment() | variables
    ended = forked.run(["doctor", *flags], env)
    assert (ended.returncode, "Traceback" in ended.stderr) == (exits, False), ended
    assert own.redis.password not in ended.stdout + ended.stderr
    return json.loads(ended.stdout) if "--json" in flags else ended.stdout or ended.stderr


async def complaints(own, check, *, replicas=None, trust_redis=False, lag=30):
    options = CheckOptions(own.redis.url, own.nats.url(CONTROL_PLANE_USER), replicas, trust_redis, lag)
    found = await examination.examine(options)
    assert all(bool(finding.fix) == (finding.level != "ok") for finding in found)
    return [f"{f.level}: {f.detail}; {f.fix}" for f in found if f.fix and f.check == check]


def test_a_healthy_deployment_passes_every_check(deploy):
    own = deploy(Sentinels, NatsCluster)
    own.start_plane()
    found = doctor(own, "--json", exits=0)
    details = [finding["detail"] for finding in found if finding["level"] == "ok"]
    assert {finding["check"] for finding in found} == {
        *("replicas", "version", "durability", "memory", "clocks"),
        *("partitions", "reconciler", "operations", "nats", "journal", "register", "gate"),
    }
    assert sum("fsyncs each write" in detail for detail in details) == 3
    assert any("reaches back to 20" in detail for detail in details)


async def test_it_changes_nothing_and_names_what_is_missing(deploy):
    own = await asyncio.to_thread(deploy, Sentinels)
    said = doctor(own, exits=1)
    for words in ("holds no store", "no stream RESCIND", "no control plane is listening", "Problems: 4."):
        assert words in said
    assert own.db.dbsize() == 0
    own.start_plane("--partitions", "2").stop()
    changes = own.db.info()["rdb_changes_since_last_save"]
    assert "all 2 are open" in doctor(own, exits=1)
    assert own.db.info()["rdb_changes_since_last_save"] == changes


def test_servers_that_are_down_or_refuse_it_are_findings_and_a_bad_url_is_an_error(own):
    wrong = {
        "RESCIND_REDIS_URL": own.redis.url.replace("://:", "://:x"),
        "RESCIND_NATS_URL": own.nats.url("people").replace("people:", "people:x"),
    }
    assert doctor(own, exits=1, **wrong).count("password") >= 2
    assert "Redis URL" in doctor(own, "--redis", "nonsense", exits=2)
    own.redis.child.kill()
    own.nats.child.kill()
    assert {(f["check"], f["level"]) for f in doctor(own, "--json", exits=1)} == {
        ("redis", "problem"),
        ("nats", "problem"),
    }


async def test_each_replica_is_checked_as_well_as_its_primary(deploy):
    own = await asyncio.to_thread(deploy, Sentinels)
    own.start_plane()
    primary, evicting, full = own.redis.nodes
    command(evicting, "CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    command(full, "CONFIG", "SET", "maxmemory", 1)
    [hazard], [memory] = await complaints(own, "durability"), await complaints(own, "memory")
    assert hazard.startswith(f"problem: Redis at 127.0.0.1:{evicting.port} may evict")
    assert memory.startswith(f"problem: Redis at 127.0.0.1:{full.port} uses")
    assert (await complaints(own, "durability", trust_redis=True))[0].startswith("warning")

    own.db.setrange("ballast", 2**25, "x")
    command(primary, "CONFIG", "SET", "maxmemory", int(own.db.info()["used_memory"] * 1.15))
    assert "will soon refuse" in (await complaints(own, "memory"))[0]
    assert not await complaints(own, "replicas")
    for replicas, words in ((0, "can lose its latest"), (2, "add a replica"), (3, "not even a cancel")):
        assert words in (await complaints(own, "replicas", replicas=replicas))[0]


async def test_enough_replicas_for_two_primaries_need_a_majority_to_confirm(deploy):
    own = await asyncio.to_thread(deploy, Sentinels)
    own.redis._add(replicaof=f"{HOST} {own.redis.nodes[0].port}")
    await until(lambda: own.redis.online() == 3)
    for replicas in (None, 1):
        [said] = await complaints(own, "replicas", replicas=replicas)
        assert "in a network split" in said
        assert said.endswith("pass --replicas 2")
    assert not await complaints(own, "replicas", replicas=2)


async def test_every_primary_of_a_cluster_is_checked(deploy):
    own = await asyncio.to_thread(deploy, Cluster)
    own.start_plane("--replicas", "0")
    command(own.redis.nodes[1], "CONFIG", "SET", "appendfsync", "no")
    [hazard] = await complaints(own, "durability", replicas=0)
    assert f"{own.redis.nodes[1].port} does not fsync" in hazard
    assert len(await complaints(own, "replicas")) == 3
    assert not await complaints(own, "clocks")


def test_skew_is_told_apart_from_a_slow_answer():
    level, slow, ahead = Node("a", {}, (0, 0.01)), Node("b", {}, (-3, 2)), Node("c", {}, (1.01, 1.02))
    assert redis_checks.clocks([level, slow]).level == "ok"
    assert redis_checks.clocks([level, slow, ahead]).detail.startswith("c is at least 1.00 s ahead of a")


async def test_every_nats_server_in_the_url_is_checked(deploy):
    own = await asyncio.to_thread(deploy, bus=NatsCluster)
    for node in own.nats.nodes[1:]:
        node.child.kill()
        node.settings["max_payload"] = 8192
        node.start()
    said = "".join(
        f.detail
        for f in await examination.examine(
            CheckOptions(own.redis.url, own.nats_url(CONTROL_PLANE_USER), None, False, 1)
        )
    )
    named = [f"at {HOST}:{node.port}, its max_payload is 8192" in said for node in own.nats.nodes]
    assert named == [False, True, True]


async def test_a_nats_without_jetstream_or_short_of_a_server_is_named(deploy):
    own = await asyncio.to_thread(deploy, bus=NatsCluster)
    own.start_plane()
    own.nats.nodes[0].child.kill()

    async def degraded():
        return [said for said in await complaints(own, "journal", lag=1) if "down or behind" in said]

    assert (await until(degraded))[0].startswith("warning: of its 3 copies")
    for node in own.nats.nodes:
        node.child.kill()
    own.nats = own.nats.nodes[0]
    own.nats.settings = {"jetstream": False}
    own.nats.start()
    [*_, said] = await complaints(own, "journal", lag=1)
    assert said.startswith("problem: NATS has no JetStream; start nats-server with -js")


async def test_a_missing_reconciler_and_a_closed_partition_are_named(own, worlds):
    gate = own.start_plane("--role", "gate", "--partitions", "1")
    world = await worlds(own)
    await world.owner.cancel(await world.intent())
    await world.journalled()
    assert "the role reconciler" in (await until(lambda: complaints(own, "reconciler", lag=0.1)))[0]

    gate.kill()
    own.nats.child.kill()
    shutil.rmtree(own.nats.folder)
    own.nats.start()
    own.restore(own.back_up())
    own.start_plane()

    async def closed():
        return [said for said in await complaints(own, "partitions") if "decide with rescind recover" in said]

    assert "the journal has lost data" in (await until(closed))[0]


async def test_operations_that_nobody_can_answer_for_are_found_in_every_tenant(own, worlds, bank):
    own.start_plane("--role", "gate")
    sealed, blind = await worlds(own), await worlds(own)
    charge = charge_effect(bank.port, lose_reply=True)
    key = "[red]pay[/red] $(x)"
    for world, effect in ((sealed, charge), (blind, charge_effect(bank.port, checks=None, lose_reply=True))):
        intent, profile = await world.intent(), await world.profile("worker")
        async with rescind.connect(profile.url, profile.token, lease=3) as worker:
            with pytest.raises(rescind.Ambiguous):
                await perform(worker, intent, effect(intent, 500), key, wait=0)

    async def unanswerable(count):
        return len(found := await complaints(own, "operations")) == count and found

    found = await until(lambda: unanswerable(2))
    for world, fix in ((sealed, "start a worker"), (blind, "give it a probe")):
        assert [said for said in found if world.tenant in said and fix in said and "has 1 open" in said]
    assert repr(key) in await asyncio.to_thread(doctor, own, exits=1)
    await sealed.connect(effects=[charge])
    assert blind.tenant in (await until(lambda: unanswerable(1)))[0]


async def test_a_failed_call_needs_nobody_to_answer_for_it(own, worlds):
    own.start_plane("--role", "gate")
    run = await caller(await worlds(own))
    await run.admit("seat")
    await run.report("seat", "unknown")
    assert len(await complaints(own, "operations")) == 1
    await run.report_failure("seat")
    assert await complaints(own, "operations") == []
