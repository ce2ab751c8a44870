"""The options and the findings of `rescind doctor`."""

from typing import Literal

from msgspec import Struct

Level = Literal["ok", "warning", "problem"]


class Finding(Struct, frozen=True):
    check: str
    level: Level
    detail: str
    # Empty where all is well.
    fix: str = ""


class CheckOptions(Struct, frozen=True):
    """The first four fields must match the options of `rescind serve`."""

    redis_url: str
    nats_url: str
    replicas: int | None
    trust_redis: bool
    # Seconds for which work may wait for the reconciler or the journal.
    lag: float
