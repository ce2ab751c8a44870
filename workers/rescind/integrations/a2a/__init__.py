"""An A2A agent whose tasks are intents. Needs `pip install '.[a2a]'`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from a2a import types
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.cluster.task_store import StoredTask, VersionedTaskStore
from a2a.server.cluster.version import TaskVersion
from a2a.server.context import ServerCallContext
from a2a.server.events import Event, EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.types import ListTasksRequest, ListTasksResponse, Task, TaskStatus
from a2a.utils.constants import TERMINAL_TASK_STATES
from a2a.utils.errors import InternalError, TaskNotCancelableError

from rescind import Client, Invalid, ReasonCode, Receipt, Refused, RescindError, Revoked, Run, _values
from rescind.integrations.a2a import _status as status
from rescind_fence import limits

__all__ = ["Executor", "RequestHandler", "current_run"]

log = logging.getLogger("rescind")

# A task is planned against the message that began it. A newer version ends the task, and is never taken up.
_VERSION = 1
# At four bytes each, well within the limit on an objective.
_OBJECTIVE_CHARACTERS = 4000

_run = ContextVar[Run]("a2a_run")


class _CheckedStore(VersionedTaskStore):
    """The last check on "canceled", which the SDK writes itself whenever a cancel leaves a task unended."""

    def __init__(
        self, store: VersionedTaskStore, true_status: Callable[[Task], Awaitable[TaskStatus]]
    ) -> None:
        self._store, self._true_status = store, true_status

    async def save(self, task: Task, **how: Any) -> TaskVersion:
        if status.unfounded(task.status):
            # In place, since this very object is the SDK's answer to the caller.
            task.status.CopyFrom(await self._true_status(task))
        return await self._store.save(task, **how)

    async def get(self, task_id: str, context: ServerCallContext) -> StoredTask | None:
        return await self._store.get(task_id, context)

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        return await self._store.list(params, context)

    async def delete(self, task_id: str, context: ServerCallContext) -> None:
        await self._store.delete(task_id, context)


def current_run() -> Run:
    """Inside the wrapped executor's `execute`, return the `Run` of the A2A task, to perform effects with."""
    if (run := _run.get(None)) is None:
        raise Invalid("current_run() is for the `execute` of an executor that an Executor wraps")
    return run


class Executor(AgentExecutor):
    """Wraps the executor `inner`, so that each A2A task is an intent with the task's id.

    Serve it with `RequestHandler`. `client` opens the runs. `owner` creates the intents, in `groups`, and
    cancels them; it is `client` unless given. `wait` is the most seconds that a stop waits for its receipt.
    """

    def __init__(
        self,
        inner: AgentExecutor,
        client: Client,
        *,
        owner: Client | None = None,
        groups: Sequence[str] = (),
        wait: float = 10,
    ) -> None:
        if not isinstance(inner, AgentExecutor):
            raise Invalid(f"Executor wraps an instance of AgentExecutor, not {type(inner).__name__}")
        self._inner, self._client, self._owner = inner, client, client if owner is None else owner
        if wrong := [each for each in (self._client, self._owner) if not isinstance(each, Client)]:
            raise Invalid(
                f"Executor takes clients that `async with rescind.connect()` gave, not {wrong[0]!r}"
            )
        limits.seconds("wait", wait)
        self._groups, self._wait = _values.sequence("groups", groups), wait

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        """Run the wrapped executor within a run.

        A stop cancels it, and the task's status tells the receipt.
        """
        id = context.task_id or ""
        # Never for a task that has begun: a fresh intent would know nothing of what it had done.
        if context.current_task is None:
            objective = context.get_user_input().strip()[:_OBJECTIVE_CHARACTERS] or f"A2A task {id}"
            await self._owner.create(objective, id=id, groups=self._groups)

        async def still_wanted(canceled: bool) -> bool:
            run.token.raise_if_revoked()
            # The agent's own "canceled" is a request like any other, and the receipt answers it.
            receipt = await self._fence(id, "the agent canceled its task") if canceled else None
            try:
                await run.check()
            except Refused as refused:
                # This run completed the intent. Anyone else's completion would have raised `Revoked`.
                if refused.decision.reason_code != ReasonCode.INTENT_COMPLETED:
                    raise
            if receipt:
                raise Revoked(id, receipt.cause)
            return True

        events = _GuardedQueue(event_queue, still_wanted)
        try:
            async with self._client.run(id, version=_VERSION) as run:
                outer = _run.set(run)
                try:
                    await self._inner.execute(context, events)
                finally:
                    _run.reset(outer)
        except Revoked as stop:
            if stop.intent != id:
                raise
            if not events.ended:
                said = status.of_stop(context, stop, await self._receipt(stop))
                begun = events.begun or context.current_task is not None
                await event_queue.enqueue_event(status.event(context, said, begun=begun))

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """Cancel the task's intent, on any replica. The task ends as canceled only if nothing took effect."""
        receipt = await self._fence(context.task_id or "")

        async def never(canceled: bool) -> bool:
            return False

        try:
            async with asyncio.timeout(max(self._wait, 1)):
                await self._inner.cancel(context, _GuardedQueue(event_queue, never))
        except (Exception, asyncio.CancelledError):
            # A cancellation is ours only if it was asked for. The executor may have awaited its own work.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Many executors cannot cancel, and say so. The fence does not depend on them.
            log.info("the executor's own cancel of %r failed", context.task_id, exc_info=True)
        # Always a last state, since the SDK calls a task that is left without one canceled.
        said = await self._last_status(context, receipt)
        await event_queue.enqueue_event(status.event(context, said, begun=True))

    async def _last_status(self, context: RequestContext, fenced: Receipt) -> TaskStatus:
        settled = await self._receipt(Revoked(fenced.intent, fenced.cause))
        return status.of_receipt(context, settled or fenced)

    async def _fence(self, id: str, reason: str = "A2A CancelTask") -> Receipt:
        try:
            return await self._owner.cancel(id, reason=reason)
        except RescindError as error:
            raise InternalError(f"The task is not known to have stopped: {error}") from error

    async def _receipt(self, stop: Revoked) -> Receipt | None:
        if stop.cause is None:
            return None
        try:
            # A group's stop has no epoch until the intent has taken it in.
            return await self._owner.receipt(stop.intent, epoch=stop.cause.epoch or None, wait=self._wait)
        except RescindError:
            log.warning("the receipt of %r could not be read", stop.intent, exc_info=True)
            return None


class _GuardedQueue(EventQueue):
    """The wrapped executor's queue. An event that would end the task passes only if `may_end` agrees."""

    def __init__(self, queue: EventQueue, may_end: Callable[[bool], Awaitable[bool]]) -> None:
        self._queue, self._may_end = queue, may_end
        self.begun = self.ended = False

    async def enqueue_event(self, event: Event) -> None:
        state = event.status.state if isinstance(event, Task | types.TaskStatusUpdateEvent) else None
        ends = isinstance(event, types.Message) or state in TERMINAL_TASK_STATES
        if ends and not await self._may_end(state == types.TaskState.TASK_STATE_CANCELED):
            return
        await self._queue.enqueue_event(event)
        self.begun |= isinstance(event, Task)
        self.ended |= ends


class RequestHandler(DefaultRequestHandler):
    """The A2A SDK's handler, with the same arguments, except that every `CancelTask` reaches the `Executor`.

    The SDK's own handler marks a task canceled, and asks nobody, when this process does not hold it.
    """

    def __init__(self, agent_executor: Executor, *args: Any, **kwargs: Any) -> None:
        if not isinstance(agent_executor, Executor):
            raise Invalid(f"RequestHandler serves an Executor, not {type(agent_executor).__name__}")
        super().__init__(agent_executor, *args, **kwargs)
        # These two come after the SDK's plugins and its check of who owns the task, as no public method does.
        cancels = all(hasattr(DefaultRequestHandler, name) for name in ("_cancel_local", "_cancel_remote"))
        registry = getattr(self, "_active_task_registry", None)
        if not (cancels and hasattr(self, "_versioned_store") and hasattr(registry, "_task_store")):
            raise Invalid("this release of a2a-sdk cancels in a way that Rescind cannot follow; use 1.4")
        self._executor = agent_executor
        self._active_task_registry._task_store = _CheckedStore(self._versioned_store, self._true_status)

    async def _true_status(self, task: Task) -> TaskStatus:
        context = RequestContext(ServerCallContext(), task_id=task.id, context_id=task.context_id)
        return await self._executor._last_status(context, await self._executor._fence(task.id))

    async def _cancel_local(self, params: types.CancelTaskRequest, context: ServerCallContext) -> Task:
        # A failure here leaves the task as it was, to be canceled again. In `cancel`, it would end the task.
        await self._executor._fence(params.id)
        try:
            return await super()._cancel_local(params, context)
        except TaskNotCancelableError:
            # The run heard of the fence, and gave the task its last state first.
            stored = await self._versioned_store.get(params.id, context)
            if stored is None or stored.task.status.state not in TERMINAL_TASK_STATES:
                raise
            return stored.task

    async def _cancel_remote(
        self, task_id: str, task: Task, version: Any, context: ServerCallContext
    ) -> Task:
        return await self._cancel_local(types.CancelTaskRequest(id=task_id), context)
