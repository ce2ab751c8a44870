"""Serves calls that arrive over NATS. Replicas share them through a queue group."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from nats.aio.msg import Msg

from rescind._shared.background import Tasks
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.server import estimates, service
from rescind_controlplane.server.auth import Authenticator
from rescind_controlplane.server.load_shedding import LoadShedder
from rescind_controlplane.server.memory import MemoryBudget
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.telemetry import metrics
from rescind_fence import limits, subjects, wire
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.model.runs import Heartbeat
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Priority
from rescind_fence.store.fair_queue import queue_as
from rescind_fence.store.store import Store
from rescind_fence.wire import Answer, Answers, Call, Calls, Problem
from rescind_reconciler.checks.check import Ask

# Bounds the calls whose tenant is not yet known, which pile up while Redis is slow to say.
_UNIDENTIFIED = 16_384
_DRAIN_SECONDS = 5
# Answers pile up while NATS is slow to take them.
_UNSENT_BYTES = 32 * estimates.MIB
# A heartbeat up to this size is only counted, so that checkpoints cannot cost a process its leases.
_HEARTBEAT_BYTES = 160 * limits.KIB
# The least and the most that a call waits for memory. Between them, it waits until its deadline.
_WAIT_SECONDS = 1, 30


class _Taken(Struct):
    """A call that is being served."""

    inbox: str
    call: Call
    priority: Priority
    size: int
    # Equal for its resends.
    copy: Hashable


class NatsServer:
    def __init__(
        self,
        bus: NatsConnection,
        store: Store,
        authenticate: Authenticator,
        ask: Ask,
        shedder: LoadShedder,
        memory: MemoryBudget,
    ) -> None:
        self._ask, self._memory = ask, memory
        self._bus, self._store, self._authenticate = bus, store, authenticate
        self._serving, self._shedder, self._unidentified = Tasks(), shedder, 0
        # The bytes of calls whose tenant is not yet known.
        self._unidentified_bytes = LoadShedder(_UNIDENTIFIED)
        self._under_way: set[Hashable] = set()
        self._ready: dict[str, list[Answer]] = defaultdict(list)
        self._unsent_bytes = 0
        self._wake = asyncio.Event()

    async def start(self) -> None:
        await self._bus.listen(subjects.CALLS, self._receive, subjects.CALLS_QUEUE, inline=True)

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
        principal = self._authenticate.recent(calls.token)
        for raw in calls.calls:
            try:
                call = wire.decode("call", raw, Call)
                limits.identifier("a call's id", call.id)
            except Invalid as error:
                self._reply(inbox, Answer("", problem=Problem.of(error)))
                continue
            self._take(inbox, calls.token, principal, call)

    def _take(self, inbox: str, token: str, principal: Principal | None, call: Call) -> None:
        route, body = ROUTES.get(call.method), bytes(call.body)
        priority, size = route.request.priority if route else Priority.WORK, _call_size(token, call)
        # A resend is answered along with the copy that is being served. A gateway answers each for itself.
        copy = object() if route and route.asks else (inbox, token, call.id, call.method, hash(body))
        if copy in self._under_way:
            return
        # With a body of its own, or it would keep the whole message in memory.
        taken = _Taken(inbox, replace(call, body=Raw(body)), priority, size, copy)
        if principal:
            self._start(principal, taken)
            return
        crowded = self._unidentified >= _UNIDENTIFIED * (2 if priority < Priority.WORK else 1)
        if crowded or not self._unidentified_bytes.hold(priority, "", size):
            self._reply(inbox, Answer(call.id, problem=service.OVERLOADED))
            return
        self._unidentified += 1
        self._under_way.add(copy)
        self._serving.spawn(self._identify(token, taken))

    async def _identify(self, token: str, taken: _Taken) -> None:
        queue_as(taken.priority, "")
        try:
            principal = await self._authenticate(token)
        except RescindError as error:
            self._reply(taken.inbox, Answer(taken.call.id, problem=Problem.of(error)))
            return
        finally:
            self._unidentified -= 1
            self._unidentified_bytes.release(taken.priority, "", taken.size)
            self._under_way.remove(taken.copy)
        self._start(principal, taken)

    def _start(self, principal: Principal, taken: _Taken) -> None:
        if self._shedder.enter(taken.priority, principal.tenant, taken.size):
            self._under_way.add(taken.copy)
            self._serving.spawn(self._serve(principal, taken))
        else:
            self._reply(taken.inbox, Answer(taken.call.id, problem=service.OVERLOADED))

    async def _serve(self, principal: Principal, taken: _Taken) -> None:
        call, tenant = taken.call, principal.tenant
        try:
            if (estimate := estimates.of(call.method, len(call.body))) is None:
                answer = await service.answer(self._store, principal, call, self._ask)
            else:
                least, most = _WAIT_SECONDS
                seconds = min(max((call.deadline - self._store.now()) / 1000, least), most)
                async with self._memory.reserve(tenant, estimate, seconds):
                    answer = await service.answer(self._store, principal, call, self._ask)
        except Unavailable:
            answer = Answer(call.id, problem=service.OVERLOADED)
        finally:
            self._shedder.leave(taken.priority, tenant, taken.size)
            self._under_way.remove(taken.copy)
        # One that is dropped is as if lost, and its caller asks again.
        small = len(answer.body) <= estimates.SMALL
        if small or taken.priority is Priority.STOP or self._unsent_bytes < _UNSENT_BYTES:
            self._reply(taken.inbox, answer)

    def _reply(self, inbox: str, answer: Answer) -> None:
        if problem := answer.problem:
            metrics.error(problem.code, overloaded=problem.retry_after is not None)
        self._ready[inbox].append(answer)
        self._unsent_bytes += len(answer.body)
        self._wake.set()

    async def _send(self) -> None:
        """Answers that are ready together share a message, and none waits for a slower one."""
        self._wake.clear()
        ready, self._ready = self._ready, defaultdict(list)
        sizes = {inbox: sum(len(answer.body) for answer in answers) for inbox, answers in ready.items()}
        # The smallest first, so that a receipt is not behind another client's pages.
        for inbox in sorted(ready, key=sizes.__getitem__):
            for bundle in wire.bundles(
                ((answer, _size(answer)) for answer in ready.pop(inbox)), self._bus.message_bytes
            ):
                message = msgspec.json.encode(Answers(wire.FORMAT, bundle))
                # The last takes those before it to the socket.
                await self._bus.publish(inbox, message, urgent=not ready)
            self._unsent_bytes -= sizes[inbox]


def _call_size(token: str, call: Call) -> int:
    size = len(token) + len(call.method) + len(call.body) + len(call.traceparent)
    return 0 if call.method == Heartbeat.method and size <= _HEARTBEAT_BYTES else size


def _size(answer: Answer) -> int:
    return len(msgspec.json.encode(answer)) if answer.problem else len(answer.body) + 128
