"""A replay and an explanation, as the terminal shows them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Group, RenderableType

from rescind_controlplane.cli.render.intents import NOT_FENCED, status_of
from rescind_controlplane.cli.render.output import facts, table, text
from rescind_fence.forensics import model
from rescind_fence.forensics.sentences import moment, stop_words
from rescind_fence.model.operations import OPEN_STATES

T = TypeVar("T")
Row = dict[str, object]

_ROWS = 100
_WHOLE = "(all)"


def explanation(found: model.Explanation) -> RenderableType:
    outcome, *rest = found.sentences
    return Group(text(outcome, "bold"), *map(text, rest))


def replay(found: model.Replay) -> RenderableType:
    passed_over = ", ".join(
        f"{count} of the unknown kind {kind!r}" for kind, count in found.unknown_kinds.items()
    )
    status = status_of(found.status, (fence.hold for fence in found.fences if fence.hold)).plain
    heading = [
        ("intent", found.intent),
        ("after", f"event {found.sequence} ({found.kind}), at {moment(found.at)}"),
        ("version", found.version.version),
        ("objective", text(found.version.objective, most=200)),
        ("epoch", found.epoch),
        ("status", f"{status}, unless {found.unless}" if found.unless else status),
        ("mode", NOT_FENCED if found.version.observe_only else None),
        ("outside the gate", ", ".join(dict.fromkeys(name for run in found.runs for name in run.unfenced))),
        ("skipped", passed_over),
    ]
    return Group(
        facts(heading),
        *_section("Fences", found.fences, _fence, lambda fence: fence.hold is not None),
        *_section("Revocations", found.stops, _stop, lambda stop: stop.reconciliation != "finished"),
        *_section("Runs", found.runs, _run, lambda run: run.state != "ended"),
        *_section("Operations", found.operations, _operation, _unsettled),
        *_section("Requests", found.requests, _request, lambda request: request.state == "open"),
    )


def _section(
    title: str, items: Sequence[T], row: Callable[[T], Row], is_open: Callable[[T], bool]
) -> Iterator[RenderableType]:
    """Render one table. If there are too many rows, prefer those that are still open, then the latest."""
    if not items:
        return
    chosen = sorted(range(len(items)), key=lambda n: (is_open(items[n]), n))[-_ROWS:]
    rows = [row(items[n]) for n in sorted(chosen)]
    part = f" ({len(rows)} of {len(items)}; --json has them all)" if len(rows) < len(items) else ""
    yield text("")
    yield text(title + part, "bold")
    yield table(list(rows[0]), (list(each.values()) for each in rows))


def _fence(fence: model.ScopeFence) -> Row:
    return {
        "scope": fence.scope or _WHOLE,
        "lowest version": fence.min_version or None,
        "lowest epoch": fence.min_epoch or None,
        "hold": fence.hold and f"{'idle' if fence.hold.idle else fence.hold.kind} (epoch {fence.hold.epoch})",
    }


def _stop(stop: model.Stop) -> Row:
    made = stop.revocation
    return {
        "epoch": made.epoch,
        "event": stop.sequence,
        "kind": stop_words(made),
        "issued": moment(made.at),
        "by": made.actor,
        "reason": text(made.reason, most=60),
        "reconciliation": stop.reconciliation,
    }


def _run(run: model.RunTrace) -> Row:
    return {
        "run": run.id[:8],
        "worker": run.actor,
        "task": run.task,
        "scope": run.scope or _WHOLE,
        "version": run.version,
        "epoch": run.epoch,
        "state": f"{run.state} ({run.ending})" if run.ending else run.state,
        "reported learning of": "; ".join(
            f"{heard.epoch or 'a group stop'} by {heard.via} at {moment(heard.learned_at)}"
            for heard in run.learned
        ),
        "no report of": ", ".join(map(str, run.unreported)),
    }


def _unsettled(operation: model.OperationTrace) -> bool:
    return operation.needs_person or (operation.state in OPEN_STATES and not operation.failed)


def _operation(operation: model.OperationTrace) -> Row:
    refusals = [passage.reason_code for passage in operation.passages if passage.reason_code]
    state = "failed" if operation.failed else operation.state or "never admitted"
    waived = dict.fromkeys(passage.would_refuse for passage in operation.passages if passage.would_refuse)
    notes = [f"{len(refusals)}, last {refusals[-1]}"] if refusals else []
    notes += [f"would have been refused: {', '.join(waived)}"] if waived else []
    return {
        "key": operation.key,
        "effect": operation.effect,
        "state": state + ", needs a person" * operation.needs_person,
        "attempts": "; ".join(
            f"{a.number}: v{a.admitted.version} {'failed' if a.failed else a.state}"
            + (f" ({a.evidence})" if a.evidence else "")
            for a in operation.attempts
        ),
        "refusals": "; ".join(notes),
    }


def _request(request: model.RequestTrace) -> Row:
    counted = [verdict for verdict in request.verdicts if not verdict.late]
    return {
        "request": request.id,
        "kind": request.kind,
        "version": request.version,
        "state": request.state,
        "about": text(request.key or request.text, most=60),
        "last decision": f"{counted[-1].state} by {counted[-1].actor}" if counted else None,
    }
