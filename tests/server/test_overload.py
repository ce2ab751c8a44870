"""What a replica holds is bounded in bytes, and one tenant's load leaves room for another's stop."""

import asyncio
import contextvars
import json
import secrets
import socket
from collections import Counter
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

from rescind_controlplane.server import estimates
from rescind_controlplane.server.estimates import MIB
from rescind_controlplane.server.load_shedding import LARGE, LoadShedder
from rescind_controlplane.server.memory import MemoryBudget
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http.context import resending
from rescind_fence.errors import DEADLINE_PASSED, Unavailable
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import FairQueue, queue_as, serving_large, serving_stop
from tests.support.api import following, ok
from tests.support.counting import bytes_read
from tests.support.harness import calls, forever, until

# It is 24 times as large once it is decoded.
SWELLING = json.dumps({"objective": "x", "parameters": {"a": [{}] * 280_000}}, separators=(",", ":"))


@pytest.fixture
async def alone(own, worlds):
    """A world whose one replica does nothing in the background."""
    # A forked one would seem to grow as it touched the libraries that it was given.
    plane = own.start_plane("--role", "gate", "--partitions", "2", fresh=True)
    world = await worlds(own)
    world.plane = psutil.Process(plane.process.pid)
    return world


async def growth(world, work):
    """The most that the replica's memory grew by meanwhile."""
    before = most = world.plane.memory_info().rss
    running = world.spawn(work)
    while not running.done():
        await asyncio.wait([running], timeout=0.02)
        most = max(most, world.plane.memory_info().rss)
    return most - before, running.result()


async def every(listing):
    found, cursor = [], None
    while True:
        page = await listing(cursor)
        found += [item.id for item in page]
        if (cursor := page.cursor) is None:
            return found


async def test_a_listing_reads_little_more_than_it_gives_and_its_pages_miss_nothing(alone, own):
    ids = [f"i{n:03}" for n in range(100)]
    for n, id in enumerate(ids):
        await alone.owner.create(secrets.token_hex(25_000) + " rare" * (n % 40 == 0), id=id, groups=["g"])
    await alone.journalled()
    for options, expected in (
        ({}, ids),
        ({"status": "active"}, ids),
        ({"group": "g", "limit": 3}, ids),
        ({"text": "rare"}, ids[::40]),
        ({"text": "rare", "status": "active"}, ids[::40]),
    ):
        start = bytes_read(own)
        await alone.owner.list(**options)
        assert bytes_read(own) - start < 3 * MIB
        assert sorted(await every(lambda at, given=options: alone.owner.list(cursor=at, **given))) == expected


async def test_bodies_that_swell_are_decoded_a_few_at_a_time_and_a_cancel_gets_in(alone):
    intent, api = await alone.intent(), await alone.http()

    def post(n):
        headers = {"Content-Type": "application/json", "Idempotency-Key": str(n)}
        return alone.spawn(api.post("/intents", content=SWELLING, headers=headers))

    async def flood():
        posts = [post(n) for n in range(40)]
        await asyncio.wait(posts, return_when=asyncio.FIRST_COMPLETED)
        assert ok(await api.post(f"/intents/{intent}/cancel", json={"reason": "\x01" * 4096}))["fenced"]
        return Counter(answer.status_code for answer in await asyncio.gather(*posts))

    grown, statuses = await growth(alone, flood())
    assert grown < 150 * MIB
    assert 422 in statuses.keys() <= {422, 503}


async def test_large_values_are_read_a_few_at_a_time(alone):
    run, _ = await alone.idle_run(await alone.connect(timeout=60), await alone.intent())
    await run.checkpoint(value := secrets.token_hex(250_000))

    async def restore():
        return (await run.restore()).value == value

    grown, same = await growth(alone, asyncio.gather(*(restore() for _ in range(250))))
    assert grown < 150 * MIB
    assert all(same)


async def test_readers_that_stall_are_closed_and_one_that_reads_gets_everything(alone):
    intent, api = await alone.intent(), await alone.http()
    # More than the kernel takes for a socket.
    reason = "\x01" * 4096
    await asyncio.gather(*(alone.owner.pause(intent, reason=reason) for _ in range(200)))
    address = urlsplit(alone.deployment.http)
    request = (
        f"GET /v1/intents/{intent}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.token}\r\n\r\n"
    )

    def stall():
        connection = alone.enter_context(socket.socket())
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        connection.connect((address.hostname, address.port))
        connection.sendall(request.encode())
        return connection.getsockname()[1]

    def served():
        return {each.raddr.port for each in alone.plane.net_connections() if each.raddr}

    async def crowd():
        first = stall()
        await until(lambda: first in served())
        for _ in range(400):
            stall()
        await until(lambda: first not in served())

    grown, _ = await growth(alone, crowd())
    assert grown < 150 * MIB
    async with following(api, intent) as stream:
        assert [(await anext(stream))[0] for _ in range(201)] == list(range(1, 202))


@pytest.mark.parametrize("unfinished", ["body", "pipelined"])
async def test_requests_that_are_not_taken_on_are_closed_and_a_cancel_gets_in(alone, unfinished):
    intent, api = await alone.intent(), await alone.http()
    address, token = urlsplit(alone.deployment.http), f"Host: x\r\nAuthorization: Bearer {api.token}\r\n"
    request = {
        "body": f"POST /v1/intents HTTP/1.1\r\n{token}Content-Length: {LARGE}\r\n\r\n" + " " * (LARGE - 1),
        "pipelined": f"GET /v1/intents/{intent}/events HTTP/1.1\r\n{token}\r\n" + "x" * 200_000,
    }[unfinished].encode()

    def served():
        return {each.raddr.port for each in alone.plane.net_connections() if each.raddr}

    def stall():
        connection = alone.enter_context(socket.create_connection((address.hostname, address.port)))
        connection.sendall(request)
        return connection.getsockname()[1]

    first = stall()
    await until(lambda: first in served())
    for _ in range({"body": 750, "pipelined": 400}[unfinished]):
        stall()
    await until(lambda: first not in served())
    assert ok(await api.post(f"/intents/{intent}/cancel"))["fenced"]


async def test_bodies_that_arrive_all_at_once_are_not_all_kept(alone):
    api, address = await alone.http(), urlsplit(alone.deployment.http)
    head = (
        f"POST /v1/intents HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.token}\r\nContent-Length: {MIB}"
    )
    request = f"{head}\r\n\r\n".encode() + bytes(MIB // 4)
    reach = (address.hostname, address.port)
    connections = [alone.enter_context(socket.create_connection(reach)) for _ in range(900)]
    await api.get("/intents")
    alone.plane.suspend()
    try:
        for connection in connections:
            connection.setblocking(False)
            connection.send(request)
    finally:
        alone.plane.resume()
    grown, _ = await growth(alone, api.get("/intents"))
    assert grown < 120 * MIB


async def test_copies_of_a_call_that_is_being_served_are_not_served_again(alone, own):
    proxy = await alone.proxy()
    owner, intent = await alone.connect("owner", via=proxy), await alone.intent(secrets.token_hex(30_000))
    await alone.journalled()
    start = bytes_read(own)
    with proxy.trap(calls("intent.get")) as trap:
        getting = alone.spawn(owner.get(intent))
        call = await trap.first()
    for _ in range(100):
        call.deliver()
    await getting
    await owner.list(group="none")
    assert bytes_read(own) - start < 25 * 120_000


@pytest.mark.parametrize("kind", ["large", "contended"])
async def test_a_cancel_waits_for_few_of_another_tenants_changes(alone, kind):
    noisy = [await alone.connect("owner", tenant="noisy", timeout=60) for _ in range(8)]
    contended, objective = (await noisy[0].create("Pay")).id, secrets.token_hex(30_000)
    change = {
        "large": lambda n: noisy[n % 8].create(objective),
        "contended": lambda n: noisy[n % 8].cancel(contended, scope=f"s{n}", wait=0),
    }[kind]
    intent, burst = await alone.intent(), [alone.spawn(change(n)) for n in range(200)]
    await asyncio.wait(burst, return_when=asyncio.FIRST_COMPLETED)
    await alone.owner.cancel(intent, wait=0)
    assert sum(task.done() for task in burst) < 100
    await asyncio.gather(*burst)


class Rounds(ExitStack):
    """Requests that stay under way, and the rounds that their orders go in, a millisecond apart."""

    def __init__(self):
        super().__init__()
        self.turns, self.now = FairQueue(), 1

    def request(self, priority, tenant, serving=ExitStack):
        context, block = contextvars.Context(), serving()
        context.run(queue_as, priority, tenant)
        context.run(block.__enter__)
        self.callback(context.run, block.__exit__, None, None, None)
        return lambda: context.run(self.turns.add, (priority, tenant), 10)

    def next(self, *orders):
        for order in orders:
            order()
        self.now += 0.001
        return set(self.turns.next_round(self.now))


@pytest.mark.parametrize("slow", [0.01, 0.02, 0.03, 0.05])
def test_background_work_is_not_starved_by_giving_way_to_requests_and_to_a_stop_in_turn(slow):
    with Rounds() as rounds:
        stops = [rounds.request(Priority.STOP, tenant, serving_stop) for tenant in ["one", *["many"] * 9]]
        background, last = rounds.request(Priority.BACKGROUND, "third"), rounds.now
        while rounds.now < 10:
            taken = rounds.next(*stops, background)
            rounds.now += (slow if (Priority.STOP, "many") in taken else 0.01) - 0.001
            if (Priority.BACKGROUND, "third") in taken:
                last = rounds.now
            assert rounds.now - last < 0.3


@pytest.mark.parametrize("kind", ["stops", "large"])
def test_load_gives_way_for_the_whole_of_another_tenants_stop_and_has_half_of_the_rounds(kind):
    heavy = {
        "stops": (Priority.STOP, "heavy", serving_stop),
        "large": (Priority.WORK, "heavy", serving_large),
    }
    going_on = {(Priority.REPORT, "heavy"), (Priority.WORK, "third")}
    with Rounds() as rounds:
        load = [rounds.request(*heavy[kind]) for _ in range(5)]
        load += [rounds.request(priority, "") for priority in (Priority.WORK, Priority.BACKGROUND)]
        load += [rounds.request(*each) for each in going_on]
        assert all(heavy[kind][:2] in rounds.next(*load) for _ in range(100))
        stop = rounds.request(Priority.STOP, "modest", serving_stop)
        assert rounds.next(stop, *load) == {(Priority.STOP, "modest"), *going_on}
        # It has no order waiting, as when it waits for the journal.
        assert all(rounds.next(*load) == going_on for _ in range(40))
        assert sum(heavy[kind][:2] in rounds.next(*load) for _ in range(300)) >= 140
    assert all(heavy[kind][:2] in rounds.next(*load) for _ in range(100))


def test_a_crowd_of_stops_does_not_give_way_to_another_crowd():
    with Rounds() as rounds:
        crowds = [rounds.request(Priority.STOP, tenant, serving_stop) for tenant in "ab" * 5]
        assert all(len(rounds.next(*crowds)) == 2 for _ in range(100))


def test_bytes_turn_away_neither_a_small_stop_nor_another_tenant():
    room = LoadShedder(4096)
    for priority in (Priority.STOP, Priority.REPORT, Priority.WORK):
        assert sum(room.enter(priority, "greedy", MIB) for _ in range(100)) == 16
        assert room.enter(priority, "greedy", LARGE)
        assert room.enter(priority, "modest", MIB)
    assert all(room.enter(Priority.STOP, "greedy", LARGE) for _ in range(1000))
    assert sum(room.enter(Priority.WORK, str(tenant), MIB) for tenant in range(100)) == 15


def test_other_tenants_cannot_leave_a_large_stop_without_room():
    room = LoadShedder(4096)
    for tenant in "abcdef":
        while room.enter(Priority.STOP, tenant, MIB):
            pass
    assert sum(room.enter(Priority.STOP, "modest", MIB // 8) for _ in range(100)) == 8


async def test_a_large_stop_does_not_start_behind_another_tenants_listings():
    room, started = LoadShedder(4096), []
    memory = MemoryBudget(room)

    async def serve(tenant, method, size):
        room.enter(Priority.WORK, tenant)
        async with memory.reserve(tenant, estimates.of(method, size), 30):
            started.append(tenant)

    listings = [serve("noisy", "intent.list", 0) for _ in range(20)]
    await asyncio.gather(*listings, serve("modest", "intent.supersede", 2 * LARGE))
    assert started.index("modest") <= 2


async def test_a_large_supersede_over_http_waits_for_room(alone):
    intent, api = await alone.intent(), await alone.http()
    address = urlsplit(alone.deployment.http)
    head = (
        f"POST /v1/intents/{intent}/supersede HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api.token}\r\n"
        f'If-Match: "1"\r\nContent-Length: {MIB}\r\n\r\n'
    )
    with ExitStack() as slow_uploads:
        for _ in range(18):
            connection = slow_uploads.enter_context(
                socket.create_connection((address.hostname, address.port))
            )
            connection.sendall(head.encode() + b" " * 2 * LARGE)
        await api.get(f"/intents/{intent}")
        body = {"objective": secrets.token_hex(30_000)}
        superseding = alone.spawn(
            api.post(f"/intents/{intent}/supersede", json=body, headers={"If-Match": '"1"'})
        )
        for _ in range(10):
            assert ok(await api.get(f"/intents/{intent}"))["version"] == 1
    assert ok(await superseding)["version"] == 2


def test_no_cancel_and_no_heartbeat_waits_for_memory():
    for method in ("intent.cancel", "intent.pause", "group.change", "heartbeat"):
        assert estimates.of(method, LARGE) is None
    for method, route in ROUTES.items():
        assert route.request.priority is not Priority.STOP or estimates.of(method, estimates.SMALL) is None


async def test_freed_memory_goes_to_the_tenant_that_holds_least():
    memory, started = MemoryBudget(LoadShedder(1)), []
    estimate = estimates.Estimate("pool", 16 * MIB)

    async def serve(tenant, seconds=30):
        async with memory.reserve(tenant, estimate, seconds):
            started.append(tenant)
            await forever()

    tasks = [asyncio.create_task(serve(tenant)) for tenant in "aaaabbc"]
    await until(lambda: len(started) == 3)
    with pytest.raises(Unavailable) as turned_away:
        await serve("d", seconds=0.01)
    assert turned_away.value.retry_after
    tasks[0].cancel()
    await until(lambda: len(started) == 4)
    assert "".join(started) == "aabc"
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert not memory._pools["pool"]._total


async def test_a_change_that_is_resent_past_its_deadline_fails_with_the_cause():
    problems = ["Redis is full", "Redis did not answer"]

    async def attempt():
        raise Unavailable(problems.pop(0) if problems else DEADLINE_PASSED)

    with pytest.raises(Unavailable, match="Redis did not answer"):
        await resending(attempt)
