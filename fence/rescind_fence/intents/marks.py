"""What runs and the gate leave on an intent for its readers. None of it fences or permits anything."""

from msgspec import Struct

from rescind_fence.intents.model import Uptake
from rescind_fence.store import codec
from rescind_fence.store.keys import IntentKeys
from rescind_fence.store.txn import Drop, Get, Put, Query, Write, optional

_UPTAKE = "uptake\0"
_DENIAL = "denial"
_FINAL = "final\0"


class Denial(Struct, frozen=True):
    """Policy forbade an effect, and nothing has been admitted since."""

    version: int
    policy: int
    message: str


def uptake(keys: IntentKeys, version: int) -> Query[Uptake | None]:
    return optional(Get(keys.state, f"{_UPTAKE}{version}"), codec.parser(Uptake))


def take_up(keys: IntentKeys, version: int, made: Uptake) -> Write:
    return Put(keys.state, f"{_UPTAKE}{version}", codec.dump(made))


def denial(keys: IntentKeys) -> Query[Denial | None]:
    return optional(Get(keys.state, _DENIAL), codec.parser(Denial))


def set_denial(keys: IntentKeys, made: Denial | None) -> Write:
    return Put(keys.state, _DENIAL, codec.dump(made)) if made else Drop(keys.state, _DENIAL)


def final(keys: IntentKeys, version: int) -> Query[str | None]:
    """The key of the operation that a run has called this version's last."""
    return optional(Get(keys.state, f"{_FINAL}{version}"), str)


def set_final(keys: IntentKeys, version: int, key: str) -> Write:
    return Put(keys.state, f"{_FINAL}{version}", key)
