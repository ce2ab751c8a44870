"""Limits, backoff and fairness, decided with no server and no clock."""

from rescind_fence.transactions.jobs import BAND, Lane
from rescind_reconciler import Limit
from rescind_reconciler.checks.throttle import Candidate, Throttle, share_out
from rescind_reconciler.claims import Claim


def check(throttle, effect, answered, now):
    throttle.start(effect)
    throttle.end(effect, answered, now)


def test_no_second_holds_more_starts_than_the_rate():
    throttle, starts = Throttle(Limit(at_once=100, a_second=5)), []
    for now in range(0, 4000, 70):
        if throttle.room(now):
            check(throttle, "pay", True, now)
            starts.append(now)
    assert len(starts) == 20
    assert all(later - earlier >= 1000 for earlier, later in zip(starts, starts[5:], strict=False))
    assert (throttle.idle(starts[-1] + 999), throttle.idle(starts[-1] + 1000)) == (False, True)


def test_a_failing_check_rests_for_longer_each_time_and_slows_no_other_effect():
    throttle, starts = Throttle(Limit(8, 1000)), []
    for now in range(0, 20_000, 50):
        if throttle.room_for("broken", now):
            check(throttle, "broken", False, now)
            starts.append(now)

    rests = [later - earlier for earlier, later in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    assert rests == [50, 50, 100, 200, 400, 800, 1600, 3200, 5000, 5000]
    assert (throttle.room_for("broken", 30_000), throttle.room_for("sound", 20_000)) == (1, 8)
    check(throttle, "broken", True, 30_000)
    assert throttle.room_for("broken", 30_000) == 8


def test_finding_nobody_to_ask_is_not_the_targets_failure():
    throttle = Throttle(Limit(8, 1000))
    for _ in range(10):
        check(throttle, "pay", None, 0)
    assert throttle.room_for("pay", 0) == 8


def test_slots_go_to_the_least_busy_tenant_and_past_a_target_that_is_full():
    lanes = (
        [Lane("big", "bank", "pay")] * 10 + [Lane("big", "mail", "send")] + [Lane("small", "bank", "pay")] * 2
    )
    candidates = [Candidate(turn, lane, turn) for turn, lane in enumerate(lanes)]
    throttles = {lane.owner: Throttle(Limit(at_once=2)) for lane in lanes}

    assert share_out(candidates, throttles, {"big": 5}, room=2, now=0) == [11, 12]
    assert share_out(candidates, throttles, {}, room=8, now=0) == [0, 11, 1, 12, 10]


def test_a_low_rank_goes_first_once_it_has_waited_long_enough():
    def turn(rank, due):
        return Claim(None, "", None, rank * BAND + due).turn(ageing=10_000)

    assert turn(0, due=29_000) < turn(3, due=0) < turn(0, due=31_000)


def test_a_slow_check_counts_until_a_second_after_its_end_since_it_may_reach_the_target_late():
    throttle = Throttle(Limit(at_once=8, a_second=1))
    throttle.start("pay")
    assert throttle.room(2000) == 0
    throttle.end("pay", True, 2000)
    assert (throttle.room(2999), throttle.room(3000)) == (0, 1)
