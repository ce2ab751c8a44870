"""Each check objects to a log that breaks its guarantee, and to no more than that."""

import ast
from pathlib import Path

import pytest
from msgspec.structs import replace

from rescind_controlplane.devtools.chaos import checks, logs, report
from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, Write
from rescind_controlplane.devtools.chaos.logs import (
    Audit,
    Called,
    Change,
    Entry,
    Event,
    Fault,
    History,
    Receipt,
    Ruled,
    Told,
    Turn,
)

CREATE = Change("c1", "create", "i", "", 1, 2, "made", group="g")
CALL = Called("w/1", "i", "k", 1, "r", 1, "a", opened=3, asked=4, at=5)
WRITE = Write("w/1", "i", "k", 6)
CANCEL = Change("c2", "cancel", "i", "", 10, 11, "made", 2)
RECEIPT = Receipt("i", 2, "", 11, [Entry("k", "r", 1, "committed")], "committed_before_cancel", True, True)
DOUBTFUL = replace(RECEIPT, at=30, certain=False, incomplete=True)
CREATED = Event(1, "created", 1, reason="c1")
ADMITTED = Event(2, "admitted", 1, "a", run="r", key="k", attempt=1)
CANCELLED = Event(3, "cancel_requested", 2, reason="c2")
EVENTS = [CREATED, ADMITTED, CANCELLED]
LOSS = Fault("flush_redis", "redis", 7, 7.5, lossy=True)
LATE = replace(CALL, call="w/2", asked=12, at=13)
NEW_RUN = replace(LATE, epoch=2, opened=11.5)


def evidence(*more, call=CALL, cancel=CANCEL, writes=(WRITE,), events=EVENTS, receipt=RECEIPT):
    """One write and then a cancel, all in order, but for what is given."""
    lines = [CREATE, call, cancel, *more, Audit("i", 31, History("i", 30, 31, list(events)), receipt)]
    return Evidence(sorted(lines, key=lambda line: line.at), writes)


def broken(*more, **changed):
    return {violation.guarantee for violation in checks.check(evidence(*more, **changed))}


def test_an_orderly_log_passes():
    assert broken(Told("i", "k", "r", 4, 7, result="w/1"), History("i", 7, 8, EVENTS[:2])) == set()


@pytest.mark.parametrize(
    ("late", "cancel"),
    [
        (LATE, CANCEL),
        (LATE, replace(CANCEL, scope="a")),
        (NEW_RUN, CANCEL),
        (NEW_RUN, replace(CANCEL, kind="cancel_group", intent="g", epoch=0)),
        (LATE, replace(CANCEL, unjournalled=True)),
    ],
)
def test_fence(late, cancel):
    assert broken(late, cancel=cancel) == {"Fence"}


def test_fence_spares_what_raced_it_what_is_beside_it_and_new_runs_once_reopened():
    assert broken(replace(LATE, asked=10.5)) == set()
    assert broken(replace(LATE, scope="ab"), cancel=replace(CANCEL, scope="a")) == set()
    reopen = Change("c3", "reopen", "i", "", 11.1, 11.2, "unknown")
    assert (broken(reopen, NEW_RUN), broken(reopen, LATE)) == (set(), {"Fence"})


def test_fence_in_the_order_of_the_history():
    assert broken(events=[*EVENTS, replace(ADMITTED, sequence=4)]) == {"Fence"}


def test_a_loss_excuses_a_stop_only_if_it_was_said_to_be_unjournalled_and_an_admin_was_asked():
    loss = replace(LOSS, began=11.2, at=11.3)
    assert broken(loss, LATE, events=EVENTS[:2]) == {"Fence", "History"}
    told = {"events": EVENTS[:2], "cancel": replace(CANCEL, unjournalled=True)}
    assert (broken(loss, LATE, **told), broken(loss, Ruled(1, 11.4), LATE, **told)) == ({"Fence"}, set())


def test_account():
    assert broken(events=[CREATED, replace(CANCELLED, sequence=2)]) == {"Account"}
    assert broken(writes=[WRITE, Write("nobody", "i", "other", 6)]) == {"Account"}
    unsure = replace(RECEIPT, certain=False)
    assert broken(replace(unsure, entries=[])) == {"Account"}
    assert broken(replace(unsure, entries=[Entry("k", "r", 1, "not_committed")])) == {"Account"}
    assert broken(writes=[], receipt=unsure) == {"Account"}


def test_a_lost_admission_must_be_owned_up_to():
    events = [CREATED, replace(CANCELLED, sequence=2)]
    assert broken(LOSS, events=events) == {"Account"}
    assert broken(LOSS, events=events, receipt=replace(DOUBTFUL, entries=[])) == set()


def test_once():
    again, writes = replace(CALL, call="w/2", asked=8, at=9), [WRITE, Write("w/2", "i", "k", 9)]
    assert broken(again, writes=writes) == {"Once"}
    assert broken(LOSS, again, writes=writes, receipt=DOUBTFUL) == {"Once"}
    assert broken(LOSS, again, writes=writes, receipt=DOUBTFUL, call=replace(CALL, run="lost")) == set()
    assert broken(Told("i", "k", "r", 4, 7, result="w/9")) == {"Once"}


def test_closed():
    assert broken(logs.Outage(3.5, 5.5)) == {"Closed"}
    assert broken(logs.Outage(4.5, 5.5)) == set()
    assert broken(replace(CALL, intent="never-created")) == {"Closed"}


@pytest.mark.parametrize(
    ("more", "events"),
    [
        ([], [CREATED, ADMITTED, replace(CANCELLED, sequence=4)]),
        ([], [CREATED, ADMITTED]),
        ([], [*EVENTS, replace(CANCELLED, sequence=4)]),
        ([], [replace(CANCELLED, sequence=1, epoch=1), ADMITTED, replace(CREATED, sequence=3)]),
        ([LOSS, History("i", 5, 6, [replace(CREATED, digest=7)])], EVENTS),
        ([History("i", 20, 21, [*EVENTS, Event(4, "run_ended")])], EVENTS),
        ([Change("c3", "resume", "i", "", 12, 13, "refused")], [*EVENTS, Event(4, "resumed", reason="c3")]),
        ([Told("i", "k", "r", 7, 8, refusal="operation_unresolved")], EVENTS),
    ],
    ids=["gap", "missing", "twice", "order", "rewritten", "gone", "refused but made", "no decision"],
)
def test_history(more, events):
    assert broken(*more, events=events) == {"History"}


def test_a_certain_receipt_is_held_to_its_word_for_ever_and_through_a_loss():
    nothing = replace(RECEIPT, entries=[Entry("k", "r", 2, "not_committed")])
    assert broken(LOSS, nothing, writes=[replace(WRITE, at=20)], receipt=DOUBTFUL) == {"Certain"}
    assert broken(replace(RECEIPT, outcome="cancelled_before_execution")) == {"Certain"}
    assert broken(replace(RECEIPT, scope="b")) == {"Certain"}


def test_a_call_is_given_as_failed_only_once_it_is_over_and_never_with_certainty():
    failed = replace(
        RECEIPT, entries=[Entry("k", "r", 1, "failed")], outcome="no_effect_found", certain=False
    )
    error = logs.Failed("w/1", "i", 7)
    assert broken(error, receipt=failed) == broken(error, receipt=failed, writes=[]) == set()
    assert broken(receipt=failed) == broken(replace(error, at=12), receipt=failed) == {"Failed"}
    assert broken(error, receipt=failed, writes=[replace(WRITE, at=12)]) == {"Failed"}
    assert broken(error, receipt=replace(failed, certain=True), writes=[]) == {"Certain"}
    assert broken(error, receipt=replace(failed, entries=[Entry("k", "r", 1, "not_committed")])) == {
        "Account"
    }


FIRST, BOOKING = Turn("i", "r", 1, 2, 3), replace(CALL, scope="", seat="s")
DONE = 'DONE: it took effect. Result: "w/1"'


def second(words=DONE):
    """The turn that interrupts the first, and what it is told of that one's call."""
    return Turn(
        "i", "r2", 2, 8, 9, f'These tool calls...\n- "book" with {{"seat":"s"}}: {words}.' if words else ""
    )


def in_chat(*more, **changed):
    """As `broken`, with a conversation that is cancelled after its second turn."""
    ending = {"cancel": replace(CANCEL, epoch=3), "receipt": replace(RECEIPT, epoch=3)}
    return broken(FIRST, *more, **{"call": BOOKING, **ending} | changed)


def test_nothing_of_a_turn_is_admitted_once_it_is_stopped_or_replaced():
    late = replace(BOOKING, call="w/2", asked=9.2, at=9.4)
    assert in_chat(second(), late) == {"Fence"}
    assert in_chat(second(), replace(late, asked=8.5)) == set()
    stop = replace(CANCEL, kind="stop_turn")
    assert (broken(LATE, cancel=stop), broken(NEW_RUN, cancel=stop)) == ({"Fence"}, set())


def test_a_turns_receipt_has_all_of_that_turn_and_nothing_else():
    own, nothing = replace(RECEIPT, turn="r"), replace(RECEIPT, entries=[], outcome="superseded", turn="r2")
    assert in_chat(own, nothing) == set()
    assert in_chat(replace(nothing, turn="r")) == {"Account", "Certain"}
    assert in_chat(replace(own, turn="r2", certain=False)) == {"Account"}


def test_a_briefing_says_only_what_is_true():
    assert in_chat(second()) == in_chat(second("UNKNOWN: it may have taken effect")) == set()
    assert in_chat(second(), writes=[replace(WRITE, at=9.5)]) == {"Briefed"}
    for words in (DONE.replace("w/1", "w/9"), "NOT DONE: it had no effect", "FAILED, and", "UNDONE: it"):
        assert in_chat(second(words)) == {"Briefed"}
    assert in_chat(second("FAILED, and"), logs.Failed("w/1", "i", 7)) == set()


def test_a_briefing_tells_of_every_call_of_a_turn_that_was_cut_short():
    silent = second("")
    assert in_chat(silent) == {"Briefed"}
    assert in_chat(silent, logs.Finished("i", "r", 7)) == in_chat(silent, LOSS) == set()
    assert in_chat(replace(silent, briefing="There were more calls than these, and")) == set()


def test_a_conversation_that_starts_again_is_held_to_its_past_unless_there_was_a_loss():
    events = [Event(1, "created", 50), replace(CANCELLED, sequence=2, epoch=51)]
    nothing = replace(RECEIPT, epoch=51, entries=[], outcome="cancelled_before_execution")
    lines = [FIRST, BOOKING, Audit("i", 31, History("i", 30, 31, events), nothing)]
    assert {found.guarantee for found in checks.check(Evidence(lines, [WRITE]))} == {"Account", "Certain"}
    assert checks.check(Evidence([*lines, LOSS], [WRITE])) == []


def test_a_revocation_races_only_with_an_operation_that_is_under_way():
    def racing(**changed):
        return report.of_run(7, evidence(**changed), [], 0, 40).counts["racing_revocations"]

    assert (racing(), racing(writes=[replace(WRITE, at=10.5)])) == (0, 1)
    assert racing(writes=[replace(WRITE, at=10.5)], cancel=replace(CANCEL, scope="b")) == 0


def test_nothing_may_be_lost_in_a_failover():
    failover, recovered = Fault("fail_over", "redis", 7, 8), [*EVENTS, Event(99, "recovered")]
    assert broken(failover, receipt=DOUBTFUL) == broken(failover, events=recovered) == {"Durable"}
    assert broken(LOSS, receipt=DOUBTFUL, events=recovered) == set()


def test_an_archive_agrees_with_its_tombstone_and_has_nothing_open():
    assert broken(receipt=replace(RECEIPT, archived=1)) == set()
    assert broken(receipt=replace(RECEIPT, archived=0)) == {"Archived"}
    left_open = replace(RECEIPT, archived=0, certain=False, entries=[Entry("k", "r", 1, "ambiguous")])
    assert broken(receipt=left_open) == {"Archived"}


@pytest.mark.parametrize(
    "figure", ["already_ended", "committed", "reopened", "ended_earlier", "stopped_runs", "dropped_tasks"]
)
def test_each_count_of_a_group_is_held_to_its_members(figure):
    members = [
        logs.Member("i", 2, "committed_before_cancel", 1, True, False, 2, 3),
        # The group's stop takes no credit for what ended this one.
        logs.Member("j", 2, "cancelled_before_execution", 0, False, True, 5, 7),
    ]
    right = logs.GroupReceipt("g", 12, 13, True, {"committed_before_cancel": 1}, 1, 1, 1, 0, 2, 3, members)
    wrong = replace(right, **{figure: getattr(right, figure) + 1})
    assert (broken(right), broken(wrong)) == (set(), {"Group"})
    assert broken(wrong, replace(LOSS, began=12.1, at=12.5)) == set()


def test_settles():
    unsure = replace(RECEIPT, certain=False)
    assert broken(receipt=replace(unsure, settled=False)) == {"Settles"}
    assert broken(receipt=replace(RECEIPT, live_runs=1)) == {"Settles"}
    assert broken(receipt=replace(unsure, entries=[Entry("k", "r", 1, "not_found")])) == {"Settles"}
    assert broken(replace(CREATE, intent="never audited")) == {"Settles"}
    assert broken(logs.Trouble("plane0 ended by itself", 9)) == {"Settles"}


def test_a_timeline_has_the_proof_and_the_faults_around_it_and_nothing_else():
    given = evidence(LATE, Fault("drop_events", "worker0", 9, 14), Fault("kill_plane", "plane0", 1, 2))
    [shown] = report.of_run(7, given, checks.check(given), 0, 40).examples
    assert [" ".join(line.split()) for line in shown.timeline] == [
        "9.000 fault: drop_events of worker0, for 5.0 s",
        "10.000 the owner asks for cancel in scope '' (c2)",
        "11.000 c2 is answered: made, epoch 2",
        "12.000 run r asks for k, epoch 1, scope 'a'",
        "13.000 run r starts attempt 1 at k, as w/2",
    ]


def test_a_line_is_read_only_once_it_is_whole(tmp_path):
    log, reader, path = logs.Log(tmp_path, "w"), logs.Reader(tmp_path), tmp_path / "w.jsonl"
    log.write(CALL)
    log.write(LATE)
    log.close()
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    assert reader.lines() == [CALL]
    path.write_bytes(whole)
    assert reader.lines() == [CALL, LATE]


def test_the_checker_imports_nothing_that_it_judges():
    files = [*Path(checks.__file__).parent.glob("*.py"), Path(logs.__file__)]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = [f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names]
    names += [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    ours = [name for name in names if name.startswith("rescind")]
    assert ours
    assert all(name.startswith((checks.__name__, logs.__name__)) for name in ours)
