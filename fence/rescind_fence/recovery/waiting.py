"""Cancels that come while a partition is unverified. It admits nothing then, and makes them before it opens.

They cannot be made at once: what Redis holds may be about to be overwritten from the journal.
"""

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import moments
from rescind_fence.cleanups.model import CleanupCounts
from rescind_fence.intents.edit import source_of
from rescind_fence.intents.model import Revocation, StopKind
from rescind_fence.operations.model import State
from rescind_fence.receipts.model import Cancel, Outcome, Receipt, RunCounts
from rescind_fence.store.origin import Origin

# A copy may linger in the journal, and must not cancel what has been reopened by the time it is next read.
_REMEMBERED = 3650 * 86_400_000


class WaitingCancel(Struct, frozen=True):
    origin: Origin
    request: Cancel

    def to_make(self) -> tuple[Origin, Cancel]:
        # Its caller was told that the id is fenced, and a loss may have taken the intent itself.
        return replace(self.origin, deadline=0, keep=_REMEMBERED), replace(
            self.request, leave_fence=not self.request.change.scope
        )


def receipt(origin: Origin, request: Cancel, now: int) -> Receipt:
    """It claims the fence, and knows nothing else."""
    change = request.change
    who = origin.principal.actor, source_of(origin, change.source), change.reason
    return Receipt(
        intent=change.intent,
        outcome=Outcome.PENDING,
        summary=(
            "What has happened is not known yet: the store is being checked for lost data. It admits nothing "
            "meanwhile, and will make this cancel before it admits anything again."
        ),
        cause=Revocation(StopKind.CANCELLED, 0, 0, change.scope, *who, moments.to_date(now), origin.trace_id),
        fenced=True,
        settled=False,
        certain=False,
        reconciled=False,
        runs=RunCounts(0, 0, 0, 0, 0),
        checkpoints=[],
        dropped_tasks=0,
        cleanups=CleanupCounts(),
        counts=dict.fromkeys(State, 0),
        needs_person=0,
        operations=[],
        cursor=None,
        incomplete=True,
    )
