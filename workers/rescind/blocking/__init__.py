"""The client for scripts and threads, without `async` and `await`. It runs the async one on its own thread.

Nothing can interrupt a blocking run's body. It learns of a stop from `perform`, `check` or its token, and its
`with` raises `Revoked` either way.
"""

import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from rescind._cancellation.activities import Ended, unwrap
from rescind._client.client import Client as AsyncClient
from rescind._client.client import connect as connect_async
from rescind._client.groups import Group
from rescind._connection.session import Session
from rescind._effects.dependencies import Step
from rescind._effects.effect import Effect
from rescind._errors import Revoked
from rescind._run.ending import end_run
from rescind._run.properties import RunProperties
from rescind._run.run import Run as AsyncRun
from rescind._run.run import open_run
from rescind._run.turn import Turn as AsyncTurn
from rescind._run.turn import TurnOpener, TurnProperties
from rescind_fence.model.feed import NOW, FeedEntry
from rescind_fence.model.history import Event
from rescind_fence.model.tokens import Principal
from rescind_fence.model.turns import IDLE_SECONDS, WhenBusy

__all__ = ["Client", "Run", "Turn", "connect"]

P = ParamSpec("P")
R = TypeVar("R")
Inner = TypeVar("Inner", bound=AsyncRun)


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
    """A `rescind.Run` whose methods block, with the same names and arguments. Threads may share it.

    A stop cannot interrupt its body, so call `check` or read `token` during long work, and sleep with
    `token.sleep`. The `with` block raises `Revoked` when it ends, even if the body never noticed.
    """

    def __init__(self, portal: BlockingPortal, inner: AsyncRun) -> None:
        super().__init__(inner._state, inner.scope)
        inner._state.progress.threaded = True
        self._session, self._portal, self._inner = inner._state.session, portal, inner

    def within(self, scope: str) -> "Run":
        """Return the same run, with its work placed in a scope beneath this one that can be stopped alone."""
        return Run(self._portal, self._inner.within(scope))

    def take_up(self, version: int) -> AbstractContextManager["Run"]:
        """Open a new run in the same scope, under a newer `version` that you have read."""
        opening = self._state.intent, version, self._scope, self._successor(version)
        return _running(self._session, self._portal, Run, lambda: open_run(self._session, *opening))

    def on_stop(self, function: Callable[[Revoked], object]) -> None:
        """Register a function to be called with the `Revoked`, after the body, if the run is stopped."""
        self._inner.on_stop(function)

    def step(self, name: str | Step, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a function and keep its result, as `rescind.Run.step` does.

        A stop cannot interrupt a plain one.
        """
        return _wait(self._session, self._portal, lambda: self._inner.step(name, function, *args, **kwargs))

    check = _blocking(AsyncRun.check)
    checkpoint = _blocking(AsyncRun.checkpoint)
    restore = _blocking(AsyncRun.restore)
    kept = _blocking(AsyncRun.kept)
    execute = _blocking(AsyncRun.execute)
    spawn = _blocking(AsyncRun.spawn)
    adopt = _blocking(AsyncRun.adopt)
    children = _blocking(AsyncRun.children)
    result = _blocking(AsyncRun.result)
    send = _blocking(AsyncRun.send)
    receive = _blocking(AsyncRun.receive)
    spend = _blocking(AsyncRun.spend)
    register_cleanup = _blocking(AsyncRun.register_cleanup)
    handoff = _blocking(AsyncRun.handoff)
    perform = _blocking(AsyncRun.perform)
    complete = _blocking(AsyncRun.complete)
    end = _blocking(AsyncRun.end)
    block = _blocking(AsyncRun.block)
    keep = _blocking(AsyncRun.keep)
    verify = _blocking(AsyncRun.verify)
    artifact = _blocking(AsyncRun.artifact)
    cache_key = _blocking(AsyncRun.cache_key)
    observe = _blocking(AsyncRun.observe)
    plan = _blocking(AsyncRun.plan)
    mark = _blocking(AsyncRun.mark)
    decide = _blocking(AsyncRun.decide)
    constrain = _blocking(AsyncRun.constrain)
    lift = _blocking(AsyncRun.lift)
    ask = _blocking(AsyncRun.ask)
    propose = _blocking(AsyncRun.propose)
    wait_for = _blocking(AsyncRun.wait_for)


class Turn(TurnProperties, Run):
    """A `rescind.Turn` whose methods block. As with any blocking run, a stop cannot interrupt its body."""

    def __init__(self, portal: BlockingPortal, inner: AsyncTurn) -> None:
        super().__init__(portal, inner)
        self._conversation, self._started = inner._conversation, inner._started


class Client:
    """A `rescind.Client` whose methods block, with the same names and arguments. Threads may share it."""

    def __init__(self, portal: BlockingPortal, inner: AsyncClient) -> None:
        self._session, self._portal, self._inner = inner._session, portal, inner

    @property
    def principal(self) -> Principal:
        """The tenant, actor and role that the token stands for."""
        return self._inner.principal

    create = _blocking(AsyncClient.create)
    get = _blocking(AsyncClient.get)
    list = _blocking(AsyncClient.list)
    supersede = _blocking(AsyncClient.supersede)
    cancel = _blocking(AsyncClient.cancel)
    reopen = _blocking(AsyncClient.reopen)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    complete = _blocking(AsyncClient.complete)
    stop_turn = _blocking(AsyncClient.stop_turn)
    turns = _blocking(AsyncClient.turns)
    receipt = _blocking(AsyncClient.receipt)
    plain_receipt = _blocking(AsyncClient.plain_receipt)
    history = _blocking(AsyncClient.history)
    events = _blocking(AsyncClient.events)
    operations = _blocking(AsyncClient.operations)
    operation = _blocking(AsyncClient.operation)
    resolve = _blocking(AsyncClient.resolve)
    cancel_group = _blocking(AsyncClient.cancel_group)
    pause_group = _blocking(AsyncClient.pause_group)
    resume_group = _blocking(AsyncClient.resume_group)
    group = _blocking(AsyncClient.group)
    group_receipt = _blocking(AsyncClient.group_receipt)
    preview = _blocking(AsyncClient.preview)
    group_outcomes = _blocking(AsyncClient.group_outcomes)
    list_groups = _blocking(AsyncClient.list_groups)
    check_name = _blocking(AsyncClient.check_name)
    group_members = _blocking(AsyncClient.group_members)
    preview_group = _blocking(AsyncClient.preview_group)
    hold = _blocking(AsyncClient.hold)
    release = _blocking(AsyncClient.release)
    holds = _blocking(AsyncClient.holds)
    search_operations = _blocking(AsyncClient.search_operations)
    defer = _blocking(AsyncClient.defer)
    submit = _blocking(AsyncClient.submit)
    submit_many = _blocking(AsyncClient.submit_many)
    adopt = _blocking(AsyncClient.adopt)
    task = _blocking(AsyncClient.task)
    tasks = _blocking(AsyncClient.tasks)
    count_tasks = _blocking(AsyncClient.count_tasks)
    result = _blocking(AsyncClient.result)
    kept = _blocking(AsyncClient.kept)
    budget = _blocking(AsyncClient.budget)
    set_budget = _blocking(AsyncClient.set_budget)
    limits = _blocking(AsyncClient.limits)
    set_limits = _blocking(AsyncClient.set_limits)
    amend = _blocking(AsyncClient.amend)
    preview_amend = _blocking(AsyncClient.preview_amend)
    diff = _blocking(AsyncClient.diff)
    tell = _blocking(AsyncClient.tell)
    end = _blocking(AsyncClient.end)
    block = _blocking(AsyncClient.block)
    inbox = _blocking(AsyncClient.inbox)
    request = _blocking(AsyncClient.request)
    approve = _blocking(AsyncClient.approve)
    reject = _blocking(AsyncClient.reject)
    answer = _blocking(AsyncClient.answer)
    accept = _blocking(AsyncClient.accept)
    decline = _blocking(AsyncClient.decline)
    policy = _blocking(AsyncClient.policy)
    apply_policy = _blocking(AsyncClient.apply_policy)
    check_policy = _blocking(AsyncClient.check_policy)
    progress = _blocking(AsyncClient.progress)
    scopes = _blocking(AsyncClient.scopes)
    packet = _blocking(AsyncClient.packet)
    ledgers = _blocking(AsyncClient.ledgers)
    artifacts = _blocking(AsyncClient.artifacts)
    artifact = _blocking(AsyncClient.artifact)
    constrain = _blocking(AsyncClient.constrain)
    lift = _blocking(AsyncClient.lift)
    observe = _blocking(AsyncClient.observe)
    undo = _blocking(AsyncClient.undo)
    undo_many = _blocking(AsyncClient.undo_many)
    resolve_many = _blocking(AsyncClient.resolve_many)
    replay = _blocking(AsyncClient.replay)
    explain = _blocking(AsyncClient.explain)
    create_token = _blocking(AsyncClient.create_token)
    partitions = _blocking(AsyncClient.partitions)
    erase = _blocking(AsyncClient.erase)
    erasure = _blocking(AsyncClient.erasure)
    recover = _blocking(AsyncClient.recover)
    list_tokens = _blocking(AsyncClient.list_tokens)
    rotate_token = _blocking(AsyncClient.rotate_token)
    revoke_token = _blocking(AsyncClient.revoke_token)
    add_webhook = _blocking(AsyncClient.add_webhook)
    list_webhooks = _blocking(AsyncClient.list_webhooks)
    webhook = _blocking(AsyncClient.webhook)
    test_webhook = _blocking(AsyncClient.test_webhook)
    rotate_webhook = _blocking(AsyncClient.rotate_webhook)
    remove_webhook = _blocking(AsyncClient.remove_webhook)

    def watch(self, id: str, *, after: int = 0) -> Iterator[Event]:
        """Yield each event above the sequence `after` as it comes, through outages, with no gap or repeat."""
        events = self._inner.watch(id, after=after)
        while True:
            yield _wait(self._session, self._portal, events.__anext__)

    def watch_all(self, *, cursor: str = NOW, kinds: Sequence[str] = ()) -> Iterator[FeedEntry]:
        """Yield each entry of the tenant's feed as it comes, as `rescind.Client.watch_all` does."""
        entries = self._inner.watch_all(cursor=cursor, kinds=kinds)
        while True:
            yield _wait(self._session, self._portal, entries.__anext__)

    def export(self, id: str) -> Iterator[str]:
        """Yield the history as JSON Lines, each with its newline. It has every event from before the call."""
        lines = self._inner.export(id)
        while line := _wait(self._session, self._portal, lambda: anext(lines, "")):
            yield line

    def export_group(self, group: Group) -> Iterator[str]:
        """Yield every intent's line in a group's receipt as CSV, each with its line ending."""
        lines = self._inner.export_group(group)
        while line := _wait(self._session, self._portal, lambda: anext(lines, "")):
            yield line

    def run(self, id: str, *, version: int, scope: str = "") -> AbstractContextManager[Run]:
        """Open a `Run` for a `with` block, which raises `Revoked` if the work is stopped."""
        self._session.require_same_process()
        return _running(self._session, self._portal, Run, lambda: open_run(self._session, id, version, scope))

    def turn(
        self,
        conversation: str,
        text: str | None = None,
        *,
        when_busy: WhenBusy | str = "interrupt",
        id: str | None = None,
        groups: Sequence[str] = (),
        idle: float = IDLE_SECONDS,
        wait: float = 5,
        observe_only: bool = False,
    ) -> AbstractContextManager[Turn]:
        """Open a `Turn` for a `with` block, as `rescind.Client.turn` does."""
        opener = TurnOpener(
            self._session, conversation, text, id, when_busy, groups, idle, wait, observe_only
        )
        return _running(self._session, self._portal, Turn, opener.open)


@contextmanager
def _running(
    session: Session,
    portal: BlockingPortal,
    wrap: Callable[[BlockingPortal, Inner], R],
    open: Callable[[], Awaitable[Inner]],
) -> Iterator[R]:
    inner = _wait(session, portal, open)
    state = inner._state
    error: BaseException | None = None
    try:
        yield wrap(portal, inner)
    except BaseException as raised:
        error = raised
        raise
    finally:
        if not state.session.inherited:
            _wait(state.session, portal, lambda: end_run(state, error))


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
    """Give a blocking `Client` for the length of a `with` block.

    The arguments are as for `rescind.connect`.
    """
    inner = connect_async(
        url, token, effects=effects, timeout=timeout, lease=lease, stop_window=stop_window, labels=labels
    )
    with _start_portal() as portal:
        context = portal.wrap_async_context_manager(inner)
        client = context.__enter__()
        try:
            yield Client(portal, client)
        finally:
            # The caller's exception stays on the caller's thread: a KeyboardInterrupt would stop the loop.
            if not client._session.inherited:
                context.__exit__(None, None, None)


@contextmanager
def _start_portal() -> Iterator[BlockingPortal]:
    """As anyio's `start_blocking_portal`, whose exit hangs in a forked child, where the thread is gone."""
    started = Future[BlockingPortal]()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            anyio.run(serve)
        except BaseException as error:
            # Later ones have reached the callers that were waiting.
            if not started.done():
                started.set_exception(error)

    pid, thread = os.getpid(), threading.Thread(target=run, name="rescind", daemon=True)
    thread.start()
    portal, failed = started.result(), True
    try:
        yield portal
        failed = False
    finally:
        if os.getpid() == pid:
            with suppress(RuntimeError):  # It has stopped already.
                portal.call(portal.stop, failed)
            thread.join()
