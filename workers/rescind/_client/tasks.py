"""The client's calls for tasks, budgets and admission limits."""

import itertools
from collections.abc import Iterable
from types import EllipsisType
from typing import Any, Unpack

import msgspec
from msgspec.structs import replace

from rescind import _values
from rescind._connection.calls import new_id
from rescind._connection.connected import Connected
from rescind._errors import error_for
from rescind._run import submissions
from rescind._run.submissions import Amounts, TaskOptions, amounts, id_of, require_call, submission
from rescind_fence import limits, wire
from rescind_fence.errors import Invalid
from rescind_fence.model import tasks as model
from rescind_fence.model.budgets import Balance, GetBudget, Pot, SetBudget
from rescind_fence.model.checkpoints import CheckpointOwner, ListKept, Stamped
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import AdmissionLimits, Task, TaskCounts
from rescind_fence.wire import Page

# Counted for each task of a batch, which leaves room for its id and for the batch's own terms.
_OVERHEAD = 4 * limits.KIB


class TaskCalls(Connected):
    async def submit(
        self,
        call: TaskCall,
        id: str,
        *,
        version: int,
        scope: str = "",
        task_id: str | None = None,
        restart: bool = True,
        **options: Unpack[TaskOptions],
    ) -> Task:
        """Queue a task for intent `id`, under the `version` that you planned against.

        This raises `Revoked` if that version has been stopped. A cancel drops the task, and a pause makes it
        wait. A new version starts it again, unless `restart` is False. With a `task_id`, it is safe to
        repeat.

        The options are `priority`, from -10 to 10, with the higher first; `delay`, in seconds; `speculative`,
        for work that goes last and draws on the `exploration` pot; `goal`, in words; `effects`, `ceiling` and
        `budget`, which limit what it may do; and `artifact` and `evidence`, which name a field and a list of
        fields that its result must have.
        """
        tasks = [(new_id() if task_id is None else task_id, require_call(call))]
        return await self._queue(submission(id, version, scope, tasks, options, restart=restart))

    async def submit_many(
        self,
        calls: Iterable[TaskCall],
        id: str,
        *,
        version: int,
        scope: str = "",
        task_id: str | None = None,
        restart: bool = True,
        **options: Unpack[TaskOptions],
    ) -> list[str]:
        """Queue many tasks as `submit` does, and return their ids: `task_id` followed by -000000 and so on.

        If it fails part of the way, repeating it with the same `task_id` queues what is missing.
        """
        if not isinstance(calls, Iterable):
            raise Invalid("submit_many takes an iterable of calls; for one, use submit")
        prefix, queued = new_id() if task_id is None else task_id, list[str]()
        numbered = ((f"{prefix}-{n:06}", require_call(call)) for n, call in enumerate(calls))
        try:
            while chunk := list(itertools.islice(numbered, limits.BATCH)):
                for batch in wire.bundles(
                    (task, len(msgspec.json.encode(task[1])) + _OVERHEAD) for task in chunk
                ):
                    await self._queue(submission(id, version, scope, batch, options, restart=restart))
                    queued += (task for task, _ in batch)
        except Exception as error:
            error.add_note(f"At least the first {len(queued)} tasks were queued, with task_id={prefix!r}.")
            raise
        return queued

    async def adopt(self, id: str, task: Task | str, *, version: int) -> Task:
        """Let a task that was superseded go on under a newer version."""
        return await self._queue(model.Adopt(id, version, id_of(task)))

    async def task(self, id: str, task: Task | str) -> Task:
        """Read a task of intent `id`, with its result and its last 20 attempts."""
        found = await self._call(model.GetTask(id, id_of(task)))
        return replace(found, result=_values.restored(found.result)) if found.result else found

    async def tasks(
        self,
        id: str,
        *,
        version: int | None = None,
        scope: str = "",
        parent: str | None = None,
        live: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Task]:
        """List an intent's tasks, children included, with the running ones first.

        `live` leaves out those that have ended. With a filter, a page may be short and still have a cursor.
        """
        return await self._call(model.ListTasks(id, version, scope, parent, live, limit, cursor))

    async def count_tasks(self, id: str, *, scope: str = "") -> TaskCounts:
        """Count the tasks in `scope` that are waiting, running and ended."""
        return await self._call(model.CountTasks(id, scope))

    async def result(
        self, id: str, task: Task | str, *, wait: float | None = None, as_type: Any = None
    ) -> Stamped:
        """Wait up to `wait` seconds, or for ever, for a task to end, and return its result.

        This raises `NoResult` if the task failed, was stopped or has not ended. `as_type` names the classes
        in the result. Without it, an object is given as a dict of its fields.
        """
        return await submissions.result(self._session, id, id_of(task), wait, self._call, as_type)

    async def kept(
        self, id: str, *, task: Task | str = "", scope: str = "", cursor: str | None = None
    ) -> Page[Stamped]:
        """List the steps and checkpoints of a task, or of the runs in `scope` that have no task."""
        page = await self._call(ListKept(CheckpointOwner(id, id_of(task), scope), cursor))
        return replace(page, items=[*map(_values.restored, page.items)])

    async def budget(self, id: str, *, version: int | None = None) -> dict[Pot, Balance]:
        """Show what each pot allows and has left for the work of a version, by default the latest."""
        return await self._call(GetBudget(id, version))

    async def set_budget(self, id: str, budget: Amounts, *, reason: str = "") -> None:
        """Set the total that each named pot allows, including what is spent. None removes a pot's limit."""
        await self._call(SetBudget(id, amounts(budget), reason))

    async def limits(self) -> AdmissionLimits:
        """Read how many of this tenant's tasks may run at once."""
        return await self._call(model.GetLimits())

    async def set_limits(
        self, *, running: int | EllipsisType | None = ..., speculative: int | EllipsisType | None = ...
    ) -> AdmissionLimits:
        """Set how many of this tenant's tasks may be `running` at once, and how many `speculative` ones.

        None removes a limit, and one that is not named is kept.
        """
        now = await self.limits()
        wanted = AdmissionLimits(
            now.running if isinstance(running, EllipsisType) else running,
            now.speculative if isinstance(speculative, EllipsisType) else speculative,
        )
        return await self._call(model.SetLimits(wanted))

    async def _queue(self, request: model.Submit | model.Adopt) -> Task:
        answer = await self._call(request)
        if refusal := answer.refusal:
            raise error_for(request.intent, refusal)
        assert answer.first is not None
        return answer.first
