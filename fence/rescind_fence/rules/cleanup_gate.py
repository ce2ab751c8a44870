"""The gate for clean-up and undo. A job that is due replaces the run, so no fence or budget stops it."""

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.records import cleanups as records
from rescind_fence.records import operations
from rescind_fence.records.cleanups import CleanupJob, Progress
from rescind_fence.records.ledger import Record
from rescind_fence.rules import cleanups as rules
from rescind_fence.rules.gate import Gate, GateSnapshot
from rescind_fence.rules.gate_conditions import Clearance
from rescind_fence.transactions import Stored, Txn
from rescind_fence.transactions.steps import Guard

# These are about the process that tried, or about an attempt that the reconciler is dealing with.
_PASSING = (ReasonCode.NOT_DELEGATED, ReasonCode.NOT_CERTIFIED, ReasonCode.OPERATION_UNRESOLVED)


class CleanupGate(Gate):
    """Holds, policy and the operation's key still apply."""

    # As they were when the snapshot was read: the job, and for an undo, what it undoes.
    cleanup: Stored[CleanupJob] | None = None
    original: Stored[Record] | None = None

    def unauthorized(self, snapshot: GateSnapshot) -> Decision | None:
        request, due = self.request, self.cleanup.record if self.cleanup else None
        if snapshot.authorization.epoch is None:
            return super().unauthorized(snapshot)
        asked = replace(request.authority, labels=()), request.scope, self.fingerprint
        if (
            due
            and due.progress is Progress.DUE
            and asked == (due.authority, due.authority.scope, due.fingerprint)
            and request.hold is None
            and (not due.authority.mandate.undoes or (self.original and self.original.record.to_be_undone))
        ):
            return None
        return refuse(ReasonCode.NOT_DELEGATED, "no such clean-up is due")

    def _authorized(self) -> list[Guard]:
        original = operations.unchanged(self.keys, self.request.authority.mandate.undoes, self.original)
        return [records.unchanged(self.keys, self.request.key, self.cleanup), original]

    def _left_by(self, refusal: Decision, clearance: Clearance) -> Txn:
        """An undo that only a person could free is over, or it would hold up those behind it for good."""
        txn, stored = super()._left_by(refusal, clearance), self.cleanup
        if stored is None or stored.record.progress is not Progress.DUE or refusal.reason_code in _PASSING:
            return txn
        told = replace(stored.record, refusal=limits.clip(f"{refusal.reason_code}: {refusal.message}"))
        if told.authority.mandate.undoes and not refusal.retryable:
            txn.include(
                rules.end(self.keys, self.ctx, Stored(told, stored.text), Progress.FAILED, clearance.now)
            )
        elif told != stored.record:
            txn.include(records.save(self.keys, stored, told))
        return txn

    def _obstacle(self, snapshot: GateSnapshot) -> Decision | None:
        return None

    def _no_obstacle(self, snapshot: GateSnapshot) -> list[Guard]:
        return []
