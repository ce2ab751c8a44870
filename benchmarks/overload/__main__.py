"""What overload costs: contended changes, a burst on a slow link, memory, and another tenant's cancel.

Each part has a throwaway stack of its own. The run fails if work is lost; a missed target is only marked.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from typing import Any
from urllib.parse import urlsplit

import uvloop

import rescind
from benchmarks import machine, options
from benchmarks.options import size
from benchmarks.overload import noise
from benchmarks.scale.site import PATIENCE, ROOT, Site, for_each, require
from benchmarks.slow_link import SlowLink
from rescind_controlplane.devtools.local.child import Child

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Sizes:
    scopes: int = size(200, "scopes of one intent that are cancelled at once")
    checkpoints: int = size(24, "checkpoints of 480 kB in the burst")
    rate: int = size(2_000_000, "bytes a second that the slow link carries")
    crowd: int = size(300, "listings, bodies and stalled readers at once")
    cancels: int = size(30, "cancels that are timed beside each kind of load")


def show(what: str, figure: str, met: bool = True) -> None:
    print(f"  {what:<50} {figure}{'' if met else '  MISSED'}", flush=True)


async def contention(site: Site, sizes: Sizes) -> None:
    async def commands_each(count: int, at_once: int) -> float:
        intent, scopes = await site.new_intent(), [f"part/{n}" for n in range(count)]
        await site.caught_up()
        before, began = site.db.info("stats")["total_commands_processed"], time.monotonic()
        await for_each(scopes, lambda scope: site.owner.cancel(intent, scope=scope, wait=0), at_once)
        took = time.monotonic() - began
        each = (site.db.info("stats")["total_commands_processed"] - before) / count
        require((await site.owner.get(intent)).epoch == count + 1, "a cancel was not made")
        show(
            f"{count} cancels, {at_once} at a time",
            f"{took:.2f} s, {each:.0f} Redis commands each",
            took < 5 or at_once == 1,
        )
        return float(each)

    in_turn = await commands_each(sizes.scopes, 1)
    ratio = await commands_each(sizes.scopes, sizes.scopes) / in_turn
    show("commands at once, beside in turn (at most 2x)", f"{ratio:.1f}x", ratio <= 2)


async def burst(site: Site, sizes: Sizes) -> None:
    intent, value, profile = await site.new_intent(), secrets.token_hex(240_000), site.profile("worker")
    port, opened = urlsplit(profile.url).port, asyncio.Barrier(sizes.checkpoints + 1)
    async with (
        SlowLink(port, sizes.rate) as link,
        rescind.connect(profile.url.replace(f":{port}", f":{link.port}"), profile.token) as worker,
    ):

        async def save(number: int) -> None:
            async with worker.run(intent, version=1, scope=str(number)) as run:
                await opened.wait()
                await run.checkpoint(value)

        saving, needed = asyncio.gather(*map(save, range(sizes.checkpoints))), sizes.checkpoints * len(value)
        async with asyncio.timeout(PATIENCE + 2 * needed / sizes.rate):
            await opened.wait()
            began = time.monotonic()
            await saving
    slower = (time.monotonic() - began) / (needed / sizes.rate)
    show("time, beside the link's own (at most 1.5x)", f"{slower:.2f}x", slower <= 1.5)
    show(
        "bytes carried, beside those saved (at most 1.2x)",
        f"{link.up / needed:.2f}x",
        link.up <= 1.2 * needed,
    )


async def memory(site: Site, sizes: Sizes) -> None:
    http, token = site.http, site.profile("owner").token

    async def peak(what: str, work: Awaitable[Any]) -> None:
        running, most = asyncio.ensure_future(work), 0
        while not running.done():
            await asyncio.wait([running], timeout=0.02)
            most = max(most, site.plane.memory_info().rss)
        show(
            f"{sizes.crowd} {what} (under 512 MiB)",
            f"{most / MIB:.0f} MiB, {running.result()}",
            most < 512 * MIB,
        )

    async def listings() -> str:
        pages = await asyncio.gather(*(site.owner.list(status="active") for _ in range(sizes.crowd)))
        return f"{len(pages)} answered"

    async def bodies() -> str:
        statuses = await asyncio.gather(*(noise.post(http, token) for _ in range(sizes.crowd)))
        return f"statuses {dict(Counter(statuses))}"

    async def readers() -> str:
        address = urlsplit(http)
        request = (
            f"GET /v1/intents/{long}/events HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n\r\n"
        )
        for _ in range(sizes.crowd):
            reader = site.enter_context(socket.socket())
            # Or the kernel would take megabytes for each, in the replica's place.
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            reader.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            reader.connect((address.hostname, address.port))
            reader.sendall(request.encode())
        await asyncio.sleep(5)
        return "held for 5 s"

    await for_each(range(500), lambda _: site.owner.create(secrets.token_hex(30_000)))
    long = await site.new_intent()
    await for_each(range(400), lambda _: site.owner.pause(long, reason=secrets.token_hex(2000)))
    show("before", f"{site.plane.memory_info().rss / MIB:.0f} MiB")
    await peak("listings of 60 kB intents", listings())
    await peak("bodies of 840 kB", bodies())
    await peak("readers that stall", readers())


async def neighbours(site: Site, sizes: Sizes) -> None:
    admin = site.profile("admin")
    async with rescind.connect(admin.url, admin.token) as root:
        token, _ = await root.create_token("noisy", "owner", tenant="noisy")

    async def cancels() -> list[float]:
        took = []
        for _ in range(sizes.cancels):
            intent = await site.new_intent()
            await asyncio.sleep(0.05)
            began = time.monotonic()
            await site.owner.cancel(intent, wait=0)
            took.append(time.monotonic() - began)
        return sorted(took)

    @contextlib.asynccontextmanager
    async def beside(kind: str) -> AsyncIterator[None]:
        command = [sys.executable, "-m", noise.__name__, kind]
        with Child(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as neighbour:
            print(admin.url, site.http, token, file=neighbour.process.stdin, flush=True)
            require(await asyncio.to_thread(neighbour.process.stdout.readline), f"the {kind} did not start")
            yield
            require(neighbour.alive, f"the {kind} failed")
        await site.caught_up()

    def figures(took: list[float]) -> str:
        return f"median {statistics.median(took) * 1000:.1f} ms, slowest {took[-1] * 1000:.0f} ms"

    show("quiet", figures(quiet := await cancels()))
    for kind in noise.KINDS:
        async with beside(kind):
            took = await cancels()
        ratio = statistics.median(took) / statistics.median(quiet)
        show(f"beside {kind} (at most 3x)", f"{figures(took)}, {ratio:.1f}x", ratio <= 3)


PARTS = {part.__name__: part for part in (contention, burst, memory, neighbours)}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    given, sizes = options.parse(parser, Sizes)
    print(f"{machine.describe()}, {machine.servers()}")
    for name in [given.only] if given.only else PARTS:
        print(name)
        async with Site() as site:
            await PARTS[name](site, sizes)


if __name__ == "__main__":
    uvloop.run(main())
