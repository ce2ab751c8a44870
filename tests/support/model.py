"""The guarantees, written as naively as possible: lists, and a scan for every question."""

from dataclasses import dataclass, field

UNRESOLVED = ("in_flight", "ambiguous")


def covers(outer, inner):
    return outer == "" or f"{inner}/".startswith(f"{outer}/")


@dataclass
class Run:
    scope: str
    version: int
    epoch: int
    issued: object
    closed: bool = False
    leased: bool = True
    # Scopes revoked, and scopes whose version was replaced, since it opened.
    revoked: list = field(default_factory=list)


@dataclass
class Attempt:
    key: str
    cents: int
    number: int
    run: Run
    scope: str
    ticket: str
    state: str = "in_flight"
    # What is true at the target, whatever the ledger knows.
    landed: bool = False
    shut_out: bool = False
    reported: bool = False
    predecessor: bool = False
    must_be_acknowledged: bool = False


@dataclass
class Revocation:
    kind: str
    scope: str
    epoch: int
    attempts: list
    runs: list


class Model:
    def __init__(self):
        self.version = self.epoch = 1
        self.holds, self.replaced = {}, []
        self.runs, self.attempts, self.revocations = [], [], []

    def cancelled_at_or_above(self, scope):
        return [held for held, kind in self.holds.items() if kind == "cancelled" and covers(held, scope)]

    def new_version(self, scope):
        self.version += 1
        self.replaced.append((scope, self.version))

    def revoke(self, kind, scope):
        self.epoch += 1
        if kind != "superseded":
            self.holds[scope] = kind
        attempts = [attempt for attempt in self.attempts if covers(scope, attempt.scope)]
        runs = [run for run in self.runs if covers(scope, run.scope) and not run.closed]
        self.revocations.append(Revocation(kind, scope, self.epoch, attempts, runs))
        for run in self.runs:
            run.revoked.append(scope)
        for attempt in attempts:
            attempt.predecessor |= attempt.state in UNRESOLVED

    def stale(self, version, scope):
        return any(covers(where, scope) and version < newer for where, newer in self.replaced)

    def may_open(self, version, scope):
        return not self.stale(version, scope) and not any(covers(held, scope) for held in self.holds)

    def may_act(self, run, scope):
        fenced = any(covers(revoked, scope) for revoked in run.revoked)
        return run.leased and not run.closed and not fenced and self.may_open(run.version, scope)

    def gate(self, run, scope, key, cents, after):
        """What the gate must answer, with the acknowledgements that doing so records."""
        if not self.may_act(run, scope):
            return "fenced"
        last = next((attempt for attempt in reversed(self.attempts) if attempt.key == key), None)
        if last and last.state in UNRESOLVED:
            return "operation_unresolved" if last.cents == cents else "predecessor_unresolved"
        if last and last.state == "committed":
            if last.cents != cents:
                return "key_conflict"
            self._acknowledge(scope, [key])
            return "replayed"
        near = [a for a in self.attempts if covers(a.scope, scope) or covers(scope, a.scope)]
        if any(attempt.predecessor and attempt.state in UNRESOLVED for attempt in near):
            return "predecessor_unresolved"
        unknown = any(attempt.must_be_acknowledged and attempt.key not in after for attempt in near)
        self._acknowledge(scope, after)
        return "predecessor_committed" if unknown else "admitted"

    def settle(self, attempt, state):
        if attempt.state in UNRESOLVED:
            attempt.state = state
            attempt.must_be_acknowledged = state == "committed" and self.stale(
                attempt.run.version, attempt.scope
            )

    def receipt(self, revocation):
        """The last attempt at each key that the revocation found."""
        return {attempt.key: attempt for attempt in revocation.attempts}

    def _acknowledge(self, scope, keys):
        for attempt in self.attempts:
            if attempt.key in keys and covers(scope, attempt.scope):
                attempt.must_be_acknowledged = False
