"""The part of a run that makes work durable, and stops it in good order."""

import asyncio
import inspect
import os
import subprocess
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, ParamSpec, TypeVar, overload

import anyio

from rescind import _values
from rescind._errors import Revoked
from rescind._facts import Frame, RunFacts, frames
from rescind._invoke import call_to_the_end
from rescind._subprocesses import supervise
from rescind._tether import Command
from rescind._token import Token, noticed
from rescind._underway import to_the_end, unwrap
from rescind_fence.errors import Invalid
from rescind_fence.kept.model import Label, ListKept, Recall, Save, Shelf, Stamped
from rescind_fence.wire import Page

P = ParamSpec("P")
R = TypeVar("R")
# A step's result, and how far it read each mailbox.
Outcome = tuple[Any, dict[str, int]]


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
        holder, place = self._holder, (self._scope, name)
        label = Label(name, True, holder.task.name if holder.task else "")
        label.check()
        holder.require()
        if place in holder.steps:
            raise Invalid(f"this run already has a step named {name!r}; in a loop, put a number in the name")
        holder.steps.add(place)
        try:
            value, read = await self._recall(label) or await self._carry(
                partial(self._do_and_keep, label, partial(function, *args, **kwargs), function),
                may_finish=True,
            )
        except BaseException:
            holder.steps.discard(place)
            raise
        self._has_read(read)
        # As JSON gives it back, so that the first attempt sees what a later one will.
        return _values.restore(value, _values.annotations_of(function).get("return", Any))

    async def checkpoint(self, value: Any, name: str = "state") -> None:
        """Keep a value for later attempts. A run that is stopping may still do so."""
        self._holder.require_open()
        await self._save(Label(name), _values.plain("the checkpoint", value), {})

    async def restore(self, name: str = "state") -> Stamped | None:
        """The latest checkpoint of this name. If it is `stale`, an older version made it."""
        found = await self._holder.ask(Recall(self._shelf, Label(name), self.version))
        return found.stamped if found else None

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
        await self._require_scope()
        ended = await self._carry(
            partial(supervise, command, input, cwd, env, self._holder.window), may_finish=bool(self._frames)
        )
        if check:
            ended.check_returncode()
        return ended

    @property
    def _shelf(self) -> Shelf:
        return Shelf(self._holder.intent, self._holder.authority.mandate.task, self._scope)

    async def _recall(self, label: Label) -> Outcome | None:
        """None if the step has to be run, and may be."""
        holder = self._holder
        kept = await holder.ask(Recall(self._shelf, label, self.version))
        if kept and kept.stamped.version == self.version and not kept.stamped.stale:
            return kept.stamped.value, kept.read
        await self._require_scope()
        return None

    async def _require_scope(self) -> None:
        self._holder.require()
        if self._holder.fenced_beneath(self._scope):
            await self._confirm()

    async def _do_and_keep(
        self, label: Label, call: Callable[[], Any], function: Callable[..., Any]
    ) -> Outcome:
        frames.set((*frames.get(), frame := Frame(self._holder, label.name, {})))
        noticed.set(stops := set[Token]())
        value = await call_to_the_end(call, function)
        # One that was interrupted, or knew of the stop, may have returned with its work half done.
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.token in stops:
            raise self.token._error()
        return await self._save(
            label, _values.plain(f"the result of the step {label.name!r}", value), frame.read
        )

    async def _save(self, label: Label, value: Any, read: dict[str, int]) -> Outcome:
        holder = self._holder
        saved = await holder.ask(Save(holder.authority, self._scope, label, value, read))
        if saved.refusal:
            holder.refuse(saved.refusal)
        return (saved.earlier.stamped.value, saved.earlier.read) if saved.earlier else (value, read)

    async def _carry(self, work: Callable[[], Awaitable[R]], *, may_finish: bool) -> R:
        """Never leaves before the work has ended, so that what the caller holds open is there for it."""
        holder = self._holder
        piece = holder.underway.start(work, may_finish=may_finish)
        try:
            await asyncio.wait([piece.task])
        except asyncio.CancelledError:
            # After a stop, what becomes of it depends on the kind of stop.
            if not holder.token.revoked:
                piece.scope.cancel()
            await to_the_end(piece.task)
            raise
        value: R = unwrap(piece.task.result())
        if piece.scope.cancel_called:
            holder.require()
            raise Invalid("the run's body ended while this was under way")
        return value
