"""Redis reads, guards and writes as plain data, so that rules can build them with no I/O."""

from rescind_fence.transactions.codec import Stored
from rescind_fence.transactions.context import RequestContext, system
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys
from rescind_fence.transactions.txn import Plan, Query, Txn, build, constant, each, one, optional, together

__all__ = [
    "IntentKeys",
    "PartitionKeys",
    "Plan",
    "Query",
    "RequestContext",
    "Stored",
    "Txn",
    "build",
    "constant",
    "each",
    "one",
    "optional",
    "system",
    "together",
]
