"""How two playings differ, and where a receipt disagrees with the target."""

import difflib
from collections import Counter
from itertools import zip_longest

from tests.integrations.differential.conversations import MISTAKES

_LINES = 6
_WORDED = "failed before writing", "failed after writing", "retry after writing"


def differences(bare, other):
    """Only the first request that differs, since the rest follows from it."""
    found = []
    for (step, wanted), (at, got) in zip_longest(bare.seen, other.seen, fillvalue=("none", [])):
        if step != at:
            found += [f"The bare model went on to step {step}, and the other to {at}."]
        elif wanted != got:
            found += [f"The model, at step {step}:", *_diff(wanted, got)]
        if found:
            break
    endings = [
        [f"{step}: {lines[0]}" for step, lines in p.seen if step.endswith("end")] for p in (bare, other)
    ]
    if endings[0] != endings[1]:
        found += ["The turns:", *_diff(*endings)]
    if bare.rows != other.rows:
        found += ["The target:", *_diff(*([str(tuple(row)) for row in p.rows] for p in (bare, other)))]
    return found


def _diff(wanted, got):
    lines = [line for line in difflib.unified_diff(wanted, got, n=0) if line[:2] not in ("--", "++", "@@")]
    return [f"  {'bare ' if line[0] == '-' else 'other'} {line[1:]}" for line in lines[:_LINES]]


async def receipt_faults(owner, conversation, fenced, *, over_mcp):
    """Cancels the intent, and holds its receipt against what the target was told."""
    receipt = await owner.cancel(fenced.intent, wait=5)
    listed, cursor = list(receipt.operations), receipt.cursor
    while cursor:
        page = await owner.operations(fenced.intent, epoch=receipt.cause.epoch, cursor=cursor)
        listed, cursor = [*listed, *page], page.cursor

    rows = [row for row in fenced.rows if row.gated]
    returned = Counter(row.tool for row in rows if row.event == "returned")
    committed = Counter(op.effect for op in listed if op.state == "committed")
    failed = [op for op in listed if op.failed]
    # A retry or a pause that came before any write may be listed as failed, or as nothing at all.
    raised = [row for row in rows if row.event != "returned"]
    errors = [row for row in raised if row.event.startswith("failed") or "after" in row.event]
    calls = [call for turn in conversation.turns for step in turn.steps for call in step]
    # Only the server validates a call, so an invalid one may have passed the gate.
    mistakes = [call for call in calls if over_mcp and call.does in MISTAKES]
    least, most = Counter(row.tool for row in errors), Counter(each.tool for each in raised + mistakes)
    failures = Counter(op.effect for op in failed)
    # An MCP server keeps the text of a crash to itself.
    worded = [row for row in errors if row.event in _WORDED and not (over_mcp and row.tool == "purge")]
    reasons = {f"{row.item} is taken at {row.step}" for row in worded}
    untold = sorted(reason for reason in reasons if not any(reason in op.detail for op in failed))
    wrong = {
        f"is not settled: {receipt.outcome}": not receipt.settled,
        f"asks for a person {receipt.needs_person} times": receipt.needs_person,
        f"lists as committed {committed}, and the target has {returned}": committed != returned,
        f"counts {receipt.counts}": receipt.counts.get("committed", 0) != committed.total(),
        f"lists as failed {failures}, not from {least} to {most}": not least <= failures <= most,
        f"counts {receipt.failed} as failed and lists {len(failed)}": receipt.failed != len(failed),
        f"leaves out the errors {untold[:3]}": untold,
        "is certain, though a tool failed": receipt.certain and errors,
        "is not certain, though no tool failed": not receipt.certain and not most,
    }
    return [f"The receipt {fault}" for fault, holds in wrong.items() if holds]
