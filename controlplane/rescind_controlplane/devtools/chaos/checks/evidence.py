"""The logs and the target's rows, sorted by intent."""

import contextlib
import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from rescind_controlplane.devtools.chaos import logs

_CHANGES_OF_PRIMARY = ("restart_redis", "fail_over", "fill_redis_disk")
# In seconds: how long a replica that has died can still be waited for.
_NEAR = 8


class Write(Struct, frozen=True, gc=False):
    """A row of the target's."""

    call: str
    intent: str
    key: str
    at: float


class Violation(NamedTuple):
    guarantee: str
    intent: str
    what: str
    # The fewest records that show it.
    proof: Sequence[logs.Line | Write]


@dataclass
class IntentTrace:
    """All that is known of one intent, each list by time."""

    intent: str
    # The intent's own changes, and the cancels of its group that were sent after it was created.
    changes: list[logs.Change] = field(default_factory=list)
    calls: dict[str, logs.Called] = field(default_factory=dict)
    failures: dict[str, logs.Failed] = field(default_factory=dict)
    turns: list[logs.Turn] = field(default_factory=list)
    # The runs of the turns that were not cut short.
    finished: set[str] = field(default_factory=set)
    told: list[logs.Told] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    receipts: list[logs.Receipt] = field(default_factory=list)
    histories: list[logs.History] = field(default_factory=list)
    # The latest audit.
    audit: logs.Audit | None = None

    def forget_before(self, epoch: int) -> None:
        gone = {name for name, call in self.calls.items() if call.epoch < epoch}
        self.calls = {name: call for name, call in self.calls.items() if name not in gone}
        self.writes = [write for write in self.writes if write.call not in gone]
        self.changes = [change for change in self.changes if not 0 < change.epoch < epoch]
        self.turns = [turn for turn in self.turns if turn.epoch >= epoch]
        self.receipts = [receipt for receipt in self.receipts if receipt.epoch >= epoch]
        self.histories = [read for read in self.histories if read.events and read.events[0].epoch >= epoch]

    def landed(self, receipt: logs.Receipt) -> list[tuple[logs.Called, Write]]:
        """The writes that a receipt must answer for, whenever they came."""
        pairs = ((self.calls[write.call], write) for write in self.writes if write.call in self.calls)
        return [(call, write) for call, write in pairs if under(receipt, call)]


class Evidence:
    def __init__(self, lines: Sequence[logs.Line], writes: Iterable[Write]) -> None:
        self.lines, self.traces = lines, dict[str, IntentTrace]()
        self.faults = [line for line in lines if isinstance(line, logs.Fault)]
        self.outages = [line for line in lines if isinstance(line, logs.Outage)]
        self.troubles = [line for line in lines if isinstance(line, logs.Trouble)]
        self._losses = [fault for fault in self.faults if fault.lossy]
        self._rulings = [line for line in lines if isinstance(line, logs.Ruled)]
        changes = [fault for fault in self.faults if fault.kind in _CHANGES_OF_PRIMARY]
        unreachable = [fault for fault in self.faults if fault.victim.startswith(("plane", "nats"))]
        near = (c for c in changes for s in unreachable if s.began < c.at + _NEAR and c.began < s.at + _NEAR)
        self._first_doubt = min((change.began for change in near), default=math.inf)
        self._members = defaultdict[str, list[logs.Change]](list)
        for line in lines:
            self._file(line)
        for write in writes:
            self._trace(write.intent).writes.append(write)
        for trace in self.traces.values():
            self._allow_for_new_start(trace)

    def loss_between(self, start: float, end: float) -> bool:
        return any(loss.began <= end and start <= loss.at for loss in self._losses)

    def ruled_between(self, start: float, end: float) -> bool:
        return any(start <= ruling.at <= end for ruling in self._rulings)

    def doubt_before(self, end: float) -> bool:
        """Whether Redis had lost data by then, or changed primary while a replica or NATS was unreachable."""
        return self.loss_between(0, end) or self._first_doubt <= end

    def _allow_for_new_start(self, trace: IntentTrace) -> None:
        """If a loss takes a whole conversation, the next message makes another that knows nothing of it."""
        if not trace.audit or any(change.kind == "create" for change in trace.changes):
            return
        for first in trace.audit.history.events[:1]:
            # Only a turn creates without a reason.
            if first.kind == "created" and not first.reason and self.loss_between(0, trace.audit.at):
                trace.forget_before(first.epoch)

    def _trace(self, intent: str) -> IntentTrace:
        return self.traces.get(intent) or self.traces.setdefault(intent, IntentTrace(intent))

    def _file(self, line: logs.Line) -> None:
        match line:
            case logs.Change(kind="cancel_group"):
                for created in self._members[line.intent]:
                    if created.at < line.asked:
                        self._trace(created.intent).changes.append(line)
            case logs.Change():
                self._trace(line.intent).changes.append(line)
                if line.group and line.answer == "made":
                    self._members[line.group].append(line)
            case logs.Called():
                self._trace(line.intent).calls[line.call] = line
            case logs.Turn():
                self._trace(line.intent).turns.append(line)
            case logs.Finished():
                self._trace(line.intent).finished.add(line.run)
            case logs.Failed():
                self._trace(line.intent).failures[line.call] = line
            case logs.Told():
                self._trace(line.intent).told.append(line)
            case logs.Receipt():
                self._trace(line.intent).receipts.append(line)
            case logs.History():
                self._trace(line.intent).histories.append(line)
            case logs.Audit():
                self._trace(line.intent).audit = line
                self._file(line.receipt)
                self._file(line.history)


def covers(outer: str, inner: str) -> bool:
    return not outer or f"{inner}/".startswith(f"{outer}/")


def under(stop: logs.Receipt | logs.Change | logs.Event, work: logs.Called | logs.Event) -> bool:
    """Whether the work had the authority that this revocation withdrew. A turn's receipt is of one run."""
    if isinstance(stop, logs.Receipt) and stop.turn:
        return work.run == stop.turn
    return work.epoch < stop.epoch and covers(stop.scope, work.scope)


def read_target(path: Path) -> list[Write]:
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
        rows = database.execute("SELECT call, intent, key, at FROM writes ORDER BY at")
        return [Write(*row) for row in rows]
