"""Telling the proxy's callers apart, and giving each a connection to the server."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable

from mcp.shared.subscriptions import ResourceUpdated, ServerEvent, event_to_notification

from rescind._mcp.agents import Agent
from rescind._mcp.connection import Address, Hello, Json
from rescind._mcp.exchange import Peer
from rescind._mcp.tasks import TaskTable
from rescind._mcp.upstream import Upstream
from rescind._shared.background import Tasks
from rescind_fence.errors import Unavailable

log = logging.getLogger("rescind")

# Agents with no session, and agents with a name. One that is forgotten has to acknowledge again.
_CALLERS = 10_000
# Copies of a server's command. Past this, an idle one is ended, and is started again when it is needed.
_COPIES = 16
# With any of these, a server may send requests of its own, and may remember the answers.
_ASKABLE = {"sampling", "elicitation", "roots"}


class Caller(Peer):
    """A session, or all the requests of an agent that has none."""

    def __init__(self, agent: Agent, hello: Hello, upstream: Upstream) -> None:
        super().__init__()
        self.agent, self.hello, self.upstream = agent, hello, upstream
        self.subscribed: set[str] = set()
        self.tasks = TaskTable()

    def hear(self, event: ServerEvent) -> None:
        # On its own session, that includes a part of a resource that it subscribed to.
        if isinstance(event, ResourceUpdated) and not (self.upstream.owner or event.uri in self.subscribed):
            return
        method = event_to_notification(event, {}).method
        params: Json = {"uri": event.uri} if isinstance(event, ResourceUpdated) else {}
        # An event carries no data, so one that is waiting stands for any repeats.
        if not self.outbox.has(method, params):
            self.tell(method, params)


class Callers:
    def __init__(self, address: Address, agent: Callable[[str | None], Agent], *, single: bool) -> None:
        """With `single` there is one caller, as over stdio."""
        self._address, self._new_agent, self._single = address, agent, single
        self._background = Tasks()
        self.first = Upstream(address, self._background)
        self._own: list[Upstream] = []
        # A command's copy whose session has ended. The next takes it over, and so finds what it left.
        self._spare: Upstream | None = None
        self._agents = OrderedDict[str, Agent]()
        self._sessionless = OrderedDict[str | None, asyncio.Task[Caller]]()
        self._leaving, self._strangers_tasks = Tasks(), TaskTable()

    def agent(self, name: str | None) -> Agent:
        if name is None:
            return self._new_agent(None)
        self._agents[name] = agent = self._agents.pop(name, None) or self._new_agent(name)
        if len(self._agents) > _CALLERS:
            self._agents.popitem(last=False)
        return agent

    async def join(self, name: str | None, hello: Hello) -> Caller:
        caller = Caller(self.agent(name), hello, self.first)
        if self._single:
            self.first.hello, self.first.owner = hello, caller
            await self.first.open()
        elif self.needs_its_own(hello):
            try:
                await self._give_its_own(caller)
            except Unavailable as error:
                if self._address.is_url:
                    raise
                log.warning("a caller will share the server, and cannot be asked anything by it: %s", error)
        return caller

    async def sessionless(self, name: str | None, hello: Hello) -> Caller:
        joining = self._sessionless.pop(name, None)
        if joining is None or (joining.done() and joining.exception()):
            joining = asyncio.create_task(self.join(name, hello))
        self._sessionless[name] = joining
        if len(self._sessionless) > _CALLERS:
            self._leaving.spawn(self._forget(self._sessionless.popitem(last=False)[1]))
        return await asyncio.shield(joining)

    def stranger(self, hello: Hello) -> Caller:
        """For one request. A task is found by its id alone, which only the caller that made it was told."""
        caller = Caller(self.agent(None), hello, self.first)
        caller.agent.is_stranger, caller.tasks = True, self._strangers_tasks
        return caller

    def leave(self, caller: Caller) -> None:
        caller.session = None
        self._leaving.spawn(self._release(caller))

    def make_room(self, upstream: Upstream) -> None:
        """Call this before each use of a connection."""
        if upstream not in self._own or self._address.is_url:
            return
        self._own.remove(upstream)
        if not upstream.is_open and len(running := [it for it in self._own if it.is_open]) >= _COPIES:
            for idle in [it for it in running if it.is_idle][: len(running) + 1 - _COPIES]:
                idle.close()
        self._own.append(upstream)

    async def aclose(self) -> None:
        await self._leaving.cancel()
        for upstream in (self.first, *self._own):
            upstream.close()
        await self._background.wait(10)
        await self._background.cancel()

    def needs_its_own(self, hello: Hello) -> bool:
        """A session at a URL costs little. A second copy of a command is started only if it has to be."""
        if hello.modern and self.first.modern:
            return False
        return bool(_ASKABLE & hello.capabilities.keys()) or (self._address.is_url and not hello.modern)

    async def _give_its_own(self, caller: Caller) -> None:
        spare, hello = self._spare, caller.hello
        if spare and (spare.hello.version, spare.hello.capabilities) == (hello.version, hello.capabilities):
            self._spare, spare.owner, caller.upstream = None, caller, spare
            if "roots" in hello.capabilities:
                await spare.notify("notifications/roots/list_changed")
            return
        upstream = Upstream(self._address, self._background)
        upstream.hello, upstream.owner = hello, caller
        self._own.append(upstream)
        self.make_room(upstream)
        try:
            await upstream.open()
        except BaseException:
            self._own.remove(upstream)
            raise
        caller.upstream = upstream

    async def _forget(self, joining: asyncio.Task[Caller]) -> None:
        await self._release(await joining)

    async def _release(self, caller: Caller) -> None:
        upstream = caller.upstream
        for uri in caller.subscribed:
            upstream.unwatch(uri)
        # Without the session, a stop could not cancel them.
        await caller.tasks.ended()
        if upstream is self.first:
            return
        upstream.owner = None
        surplus: Upstream | None = upstream
        if upstream.is_open and not (upstream.has_exited or self._address.is_url):
            surplus, self._spare = self._spare, upstream
        if surplus:
            self._own.remove(surplus)
            surplus.close()
