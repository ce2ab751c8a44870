"""Declaring tasks. Calling one builds a call; `client.submit` and `run.spawn` queue it."""

import random
from collections.abc import Callable
from typing import Any, Generic, Literal, ParamSpec

from rescind._effects.declaration import Declared
from rescind._errors import Ambiguous, NotCommitted, Refused
from rescind._run.ending import leaves
from rescind_fence import limits
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.runs import TaskCall

P = ParamSpec("P")
Isolation = Literal["none", "process"]

# An ambiguous operation counts: the retry is held back until it has been settled.
_TRANSIENT = (ConnectionError, TimeoutError, Unavailable, NotCommitted, Ambiguous)
_LONGEST_BACKOFF = 600


class TaskFunction(Declared, Generic[P]):
    """A function that workers run from the queue, under its `name`. `@worker.task` makes one.

    Calling it runs nothing, and builds a `TaskCall` for `Client.submit` or `Run.spawn`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        attempts: int,
        backoff: float,
        retry_on: tuple[type[Exception], ...],
        isolation: Isolation,
    ) -> None:
        limits.name("task name", name)
        limits.between("attempts", attempts, 1)
        limits.seconds("backoff", backoff, 0, limits.DELAY_SECONDS)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in retry_on):
            raise Invalid("retry_on takes a list of exception classes")
        if isolation not in ("none", "process"):
            raise Invalid(f"isolation must be 'none' or 'process', not {isolation!r}")
        super().__init__(function, f"the task {name!r}", "Run")
        self.name = name
        self._attempts, self._backoff, self._retry_on = attempts, backoff, (*_TRANSIENT, *retry_on)
        self._isolated = isolation == "process"
        if self._isolated and "<" in getattr(function, "__qualname__", "<"):
            raise Invalid(f"{self._what} is isolated, so it must be defined at the top level of a module")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> TaskCall:
        arguments = self._parameters.encode(self._bind(*args, **kwargs).arguments)
        self._parameters.require_return(arguments)
        return TaskCall(self.name, arguments.queued())

    def _again_in(self, error: BaseException, failures: int) -> float | None:
        """Seconds until the next attempt; None if there should not be one."""
        if failures + 1 >= self._attempts or not all(
            isinstance(leaf, self._retry_on) or told_to_wait(leaf) for leaf in leaves(error)
        ):
            return None
        longest = max(self._backoff, _LONGEST_BACKOFF)
        return min(self._backoff * 2.0 ** min(failures, 60) * random.uniform(1, 1.25), longest)


def told_to_wait(error: BaseException) -> bool:
    return isinstance(error, Refused) and (error.decision.retryable or bool(error.decision.awaits))
