from rescind_fence.store.replication import Quorum


def seen(*counts, under_sentinel=True):
    """A count each second, from 0."""
    quorum = Quorum(under_sentinel=under_sentinel)
    quorum.follow(("old", 1))
    for now, online in enumerate(counts):
        quorum.see(online, now)
    return quorum


def test_under_sentinel_a_replica_that_has_left_counts_for_three_seconds():
    assert [seen(2, 1, 1).size(now) for now in (2, 3.9, 4)] == [2, 2, 1]
    assert seen(2, 1, under_sentinel=False).size(1) == 1


def test_a_second_departure_does_not_lower_what_the_first_asked_for():
    assert [seen(2, 1, 0).size(now) for now in (2, 4.9, 5)] == [2, 2, 0]


def test_the_wait_ends_with_a_new_primary_and_not_with_a_new_connection():
    quorum = seen(2, 1)
    quorum.follow(("old", 1))
    assert quorum.size(1) == 2
    quorum.follow(("new", 1))
    quorum.see(1, 1)
    assert quorum.size(1) == 1


def test_half_of_three_or_more_are_asked_for_however_few_are_left():
    assert [seen(most, 0).size(60) for most in (2, 3, 4, 5)] == [0, 2, 2, 3]
