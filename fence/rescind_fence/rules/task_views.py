"""A task as people and programs are shown it."""

from typing import Any

from msgspec.structs import replace

from rescind_fence import encoding, timestamps
from rescind_fence.model.checkpoints import Kind, Stamped
from rescind_fence.model.intents import SUSPENSIONS
from rescind_fence.model.runs import Ending
from rescind_fence.model.tasks import Task, TaskState
from rescind_fence.records import fences, inbox_waits
from rescind_fence.records.tasks import Arguments, Record
from rescind_fence.rules import task_lifecycle
from rescind_fence.transactions.values import Boxed


def plain(intent: str, task: Record, arguments: dict[str, Any], waiting_for: str = "") -> Task:
    return Task(
        intent=intent,
        id=task.id,
        name=task.name,
        arguments=encoding.visible_arguments(arguments),
        state=task.state,
        version=task.version,
        scope=task.scope,
        parent=task.parent or None,
        terms=task.terms,
        due=timestamps.to_date(task.due) if task.state is TaskState.QUEUED and not task.awaits else None,
        waiting_for=waiting_for,
        error=task.error,
        attempts=task.attempts,
        exact=encoding.split(arguments)[1],
    )


def current(intent: str, found: task_lifecycle.TaskSnapshot, arguments: Arguments, now: int) -> Task:
    """True from the moment of a fence, whether or not the reconciler has rewritten the record yet."""
    task, waiting_for = found.task, ""
    if not task.run:
        task = task_lifecycle.settled(found, task, now)
    elif task.state is TaskState.RUNNING and found.fate:
        task = replace(task, state=TaskState.CANCEL_REQUESTED)
    held = next((f.hold for f in found.path if f.hold and f.hold.kind in SUSPENSIONS), None)
    if task.state is TaskState.BLOCKED:
        waiting_for = "an earlier attempt's operations to be settled, or its clean-up to be done"
    elif task.state is TaskState.QUEUED and held:
        waiting_for = f"a resume: it was {held.describe()}"
    elif task.state is TaskState.QUEUED and task.awaits:
        about = (
            "another policy" if inbox_waits.policy_in(task.awaits) else f"a person to decide {task.awaits}"
        )
        waiting_for = f"{about} ({task.attempts[-1].error})"
    elif task.state is TaskState.QUEUED and task.due > now and task.attempts:
        waiting_for = task.attempts[-1].error if task.attempts[-1].ending == Ending.WAITED else ""
    elif task.state is TaskState.QUEUED and task.due <= now:
        labels = "".join(f" and the label {label!r}" for label in task.needs)
        waiting_for = (
            f"a worker that has {task.name!r}{labels}, and room within the budget and the tenant's limits"
        )
    return plain(intent, task, arguments.of(task), waiting_for)


def result(shown: Task, found: task_lifecycle.TaskSnapshot, value: Boxed) -> Stamped | None:
    if shown.state is not TaskState.SUCCEEDED or shown.error or value is None:
        return None
    made, (visible, exact) = shown.attempts[-1], encoding.split(value[0])
    return Stamped(
        value=visible,
        kind=Kind.RESULT,
        name=shown.name,
        intent=shown.intent,
        version=made.version,
        scope=shown.scope,
        stale=fences.stale(found.path, shown.version),
        sender=shown.id,
        at=made.ended_at or made.started_at,
        exact=exact,
    )
