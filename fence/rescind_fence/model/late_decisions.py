"""What to tell someone whose decision on an inbox request did not do what they meant."""

from rescind_fence.model.inbox import Approval, InboxRequest
from rescind_fence.model.operations import OperationEntry, State

_FATES = {
    State.IN_FLIGHT: "is running",
    State.AMBIGUOUS: "was started, and nobody knows whether it took effect",
    State.PARTIAL: "has already run, and took effect in part",
    State.COMMITTED: "has already run",
    State.COMPENSATED: "has already run, and was then undone",
    State.NOT_FOUND: "was started, and may still take effect",
    State.NOT_COMMITTED: "was tried, and had no effect",
}


def fate(operation: OperationEntry) -> str:
    """Such as "has already run"."""
    return "has already run and failed, perhaps in part" if operation.failed else _FATES[operation.state]


def explain(answer: InboxRequest) -> str:
    """`answer` is the answer to the decision."""
    operation = answer.operation if isinstance(answer, Approval) and answer.may_have_run else None
    ran = f"{operation.key!r} {fate(operation)}" if operation else ""
    if not answer.too_late:
        return f"{ran}; the rejection does not recall it, and only keeps it from being tried again"
    # A yes that has lapsed still names who gave it.
    lapsed = answer.state in ("void", "expired")
    by = f" by {answer.decided_by!r}" if answer.decided_by and not lapsed else ""
    why = f" ({answer.note})" if answer.note else ""
    return (
        f"the request was already {answer.state}{by}{why}{ran and f', and {ran}'}; "
        "this decision is in the history, and changed nothing"
    )
