"""The last check on "canceled", which the SDK writes by itself whenever a cancel leaves a task unended."""

from collections.abc import Awaitable, Callable
from typing import Any

from a2a.server.cluster.task_store import StoredTask, VersionedTaskStore
from a2a.server.cluster.version import TaskVersion
from a2a.server.context import ServerCallContext
from a2a.types import ListTasksRequest, ListTasksResponse, Task, TaskStatus

from rescind.integrations.a2a import _status as status


class CheckedStore(VersionedTaskStore):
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
