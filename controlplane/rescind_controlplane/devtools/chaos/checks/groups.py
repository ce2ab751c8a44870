"""Checks that a group's receipt, which counts idle members by their summaries, agrees with every ledger."""

from collections import Counter
from collections.abc import Iterator

from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, Violation
from rescind_controlplane.devtools.chaos.logs import GroupReceipt

_NOTHING_HAPPENED = "cancelled_before_execution"


def receipts(evidence: Evidence) -> Iterator[Violation]:
    for line in evidence.lines:
        # Across a loss, the members' lines may be of another history than the receipt.
        if isinstance(line, GroupReceipt) and not evidence.loss_between(line.asked, line.at):
            yield from _against_ledgers(line)
            if line.certain:
                yield from _against_target(line, evidence)


def _against_ledgers(receipt: GroupReceipt) -> Iterator[Violation]:
    outcomes = Counter(receipt.outcomes) + Counter({_NOTHING_HAPPENED: receipt.already_ended})
    stopped = [member for member in receipt.members if not member.earlier]
    earlier = len(receipt.members) - len(stopped)
    figures = {
        "outcomes": (outcomes, Counter(member.outcome for member in receipt.members)),
        "commits": (receipt.committed, sum(member.committed for member in receipt.members)),
        "reopenings": (receipt.reopened, sum(member.reopened for member in receipt.members)),
        "earlier endings": (receipt.ended_earlier + receipt.already_ended, earlier),
        "stopped runs": (receipt.stopped_runs, sum(member.stopped_runs for member in stopped)),
        "dropped tasks": (receipt.dropped_tasks, sum(member.dropped_tasks for member in stopped)),
    }
    for name, (said, added_up) in figures.items():
        if said != added_up:
            what = f"its receipt gives its {name} as {said}, and its members' ledgers as {added_up}"
            yield Violation("Group", receipt.group, what, [receipt])


def _against_target(receipt: GroupReceipt, evidence: Evidence) -> Iterator[Violation]:
    """Every write that the stopped work ever made, however late."""
    landed = {
        (write.intent, write.key): write
        for member in receipt.members
        if (trace := evidence.traces.get(member.intent))
        for write in trace.writes
        if write.call in trace.calls and trace.calls[write.call].epoch < member.epoch
    }
    if len(landed) != receipt.committed:
        what = f"its certain receipt counts {receipt.committed} commits, and the target has {len(landed)}"
        yield Violation("Group", receipt.group, what, [receipt, *list(landed.values())[:3]])
