"""The calls of a run that keep work for later attempts, run programs, and react to a stop."""

import asyncio
import inspect
import os
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import anyio

from rescind import _values
from rescind._cancellation.activities import unwrap, wait_uninterrupted
from rescind._cancellation.token import Token, noticed
from rescind._effects.dependencies import Step, declared
from rescind._effects.invoke import call_uninterrupted
from rescind._errors import Refused, Revoked
from rescind._run import subprocesses
from rescind._run.properties import Frame, RunProperties, frames
from rescind._shared.process_group import Command
from rescind_fence import limits
from rescind_fence.errors import Invalid, NotFound
from rescind_fence.model.artifacts import ARGUMENTS, UNDONE, VERSION, WHOLE_VERSION, Dependencies
from rescind_fence.model.checkpoints import CheckpointOwner, Label, ListKept, Recall, Recalled, Save, Stamped
from rescind_fence.model.notes import MarkStep, StepState
from rescind_fence.wire import Page

P = ParamSpec("P")
R = TypeVar("R")


class _Declaration(NamedTuple):
    label: Label
    # Empty for a step that depends on its whole version.
    depends_on: Dependencies = Dependencies()
    inputs: str = ""
    replaces: str = ""


class _Outcome(NamedTuple):
    value: _values.Encoded
    # How far it read each mailbox.
    read: dict[str, int]
    depends_on: Dependencies | None
    version: int
    artifact: str

    @classmethod
    def of(cls, kept: Recalled) -> "_Outcome":
        value = _values.Encoded.read(kept.stamped.value, kept.stamped.exact)
        return cls(value, kept.read, kept.depends_on, kept.stamped.version, kept.artifact)


class StepCalls(RunProperties):
    @overload
    async def step(
        self, name: str | Step, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def step(
        self, name: str | Step, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    async def step(self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, async or plain, and keep its result, so that a later attempt does not repeat it.

        `name` must be unique within the scope. The result is kept for this version; with a `Step` as the
        name, it is kept for later versions too, until something that it depends on changes. A function that
        returns an object must name its class in its return annotation.

        A cancel interrupts the step, and nothing is kept. A pause or a drain lets it finish within the stop
        window. An interrupted step runs again from its start, so whatever changes the world belongs in an
        effect.
        """
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise Invalid("step takes a function and then its arguments, as in run.step('fetch', fetch, url)")
        run_state, declaration = self._state, self._declare(name, function, args, kwargs)
        place = self._scope, declaration.label.name
        run_state.require()
        if place in run_state.progress.steps:
            raise Invalid(
                f"this run already has a step named {place[1]!r}; in a loop, put a number in the name"
            )
        run_state.progress.steps[place] = None
        try:
            outcome = await self._recall_or_do(declaration, partial(function, *args, **kwargs), function)
            # As the ledger gives it back, so that the first attempt sees what a later one will.
            value = _values.restore(
                f"the result of the step {place[1]!r}", outcome.value, _values.return_type(function)
            )
        except BaseException as error:
            del run_state.progress.steps[place]
            # An enclosing step that goes on without it has dependencies that nobody declared.
            self._depend_on(stray=False)
            if isinstance(error, Exception):
                await self._update_plan(place[1], StepState.PENDING, f"it raised {type(error).__name__}")
            raise
        run_state.progress.steps[place] = outcome.value.digest
        self._has_read(outcome.read)
        self._depend_on(outcome.depends_on or WHOLE_VERSION, stray=False)
        kept_from = f"kept from version {outcome.version}" if outcome.version < self.version else ""
        await self._update_plan(place[1], StepState.COMPLETED, kept_from, outcome.artifact)
        return value

    async def checkpoint(self, value: Any, name: str = "state") -> None:
        """Keep a value under `name` for later attempts to `restore`.

        A run that is stopping may still do so.
        """
        self._state.require_open()
        self._depend_on()
        kept = _values.dump("the checkpoint", value, hide=self._state.progress.secrets)
        await self._save(_Declaration(Label(name)), kept, {})

    async def restore(self, name: str = "state", *, as_type: Any = None) -> Stamped | None:
        """Read the latest checkpoint of this name, or None. If it is `stale`, a stopped version made it.

        `as_type` names the classes in it. Without it, an object is given as a dict of its fields.
        """
        self._depend_on()
        found = await self._state.ask(Recall(self._checkpoint_owner, Label(name), self.version))
        return _values.restored(found.stamped, as_type) if found else None

    async def kept(self, *, cursor: str | None = None) -> Page[Stamped]:
        """List this task's steps and checkpoints under every version."""
        page = await self._state.ask(ListKept(self._checkpoint_owner, cursor))
        return Page([*map(_values.restored, page.items)], page.cursor)

    def on_stop(self, function: Callable[[Revoked], object]) -> None:
        """Register a function, async or plain, to be called with the `Revoked` if the run is stopped.

        Such functions run after the body, latest first, and within the stop window. They may checkpoint.
        """
        if not callable(function):
            raise Invalid("on_stop takes a function, which is called with the Revoked error")
        self._state.require_open()
        self._state.stop_hooks.append(lambda stop: call_uninterrupted(partial(function, stop), function))

    async def execute(
        self,
        command: Command,
        *,
        input: bytes | None = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a program without a shell, as `subprocess.run` does, and capture its output as bytes.

        A stop ends the program and all its descendants, with SIGTERM and then SIGKILL. The command does not
        pass the gate, so use it for local work. With `check`, a failure raises `CalledProcessError`.
        """
        if not (command := _values.sequence("command", command)):
            raise Invalid("the command is empty")
        run_state, scope, in_step = self._state, self._scope, bool(self._frames)
        await subprocesses.authorize(command, run_state, scope)
        work = partial(subprocesses.supervise, command, input, cwd, env, run_state, scope, in_step)
        ended = await self._run_activity(work, may_finish=in_step)
        if check:
            ended.check_returncode()
        return ended

    @property
    def _checkpoint_owner(self) -> CheckpointOwner:
        return CheckpointOwner(self._state.intent, self._state.authority.mandate.task, self._scope)

    def _declare(
        self, step: str | Step, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> _Declaration:
        run_state, name = self._state, step.name if isinstance(step, Step) else step
        label = Label(name, True, run_state.task.name if run_state.task else "")
        label.check()
        if not isinstance(step, Step) or not step.depends_on:
            return _Declaration(label)
        earlier = [
            run_state.progress.steps.get((self._scope, s.name))
            for s in step.depends_on
            if isinstance(s, Step)
        ]
        if earlier:
            self._depend_on(stray=False)
        depends_on = declared(self.intent, [each for each in step.depends_on if not isinstance(each, Step)])
        if None in earlier:
            # It may be inside a step that was kept, so its result cannot be compared.
            depends_on |= WHOLE_VERSION
        given = {
            k: [v.scope] if isinstance(v, RunProperties) else v
            for k, v in (*enumerate(args), *kwargs.items())
        }
        called = getattr(getattr(function, "func", function), "__qualname__", "")
        try:
            inputs = _values.digest_of(f"the arguments of {name!r}", [depends_on, earlier, called, given])
        except Invalid as error:
            raise Invalid(
                f"{error}. They decide whether it is run again; bind the rest in a closure"
            ) from None
        return _Declaration(label, depends_on or Dependencies((ARGUMENTS,)), inputs)

    async def _recall_or_do(
        self, declaration: _Declaration, call: Callable[[], Any], function: Callable[..., Any]
    ) -> _Outcome:
        kept = await self._state.ask(
            Recall(self._checkpoint_owner, declaration.label, self.version, declaration.inputs)
        )
        if kept and kept.reusable:
            return _Outcome.of(kept)
        await self._require_scope()
        await self._update_plan(declaration.label.name, StepState.IN_PROGRESS)
        afresh = declaration._replace(replaces=kept.artifact if kept else "")
        return await self._run_activity(partial(self._do_and_keep, afresh, call, function), may_finish=True)

    async def _update_plan(self, name: str, state: StepState, why: str = "", artifact: str = "") -> None:
        """A step that is in the plan keeps its line there up to date."""
        run_state = self._state
        if (self._scope, name) in run_state.progress.planned and not run_state.token.revoked:
            # The plan may be another run's by now, or the step may have ended the intent.
            with suppress(NotFound, Refused):
                await self._note(MarkStep(name, state, why, artifact))

    async def _do_and_keep(
        self, declaration: _Declaration, call: Callable[[], Any], function: Callable[..., Any]
    ) -> _Outcome:
        name = declaration.label.name
        frames.set((*frames.get(), frame := Frame(self._state, name, self._scope, {}, [])))
        noticed.set(stops := set[Token]())
        self._state.progress.open_steps.append(frame)
        try:
            value = await call_uninterrupted(call, function)
        finally:
            self._state.progress.open_steps = [
                other for other in self._state.progress.open_steps if other is not frame
            ]
        # One that was interrupted, or knew of the stop, may have returned with its work half done.
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.token in stops:
            raise self.token._error()
        declaration = declaration._replace(
            depends_on=_final_dependencies(declaration.depends_on, frame.observed)
        )
        hide = self._state.progress.secrets
        result = _values.dump(f"the result of the step {name!r}", value, _values.return_type(function), hide)
        return await self._save(declaration, result, frame.read)

    async def _save(
        self, declaration: _Declaration, value: _values.Encoded, read: dict[str, int]
    ) -> _Outcome:
        run_state, (label, depends_on, inputs, replaces) = self._state, declaration
        saved = await run_state.ask_or_raise(
            Save(
                run_state.authority,
                self._scope,
                label,
                value.stored,
                read,
                depends_on or None,
                inputs,
                replaces,
            )
        )
        if saved.earlier:
            return _Outcome.of(saved.earlier)
        return _Outcome(value, read, depends_on, self.version, saved.artifact)

    async def _run_activity(self, work: Callable[[], Awaitable[R]], *, may_finish: bool) -> R:
        """Wait for the work to end even if cancelled, so that it can use what the caller holds open."""
        run_state = self._state
        activity = run_state.activities.start(work, may_finish=may_finish)
        try:
            await asyncio.wait([activity.task])
        except asyncio.CancelledError:
            # After a stop, what becomes of it depends on the kind of stop.
            if not run_state.token.revoked:
                activity.scope.cancel()
            await wait_uninterrupted(activity.task)
            raise
        value: R = unwrap(activity.task.result())
        if activity.scope.cancel_called:
            run_state.require()
            raise Invalid("the run's body ended while this was under way")
        return value


def _final_dependencies(declared: Dependencies, observed: Sequence[Dependencies]) -> Dependencies:
    """What a finished step depends on. Even one that is tied to its version does not outlast an undo."""
    distinct = list(dict.fromkeys(observed))
    if declared and len(distinct) <= limits.DEPENDENCIES:
        everything = reduce(or_, distinct, declared)
        if len(everything) <= limits.DEPENDENCIES:
            return everything
    performed = tuple(dict.fromkeys(key for each in distinct for key in each.operations))
    if len(performed) >= limits.DEPENDENCIES or any(UNDONE in each.parts for each in distinct):
        return Dependencies((VERSION, UNDONE))
    return Dependencies((VERSION,), operations=performed) if declared or performed else Dependencies()
