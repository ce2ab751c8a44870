"""How acknowledgements are stored: one record for each agent of an intent."""

from rescind_fence import limits
from rescind_fence.model.acknowledgements import Acknowledgements
from rescind_fence.transactions import IntentKeys, Query, Txn, codec, queries
from rescind_fence.transactions.steps import Equals, Put

_SEQUENCE = "acknowledgements"


def sequence(keys: IntentKeys) -> Query[int | None]:
    return queries.number(keys.state, _SEQUENCE)


def of(keys: IntentKeys, agent: str, after: int) -> Query[Acknowledgements]:
    stored = queries.record(keys.values, _field(agent), Acknowledgements)
    return stored.map(lambda found: found if found and found.sequence > after else Acknowledgements())


def save(keys: IntentKeys, agent: str, before: int | None, made: Acknowledgements) -> Txn:
    return Txn(
        [Equals(keys.state, _SEQUENCE, None if before is None else str(before))],
        [Put(keys.state, _SEQUENCE, str(made.sequence)), Put(keys.values, _field(agent), codec.dump(made))],
    )


def _field(agent: str) -> str:
    return f"acknowledgements:{limits.digest(agent)}"
