"""A gateway's side of a worker's call. It believes nothing of the worker but what the gate confirms."""

import asyncio
from typing import Any

from msgspec.structs import replace

from rescind import _binding, _values
from rescind._effects import Call, Effect, Operation
from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost
from rescind._holder import Holder
from rescind._invoke import describe, invoke
from rescind._perform import once
from rescind._session import Session
from rescind_fence import limits
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.intents.model import Level
from rescind_fence.operations.delegation import Commission, Delegated, Order
from rescind_fence.operations.model import Absent, Committed, CommittedUnrecorded, Enquire, Pending, Unknown
from rescind_fence.refusals import ReasonCode, refuse
from rescind_fence.wire import Problem

_AT_ONCE = 200
# How long an outcome waits for a worker that is between two questions.
_KEPT_SECONDS = 10


class Gateway:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._calls: dict[tuple[str, str], asyncio.Task[Delegated]] = {}
        self._under_way = 0

    async def __call__(self, effect: Effect[..., Any], commission: Commission) -> Delegated:
        request, name = commission.request, (commission.holder, commission.request.ticket)
        if name not in self._calls:
            if request.follow:
                return Delegated(finding=Unknown("its gateway no longer knows of it"))
            if self._under_way >= _AT_ONCE or self._session.answerer.closing:
                return Delegated(refusal=refuse(ReasonCode.NO_GATEWAY, "the gateway has no room"))
            self._under_way += 1
            self._calls[name] = self._session.effects.spawn(self._serve(effect, commission))
            self._calls[name].add_done_callback(lambda _: self._ended(name))
        work = self._calls[name]
        await asyncio.wait([work], timeout=commission.seconds)
        return work.result() if work.done() else Delegated(going_on_at=self._session.answerer.address)

    def _ended(self, name: tuple[str, str]) -> None:
        self._under_way -= 1
        asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._calls.pop, name)

    async def _serve(self, effect: Effect[..., Any], commission: Commission) -> Delegated:
        order, key = commission.request.order, None
        try:
            call = Call(effect, effect._accept_arguments(order.arguments))
            if not effect._spec.authority.exceeds(Level.PROPOSE):
                ready = not (commission.refusal or commission.request.enquiry)
                return await _look(call, order) if ready else Delegated(refusal=commission.refusal)
            key = _key(call, order)
            _binding.require_fitting(call, order.state)
            request = order.admit(
                key, effect._spec, _values.plain("the arguments", call.bound.arguments), commission.holder
            )
            if order.state is not None:
                request = replace(request, state=await _binding.bind(call, request, order.state))
            if commission.request.enquiry:
                return Delegated(key, refusal=await self._session.caller.call(Enquire(request)))
            holder = Holder(self._session, order.authority.intent)
            holder.authority = order.authority
            return Delegated(key, finding=_finding(await once(holder, call, request)))
        except Refused as refused:
            return Delegated(key, refusal=refused.decision)
        except NotCommitted as error:
            return Delegated(key, finding=Absent(), detail=limits.clip(str(error)))
        except Ambiguous as error:
            return Delegated(key, finding=Unknown(limits.clip(error.detail)))
        except ResultLost:
            return Delegated(key, finding=CommittedUnrecorded("its result could not be kept"))
        except RescindError as error:
            return Delegated(key, problem=Problem.of(error))


def _key(call: Call[Any], order: Order) -> str:
    """Where the effect derives its keys, a worker cannot have it done twice by making up another."""
    effect = call.effect
    try:
        derived = effect._key(*call.bound.args, **call.bound.kwargs) if effect._key else None
    except Exception as error:
        raise Invalid(
            f"no key for {effect.name!r} follows from these arguments: {limits.clip(describe(error))}"
        ) from None
    if derived is not None and order.key not in (None, derived):
        raise Invalid(f"the gateway derives the keys of {effect.name!r}, and this call's is {derived!r}")
    if (key := order.key if derived is None else derived) is None:
        raise Invalid(f"{effect.name!r} needs a key: pass key=, or give the effect a key= function")
    return key


async def _look(call: Call[Any], order: Order) -> Delegated:
    held = order.authority
    operation = Operation(held.intent, order.key or "", 1, held.version, held.epoch, order.scope, "")
    try:
        async with asyncio.timeout(call.effect._spec.timeout):
            return Delegated(finding=_finding(await invoke(call.effect._function, operation, call.bound)))
    except Exception as error:
        return Delegated(finding=Absent(), detail=limits.clip(describe(error)))


def _finding(value: Any) -> Any:
    return _values.for_the_ledger(value if isinstance(value, Pending) else Committed(value))
