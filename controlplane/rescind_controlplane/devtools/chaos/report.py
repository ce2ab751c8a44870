"""A run's figures, and for each violation the few lines that show it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from rescind_controlplane.devtools.chaos import logs
from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, IntentTrace, Violation, Write, under
from rescind_controlplane.devtools.chaos.checks.gate import repeats
from rescind_controlplane.devtools.chaos.checks.turns import told_of
from rescind_controlplane.devtools.chaos.schedule import KINDS

# How many violations to show for each guarantee, and how many faults beside each violation.
_SHOWN, _FAULTS_SHOWN = 2, 6


class Example(Struct, frozen=True):
    guarantee: str
    intent: str
    what: str
    timeline: list[str]


class Run(Struct, frozen=True):
    seed: int
    seconds: float
    counts: dict[str, int]
    faults: dict[str, int]
    violations: dict[str, int]
    examples: list[Example]
    # Where its files were kept.
    kept: str | None = None


class Report(Struct, frozen=True):
    topology: str
    runs: list[Run]
    seconds: float
    counts: dict[str, int]
    faults: dict[str, int]
    violations: dict[str, int]


def of_run(seed: int, evidence: Evidence, found: Sequence[Violation], start: float, seconds: float) -> Run:
    violations = Counter(violation.guarantee for violation in found)
    examples = [
        Example(*violation[:3], _timeline(violation, evidence, start))
        for guarantee in violations
        for violation in [each for each in found if each.guarantee == guarantee][:_SHOWN]
    ]
    faults = Counter(fault.kind for fault in evidence.faults)
    return Run(seed, round(seconds, 1), _counts(evidence), dict(faults), dict(violations), examples)


def of_runs(topology: str, runs: list[Run]) -> Report:
    counts, faults, violations = Counter[str](), Counter[str](), Counter[str]()
    for run in runs:
        counts.update(run.counts)
        faults.update(run.faults)
        violations.update(run.violations)
    seconds = round(sum(run.seconds for run in runs), 1)
    return Report(topology, runs, seconds, dict(counts), dict(sorted(faults.items())), dict(violations))


def _counts(evidence: Evidence) -> dict[str, int]:
    traces = evidence.traces.values()
    calls = [call for trace in traces for call in trace.calls.values()]
    told = [(trace.calls.get(each.result), each) for trace in traces for each in trace.told]
    receipts = [receipt for trace in traces for receipt in trace.receipts]
    changes = (line for line in evidence.lines if isinstance(line, logs.Change))
    stops = [change for change in changes if change.kind in logs.STOPS and change.answer == "made"]
    families = Counter(KINDS[fault.kind].family for fault in evidence.faults)
    splits = [fault for fault in evidence.faults if fault.kind == "split"]
    starts = [fault.at for fault in evidence.faults if fault.kind == "kill_plane"]
    chats = [trace for trace in traces if trace.turns]
    turns = [turn for chat in chats for turn in chat.turns]
    return {
        "operations": len(calls),
        "revocations": len(stops),
        "racing_revocations": len({stop.tag for trace in traces for stop in _racing(trace)}),
        "process_or_network_faults": families["process"] + families["network"],
        "message_or_clock_faults": families["message"] + families["clock"],
        "intents": sum(bool(trace.changes) for trace in traces),
        "archived_intents": sum(bool(s.audit and s.audit.receipt.archived is not None) for s in traces),
        "writes": sum(len(trace.writes) for trace in traces),
        "retries": sum(call.attempt > 1 for call in calls),
        "replays": sum(call is not None and call.asked != each.asked for call, each in told),
        "refusals": sum(bool(each.refusal) for _, each in told),
        "failed_calls": sum(len(trace.failures) for trace in traces),
        "turns": len(turns),
        "turns_cut_short": sum(turn.run not in chat.finished for chat in chats for turn in chat.turns),
        "turn_stops": sum(stop.kind == "stop_turn" for stop in stops),
        "calls_in_turns": sum(len(chat.calls) for chat in chats),
        "failed_calls_in_turns": sum(len(chat.failures) for chat in chats),
        "briefed_calls": sum(len(told_of(turn)) for turn in turns),
        "turn_receipts": sum(bool(receipt.turn) for receipt in receipts),
        "receipts_with_failed_calls": sum(any(e.state == "failed" for e in r.entries) for r in receipts),
        "receipts": len(receipts),
        "group_receipts": sum(isinstance(line, logs.GroupReceipt) for line in evidence.lines),
        "certain_receipts": sum(receipt.certain for receipt in receipts),
        "incomplete_receipts": sum(receipt.incomplete for receipt in receipts),
        "unjournalled_revocations": sum(stop.unjournalled for stop in stops),
        "repeated_writes": sum(1 for trace in traces for _ in repeats(trace)),
        "splits": len(splits),
        "starts_during_splits": sum(any(s.began < at < s.at for s in splits) for at in starts),
        "admin_rulings": sum(isinstance(line, logs.Ruled) for line in evidence.lines),
    }


def _racing(trace: IntentTrace) -> Iterator[logs.Change]:
    """The stops during which an operation that they cover was between its request and its write."""
    landed = {write.call: write.at for write in trace.writes}
    for stop in trace.changes:
        if stop.kind in logs.STOPS and stop.answer == "made":
            begun = (call for call in trace.calls.values() if call.asked < stop.at and under(stop, call))
            if any(landed.get(call.call, call.at) > stop.asked for call in begun):
                yield stop


def _timeline(violation: Violation, evidence: Evidence, start: float) -> list[str]:
    moments = [moment for line in violation.proof for moment in _moments(line)]
    if not moments:
        return []
    first, last = min(moments)[0], max(moments)[0]
    # Those nearest its start, where the cause is. The end may be the audit, long after.
    near = [fault for fault in evidence.faults if fault.began < last and fault.at > first - 1]
    near.sort(key=lambda fault: (not fault.lossy, max(fault.began - first, first - fault.at)))
    moments += (moment for fault in near[:_FAULTS_SHOWN] for moment in _moments(fault))
    return [f"{at - start:8.3f}  {words}" for at, words in sorted(moments)]


def _moments(line: logs.Line | Write) -> Iterator[tuple[float, str]]:
    match line:
        case logs.Change():
            yield line.asked, f"the owner asks for {line.kind} in scope {line.scope!r} ({line.tag})"
            note = (f", epoch {line.epoch}" if line.epoch else "") + ", unjournalled" * line.unjournalled
            yield line.at, f"{line.tag} is answered: {line.answer}{note}"
        case logs.Called():
            authority = f"epoch {line.epoch}, scope {line.scope!r}"
            yield line.asked, f"run {line.run[:6]} asks for {line.key}, {authority}"
            yield line.at, f"run {line.run[:6]} starts attempt {line.attempt} at {line.key}, as {line.call}"
        case logs.Turn():
            yield line.asked, f"a worker asks for turn {line.run[:6]}"
            yield (
                line.at,
                f"turn {line.run[:6]} begins, epoch {line.epoch}, told of {len(told_of(line))} calls",
            )
        case logs.Told():
            yield line.at, f"run {line.run[:6]} is told of {line.key}: {line.result or line.refusal}"
        case Write():
            yield line.at, f"the target writes {line.key} for {line.call}"
        case logs.Receipt():
            claims = [line.outcome, *(c for c in ("settled", "certain", "incomplete") if getattr(line, c))]
            yield line.at, f"the receipt of epoch {line.epoch}, scope {line.scope!r}: {', '.join(claims)}"
        case logs.GroupReceipt():
            certain = ", certain" * line.certain
            yield line.at, f"the receipt of {line.group}: {line.outcomes}, {line.committed} commits{certain}"
        case logs.History():
            yield line.at, f"the owner reads a history of {len(line.events)} events"
        case logs.Fault():
            yield line.began, f"fault: {line.kind} of {line.victim}, for {line.at - line.began:.1f} s"
        case logs.Outage():
            yield line.began, f"no Redis runs for {line.at - line.began:.1f} s"
        case logs.Trouble():
            yield line.at, line.what
