"""What an admission and its report are decided on before anything has been read."""

from rescind_fence.model.operations import Admission
from rescind_fence.model.turns import is_successor
from rescind_fence.records.successors import follows_none
from rescind_fence.rules.evidence import OperationSnapshot
from rescind_fence.rules.gate import Gate, GateSnapshot
from rescind_fence.rules.gate_conditions import Conditions
from rescind_fence.transactions import Plan, Stored, codec


def admission(gate: Gate, conditions: Conditions, now: int) -> Plan[Admission] | None:
    """Only an admission's guards prove the snapshot that it assumed, so nothing is refused on one."""
    plan = gate.decide(GateSnapshot.plain(gate.actor, gate.request, conditions), now)
    if plan.txn and is_successor(gate.keys.id):
        plan.txn.require(follows_none(gate.keys))
    return None if plan.answer.refusal else plan


def after_admission(gate: Gate) -> OperationSnapshot:
    """What its report will find, unless something comes between."""
    assert gate.admitted is not None
    stored = Stored(gate.admitted, codec.dump(gate.admitted))
    return OperationSnapshot(stored, [], gate.request.authority.groups)
