"""Indexes the unsettled operations and clean-ups of each owner: a task, or a run that has no task.

While an owner has something waiting on those, it has an `aftermath` job. The job sleeps until one of them, or
the owner, changes.
"""

from rescind_fence.transactions import IntentKeys, index
from rescind_fence.transactions.jobs import BAND, Job, Rank
from rescind_fence.transactions.steps import MakeDue, Span, Write

UNSETTLED = "unsettled"
# Known to be under way at its target, which holds back clean-up and not a retry.
PENDING = "pending"
WAITING = "cleanup.waiting"
# The owner of every compensation that has been asked for.
UNDO = "undo"


def of(task: str, run: str = "") -> str:
    return f"task:{task}" if task else f"run:{run}"


def entry(family: str, owner: str, version: int, *rest: str) -> str:
    return index.join(family, owner, f"{version:016}", *rest)


def under(family: str, owner: str, first: int, last: int) -> Span:
    """An owner's entries of the versions from `first` to `last`."""
    return Span(f"[{entry(family, owner, first)}", f"({entry(family, owner, last + 1)}")


def obstacles(owner: str, version: int) -> list[Span]:
    """What holds back a task's next attempt. An older version's operations are the gate's affair."""
    return [under(UNSETTLED, owner, version, version), under(WAITING, owner, 0, version - 1)]


def review(keys: IntentKeys, owner: str, now: int) -> Write:
    return Job.of("aftermath", keys, owner).schedule(keys.partition.jobs, now, Rank.FOLLOW_UP)


def wake(keys: IntentKeys, owner: str) -> Write:
    return MakeDue(keys.partition.jobs, Job.of("aftermath", keys, owner).member, Rank.FOLLOW_UP * BAND)
