"""What recovery decides once a partition has been compared with the journal, as the manual's page has it."""

import pytest
from msgspec.structs import replace

from rescind_fence.errors import Forbidden
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import EffectSpec
from rescind_fence.model.recovery import Redeclare, Ruling
from rescind_fence.records import history, intents
from rescind_fence.records import recovery as records
from rescind_fence.records.intents import Head
from rescind_fence.records.recovery import DIVERGED, GAP, RECOVERING, SHORT, UNHEARD, Continuity, LastStamp
from rescind_fence.records.runs import Run
from rescind_fence.rules import recovery
from rescind_fence.transactions import codec, positions
from rescind_fence.transactions.steps import Put
from tests.unit.snapshots import (
    ADMIT,
    AUTHORITY,
    KEYS,
    NOW,
    WORKER,
    events,
    operation,
    saved,
    stop,
    stored,
    table,
    version,
)

# Redis is at the hundredth transaction of its second generation.
POSITION = positions.start(2) + 100
LEVEL = Continuity("new", "node", "old", "node", POSITION, POSITION, 1, 0, "", 0, "", "", "")
HEARD = recovery.ReplicaReports(POSITION, NOW, (0, ""), silent=False, absent=False)
FLOOR = 3 * positions.STRIDE


def written(writes):
    return {write.field: write.value for write in writes if isinstance(write, Put)}


def renew(unjournalled_stop=0, accounted=None, unseen=False, trusting=False, **state):
    heard = HEARD._replace(stop=(unjournalled_stop, "the cancel of order-1"))
    return recovery.renew(
        KEYS.partition, replace(LEVEL, **state), accounted, heard, unseen=unseen, trusting=trusting
    )


# `finding` is what the comparison found: Redis was "behind" the journal, or the journal was "short".
# `witness` is a position that a replica of the control plane saw, and that this Redis lacks.
# A loss of "some" puts the intents that had not ended in doubt, and a loss of "all" every intent.
LOSSES = {
    "Redis is level with the journal": ({}, ""),
    "Redis was behind the journal": ({"finding": "behind"}, "some"),
    "a replica saw writes that neither has": ({"witness": POSITION + 1}, "some"),
    "a replica saw no more than Redis has": ({"witness": POSITION}, ""),
    "a silent replica may have admitted work": ({"unseen": True}, "some"),
    "only the journal lost data": ({"finding": "short"}, ""),
    "both lost data": ({"finding": "short", "witness": POSITION + 1}, "all"),
    "both lost a whole generation": ({"witness": positions.start(4)}, "all"),
    "a replica comes late with more of a generation that seemed whole": (
        {"witness": positions.start(1) + 9, "accounted": positions.start(1) + 5},
        "all",
    ),
    "a replica comes late with a loss that is accounted for": (
        {"witness": positions.start(1) + 9, "accounted": positions.start(2)},
        "",
    ),
    "an interrupted recovery had found a loss": ({"loss": "some"}, "some"),
    "an interrupted recovery had doubted everything": ({"loss": "all"}, "all"),
    "an admin says that nothing was lost": ({"finding": "short", "ruling": Ruling.NOTHING_LOST}, ""),
    "an admin cannot deny a proven loss": ({"finding": "behind", "ruling": Ruling.NOTHING_LOST}, "some"),
    "an admin accepts a loss": ({"ruling": Ruling.ACCEPT_LOSS}, "all"),
}


@pytest.mark.parametrize(("facts", "loss"), **table(LOSSES))
def test_whether_there_was_a_loss(facts, loss):
    renewed = renew(**facts)
    fields = written(renewed.writes)
    assert renewed.loss == fields.get("loss", "") == loss
    # A new incarnation begins after a loss, and not otherwise.
    assert fields.get("incarnation") == (str(renewed.generation) if loss else None)


def test_the_next_generation_is_past_any_that_a_replica_saw():
    assert (renew().generation, renew(witness=positions.start(4)).generation) == (3, 5)


STOP_LOST = records.lost_stops(["the cancel of order-1"], "")

# A partition that is `RECOVERING` opens by itself. For any other reason, it waits for an admin.
CLOSURES = {
    "nothing was lost": ({}, RECOVERING),
    "the journal restored what was lost": ({"finding": "behind"}, RECOVERING),
    "the journal has lost data": ({"finding": "short"}, SHORT),
    "the journal has lost a generation": ({"witness": positions.start(4)}, SHORT),
    "the journal has lost data and Redis is trusted": ({"finding": "short", "trusting": True}, RECOVERING),
    "the question outlasts another restart": ({"closed": SHORT}, SHORT),
    "an admin says that nothing was lost": (
        {"finding": "short", "closed": SHORT, "ruling": Ruling.NOTHING_LOST},
        RECOVERING,
    ),
    "an admin accepts the loss": (
        {"finding": "short", "closed": SHORT, "ruling": Ruling.ACCEPT_LOSS},
        RECOVERING,
    ),
    "a newer backup has closed the gap": ({"closed": GAP}, RECOVERING),
    "a Redis that had diverged was restored": ({"closed": DIVERGED}, RECOVERING),
    "the missing replica has answered": ({"closed": UNHEARD}, RECOVERING),
    "an unjournalled stop survived": ({"unjournalled_stop": POSITION}, RECOVERING),
    "an unjournalled stop was lost": ({"unjournalled_stop": POSITION + 1}, STOP_LOST),
    "trust in Redis does not excuse a lost stop": (
        {"unjournalled_stop": POSITION + 1, "trusting": True},
        STOP_LOST,
    ),
    "an admin accepts the loss of a stop": (
        {"unjournalled_stop": POSITION + 1, "closed": STOP_LOST, "ruling": Ruling.ACCEPT_LOSS},
        RECOVERING,
    ),
}


@pytest.mark.parametrize(("facts", "why"), **table(CLOSURES))
def test_why_a_partition_is_closed(facts, why):
    closed = written(renew(**facts).writes)["closed"]
    assert closed == why
    assert replace(LEVEL, closed=closed).needs_admin == (why != RECOVERING)


def test_each_lost_stop_is_named():
    earlier = records.lost_stops(["the pause of order-2"], "")
    closed = written(renew(unjournalled_stop=POSITION + 1, closed=earlier).writes)["closed"]
    assert closed.endswith("the pause of order-2; the cancel of order-1")


PROMOTED = replace(LEVEL, identity=LEVEL.actual)

# The control plane stamps each partition with the time. It last did so at `NOW`.
STAMPS = {
    "a restart from the append-only file": (LEVEL, LastStamp(NOW, True, []), True),
    "a snapshot however recent": (LEVEL, LastStamp(NOW, False, []), False),
    "an emptied Redis": (LEVEL, LastStamp(0, False, []), False),
    "an older copy of the disk": (LEVEL, LastStamp(NOW - 10_000, True, []), False),
    "a copy from within 4 s of losing NATS looks like a crash": (
        LEVEL,
        LastStamp(NOW + 4000, True, []),
        True,
    ),
    "it was stamped later by a replica that is gone": (LEVEL, LastStamp(NOW + 4001, True, []), False),
    "a promoted replica that was keeping up": (PROMOTED, LastStamp(NOW - 10_000, True, ["replica"]), True),
    "a promoted replica that left long ago": (PROMOTED, LastStamp(NOW - 90_000, True, ["replica"]), False),
}


@pytest.mark.parametrize(("state", "stamp", "intact"), **table(STAMPS))
def test_whether_redis_is_as_it_was_last_seen(state, stamp, intact):
    assert recovery.as_it_was(HEARD, state, stamp) == intact


HEAD = Head(revision=7, epoch=5, current=version())


def skip_past_loss(path=(), everything=False, doubt=None, head=HEAD):
    found = recovery.RecoveredIntent(head, list(path), doubt, 10, history.Skips())
    return recovery.skip_past_loss(KEYS, WORKER, found, FLOOR, everything, NOW)


def path(kind):
    return stop(kind)["fences"]


# The intent is at epoch 5. The receipts of stops after the epoch given are `incomplete`; with None, none is.
DOUBTS = {
    "active": ({}, 5),
    "paused": ({"path": path("paused")}, 5),
    "superseded": ({"path": path("superseded")}, 5),
    "cancelled": ({"path": path("cancelled")}, None),
    "completed": ({"path": path("completed")}, None),
    "in doubt from an earlier loss": ({"doubt": 3}, 3),
    "wholly in doubt from an earlier loss": ({"doubt": 0}, 0),
    "active when a loss is accepted": ({"everything": True}, 0),
    "cancelled when a loss is accepted": ({"path": path("cancelled"), "everything": True}, 0),
}


@pytest.mark.parametrize(("facts", "after_epoch"), **table(DOUBTS))
def test_which_receipts_of_an_intent_a_loss_puts_in_doubt(facts, after_epoch):
    txn = skip_past_loss(**facts)
    fields = written(txn.writes)
    assert fields.get("doubt") == (None if after_epoch is None else str(after_epoch))
    head = codec.parser(Head)(fields["head"])
    assert (head.epoch, head.revision, head.current) == (FLOOR, FLOOR, HEAD.current)
    assert events(txn) == ["recovered"]
    assert intents.unchanged(KEYS, HEAD) in txn.guards


@pytest.mark.parametrize("head", [None, replace(HEAD, epoch=FLOOR)], ids=["gone", "already-recovered"])
def test_an_intent_is_left_alone(head):
    assert skip_past_loss(head=head, everything=True).writes == []


def redeclare(ledger=None, number=1, floor=FLOOR, path=(), issued=AUTHORITY, **claimed):
    """A worker declares an operation whose function is running. `issued` is None if its run was lost too."""
    request = Redeclare(replace(ADMIT, authority=replace(AUTHORITY, **claimed)), "lost-ticket", number)
    run = stored(Run(issued, "worker")) if issued else None
    found = recovery.RedeclareSnapshot(HEAD, floor, ledger, list(path), run)
    return recovery.redeclare(KEYS, WORKER, request, found, NOW)


# The states of the key's attempts afterwards, or None if the declaration is not taken.
DECLARATIONS = {
    "its admission was lost": ({}, ["in_flight"]),
    "its run was lost too": ({"issued": None}, ["in_flight"]),
    "its work has been cancelled since": ({"path": path("cancelled")}, ["in_flight"]),
    "an earlier attempt survived": (
        {"ledger": operation("pay", "not_committed"), "number": 2},
        ["not_committed", "in_flight"],
    ),
    "earlier attempts were lost with it": ({"number": 3}, ["in_flight"] * 3),
    "another attempt has taken its number": (
        {"ledger": operation("pay", "committed")},
        ["committed", "in_flight"],
    ),
    "its admission survived": ({"ledger": operation("pay", "in_flight", ticket="lost-ticket")}, None),
    "there has been no loss": ({"floor": 0}, None),
    "its run opened after the loss": ({"epoch": FLOOR, "issued": None}, None),
}


@pytest.mark.parametrize(("facts", "states"), **table(DECLARATIONS))
def test_whether_a_redeclared_operation_is_taken(facts, states):
    plan = redeclare(**facts)
    assert plan.answer == (states is not None)
    if states is None:
        assert plan.txn is None
        return
    attempts = saved(plan.txn).attempts
    assert [each.state for each in attempts] == states
    # The worker's report must find its attempt.
    assert [each.number for each in attempts if each.ticket == "lost-ticket"] == [len(states)]
    assert events(plan.txn) == ["admitted"] * states.count("in_flight")
    assert intents.unchanged(KEYS, HEAD) in plan.txn.guards


def test_an_operation_that_is_redeclared_after_a_stop_is_a_predecessor():
    assert saved(redeclare(path=path("cancelled")).txn).deciding.revoked_by == 2
    assert saved(redeclare().txn).deciding.revoked_by == 0


CONTRADICTIONS = {
    "its run was issued another authority": {"issued": replace(AUTHORITY, ceiling=Level.MINOR)},
    "the key belongs to an effect that it was not granted": {
        "ledger": operation("pay", "committed", effect=EffectSpec("refund"))
    },
}


@pytest.mark.parametrize("facts", **table(CONTRADICTIONS))
def test_a_declaration_is_forbidden_if_it_contradicts_what_survived(facts):
    with pytest.raises(Forbidden):
        redeclare(**facts)
