"""The same client for scripts and thread-based frameworks. The async one runs behind it, on its own thread.

Nothing can interrupt a blocking run's body. It learns of a stop from `perform`, `check` or its token,
and its `with` raises `Revoked` either way.
"""

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from anyio.from_thread import BlockingPortal

from rescind._cancellation.activities import Ended, unwrap
from rescind._client import client as _client
from rescind._connection.session import Session
from rescind._effects.dependencies import Step
from rescind._effects.effect import Effect
from rescind._errors import Revoked
from rescind._run import run as _run
from rescind._run.ending import end_run
from rescind._run.properties import RunProperties
from rescind._run.state import RunState
from rescind.blocking._portal import start_portal
from rescind_fence.model.history import Event
from rescind_fence.model.runs import OpenRun
from rescind_fence.model.tokens import Principal

__all__ = ["Client", "Run", "connect"]

P = ParamSpec("P")
R = TypeVar("R")


def _wait(session: Session, portal: BlockingPortal, work: Callable[[], Awaitable[R]]) -> R:
    session.require_same_process()

    async def contained() -> Ended:
        try:
            return await work(), None
        except (SystemExit, KeyboardInterrupt) as error:
            return None, error

    future = portal.start_task_soon(contained)
    try:
        return unwrap(future.result())  # type: ignore[no-any-return]
    finally:
        # On Ctrl-C, do to the call what cancelling the async one would.
        future.cancel()


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _wait(self._session, self._portal, lambda: method(self._inner, *args, **kwargs))

    return call


class Run(RunProperties):
    def __init__(self, portal: BlockingPortal, inner: _run.Run) -> None:
        super().__init__(inner._state, inner.scope)
        inner._state.progress.threaded = True
        self._session, self._portal, self._inner = inner._state.session, portal, inner

    def within(self, scope: str) -> "Run":
        """The same run, with its work placed in a scope beneath this one."""
        return Run(self._portal, self._inner.within(scope))

    def take_up(self, version: int) -> AbstractContextManager["Run"]:
        """Carry on under a newer version that you have read, as a new run. This one may have ended."""
        run_state = RunState(self._state.session, self._state.intent)
        return _running(
            self._portal, run_state, run_state.opening(version, self._scope, self._successor(version))
        )

    def on_stop(self, function: Callable[[Revoked], object]) -> None:
        """Call a function if the run is stopped: after its body, latest first, and within the stop window."""
        self._inner.on_stop(function)

    def step(self, name: str | Step, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a function and keep its result. Under the same version, a finished step is not repeated."""
        return _wait(self._session, self._portal, lambda: self._inner.step(name, function, *args, **kwargs))

    check = _blocking(_run.Run.check)
    checkpoint = _blocking(_run.Run.checkpoint)
    restore = _blocking(_run.Run.restore)
    kept = _blocking(_run.Run.kept)
    execute = _blocking(_run.Run.execute)
    spawn = _blocking(_run.Run.spawn)
    adopt = _blocking(_run.Run.adopt)
    children = _blocking(_run.Run.children)
    result = _blocking(_run.Run.result)
    send = _blocking(_run.Run.send)
    receive = _blocking(_run.Run.receive)
    spend = _blocking(_run.Run.spend)
    register_cleanup = _blocking(_run.Run.register_cleanup)
    handoff = _blocking(_run.Run.handoff)
    perform = _blocking(_run.Run.perform)
    complete = _blocking(_run.Run.complete)
    end = _blocking(_run.Run.end)
    block = _blocking(_run.Run.block)
    keep = _blocking(_run.Run.keep)
    verify = _blocking(_run.Run.verify)
    artifact = _blocking(_run.Run.artifact)
    cache_key = _blocking(_run.Run.cache_key)
    observe = _blocking(_run.Run.observe)
    plan = _blocking(_run.Run.plan)
    mark = _blocking(_run.Run.mark)
    decide = _blocking(_run.Run.decide)
    constrain = _blocking(_run.Run.constrain)
    lift = _blocking(_run.Run.lift)
    ask = _blocking(_run.Run.ask)
    propose = _blocking(_run.Run.propose)
    wait_for = _blocking(_run.Run.wait_for)


class Client:
    """Made by `connect`, and safe to share between threads."""

    def __init__(self, portal: BlockingPortal, inner: _client.Client) -> None:
        self._session, self._portal, self._inner = inner._session, portal, inner

    @property
    def principal(self) -> Principal:
        return self._inner.principal

    create = _blocking(_client.Client.create)
    get = _blocking(_client.Client.get)
    list = _blocking(_client.Client.list)
    supersede = _blocking(_client.Client.supersede)
    cancel = _blocking(_client.Client.cancel)
    reopen = _blocking(_client.Client.reopen)
    pause = _blocking(_client.Client.pause)
    resume = _blocking(_client.Client.resume)
    complete = _blocking(_client.Client.complete)
    receipt = _blocking(_client.Client.receipt)
    history = _blocking(_client.Client.history)
    operations = _blocking(_client.Client.operations)
    operation = _blocking(_client.Client.operation)
    resolve = _blocking(_client.Client.resolve)
    cancel_group = _blocking(_client.Client.cancel_group)
    pause_group = _blocking(_client.Client.pause_group)
    resume_group = _blocking(_client.Client.resume_group)
    group = _blocking(_client.Client.group)
    group_receipt = _blocking(_client.Client.group_receipt)
    preview = _blocking(_client.Client.preview)
    group_members = _blocking(_client.Client.group_members)
    preview_group = _blocking(_client.Client.preview_group)
    hold = _blocking(_client.Client.hold)
    release = _blocking(_client.Client.release)
    holds = _blocking(_client.Client.holds)
    search_operations = _blocking(_client.Client.search_operations)
    defer = _blocking(_client.Client.defer)
    submit = _blocking(_client.Client.submit)
    submit_many = _blocking(_client.Client.submit_many)
    adopt = _blocking(_client.Client.adopt)
    task = _blocking(_client.Client.task)
    tasks = _blocking(_client.Client.tasks)
    count_tasks = _blocking(_client.Client.count_tasks)
    result = _blocking(_client.Client.result)
    kept = _blocking(_client.Client.kept)
    budget = _blocking(_client.Client.budget)
    set_budget = _blocking(_client.Client.set_budget)
    limits = _blocking(_client.Client.limits)
    set_limits = _blocking(_client.Client.set_limits)
    amend = _blocking(_client.Client.amend)
    preview_amend = _blocking(_client.Client.preview_amend)
    diff = _blocking(_client.Client.diff)
    tell = _blocking(_client.Client.tell)
    end = _blocking(_client.Client.end)
    block = _blocking(_client.Client.block)
    inbox = _blocking(_client.Client.inbox)
    request = _blocking(_client.Client.request)
    approve = _blocking(_client.Client.approve)
    reject = _blocking(_client.Client.reject)
    answer = _blocking(_client.Client.answer)
    accept = _blocking(_client.Client.accept)
    decline = _blocking(_client.Client.decline)
    policy = _blocking(_client.Client.policy)
    apply_policy = _blocking(_client.Client.apply_policy)
    check_policy = _blocking(_client.Client.check_policy)
    progress = _blocking(_client.Client.progress)
    packet = _blocking(_client.Client.packet)
    ledgers = _blocking(_client.Client.ledgers)
    artifacts = _blocking(_client.Client.artifacts)
    artifact = _blocking(_client.Client.artifact)
    constrain = _blocking(_client.Client.constrain)
    lift = _blocking(_client.Client.lift)
    observe = _blocking(_client.Client.observe)
    undo = _blocking(_client.Client.undo)
    undo_many = _blocking(_client.Client.undo_many)
    resolve_many = _blocking(_client.Client.resolve_many)
    replay = _blocking(_client.Client.replay)
    explain = _blocking(_client.Client.explain)
    create_token = _blocking(_client.Client.create_token)
    partitions = _blocking(_client.Client.partitions)
    recover = _blocking(_client.Client.recover)
    list_tokens = _blocking(_client.Client.list_tokens)
    rotate_token = _blocking(_client.Client.rotate_token)
    revoke_token = _blocking(_client.Client.revoke_token)

    def watch(self, id: str, *, after: int = 0) -> Iterator[Event]:
        """Follow the history for ever, through outages, with no gap and no repeat."""
        events = self._inner.watch(id, after=after)
        while True:
            yield _wait(self._session, self._portal, events.__anext__)

    def export(self, id: str) -> Iterator[str]:
        """The history as JSON Lines, each with its newline. It has every event from before the call."""
        lines = self._inner.export(id)
        while line := _wait(self._session, self._portal, lambda: anext(lines, "")):
            yield line

    def run(self, id: str, *, version: int, scope: str = "") -> AbstractContextManager[Run]:
        """Work under the version that you planned against. Raises `Revoked` if the run is revoked."""
        run_state = RunState(self._inner._session, id)
        return _running(self._portal, run_state, run_state.opening(version, scope))


@contextmanager
def _running(portal: BlockingPortal, run_state: RunState, request: OpenRun) -> Iterator[Run]:
    _wait(run_state.session, portal, lambda: run_state.open(request))
    error: BaseException | None = None
    try:
        yield Run(portal, _run.Run(run_state, request.scope))
    except BaseException as raised:
        error = raised
        raise
    finally:
        if not run_state.session.inherited:
            _wait(run_state.session, portal, lambda: end_run(run_state, error))


@contextmanager
def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    effects: Iterable[Effect[..., Any]] = (),
    timeout: float = 5,
    lease: float = 30,
    stop_window: float = 10,
    labels: Sequence[str] = (),
) -> Iterator[Client]:
    """As `rescind.connect`."""
    inner = _client.connect(
        url, token, effects=effects, timeout=timeout, lease=lease, stop_window=stop_window, labels=labels
    )
    with start_portal() as portal:
        context = portal.wrap_async_context_manager(inner)
        client = context.__enter__()
        try:
            yield Client(portal, client)
        finally:
            # The caller's exception stays on the caller's thread: a KeyboardInterrupt would stop the loop.
            if not client._session.inherited:
                context.__exit__(None, None, None)
