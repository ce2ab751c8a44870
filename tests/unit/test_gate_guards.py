"""An admission is decided on a snapshot, and applied later. Its guards must fail if the snapshot is stale."""

import pytest
from msgspec.structs import replace

from rescind_fence.model.budgets import Pot
from rescind_fence.model.groups import Kind, Selector
from rescind_fence.model.policy import Policy
from rescind_fence.model.runs import Mandate
from rescind_fence.records import (
    artifacts,
    budgets,
    effect_holds,
    fences,
    groups,
    inbox,
    intents,
    operations,
    policy,
    runs,
)
from rescind_fence.records.fences import Fence
from rescind_fence.rules.gate_conditions import CandidateCheck
from rescind_fence.transactions import index
from rescind_fence.transactions.steps import Add, AtMost, Drop, Empty, Equals, Put
from tests.unit.snapshots import (
    AUTHORITY,
    KEYS,
    NOW,
    SCOPE,
    approval,
    at,
    decide,
    operation,
    predecessor,
    revocation,
    stop,
    stored,
    table,
    used,
    verdict,
    version,
)


def breaks(write, guard):
    match write, guard:
        case Put(key, field, value), Equals():
            return (key, field) == (guard.key, guard.field) and value != guard.value
        case Drop(key, field), Equals():
            return (key, field) == (guard.key, guard.field) and guard.value is not None
        case Put(key, field, value), AtMost():
            return (key, field) == (guard.key, guard.field) and int(value) > guard.value
        case Add(key, member), Empty():
            return key == guard.key and index.within(guard.span, member) and member not in guard.excepted
    return False


def fenced(kind, scope="", **more):
    return fences.save(KEYS, *stop(kind, scope, **more)["fences"])


def recorded(key, state, **fields):
    return operations.save(KEYS, None, operation(key, state, **fields).record).writes


def held(scope):
    return [Add(KEYS.index, effect_holds.entry(scope, "constraint"))]


RUN = runs.Run(AUTHORITY, "worker")
RUN_ENDS = runs.save(KEYS, stored(RUN), replace(RUN, state=runs.RunState.ENDED)).writes
NEW_POLICY = policy.copy(KEYS.partition, KEYS.tenant, Policy(2, "", "", "", at(0), 2), NOW).writes
NAMES_OLD = {"replaces": ("old",), "replaced": [None]}
UNSWEPT = {"unswept": [index.member(intents.UNSWEPT, "", 2)]}

# The state that the gate saw, what is written before its transaction applies, and whether that stops it.
RACES = {
    "a cancel": ({}, fenced("cancelled"), True),
    "a cancel of a scope above": ({}, fenced("cancelled", "order"), True),
    "a cancel of its own scope": ({}, fenced("cancelled", SCOPE), True),
    "a cancel of a sibling scope": ({}, fenced("cancelled", "order/ship"), False),
    "a cancel of a scope beneath": ({}, fenced("cancelled", f"{SCOPE}/tip"), False),
    "a pause and a resume": ({}, fenced("paused", lifted=True), True),
    "a higher version alone": ({}, fences.save(KEYS, Fence("", min_version=2)), True),
    "a hold alone": ({}, fences.save(KEYS, Fence("", hold=revocation("paused"))), True),
    "a fence at its own version and epoch": ({}, fences.save(KEYS, Fence("", 1, 1)), False),
    "the end of the run": ({}, RUN_ENDS, True),
    "another admission of its key": ({}, recorded("pay", "in_flight"), True),
    "an admission of another key": ({}, recorded("other", "in_flight"), False),
    "a late commit of the attempt that it retries": (
        used("not_committed"),
        recorded("pay", "committed"),
        True,
    ),
    "an admission of a key that it replaces": (NAMES_OLD, recorded("old", "in_flight"), True),
    "a new predecessor above": ({}, recorded("old", "ambiguous", scope="order", revoked_by=1), True),
    "a new predecessor beneath": ({}, recorded("old", "ambiguous", scope=f"{SCOPE}/tip", revoked_by=1), True),
    "a new predecessor in a sibling scope": (
        {},
        recorded("old", "ambiguous", scope="order/ship", revoked_by=1),
        False,
    ),
    "a change to a predecessor that it saw": (
        predecessor("committed") | {"after": ("old",)},
        recorded("old", "partial"),
        True,
    ),
    "a revocation that has not been swept": (
        {},
        intents.save_revocation(KEYS, revocation("paused"), NOW),
        True,
    ),
    "an operation that such a revocation left open": (UNSWEPT, recorded("old", "in_flight"), True),
    "a new policy": ({}, NEW_POLICY, True),
    "a constraint on a scope above": ({}, held("order"), True),
    "a constraint on a sibling scope": ({}, held("order/ship"), False),
}


@pytest.mark.parametrize(("state", "writes", "stopped"), **table(RACES))
def test_a_write_that_comes_between_a_decision_and_its_transaction(state, writes, stopped):
    plan = decide(state)
    assert verdict(plan) == "admitted"
    assert any(breaks(write, guard) for write in writes for guard in plan.txn.guards) == stopped


APPROVED = stored(approval("approved", policy=0, hold=SCOPE))
VIEW = artifacts.View(version(), 1, 0, 0, 0)
LEASE = KEYS.partition.lease(KEYS.tenant, "worker", AUTHORITY.session)

RELIED_ON = {
    "the lease": ({}, [Equals(LEASE, None, AUTHORITY.lease)]),
    "the deadline": ({}, [intents.in_time(KEYS)]),
    "its groups": ({"groups": (("checkout", 3),)}, groups.not_stopped_since(KEYS, [("checkout", 3)])),
    "no hold on the effect": ({}, groups.not_held(KEYS, [Selector(Kind.EFFECT, "charge").key])),
    "no hold on a label": ({"labels": ("eu",)}, groups.not_held(KEYS, [Selector(Kind.LABEL, "eu").key])),
    "the budget": ({}, budgets.affords(KEYS, [], Pot.EXECUTION)),
    "the budgets of a speculative task": (
        {"mandate": Mandate(speculative=True, accounts=("child",))},
        budgets.affords(KEYS, ["child"], Pot.EXPLORATION),
    ),
    "the approval": ({"hold": SCOPE, "approval": APPROVED}, inbox.in_date(KEYS, APPROVED)),
    "the candidate": ({"candidate": CandidateCheck(VIEW, "", "")}, artifacts.as_seen(KEYS, VIEW)),
}


@pytest.mark.parametrize(("state", "guards"), **table(RELIED_ON))
def test_an_admission_is_guarded_by(state, guards):
    plan = decide(state)
    assert verdict(plan) == "admitted"
    assert guards
    assert [guard for guard in guards if guard not in plan.txn.guards] == []


OTHER_ANSWERS = {
    "a replay by a cancel": (used("committed"), fenced("cancelled")),
    "a replay by an undo": (used("committed"), recorded("pay", "compensated")),
    "a refusal by an admission of its key": ({"lease": None}, recorded("pay", "in_flight")),
    "a request for approval by a cancel": ({"hold": SCOPE}, fenced("cancelled")),
}


@pytest.mark.parametrize(("state", "writes"), **table(OTHER_ANSWERS))
def test_another_answer_is_overtaken(state, writes):
    assert any(breaks(write, guard) for write in writes for guard in decide(state).txn.guards)
