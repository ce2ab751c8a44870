"""The order of turns, decided on built states. Unless a row says otherwise, turn `m1` is running."""

import pytest
from msgspec.structs import replace

from rescind_fence.errors import Conflict, NotFound
from rescind_fence.model.runs import Ending
from rescind_fence.model.turns import StartTurn, StopTurn, WhenBusy
from rescind_fence.records import intents, runs
from rescind_fence.records.fences import Fence
from rescind_fence.records.policy import InForce
from rescind_fence.records.turns import Conversation, Turn
from rescind_fence.rules import turns as rules
from rescind_fence.transactions import codec
from rescind_fence.transactions.steps import Keep, Put
from tests.unit.snapshots import AUTHORITY, KEYS, NOW, WORKER, events, revocation, stored, table, version

SILENT = NOW - rules.PATIENCE
FIRST = Turn("m1", 1, "one", NOW, "run", NOW, version=1, epoch=1, handed=True)
UNOPENED = replace(FIRST, handed=False)
SECOND = Turn("m2", 2, "two", NOW, "run 2", NOW)
MINE = Turn("new", 3, "three", NOW, "my run", NOW)
RUNNING = runs.Run(AUTHORITY, "worker")
FINISHED = replace(RUNNING, state=runs.RunState.ENDED, ending=Ending.FINISHED)
FAILED = replace(FINISHED, ending=Ending.FAILED)
IDLE = replace(revocation("completed"), idle=True)


def silent(turn):
    return replace(turn, seen=SILENT)


def held(cause):
    return Fence("", min_version=1, min_epoch=2, hold=cause)


def snapshot(
    current=FIRST, waiting=(), run=RUNNING, lease="lease", fence=None, named=None, early=None, **more
):
    fence = fence or Fence("", min_version=1)
    head = intents.Head(1, max(fence.min_epoch, 1), version(fence.min_version))
    state = intents.State(head, [fence], [], False, [], InForce(), 0)
    conversation = Conversation(1 + len(waiting), 1000, current, tuple(waiting), **more)
    return rules.TurnSnapshot(state, stored(conversation), named, early, run and stored(run), lease)


def start(when_busy="interrupt", text="three", id="new", **state):
    request = StartTurn(KEYS.id, "my run", text, id, WhenBusy(when_busy))
    return rules.start(KEYS, WORKER, request, snapshot(**state), NOW)


def written(txn, field, kind):
    """The last value that it puts there."""
    puts = [w.value for w in (txn.writes if txn else ()) if isinstance(w, Put) and w.field == field]
    return codec.parser(kind)(puts[-1]) if puts else None


def outcome(plan):
    """The answer, and who is left in the queue if that was written."""
    after = written(plan.txn, "conversation", Conversation)
    answer = plan.answer.refusal.reason_code if plan.answer.refusal else f"version {plan.answer.version}"
    return answer, after and [turn.id for turn in after.waiting]


ENQUEUE, REJECT = {"when_busy": "enqueue"}, {"when_busy": "reject"}
GO_ON = {"text": None, "id": None}
FREE = {"run": FINISHED}
STARTS = {
    "an interrupt empties the queue": ({"waiting": [SECOND]}, "version 2", []),
    "enqueue waits": (ENQUEUE, "turn_queued", ["new"]),
    "enqueue waits for the queue too": (ENQUEUE | FREE | {"waiting": [SECOND]}, "turn_queued", ["m2", "new"]),
    "enqueue passes a silent queue": (ENQUEUE | FREE | {"waiting": [silent(SECOND)]}, "version 2", []),
    "enqueue waits for a run to open": (ENQUEUE | {"run": None}, "turn_queued", ["new"]),
    "but not for ever": (ENQUEUE | {"run": None, "current": silent(FIRST)}, "version 2", []),
    "a lost lease frees it": (ENQUEUE | {"lease": None}, "version 2", []),
    "so does a pause that was lifted": (ENQUEUE | {"fence": held(None)}, "version 2", []),
    "a full queue": (ENQUEUE | {"waiting": [SECOND] * 32}, "conversation_busy", None),
    "reject while busy": (REJECT, "conversation_busy", None),
    "reject while one waits": (REJECT | FREE | {"waiting": [SECOND]}, "conversation_busy", None),
    "reject when free": (REJECT | FREE, "version 2", []),
    "asking again writes nothing": ({"named": MINE, "waiting": [MINE]}, "turn_queued", None),
    "the first in the queue begins": (FREE | {"named": MINE, "waiting": [MINE, SECOND]}, "version 2", ["m2"]),
    "the second does not": (FREE | {"named": MINE, "waiting": [SECOND, MINE]}, "turn_queued", None),
    "unless the first is silent": (
        FREE | {"named": MINE, "waiting": [silent(SECOND), MINE]},
        "version 2",
        [],
    ),
    "or both were, in an outage": (
        FREE | {"named": MINE, "waiting": [silent(SECOND), silent(MINE)]},
        "turn_queued",
        ["m2", "new"],
    ),
    "one that was passed": ({"named": replace(MINE, lapsed=True)}, "lease_lost", None),
    "may be delivered again": ({"id": "m2", "named": replace(SECOND, lapsed=True)}, "version 2", []),
    "a copy of one that runs": ({"id": "m1", "named": FIRST}, "duplicate_message", None),
    "a copy of one that waits": (
        {"id": "m2", "named": SECOND, "waiting": [SECOND]},
        "duplicate_message",
        None,
    ),
    "a copy takes a silent place": (
        FREE | {"id": "m2", "named": SECOND, "waiting": [silent(SECOND)]},
        "version 2",
        [],
    ),
    "a copy of one that never opened": (
        {"id": "m1", "named": silent(UNOPENED), "current": silent(UNOPENED), "run": None},
        "version 1",
        [],
    ),
    "an early stop": ({"early": revocation("cancelled")}, "intent_cancelled", None),
    "a pause": ({"fence": held(revocation("paused"))}, "intent_paused", None),
    "a cancel": ({"fence": held(revocation("cancelled"))}, "intent_cancelled", None),
    "an idle ending is lifted": (FREE | {"fence": held(IDLE)}, "version 2", []),
    "going on waits": (GO_ON, "turn_queued", None),
    "going on keeps the version": (GO_ON | FREE, "version 1", []),
    "going on after a new version": (
        GO_ON | {"fence": Fence("", 2, 2, revocation("superseded"))},
        "stale_version",
        None,
    ),
}


@pytest.mark.parametrize(("given", "answer", "queue"), **table(STARTS))
def test_a_message_starts_waits_or_is_refused(given, answer, queue):
    assert outcome(start(**given)) == (answer, queue)


def test_a_run_that_never_opened_cannot_once_another_has_taken_its_turn():
    plan = start(**GO_ON, run=None, current=silent(FIRST))
    assert runs.unchanged(KEYS, FIRST.run, None) in plan.txn.guards


LATER = {"current": replace(FIRST, version=5, epoch=7), "fence": Fence("", 5, 7)}
OWED = {
    "a finished turn clears it": (FREE | {"previous": ("old", 3), "cut_short_from": 4}, (5, 0)),
    "an interrupted one adds itself": ({"previous": ("old", 4)}, (4, 7)),
    "so does one that failed": ({"run": FAILED}, (5, 7)),
    "and what it was owed": ({"previous": ("old", 3), "cut_short_from": 4}, (3, 4)),
    "one that never opened changes nothing": ({"run": None, "previous": ("old", 3)}, (3, 0)),
}


@pytest.mark.parametrize(("given", "version_and_epoch"), **table(OWED))
def test_a_briefing_goes_back_to_the_last_turn_that_finished(given, version_and_epoch):
    after = written(start(**LATER | given).txn, "conversation", Conversation)
    assert (after.previous[1], after.cut_short_from) == version_and_epoch


CLOSED = replace(FIRST, closed_by=2)
STOPS = {
    "the running turn": (None, {}, 2, ["cancel_requested"]),
    "one that has finished": ("m1", FREE | {"named": FIRST}, 2, ["cancel_requested"]),
    "a second time": (None, {"current": CLOSED}, 2, []),
    "an earlier turn": ("m0", {"named": replace(CLOSED, id="m0")}, 2, []),
    "one that waits": ("m2", {"named": SECOND, "waiting": [SECOND]}, 0, []),
    "one that has yet to come": ("m9", {}, 0, []),
    "after a cancel": (None, {"fence": held(revocation("cancelled"))}, 2, []),
    "when idle": (None, {"current": CLOSED, "fence": held(IDLE)}, 0, []),
    "by name when idle": ("m1", {"current": CLOSED, "named": CLOSED, "fence": held(IDLE)}, 2, []),
}


@pytest.mark.parametrize(("id", "given", "epoch", "recorded"), **table(STOPS))
def test_a_stop_revokes_the_current_turn_and_no_other(id, given, epoch, recorded):
    plan = rules.stop(KEYS, WORKER, StopTurn(KEYS.id, id), snapshot(**given), NOW)
    assert (plan.answer, events(plan.txn)) == (epoch, recorded)
    assert any(isinstance(write, Keep) for write in plan.txn.writes) == (id == "m9")


def test_an_idle_ending_leaves_the_last_turn_a_receipt_of_its_own():
    txn = rules.end_idle(KEYS, snapshot(), NOW)
    assert written(txn, "turn\0m1", Turn).closed_by == 2
    assert written(txn, "fence\0", Fence).hold.epoch == 3
    assert events(rules.end_idle(KEYS, snapshot(CLOSED), NOW)) == ["completed"]


def test_an_intent_that_is_no_conversation_has_no_turns():
    found = snapshot()._replace(conversation=None)
    with pytest.raises(Conflict, match="not a conversation"):
        rules.stop(KEYS, WORKER, StopTurn(KEYS.id), found, NOW)
    with pytest.raises(NotFound, match="no turn 'm2' that has begun"):
        start(text=None, id="m2", named=SECOND, waiting=[SECOND])


STATES = {
    "queued": (SECOND, None, None, "queued"),
    "silent in the queue": (silent(SECOND), None, None, "lost"),
    "passed": (replace(SECOND, lapsed=True), None, None, "dropped"),
    "opening": (FIRST, None, None, "running"),
    "never opened": (silent(FIRST), None, None, "lost"),
    "finished before the next": (FIRST, FINISHED, "superseded", "finished"),
    "failed": (FIRST, FAILED, None, "failed"),
    "its lease ran out": (FIRST, replace(RUNNING, state=runs.RunState.LOST), None, "lost"),
    "interrupted": (FIRST, RUNNING, "superseded", "interrupted"),
    "stopped": (FIRST, replace(FINISHED, ended_at_epoch=2), "cancelled", "stopped"),
}


@pytest.mark.parametrize(("turn", "run", "cause", "state"), **table(STATES))
def test_a_listing_says_how_far_a_turn_got(turn, run, cause, state):
    assert rules.state_of(turn, run, cause and revocation(cause), NOW) == state
