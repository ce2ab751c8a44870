"""The errors that arise in a worker's own process."""

from collections.abc import Sequence

from rescind_fence.errors import RescindError
from rescind_fence.intents.model import Revocation, StopKind
from rescind_fence.refusals import Decision


class Revoked(RescindError):
    """The run's authority is gone. The same whether an event, a heartbeat or the gate brought the news.

    `unresolved` has the keys of this run's operations that may or may not have taken effect.
    """

    code = "revoked"

    def __init__(self, intent: str, cause: Revocation | None, unresolved: Sequence[str] = ()) -> None:
        super().__init__(intent, cause, unresolved)
        self.intent = intent
        # None when it was the lease that was lost.
        self.cause = cause
        self.kind = cause.kind if cause else StopKind.LEASE_LOST
        self.actor = cause.actor if cause else None
        self.reason = cause.reason if cause else "the lease could not be renewed"
        self.unresolved = tuple(unresolved)

    def __str__(self) -> str:
        if self.cause is None:
            message = f"the run of {self.intent!r} lost its lease; a new run may start at the same version."
        else:
            message = f"{self.intent!r} was {self.cause.describe()}."
        if self.kind is StopKind.SUPERSEDED:
            message += " Plan again against the latest version."
        if self.unresolved:
            keys = ", ".join(map(repr, self.unresolved[:10])) + (
                " and more" if len(self.unresolved) > 10 else ""
            )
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
    """The operation may have taken effect. Performing it again under the same key is safe."""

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
    """Raise this from an effect to say that nothing happened and nothing will. No other exception says so."""

    code = "not_committed"


class ResultLost(RescindError):
    """The operation committed earlier, but its result could not be kept, so it cannot be given again."""

    code = "result_lost"
