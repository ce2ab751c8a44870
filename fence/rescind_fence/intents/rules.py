"""What each change does to an intent: (state, request, time) in, a transaction out."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from rescind_fence import moments
from rescind_fence.errors import Conflict, Forbidden
from rescind_fence.groups import records as groups
from rescind_fence.history import records as history
from rescind_fence.history.model import EventKind, Source
from rescind_fence.intents import fences, records
from rescind_fence.intents.fences import Fence
from rescind_fence.intents.model import (
    ENDINGS,
    REVOCATION_DETAILS,
    REVOKING_EVENTS,
    Change,
    Create,
    Intent,
    Level,
    Reopen,
    Resume,
    Revocation,
    StopKind,
    Supersede,
    Version,
    Wanted,
    WhichPause,
)
from rescind_fence.intents.records import Head, State
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.origin import Origin
from rescind_fence.store.txn import Plan, Txn
from rescind_fence.tokens.model import Role

_SYSTEM_SOURCES = (Source.SYSTEM, Source.POLICY, Source.EXTERNAL_EVENT)
_KEEP = Wanted()
_PROMPT = 250


class _Where(Struct):
    version: int
    epoch: int
    scope: str


class Edit:
    """One change in the making: the head and one scope's fence, as they were and as they will be."""

    def __init__(self, keys: IntentKeys, origin: Origin, change: Change, state: State, now: int) -> None:
        self.keys, self.origin, self.change, self.state, self.now = keys, origin, change, state, now
        self.source = source_of(origin, change.source)
        self.head = state.head or Head(revision=0, epoch=1, current=self._blank())
        self.fence = next((f for f in state.fences if f.scope == change.scope), Fence(change.scope))
        self._revocation: Revocation | None = None

    def require_intent(self) -> None:
        if self.state.head is None:
            raise records.missing(self.keys)

    def require_version(self) -> None:
        expected, current = self.change.expected_version, self.head.current
        if expected is None or expected == current.version:
            return
        if expected > current.version:
            raise self.conflict(f"has no version {expected}; the latest is {current.version}")
        why = f" ({current.reason!r})" if current.reason else ""
        raise self.conflict(
            f"has moved on from version {expected}: {current.actor!r} made version {current.version} at "
            f"{current.at:%H:%M:%S} UTC{why}. Read it, and make the change against {current.version}"
        )

    def require_not_ended(self, *, except_here: bool = False) -> None:
        for fence in self.state.fences:
            if fence.hold and fence.hold.kind in ENDINGS and not (except_here and fence is self.fence):
                raise self.conflict(f"was {fence.hold.describe()}; reopen that first")

    def conflict(self, problem: str) -> Conflict:
        return Conflict(f"intent {self.keys.id!r} {problem}", self.head.current.version)

    def new_version(self, wanted: Wanted = _KEEP) -> None:
        """Make the next version, and make every earlier one stale in this scope."""
        version = replace(
            self.head.current,
            **{name: value for name, value in asdict(wanted).items() if value is not None},
            version=self.head.current.version + 1,
            scope=self.change.scope,
            actor=self.origin.principal.actor,
            source=self.source,
            reason=self.change.reason,
            at=moments.to_date(self.now),
        )
        self.head = replace(self.head, current=version)
        self.fence = replace(self.fence, min_version=version.version)

    def revoke(
        self, kind: StopKind, run: str | None = None, *, of_group: Revocation | None = None
    ) -> Revocation:
        """Take the next epoch, and fence every earlier one in this scope."""
        made = self._revocation = Revocation(
            kind=kind,
            epoch=self.head.epoch + 1,
            version=self.head.current.version,
            scope=self.change.scope,
            actor=self.origin.principal.actor,
            source=self.source,
            reason=self.change.reason,
            at=of_group.at if of_group else moments.to_date(self.now),
            trace_id=self.origin.trace_id,
            scope_unused=self.state.scope_unused,
            run=run,
            group=of_group.group if of_group else None,
            generation=of_group.generation if of_group else 0,
        )
        # A supersede does not lift a pause, and a group's pause is held, and lifted, at the group.
        holds = kind in ENDINGS or (kind is StopKind.PAUSED and not of_group)
        self.head = replace(self.head, epoch=made.epoch, last_revocation=made)
        self.fence = replace(
            self.fence,
            min_epoch=made.epoch,
            replaced_by=made if kind in (StopKind.CANCELLED, StopKind.SUPERSEDED) else self.fence.replaced_by,
            hold=made if holds else self.fence.hold,
        )
        return made

    def lift(self) -> None:
        self.fence = replace(self.fence, hold=None)

    def txn(self, kind: EventKind, **details: Any) -> Txn:
        keys, before = self.keys, self.state.head
        txn = records.save(keys, before, replace(self.head, revision=self.head.revision + 1))
        txn.write(*fences.save(keys, self.fence))
        if made := self._revocation:
            txn.write(*records.save_revocation(keys, made, self.now))
            if made.scope_unused:
                txn.require(fences.still_unused(keys, made.scope))
            set_apart = ((name, getattr(made, name)) for name in REVOCATION_DETAILS)
            details |= {name: value for name, value in set_apart if value or value == ""}
        if before is None:
            txn.write(*groups.join(keys, self.state.groups))
        where = _Where(self.head.current.version, self.head.epoch, self.change.scope)
        old_version = before.current.version if before else 0
        txn.write(
            history.append(
                keys,
                self.origin,
                self.now,
                kind,
                where,
                self.change.reason,
                old_version=old_version,
                source=self.source,
                **details,
            )
        )
        return txn

    def plan(self, kind: EventKind, **details: Any) -> Plan[Intent]:
        return Plan(self.view(), self.txn(kind, **details), remember=True)

    def view(self) -> Intent:
        holds = [hold for hold in self.state.own_holds if hold.scope != self.fence.scope]
        holds += [self.fence.hold] if self.fence.hold else []
        return records.view(self.keys, self.head, replace(self.state, own_holds=holds).holds)

    def _blank(self) -> Version:
        return Version(0, "", {}, (), (), Level.PRIVILEGED, "", "", "", "", moments.to_date(self.now))


def create(edit: Edit, request: Create) -> Plan[Intent]:
    if edit.state.head:
        hold = edit.fence.hold
        raise edit.conflict(f"already exists, and was {hold.describe()}" if hold else "already exists")
    edit.new_version(request.wanted)
    edit.head = replace(edit.head, current=replace(edit.head.current, groups=request.groups))
    return edit.plan(EventKind.CREATED)


def supersede(edit: Edit, request: Supersede) -> Plan[Intent]:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended()
    edit.new_version(request.wanted)
    return edit.plan(REVOKING_EVENTS[edit.revoke(StopKind.SUPERSEDED).kind])


def cancel(edit: Edit, leave_fence: bool) -> Plan[Revocation]:
    if not leave_fence:
        edit.require_intent()
    # Before the version is checked, so that repeating a cancel whose answer was lost is harmless.
    if edit.fence.hold and edit.fence.hold.kind is StopKind.CANCELLED:
        return Plan(edit.fence.hold)
    edit.require_version()
    for fence in edit.state.fences:
        if fence.hold and fence.hold.kind is StopKind.COMPLETED:
            return Plan(fence.hold)
    edit.new_version()
    made = edit.revoke(StopKind.CANCELLED)
    return Plan(made, edit.txn(REVOKING_EVENTS[made.kind]), remember=True)


def reopen(edit: Edit, request: Reopen) -> Plan[Intent]:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended(except_here=True)
    if not edit.fence.hold or edit.fence.hold.kind not in ENDINGS:
        raise edit.conflict(
            f"is neither cancelled nor completed{_in_scope(edit)}, so there is nothing to reopen"
        )
    edit.new_version(request.wanted)
    if not edit.head.current.objective:
        raise edit.conflict("was cancelled before it was created, so reopening it needs an objective")
    edit.fence = replace(edit.fence, replaced_by=edit.fence.hold)
    edit.lift()
    return edit.plan(EventKind.REOPENED)


def pause(edit: Edit) -> Plan[Intent]:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended()
    # Pausing again makes a new pause, which a resume meant for the old one cannot lift.
    return edit.plan(REVOKING_EVENTS[edit.revoke(StopKind.PAUSED).kind])


def resume(edit: Edit, request: Resume) -> Plan[Intent]:
    edit.require_intent()
    edit.require_version()
    edit.require_not_ended()
    hold = edit.fence.hold
    if hold is None:
        elsewhere = next((h for h in edit.state.holds if h.kind is StopKind.PAUSED), None)
        hint = f"; it was {elsewhere.describe()}" if elsewhere else ""
        raise edit.conflict(f"has no pause to lift{_in_scope(edit)}{hint}")
    if not meant(request.which, hold.epoch, hold, edit.now):
        raise edit.conflict(not_meant(hold))
    edit.lift()
    return edit.plan(EventKind.RESUMED, pause=hold.epoch)


def complete(edit: Edit, run: str | None, open_operations: int) -> Plan[Intent]:
    edit.require_intent()
    if edit.fence.hold and edit.fence.hold.kind is StopKind.COMPLETED:
        return Plan(edit.view())
    edit.require_version()
    edit.require_not_ended()
    if open_operations:
        raise edit.conflict(f"cannot be complete while {open_operations} of its operations are unsettled")
    return edit.plan(REVOKING_EVENTS[edit.revoke(StopKind.COMPLETED, run).kind])


def meant(which: WhichPause, number: int, pause: Revocation, now: int) -> bool:
    if which.number is not None or which.issued_between is None:
        return which.number == number
    earliest, latest = which.issued_between
    # Only a resume that came straight here gets the benefit of the doubt about when it was issued.
    return moments.from_date(pause.at) <= (latest if now - earliest <= _PROMPT else earliest - 1)


def not_meant(pause: Revocation) -> str:
    return f"stays paused: it was {pause.describe()}, which is not the pause that this resume meant"


def _in_scope(edit: Edit) -> str:
    return f" in scope {edit.change.scope!r}" if edit.change.scope else " as a whole"


def source_of(origin: Origin, claimed: Source | None) -> Source:
    own = history.source_of(origin)
    if claimed is None or claimed is own:
        return own
    if origin.principal.role is Role.SYSTEM and claimed in _SYSTEM_SOURCES:
        return claimed
    raise Forbidden(f"a token with the role {origin.principal.role} cannot give {claimed} as its source")
