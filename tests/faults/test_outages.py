"""With Redis or NATS away, calls fail as `Unavailable`, nothing is admitted, and all recovers unaided."""

import asyncio
import contextlib
import shutil

import nats
import pytest
import uvloop

import rescind
from rescind._shared.nats_connection import NatsConnection, round_trip
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from tests.support.harness import PATIENCE, answers, calls, perform, states, until
from tests.support.shop import Hold, charge_effect


@contextlib.asynccontextmanager
async def outage(own, plane, what):
    if what == "Redis frozen":
        own.redis.child.freeze()
        yield
        own.redis.child.thaw()
    elif what == "control plane":
        plane.kill()
        yield
        await asyncio.to_thread(own.start_plane)
    else:
        server = {"Redis": own.redis, "NATS": own.nats}[what]
        server.child.kill()
        yield
        await asyncio.to_thread(server.start)


@pytest.mark.parametrize("what", ["Redis", "Redis frozen", "NATS", "control plane"])
async def test_a_short_outage_admits_nothing_stops_no_run_and_loses_no_report(own, worlds, bank, what):
    plane = own.start_plane()
    world = await worlds(own)
    intent, cancelled, hold = await world.intent(), await world.intent(), Hold()
    await world.owner.cancel(cancelled)
    worker, hasty = await world.connect(timeout=2, lease=120), await world.connect("owner", timeout=2)
    run, _ = await world.idle_run(worker, intent)
    under_way = world.spawn(
        run.perform(charge_effect(bank.port, checks=None, before=hold)(intent, 1), key="first")
    )
    await until(lambda: hold.arrivals)

    async with outage(own, plane, what):
        hold.release()
        second = run.perform(charge_effect(bank.port)(intent, 2), key="second")
        refused, unread = await asyncio.gather(second, hasty.get(intent), return_exceptions=True)
        assert (type(refused), type(unread)) == (rescind.Unavailable, rescind.Unavailable)
        assert "the effect was not called" in str(refused)
        assert await under_way
        assert bank.paid(intent) == [1]

    assert (await world.reaches(intent, "first", "committed")).evidence == "reported"
    await run.perform(charge_effect(bank.port)(intent, 2), key="second")
    assert bank.paid(intent) == [1, 2]
    with pytest.raises(rescind.Revoked):
        await perform(worker, cancelled, charge_effect(bank.port)(cancelled, 1), "pay")
    await world.owner.cancel(intent)
    await until(lambda: run.token.revoked)


async def test_connecting_with_nats_down_fails_in_time_and_does_not_show_the_password(own):
    own.nats.child.kill()
    with pytest.raises(
        rescind.Unavailable, match=f"changed: NATS at 127.0.0.1:{own.nats.port} cannot be reached"
    ):
        await rescind.connect(own.nats.url("people"), own.root_token, timeout=0.5).__aenter__()


async def test_a_cancel_whose_reply_was_lost_says_that_it_may_be_repeated(world):
    wire, intent = await world.proxy(), await world.intent()
    owner = await world.connect("owner", via=wire, timeout=2)

    with (
        wire.trap(answers("")),
        pytest.raises(rescind.Unavailable, match=r"result is unknown.*safe to repeat") as lost,
    ):
        await owner.cancel(intent, expected_version=1)

    assert lost.value.result_unknown
    assert (await owner.cancel(intent, expected_version=1)).cause.version == 2


async def test_a_report_sent_many_times_is_recorded_once(world, bank):
    wire, intent = await world.proxy(), await world.intent()
    worker = await world.connect(via=wire)

    with wire.trap(calls("operation.report")) as held:
        paying = world.spawn(perform(worker, intent, charge_effect(bank.port)(intent, 500), "pay"))
        report = await held.first()
    with wire.trap(answers('"committed"')) as answered:
        for _ in range(5):
            report.deliver()
        await until(lambda: sum(message.payload.count(b'"committed"') for message in answered.caught) >= 5)

    await paying
    assert len(await world.events(intent, "reported")) == 1


async def test_with_its_data_and_its_journal_gone_the_gate_refuses(own, worlds, bank):
    plane = own.start_plane()
    world = await worlds(own)
    intent = (await world.root.create("Pay")).id
    run, _ = await world.idle_run(world.root, intent)
    plane.kill()
    own.nats.child.kill()
    shutil.rmtree(own.nats.folder)
    own.db.flushall()
    own.db.script_flush()
    await asyncio.to_thread(own.nats.start)
    await asyncio.to_thread(own.start_plane)

    with pytest.raises(rescind.Revoked):
        await run.perform(charge_effect(bank.port)(intent, 500), key="pay")
    with pytest.raises(rescind.NotFound):
        await perform(world.root, intent, charge_effect(bank.port)(intent, 500), "pay")
    assert bank.paid(intent) == []


async def test_at_redis_memory_limit_new_work_is_refused_and_stops_and_reports_are_not(own, worlds, bank):
    own.start_plane()
    world = await worlds(own)
    intent, hold = await world.intent(), Hold()
    run, _ = await world.idle_run(await world.connect(timeout=2), intent)
    world.spawn(run.perform(charge_effect(bank.port, checks=None, before=hold)(intent, 1), key="first"))
    await until(lambda: hold.arrivals)
    own.db.config_set("maxmemory", 1)

    with pytest.raises(rescind.Unavailable, match="memory"):
        await run.perform(charge_effect(bank.port)(intent, 2), key="second")
    hold.release()
    assert states(await world.owner.cancel(intent, wait=PATIENCE)) == [("first", "committed", "reported")]


async def test_a_replica_that_is_told_to_stop_loses_no_call(own, worlds):
    leaving, _ = own.start_plane(), own.start_plane()
    world = await worlds(own)
    intent = await world.intent()

    async def keep_changing():
        for version in range(1, 201):
            await world.owner.supersede(intent, "Again", expected_version=version)

    changing = world.spawn(keep_changing())
    await until(lambda: world.events(intent, "superseded"))
    await asyncio.to_thread(leaving.stop)
    await changing
    assert (leaving.process.returncode, (await world.owner.get(intent)).version) == (0, 201)


async def test_a_flush_waits_for_a_word_from_the_server_that_follows_what_was_published(deployment):
    sent = bytearray()

    class Recorder:
        def __init__(self, transport):
            self.transport = transport

        def __getattr__(self, name):
            return getattr(self.transport, name)

        def write(self, data):
            self.writelines([data])

        def writelines(self, chunks):
            sent.extend(b"".join(chunks))
            self.transport.writelines(chunks)

    async with await nats.connect(deployment.nats.url("controlplane")) as client:
        client._transport = Recorder(client._transport)
        await client.publish("rescind.nobody", b"news")
        await round_trip(client)
        assert sent.endswith(b"news\r\nPING\r\n")


async def test_a_write_to_a_socket_that_has_just_failed_leaves_nothing_in_the_loop(own):
    bus = NatsConnection(own.nats.url("people"))
    running = asyncio.create_task(bus.run())
    try:
        await bus.wait_connected(PATIENCE)
        [descriptor] = bus.descriptors()
        # As the loop does on a reset, a step or two before nats-py hears of it.
        bus._client._transport._io_writer.transport.abort()
        assert bus.connected
        bus.write("rescind.nobody", b"news", "")
        assert not asyncio.get_running_loop().remove_writer(descriptor)
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_closing_during_an_outage_leaves_nothing_trying_to_reconnect(own):
    before = asyncio.all_tasks()
    buses = [NatsConnection(own.nats.url("people")) for _ in range(100)]
    running = [asyncio.create_task(bus.run()) for bus in buses]
    await asyncio.gather(*(bus.wait_connected(PATIENCE) for bus in buses))
    own.nats.child.kill()
    await until(lambda: not any(bus.connected for bus in buses))
    # Spread out, so that some are closed just as an attempt to connect fails.
    await until(lambda: any("Connect call failed" in bus._problem for bus in buses))
    for task in running:
        task.cancel()
        await asyncio.sleep(0.002)
    await asyncio.wait(running)
    await until(lambda: not asyncio.all_tasks() - before)


def test_writing_to_a_connection_that_has_just_been_cut_is_an_outage_and_no_crash(deployment):
    async def cut_and_publish():
        bus = NatsConnection(deployment.nats_url(CONTROL_PLANE_USER))
        running = asyncio.create_task(bus.run())
        try:
            await bus.wait_connected(PATIENCE)
            bus._client._transport._io_writer.transport.abort()
            await bus.publish("rescind.nobody", b"")
            # In this turn the socket closes and nats-py's flusher dies of it. Its reader hears in the next.
            await asyncio.sleep(0)
            assert bus.connected
            assert not await bus.publish("rescind.nobody", b"")
            await until(lambda: bus.publish("rescind.nobody", b""))
        finally:
            running.cancel()
            await asyncio.wait([running])

    # Where asyncio's own transport drops such a write, uvloop's raises RuntimeError.
    uvloop.run(cut_and_publish())
