"""The summaries that an intent is given when it is created, and which changes to it remove summaries."""

from rescind_fence.model.groups import TENANT
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.records import group_summaries as records
from rescind_fence.records import groups, intents
from rescind_fence.transactions import IntentKeys, Txn


def on_creation(keys: IntentKeys, state: intents.State) -> Txn:
    """Until something is done with an intent, its generations at creation say how it stands to any stop."""
    generations = groups.generations(state.groups)
    # Or it could join behind the walk of a cancel that covers it.
    txn, tenant = Txn(groups.not_stopped_since(keys, generations)), dict(generations).get(TENANT, 0)
    for group, own in generations:
        txn.write(*records.add(keys, f"{records.prefix(group, state.era, records.UNUSED)}{own} {tenant}"))
    return txn


def on_change(keys: IntentKeys, state: intents.State, made: Revocation | None) -> Txn:
    """`Reading.of_unused` allows for pauses, and for the cancels of its own group and of the tenant."""
    if made is None or made.group is None:
        return records.remove(keys, state.summaries)
    if made.kind is not StopKind.CANCELLED or made.group == TENANT:
        return Txn()
    others = [summary for summary in state.summaries if records.group_of(summary) != made.group]
    return records.remove(keys, state.summaries, others)
