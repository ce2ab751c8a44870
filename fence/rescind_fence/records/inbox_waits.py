"""Who is waiting for what: open inbox requests, and the tasks that are parked on one or on a policy.

Whatever may end a wait schedules a review of the entries concerned, and so does the start of a wait.
Whichever comes second is seen by its review, so no wake-up is lost.
"""

from rescind_fence.transactions import IntentKeys, PartitionKeys, index
from rescind_fence.transactions.jobs import Job
from rescind_fence.transactions.steps import Lower, Span, Write

_WAITING = "waiting"
_POLICY = "policy-"


def for_policy(version: int) -> str:
    return f"{_POLICY}{version}"


def policy_in(awaits: str) -> int:
    """The policy whose replacement is awaited; 0 if it is an inbox request."""
    number = awaits.removeprefix(_POLICY)
    return int(number) if number != awaits and number.isdecimal() else 0


def entry(keys: IntentKeys, awaits: str, task: str = "") -> str:
    """In a partition's listing of a tenant. With no task, it is the request itself."""
    return index.join(_WAITING, keys.id, awaits, task)


def span(intent: str = "", awaits: str = "") -> Span:
    return index.starting(index.join(_WAITING, *filter(None, (intent, awaits)), ""))


def review(
    partition: PartitionKeys, tenant: str, due: int, intent: str = "", awaits: str = "", cursor: str = ""
) -> Write:
    return Lower(partition.jobs, Job("review", tenant, intent, f"{awaits}.{cursor}").member, due)
