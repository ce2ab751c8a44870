"""The part of a run that makes work durable, and stops it in good order."""

import asyncio
import inspect
import os
import subprocess
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

from rescind import _values
from rescind._errors import Revoked
from rescind._facts import RunFacts
from rescind._invoke import call_to_the_end
from rescind._subprocesses import supervise
from rescind._tether import Command
from rescind_fence.errors import Invalid
from rescind_fence.kept.model import ListKept, Recall, Save, Shelf, Stamped
from rescind_fence.wire import Page

P = ParamSpec("P")
R = TypeVar("R")

_in_step = ContextVar("in_step", default=False)


class Steps(RunFacts):
    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def step(self, name: str, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function and keep its result. Under the same version, a step that finished is not repeated.

        A cancel interrupts it. A pause or a drain lets it finish within the stop window, and keeps that.
        """
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise Invalid("step takes a function and then its arguments, as in run.step('fetch', fetch, url)")
        holder, returns = self._holder, _values.annotations_of(function).get("return", Any)
        holder.require()
        kept = await holder.ask(Recall(self._shelf, name, True, self.version))
        if kept and kept.version == self.version and not kept.stale:
            return _values.restore(kept.value, returns)
        holder.require()
        if holder.fenced_beneath(self._scope):
            await self._confirm()

        async def do_and_keep() -> Any:
            _in_step.set(True)
            value = await call_to_the_end(partial(function, *args, **kwargs), function)
            return await self._save(name, _values.plain(f"the result of the step {name!r}", value), step=True)

        # As JSON gives it back, so that the first attempt sees what a later one will.
        return _values.restore(await self._carry(do_and_keep(), may_finish=True), returns)

    async def checkpoint(self, value: Any, name: str = "state") -> None:
        """Keep a value for later attempts. A run that is stopping may still do so."""
        self._holder.require_open()
        await self._save(name, _values.plain("the checkpoint", value), step=False)

    async def restore(self, name: str = "state") -> Stamped | None:
        """The latest checkpoint of this name. If it is `stale`, an older version made it."""
        return await self._holder.ask(Recall(self._shelf, name, False, self.version))

    async def kept(self, *, cursor: str | None = None) -> Page[Stamped]:
        """This task's steps and checkpoints under every version, a page at a time."""
        return await self._holder.ask(ListKept(self._shelf, cursor))

    def on_stop(self, function: Callable[[Revoked], object]) -> None:
        """Call a function if the run is stopped: after its body, latest first, and within the stop window."""
        if not callable(function):
            raise Invalid("on_stop takes a function, which is called with the Revoked error")
        self._holder.require_open()
        self._holder.stop_hooks.append(lambda stop: call_to_the_end(partial(function, stop), function))

    async def execute(
        self,
        command: Command,
        *,
        input: bytes | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a program, without a shell. A stop sends its group SIGTERM, and SIGKILL after the window."""
        if not (command := _values.sequence("command", command)):
            raise Invalid("the command is empty")
        self._holder.require()
        ended = await self._carry(
            supervise(command, input, cwd, env, self._holder.window), may_finish=_in_step.get()
        )
        if check:
            ended.check_returncode()
        return ended

    @property
    def _shelf(self) -> Shelf:
        return Shelf(self._holder.intent, self._holder.authority.mandate.task, self._scope)

    async def _save(self, name: str, value: Any, *, step: bool) -> Any:
        holder = self._holder
        saved = await holder.ask(Save(holder.authority, self._scope, name, value, step))
        if saved.refusal:
            holder.refuse(saved.refusal)
        return saved.earlier.value if saved.earlier else value

    async def _carry(self, work: Coroutine[Any, Any, R], *, may_finish: bool) -> R:
        holder = self._holder
        task = holder.underway.start(work, may_finish=may_finish)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # After a stop, what becomes of it depends on the kind of stop.
            if not holder.token.revoked:
                task.cancel()
            raise
        if task.cancelled():
            holder.require()
        return task.result()
