"""The operator's options for webhooks, and the loops that a reconciling replica runs for them."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rescind_controlplane.webhooks import faults, guard
from rescind_controlplane.webhooks.dispatcher import Dispatcher
from rescind_controlplane.webhooks.sender import Sender
from rescind_fence.errors import Invalid
from rescind_fence.store.store import Store


@dataclass(frozen=True)
class Options:
    # Networks that may be sent to, though they are not public.
    allowed: tuple[guard.Network, ...] = ()
    # Where people reach the console.
    public_url: str = ""

    def __post_init__(self) -> None:
        if self.public_url and not re.fullmatch(
            r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", self.public_url, re.A
        ):
            raise Invalid("--public-url must look like https://rescind.example.com, with no user or query")

    def console(self, served_at: str) -> str:
        """The start of a message's link. `served_at` is where this replica serves the console, if it does."""
        named = re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])(?=:)", socket.gethostname(), served_at)
        return self.public_url.rstrip("/") or named


def vet_new_webhooks(store: Store, options: Options, served_at: str) -> None:
    async def vet(url: str) -> str:
        await guard.vet(url, options.allowed)
        return options.console(served_at)

    store.vet_webhook = vet


async def notify(store: Store, options: Options, served_at: str) -> None:
    """Runs until cancelled. Any number of replicas may."""
    queued, in_use, console = asyncio.Event(), asyncio.Event(), options.console(served_at)
    async with asyncio.TaskGroup() as loops:
        loops.create_task(_restarting(lambda: Dispatcher(store, queued, in_use).run()))
        loops.create_task(_restarting(lambda: Sender(store, options.allowed, console, queued, in_use).run()))


async def _restarting(loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        async with faults.contained("webhooks have failed, and will be started again"):
            await loop()
