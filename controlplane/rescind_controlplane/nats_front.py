"""Serves calls that arrive over NATS. Replicas share them through a queue group."""

import asyncio
from collections import defaultdict

import msgspec
from nats.aio.msg import Msg

from rescind._bus import Bus
from rescind._tasks import Tasks
from rescind_controlplane import service
from rescind_controlplane.auth import Authenticator
from rescind_controlplane.room import Room
from rescind_controlplane.routes import ROUTES
from rescind_controlplane.telemetry import metrics
from rescind_fence import limits, subjects, wire
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.store.store import Store
from rescind_fence.store.turns import Urgency
from rescind_fence.wire import Answer, Answers, Call, Calls, Problem
from rescind_reconciler.inquiry import Ask

# Bounds the calls whose tenant is not yet known, which pile up while Redis is slow to say.
_UNIDENTIFIED = 16_384
_DRAIN_SECONDS = 5


class NatsFront:
    def __init__(self, bus: Bus, store: Store, authenticate: Authenticator, ask: Ask, room: Room) -> None:
        self._ask = ask
        self._bus, self._store, self._authenticate = bus, store, authenticate
        self._serving, self._room, self._unidentified = Tasks(), room, 0
        self._ready: dict[str, list[Answer]] = defaultdict(list)
        self._wake = asyncio.Event()

    async def start(self) -> None:
        await self._bus.listen(subjects.CALLS, self._receive, subjects.CALLS_QUEUE)

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                await self._send()
        finally:
            await self._serving.cancel()

    async def drain(self) -> None:
        """Stop taking calls, and answer those that were taken."""
        await self._bus.ignore(subjects.CALLS)
        await self._serving.wait(_DRAIN_SECONDS)
        await self._send()

    async def _receive(self, message: Msg) -> None:
        inbox = message.reply
        if not subjects.is_inbox(inbox):
            return
        try:
            calls = wire.decode("message", message.data, Calls)
            wire.check_format(calls.format)
        except Invalid as error:
            self._reply(inbox, Answer("", problem=Problem.of(error)))
            return
        for raw in calls.calls:
            try:
                call = wire.decode("call", raw, Call)
                limits.identifier("a call's id", call.id)
            except Invalid as error:
                self._reply(inbox, Answer("", problem=Problem.of(error)))
                continue
            route = ROUTES.get(call.method)
            urgency = route.urgency if route else Urgency.WORK
            if self._unidentified >= _UNIDENTIFIED * (2 if urgency < Urgency.WORK else 1):
                self._reply(inbox, Answer(call.id, problem=service.OVERLOADED))
            else:
                self._unidentified += 1
                self._serving.spawn(self._serve(inbox, calls.token, call, urgency))

    async def _serve(self, inbox: str, token: str, call: Call, urgency: Urgency) -> None:
        try:
            principal = await self._authenticate(token)
        except RescindError as error:
            return self._reply(inbox, Answer(call.id, problem=Problem.of(error)))
        finally:
            self._unidentified -= 1
        if not self._room.enter(urgency, principal.tenant):
            return self._reply(inbox, Answer(call.id, problem=service.OVERLOADED))
        try:
            return self._reply(inbox, await service.answer(self._store, principal, call, self._ask))
        finally:
            self._room.leave(urgency, principal.tenant)

    def _reply(self, inbox: str, answer: Answer) -> None:
        if problem := answer.problem:
            metrics.error(problem.code, overloaded=problem.retry_after is not None)
        self._ready[inbox].append(answer)
        self._wake.set()

    async def _send(self) -> None:
        """Answers that are ready together share a message, and none waits for a slower one."""
        self._wake.clear()
        ready, self._ready = self._ready, defaultdict(list)
        for inbox, answers in ready.items():
            for bundle in wire.bundles(
                ((answer, _size(answer)) for answer in answers), self._bus.message_bytes
            ):
                await self._bus.publish(inbox, msgspec.json.encode(Answers(wire.FORMAT, bundle)))


def _size(answer: Answer) -> int:
    return len(msgspec.json.encode(answer)) if answer.problem else len(answer.body) + 128
