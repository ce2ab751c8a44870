"""Recognising a call that is already in the ledger with its arguments written another way.

A deploy may have added an optional parameter, or a model may have written 5.0 for 5. The gate compares
arguments as they are written, so the call is made again with the recorded ones. The same goes for a call that
was approved with another generated id.
"""

from typing import Any

from msgspec.structs import replace

from rescind._connection.connected import Call as Send
from rescind._effects.effect import Call
from rescind_fence import encoding, limits
from rescind_fence.errors import Forbidden, NotFound
from rescind_fence.model.inbox import Approval, GetInboxRequest
from rescind_fence.model.operations import Admit, GetOperation
from rescind_fence.model.refusals import Decision, ReasonCode

_OTHER_ARGUMENTS = (ReasonCode.KEY_CONFLICT, ReasonCode.PREDECESSOR_UNRESOLVED)


async def as_recorded(
    send: Send, call: Call[Any], request: Admit, refusal: Decision
) -> tuple[Call[Any], Admit] | None:
    """None if the refusal stands."""
    try:
        arguments = await _approved(send, request, refusal) or await _admitted(send, request, refusal)
    except (Forbidden, NotFound):
        return None
    ours = encoding.visible_arguments(request.arguments)
    if arguments is None or limits.canonical(arguments) == limits.canonical(ours):
        return None
    if (recorded := call.arguments.recognise(arguments)) is None:
        return None
    again = call._as_recorded(recorded)
    return again, again._with_sentence(replace(request, arguments=recorded.stored))


def beside(request: Admit, suffix: str) -> Admit:
    """Observe-only work is never refused, so it is recorded beside the operation that has its key."""
    return replace(request, key=f"{request.key[:160]}~{suffix}", replaces=request.replaces or (request.key,))


async def _approved(send: Send, request: Admit, refusal: Decision) -> dict[str, Any] | None:
    if refusal.reason_code != ReasonCode.APPROVAL_REQUIRED or not isinstance(refusal.current, str):
        return None
    found = await send(GetInboxRequest(request.authority.intent, refusal.current))
    return found.arguments if isinstance(found, Approval) else None


async def _admitted(send: Send, request: Admit, refusal: Decision) -> dict[str, Any] | None:
    about_own_key = refusal.reason_code in _OTHER_ARGUMENTS and refusal.keys == (request.key,)
    if not about_own_key or request.authority.mandate.cleanup:
        return None
    found = await send(GetOperation(request.authority.intent, request.key))
    same = found.effect in request.effect.names and found.target == request.effect.target
    return found.arguments if same else None
