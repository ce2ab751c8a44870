"""The part of a run that deals with other agents: children, their results, and messages."""

import hashlib
import math
import time
from contextlib import suppress
from typing import Any, Unpack

import msgspec

from rescind import _values
from rescind._connection.wakeups import doze
from rescind._errors import NoResult
from rescind._run import submissions
from rescind._run.properties import RunFacts
from rescind._run.slots import resting
from rescind._run.submissions import TaskOptions, id_of, require_call, submission
from rescind_fence import limits, subjects
from rescind_fence.errors import Invalid, NotFound
from rescind_fence.model.checkpoints import Receive, Send, Stamped
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import Adopt, GetTask, ListTasks, Submit, Task
from rescind_fence.wire import Page


class Relatives(RunFacts):
    async def spawn(
        self, call: TaskCall, *, task_id: str | None = None, **options: Unpack[TaskOptions]
    ) -> Task:
        """Queue a child in this scope. It may be given less than this run has, and never more.

        A later attempt that spawns the same calls under the same version gets the same children.
        """
        call = require_call(call)
        tasks = [await self._child(call) if task_id is None else (task_id, call)]
        parent = self._holder.authority
        return await self._queue(
            submission(parent.intent, self.version, self._scope, tasks, options, parent=parent)
        )

    async def adopt(self, task: Task | str) -> Task:
        """Take on a task of an earlier version as a child. Nothing carries over unless it is adopted."""
        return await self._queue(
            Adopt(self._holder.intent, self.version, id_of(task), self._holder.authority)
        )

    async def children(self, *, cursor: str | None = None) -> Page[Task]:
        """What this task has spawned or adopted, under any version."""
        request = ListTasks(self._holder.intent, parent=self._name, cursor=cursor)
        return await self._holder.ask(request)

    async def result(self, task: Task | str, *, wait: float | None = None, as_type: Any = None) -> Stamped:
        """Wait for a task to end, taking up no slot meanwhile. Raises `NoResult` unless it succeeded.

        `as_type` names the classes in its result. Without it, an object is given as a dict of its fields.
        """
        holder = self._holder
        holder.require()
        self._met()
        if id_of(task) == self._name:
            raise Invalid("a task cannot wait for its own result")
        with resting(holder) as on_doze:
            try:
                return await submissions.result(
                    holder.session, holder.intent, id_of(task), wait, holder.ask, as_type, on_doze
                )
            except NoResult:
                # The stop that ended the child may be on its way here too, and is the better explanation.
                await RunFacts(holder, holder.authority.scope)._confirm()
                raise

    async def send(self, mailbox: Task | str, value: Any, *, intent: str | None = None) -> None:
        """Add a message to a mailbox of this intent, or of another. A task's own is named by its id."""
        holder = self._holder
        holder.require()
        self._met()
        to = holder.intent if intent is None else intent
        message = _values.dump("the message", value, hide=holder.memory.secrets)
        request = Send(holder.authority, self._scope, to, id_of(mailbox), message.stored)
        if refusal := await holder.ask(request):
            holder.refuse(refusal)

    async def receive(
        self,
        mailbox: str | None = None,
        *,
        after: int | None = None,
        wait: float | None = None,
        as_type: Any = None,
    ) -> Stamped | None:
        """The next message, or None once `wait` has passed. Check `stale` before acting on it.

        Each attempt reads from the first message, unless `after` gives the last sequence dealt with.
        `as_type` is as for `result`.
        """
        holder, box = self._holder, self._name if mailbox is None else mailbox
        limits.seconds("wait", math.inf if wait is None else wait)
        limits.name("mailbox", box)
        holder.require()
        self._met()
        give_up, session = math.inf if wait is None else time.monotonic() + wait, holder.session
        async with session.nudges.about(
            subjects.mail(session.principal.tenant, holder.intent, box)
        ) as nudged:
            with resting(holder) as on_doze:
                while True:
                    read = holder.memory.read.get(box, 0)
                    message = await holder.ask(Receive(holder.intent, box, read if after is None else after))
                    if message and read == holder.memory.read.get(box, 0):
                        self._has_read({box: message.sequence})
                        return _values.restored(message, as_type)
                    if not message:
                        if (left := give_up - time.monotonic()) <= 0:
                            return None
                        on_doze(nudged.set)
                        await doze(nudged, left)

    @property
    def _name(self) -> str:
        return self._holder.authority.mandate.task or self.id

    async def _child(self, call: TaskCall) -> tuple[str, TaskCall]:
        """Its id follows from the call's identity, unless an earlier attempt spelled it otherwise."""
        holder = self._holder
        own, *former = (TaskCall(call.name, form) for form in _values.identities(call.arguments))
        own_id, former_ids = self._child_id(own), [self._child_id(each, "former") for each in former]
        if holder.task and len(holder.task.attempts) > 1:
            for id, spelled in zip(former_ids, former, strict=True):
                with suppress(NotFound):
                    await holder.ask(GetTask(holder.intent, id))
                    return id, spelled
        return own_id, call

    def _child_id(self, call: TaskCall, count: str = "") -> str:
        # With the steps that it is in, since an attempt that skips those does not count their children.
        place = self._name, self.version, self._scope, [frame.name for frame in self._frames]
        digest = hashlib.sha256(msgspec.json.encode((place, call), order="sorted")).hexdigest()[:16]
        self._holder.memory.spawned[count + digest] += 1
        nth = self._holder.memory.spawned[count + digest]
        return f"{call.name[:100]}-{digest}" + (f"-{nth}" if nth > 1 else "")

    async def _queue(self, request: Submit | Adopt) -> Task:
        self._holder.require()
        # A child ends with its version.
        self._met()
        answer = await self._holder.ask(request)
        if answer.refusal:
            self._holder.refuse(answer.refusal)
        assert answer.first is not None
        return answer.first
