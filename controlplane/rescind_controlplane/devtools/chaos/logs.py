"""What each process logs, on one shared clock. The checker reads only this and the target's database."""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

# The changes that revoke.
STOPS = ("cancel", "cancel_group", "amend", "supersede", "pause", "stop_turn")


def now() -> float:
    """The same in every process, and untouched by a worker's skew."""
    return time.clock_gettime(time.CLOCK_MONOTONIC)


class _Line(Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    """One line of a process's log. Its `at` is a reading of `now`."""


class Change(_Line, frozen=True):
    """An owner's request. Its `tag` is sent as the reason, by which the history names it."""

    tag: str
    kind: str
    # For a group's cancel, the group.
    intent: str
    scope: str
    asked: float
    at: float
    # `made`; `moot` for a stop of what was stopped; `refused`; or `unknown`.
    answer: str
    # Of the revocation, if the answer gave one.
    epoch: int = 0
    unjournalled: bool = False
    # For a create: the group that it joins.
    group: str = ""


class Called(_Line, frozen=True):
    """A worker was admitted, and is about to go to the target."""

    call: str
    intent: str
    key: str
    attempt: int
    run: str
    epoch: int
    scope: str
    # The run was open by `opened`, and had not gone to the gate with this before `asked`.
    opened: float
    asked: float
    at: float
    # A tool call's argument. Only a call that has failed is followed by another for the same seat.
    seat: str = ""


class Turn(_Line, frozen=True):
    """A worker has entered a turn's block. The turn's id is that of its run."""

    intent: str
    run: str
    epoch: int
    asked: float
    at: float
    briefing: str = ""


class Finished(_Line, frozen=True):
    """A turn has come to the end of its block. One without this line was cut short."""

    intent: str
    run: str
    at: float


class Failed(_Line, frozen=True):
    """A tool has done all that it will for this call, and is about to raise an error of its own."""

    call: str
    intent: str
    at: float


class Told(_Line, frozen=True):
    """What `perform` gave a worker: a `result`, which names a call, or a `refusal`."""

    intent: str
    key: str
    run: str
    asked: float
    at: float
    result: str = ""
    refusal: str = ""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    key: str
    run: str
    attempt: int
    # Or `failed`.
    state: str


class Receipt(_Line, frozen=True):
    intent: str
    epoch: int
    scope: str
    at: float
    entries: list[Entry]
    outcome: str
    settled: bool
    certain: bool
    incomplete: bool = False
    live_runs: int = 0
    # Of an archived intent: how many commits its tombstone counts. The entries are then its file's.
    archived: int | None = None
    # If it is of one turn alone: that turn's id.
    turn: str = ""


class Member(Struct, frozen=True, array_like=True, gc=False):
    """One intent's line in a group's receipt, which is read from its ledger."""

    intent: str
    epoch: int
    outcome: str
    committed: int
    reopened: bool
    # Something else had ended it before the group's stop.
    earlier: bool
    stopped_runs: int
    dropped_tasks: int


class GroupReceipt(_Line, frozen=True):
    """A settled receipt that was the same before and after its members' lines were read."""

    group: str
    asked: float
    at: float
    certain: bool
    outcomes: dict[str, int]
    already_ended: int
    committed: int
    reopened: int
    ended_earlier: int
    stopped_runs: int
    dropped_tasks: int
    members: list[Member]


class Event(Struct, frozen=True, array_like=True, gc=False):
    sequence: int
    kind: str
    epoch: int = 0
    scope: str = ""
    reason: str = ""
    run: str = ""
    key: str = ""
    attempt: int = 0
    redeclared: bool = False
    # A checksum of the whole event.
    digest: int = 0


class History(_Line, frozen=True):
    intent: str
    asked: float
    at: float
    events: list[Event]


class Audit(_Line, frozen=True):
    """Once the faults are over: the intent was cancelled, and this is what Rescind then said."""

    intent: str
    at: float
    history: History
    receipt: Receipt


class Fault(_Line, frozen=True):
    kind: str
    victim: str
    began: float
    at: float
    # Redis was made to lose what it had acknowledged.
    lossy: bool = False


class Outage(_Line, frozen=True):
    """No Redis process could run from `began` until `at`."""

    began: float
    at: float


class Ruled(_Line, frozen=True):
    """The runner is about to reopen partitions that wait for an admin."""

    partitions: int
    at: float


class Trouble(_Line, frozen=True):
    """A process ended by itself, or something did not come back."""

    what: str
    at: float


_FromClients = Change | Called | Turn | Finished | Failed | Told | Receipt | History | Audit
Line = _FromClients | GroupReceipt | Fault | Outage | Ruled | Trouble


class Log:
    """Unbuffered, so that a process that is killed has lost nothing."""

    def __init__(self, folder: Path, name: str) -> None:
        self._file = os.open(folder / f"{name}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, line: Line) -> None:
        os.write(self._file, msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        os.close(self._file)


class Reader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._read, self._lines = folder, dict[Path, int](), list[Line]()

    def lines(self) -> list[Line]:
        """All that has been written whole, by time."""
        for path in self._folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                whole, end, _ = file.read().rpartition(b"\n")
            self._read[path] = self._read.get(path, 0) + len(whole + end)
            self._lines += msgspec.json.Decoder(Line).decode_lines(whole)
        return sorted(self._lines, key=lambda line: line.at)
