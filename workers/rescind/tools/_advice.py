"""What a model is told of a call that gave no result. Each piece of advice is something that it can do."""

from typing import Any

from rescind._errors import Ambiguous, NotCommitted, Refused, ResultLost, Revoked
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.intents import ENDINGS, SUSPENSIONS, Intent, StopKind
from rescind_fence.model.operations import FAILED
from rescind_fence.model.refusals import NextAction, ReasonCode

_ASK = "Do not work around this. Stop, and tell the user."
_OUTDATED = "Stop. The objective has changed, and the work goes on under the new one."
_ADVICE: dict[str, str] = {
    NextAction.STOP: "Stop. This work is no longer wanted.",
    NextAction.REPLAN: "Do not repeat this call. Plan again for the objective.",
    NextAction.WAIT: "Do not work around this. The same call may be allowed later.",
    NextAction.RETRY: "Make the same call again.",
    NextAction.WAIT_FOR_RESUME: "Stop until the work is resumed.",
    NextAction.OPEN_NEW_RUN: "Stop. This run can do no more, and the work may go on in another.",
    NextAction.READ_AGAIN: "Read the current state, and decide again.",
    NextAction.ACKNOWLEDGE: "Earlier work took effect, and this may duplicate it. Stop, and tell the user.",
    NextAction.USE_ANOTHER_KEY: "This was already done, with other arguments or since undone. Tell the user.",
}
# Where the next action alone says too little.
_FOR_REASON: dict[str, str] = {
    ReasonCode.APPROVAL_REQUIRED: (
        "A person has been asked to approve this call. Do not work around this. Tell the user that it is "
        "waiting for approval, and stop. It will not run by itself: once it is approved, make the very same "
        "call again. After a new instruction, that call asks for a new approval."
    ),
    ReasonCode.HELD_FOR_APPROVAL: (
        "Another call is waiting for approval, and no change is allowed until that is decided. Do not work "
        "around this. Tell the user, and stop. This call will not run by itself: make it again afterwards."
    ),
    ReasonCode.APPROVAL_REJECTED: (
        "A reviewer said no. Do not repeat this call, and do not do it by other means. If the note in "
        "`reason` asks for a different call, you may make that. Otherwise tell the user, with the note."
    ),
    ReasonCode.HELD_CALL_REJECTED: (
        "This call was planned before a reviewer rejected another. Make it again only if it is still right "
        "without that one."
    ),
    ReasonCode.STATE_UNREADABLE: (
        "What this call would change could not be read. Check its arguments. If they are right, the same "
        "call may work later."
    ),
}
_AFTER_A_FAILURE = "Find out what the earlier call changed. If this one is still right, make it again."
_OUTAGE = (
    "The service that allows changes cannot be reached, so none can be made for now. Tools that only read "
    "still work. Do not work around this. Make the same call again later, or tell the user."
)
# The call may have been a retry or a replay, of one that did take effect.
_NOT_RUN = "Nothing happened: the tool was not run. That says nothing of any earlier call."
_FROM_TOOL = "_rescind_from_tool"


def mark_as_the_tools(error: BaseException) -> None:
    """One of our errors that a tool let out is about something within it, and not about the call itself."""
    if isinstance(error, RescindError):
        setattr(error, _FROM_TOOL, True)


def is_the_tools(error: BaseException) -> bool:
    return hasattr(error, _FROM_TOOL)


def after_a_failure(error: RescindError) -> bool:
    """It was refused for what it replaces, which failed and is not known to have taken effect."""
    if not isinstance(error, Refused) or is_the_tools(error):
        return False
    return (error.decision.reason_code, error.decision.current) == (ReasonCode.PREDECESSOR_COMMITTED, FAILED)


def explain(error: RescindError, intent: Intent) -> dict[str, Any]:
    status, happened, advice = _meaning(error)
    reason = str(error)
    if isinstance(error, Unavailable) and not is_the_tools(error):
        # Its own words may say that a request's result is unknown, which a model would take for the tool's.
        reason = "the gate did not answer, so the tool was not called"
    elif after_a_failure(error):
        advice = _AFTER_A_FAILURE
    elif isinstance(error, Refused) and error.decision.reason_code == ReasonCode.PREDECESSOR_COMMITTED:
        # The gate's own words are for a programmer.
        reason = f"earlier work committed {', '.join(map(repr, error.decision.keys))}"
    return {
        "status": status,
        "happened": happened,
        "reason_code": error.decision.reason_code if isinstance(error, Refused) else error.code,
        "reason": reason,
        "objective": intent.objective,
        "version": intent.version,
        "next": advice,
    }


def _meaning(error: RescindError) -> tuple[str, str, str]:
    if is_the_tools(error):
        advice = _next(error) if isinstance(error, Revoked) else "Find out what it did before you try again."
        return "error", "The tool ran and met an error. It may have changed something first.", advice
    if isinstance(error, Ambiguous):
        advice = (
            "Do not assume either way. Do not do it by other means. The very same call is safe to repeat."
        )
        return "unknown", "The tool was started, and it MAY HAVE TAKEN EFFECT.", advice
    if isinstance(error, ResultLost):
        return "done", "This took effect earlier, and its result was not kept.", "Do not repeat it."
    if isinstance(error, NotCommitted):
        return "failed", "The tool ran, and changed nothing.", "It is safe to try again."
    return "refused", _NOT_RUN, _next(error)


def _next(error: RescindError) -> str:
    if isinstance(error, Refused):
        if advice := _FOR_REASON.get(error.decision.reason_code):
            return advice
        # No plan would get past the gate under this version.
        stale = error.decision.reason_code == ReasonCode.STALE_VERSION
        return _OUTDATED if stale else _ADVICE.get(error.decision.required_next_action, _ASK)
    if isinstance(error, Revoked):
        if error.kind is StopKind.SUPERSEDED:
            return _OUTDATED
        if error.kind in SUSPENSIONS:
            return _ADVICE[NextAction.WAIT_FOR_RESUME]
        return _ADVICE[NextAction.STOP if error.kind in ENDINGS else NextAction.OPEN_NEW_RUN]
    return _OUTAGE if isinstance(error, Unavailable) else _ASK
