"""What each entry makes of the note that it is about."""

from datetime import UTC, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits, scopes, timestamps
from rescind_fence.errors import Forbidden, Invalid, NotFound
from rescind_fence.model import notes as model
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.history import EventKind, Source
from rescind_fence.model.intents import Version
from rescind_fence.records import artifacts, history
from rescind_fence.records import notes as records
from rescind_fence.transactions import IntentKeys, RequestContext, Stored, Txn

_CHANGES_KEPT = 20
VERSIONED = "v-"


class Authorship(NamedTuple):
    """Who is writing, where and when."""

    ctx: RequestContext
    where: history.Position
    now: int

    def signed(self, id: str) -> dict[str, Any]:
        who = {"actor": self.ctx.actor, "source": history.source_of(self.ctx)}
        where = {"version": self.where.version, "scope": self.where.scope}
        return {"id": id, "at": timestamps.to_date(self.now), **where, **who}


def address(ctx: RequestContext, scope: str, entry: model.Entry) -> tuple[model.Ledger, str]:
    """A retried task says the same things again, and they go to the same place."""
    match entry:
        case model.Constrain():
            same = history.source_of(ctx), scope, entry.text, entry.withholds
            return model.Ledger.CONSTRAINTS, limits.digest(*same)[:12]
        case model.Lift():
            return model.Ledger.CONSTRAINTS, entry.id
        case model.Observe():
            return model.Ledger.STATE, entry.state.resource
        case model.Choose():
            return model.Ledger.DECISIONS, limits.digest(scope, entry)[:12]
        case model.SetPlan() | model.MarkStep():
            return model.Ledger.PLANS, plan_id(scope)
        case model.Look():
            return model.Ledger.WAITS, entry.job


def plan_id(scope: str) -> str:
    return limits.digest(scope)[:12]


def written(author: Authorship, id: str, before: Any, entry: model.Entry) -> model.Note:
    signed = author.signed(id)
    match entry:
        case model.Constrain():
            if entry.until and entry.until <= signed["at"]:
                raise Invalid("until has passed")
            until = entry.until and entry.until.astimezone(UTC)
            return model.Constraint(**signed, text=entry.text, until=until, withholds=entry.withholds)
        case model.Lift():
            return _lifted(author, id, before)
        case model.Observe():
            return observed(author, before, entry.state)
        case model.Choose():
            return before or model.Choice(
                **signed, text=entry.text, reason=entry.reason, abandoned=entry.abandoned
            )
        case model.SetPlan():
            return model.Plan(**signed, steps=_planned(author, before, entry))
        case model.MarkStep():
            return model.Plan(**signed, steps=_marked(author, before, entry))
        case model.Look():
            return (
                before if before and before.state is model.WaitState.DONE else _looked(signed, before, entry)
            )


def observed(
    author: Authorship, before: model.Resource | None, state: StateRef, changed_by: str | None = None
) -> model.Resource:
    if before and before.current == state.reference and changed_by is None:
        return before
    seen = before or model.Resource(**author.signed(state.resource), found=state.reference, current="")
    seen = replace(seen, **author.signed(state.resource), current=state.reference)
    if changed_by is None:
        return seen
    return replace(seen, changed_by=(*seen.changed_by, changed_by)[-_CHANGES_KEPT:], left=state.reference)


def record(
    keys: IntentKeys,
    author: Authorship,
    stored: Stored[Any] | None,
    after: model.Note,
    reason: str = "",
    **named: Any,
) -> Txn:
    before = stored.record if stored else None
    if after == before:
        return Txn()
    txn = records.save(keys, stored, after)
    if isinstance(after, model.Resource) and (before is None or before.current != after.current):
        txn.write(artifacts.invalidate(keys))
    details = _details(before, after)
    if details is not None:
        what: dict[str, Any] = {"ledger": records.ledger_of(after).name.lower(), "note": after.id}
        ctx, where, now = author
        txn.write(history.append(keys, ctx, now, EventKind.NOTED, where, reason, **what, **named, **details))
    return txn


def versioned(text: str, made_by: Version) -> model.Constraint:
    """One of a version's own constraints, as the ledger shows it."""
    who: dict[str, Any] = {
        name: getattr(made_by, name) for name in ("version", "scope", "actor", "source", "at")
    }
    return model.Constraint(id=VERSIONED + limits.digest(text)[:10], text=text, versioned=True, **who)


def _lifted(author: Authorship, id: str, before: model.Constraint | None) -> model.Constraint:
    if id.startswith(VERSIONED):
        raise Forbidden("that constraint is part of the version; an owner removes it with `amend`")
    if before is None:
        raise NotFound(f"there is no constraint with the id {id!r}")
    own = before.source == Source.WORKER and scopes.covers(author.where.scope, before.scope)
    if history.source_of(author.ctx) is Source.WORKER and not own:
        raise Forbidden(
            f"{before.actor!r} set that constraint; a worker lifts those of workers in its own scope"
        )
    return replace(before, lifted_by=before.lifted_by or author.ctx.actor)


def _planned(
    author: Authorship, before: model.Plan | None, entry: model.SetPlan
) -> tuple[model.PlanStep, ...]:
    """A step that is planned again under a new version is pending again, until it is found to be kept."""
    old, version = {step.name: step for step in before.steps} if before else {}, author.where.version
    same = before is not None and before.version == version
    why = limits.clip(entry.reason) or (
        "the plan was revised" if same else f"version {version} was planned afresh"
    )
    dropped = [
        step
        if step.state in (model.StepState.COMPLETED, model.StepState.REPLACED)
        else replace(step, state=model.StepState.REPLACED, why=why, reached=step.state)
        for step in old.values()
        if step.name not in entry.steps
    ]
    going_on = {
        name: step for name, step in old.items() if same and step.state is not model.StepState.REPLACED
    }
    wanted = (going_on.get(name) or model.PlanStep(name, author.where.scope) for name in entry.steps)
    return *dropped[-limits.PLAN_STEPS :], *wanted


def _marked(
    author: Authorship, before: model.Plan | None, entry: model.MarkStep
) -> tuple[model.PlanStep, ...]:
    if (
        before is None
        or before.version != author.where.version
        or all(s.name != entry.name for s in before.steps)
    ):
        raise NotFound(
            f"this version's plan for this scope has no step {entry.name!r}; call `run.plan` first"
        )
    marked = model.PlanStep(entry.name, before.scope, entry.state, limits.clip(entry.why), entry.artifact)
    return tuple(marked if step.name == entry.name else step for step in before.steps)


def _looked(signed: dict[str, Any], before: model.Wait | None, look: model.Look) -> model.Wait:
    now, patience = signed["at"], timedelta(seconds=look.patience)
    value, changed_at = (before.value, before.changed_at) if before else (None, now)
    unseen_since = None
    if before and (before.unseen_since or before.next_look is None):
        # Time in which nobody saw the job is no evidence that it stood still.
        changed_at = now
    if look.failure:
        unseen_since = (before and before.next_look and before.unseen_since) or now
        state, over = model.WaitState.UNOBSERVABLE, now - unseen_since >= patience
    elif look.done or before is None or limits.digest(value) != limits.digest(look.value):
        state, over = model.WaitState.DONE if look.done else model.WaitState.PROGRESSING, look.done
        value, changed_at = look.value, now
    else:
        over = now - changed_at >= patience
        state = model.WaitState.STALLED if over else model.WaitState.UNCHANGED
    next_look = None if over else now + timedelta(seconds=look.every)
    times: dict[str, Any] = {"changed_at": changed_at, "unseen_since": unseen_since, "next_look": next_look}
    return model.Wait(**signed, **times, state=state, value=value, detail=look.failure)


def _details(before: Any, after: model.Note) -> dict[str, Any] | None:
    """What the history is told. None for a look that found nothing new."""
    match after:
        case model.Constraint():
            return {"text": after.text, "withholds": after.withholds, "lifted": after.lifted_by is not None}
        case model.Resource():
            return {"was": before and before.current, "current": after.current}
        case model.Choice():
            return {"text": after.text}
        case model.Plan():
            return {
                "steps": [f"{s.name}: {s.state}" for s in after.steps if not before or s not in before.steps]
            }
        case model.Wait():
            same = before and (before.state, not before.next_look) == (after.state, not after.next_look)
            return None if same else {"state": after.state}
