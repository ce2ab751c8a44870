"""The checker. It shares no code with what it judges: it has the clients' logs and the target's rows."""

from rescind_controlplane.devtools.chaos.checks import account, gate, groups, history, turns
from rescind_controlplane.devtools.chaos.checks.account import unsettled
from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, Violation

__all__ = ["check", "unsettled"]

_CHECKS = (
    gate.fence,
    gate.once,
    gate.closed,
    account.ledger,
    account.receipts,
    history.history,
    turns.replaced,
    turns.receipts,
    turns.briefings,
)


def check(evidence: Evidence) -> list[Violation]:
    found = [v for trace in evidence.traces.values() for each in _CHECKS for v in each(trace, evidence)]
    found += groups.receipts(evidence)
    found += (Violation("Settles", "", trouble.what, [trouble]) for trouble in evidence.troubles)
    # A run that was cut short has left everything unsettled, for that one reason.
    return found if evidence.troubles else [*found, *unsettled(evidence)]
