"""From what a stop left behind to its receipt and the intent's status, as the manual's guarantees have it."""

import itertools
from collections import Counter

import pytest

from rescind_fence.model.cleanups import CleanupCounts
from rescind_fence.model.operations import EffectSpec, Reversibility
from rescind_fence.records import ledger
from rescind_fence.records.ledger import Bucket
from rescind_fence.records.receipts import Stage, Tally
from rescind_fence.records.runs import RunState
from rescind_fence.rules import receipts
from rescind_fence.wire import Page
from tests.unit.snapshots import attempt, revocation, table

REVERSIBLE = EffectSpec("draft", reversibility=Reversibility.REVERSIBLE)
OPERATIONS = {
    "in_flight": attempt("in_flight"),
    "ambiguous": attempt("ambiguous"),
    "uncheckable": attempt("ambiguous", needs_person=True),
    "failed_call": attempt("ambiguous", failed=True),
    "partial": attempt("partial"),
    "committed": attempt("committed"),
    "committed_twice": attempt("committed", needs_person=True),
    "committed_reversible": attempt("committed", effect=REVERSIBLE),
    "compensated": attempt("compensated"),
    "compensated_reversible": attempt("compensated", effect=REVERSIBLE),
    "not_found": attempt("not_found"),
    "not_committed": attempt("not_committed"),
}


def tally(facts):
    """Each word is one operation, one run (`run_blocked`), one clean-up, or a fact about the stop."""
    words = Counter(facts.split())
    operations = dict.fromkeys(Bucket, 0)
    for name, made in OPERATIONS.items():
        operations[ledger.bucket(made)] += words.pop(name, 0)
    stages = [stage for stage in Stage if words.pop(f"reconciler_{stage}", 0)]
    found = Tally(
        operations,
        {state: words.pop(f"run_{state}", 0) for state in RunState},
        stages[0] if stages else None,
        incomplete=bool(words.pop("incomplete", 0)),
        unfenced=("shell",) * words.pop("unfenced", 0),
        cleanups=CleanupCounts(
            pending=words.pop("cleanup_pending", 0), failed=words.pop("cleanup_failed", 0)
        ),
    )
    assert not words
    return found


def receipt(facts, kind="cancelled"):
    return receipts.receipt("order-1", revocation(kind), tally(facts), Page([]))


NOTHING = "cancelled_before_execution"
PERSON = "reconciliation_required"
PENDING = "cancellation_pending_external_confirmation"

# The facts, then the outcome, `settled`, `certain` and `needs_person`.
RECEIPTS = {
    "nothing was admitted": ("", NOTHING, True, True, 0),
    "an operation certainly failed": ("not_committed", NOTHING, True, True, 0),
    "an operation is partial": ("partial", PERSON, False, False, 1),
    "an operation committed twice": ("committed_twice", PERSON, False, False, 1),
    "two operations cannot be checked": ("uncheckable uncheckable", PERSON, False, False, 2),
    "an operation is in flight": ("in_flight", PENDING, False, False, 0),
    "an operation is being checked": ("ambiguous", PENDING, False, False, 0),
    "an operation committed": ("committed", "committed_before_cancel", True, True, 0),
    "a refund is not a rollback": ("compensated", "committed_before_cancel", True, True, 0),
    "only reversible work committed": ("committed_reversible", "cancelled_after_partial_work", True, True, 0),
    "reversible work was undone": ("compensated_reversible", "cancelled_after_partial_work", True, True, 0),
    "an operation was merely not found": ("not_found", "no_effect_found", True, False, 0),
    "a tool call failed": ("failed_call", "no_effect_found", True, False, 0),
    "the work had an unfenced ability": ("unfenced", "no_effect_found", True, False, 0),
    "the store lost data": ("incomplete", "no_effect_found", True, False, 0),
    "a commit does not hide a doubt": ("committed failed_call", "committed_before_cancel", True, False, 0),
    "a run is still stopping": ("run_running", NOTHING, True, True, 0),
    "a run was lost with its lease": ("run_lost", NOTHING, True, True, 0),
    "a run is past its stop window": ("run_blocked", "cancellation_blocked", True, True, 0),
    "clean-ups do not count": ("cleanup_pending cleanup_failed", NOTHING, True, True, 0),
}

STATUSES = {
    "nothing is left": ("", "cancelled"),
    "what committed is settled": ("committed compensated not_committed", "cancelled"),
    "doubt holds nothing back": ("not_found failed_call unfenced incomplete", "cancelled"),
    "no run is live": ("run_ended run_lost", "cancelled"),
    "a run is live": ("run_running", "cancel_requested"),
    "a run is past its stop window": ("run_blocked", "cancel_requested"),
    "an operation is in flight": ("in_flight", "cancel_requested"),
    "a clean-up is still to do": ("cleanup_pending", "cancel_requested"),
    "the reconciler has begun": ("ambiguous reconciler_started", "cancelling"),
    "a run outlasts the reconciler": ("run_running reconciler_finished", "cancelling"),
    "an operation cannot be checked": ("uncheckable in_flight", "reconciliation_required"),
    "an operation committed twice": ("committed_twice", "reconciliation_required"),
    "an effect is half applied": ("partial uncheckable run_running", "partially_committed"),
}

# The manual's table of outcomes. The first row with any of its facts is the outcome.
OUTCOMES = {
    PERSON: {"partial", "committed_twice", "uncheckable"},
    PENDING: {"in_flight", "ambiguous"},
    "cancellation_blocked": {"run_blocked"},
    "committed_before_cancel": {"committed", "compensated"},
    "cancelled_after_partial_work": {"committed_reversible", "compensated_reversible"},
    "no_effect_found": {"not_found", "failed_call", "unfenced", "incomplete"},
}


@pytest.mark.parametrize(("facts", "outcome", "settled", "certain", "needs_person"), **table(RECEIPTS))
def test_the_receipt_of_a_cancel(facts, outcome, settled, certain, needs_person):
    found = receipt(facts)
    assert (found.outcome, found.settled, found.certain) == (outcome, settled, certain)
    assert (found.needs_person, found.fenced) == (needs_person, True)


@pytest.mark.parametrize(
    ("kind", "outcome"), [("superseded", "superseded"), ("paused", NOTHING), ("completed", NOTHING)]
)
def test_the_outcome_of_another_stop_when_nothing_committed(kind, outcome):
    assert receipt("not_committed", kind).outcome == outcome


@pytest.mark.parametrize(("facts", "status"), **table(STATUSES))
def test_the_status_of_a_cancelled_intent(facts, status):
    assert receipts.cancelled_status(tally(facts)) == status


RECONCILED = {
    "the reconciler is at work": ("reconciler_started", False),
    "it has finished": ("reconciler_finished", True),
    "it has an operation to check": ("reconciler_finished ambiguous", False),
    "what is left is for a person": ("reconciler_finished uncheckable", True),
}


@pytest.mark.parametrize(("facts", "reconciled"), **table(RECONCILED))
def test_whether_a_receipt_is_reconciled(facts, reconciled):
    assert receipt(facts).reconciled == reconciled


def test_a_receipt_shows_what_it_was_derived_from():
    found = receipt(
        "failed_call ambiguous committed committed_reversible unfenced incomplete run_ended run_lost"
    )
    assert {state: count for state, count in found.counts.items() if count} == {
        "ambiguous": 2,
        "committed": 2,
    }
    assert (found.failed, found.unfenced, found.incomplete) == (1, ("shell",), True)
    assert (found.runs.total, found.runs.stopped, found.runs.lost) == (2, 1, 1)


def test_every_bucket_has_an_example():
    assert {ledger.bucket(made) for made in OPERATIONS.values()} == set(Bucket)


@pytest.mark.parametrize(("kind", "otherwise"), [("cancelled", NOTHING), ("superseded", "superseded")])
def test_no_mix_of_up_to_four_facts_is_certain_while_anything_is_open_or_in_doubt(kind, otherwise):
    facts = [*OPERATIONS, "unfenced", "incomplete", "run_running", "run_blocked"]
    for mix in (set(mix) for size in range(5) for mix in itertools.combinations(facts, size)):
        found = receipt(" ".join(mix), kind)
        unsettled = mix & (OUTCOMES[PERSON] | OUTCOMES[PENDING])
        assert found.settled == (not unsettled), mix
        assert found.certain == (not unsettled and not mix & OUTCOMES["no_effect_found"]), mix
        assert found.needs_person == len(mix & OUTCOMES[PERSON]), mix
        assert found.outcome == next((name for name, fit in OUTCOMES.items() if mix & fit), otherwise), mix
