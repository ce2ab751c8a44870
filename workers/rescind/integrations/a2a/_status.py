"""What an A2A caller is told about a stop."""

import uuid

from a2a.server.agent_execution import RequestContext
from a2a.types import Message, Part, Role, Task, TaskState, TaskStatus, TaskStatusUpdateEvent
from google.protobuf.json_format import MessageToDict

from rescind import Outcome, Receipt, Revoked, State, StopKind
from rescind_fence.model.intents import SUSPENSIONS

# A caller may read the state alone, and take "canceled" to mean that nothing happened.
_NOTHING_HAPPENED = (Outcome.CANCELLED_BEFORE_EXECUTION, Outcome.SUPERSEDED)
_UNWANTED = (StopKind.CANCELLED, StopKind.SUPERSEDED)
_ACHIEVED = (StopKind.COMPLETED, StopKind.ALREADY_SATISFIED)


def of_receipt(context: RequestContext, receipt: Receipt) -> TaskStatus:
    """A last state."""
    state = TaskState.TASK_STATE_FAILED
    # The receipt of one scope says nothing of the rest.
    if not receipt.cause.scope:
        if receipt.certain and receipt.cause.kind in _UNWANTED and receipt.outcome in _NOTHING_HAPPENED:
            state = TaskState.TASK_STATE_CANCELED
        elif receipt.cause.kind in _ACHIEVED and _over(receipt):
            state = TaskState.TASK_STATE_COMPLETED
    return _status(context, state, receipt.summary, receipt.cause.kind, receipt)


def of_stop(context: RequestContext, stop: Revoked, receipt: Receipt | None) -> TaskStatus:
    text = receipt.summary if receipt else f"{stop} Earlier operations may have taken effect."
    if stop.cause is None or stop.kind in SUSPENSIONS:
        # The work is still wanted, and in A2A it takes a message to start it again.
        text += " Send a message to carry on once the work may continue."
        return _status(context, TaskState.TASK_STATE_INPUT_REQUIRED, text, stop.kind, receipt)
    if receipt is None:
        text += " The receipt could not be read."
        return _status(context, TaskState.TASK_STATE_FAILED, text, stop.kind, None)
    return of_receipt(context, receipt)


def unfounded(status: TaskStatus) -> bool:
    """Whether it says "canceled" without a receipt that allows it."""
    if status.state != TaskState.TASK_STATE_CANCELED:
        return False
    facts = MessageToDict(status.message.metadata).get("rescind", {})
    return not (facts.get("certain") and facts["stop"] in _UNWANTED and facts["outcome"] in _NOTHING_HAPPENED)


def event(context: RequestContext, status: TaskStatus, *, begun: bool) -> Task | TaskStatusUpdateEvent:
    if begun:
        return TaskStatusUpdateEvent(task_id=context.task_id, context_id=context.context_id, status=status)
    history = [context.message] if context.message else []
    return Task(id=context.task_id, context_id=context.context_id, status=status, history=history)


def _over(receipt: Receipt) -> bool:
    """Work that met a tool's error, or had a hosted tool, is not certain, and has succeeded all the same."""
    return receipt.settled and not (receipt.incomplete or receipt.counts[State.NOT_FOUND])


def _status(
    context: RequestContext, state: TaskState, text: str, kind: StopKind, receipt: Receipt | None
) -> TaskStatus:
    facts = {
        "stop": kind.value,
        "outcome": receipt.outcome.value if receipt else None,
        "settled": receipt is not None and receipt.settled,
        "certain": receipt is not None and receipt.certain,
    }
    message = Message(
        message_id=str(uuid.uuid4()),
        task_id=context.task_id,
        context_id=context.context_id,
        role=Role.ROLE_AGENT,
        parts=[Part(text=text)],
        metadata={"rescind": facts},
    )
    status = TaskStatus(state=state, message=message)
    status.timestamp.GetCurrentTime()
    return status
