"""pydantic-ai has no hook for every agent, so a run within a fenced tool is given a capability."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability

from rescind.tools._running import RunningTool, current


class _Watcher(AbstractCapability[Any]):
    def __init__(self, running: RunningTool) -> None:
        self._running = running

    async def wrap_model_request(self, ctx: object, *, request_context: Any, handler: Any) -> Any:
        return await self._during(self._running.request_began, lambda: handler(request_context))

    async def wrap_tool_execute(self, ctx: object, *, args: Any, handler: Any, **_: Any) -> Any:
        return await self._during(self._running.tool_began, lambda: handler(args))

    async def _during(self, began: Callable[[object], None], work: Callable[[], Awaitable[Any]]) -> Any:
        began(id := object())
        try:
            return await work()
        finally:
            self._running.ended(id)


_iterate: Any = Agent.iter


@functools.wraps(_iterate)
def _watched(*args: Any, **options: Any) -> Any:
    if running := current.get():
        options["capabilities"] = [*(options.get("capabilities") or ()), _Watcher(running)]
    return _iterate(*args, **options)


Agent.iter = _watched  # type: ignore[method-assign]


def watch() -> None:
    """Importing this module was all that it took."""
