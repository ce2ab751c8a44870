"""The answers to a tool call that is not to run, with what its model is to be told."""

from contextlib import suppress
from http import HTTPStatus
from typing import Any

from rescind._errors import Refused
from rescind._run.state import _GONE
from rescind.tools import _linked
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.problems import Rejected
from rescind_fence import scopes
from rescind_fence.errors import RescindError
from rescind_fence.model import call_outcomes
from rescind_fence.model.call_outcomes import DescribeOperations, Description
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.model.runs import Authority


def ends_run(held: Authority, refusal: Decision) -> bool:
    """Where the SDK raises `Revoked`."""
    if cause := refusal.revocation:
        return scopes.covers(cause.scope, held.scope) and cause.run != held.run
    return refusal.reason_code in _GONE


async def explain(ctx: HttpContext, held: Authority, error: RescindError) -> dict[str, Any]:
    return _linked.explain(error, await ctx(GetIntent(held.intent, held.version)), ())


async def rejection(
    ctx: HttpContext, held: Authority, scope: str, error: RescindError, **more: Any
) -> Rejected:
    refusal, earlier = error.decision if isinstance(error, Refused) else None, list[Description]()
    if refusal and refusal.reason_code == ReasonCode.PREDECESSOR_COMMITTED:
        # Without them it is still a refusal, and nothing is acknowledged.
        with suppress(RescindError):
            earlier = await ctx(DescribeOperations(held, scope, refusal.keys[: call_outcomes.KEYS]))
    words = _linked.explain(error, await ctx(GetIntent(held.intent, held.version)), earlier)
    code = "refused" if refusal and ends_run(held, refusal) else "tell_model"
    told = tuple(each.told for each in earlier)
    return Rejected(
        HTTPStatus.CONFLICT, code, str(error), refusal=refusal, words=words, operations=told, **more
    )
