"""What people did to the conversations, what the backends saw, and what the bank has.

Times are `time.monotonic`, which all processes on a machine share.
"""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field

import rescind


@dataclass(eq=False)
class Delivery:
    """A message, or a request to go on, as one backend got it."""

    chat: str
    id: str | None
    text: str | None
    when_busy: str
    steps: list
    backend: object
    sent: float
    # When it was seen to have its place in the conversation.
    placed: float | None = None
    # The backend's log of it, by kind.
    log: dict = field(default_factory=lambda: defaultdict(list))

    @property
    def opened(self):
        return next(iter(self.log["opened"]), None)

    @property
    def ending(self):
        return next((entry["how"] for entry in self.log["ended"]), None)

    @property
    def over(self):
        return bool(self.ending) or not self.backend.alive

    @property
    def turn(self):
        return self.opened["turn"]

    @property
    def version(self):
        return self.opened["version"]

    def precedes(self, other):
        """For certain. Both have opened."""
        same_turn = self.version == other.version and self.opened["at"] < other.sent
        return self.chat == other.chat and (self.version < other.version or same_turn)


@dataclass
class Stop:
    chat: str
    named: str | None
    receipt: rescind.Receipt | None
    returned: float
    # The ids of the bank's payments, read after it had returned.
    in_bank: set


@dataclass
class Decision:
    order: str
    version: int
    approved: bool
    began: float
    # As the request then stood.
    state: str


@dataclass
class Payment:
    """One in the bank's books, with the call that made it."""

    id: int
    order: str
    by: Delivery
    call: str
    key: str
    # Before the gate was asked, and after it had admitted the call.
    asked: float
    admitted: float


class Evidence:
    def __init__(self, log, bank):
        log.touch()
        self._log, self._read, self._bank = log, 0, bank
        self.deliveries, self.stops, self.decisions = [], [], []
        # At the end: each turn's settled receipt, by its id.
        self.receipts = {}

    def catch_up(self):
        with self._log.open("rb") as stream:
            stream.seek(self._read)
            for line in stream:
                if not line.endswith(b"\n"):
                    return
                self._read += len(line)
                entry = json.loads(line)
                self.deliveries[entry["delivery"]].log[entry["kind"]].append(entry)

    def in_bank(self, chat):
        """The id, key and order of each of a chat's payments."""
        query = 'SELECT id, key, "order" FROM payments WHERE "order" GLOB ?'
        with closing(sqlite3.connect(self._bank._database, timeout=30)) as database:
            return database.execute(query, [f"{chat}-*"]).fetchall()

    def runs(self):
        return [delivery for delivery in self.deliveries if delivery.opened]

    def payments(self):
        calls = defaultdict(list)
        for run in self.runs():
            for entry in run.log["paying"]:
                calls[entry["bank_key"]].append((run, entry))
        found = []
        for id, key, order in (
            row for chat in {d.chat for d in self.deliveries} for row in self.in_bank(chat)
        ):
            [(run, entry)] = calls[key]
            asked = max(call["at"] for call in run.log["calling"] if call["at"] < entry["at"])
            found.append(Payment(id, order, run, entry["call"], entry["key"], asked, entry["at"]))
        return found
