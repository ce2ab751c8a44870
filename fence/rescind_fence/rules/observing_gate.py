"""The gate for observe-only work. It decides as the real one does, notes any refusal, and admits."""

from typing import Any

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.model.operations import Admission, State
from rescind_fence.model.refusals import Decision, ReasonCode
from rescind_fence.records import intents
from rescind_fence.records.ledger import Attempt
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules.gate import Gate, GateSnapshot
from rescind_fence.rules.gate_conditions import Clearance
from rescind_fence.transactions import Plan, Txn


class ObservingGate(Gate):
    """A key that the ledger cannot take another attempt at is still refused, and the SDK takes a new one."""

    _would_refuse: str | None = None

    def decide(self, snapshot: GateSnapshot, now: int) -> Plan[Admission]:
        stopped = run_rules.judge_by_fences(self.actor, self.request.authority, snapshot.authorization)
        found = stopped or super().refusal(snapshot, self.clearance(snapshot, now))
        self._would_refuse = found.reason_code if found else None
        return super().decide(snapshot, now)

    def refusal(self, snapshot: GateSnapshot, clearance: Clearance) -> Decision | None:
        record = snapshot.operation.record if snapshot.operation else None
        found = self.unauthorized(snapshot) or (self._key(record) if record else None)
        # The same call is another attempt, with the same idempotency key, though the last is still open.
        retry = found and found.reason_code == ReasonCode.OPERATION_UNRESOLVED
        return None if retry and record and len(record.attempts) < limits.ATTEMPTS else found

    def new_attempt(self, number: int, now: int, **grounds: Any) -> Attempt:
        return replace(
            super().new_attempt(number, now, **grounds), observed=True, would_refuse=self._would_refuse
        )

    def _refusal_of_resend(self, snapshot: GateSnapshot, clearance: Clearance) -> Decision | None:
        return self.unauthorized(snapshot)

    def _cleared(self, snapshot: GateSnapshot, clearance: Clearance) -> Txn:
        # So that a stop which lands first is noted.
        at_epoch = intents.at_epoch(self.keys, snapshot.authorization.epoch or 0)
        return Txn([*self._authorized(), at_epoch], clearance.admitted().writes)

    def _acknowledge(self, txn: Txn, snapshot: GateSnapshot, where: Attempt, now: int) -> None:
        """Each is noted once, as it would have been refused once and then acknowledged."""
        for stored in {stored.record.key: stored for _, stored in snapshot.predecessors}.values():
            if stored.record.deciding.state is State.COMMITTED and stored.record.key != self.request.key:
                self._acknowledge_one(txn, stored, where, now)
