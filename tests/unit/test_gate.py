"""The gate's answer in each state: an admission, a recorded result, or a refusal and its reason code.

The rows follow the manual's guarantees and its list of refusals. `snapshots.py` has the request they vary.
"""

import itertools

import pytest

from rescind_fence.errors import Conflict, Forbidden
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.budgets import Pot
from rescind_fence.model.findings import Committed, CommittedUnrecorded
from rescind_fence.model.groups import GroupFence, Kind, Selector
from rescind_fence.model.intents import Level
from rescind_fence.model.notes import Constraint
from rescind_fence.model.operations import Binding, EffectSpec
from rescind_fence.model.refusals import ReasonCode
from rescind_fence.model.runs import Mandate, OpenRun
from rescind_fence.records import effect_holds, intents
from rescind_fence.records.artifacts import View
from rescind_fence.records.budgets import PotBalance
from rescind_fence.records.ledger import Record
from rescind_fence.records.policy import InForce
from rescind_fence.rules import gate, runs
from rescind_fence.rules.gate_conditions import CandidateCheck
from tests.unit.snapshots import (
    KEYS,
    NOW,
    SCOPE,
    WORKER,
    approval,
    at,
    attempt,
    decide,
    events,
    merged,
    operation,
    predecessor,
    revocation,
    saved,
    stop,
    stored,
    table,
    used,
    verdict,
    version,
)

IDEMPOTENT = EffectSpec("charge", idempotent=True)
DENY = {"rules": ["{effect: charge, then: deny}"]}
ASK = {"rules": ["{effect: charge, then: require_approval, lasts: 15m}"]}
VERIFY = {"rules": ["{effect: charge, then: require_verification, checks: [tests]}"]}
SHOP_ONLY = {"competence": ["{class: shop, effect: charge}"]}
PRICE = StateRef("price", "3")
MOVED = {"state": Binding(PRICE, StateRef("price", "4"))}
SCOPE_HELD = {"holds": [("a1", approval("open", key="deploy", hold=SCOPE))]}


def effect_hold(paused=True):
    fence = GroupFence(Selector(Kind.EFFECT, "charge"), 1, pause=revocation("paused"), paused=paused)
    return {"group_holds": [fence]}


def spent(amount, allowed=100):
    return {"balances": [PotBalance("", Pot.EXECUTION, allowed, amount)]}


def withholds(effect, **fields):
    note = {
        "id": "c1",
        "version": 1,
        "scope": "",
        "actor": "owner",
        "source": "user",
        "at": at(0),
        "text": "",
    }
    return {"holds": [("c1", Constraint(**note, withholds=(effect,), **fields))]}


def candidate(fault="", unverified=""):
    return {"candidate": CandidateCheck(View(version(), 1, 1, 0, 0), fault, unverified)}


def decided(state, **fields):
    return ASK | {"approval": stored(approval(state, **fields))}


def replaces(state):
    return {"replaces": ("old",), "replaced": [state and operation("old", state)]}


def failed_attempts(count):
    attempts = (attempt("not_committed", number=number + 1) for number in range(count))
    return {"operation": stored(Record("pay", tuple(attempts)))}


def resent(state="in_flight", **fields):
    """This same request was admitted before."""
    return used(state, ticket=WORKER.request, **fields)


AUTHORITY = {
    "nothing in the way": ({}, "admitted"),
    "the store has no such intent": ({"epoch": None}, "intent_missing"),
    "cancelled": (stop("cancelled"), "intent_cancelled"),
    "cancelled in a scope above": (stop("cancelled", "order"), "intent_cancelled"),
    "cancelled in a scope beneath the run where it now acts": (
        stop("cancelled", SCOPE) | {"scope": ""},
        "intent_cancelled",
    ),
    "cancelled and reopened": (stop("cancelled", lifted=True), "stale_version"),
    "superseded": (stop("superseded"), "stale_version"),
    "paused": (stop("paused"), "intent_paused"),
    "paused and resumed": (stop("paused", lifted=True), "stale_epoch"),
    "a run above a resumed scope never acts in it again": (
        stop("paused", SCOPE, lifted=True) | {"scope": ""},
        "stale_epoch",
    ),
    "deferred": (stop("deferred"), "intent_deferred"),
    "blocked": (stop("blocked"), "intent_blocked"),
    "completed": (stop("completed"), "intent_completed"),
    "conditionally complete": (stop("conditionally_complete"), "intent_ended"),
    "already satisfied": (stop("already_satisfied"), "intent_ended"),
    "unachievable": (stop("unachievable"), "intent_ended"),
    "the lease has expired": ({"lease": None}, "lease_lost"),
    "the process has a newer lease": ({"lease": "newer"}, "lease_lost"),
    "the run has ended": ({"binding": None}, "run_ended"),
    "the effect is at the ceiling": ({"ceiling": Level.CONSEQUENTIAL}, "admitted"),
    "the effect is above the ceiling": ({"ceiling": Level.BOUNDED}, "above_ceiling"),
    "the task was given the effect": ({"mandate": Mandate(effects=("charge",))}, "admitted"),
    "the task was given no effects": ({"mandate": Mandate(effects=())}, "not_delegated"),
    "a run performs a compensation": ({"effect": EffectSpec("charge.undo")}, "not_delegated"),
    "the effect is on hold": (effect_hold(), "held"),
    "the hold was released": (effect_hold(paused=False), "admitted"),
    "the budget has a little left": (spent(99), "admitted"),
    "the budget is spent": (spent(100), "budget_exhausted"),
    "the budget has no limit": (spent(100, allowed=None), "admitted"),
}

EARLIER_USE_OF_THE_KEY = {
    "committed": (used("committed"), "replayed"),
    "committed with other arguments": (used("committed", cents=450), "key_conflict"),
    "committed with another effect": (used("committed", effect=EffectSpec("refund")), "key_conflict"),
    "committed with other secrets": (used("committed", secrets="a") | {"secrets": "b"}, "key_conflict"),
    "in flight": (used("in_flight"), "operation_unresolved"),
    "in flight with other arguments": (used("in_flight", cents=450), "predecessor_unresolved"),
    "ambiguous": (used("ambiguous"), "operation_unresolved"),
    "ambiguous though idempotent": (used("ambiguous", effect=IDEMPOTENT), "operation_unresolved"),
    "partial": (used("partial"), "operation_unresolved"),
    "not found": (used("not_found"), "operation_unresolved"),
    "not found and idempotent": (used("not_found", effect=IDEMPOTENT), "admitted"),
    "not found by a trusted probe": (
        used("not_found", effect=EffectSpec("charge", trust_probe=True)),
        "admitted",
    ),
    "not found by a trusted probe with other arguments": (
        used("not_found", cents=450, effect=EffectSpec("charge", trust_probe=True)),
        "key_conflict",
    ),
    "not committed": (used("not_committed"), "admitted"),
    "not committed with other arguments": (used("not_committed", cents=450), "admitted"),
    "a failed call": (used("ambiguous", failed=True), "key_failed"),
    "compensated": (used("compensated"), "key_compensated"),
    "being undone": (
        {"operation": stored(Record("pay", (attempt("committed"),), undoing=True))},
        "key_compensated",
    ),
    "99 attempts": (failed_attempts(99), "admitted"),
    "100 attempts": (failed_attempts(100), "too_many_attempts"),
}

PREDECESSORS = {
    "in flight": (predecessor("in_flight"), "predecessor_unresolved"),
    "ambiguous": (predecessor("ambiguous"), "predecessor_unresolved"),
    "partial": (predecessor("partial"), "predecessor_unresolved"),
    "not found": (predecessor("not_found"), "predecessor_unresolved"),
    "not found by a trusted probe": (
        predecessor("not_found", effect=EffectSpec("charge", trust_probe=True)),
        "admitted",
    ),
    "not found while this retries a key that was not found": (
        predecessor("not_found") | used("not_found", effect=IDEMPOTENT),
        "admitted",
    ),
    "ambiguous while this retries a key that was not found": (
        predecessor("ambiguous") | used("not_found", effect=IDEMPOTENT),
        "predecessor_unresolved",
    ),
    "not yet flagged by the reconciler": (
        {"unflagged": [("old", operation("old", "in_flight"))]},
        "predecessor_unresolved",
    ),
    "committed": (predecessor("committed"), "predecessor_committed"),
    "committed and acknowledged": (predecessor("committed") | {"after": ("old",)}, "admitted"),
    "committed and another acknowledged": (
        predecessor("committed") | {"after": ("other",)},
        "predecessor_committed",
    ),
    "unresolved though acknowledged": (
        predecessor("ambiguous") | {"after": ("old",)},
        "predecessor_unresolved",
    ),
    "named and in flight": (replaces("in_flight"), "predecessor_unresolved"),
    "named and committed": (replaces("committed"), "predecessor_committed"),
    "named and not committed": (replaces("not_committed"), "admitted"),
    "named and never used": (replaces(None), "admitted"),
    "as many as one decision can look at": (
        merged(*[predecessor("committed")] * gate.VIEW, {"after": ("old",)}),
        "predecessor_unresolved",
    ),
}

CONDITIONS = {
    "the policy denies it": (DENY, "blocked_by_policy"),
    "the policy denies another effect": ({"rules": ["{effect: refund, then: deny}"]}, "admitted"),
    "a denial outweighs an allowance": (
        merged({"rules": ["{effect: charge, then: allow}"]}, DENY),
        "blocked_by_policy",
    ),
    "the worker is certified": (SHOP_ONLY | {"worker_class": "shop"}, "admitted"),
    "another class is certified": (SHOP_ONLY | {"worker_class": "intern"}, "not_certified"),
    "no class is certified": (
        {"competence": ["{class: shop, effect: refund}"]},
        "no_supported_execution_path",
    ),
    "it is for a person whoever else is certified": (
        merged(SHOP_ONLY, {"competence": ["{class: human, effect: charge}"], "worker_class": "shop"}),
        "human_required",
    ),
    "a constraint withholds it": (withholds("charge"), "withheld"),
    "a constraint withholds another effect": (withholds("refund"), "admitted"),
    "the constraint has expired": (withholds("charge", until=at(-1)), "admitted"),
    "as many constraints as one decision can look at": (
        merged(*[withholds("refund")] * effect_holds.VIEW),
        "held",
    ),
    "the state is as it was seen": ({"state": Binding(PRICE, PRICE)}, "admitted"),
    "the state has moved": (MOVED, "stale_state_reference"),
    "the state cannot be read": ({"state": Binding(PRICE, unreadable="timeout")}, "state_unreadable"),
    "the effect has no reader of state": ({"state": Binding(PRICE)}, "admitted"),
    "the candidate is out of date": (candidate(fault="replaced"), "candidate_invalid"),
    "checks are required and there is no candidate": (VERIFY, "verification_required"),
    "checks are required and have not passed": (VERIFY | candidate(unverified="no"), "verification_required"),
    "checks are required and have passed": (VERIFY | candidate(), "admitted"),
    "the policy asks for an approval": (ASK, "approval_required"),
    "the run asks for an approval": ({"hold": SCOPE}, "approval_required"),
    "a privileged effect always needs an approval": (
        {"effect": EffectSpec("charge", authority=Level.PRIVILEGED)},
        "approval_required",
    ),
    "the approval is undecided": (decided("open"), "approval_required"),
    "approved": (decided("approved"), "admitted"),
    "rejected": (decided("rejected"), "approval_rejected"),
    "the approval has expired": (decided("approved", expires=at(0)), "approval_required"),
    "the approval is older than the rule allows": (
        decided("approved", decided_at=at(-16 * 60)),
        "approval_required",
    ),
    "approved under another policy": (decided("approved", policy=2), "approval_required"),
    "approved with other arguments": (decided("approved", arguments={"cents": 450}), "approval_required"),
    "approved with other secrets": (decided("approved") | {"secrets": "other"}, "approval_required"),
    "the scope is held for another approval": (SCOPE_HELD, "held_for_approval"),
    "a clean-up does not wait for that": (SCOPE_HELD | {"mandate": Mandate(cleanup=True)}, "admitted"),
}

RESENDS = {
    "its answer was lost": (resent(), "admitted"),
    "cancelled since": (resent() | stop("cancelled"), "intent_cancelled"),
    "put on hold since": (resent() | effect_hold(), "held"),
    "denied since": (resent() | DENY, "blocked_by_policy"),
    "past its timeout": (resent(admitted_at=NOW - 60_000), "admission_lapsed"),
    "sealed since": (resent("not_committed"), "admission_lapsed"),
    "reported as not committed": (resent("not_committed", reported="absent"), "admission_lapsed"),
    "reported as committed": (resent("committed", reported="committed"), "replayed"),
}

# Where several apply, the first is given. Authority comes before the key, and what waits for a person comes
# last, so that nobody is asked about a call that would be refused anyway.
PRECEDENCE = {
    "intent_missing": {"epoch": None},
    "intent_cancelled": stop("cancelled"),
    "lease_lost": {"lease": None},
    "run_ended": {"binding": None},
    "not_delegated": {"mandate": Mandate(effects=())},
    "above_ceiling": {"ceiling": Level.BOUNDED},
    "key_conflict": used("committed", cents=450),
    "held": effect_hold(),
    "blocked_by_policy": DENY,
    "not_certified": SHOP_ONLY,
    "withheld": withholds("charge"),
    "stale_state_reference": MOVED,
    "candidate_invalid": candidate(fault="replaced"),
    "verification_required": VERIFY,
    "budget_exhausted": spent(100),
    "predecessor_unresolved": predecessor("ambiguous", key="older"),
    "predecessor_committed": predecessor("committed"),
    "approval_required": ASK,
    "held_for_approval": SCOPE_HELD,
}

# A run asks to open at version 1, on a worker with the label `eu`. A row has the stops on its path, and the
# labels that the version needs.
OPENING = {
    "nothing in the way": ([], (), "opened"),
    "the worker has the label": ([], ("eu",), "opened"),
    "the worker lacks a label": ([], ("eu", "gpu"), "replacement_requires_new_placement"),
    "cancelled": ([stop("cancelled")], (), "intent_cancelled"),
    "superseded": ([stop("superseded")], (), "stale_version"),
    "paused": ([stop("paused")], (), "intent_paused"),
    "paused and resumed": ([stop("paused", lifted=True)], (), "opened"),
    "a cancel is said before a pause": ([stop("paused"), stop("cancelled", "order")], (), "intent_cancelled"),
    "a new version is said before a pause": (
        [stop("paused"), stop("superseded", "order")],
        (),
        "stale_version",
    ),
    "a stop is said before a missing label": ([stop("paused")], ("gpu",), "intent_paused"),
}


def check(state, expected):
    plan = decide(state)
    assert verdict(plan) == expected
    if expected == "intent_missing":
        assert plan.txn is None
        return
    # Each decision is in the history, and only an admission adds an attempt to the ledger.
    assert (expected if expected in ("admitted", "replayed") else "refused") in events(plan.txn)
    earlier = state["operation"].record.attempts if "operation" in state else ()
    if expected == "admitted":
        *kept, new = saved(plan.txn).attempts
        assert tuple(kept) == earlier
        assert (new.state, new.number, plan.answer.attempt) == ("in_flight", len(kept) + 1, len(kept) + 1)
    else:
        assert (saved(plan.txn), plan.answer.attempt) == (None, 0)


@pytest.mark.parametrize(("state", "expected"), **table(AUTHORITY))
def test_the_runs_authority(state, expected):
    check(state, expected)


@pytest.mark.parametrize(("state", "expected"), **table(EARLIER_USE_OF_THE_KEY))
def test_a_key_that_was_used_before(state, expected):
    check(state, expected)


@pytest.mark.parametrize(("state", "expected"), **table(PREDECESSORS))
def test_a_predecessor(state, expected):
    check(state, expected)


@pytest.mark.parametrize(("state", "expected"), **table(CONDITIONS))
def test_policy_state_and_approval(state, expected):
    check(state, expected)


@pytest.mark.parametrize(("state", "expected"), **table(RESENDS))
def test_a_request_that_is_sent_again_makes_no_second_attempt(state, expected):
    plan = decide(state)
    assert verdict(plan) == expected
    assert plan.txn is None or saved(plan.txn) is None


@pytest.mark.parametrize("first", PRECEDENCE)
def test_a_reason_is_given_before_each_that_follows_it(first):
    later = itertools.dropwhile(lambda code: code != first, PRECEDENCE)
    given = {code: verdict(decide(PRECEDENCE[code], PRECEDENCE[first])) for code in later}
    assert given == dict.fromkeys(given, first)


@pytest.mark.parametrize("code", [code for code in PRECEDENCE if code != "key_conflict"])
def test_a_recorded_result_needs_authority_and_nothing_else(code):
    about_authority = list(PRECEDENCE).index(code) < list(PRECEDENCE).index("key_conflict")
    assert verdict(decide(used("committed"), PRECEDENCE[code])) == (code if about_authority else "replayed")


def test_a_replay_gives_the_result_or_says_that_it_was_not_kept():
    assert decide(used("committed"), {"result": ("ch_1",)}).answer.recorded == Committed("ch_1")
    assert decide(used("committed", detail="too large")).answer.recorded == CommittedUnrecorded("too large")


NEXT_ACTIONS = {
    "the reconciler is checking it": (used("ambiguous"), "wait"),
    "it cannot be checked": (used("ambiguous", needs_person=True), "ask_a_person"),
    "it was merely not found": (predecessor("not_found"), "ask_a_person"),
}


@pytest.mark.parametrize(("state", "action"), **table(NEXT_ACTIONS))
def test_what_to_do_about_an_unresolved_operation(state, action):
    assert decide(state).answer.refusal.required_next_action == action


ACKNOWLEDGEMENTS = {"from its own scope": (SCOPE, True), "from a narrower scope": ("order", False)}


@pytest.mark.parametrize(("committed_in", "kept"), **table(ACKNOWLEDGEMENTS))
def test_whether_an_acknowledgement_holds_for_later_work(committed_in, kept):
    plan = decide(predecessor("committed", scope=committed_in), {"after": ("old",)})
    record = saved(plan.txn, "old")
    assert (verdict(plan), bool(record and record.acknowledged)) == ("admitted", kept)


def test_a_run_cannot_present_an_authority_that_it_was_not_issued():
    with pytest.raises(Forbidden):
        decide({"binding": "another authority"})


def open_run(stops=(), needs=(), asked_for=1):
    path = merged({"fences": []}, *stops)["fences"]
    state = intents.State(intents.Head(1, 2, version(needs=needs)), path, [], False, [], InForce(), 0)
    request = OpenRun(KEYS.id, asked_for, SCOPE, "session", 10, ("eu",))
    return runs.open_run(KEYS, WORKER, request, runs.OpenSnapshot(state, None, None, None, None), NOW)


@pytest.mark.parametrize(("stops", "needs", "expected"), **table(OPENING))
def test_opening_a_run(stops, needs, expected):
    plan = open_run(stops, needs)
    assert (plan.answer.refusal.reason_code if plan.answer.refusal else "opened") == expected
    assert events(plan.txn) == ["run_opened" if expected == "opened" else "run_refused"]
    assert intents.at_revision(KEYS, "1") in plan.txn.guards


def test_a_run_is_issued_the_present_epoch_and_its_versions_ceiling():
    issued = open_run().answer.authority
    assert (issued.version, issued.epoch, issued.ceiling) == (1, 2, version().ceiling)


def test_a_run_cannot_open_at_a_version_that_does_not_exist():
    with pytest.raises(Conflict):
        open_run(asked_for=2)


def test_every_reason_code_has_a_row():
    tables = AUTHORITY, EARLIER_USE_OF_THE_KEY, PREDECESSORS, CONDITIONS, RESENDS, OPENING
    covered = {row[-1] for rows in tables for row in rows.values()}
    # These are given on the way to a gateway, by the SDK, and when a turn starts.
    elsewhere = {"no_gateway", "held_call_rejected", "turn_queued", "conversation_busy", "duplicate_message"}
    assert set(ReasonCode) - covered == elsewhere
