"""The gate for a tool call that has guessed its own key, on the assumption that no like call came before."""

from functools import cached_property

from rescind_fence.model.operations import Admission
from rescind_fence.model.tool_calls import IdentifyCall
from rescind_fence.records import operations, tool_calls
from rescind_fence.rules.gate import Gate, GateSnapshot
from rescind_fence.transactions import Plan, Txn
from rescind_fence.transactions.steps import Guard


class FirstCallGate(Gate):
    """If the guess is right, it does what `call.identify` and then the gate would, in one transaction."""

    # Whether `assumptions` held when the snapshot was read.
    is_first = True

    @cached_property
    def _call(self) -> IdentifyCall:
        assert self.request.first is not None
        return self.request.first.asked(self.request.authority, self.request.scope, self.request.key)

    def assumptions(self) -> list[Guard]:
        return tool_calls.no_like_call(self.keys, self._call)

    def decide(self, snapshot: GateSnapshot, now: int) -> Plan[Admission]:
        stored = snapshot.operation
        if stored and stored.record.ticketed(self.ctx.request):
            return super().decide(snapshot, now)
        if stored or not self.is_first:
            # Remembered, so that no other copy is admitted once the caller has gone on to another key.
            unchanged = operations.unchanged(self.keys, self.request.key, stored)
            return Plan(Admission(), Txn([unchanged]), remember=True)
        plan = super().decide(snapshot, now)
        if plan.txn:
            plan.txn.require(*self.assumptions())
            if self._call.call_id and not self.unauthorized(snapshot):
                plan.txn.write(*tool_calls.save_use(self.keys, self._call, self.request.key))
        return plan
