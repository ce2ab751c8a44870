"""One process's connection: what its client, runs and effects share, started and stopped in order."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio

from rescind import _values
from rescind._connection.calls import Caller, new_id
from rescind._connection.responder import Answerer
from rescind._connection.run_reporter import Teller
from rescind._connection.wakeups import Nudges
from rescind._connection.watcher import Watcher
from rescind._effects.effect import Effect
from rescind._shared import fork
from rescind._shared.background import Tasks
from rescind._shared.discovery import Profile
from rescind._shared.nats_connection import Bus
from rescind_fence import subjects
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.tokens import Hello, Principal

log = logging.getLogger("rescind")


@dataclass
class Session:
    caller: Caller
    principal: Principal
    watcher: Watcher
    answerer: Answerer
    # Apart, so that a mass stop does not hold up the results of work that goes on.
    news: Teller
    stops: Teller
    nudges: Nudges
    stop_window: float
    labels: tuple[str, ...]
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # Effects under way. Each ends by its own timeout, and closing waits for them.
    effects: Tasks = field(default_factory=Tasks)
    # What the control plane has yet to be told. Closing gives these one timeout.
    owed: Tasks = field(default_factory=Tasks)
    # What may never end, such as an effect that overran its timeout. Closing cancels these.
    loose: Tasks = field(default_factory=Tasks)
    # By intent and stem: the tool calls under way, for `_tools.identity`.
    like_calls: dict[tuple[str, str], Any] = field(default_factory=dict)

    @property
    def stalled(self) -> float:
        """For how many seconds in all the event loop has been blocked."""
        return self.caller.loop_clock.stalled

    @property
    def inherited(self) -> bool:
        """This is a forked child's copy, which must be neither used nor closed."""
        return self.caller.bus.pid != os.getpid()

    def require_same_process(self) -> None:
        fork.require_process(self.caller.bus.pid)


@asynccontextmanager
async def open_session(
    profile: Profile,
    effects: Iterable[Effect[..., Any]],
    timeout: float,
    lease: float,
    stop_window: float,
    labels: tuple[str, ...],
    equip: Callable[[Session], None] | None,
) -> AsyncIterator[Session]:
    effects = _distinct(effects)
    bus, connection = Bus(profile.url), Tasks()
    caller = Caller(bus, profile.token, f"{subjects.inboxes_of(bus.user)}.{new_id()}", timeout)
    session = None
    try:
        await bus.listen(caller.inbox, caller.receive)
        connection.spawn(bus.run())
        connection.spawn(caller.run())
        await bus.wait_connected(timeout)
        await _confirm(bus)
        principal = await caller.call(Hello())

        answerer = Answerer(caller, profile.token, max(lease, 3))
        for effect in effects:
            if not principal.uses_gateway(effect.name, effect.target):
                principal.require_grant(effect.name, effect.target)
                answerer.take_on(effect)
        session = Session(
            caller,
            principal,
            Watcher(caller, profile, principal.tenant, lease),
            answerer,
            Teller(caller),
            Teller(caller),
            Nudges(bus),
            stop_window,
            labels,
        )
        if equip:
            equip(session)
        await session.watcher.start()
        await bus.listen(answerer.address, answerer.receive)
        # Deaf to its tenant's events, it would learn of every stop a heartbeat late.
        await _confirm(bus)
        await answerer.offer()
        session.loose.spawn(session.watcher.run())
        session.loose.spawn(answerer.run())
        session.loose.spawn(session.news.run())
        session.loose.spawn(session.stops.run())
        yield session
    finally:
        if not (session and session.inherited):
            await _close(session, connection)


async def _close(session: Session | None, connection: Tasks) -> None:
    with anyio.CancelScope(shield=True):
        try:
            if session:
                await _drain(session)
        finally:
            if session:
                for tasks in (session.effects, session.owed, session.loose, session.answerer.tasks):
                    await tasks.cancel()
            await connection.cancel()


async def _confirm(bus: Bus) -> None:
    """An outage is no reason to give up here. A permission found missing after one is logged."""
    with suppress(Unavailable):
        await bus.confirm_subscriptions()


async def _drain(session: Session) -> None:
    # A gateway takes no more calls, and lets its workers hear how the last ones ended.
    session.answerer.closing = session.answerer.serve is not None
    await session.effects.wait()
    if session.answerer.closing:
        await session.answerer.tasks.wait(session.caller.timeout)
    await session.owed.wait(session.caller.timeout)
    if session.owed:
        log.warning(
            "closing with %d reports undelivered; the reconciler will look into them", len(session.owed)
        )


def _distinct(effects: Iterable[Effect[..., Any]]) -> list[Effect[..., Any]]:
    found: dict[tuple[str, str], Effect[..., Any]] = {}
    for effect in _values.sequence("effects", effects):
        if not isinstance(effect, Effect):
            raise Invalid(f"{effect!r} is not an effect; decorate it with @rescind.effect")
        if found.setdefault((effect.name, effect.target), effect) is not effect:
            raise Invalid(f"two effects are named {effect.name!r} on the target {effect.target!r}")
    return list(found.values())
