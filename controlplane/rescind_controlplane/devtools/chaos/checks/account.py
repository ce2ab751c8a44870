"""Checks of the Account guarantee: every write is recorded, receipts are true, and everything settles."""

from collections.abc import Iterator

from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, IntentTrace, Violation, under
from rescind_controlplane.devtools.chaos.logs import Receipt

_NOTHING_HAPPENED = ("cancelled_before_execution", "superseded")


def ledger(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    for write in trace.writes:
        if write.call not in trace.calls:
            yield Violation("Account", trace.intent, f"no worker owns up to {write.key}", [write])
    if (audit := trace.audit) is None:
        return
    admitted = {(e.run, e.key, e.attempt) for e in audit.history.events if e.kind == "admitted"}
    for call in trace.calls.values():
        excused = audit.receipt.incomplete and evidence.loss_between(call.asked, audit.at)
        if (call.run, call.key, call.attempt) not in admitted and not excused:
            what = f"{call.key} was started, and the history has no admission of it"
            yield Violation("Account", trace.intent, what, [call, audit.receipt])


def receipts(trace: IntentTrace, evidence: Evidence) -> Iterator[Violation]:
    """Compare each receipt with every write that the target got, however late."""
    for receipt in trace.receipts:
        yield from _entries(trace, receipt)
        yield from _failures(trace, receipt)
        if receipt.certain or receipt.outcome in _NOTHING_HAPPENED:
            yield from _certainty(trace, receipt)
        if receipt.archived is not None:
            yield from _archived(trace, receipt)
        if receipt.incomplete and not evidence.doubt_before(receipt.at):
            what = "a receipt is incomplete, though no fault should have lost anything"
            yield Violation("Durable", trace.intent, what, [receipt])


def _entries(trace: IntentTrace, receipt: Receipt) -> Iterator[Violation]:
    listed = {entry.key for entry in receipt.entries}
    for call in () if receipt.incomplete else trace.calls.values():
        if under(receipt, call) and call.key not in listed:
            yield Violation("Account", trace.intent, f"a receipt leaves out {call.key}", [call, receipt])
    landed = {(call.key, call.run, call.attempt): (call, write) for call, write in trace.landed(receipt)}
    by_then = {write.key for write in trace.writes if write.at < receipt.at}
    for entry in receipt.entries:
        if entry.state == "committed" and entry.key not in by_then:
            what = f"a receipt has {entry.key} as committed, and the target did not have it"
            yield Violation("Account", trace.intent, what, [receipt])
        if entry.state == "not_committed" and (found := landed.get((entry.key, entry.run, entry.attempt))):
            what = f"a receipt has {entry.key} as not committed, and that attempt landed"
            yield Violation("Account", trace.intent, what, [*found, receipt])


def _failures(trace: IntentTrace, receipt: Receipt) -> Iterator[Violation]:
    """A call that is given as failed is over: its tool had answered, and nothing of it lands later."""
    failed = {(entry.key, entry.run, entry.attempt) for entry in receipt.entries if entry.state == "failed"}
    if failed and (receipt.certain or receipt.outcome in _NOTHING_HAPPENED):
        yield Violation("Certain", trace.intent, "a receipt with a failed call is certain", [receipt])
    for call in trace.calls.values():
        if (call.key, call.run, call.attempt) not in failed:
            continue
        answer = trace.failures.get(call.call)
        if late := [write for write in trace.writes if write.call == call.call and write.at > receipt.at]:
            what = f"a receipt has {call.key} as failed, and it landed afterwards"
            yield Violation("Failed", trace.intent, what, [call, receipt, *late])
        elif answer is None or answer.at > receipt.at:
            what = f"a receipt has {call.key} as failed, and its tool had not answered with an error"
            yield Violation("Failed", trace.intent, what, [call, receipt])


def _archived(trace: IntentTrace, receipt: Receipt) -> Iterator[Violation]:
    """An archived receipt can no longer be corrected, so it must have nothing open."""
    states = [entry.state for entry in receipt.entries]
    if receipt.archived != states.count("committed"):
        what = (
            f"its tombstone counts {receipt.archived} commits, and its file has {states.count('committed')}"
        )
        yield Violation("Archived", trace.intent, what, [receipt])
    for entry in receipt.entries:
        if entry.state not in ("committed", "not_committed", "failed"):
            yield Violation("Archived", trace.intent, f"it was archived with {entry.key} open", [receipt])


def _certainty(trace: IntentTrace, receipt: Receipt) -> Iterator[Violation]:
    said = {entry.key for entry in receipt.entries if entry.state == "committed"}
    landed = trace.landed(receipt)
    for call, write in landed:
        if write.key not in said or write.at > receipt.at or receipt.outcome in _NOTHING_HAPPENED:
            what = f"a certain receipt does not tell of the write of {write.key}"
            yield Violation("Certain", trace.intent, what, [call, write, receipt])
    for key in sorted(said - {write.key for _, write in landed}):
        what = f"a certain receipt tells of {key}, which the work that it covers never wrote"
        yield Violation("Certain", trace.intent, what, [receipt])


def unsettled(evidence: Evidence) -> Iterator[Violation]:
    for trace in evidence.traces.values():
        if trace.audit is None:
            if trace.changes or trace.turns:
                yield Violation("Settles", trace.intent, "it could not be cancelled and read at the end", [])
            continue
        receipt = trace.audit.receipt
        missed = {(entry.key, entry.run) for entry in receipt.entries if entry.state == "not_found"}
        late = [write for call, write in trace.landed(receipt) if (call.key, call.run) in missed]
        if not receipt.settled:
            yield Violation("Settles", trace.intent, f"its receipt is still {receipt.outcome}", [receipt])
        elif receipt.live_runs:
            yield Violation("Settles", trace.intent, "a run still counts as live", [receipt])
        elif late:
            what = f"{late[0].key} landed, and is still given as not found"
            yield Violation("Settles", trace.intent, what, [late[0], receipt])
