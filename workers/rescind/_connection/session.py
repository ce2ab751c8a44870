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
from rescind._connection.responder import Responder
from rescind._connection.run_reporter import RunReporter
from rescind._connection.wakeups import Wakeups
from rescind._connection.watcher import Watcher
from rescind._effects.effect import Effect
from rescind._shared import fork
from rescind._shared.background import Delayed, Tasks
from rescind._shared.discovery import Profile
from rescind._shared.nats_connection import NatsConnection
from rescind_fence import subjects
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.tokens import Hello, Principal

log = logging.getLogger("rescind")

# A run that stops within this says so, and when it learned, in one request.
_PROMPT_SECONDS = 0.05


@dataclass
class Session:
    caller: Caller
    principal: Principal
    watcher: Watcher
    responder: Responder
    # There are two, so that a mass stop does not hold up the results of work that goes on.
    run_reporter: RunReporter
    stop_reporter: RunReporter
    wakeups: Wakeups
    stop_window: float
    labels: tuple[str, ...]
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    # Effects under way. Each ends by its own timeout, and closing waits for them.
    effects: Tasks = field(default_factory=Tasks)
    # Reports that have yet to be delivered. Closing waits one timeout for these.
    reports: Tasks = field(default_factory=Tasks)
    # What may never end, such as an effect that overran its timeout. Closing cancels these.
    background: Tasks = field(default_factory=Tasks)
    acknowledgements: Delayed = field(default_factory=lambda: Delayed(_PROMPT_SECONDS))
    # By intent and stem: the tool calls under way, for `tools/_identity.py`.
    identical_calls: dict[tuple[str, str], Any] = field(default_factory=dict)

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
    on_open: Callable[[Session], None] | None,
) -> AsyncIterator[Session]:
    effects = _distinct(effects)
    bus, connection = NatsConnection(profile.url), Tasks()
    caller = Caller(bus, profile.token, f"{subjects.inboxes_of(bus.user)}.{new_id()}", timeout)
    session = None
    try:
        await bus.listen(caller.inbox, caller.receive, inline=True)
        connection.spawn(bus.run())
        connection.spawn(caller.run())
        await bus.wait_connected(timeout)
        await _confirm(bus)
        principal = await caller.call(Hello())

        responder = Responder(caller, profile.token, max(lease, 3))
        for effect in effects:
            if not principal.uses_gateway(effect.name, effect.target):
                for name in effect._spec.names:
                    principal.require_grant(name, effect.target)
                responder.offer_to_perform(effect)
        session = Session(
            caller,
            principal,
            Watcher(caller, profile, principal.tenant, lease),
            responder,
            RunReporter(caller),
            RunReporter(caller),
            Wakeups(bus),
            stop_window,
            labels,
        )
        if on_open:
            on_open(session)
        await session.watcher.start()
        await bus.listen(responder.address, responder.receive)
        # Without permission to read its tenant's events, it would learn of every stop a heartbeat late.
        await _confirm(bus)
        await responder.offer()
        for part in (session.watcher, responder, session.run_reporter, session.stop_reporter):
            session.background.spawn(part.run())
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
                for tasks in (session.responder.tasks, session.effects, session.background, session.reports):
                    await tasks.cancel()
            await connection.cancel()


async def _confirm(bus: NatsConnection) -> None:
    """An outage is no reason to give up here. A permission found missing after one is logged."""
    with suppress(Unavailable):
        await bus.confirm_subscriptions()


async def _drain(session: Session) -> None:
    # A gateway takes no more calls, and lets its workers hear how the last ones ended.
    session.responder.closing = session.responder.serve is not None
    await session.effects.wait()
    if session.responder.closing:
        await session.responder.tasks.wait(session.caller.timeout)
    # A clean-up that is cut off at the gate withdraws its admission, and that report must still be sent.
    session.responder.closing = True
    await session.responder.tasks.cancel()
    await session.effects.wait()
    await session.reports.wait(session.caller.timeout)
    if session.reports:
        log.warning(
            "closing with %d reports undelivered; the reconciler will look into them", len(session.reports)
        )


def _distinct(effects: Iterable[Effect[..., Any]]) -> list[Effect[..., Any]]:
    found: dict[tuple[str, str], Effect[..., Any]] = {}
    for effect in _values.sequence("effects", effects):
        if not isinstance(effect, Effect):
            raise Invalid(f"{effect!r} is not an effect; decorate it with @rescind.effect")
        for name in effect._spec.names:
            if found.setdefault((name, effect.target), effect) is not effect:
                raise Invalid(f"two effects are named {name!r} on the target {effect.target!r}")
    return list(dict.fromkeys(found.values()))
