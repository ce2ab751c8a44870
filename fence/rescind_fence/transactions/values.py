"""Users' values: arguments, results and checkpoints. They are bare JSON, beside the records."""

from typing import Any

import msgspec

from rescind_fence.transactions.keys import IntentKeys
from rescind_fence.transactions.steps import Get
from rescind_fence.transactions.txn import Query, optional

# In a tuple, since a value may itself be None.
Boxed = tuple[Any] | None


def read(keys: IntentKeys, field: str) -> Query[Boxed]:
    return optional(Get(keys.values, field), lambda stored: (msgspec.json.decode(stored),))
