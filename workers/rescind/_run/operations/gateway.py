"""A gateway's side of a worker's call. It trusts nothing that the worker says until the gate confirms it."""

import asyncio
from collections import Counter
from typing import Any

from msgspec.structs import replace

from rescind import _values
from rescind._connection.session import Session
from rescind._effects import target_state
from rescind._effects.effect import Call, Effect, Operation
from rescind._effects.invoke import describe, invoke
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._run.operations.perform import once
from rescind._run.state import RunState
from rescind_fence import encoding, limits
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.findings import Absent, Committed, CommittedUnrecorded, Pending, Unknown
from rescind_fence.model.gateways import Delegated, ForwardedCall, GatewayCall, Purpose
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import Admit, Binding, Enquire
from rescind_fence.model.refusals import ReasonCode, refuse
from rescind_fence.wire import Problem

_AT_ONCE = 200
# So that no one actor can leave the others without room.
_AT_ONCE_EACH = 150
# How long an outcome waits for a worker that is between two questions.
_KEPT_SECONDS = 10


class Gateway:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._calls: dict[tuple[str, str], asyncio.Task[Delegated]] = {}
        self._under_way = Counter[str]()
        # Ends the wait of the latest question about each call under way.
        self._waits: dict[tuple[str, str], asyncio.Future[None]] = {}

    async def __call__(self, effect: Effect[..., Any], forwarded: ForwardedCall) -> Delegated:
        request, name = forwarded.request, (forwarded.holder, forwarded.request.ticket)
        if name not in self._calls:
            if request.follow:
                return Delegated(finding=Unknown("its gateway no longer knows of it"))
            full = self._under_way.total() >= _AT_ONCE or self._under_way[forwarded.holder] >= _AT_ONCE_EACH
            if full or self._session.responder.closing:
                return Delegated(refusal=refuse(ReasonCode.NO_GATEWAY, "the gateway has no room"))
            self._under_way[forwarded.holder] += 1
            self._calls[name] = self._session.effects.spawn(self._serve(effect, forwarded))
            self._calls[name].add_done_callback(lambda _: self._ended(name))
        work = self._calls[name]
        if not work.done():
            # One question waits for each call, or a worker could tie up any number by asking again.
            self._release(name)
            wait = self._waits[name] = asyncio.get_running_loop().create_future()
            await asyncio.wait([wait], timeout=forwarded.seconds)
        return work.result() if work.done() else Delegated(going_on_at=self._session.responder.address)

    def _release(self, name: tuple[str, str]) -> None:
        if wait := self._waits.pop(name, None):
            wait.set_result(None)

    def _ended(self, name: tuple[str, str]) -> None:
        self._under_way -= Counter([name[0]])
        self._release(name)
        asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._calls.pop, name)

    async def _serve(self, effect: Effect[..., Any], forwarded: ForwardedCall) -> Delegated:
        order, purpose, key = forwarded.request.order, forwarded.request.purpose, None
        hide: set[str] = set()
        try:
            call = Call(effect, effect._parameters.accept(_values.Encoded.read(order.arguments, order.exact)))
            hide = call.arguments.secret_texts
            if purpose is Purpose.REGISTER:
                _require_fit_for_cleanup(call)
                asked = RegisterCleanup(
                    order.authority, order.scope, effect._spec, call._for_cleanup(), forwarded.holder
                )
                return Delegated(refusal=await self._session.caller.call(asked))
            if not effect._spec.authority.exceeds(Level.PROPOSE):
                return await _look(call, forwarded)
            key = _key(call, order)
            target_state.require_fitting(call, order.state)
            if purpose is Purpose.NAME:
                return Delegated(key)
            stored, secrets = call.arguments.encoded.stored, call.arguments.secrets
            request = call._with_approval_digest(
                order.admit(key, effect._spec, stored, forwarded.holder, secrets)
            )
            request = call._with_sentence(request)
            if order.state is not None:
                request = replace(request, state=await self._bind(call, request, order.state, purpose))
            if purpose is Purpose.ENQUIRE:
                return Delegated(key, refusal=await self._session.caller.call(Enquire(request)))
            state = RunState(self._session, order.authority.intent)
            state.authority = order.authority
            return _answer(key, call, await once(state, call, request))
        except Refused as refused:
            return Delegated(key, refusal=refused.decision)
        except NotCommitted as error:
            return Delegated(key, finding=Absent(), detail=limits.clip(_values.redact(str(error), hide)))
        except Ambiguous as error:
            return Delegated(key, finding=Unknown(limits.clip(error.detail)))
        except ResultLost:
            return Delegated(key, finding=CommittedUnrecorded("its result could not be kept"))
        except RescindError as error:
            return Delegated(key, problem=Problem.of(error))
        except SystemExit as error:
            # As from a library that dislikes its arguments. The other workers still need this process.
            return Delegated(key, finding=Unknown(limits.clip(describe(error))))

    async def _bind(
        self, call: Call[Any], request: Admit, seen: target_state.Seen, purpose: Purpose
    ) -> Binding:
        """A reader uses the credentials too, so it runs just for a call that the state could decide."""
        expected = target_state.expectation(request, seen)
        if call.effect._reader is None:
            return Binding(expected)
        if purpose is Purpose.ENQUIRE and request.candidate is None:
            # Nothing is admitted on this, and the try that follows reads it.
            return Binding(expected, expected)
        unread = Binding(expected, unreadable="the gate would have refused the call a moment ago")
        refusal = await self._session.caller.call(Enquire(replace(request, state=unread)))
        if refusal and refusal.reason_code == ReasonCode.STATE_UNREADABLE:
            return await target_state.bind(call, request, seen)
        # The gate will refuse it, or replay it, before it comes to the state.
        return unread


def _require_fit_for_cleanup(call: Call[Any]) -> None:
    effect = call.effect
    if not effect._spec.authority.exceeds(Level.PROPOSE):
        raise Invalid(f"{effect.name!r} does not pass the gate, so it cannot be a clean-up")
    if effect._key:
        raise Invalid(
            f"the gateway derives the keys of {effect.name!r}, so it cannot be a clean-up, "
            "which has a key of its own and could repeat it"
        )
    target_state.require_unbound(call)


def _key(call: Call[Any], order: GatewayCall) -> str:
    """Where the effect derives its keys, a worker cannot have it done twice by making up another."""
    effect, bound = call.effect, call.bound
    try:
        derived = effect._key(*bound.args, **bound.kwargs) if effect._key else None
    except Exception as error:
        raise Invalid(
            f"no key for {effect.name!r} follows from these arguments: {limits.clip(describe(error))}"
        ) from None
    if derived is not None and order.key not in (None, derived):
        raise Invalid(f"the gateway derives the keys of {effect.name!r}, and this call's is {derived!r}")
    if (key := order.key if derived is None else derived) is None:
        raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
    limits.name("key", key)
    return key


async def _look(call: Call[Any], forwarded: ForwardedCall) -> Delegated:
    order = forwarded.request.order
    if order.state is not None or order.candidate or order.hold is not None or order.final:
        raise Invalid(
            f"{call.effect.name!r} does not pass the gate, so it takes no state, candidate, hold or final"
        )
    if forwarded.refusal or forwarded.request.purpose is not Purpose.PERFORM:
        return Delegated(refusal=forwarded.refusal)
    held = order.authority
    operation = Operation(held.intent, order.key or "", 1, held.version, held.epoch, order.scope, "")
    try:
        async with asyncio.timeout(call.effect._spec.timeout):
            return _answer(None, call, await invoke(call.effect._function, operation, call.bound))
    except Exception as error:
        return Delegated(finding=Absent(), detail=limits.clip(call._redact(describe(error))))


def _answer(key: str | None, call: Call[Any], value: Any) -> Delegated:
    finding = call._for_the_ledger(value if isinstance(value, Pending) else Committed(value))
    if not isinstance(finding, Committed | Pending):
        return Delegated(key, finding=finding)
    view, note = encoding.split(finding.result if isinstance(finding, Committed) else finding.handle)
    return Delegated(key, finding=type(finding)(view), exact=note)
