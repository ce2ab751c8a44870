"""Faults of the network and of processes. Each function returns once its fault has been undone."""

import asyncio
import contextlib
import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from random import Random

from rescind_controlplane.devtools.chaos.redis_faults import split
from rescind_controlplane.devtools.chaos.schedule import Planned
from rescind_controlplane.devtools.chaos.stack import Stack
from rescind_controlplane.devtools.local.proxy import Match, Message, events
from rescind_fence import subjects

# How long after the original each copy of a message is delivered. With none, it is lost.
Delays = Callable[[Random], list[float]]


def _requests(message: Message) -> bool:
    return message.subject == subjects.CALLS


def _replies(message: Message) -> bool:
    return message.subject.startswith((subjects.INBOXES, subjects.FINDINGS))


async def _divert(match: Match, delays: Delays, stack: Stack, fault: Planned) -> None:
    rng, loop = Random(fault.seed), asyncio.get_running_loop()

    def take(message: Message) -> None:
        for delay in delays(rng):
            loop.call_later(delay, message.deliver)

    with contextlib.ExitStack() as undo:
        for proxy in stack.proxies[fault.victim]:
            undo.enter_context(proxy.divert(match, take))
        await asyncio.sleep(fault.seconds)


async def _cut(stack: Stack, fault: Planned) -> None:
    with contextlib.ExitStack() as undo:
        for proxy in stack.proxies[fault.victim]:
            undo.enter_context(proxy.severed())
        await asyncio.sleep(fault.seconds)


async def _freeze(stack: Stack, fault: Planned) -> None:
    stack.processes[fault.victim].freeze()
    await asyncio.sleep(fault.seconds)
    stack.processes[fault.victim].thaw()


async def _kill(stack: Stack, fault: Planned) -> None:
    stack.processes[fault.victim].kill()
    await asyncio.sleep(fault.seconds)
    await stack.start(fault.victim)


async def _skew(stack: Stack, fault: Planned) -> None:
    rng, worker = Random(fault.seed), stack.processes[fault.victim]
    await worker.send("skew", rng.choice((0.25, 0.5, 2, 4)), rng.uniform(-86400, 86400))
    await asyncio.sleep(fault.seconds)
    # Restore the clock's rate. The offset that it has built up stays.
    await worker.send("skew", 1, 0)


async def _restart_nats(stack: Stack, fault: Planned) -> None:
    node = Random(fault.seed).choice(stack.nats)
    node.child.kill()
    await asyncio.sleep(fault.seconds)
    await asyncio.to_thread(node.start)


async def _lose_journal(stack: Stack, fault: Planned) -> None:
    [node] = stack.nats
    node.child.kill()
    shutil.rmtree(node.folder / "jetstream")
    await asyncio.to_thread(node.start)


async def _fill_nats_disk(stack: Stack, fault: Planned) -> None:
    node = Random(fault.seed).choice(stack.nats)
    with node.disk_full():
        await asyncio.sleep(fault.seconds)
    # As an operator would, since NATS may not write again otherwise.
    node.child.kill()
    await asyncio.to_thread(node.start)


FAULTS: dict[str, Callable[[Stack, Planned], Awaitable[None]]] = {
    "drop_events": partial(_divert, events, lambda rng: []),
    "delay_events": partial(_divert, events, lambda rng: [0.8]),
    "duplicate_events": partial(_divert, events, lambda rng: [0, rng.uniform(0, 1)]),
    "reorder_events": partial(_divert, events, lambda rng: [rng.uniform(0, 0.5)]),
    "repeat_requests": partial(_divert, _requests, lambda rng: [0, rng.uniform(0, 1) ** 3]),
    "lose_replies": partial(_divert, _replies, lambda rng: [] if rng.random() < 0.3 else [0]),
    "skew_clock": _skew,
    "cut_nats": _cut,
    "freeze_worker": _freeze,
    "freeze_plane": _freeze,
    "kill_worker": _kill,
    "kill_plane": _kill,
    "restart_nats": _restart_nats,
    "lose_journal": _lose_journal,
    "fill_nats_disk": _fill_nats_disk,
    "split": split,
}
