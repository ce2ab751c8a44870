"""A worker: task functions, the effects that they use, and how many run at once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, overload

import anyio

from rescind import _values
from rescind._client.client import Client, connect
from rescind._effects.effect import Effect
from rescind._shared import discovery
from rescind._worker.dispatch import Dispatcher
from rescind._worker.task_functions import Isolation, TaskFunction
from rescind_fence import limits
from rescind_fence.errors import Forbidden, Invalid
from rescind_fence.requests import Role

P = ParamSpec("P")


class _Decorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], object], /) -> TaskFunction[P]: ...


class Worker:
    """A set of task functions, which takes tasks from the queue and runs up to `concurrency` at once.

    Start it with `rescind worker module:name`, or with `serve`. The other options are those of `connect`.
    """

    def __init__(
        self,
        *,
        effects: Iterable[Effect[..., Any]] = (),
        concurrency: int = 100,
        timeout: float = 5,
        lease: float = 30,
        stop_window: float = 10,
        labels: Sequence[str] = (),
    ) -> None:
        self.concurrency = concurrency
        self._options: dict[str, Any] = {"timeout": timeout, "lease": lease, "stop_window": stop_window}
        self._options |= {
            "effects": _values.sequence("effects", effects),
            "labels": _values.sequence("labels", labels),
        }
        self._functions: dict[str, TaskFunction[...]] = {}

    @overload
    def task(self, function: Callable[Concatenate[Any, P], object], /) -> TaskFunction[P]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        attempts: int = 3,
        backoff: float = 1,
        retry_on: Iterable[type[Exception]] = (),
        isolation: Isolation = "none",
    ) -> _Decorator: ...
    def task(
        self,
        function: Callable[..., object] | None = None,
        /,
        *,
        name: str | None = None,
        attempts: int = 3,
        backoff: float = 1,
        retry_on: Iterable[type[Exception]] = (),
        isolation: Isolation = "none",
    ) -> Any:
        """Declare a task from a function that takes a `Run` first. A plain one gets a blocking run.

        A task goes to any worker that has its `name`. A transient failure, or an exception in `retry_on`, is
        tried up to `attempts` times in all, after a wait that starts at `backoff` seconds and doubles.

        A stop cancels an async task, while a plain one has to notice its token. With `isolation="process"`,
        each attempt has a process of its own, which is killed when the stop window ends. The function must
        then be at the top level of a module.
        """
        transient = _values.sequence("retry_on", retry_on)

        def declare(function: Callable[..., object]) -> TaskFunction[...]:
            called = getattr(function, "__name__", "") if name is None else name
            made: TaskFunction[...] = TaskFunction(function, called, attempts, backoff, transient, isolation)
            limits.count("tasks in this worker", len(self._functions) + 1, limits.TASK_NAMES)
            if self._functions.setdefault(called, made) is not made:
                raise Invalid(f"this worker already has a task named {called!r}")
            return made

        if function is not None and not callable(function):
            raise Invalid(f"task takes its options by name, as in task(name={function!r})")
        return declare if function is None else declare(function)

    @asynccontextmanager
    async def serve(self, url: str | None = None, token: str | None = None) -> AsyncIterator[Client]:
        """Connect, give the `Client`, and run tasks for the length of an `async with` block.

        Leaving the block drains the worker: effects and steps finish, and tasks go back to the queue.
        """
        async with self._dispatching(url, token) as (client, _):
            yield client

    @asynccontextmanager
    async def _dispatching(
        self, url: str | None = None, token: str | None = None
    ) -> AsyncIterator[tuple[Client, Dispatcher]]:
        if not isinstance(self.concurrency, int) or self.concurrency < 1:
            raise Invalid(f"concurrency must be a whole number from 1, not {self.concurrency!r}")
        profile = discovery.find(url, token)
        async with connect(url, token, **self._options) as client:
            if (role := client.principal.role) not in (Role.WORKER, Role.ADMIN):
                raise Forbidden(f"a worker needs a worker's token, and this one's role is {role}")
            dispatcher = Dispatcher(client._session, profile, dict(self._functions), self.concurrency)
            taking = client._session.background.spawn(dispatcher.run())
            try:
                yield client, dispatcher
            finally:
                if not client._session.inherited:
                    taking.cancel()
                    with anyio.CancelScope(shield=True):
                        await asyncio.wait([taking])
                        await dispatcher.drain()
