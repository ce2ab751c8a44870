"""The proxy's runs. It outlives them, and opens one as needed under the version that the agent knows."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

import anyio

from rescind._client.client import Client
from rescind._errors import Revoked
from rescind._mcp.settings import Settings
from rescind._run.run import Run
from rescind._shared.background import Tasks
from rescind.tools import ToolGate
from rescind_fence import scopes
from rescind_fence.errors import RescindError
from rescind_fence.model.intents import SUSPENSIONS, Revocation, StopKind

# The work is still wanted after these. A write cut short would be unknown, and would hold up the rest.
_LET_FINISH = (None, *SUSPENSIONS, StopKind.LEASE_LOST)
_WATCH_SECONDS = 1


class ProxyRun:
    """One run, and the calls to the server that are under way in it."""

    def __init__(self, run: Run, calls: set[anyio.CancelScope]) -> None:
        """`calls` are those of its version, since a call can outlast a pause and the run that it began in."""
        self.run = run
        self.over = asyncio.Event()
        self._calls = calls
        # A token fires once, so it would not tell of a cancel that follows a pause.
        run._state.on_hear = lambda revocation, _: self._hear(revocation)

    @contextlib.contextmanager
    def covering(self, call: anyio.CancelScope) -> Iterator[None]:
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.discard(call)

    def interrupt(self, kind: StopKind | None) -> None:
        if kind not in _LET_FINISH:
            for call in self._calls:
                call.cancel()

    def _hear(self, revocation: Revocation) -> None:
        if revocation.epoch > self.run.epoch and scopes.covers(revocation.scope, self.run.scope):
            self.interrupt(revocation.kind)


class Authority:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        # Each caller has its own version, and an amendment can leave an older one in force.
        self._terms: dict[int, ProxyRun] = {}
        self._calls: dict[int, set[anyio.CancelScope]] = {}
        self._opening, self._runs = asyncio.Lock(), Tasks()
        self._closing = False

    async def term(self, version: int) -> ProxyRun:
        """A live run of this version. Raises `Revoked` or `Refused` if there can be none."""
        async with self._opening:
            term = self._terms.get(version)
            if term and not term.run.token.revoked:
                return term
            opened = asyncio.get_running_loop().create_future()
            self._runs.spawn(self._hold(version, opened))
            outcome: ProxyRun | Exception = await asyncio.shield(opened)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

    async def take_up(self, version: int) -> None:
        try:
            await self.term(version)
        except Revoked as stop:
            # The version is good, and the work will go on under it once it is resumed.
            if stop.kind not in SUSPENSIONS:
                raise

    async def aclose(self) -> None:
        self._closing = True
        for term in self._terms.values():
            term.over.set()
        await self._runs.wait()

    def gate(self, term: ProxyRun, key: str | None, acknowledged: Sequence[str]) -> ToolGate:
        """For one write."""
        gate = ToolGate(term.run, default=self._settings.tool(key))
        gate.acknowledge(acknowledged)
        return gate

    async def _hold(self, version: int, opened: asyncio.Future[ProxyRun | Exception]) -> None:
        """In a task of its own, since a revocation cancels the body of a run."""
        settings, last = self._settings, self._terms.get(max(self._terms, default=0))
        try:
            async with (
                last.run.take_up(version)
                if last and last.run.version < version
                else self._client.run(settings.intent, version=version, scope=settings.scope)
            ) as run:
                term = self._terms[version] = ProxyRun(run, self._calls.setdefault(version, set()))
                opened.set_result(term)
                try:
                    if not self._closing:
                        await term.over.wait()
                finally:
                    term.interrupt(run.token.kind)
        except Exception as error:
            if not opened.done():
                opened.set_result(error)
            elif not isinstance(error, Revoked):
                raise
            else:
                await self._watch(term)

    async def _watch(self, term: ProxyRun) -> None:
        """A task can outlast its run, and a stop must reach it all the same."""
        version, scope = term.run.version, self._settings.scope
        while self._calls[version] and self._terms[version] is term and not self._closing:
            with contextlib.suppress(RescindError):
                intent = await self._client.get(self._settings.intent)
                holds = [hold for hold in intent.holds if scopes.covers(hold.scope, scope)]
                for hold in holds:
                    term.interrupt(hold.kind)
                if not holds or intent.version != version:
                    try:
                        await self.term(version)
                    except Revoked as stop:
                        term.interrupt(stop.kind)
            with anyio.move_on_after(_WATCH_SECONDS):
                await term.over.wait()
