"""Builds one change to an intent, and the transaction that applies it. Every fence is raised here."""

from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from rescind_fence import scopes, timestamps
from rescind_fence.errors import Conflict, Forbidden, Invalid
from rescind_fence.model import differences, intents
from rescind_fence.model.history import EventKind, Source
from rescind_fence.model.turns import is_successor
from rescind_fence.records import (
    failed_undos,
    fences,
    groups,
    history,
    intent_marks,
    task_slots,
    turns,
    unfenced,
)
from rescind_fence.records import intents as records
from rescind_fence.records.intents import Head, State
from rescind_fence.requests import Role
from rescind_fence.rules import unused_members
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Txn
from rescind_fence.transactions.steps import Write

_SYSTEM_SOURCES = (Source.SYSTEM, Source.POLICY, Source.EXTERNAL_EVENT)


class Edit:
    """The head and one scope's fence, as they were and as they will be."""

    def __init__(
        self, keys: IntentKeys, ctx: RequestContext, change: intents.Change, state: State, now: int
    ) -> None:
        self.keys, self.ctx, self.change, self.state, self.now = keys, ctx, change, state, now
        self.source = source_of(ctx, change.source)
        self.head = state.head or Head(revision=state.floor, epoch=state.floor + 1, current=self._blank())
        self.fence = next((f for f in state.fences if f.scope == change.scope), fences.Fence(change.scope))
        # Those of its next version.
        self.groups = self.head.current.groups
        self.revocation: intents.Revocation | None = None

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
            if (
                fence.hold
                and fence.hold.kind in intents.ENDINGS
                and not fence.hold.idle
                and not (except_here and fence is self.fence)
            ):
                raise self.conflict(f"was {fence.hold.describe()}; reopen that first")

    def conflict(self, problem: str) -> Conflict:
        return Conflict(f"intent {self.keys.id!r} {problem}", self.head.current.version)

    def ahead(self, what: str, moment: datetime) -> datetime:
        moment = moment.astimezone(UTC)
        if timestamps.from_date(moment) <= self.now:
            raise Invalid(f"{what} must be in the future, and {moment:%Y-%m-%d %H:%M:%S} UTC has passed")
        return moment

    def new_version(self, wanted: intents.Wanted) -> None:
        """Make the next version, and make every earlier one stale in this scope."""
        if wanted.deadline:
            wanted = replace(wanted, deadline=self.ahead("a new deadline", wanted.deadline))
        if wanted.observe_only:
            self.ctx.principal.require_observe_only()
        before = self.head.current
        version = self._after(wanted.applied_to(before), None)
        relation = differences.between(before, version).relation if before.version else None
        self._set_version(replace(version, relation=relation, set_by=differences.provenance(before, version)))

    def _after(self, before: intents.Version, relation: intents.Relation | None) -> intents.Version:
        return replace(
            before,
            version=before.version + 1,
            groups=self.groups,
            policy=self.state.policy.latest,
            relation=relation,
            scope=self.change.scope,
            actor=self.ctx.actor,
            source=self.source,
            reason=self.change.reason,
            at=timestamps.to_date(self.now),
        )

    def _set_version(self, version: intents.Version) -> None:
        self.head = replace(self.head, current=version)
        self.fence = replace(self.fence, min_version=version.version)

    def revoke(
        self,
        kind: intents.StopKind,
        run: str | None = None,
        *,
        of_group: intents.Revocation | None = None,
        until: datetime | None = None,
        remainder: intents.Remainder | None = None,
        turn: intents.TurnRef | None = None,
        idle: bool = False,
    ) -> intents.Revocation:
        """Take the next epoch, and fence every earlier one in this scope."""
        made = self.revocation = intents.Revocation(
            kind=kind,
            epoch=self.head.epoch + 1,
            version=self.head.current.version,
            scope=self.change.scope,
            actor=self.ctx.actor,
            source=self.source,
            reason=self.change.reason,
            at=of_group.at if of_group else timestamps.to_date(self.now),
            trace_id=self.ctx.trace_id,
            scope_unused=self.state.scope_unused,
            run=run,
            group=of_group.group if of_group else None,
            generation=of_group.generation if of_group else 0,
            until=until,
            remainder=remainder,
            traceparent=of_group.traceparent if of_group else self.ctx.traceparent or None,
            turn=turn,
            idle=idle,
        )
        # A supersede does not lift a pause, and a group's pause is held, and lifted, at the group.
        # A turn's stop keeps nothing out, since the conversation goes on.
        holds = (kind in intents.ENDINGS and not turn) or (kind in intents.SUSPENSIONS and not of_group)
        self.head = replace(self.head, epoch=made.epoch, last_revocation=made)
        self.fence = replace(
            self.fence,
            # The version that a turn's stop makes is no instruction, so nothing may work under it.
            min_version=made.version + 1 if made.stops_turn else self.fence.min_version,
            min_epoch=made.epoch,
            replaced_by=made
            if kind in (*intents.WITHDRAWALS, intents.StopKind.SUPERSEDED)
            else self.fence.replaced_by,
            hold=made if holds else self.fence.hold,
            ended_through=made.ends_versions_through if kind in intents.ENDINGS else self.fence.ended_through,
        )
        return made

    def withdraw(self, kind: intents.StopKind, run: str | None = None, **more: Any) -> intents.Revocation:
        """End the work as no longer wanted."""
        if self.head.current.version:
            # No part changes, so there is nothing to compare, however many there are.
            self._set_version(self._after(self.head.current, intents.Relation.CANCELLED))
        else:
            self.new_version(intents.Wanted())
        return self.revoke(kind, run, **more)

    def lift(self) -> None:
        self.fence = replace(self.fence, hold=None)

    @property
    def saved(self) -> Head:
        """The head as the transaction leaves it."""
        return replace(self.head, revision=self.head.revision + 1)

    def txn(self, kind: EventKind, **details: Any) -> Txn:
        keys, before = self.keys, self.state.head
        txn = records.save(keys, before, self.saved)
        txn.write(*fences.save(keys, self.fence))
        if before is None:
            txn.write(failed_undos.listed_from(keys, self.now))
        if self.head.current.deadline or (before and before.current.deadline):
            txn.write(*records.set_deadline(keys, None if self._ended() else self.head.current.deadline))
        if made := self.revocation:
            txn.write(
                *records.save_revocation(keys, made, self.now), *task_slots.free_beneath(keys, made.scope)
            )
            if made.scope_unused:
                txn.require(fences.still_unused(keys, made.scope))
            set_apart = ((name, getattr(made, name)) for name in intents.REVOCATION_DETAILS)
            details |= {name: value for name, value in set_apart if value or value == ""}
            if made.group is not None:
                details["issued_at"] = made.at
        if self.head.current.observe_only:
            txn.write(unfenced.mark_observed(keys, self.head.epoch))
        if any(fence.hold and fence.hold.idle for fence in self.state.fences) and not self._ended():
            # This may have woken it, and it must then go idle again.
            txn.write(turns.end_when_idle(keys, self.now))
        if before is None:
            txn.write(*groups.join(keys, self.state.groups))
            txn.write(*([unfenced.mark_archived_turns(keys)] if is_successor(keys.id) else []))
        elif self.change.scope == scopes.ROOT:
            txn.write(*self._stuck())
        txn.include(self._summaries(kind))
        where = history.Where(self.head.current.version, self.head.epoch, self.change.scope)
        old_version = before.current.version if before else 0
        if before and old_version != self.head.current.version:
            details["relation"] = self.head.current.relation
        details |= {"observe_only": True} if self.head.current.observe_only else {}
        details |= {"old_version": old_version, "source": self.source}
        txn.write(history.append(keys, self.ctx, self.now, kind, where, self.change.reason, **details))
        return txn

    def plan(self, kind: EventKind, **details: Any) -> Plan[intents.Intent]:
        return Plan(self.view(), self.txn(kind, **details), remember=True)

    def view(self) -> intents.Intent:
        holds = [hold for hold in self.state.own_holds if hold.scope != self.fence.scope]
        holds += [self.fence.hold] if self.fence.hold else []
        return records.view(self.keys, self.head, replace(self.state, own_holds=holds).holds)

    def _summaries(self, kind: EventKind) -> Txn:
        if self.state.head:
            return unused_members.on_change(self.keys, self.state, self.revocation)
        plain = kind is EventKind.CREATED and not (
            self.head.current.observe_only or is_successor(self.keys.id)
        )
        return unused_members.on_creation(self.keys, self.state) if plain else Txn()

    def _stuck(self) -> list[Write]:
        def blocked(fence: fences.Fence) -> bool:
            return not fence.scope and fence.hold is not None and fence.hold.kind is intents.StopKind.BLOCKED

        # A policy's denial outlasts a pause, and nothing else.
        moved_on = self.revocation and self.revocation.kind not in intents.SUSPENSIONS
        if moved_on or any(map(blocked, (self.fence, *self.state.fences))):
            return [intent_marks.set_stuck(self.keys, blocked(self.fence))]
        return []

    def _ended(self) -> bool:
        root = [fence for fence in (self.fence, *self.state.fences) if fence.scope == scopes.ROOT]
        # An idle conversation's deadline still runs.
        return fences.ended([fence for fence in root[:1] if not (fence.hold and fence.hold.idle)])

    def _blank(self) -> intents.Version:
        made = "", "", "", "", timestamps.to_date(self.now)
        return intents.Version(0, "", {}, (), (), intents.Level.PRIVILEGED, None, (), (), 0, None, {}, *made)


def source_of(ctx: RequestContext, claimed: Source | None) -> Source:
    own = history.source_of(ctx)
    if claimed is None or claimed is own:
        return own
    if ctx.principal.role in (Role.SYSTEM, Role.ADMIN) and claimed in _SYSTEM_SOURCES:
        return claimed
    raise Forbidden(f"a token with the role {ctx.principal.role} cannot give {claimed} as its source")
