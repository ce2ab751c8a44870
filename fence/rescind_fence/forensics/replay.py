"""What the store would have answered just after the last event of a fold, as far as events show."""

from itertools import dropwhile

from msgspec.structs import replace

from rescind_fence import scopes
from rescind_fence.errors import NotFound
from rescind_fence.forensics.fold import Fold, deciding
from rescind_fence.forensics.model import Replay, RequestTrace, RunTrace
from rescind_fence.model.history import Source
from rescind_fence.model.inbox import RequestState
from rescind_fence.model.intents import WITHDRAWALS, Revocation, Status, StopKind, Version
from rescind_fence.model.operations import OPEN_STATES, State

LIVE = ("running", "blocked")
_ALARMS = (Status.PARTIALLY_COMMITTED, Status.RECONCILIATION_REQUIRED)


def require_reached(fold: Fold, at: int | None) -> None:
    if fold.sequence < (at or 1):
        raise NotFound(f"intent {fold.intent!r} has no event {at or 1}; the last is {fold.sequence}")


def replay(fold: Fold, version: Version) -> Replay:
    """`version` is the one numbered `fold.version`. The answer shares the fold's state."""
    assert fold.last is not None
    status, unless = _status(fold)
    return Replay(
        intent=fold.intent,
        sequence=fold.sequence,
        at=fold.last.at,
        kind=fold.last.kind,
        version=version,
        epoch=fold.epoch,
        status=status,
        unless=unless,
        fences=[fold.fences[scope] for scope in sorted(fold.fences)],
        stops=list(fold.stops.values()),
        runs=[observed(fold, run) for run in fold.runs.values()],
        operations=list(fold.operations.values()),
        requests=[current_request(fold, request) for request in fold.requests.values()],
        unknown_kinds=dict(fold.unknown_kinds),
    )


def observed(fold: Fold, run: RunTrace) -> RunTrace:
    """The run, set against the revocations that came while it may have been working."""
    fenced_by, unreported, heard = None, [], {learning.epoch for learning in run.learned}
    for epoch, stop in dropwhile(lambda item: item[0] <= run.epoch, fold.stops.items()):
        if run.state == "ended" and stop.sequence > (run.ended or 0):
            break
        made = stop.revocation
        if fenced_by is None and scopes.covers(made.scope, run.scope):
            fenced_by = epoch
        if scopes.overlap(made.scope, run.scope) is not None and made.run != run.id and epoch not in heard:
            unreported.append(epoch)
    return replace(run, fenced_by=fenced_by, unreported=unreported)


def current_request(fold: Fold, request: RequestTrace) -> RequestTrace:
    """A request is void from the instant of a change, before any event says so."""
    assert fold.last is not None
    if request.state not in (RequestState.OPEN, RequestState.APPROVED):
        return request
    operation = fold.operations.get(request.key or "")
    outlives_versions = operation is not None and operation.passages[0].cleanup
    overtaken = (request.kind == "proposal" and request.version != fold.version) or any(
        request.version < fence.min_version or request.version <= fence.ended_through
        for fence in fold.along(request.scope)
    )
    if overtaken and not outlives_versions:
        return replace(request, state=RequestState.VOID.value)
    if request.expires and request.expires <= fold.last.at:
        return replace(request, state=RequestState.EXPIRED.value)
    return request


def _status(fold: Fold) -> tuple[Status, str]:
    root = fold.fences.get(scopes.ROOT)
    if root and root.hold:
        return _status_under(fold, root.hold), ""
    if fold.group_paused:
        return Status.PAUSED, "its group had been resumed"
    if fold.denied is not None and root and fold.denied >= root.min_version:
        return Status.BLOCKED_BY_POLICY, "another policy had been applied"
    final = fold.operations.get(fold.finals.get(fold.version, ""))
    return Status.COMMITTED if final and final.state == State.COMMITTED else Status.ACTIVE, ""


def _status_under(fold: Fold, hold: Revocation) -> Status:
    if hold.kind is StopKind.BLOCKED and hold.source == Source.POLICY:
        return Status.BLOCKED_BY_POLICY
    if hold.kind in WITHDRAWALS:
        status = _withdrawn(fold, hold)
        if hold.kind is StopKind.CANCELLED or status in _ALARMS:
            return status
    return Status(hold.kind.value)


def _withdrawn(fold: Fold, hold: Revocation) -> Status:
    """`cancelled` needs evidence: every operation settled, every run gone and every clean-up over."""
    before = (
        [a for a in operation.attempts if a.admitted.epoch < hold.epoch and not a.admitted.cleanup]
        for operation in fold.operations.values()
    )
    attempts = [deciding(some) for some in before if some]
    if any(attempt.state == State.PARTIAL for attempt in attempts):
        return Status.PARTIALLY_COMMITTED
    if any(attempt.needs_person for attempt in attempts):
        return Status.RECONCILIATION_REQUIRED
    if (
        any((a.state in OPEN_STATES and not a.failed) or a.state not in tuple(State) for a in attempts)
        or any(run.state in LIVE and run.epoch < hold.epoch for run in fold.runs.values())
        or any(version <= hold.ends_versions_through for version in fold.cleanups.values())
    ):
        return Status.CANCELLING if fold.stops[hold.epoch].reconciliation else Status.CANCEL_REQUESTED
    return Status.CANCELLED
