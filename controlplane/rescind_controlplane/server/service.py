"""The service layer. Both transports pass every request through `perform`."""

import logging
import random
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.telemetry.observation import Observation
from rescind_fence import limits, tracing, wire
from rescind_fence.actions import deferred_cancels
from rescind_fence.actions.registry import Route
from rescind_fence.errors import Forbidden, Invalid, RescindError, Unavailable
from rescind_fence.model.operations import Extend, Report, ReportState, Resolve
from rescind_fence.model.runs import OpenRun
from rescind_fence.model.tokens import Hello, Principal, Provisional
from rescind_fence.model.undo import Undo
from rescind_fence.requests import Request
from rescind_fence.store.fair_queue import queue_as, serving_stop
from rescind_fence.store.store import Store, Unverified
from rescind_fence.transactions import IntentKeys, RequestContext, tombstones
from rescind_reconciler.checks.check import Ask

T = TypeVar("T")

log = logging.getLogger("rescind.service")

OVERLOADED = wire.Problem(Unavailable.code, "the control plane is overloaded", retry_after=0.2)
# These keep an erased intent's account true, or are answered by its fence. Any other change is refused.
_TAKEN_AFTER_ERASURE = (Report, ReportState, Extend, Resolve, OpenRun, Undo)


class Envelope(Struct, frozen=True):
    """What a transport knows about a request, besides its content. See `Call` and `RequestContext`."""

    id: str
    deadline: int
    traceparent: str = ""
    keep: int = 0


def route_for(principal: Principal, method: str) -> Route:
    if (route := ROUTES.get(method)) is None:
        raise Invalid(f"there is no method {method[:80]!r}")
    if principal.role not in route.request.roles:
        allowed = ", ".join(sorted(route.request.roles))
        raise Forbidden(
            f"{method} needs one of the roles {allowed}; {principal.actor!r} has {principal.role}"
        )
    return route


async def perform(
    store: Store, principal: Principal, request: Request[T], envelope: Envelope, ask: Ask | None = None
) -> T:
    """Authorize, validate and serve one request. Raises `RescindError` and nothing else."""
    with Observation(principal, request, envelope.traceparent) as traceparent:
        route = route_for(principal, request.method)
        trace_id = tracing.trace_id(traceparent) if traceparent else f"{random.getrandbits(128):032x}"
        try:
            request.check()
            if isinstance(principal, Provisional) and not (
                isinstance(request, Hello) or deferred_cancels.may_wait(request)
            ):
                raise Unverified("tokens are being compared with the journal, and meanwhile can just cancel")
            deadline = _deadline(store, request, envelope)
            named = _intent_named(store, principal, request)
            about = named.id if named else _intent_of_run(request)
            ctx = RequestContext(
                principal, envelope.id, deadline, trace_id, envelope.keep, traceparent, about
            )
            changes = request.changes and not isinstance(request, _TAKEN_AFTER_ERASURE)
            queue_as(request.priority, principal.tenant)
            act = partial(route.action, store, ctx, request, *([ask] if route.asks else []))
            stops = request.takes_authority()
            with tombstones.checking(named, "change" if changes else "use"):
                if stops:
                    with serving_stop():
                        done: T = await (
                            store.with_journal(ctx, request, act) if store.with_journal else act()
                        )
                elif request.needs_sole_primary and store.as_sole_primary:
                    done = await store.as_sole_primary(ctx, request, act)
                else:
                    done = await act()
        except RescindError:
            raise
        except Exception:
            raise _fault(request.method) from None
        if stops:
            who = principal.actor, principal.tenant
            log.info("%s by %r of %r", request.method, *who, extra={"trace_id": trace_id})
        return done


def _intent_named(store: Store, principal: Principal, request: Request[Any]) -> IntentKeys | None:
    """None for a request that has only a run's authority, which is refused once its intent is archived."""
    named = getattr(request, "change", None) or getattr(request, "shelf", request)
    id = getattr(named, "intent", None)
    return store.intent(principal.tenant, id) if isinstance(id, str) else None


def _intent_of_run(request: Request[Any]) -> str:
    run = (
        getattr(request, "authority", None)
        or getattr(request, "opening", None)
        or getattr(request, "run", None)
    )
    return getattr(run, "intent", "")


def _deadline(store: Store, request: Request[Any], envelope: Envelope) -> int:
    if not request.changes:
        return 0
    if envelope.deadline <= 0:
        raise Invalid(f"{request.method} needs a deadline, in milliseconds on the store's clock")
    return min(envelope.deadline, store.now() + limits.REQUEST_SECONDS * 1000)


async def answer(store: Store, principal: Principal, call: wire.Call, ask: Ask | None = None) -> wire.Answer:
    """Decode and serve a call from NATS. Never raises: an error becomes the answer."""
    try:
        request = wire.decode(f"{call.method} request", call.body, route_for(principal, call.method).request)
        envelope = Envelope(call.id, call.deadline, call.traceparent)
        body = msgspec.json.encode(await perform(store, principal, request, envelope, ask))
        if len(body) > wire.MESSAGE_BYTES - limits.KIB:
            raise RescindError(f"the answer to {call.method} is {len(body)} bytes, too large to send")
        return wire.Answer(call.id, store.now(), Raw(body))
    except RescindError as error:
        now = store.now() if isinstance(error, Unavailable) else 0
        return wire.Answer(call.id, now, problem=wire.Problem.of(error))
    except Exception:
        return wire.Answer(call.id, problem=wire.Problem.of(_fault(call.method)))


def _fault(method: str) -> RescindError:
    log.exception("%s failed", method)
    return RescindError(
        f"{method} failed in the control plane, and its result is unknown; its log has the cause"
    )
