"""Nothing is acknowledged that Redis could forget, and a full Redis still takes stops."""

import asyncio
import subprocess

import nats
import pytest

import rescind
from rescind_controlplane.devtools.local.forwarder import Forwarder
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST, Redis
from rescind_controlplane.devtools.local.topologies import command
from rescind_fence import subjects
from rescind_fence.store import durability
from rescind_fence.store.topology import Topology
from tests.support.api import problem
from tests.support.harness import PATIENCE, perform, states, until
from tests.support.shop import Hold, charge_effect


def refusal_of(own, *flags):
    ended = subprocess.run(
        [*RESCIND, "serve", *flags], env=own.environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert (ended.returncode, ended.stdout, "Traceback" in ended.stderr) == (2, "", False)
    return ended.stderr


async def add_replica(own, **settings):
    primary = own.redis
    following = {"replicaof": f"{HOST} {primary.port}", "masterauth": primary.password}
    own.db.config_set("repl-diskless-sync-delay", 0)
    replica = own.enter_context(Redis(own.folder / "replica", primary.password, **following | settings))
    await until(lambda: "state=online" in command(primary, "INFO", "replication"))
    # Until it has confirmed something, it passes for one that is still loading.
    own.db.publish("hello", "")
    await until(lambda: own.db.info("replication")["slave0"]["offset"])
    return replica


@pytest.mark.parametrize(
    ("settings", "hazard"),
    [
        ({"maxmemory_policy": "volatile-lru"}, "may evict a fence under its policy volatile-lru"),
        ({"appendonly": "no"}, "set appendonly yes"),
        ({"appendfsync": "everysec"}, "does not fsync each write"),
        ({"no_appendfsync_on_rewrite": "yes"}, "does not fsync each write"),
        ({"rename_command": 'CONFIG ""'}, "will not say whether it fsyncs"),
        ({"rename_command": 'CONFIG ""', "maxmemory_policy": "allkeys-lru"}, "may evict"),
    ],
)
def test_serve_refuses_a_redis_that_could_forget(deploy, settings, hazard):
    said = refusal_of(deploy(**settings))
    assert hazard in said
    assert "--trust-redis" in said


async def test_a_redis_that_is_still_loading_is_not_judged(own):
    own.db.eval("for n = 1, 200000 do redis.call('SET', 'key', n) end", 0)
    own.redis.child.kill()
    # It then takes a minute to load, and all that time says that it has no append-only file.
    own.redis.settings["key-load-delay"] = 300
    starting = asyncio.create_task(asyncio.to_thread(own.redis.start))

    async def loading():
        try:
            node = await durability.inspect(Topology(own.redis.url), None)
        except rescind.Unavailable as error:
            return "still loading" in str(error)
        pytest.fail(f"it was judged with aof_enabled:{node.facts['aof_enabled']}")

    try:
        await until(loading)
    finally:
        own.redis.child.kill()
        await asyncio.gather(starting, return_exceptions=True)


async def test_serve_runs_on_one_when_told_to_and_says_what_is_at_risk(deploy, worlds, tmp_path):
    own = deploy(appendonly="no", rename_command='CONFIG ""')
    with (tmp_path / "log").open("w") as log:
        own.start_plane("--trust-redis", stderr=log)
    world = await worlds(own)
    assert (await world.owner.cancel(await world.intent())).fenced
    assert "without its latest writes" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("flags", [(), ("--trust-redis", "--http", "127.0.0.1:0")])
def test_serve_refuses_a_nats_without_jetstream(own, flags):
    own.nats.child.kill()
    own.nats.settings["jetstream"] = False
    own.nats.start()
    assert "NATS has no JetStream" in refusal_of(own, *flags)


async def test_a_replica_stands_in_for_fsync_and_is_then_not_done_without(deploy, worlds):
    own = deploy(appendfsync="everysec")
    replica = await add_replica(own)
    assert "no replica confirms" in refusal_of(own, "--replicas", "0")
    own.start_plane()
    world = await worlds(own)
    intent, hasty = await world.intent(), await world.connect("owner", timeout=4)
    replica.child.kill()
    with pytest.raises(rescind.Unavailable, match="0 of the 1 replicas"):
        await hasty.cancel(intent)
    await asyncio.to_thread(replica.start)
    assert (await world.owner.cancel(intent)).fenced


class Wire(Forwarder):
    """Carries replication, and holds it up from the first write that has some text in it."""

    def __init__(self, port, text):
        super().__init__(port)
        self._text = text.encode()
        self.held, self.released = asyncio.Event(), asyncio.Event()

    async def pump(self, source, destination, to_server):
        recent = b""
        while data := await source.read(2**16):
            if self._text in (recent := recent[-len(self._text) :] + data):
                self.held.set()
                await self.released.wait()
            destination.write(data)


@pytest.mark.parametrize("change", ["a cancel", "an admission"])
async def test_nothing_is_acknowledged_shown_or_broadcast_until_a_replica_confirms(
    own, worlds, board, change
):
    wire = await Wire(own.redis.port, "held-up").__aenter__()
    replica = await add_replica(own, replicaof=f"{HOST} {wire.port}")
    await asyncio.to_thread(own.start_plane, "--partitions", "1")
    world = await worlds(own)
    world.push_async_exit(wire)
    for ending in (replica.child.kill, wire.released.set):
        world.callback(ending)
    intent, api = await world.intent(), await world.http()
    run, _ = await world.idle_run(await world.connect(), intent)
    listener = await nats.connect(own.nats.url(CONTROL_PLANE_USER))
    world.push_async_callback(listener.close)
    heard = []

    async def hear(message):
        heard.append(message.data)

    await listener.subscribe(f"{subjects.EVENTS}.>", cb=hear)
    await listener.flush()
    await world.journalled()
    position = own.db.hget("rescind:{0}:continuity", "journalled")
    making = world.spawn(
        world.owner.cancel(intent, reason="held-up")
        if change == "a cancel"
        else run.perform(board.effect("pay")(1), key="held-up")
    )
    await until(wire.held.is_set)
    for path in ("", "/history"):
        assert "replicas" in problem(await api.get(f"/intents/{intent}{path}"), 503, "unavailable")["detail"]
    assert (making.done(), run.token.revoked, board.writes) == (False, False, [])
    assert b"held-up" not in b"".join(heard)
    assert own.db.hget("rescind:{0}:continuity", "journalled") == position

    wire.released.set()
    await making
    await until(lambda: b"held-up" in b"".join(heard) if change == "a cancel" else board.writes == ["pay 1"])


async def test_a_full_redis_takes_stops_reports_and_heartbeats_even_after_a_restart(own, worlds, bank):
    plane = own.start_plane("--partitions", "2")
    world, hold = await worlds(own), Hold()
    single, member, kept = await world.intent(), await world.intent(groups=["g"]), await world.intent()
    worker, hasty = await world.connect(), await world.connect("admin", timeout=2)
    paying = world.spawn(
        perform(worker, single, charge_effect(bank.port, checks=None, before=hold)(single, 1), "pay")
    )
    _, stopped = await world.idle_run(worker, member)
    living, _ = await world.idle_run(await world.connect(lease=6), kept)
    await until(lambda: hold.arrivals)
    own.db.config_set("maxmemory", 1)

    for new_work in (hasty.create("More"), hasty.run(kept, version=1).__aenter__()):
        with pytest.raises(rescind.Unavailable, match=r"memory limit.*raise maxmemory"):
            await new_work
    assert not (await world.owner.cancel(single)).unjournalled
    hold.release()
    await asyncio.wait([paying])
    receipt = await world.receipt_when(single, lambda receipt: receipt.reconciled)
    assert states(receipt) == [("pay", "committed", "reported")]
    await world.owner.cancel_group("g")
    assert (await stopped).kind == "cancelled"

    def expiries():
        return {key: own.db.pexpiretime(key) for key in own.db.scan_iter("rescind:*:lease:*")}

    before = expiries()
    await until(lambda: any(at > before.get(key, at) for key, at in expiries().items()))
    assert not living.token.revoked
    await world.journalled()

    # From a backup that lacks a cancel, so that recovery has to write as well as read.
    backup = own.back_up()
    await world.owner.cancel(kept)
    plane.kill()
    own.redis.settings["maxmemory"] = 1
    await asyncio.to_thread(own.restore, backup)
    await asyncio.to_thread(own.start_plane)
    await world.no_stop_was_unjournalled()
    await world.reopened()
    assert own.db.info()["maxmemory"] == 1
    assert {(await world.owner.get(id)).status for id in (single, member, kept)} == {"cancelled"}
