"""The errors that arise in a worker's own process."""

from collections.abc import Sequence

from rescind_fence.errors import RescindError
from rescind_fence.model.inbox import Question
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.notes import Wait
from rescind_fence.model.refusals import Decision
from rescind_fence.model.tasks import Task, TaskState

# Stops that no change to the intent caused: the reason, and what follows.
_LOCAL = {
    StopKind.LEASE_LOST: (
        "the lease could not be renewed",
        "lost its lease; a new run may start at the same version",
    ),
    StopKind.DRAINED: ("its worker is shutting down", "was drained; its task goes on with another worker"),
    StopKind.HANDED_OFF: ("it handed its task on", "has handed its task on"),
    StopKind.PARKED: (
        "its task is waiting",
        "has ended for now; its task starts again when its wait is over",
    ),
}


class Revoked(RescindError):
    """The run has been stopped, and may do no more. Let this end the work.

    `kind` is the `StopKind`, and `actor` and `reason` say who stopped `intent` and why. `cause` is the
    `Revocation`, or None if the intent did not change, as when a lease is lost. `unresolved` has the keys of
    this run's operations that may or may not have taken effect.
    """

    code = "revoked"

    def __init__(
        self,
        intent: str,
        cause: Revocation | None,
        unresolved: Sequence[str] = (),
        kind: StopKind = StopKind.LEASE_LOST,
    ) -> None:
        super().__init__(intent, cause, unresolved, kind)
        self.intent = intent
        # None when the intent did not change: the lease was lost, or the run was drained or handed off.
        self.cause = cause
        self.kind = cause.kind if cause else kind
        self.actor = cause.actor if cause else None
        self.reason = cause.reason if cause else _LOCAL[kind][0]
        self.unresolved = tuple(unresolved)

    def __str__(self) -> str:
        if self.cause is None:
            message = f"the run of {self.intent!r} {_LOCAL[self.kind][1]}."
        else:
            message = f"{self.intent!r} was {self.cause.describe()}."
        if self.kind is StopKind.SUPERSEDED and not (self.cause and self.cause.turn):
            message += " Plan again against the latest version."
        if self.unresolved:
            more = " and more" if len(self.unresolved) > 10 else ""
            keys = ", ".join(map(repr, self.unresolved[:10])) + more
            message += f" The outcome of {keys} is unknown, and may have taken effect."
        return message


class Refused(RescindError):
    """The gate said no, for the reason in `decision`. The effect was not called, and the run may go on."""

    code = "refused"

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        return f"{self.decision.reason_code}: {self.decision.message}"


class Ambiguous(RescindError):
    """The operation `key` may have taken effect, as `detail` explains.

    Performing the same key again is safe.
    """

    code = "ambiguous"

    def __init__(self, key: str, detail: str) -> None:
        super().__init__(key, detail)
        self.key, self.detail = key, detail

    def __str__(self) -> str:
        return (
            f"the outcome of {self.key!r} is unknown, and it may have taken effect ({self.detail}). "
            "Do not repeat it under another key."
        )


class NotCommitted(RescindError):
    """The operation did not take effect, and never will.

    An effect raises this, and no other error, to say so.
    """

    code = "not_committed"


class ResultLost(RescindError):
    """The operation committed earlier, but its result could not be kept, so it cannot be given again."""

    code = "result_lost"


class NoResult(RescindError):
    """A task did not succeed, or had not ended in time. `task` is the `Task`, whose state says which."""

    code = "no_result"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task

    def __str__(self) -> str:
        task = self.task
        if task.state is TaskState.SUCCEEDED:
            return f"task {task.id!r} succeeded, but its result could not be kept: {task.error}"
        error = f" ({task.error})" if task.error else ""
        why = f", waiting for {task.waiting_for}" if task.waiting_for else error
        return f"task {task.id!r} has no result; its state is {task.state}{why}"


class GaveUp(RescindError):
    """A question got no answer in time, or an outside job stalled. `about` is the question or the wait."""

    code = "gave_up"

    def __init__(self, about: Question | Wait) -> None:
        super().__init__(about)
        self.about = about

    def __str__(self) -> str:
        about = self.about
        if isinstance(about, Question):
            when = f"from {about.at:%Y-%m-%d %H:%M:%S} to {about.expires:%Y-%m-%d %H:%M:%S} UTC"
            return f"nobody answered {about.id}, open {when}, and nothing was assumed: {about.text}"
        if about.unseen_since:
            since = f"{about.unseen_since:%Y-%m-%d %H:%M:%S} UTC"
            return (
                f"the job {about.id!r} could not be seen since {since}, and may be going on: {about.detail}"
            )
        return f"the job {about.id!r} has shown no change since {about.changed_at:%Y-%m-%d %H:%M:%S} UTC"


def error_for(intent: str, refusal: Decision) -> Revoked | Refused:
    """For work that was refused before it had a run."""
    return Revoked(intent, refusal.revocation) if refusal.revocation else Refused(refusal)
