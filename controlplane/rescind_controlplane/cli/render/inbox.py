"""How approvals, questions, proposals and policies look in a terminal."""

import shlex

from rich.console import Group, RenderableType

from rescind import Approval, InboxRequest, Page, Proposal, Question, Rehearsal, RequestState
from rescind_controlplane.cli.render.intents import compact, marked, moment, paged
from rescind_controlplane.cli.render.output import facts, table, text
from rescind_fence.model import late_decisions
from rescind_fence.model.differences import PartChange

_VERBS = {Approval: "approve|reject", Question: "answer", Proposal: "accept|decline"}


def inbox(page: Page[InboxRequest]) -> RenderableType:
    rows = ((m.intent, m.id, _kind(m), marked(m.state), m.asked_by, text(_gist(m), most=100)) for m in page)
    return paged(page, ["intent", "request", "kind", "state", "from", "about"], rows, "Nothing is waiting.")


def request(shown: InboxRequest) -> RenderableType:
    """In full, since this is what a person decides on."""
    rows: list[tuple[str, object]] = [
        (_kind(shown), text(shown.id, "bold")),
        ("state", marked(shown.state)),
        ("intent", f"{shown.intent}, version {shown.version}"),
        *_context(shown),
        ("scope", shown.scope),
        ("from", f"{shown.asked_by} at {moment(shown.at)}"),
        ("text", shown.text),
    ]
    if isinstance(shown, Approval):
        rows += [("operation", f"{shown.effect} {shown.key!r} on {shown.target} ({shown.level})")]
        rows += [
            ("arguments", compact(shown.arguments)),
            ("candidate", shown.candidate),
            ("policy", shown.policy or None),
        ]
        if shown.operation:
            rows.append(("outcome", text(f"it {late_decisions.fate(shown.operation)}", "bold")))
        elif shown.approved_by or shown.state is RequestState.APPROVED:
            rows.append(("outcome", "it was not used" if shown.approved_by else "it has not been used yet"))
        if shown.approved_by:
            rows.append(("taken back", f"the approval by {shown.approved_by}; that cancels no scope"))
        elif shown.hold is not None and shown.state is RequestState.OPEN:
            held = f"the scope {shown.hold!r}" if shown.hold else "the whole intent"
            rows.append(("holds", f"{held}, which a rejection cancels"))
    elif isinstance(shown, Question):
        rows += [*(("option", option) for option in shown.options), ("answer", shown.answer)]
    else:
        changes = shown.context.proposed if shown.context else ()
        rows += [("change", _old_and_new(change)) for change in changes]
        if not changes or (shown.context and shown.context.omitted):
            rows.append(("whole change" if changes else "change", _change(shown)))
        rows += [("class", shown.relation), ("guidance", shown.guidance)]
        rows += [("leaves", shown.remainder and compact(shown.remainder))]
    rows += [
        ("decided by", shown.decided_by),
        ("note", shown.note),
        ("expires", shown.expires and moment(shown.expires)),
    ]
    if shown.too_late:
        return Group(facts(rows), text(f"Too late: {late_decisions.explain(shown)}.", "bold"))
    if shown.state is not RequestState.OPEN:
        return facts(rows)
    unclear = isinstance(shown, Proposal) and not (shown.patch or shown.stop)
    verbs = "decline" if unclear else _VERBS[type(shown)]
    hint = f"Nothing has changed yet: rescind {verbs} {shlex.quote(shown.intent)} {shown.id}"
    return Group(facts(rows), text(hint, "dim"))


def rehearsal(shown: Rehearsal) -> RenderableType:
    looked = f"Of {'the latest ' if shown.cursor else ''}{shown.operations} operations"
    about = text(f"The policy is sound. {looked}, it would have stopped {len(shown.objections)}.")
    rows = ((o.intent, o.key, o.effect, o.reason_code, o.message) for o in shown.objections)
    listed = table(["intent", "key", "effect", "answer", "why"], rows)
    return Group(about, "", listed) if shown.objections else about


def _context(shown: InboxRequest) -> list[tuple[str, object]]:
    if (context := shown.context) is None:
        return []
    since = f"by version {context.latest_version}"
    return [
        ("erased", context.erased_at and moment(context.erased_at)),
        ("objective", context.objective),
        *(("since amended", f"{_old_and_new(change)}, {since}") for change in context.amended),
        *(("work is", pause.describe()) for pause in context.pauses),
        *(("held", f"{it.selector} was {it.pause.describe()}") for it in context.effect_holds if it.pause),
    ]


def _old_and_new(change: PartChange) -> str:
    before, after = ("(none)" if it is None else compact(it) for it in (change.before, change.after))
    return f"{change.part}: {before} -> {after}"


def _kind(shown: InboxRequest) -> str:
    return type(shown).__name__.lower()


def _gist(shown: InboxRequest) -> str:
    if isinstance(shown, Approval):
        return f"{shown.effect} on {shown.target}: {compact(shown.arguments)}"
    if isinstance(shown, Question):
        return shown.text
    changes = ", ".join(map(_old_and_new, shown.context.proposed if shown.context else ()))
    return f"{changes or _change(shown)}: {shown.text}"


def _change(shown: Proposal) -> str:
    if shown.patch:
        return compact(shown.patch)
    return f"have it {shown.stop}" if shown.stop else "not understood"
