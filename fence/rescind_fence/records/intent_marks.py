"""What runs and the gate leave on an intent for its readers. None of it fences or permits anything."""

from msgspec import Struct

from rescind_fence.model.intents import Uptake
from rescind_fence.transactions import IntentKeys, Query, codec, index, queries
from rescind_fence.transactions.steps import Add, Drop, Equals, Guard, Put, Remove, Write

_UPTAKE = "uptake\0"
_DENIAL = "denial"
_FINAL = "final\0"
_LAST_ACTIVITY = "stirred"
_CALLS_MARKED = "calls-marked"
_STUCK = "stuck\0"
# In a partition's listing of a tenant: intents that may be blocked. A reader checks whether each still is.
STUCK = index.starting(_STUCK)


class Denial(Struct, frozen=True):
    """Policy forbade an effect, and nothing has been admitted since."""

    version: int
    policy: int
    message: str


def uptake(keys: IntentKeys, version: int) -> Query[Uptake | None]:
    return queries.record(keys.state, f"{_UPTAKE}{version}", Uptake)


def take_up(keys: IntentKeys, version: int, made: Uptake) -> Write:
    return Put(keys.state, f"{_UPTAKE}{version}", codec.dump(made))


def denial(keys: IntentKeys) -> Query[Denial | None]:
    return queries.record(keys.state, _DENIAL, Denial)


def set_denial(keys: IntentKeys, made: Denial | None) -> list[Write]:
    mark = Put(keys.state, _DENIAL, codec.dump(made)) if made else Drop(keys.state, _DENIAL)
    return [mark, set_stuck(keys, made is not None)]


def set_stuck(keys: IntentKeys, stuck: bool) -> Write:
    return (Add if stuck else Remove)(keys.partition.intents(keys.tenant), _STUCK + keys.id)


def final(keys: IntentKeys, version: int) -> Query[str | None]:
    """The key of the operation that a run has called this version's last."""
    return queries.text(keys.state, f"{_FINAL}{version}")


def set_final(keys: IntentKeys, version: int, key: str) -> Write:
    return Put(keys.state, f"{_FINAL}{version}", key)


def last_activity(keys: IntentKeys) -> Query[int | None]:
    """When revoked work last did anything: a run ended, or an operation moved."""
    return queries.number(keys.state, _LAST_ACTIVITY)


def set_last_activity(keys: IntentKeys, now: int) -> Write:
    return Put(keys.state, _LAST_ACTIVITY, str(now))


def calls_marked(keys: IntentKeys) -> Query[int | None]:
    """How many events have been searched for unanswered tool calls. None if there is no more to search."""
    return queries.text(keys.state, _CALLS_MARKED).map(lambda n: None if n == "all" else int(n or 0))


def calls_still_marked(keys: IntentKeys, events: int) -> Guard:
    return Equals(keys.state, _CALLS_MARKED, str(events) if events else None)


def all_calls_marked(keys: IntentKeys) -> Guard:
    return Equals(keys.state, _CALLS_MARKED, "all")


def set_calls_marked(keys: IntentKeys, events: int | None) -> Write:
    return Put(keys.state, _CALLS_MARKED, "all" if events is None else str(events))
