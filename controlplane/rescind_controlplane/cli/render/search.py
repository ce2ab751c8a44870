"""How the results of a search look in a terminal."""

from rich.console import Group, RenderableType

from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import table, text
from rescind_fence.model.operation_search import SearchPage, SearchResult
from rescind_fence.wire import Page


def results(page: SearchPage, *, continued: bool) -> RenderableType:
    gaps = _gaps(page)
    if page.members == 0:
        found: RenderableType = text("No intent is in that group: check the spelling.", "bold")
    elif not page.items:
        where = " among those that could be searched" if gaps or page.damaged else ""
        found = text(f"No {'more ' * continued}operations{where}.")
    elif page[0].matches:
        found = table(["admitted", "intent", "key", "effect", "target", "state", "matched"], map(_row, page))
    else:
        found = intents.found_operations(Page([*page]))
    return Group(
        found, *(text(f"Not searched: {gap}.", "yellow") for gap in gaps), *intents.more(page.cursor)
    )


def _row(op: SearchResult) -> tuple[object, ...]:
    matched = text(", ".join(f"{m.path}={intents.compact(m.value)}" for m in op.matches), most=120)
    state = intents.state_of(op) + text(
        f" (would have been refused: {op.would_refuse})" * bool(op.would_refuse)
    )
    return intents.moment(op.admitted_at), op.intent, op.key, op.effect, op.target, state, matched


def _gaps(page: SearchPage) -> list[str]:
    left = page.unsearched
    counted = (
        (left.erased, "{} whose arguments were erased"),
        (left.forbidden, "{} whose arguments this token may not read"),
        (left.abridged, "the parts of {} that were too large to store, or were not JSON"),
    )
    gaps = [words.format(f"{n} operation{'s' * (n != 1)}") for n, words in counted if n]
    return gaps + ["any intent that has been archived"] * left.archived
