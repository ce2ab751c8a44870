"""Recognising an operation that is in the ledger under another spelling of the same call.

A deploy may have added an optional parameter, or a model may have written 5.0 for 5. The gate compares
arguments as they are written, so the call is made again with the ones that it has.
"""

from typing import Any

from msgspec.structs import replace

from rescind._effects import Call
from rescind._session import Session
from rescind_fence import encoding, limits
from rescind_fence.errors import Forbidden, NotFound
from rescind_fence.operations.model import Admit, GetOperation
from rescind_fence.refusals import Decision, ReasonCode

_OTHER_ARGUMENTS = (ReasonCode.KEY_CONFLICT, ReasonCode.PREDECESSOR_UNRESOLVED)


async def as_recorded(
    session: Session, call: Call[Any], request: Admit, refusal: Decision
) -> tuple[Call[Any], Admit] | None:
    """None if the refusal stands."""
    about_own_key = refusal.reason_code in _OTHER_ARGUMENTS and refusal.keys == (request.key,)
    if not about_own_key or request.authority.mandate.cleanup:
        return None
    try:
        found = await session.caller.call(GetOperation(request.authority.intent, request.key))
    except (Forbidden, NotFound):
        return None
    if (found.effect, found.target) != (
        request.effect.name,
        request.effect.target,
    ) or found.arguments is None:
        return None
    if limits.canonical(found.arguments) == limits.canonical(encoding.visible_arguments(request.arguments)):
        return None
    if (recorded := call.arguments.recognise(found.arguments)) is None:
        return None
    return call.as_recorded(recorded), replace(request, arguments=recorded.stored)
