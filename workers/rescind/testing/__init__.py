"""A conformance check for an effect's probe, seal and `idempotent=True`. It needs no control plane."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rescind._effects.effect import Call, Effect
from rescind.testing._promises import BrokenPromise, ConformanceCheck
from rescind_fence.errors import Invalid

__all__ = ["BrokenPromise", "check_effect", "check_effect_blocking"]

_Fresh = Callable[[], Call[Any] | Awaitable[Call[Any]]]
_Count = Callable[..., int | Awaitable[int]]


async def check_effect(effect: Effect[..., Any], *, fresh: _Fresh, count: _Count, races: int = 20) -> None:
    """Perform, probe and seal the effect for real, and raise `BrokenPromise` if a receipt could be untrue.

    `fresh` returns a call of the effect with arguments that were never used. `count` takes the effect's
    own arguments, `op` included, and returns how many times that call has landed at the target.
    `races` is how often the effect is raced against its seal, and against its own retry.
    """
    if not isinstance(effect, Effect):
        raise Invalid(f"check_effect takes an effect, not {effect!r}")
    if not (effect._spec.checkable or effect._spec.idempotent):
        raise Invalid(f"{effect.name!r} has no probe or seal and is not idempotent, so it promises nothing")
    for name, function in (("fresh", fresh), ("count", count)):
        if not callable(function):
            raise Invalid(f"{name} must be a function, not {function!r}")
    effect._require_same_arguments("count", count)
    if not isinstance(races, int) or races < 1:
        raise Invalid(f"races must be a whole number from 1, not {races!r}")
    await ConformanceCheck(effect, fresh, count, races).run()


def check_effect_blocking(effect: Effect[..., Any], *, fresh: _Fresh, count: _Count, races: int = 20) -> None:
    """Run `check_effect` in a test that is not async. `fresh` and `count` run on the caller's thread."""
    if _in_event_loop():
        raise Invalid("an event loop is running on this thread: use `await check_effect(...)`")
    # With a factory, the runner leaves alone any loop that a test plugin has set for this thread.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(check_effect(effect, fresh=fresh, count=count, races=races))


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
