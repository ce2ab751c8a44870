"""What one look proves, decided with no server and no clock."""

import pytest

from rescind_fence.model.effect_checks import Reply
from rescind_fence.model.findings import Absent, Committed, Pending
from rescind_fence.model.operations import EffectSpec, Evidence, State
from rescind_fence.records.fences import Fence
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.rules.evidence import AttemptUpdate, OperationSnapshot
from rescind_fence.transactions.codec import Stored
from rescind_fence.transactions.context import system
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys
from rescind_reconciler import Pacing
from rescind_reconciler.checks.classify import Look, conclude

CHECKABLE = EffectSpec("pay", timeout=10, checkable=True)
LATE = 60_000


def attempt(number, state, fingerprint="500", effect=CHECKABLE, **fields):
    return Attempt(number, "", "", "", 1, 1, "", effect, fingerprint, 0, state=State(state), **fields)


def after_looking_at_the_first(attempts, reply, *, asked_at=LATE, fences=()):
    snapshot = OperationSnapshot(Stored(Record("k", tuple(attempts)), ""), list(fences))
    case = AttemptUpdate(IntentKeys(PartitionKeys(0), "t", "i"), system("t"), snapshot, attempts[0], LATE)
    conclude(case, Look(asked_at, reply), Pacing())
    return case.updated().attempts


@pytest.mark.parametrize("finding", [Absent(), Committed(), Pending()])
@pytest.mark.parametrize("later", ["in_flight", "committed"])
@pytest.mark.parametrize("fingerprint", ["500", "450"])
def test_a_slow_seal_changes_nothing_once_its_attempt_has_failed_and_been_retried(
    finding, later, fingerprint
):
    attempts = attempt(1, "not_committed"), attempt(2, later, fingerprint)
    assert after_looking_at_the_first(attempts, Reply(1, "", finding, Evidence.SEALED)) == attempts


def test_an_attempt_that_turned_up_late_settles_with_the_retry_that_committed():
    attempts = attempt(1, "in_flight", pending=True), attempt(2, "committed")
    settled = after_looking_at_the_first(attempts, Reply(1, "", Committed()))
    assert [(each.state, each.needs_person) for each in settled] == [("committed", False)] * 2


@pytest.mark.parametrize(("asked_at", "state"), [(9_000, "ambiguous"), (LATE, "not_found")])
def test_a_probes_absence_counts_from_when_it_was_asked_and_not_when_it_answered(asked_at, state):
    [looked] = after_looking_at_the_first(
        [attempt(1, "ambiguous")], Reply(1, "", Absent()), asked_at=asked_at
    )
    assert looked.state == state
    assert looked.look_at is not None


def test_a_pause_during_a_look_leaves_a_pending_attempt_for_the_next_revocation_to_find():
    pending = attempt(1, "in_flight", effect=EffectSpec("deploy", abortable=True), pending=True)
    [looked] = after_looking_at_the_first([pending], Reply(1, ""), fences=[Fence("", 1, 2)])
    assert (looked.revoked_by, looked.look_at, looked.sweep_epoch) == (2, None, 1)
