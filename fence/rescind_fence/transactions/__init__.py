"""Redis reads, guards and writes as plain data, so that rules can build them with no I/O."""

from rescind_fence.transactions.codec import Stored
from rescind_fence.transactions.context import RequestContext, system
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys

__all__ = ["IntentKeys", "PartitionKeys", "RequestContext", "Stored", "system"]
