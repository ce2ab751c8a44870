"""The OpenAI Agents SDK has no hook for every run, so one that starts within a fenced tool is given hooks."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from agents import AgentsException, RunHooks
from agents.run import AgentRunner

from rescind._errors import Revoked
from rescind.tools._running import RunningTool, current

# That of the run under way, which no hook is given.
run_config = ContextVar[object]("run_config", default=None)


class AgentRevoked(Revoked, AgentsException):
    """The runner turns whatever leaves a tool into a `UserError`, unless it is one of the SDK's own."""

    @classmethod
    def of(cls, stop: Revoked) -> "AgentRevoked":
        return cls(stop.intent, stop.cause, stop.unresolved, stop.kind)


class _Watcher(RunHooks[Any]):
    def __init__(self, running: RunningTool, own: Any) -> None:
        self._running, self._own = running, own
        self._open: list[object] = []
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(_Watcher):
                setattr(self, name, getattr(own, name))

    async def on_llm_start(self, *given: Any) -> None:
        await self._own.on_llm_start(*given)
        self._begin(self._running.request_began)

    async def on_llm_end(self, *given: Any) -> None:
        self._end()
        await self._own.on_llm_end(*given)

    async def on_tool_start(self, *given: Any) -> None:
        await self._own.on_tool_start(*given)
        self._begin(self._running.tool_began)

    async def on_tool_end(self, *given: Any) -> None:
        self._end()
        await self._own.on_tool_end(*given)

    def close(self, _: object = None) -> None:
        """No hook tells of an error."""
        while self._open:
            self._end()

    def _begin(self, began: Callable[[object], None]) -> None:
        try:
            began(id := object())
        except Revoked as stop:
            raise AgentRevoked.of(stop) from None
        self._open.append(id)

    def _end(self) -> None:
        if self._open:
            self._running.ended(self._open.pop())


def _watcher(options: dict[str, Any]) -> _Watcher | None:
    running, own = current.get(), options.get("hooks") or RunHooks()
    # Hooks of the wrong kind are left for the runner to refuse.
    if running is None or not hasattr(own, "on_agent_start"):
        return None
    options["hooks"] = watcher = _Watcher(running, own)
    return watcher


_run: Any = AgentRunner.run
_stream: Any = AgentRunner.run_streamed


@functools.wraps(_run)
async def _watched(*args: Any, **options: Any) -> Any:
    watcher, outer = _watcher(options), run_config.set(options.get("run_config"))
    try:
        return await _run(*args, **options)
    finally:
        run_config.reset(outer)
        if watcher:
            watcher.close()


@functools.wraps(_stream)
def _watched_stream(*args: Any, **options: Any) -> Any:
    watcher, outer = _watcher(options), run_config.set(options.get("run_config"))
    try:
        result = _stream(*args, **options)
    finally:
        run_config.reset(outer)
    if watcher and result.run_loop_task:
        result.run_loop_task.add_done_callback(watcher.close)
    return result


AgentRunner.run = _watched  # type: ignore[method-assign]
AgentRunner.run_streamed = _watched_stream  # type: ignore[method-assign]


def watch() -> None:
    """Importing this module was all that it took."""
