"""An intent's state, rebuilt one event at a time. It keeps what the events add up to, and not the events."""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import asdict

from rescind_fence import scopes
from rescind_fence.errors import Invalid
from rescind_fence.forensics import details, model
from rescind_fence.model.history import Event, EventKind, Source
from rescind_fence.model.intents import ENDINGS, SUSPENSIONS, Revocation, StopKind
from rescind_fence.model.operations import OPEN_STATES, State, precedence
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Ending

_KNOWN = frozenset(EventKind)


class Fold:
    def __init__(self, intent: str) -> None:
        self.intent = intent
        self.last: Event | None = None
        self.version, self.epoch = 0, 1
        self.fences: dict[str, model.ScopeFence] = {}
        # By epoch, in order.
        self.stops: dict[int, model.Stop] = {}
        self.replacements: list[model.Replacement] = []
        self.runs: dict[str, model.RunTrace] = {}
        self.tasks: dict[str, model.TaskTrace] = {}
        self.operations: dict[str, model.OperationTrace] = {}
        self.requests: dict[str, model.RequestTrace] = {}
        # The version of each clean-up that has yet to end, by key.
        self.cleanups: dict[str, int] = {}
        # For each version, the key that a run called its last.
        self.finals: dict[int, str] = {}
        # The version under which policy forbade an effect, with nothing admitted since.
        self.denied: int | None = None
        # A group's resume leaves no event here. The sign of it is that a run opens.
        self.group_paused = False
        self.unknown_kinds: Counter[str] = Counter()

    @property
    def sequence(self) -> int:
        return self.last.sequence if self.last else 0

    def apply(self, event: Event) -> None:
        if follows(event) != self.sequence:
            raise Invalid(f"event {event.sequence} stands where event {self.sequence + 1} should")
        self.last = event
        if event.kind in (EventKind.CREATED, EventKind.RECOVERED):
            self.epoch = max(self.epoch, event.epoch)
        if event.new_version != event.old_version:
            self._new_version(event)
        if made := details.revocation(event):
            self._revoke(event, made)
        elif step := _STEPS.get(event.kind):
            step(self, event)
        elif event.kind not in _KNOWN:
            self.unknown_kinds[event.kind] += 1

    def along(self, scope: str) -> list[model.ScopeFence]:
        return [self.fences[above] for above in scopes.path(scope) if above in self.fences]

    def _fence(self, scope: str) -> model.ScopeFence:
        return self.fences.setdefault(scope, model.ScopeFence(scope))

    def _new_version(self, event: Event) -> None:
        self.version = self._fence(event.scope).min_version = event.new_version
        made = event.sequence, event.at, event.kind, event.new_version, event.scope
        self.replacements.append(model.Replacement(*made, event.actor, event.reason))

    def _revoke(self, event: Event, made: Revocation) -> None:
        fence = self._fence(made.scope)
        self.epoch = fence.min_epoch = made.epoch
        fence.min_version += made.stops_turn
        self.stops[made.epoch] = model.Stop(event.sequence, event.at, made)
        if made.kind in ENDINGS:
            fence.hold, fence.ended_through = fence.hold if made.turn else made, made.ends_versions_through
        elif made.kind in SUSPENSIONS and made.group is not None:
            self.group_paused = True
        elif made.kind in SUSPENSIONS:
            fence.hold = made
        elif fence.hold and fence.hold.kind is StopKind.BLOCKED and fence.hold.source != Source.POLICY:
            fence.hold = None

    def _lift(self, event: Event) -> None:
        self._fence(event.scope).hold = None

    def _reconcile(self, event: Event) -> None:
        if stop := self.stops.get(event.epoch):
            stop.reconciliation = event.kind.removeprefix("reconciliation_")

    def _open_run(self, event: Event) -> None:
        named = details.read(event, details.OfRun)
        where = event.new_version, event.epoch, event.scope
        self.runs[named.run] = model.RunTrace(named.run, event.actor, named.task, *where, event.sequence)
        self.group_paused = False

    def _refuse_run(self, event: Event) -> None:
        refusal = details.read(event, details.OfRefusal)
        # An intent made in a group that was already paused has no other trace of the pause.
        if refusal.reason_code == ReasonCode.INTENT_PAUSED and not any(
            fence.hold for fence in self.along(event.scope)
        ):
            self.group_paused = True

    def _run(self, event: Event) -> model.RunTrace:
        id = details.read(event, details.OfRun).run
        if id not in self.runs:
            raise details.malformed(event, f"is about the run {id!r}, which was never opened")
        return self.runs[id]

    def _learn(self, event: Event) -> None:
        run, said = self._run(event), details.read(event, details.OfLearning)
        epoch = said.revocation
        if said.of_group:
            # It was heard with no epoch, and filed under whichever revocation had fenced the run first.
            later = (stop.revocation for at, stop in self.stops.items() if at > run.epoch)
            epoch = next((made.epoch for made in later if made.group is not None), 0)
        run.learned.append(model.Learning(epoch, said.via, said.learned_at, event.sequence))

    def _note_unfenced(self, event: Event) -> None:
        self._run(event).unfenced += details.read(event, details.OfUnfenced).names

    def _block_run(self, event: Event) -> None:
        self._run(event).state = "blocked"

    def _end_run(self, event: Event) -> None:
        run = self._run(event)
        run.state = "lost" if event.reason in (Ending.LEASE_LOST, Ending.ABANDONED) else "ended"
        # A lease can also be given as its reason by the process itself, which is then known to have stopped.
        if event.reason == Ending.LEASE_LOST and event.source != Source.SYSTEM:
            run.state = "ended"
        run.ending, run.ended = event.reason, event.sequence

    def _place_task(self, event: Event) -> None:
        named = details.read(event, details.OfTask)
        since = self.tasks[named.task].submitted if named.task in self.tasks else event.sequence
        self.tasks[named.task] = model.TaskTrace(
            named.task, named.parent or None, event.new_version, event.scope, since
        )

    def _track_cleanup(self, event: Event) -> None:
        key = details.read(event, details.OfKey).key
        if event.kind == EventKind.CLEANUP_REGISTERED:
            self.cleanups[key] = event.new_version
        else:
            self.cleanups.pop(key, None)

    def _pass_gate(self, event: Event) -> None:
        if event.kind == EventKind.REFUSED and "key" not in event.details:
            # Of a spawn or a spend.
            return
        given, path = asdict(details.read(event, details.OfGate)), self.along(event.scope)
        key, final = given.pop("key"), given.pop("final")
        passage = model.Passage(
            sequence=event.sequence,
            at=event.at,
            decision=event.kind,
            actor=event.actor,
            version=event.new_version,
            epoch=event.epoch,
            scope=event.scope,
            min_version=max((fence.min_version for fence in path), default=1),
            min_epoch=max([1, *(fence.min_epoch for fence in path)]),
            **given,
        )
        operation = self.operations.setdefault(key, model.OperationTrace(key, passage.effect, passage.target))
        operation.passages.append(passage)
        if event.kind == EventKind.ADMITTED:
            if passage.attempt != (number := len(operation.attempts) + 1):
                raise details.malformed(event, f"admits attempt {passage.attempt}, and {number} is next")
            operation.attempts.append(model.AttemptTrace(number, passage))
            _sum_up(operation)
            if final:
                self.finals[passage.version] = key
            if not passage.cleanup:
                self.denied = None
        elif (passage.awaits or "").startswith("policy-") and not (passage.cleanup or passage.resent):
            self.denied = passage.version

    def _operation(self, event: Event, key: str) -> model.OperationTrace:
        if key not in self.operations:
            raise details.malformed(event, f"is about {key!r}, which was never admitted")
        return self.operations[key]

    def _note_evidence(self, event: Event) -> None:
        found = details.read(event, details.OfEvidence)
        operation = self._operation(event, found.key)
        needs_person = found.needs_person or event.kind == EventKind.HANDED_OVER
        for number, state, evidence, person in (
            *found.others,
            (found.attempt, found.state, found.evidence, needs_person),
        ):
            if not 1 <= number <= len(operation.attempts):
                raise details.malformed(event, f"is about attempt {number}, which was never admitted")
            attempt = operation.attempts[number - 1]
            attempt.state, attempt.evidence, attempt.needs_person = state, evidence, person
            # An overturned "it did not happen" was no settlement.
            earlier = None if found.was and number == found.attempt else attempt.settled
            attempt.failed = found.failed and number == found.attempt
            attempt.settled = (
                None if state in OPEN_STATES and not attempt.failed else earlier or event.sequence
            )
        _sum_up(operation)
        what = found.attempt, found.state, found.evidence, found.said, found.was, found.pending, found.aborted
        others = tuple(other[0] for other in found.others)
        rest = *what, others, found.by, found.failed
        development = model.Development(
            event.sequence, event.at, event.kind, event.actor, event.reason, *rest
        )
        operation.developments.append(development)

    def _mention(self, event: Event) -> None:
        if event.kind == EventKind.ACKNOWLEDGED:
            newer = details.read(event, details.OfAcknowledgement)
            named = details.OfKey(newer.predecessor, newer.key)
        else:
            named = details.read(event, details.OfKey)
        self._operation(event, named.key).developments.append(
            model.Development(event.sequence, event.at, event.kind, event.actor, event.reason, by=named.by)
        )

    def _ask(self, event: Event) -> None:
        made = details.read(event, details.OfRequest)
        asked = event.sequence, event.actor, event.reason, event.new_version, event.scope
        self.requests[made.request] = model.RequestTrace(
            made.request, made.about, made.state, *asked, made.key, made.hold, made.expires
        )

    def _decide(self, event: Event) -> None:
        made, late = details.read(event, details.OfRequest), event.kind == EventKind.DECIDED_LATE
        if (request := self.requests.get(made.request)) is None:
            raise details.malformed(event, f"is about the request {made.request!r}, which was never made")
        request.verdicts.append(
            model.Verdict(event.sequence, event.at, event.actor, made.state, event.reason, late)
        )
        if not late:
            request.state, request.expires = made.state, made.expires


def follows(event: Event) -> int:
    """The sequence of the event before it. After a loss, numbers that may have been used are skipped."""
    named = event.details.get("follows") if event.kind == EventKind.RECOVERED else None
    return named if isinstance(named, int) else event.sequence - 1


def deciding(attempts: Sequence[model.AttemptTrace]) -> model.AttemptTrace:
    """As the ledger has it. A state that this release does not know is not taken for an ending."""
    return min(attempts, key=lambda a: (precedence(a.state, a.failed), a.needs_person, -a.number))


def _sum_up(operation: model.OperationTrace) -> None:
    attempt = deciding(operation.attempts)
    operation.effect, operation.target = attempt.admitted.effect, attempt.admitted.target
    operation.state, operation.evidence, operation.failed = attempt.state, attempt.evidence, attempt.failed
    operation.needs_person = attempt.needs_person or attempt.state == State.PARTIAL


_STEPS: dict[str, Callable[[Fold, Event], None]] = {
    EventKind.REOPENED: Fold._lift,
    EventKind.RESUMED: Fold._lift,
    EventKind.RECONCILIATION_STARTED: Fold._reconcile,
    EventKind.RECONCILIATION_FINISHED: Fold._reconcile,
    EventKind.RUN_OPENED: Fold._open_run,
    EventKind.RUN_REFUSED: Fold._refuse_run,
    EventKind.RUN_LEARNED: Fold._learn,
    EventKind.RUN_BLOCKED: Fold._block_run,
    EventKind.RUN_ENDED: Fold._end_run,
    EventKind.UNFENCED: Fold._note_unfenced,
    EventKind.SUBMITTED: Fold._place_task,
    EventKind.ADOPTED: Fold._place_task,
    EventKind.CLEANUP_REGISTERED: Fold._track_cleanup,
    EventKind.CLEANUP_ENDED: Fold._track_cleanup,
    EventKind.ADMITTED: Fold._pass_gate,
    EventKind.REFUSED: Fold._pass_gate,
    EventKind.REPLAYED: Fold._pass_gate,
    EventKind.REPORTED: Fold._note_evidence,
    EventKind.EXAMINED: Fold._note_evidence,
    EventKind.HANDED_OVER: Fold._note_evidence,
    EventKind.RESOLVED: Fold._note_evidence,
    EventKind.RECEIPT_CORRECTED: Fold._note_evidence,
    EventKind.UNDONE: Fold._note_evidence,
    EventKind.ACKNOWLEDGED: Fold._mention,
    EventKind.UNDO_REQUESTED: Fold._mention,
    EventKind.UNDO_FAILED: Fold._mention,
    EventKind.ASKED: Fold._ask,
    EventKind.DECIDED: Fold._decide,
    EventKind.DECIDED_LATE: Fold._decide,
    EventKind.LAPSED: Fold._decide,
}
