"""The runs of an agent that outlasts a pause or a new objective, since its calls can be refused meanwhile."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import NoReturn

from rescind._client.client import Client
from rescind._errors import Refused, Revoked
from rescind._run import unfenced
from rescind._run.ending import end_run
from rescind._run.run import Run, open_run
from rescind._shared.background import Tasks
from rescind_fence import scopes
from rescind_fence.errors import Unavailable
from rescind_fence.model.intents import SUSPENSIONS, StopKind

_GOES_ON = (*SUSPENSIONS, StopKind.SUPERSEDED)
# During a pause there is no run to hear of a cancel.
_ASK_EVERY_SECONDS = 0.5


class Runs:
    # The latest, which may have been stopped.
    run: Run

    def __init__(self, client: Client, intent: str, scope: str = "", outside: Sequence[str] = ()) -> None:
        """`outside` names what the agent can do without the gate, for the receipts of every run."""
        self._client, self._intent, self._scope, self._outside = client, intent, scope, outside
        self._opening, self._closing = asyncio.Lock(), Tasks()
        self._final: Revoked | None = None

    @property
    def ended(self) -> Revoked | None:
        """The stop after which the agent is not to go on."""
        token = self.run.token
        return self._final or (token._error() if token.revoked and token.kind not in _GOES_ON else None)

    async def open(self, version: int, continues: str | None = None) -> None:
        run = await open_run(self._client._session, self._intent, version, self._scope, continues)
        try:
            await unfenced.declare(run._state, self._scope, self._outside)
        except BaseException as error:
            await end_run(run._state, error)
            raise
        self.run = run

    async def live(self) -> Run:
        """A run under the latest version. Raises `Revoked`, `Refused` or `Unavailable` if there is none."""
        async with self._opening:
            if stop := self.ended:
                raise stop
            if (last := self.run).token.revoked:
                self._leave(last)
                try:
                    await self._reopen(last)
                except Revoked as stop:
                    self._final = None if stop.kind in _GOES_ON else stop
                    raise
            return self.run

    async def until_ended(self) -> NoReturn:
        """Keep a run open whenever there can be one, and raise the `Revoked` that ends the agent."""
        answered = 0.0
        while True:
            await self.run.token.wait()
            answered = answered or time.monotonic()
            try:
                await self.live()
                answered = 0.0
                continue
            except Unavailable:
                if time.monotonic() - answered > self._client._session.watcher.lease_seconds:
                    self._final = Revoked(self._intent, None)
            except (Revoked, Refused):
                answered = 0.0
            if stop := self.ended:
                raise stop
            await asyncio.sleep(_ASK_EVERY_SECONDS)

    async def close(self, error: BaseException | None = None) -> None:
        """Call once the agent has ended. `error` is how."""
        self._leave(self.run, error if isinstance(error, Exception) else None)
        await self._closing.wait()

    async def _reopen(self, last: Run) -> None:
        now = await self._client.get(self._intent)
        # Asking for a run would put a refusal in the history each time.
        if holds := [hold for hold in now.holds if scopes.covers(hold.scope, self._scope)]:
            raise Revoked(self._intent, min(holds, key=lambda hold: hold.kind in _GOES_ON))
        await self.open(now.version, last.id if now.version > last.version else None)

    def _leave(self, run: Run, error: Exception | None = None) -> None:
        async def leave() -> None:
            with contextlib.suppress(Revoked):
                await end_run(run._state, error)

        if not run._state.closed:
            run._state.closed = True
            # It ends when its calls have, which the next run need not wait for.
            self._closing.spawn(leave())
