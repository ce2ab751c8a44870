"""How groups and their receipts look in a terminal."""

from rich.console import Group, RenderableType

import rescind
from rescind_controlplane.cli.render.intents import flags, marked, moment, outside, paged
from rescind_controlplane.cli.render.output import facts, table, text
from rescind_fence.model.groups import GroupEntry
from rescind_fence.model.receipts import CLEAN, MemberOutcome

_EFFECTS = rescind.State.COMMITTED, rescind.State.PARTIAL, rescind.State.COMPENSATED


def status(shown: rescind.GroupStatus) -> RenderableType:
    fence, stop, tenant = shown.fence, shown.fence.last_stop, shown.tenant
    progress = (
        f"all that it found are fenced unless observe-only, and the reconciler has reached {shown.reached}"
    )
    pauses = [each.pause.describe() for each in (fence, tenant) if each and each.paused and each.pause]
    above = tenant.cancel if tenant else None
    rows = [
        ("about", text(fence.selector, "bold")),
        ("intents", shown.intents or "0 (check the spelling)"),
        ("paused", f"yes: {'; '.join(pauses)}" if pauses else "no"),
        ("last stop", stop and f"{stop.describe()}; {progress}"),
        ("tenant's stop", above and f"any intent that it had then was {above.describe()}"),
    ]
    changes = ((e.generation, moment(e.at), e.action, e.actor, e.reason) for e in shown.history)
    if not shown.history:
        return facts(rows)
    return Group(facts(rows), "", table(["#", "time", "change", "actor", "reason"], changes))


def receipt(shown: rescind.GroupReceipt) -> RenderableType:
    state = flags(fenced=not shown.observed, settled=shown.settled, certain=shown.certain)
    damaged = (("damaged", id) for id in shown.damaged)
    lifted = shown.resumed_since and f"the pause at {moment(shown.cause.at)}, which has been lifted"
    rows = [
        ("summary", shown.summary),
        ("reason", shown.cause.reason),
        ("up to", lifted or ""),
        ("state", state),
    ]
    parts: list[RenderableType] = [facts([*rows, *outside(shown.unfenced), *damaged])]
    if shown.outcomes:
        counts = ((marked(o), shown.outcomes[o]) for o in rescind.Outcome if o in shown.outcomes)
        parts += ["", table(["outcome", "intents"], counts)]
    if shown.notable:
        parts += ["", table(["intent", "outcome"], ((id, marked(outcome)) for id, outcome in shown.notable))]
    if left := sum(n for outcome, n in shown.outcomes.items() if outcome not in CLEAN) - len(shown.notable):
        parts.append(
            text(f"And {left} more. `rescind group outcomes` and `group export` give them all.", "dim")
        )
    return Group(*parts)


def outcomes(page: rescind.OutcomePage) -> RenderableType:
    def cells(member: MemberOutcome) -> tuple[object, ...]:
        stop = f"{member.stop} by {member.actor} at {moment(member.at)}"
        stop += ", reopened since" * member.reopened_since + ", resumed since" * member.resumed_since
        stop += ", NOT FENCED" * (not member.fenced)
        return member.intent, marked(member.outcome), sum(member.counts[state] for state in _EFFECTS), stop

    headings = ["intent", "outcome", "took effect", "stop"]
    if not page.archived:
        return paged(page, headings, map(cells, page), "No intent matches.")
    left_out = f"This leaves out what was done in {page.archived} archived intent{'s' * (page.archived > 1)}."
    return Group(text(left_out, "bold"), paged(page, headings, map(cells, page), "No other intent matches."))


def listing(page: rescind.Page[GroupEntry], tenant: rescind.GroupFence) -> RenderableType:
    def cells(group: GroupEntry) -> tuple[object, ...]:
        fence = group.fence
        return group.name, group.intents, _made(fence.pause if fence.paused else None), _made(fence.cancel)

    notes = {"is paused": tenant.pause if tenant.paused else None, "was last cancelled": tenant.cancel}
    return Group(
        *(text(f"The whole tenant {what}: {_made(stop)}.", "bold") for what, stop in notes.items() if stop),
        paged(page, ["group", "intents", "paused", "last cancelled"], map(cells, page), "No group matches."),
    )


def _made(stop: rescind.Revocation | None) -> str:
    return f"{moment(stop.at)} by {stop.actor}" if stop else ""
