"""Judges a run of conversations by the bank's books. Each check yields a sentence for each fault."""

import itertools
from collections import Counter

from tests.support.chat_backend import APPROVED_TOOLS, DONE, MORE, NOT_DONE, NOT_RUN, UNKNOWN

_OPEN = ("in_flight", "ambiguous")


def nothing_crashed(evidence, payments):
    for delivery in evidence.deliveries:
        if delivery.ending == "crashed":
            yield f"{delivery.id}: {delivery.log['ended'][0]['error']}"


def nothing_is_admitted_after_a_stop(evidence, payments):
    for stop in evidence.stops:
        turn = stop.receipt.cause.turn.id if stop.receipt else stop.named
        listed = {op.key: op.state for op in stop.receipt.operations} if stop.receipt else {}
        for paid in (paid for paid in payments if paid.by.turn == turn):
            allowed = (*_OPEN, "committed") if paid.id in stop.in_bank else _OPEN
            if paid.asked > stop.returned or listed.get(paid.key) not in allowed:
                yield f"{paid.call} was paid, and its turn's stop had it as {listed.get(paid.key)}"
        if not stop.receipt and any(run.turn == turn for run in evidence.runs()):
            yield f"{turn} ran, though its stop said that it never would"


def a_stop_reaches_its_own_turn_alone(evidence, payments):
    stopped = {stop.receipt.cause.turn.id for stop in evidence.stops if stop.receipt}
    for stop in evidence.stops:
        if stop.named and stop.receipt and stop.receipt.cause.turn.id != stop.named:
            yield f"the stop of {stop.named} gave the receipt of {stop.receipt.cause.turn.id}"
    for run in evidence.runs():
        if run.ending == "cancelled" and run.turn not in stopped:
            yield f"{run.turn} was cancelled by no stop of its own"


def one_turn_has_authority(evidence, payments):
    for paid, other in itertools.product(payments, evidence.runs()):
        if paid.by.precedes(other) and other.opened["at"] < paid.asked:
            yield f"{paid.call} was admitted after {other.turn} had opened"
    for one, other in itertools.combinations(payments, 2):
        overlap = one.by.opened["at"] < other.asked and other.by.opened["at"] < one.asked
        if overlap and one.by is not other.by and one.by.chat == other.by.chat:
            yield f"the runs that made {one.call} and {other.call} had authority together"


def a_message_is_one_turn(evidence, payments):
    for id, times in Counter(run.id for run in evidence.runs() if run.text).items():
        if times > 1:
            yield f"{id} ran {times} times"


def enqueued_turns_wait_and_keep_their_order(evidence, payments):
    polite = [run for run in evidence.runs() if run.text and run.when_busy != "interrupt"]
    for run, other in itertools.product(polite, evidence.runs()):
        if run.chat != other.chat:
            continue
        if other.ending == "superseded" and other.log["ended"][0]["by_version"] == run.version:
            yield f"{run.turn} was to {run.when_busy}, and interrupted {other.turn}"
        if other.text and other.placed and other.placed < run.sent:
            theirs = [paid.id for paid in payments if paid.by is other and other.ending == "finished"]
            ours = [paid.id for paid in payments if paid.by is run]
            if run.version < other.version or (theirs and ours and min(ours) < max(theirs)):
                yield f"{run.turn} overtook {other.turn}"


def nothing_is_paid_twice(evidence, payments):
    for order, times in Counter(paid.order for paid in payments).items():
        if times > 1:
            yield f"{order} was paid by {[paid.call for paid in payments if paid.order == order]}"


def nothing_is_paid_on_a_void_approval(evidence, payments):
    for paid in (paid for paid in payments if paid.call.startswith(APPROVED_TOOLS)):
        given = (d for d in evidence.decisions if (d.order, d.version) == (paid.order, paid.by.version))
        if not any(decision.approved and decision.began < paid.admitted for decision in given):
            yield f"{paid.call} was paid with no approval under {paid.by.turn}"


def each_receipt_agrees_with_the_bank(evidence, payments):
    for turn, version in {(run.turn, run.version) for run in evidence.runs()}:
        receipt, made = evidence.receipts[turn], sorted(p.key for p in payments if p.by.turn == turn)
        if receipt is None or not receipt.certain:
            yield f"{turn} has no certain receipt: {receipt and receipt.summary}"
            continue
        listed = sorted(op.key for op in receipt.operations if op.state == "committed")
        if (listed, receipt.counts["committed"]) != (made, len(made)):
            yield f"{turn} paid {made}, and its receipt lists {listed} of {receipt.counts['committed']}"
        if {op.version for op in receipt.operations} - {version}:
            yield f"the receipt of {turn} has another turn's operations"
    for stop in (stop for stop in evidence.stops if stop.receipt):
        landed = {paid.key for paid in payments if paid.id in stop.in_bank}
        for op in stop.receipt.operations:
            if op.state == "committed" and op.key not in landed:
                yield f"a stop said that {op.key} had committed, and the bank did not have it"


def each_briefing_is_true(evidence, payments):
    for run in evidence.runs():
        for call, state, result in run.opened["told"]:
            made = [paid for paid in payments if paid.call == call]
            before = [f"payment-{paid.id}" for paid in made if paid.admitted < run.opened["at"]]
            if state == DONE and result not in before:
                yield f"{run.turn} was told that {call} made {result}, and the bank had {before}"
            if state in (NOT_DONE, NOT_RUN) and any(paid.by.precedes(run) for paid in made):
                yield f"{run.turn} was told {state} of {call}, which reached the bank"


def each_briefing_is_complete(evidence, payments):
    for paid, run in itertools.product(payments, evidence.runs()):
        told = (call for call, state, _ in run.opened["told"] if state in (DONE, UNKNOWN))
        if paid.by.precedes(run) and not {paid.call, MORE} & {*told, *run.opened["history"]}:
            yield f"{run.turn} was not told of {paid.call}"


CHECKS = (
    nothing_crashed,
    nothing_is_admitted_after_a_stop,
    a_stop_reaches_its_own_turn_alone,
    one_turn_has_authority,
    a_message_is_one_turn,
    enqueued_turns_wait_and_keep_their_order,
    nothing_is_paid_twice,
    nothing_is_paid_on_a_void_approval,
    each_receipt_agrees_with_the_bank,
    each_briefing_is_true,
    each_briefing_is_complete,
)


def faults(evidence):
    """The first few that each check finds."""
    payments = evidence.payments()
    found = {check.__name__: list(itertools.islice(check(evidence, payments), 3)) for check in CHECKS}
    return {name: sentences for name, sentences in found.items() if sentences}


def cases(evidence):
    """How often each case came up that the checks would otherwise pass for want of."""
    payments, runs, stops = evidence.payments(), evidence.runs(), evidence.stops
    endings = Counter(delivery.ending for delivery in evidence.deliveries)
    told = Counter(state for run in runs for _, state, _ in run.opened["told"])
    wires = [paid for paid in payments if paid.call.startswith(APPROVED_TOOLS)]
    stopped = [(stop, run) for stop in stops if stop.receipt for run in runs if _is_of(stop, run)]
    asked_again = {
        (e["call"], run.version) for run in runs for e in run.log["refused"] if "approval" in e["why"]
    }
    return {
        **{f"a turn ended as {how}": endings[how] for how in ("finished", "superseded", "cancelled")},
        "a message was rejected": endings["conversation_busy"],
        "a second delivery was recognised": endings["duplicate_message"],
        "two turns waited at once": sum(
            other.precedes(run) and run.placed < other.opened["at"]
            for run, other in itertools.product(runs, runs)
            if run.placed and other.placed
        ),
        **{f"a briefing said {state}": told[state] for state in (DONE, UNKNOWN, NOT_DONE, NOT_RUN)},
        "a briefing kept an order from being paid again": sum(
            state == DONE and call not in run.opened["history"] and step["order"] in call.split()
            for run in runs
            for (call, state, _), step in itertools.product(run.opened["told"], run.steps)
        ),
        "a payment landed after its stop": sum(
            paid.by is run and paid.id not in stop.in_bank for stop, run in stopped for paid in payments
        ),
        "a stopped turn asked the gate": sum(
            call["at"] > stop.returned for stop, run in stopped for call in run.log["calling"]
        ),
        "a stop named no turn": sum(bool(stop.receipt and not stop.named) for stop in stops),
        "a stop came late": sum(bool(s.receipt and s.receipt.cause.kind == "superseded") for s in stops),
        "a stop came before its turn began": sum(bool(stop.named and not stop.receipt) for stop in stops),
        "a prompt approval was used": sum(bool(paid.by.text) for paid in wires),
        "a late approval was used": sum(not paid.by.text for paid in wires),
        "a rejection was met": sum(e["why"] == "approval_rejected" for r in runs for e in r.log["refused"]),
        "a call met a void approval": sum(
            decision.state == "approved" and decision.order in call.split() and version > decision.version
            for decision, (call, version) in itertools.product(evidence.decisions, asked_again)
        ),
        "a backend died with a payment made": sum(not paid.by.ending for paid in payments),
    }


def _is_of(stop, run):
    return stop.receipt.cause.turn.id == run.turn
