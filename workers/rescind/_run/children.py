"""The calls of a run that deal with other tasks: children, their results, and messages."""

import hashlib
import math
import time
from contextlib import suppress
from typing import Any, Unpack

import msgspec

from rescind import _values
from rescind._connection.wakeups import wait_or_poll
from rescind._errors import NoResult
from rescind._run import submissions
from rescind._run.properties import RunProperties
from rescind._run.slots import yielding_slot
from rescind._run.submissions import TaskOptions, id_of, require_call, submission
from rescind_fence import limits, subjects
from rescind_fence.errors import Invalid, NotFound
from rescind_fence.model.checkpoints import Receive, Send, Stamped
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import Adopt, GetTask, ListTasks, Submit, Task
from rescind_fence.wire import Page


class ChildCalls(RunProperties):
    async def spawn(
        self, call: TaskCall, *, task_id: str | None = None, **options: Unpack[TaskOptions]
    ) -> Task:
        """Queue a child task under this version and scope, with the options of `Client.submit`.

        The child may have fewer effects, less authority or less budget than this run, and never more. It
        outlives this attempt, and is stopped with its scope or version. A later attempt that spawns the same
        calls under the same version gets the same children.
        """
        call = require_call(call)
        tasks = [await self._child(call) if task_id is None else (task_id, call)]
        parent = self._state.authority
        return await self._queue(
            submission(parent.intent, self.version, self._scope, tasks, options, parent=parent)
        )

    async def adopt(self, task: Task | str) -> Task:
        """Make a superseded task a child under this version. No child carries over unless it is adopted."""
        return await self._queue(Adopt(self._state.intent, self.version, id_of(task), self._state.authority))

    async def children(self, *, cursor: str | None = None) -> Page[Task]:
        """List the tasks that this task has spawned or adopted, under any version."""
        request = ListTasks(self._state.intent, parent=self._name, cursor=cursor)
        return await self._state.ask(request)

    async def result(self, task: Task | str, *, wait: float | None = None, as_type: Any = None) -> Stamped:
        """Wait for a task as `Client.result` does, taking up no worker slot meanwhile.

        A stop ends the wait.
        """
        state = self._state
        state.require()
        self._depend_on()
        if id_of(task) == self._name:
            raise Invalid("a task cannot wait for its own result")
        with yielding_slot(state) as before_wait:
            try:
                return await submissions.result(
                    state.session, state.intent, id_of(task), wait, state.ask, as_type, before_wait
                )
            except NoResult:
                # The stop that ended the child may be on its way here too, and is the better explanation.
                await RunProperties(state, state.authority.scope)._confirm()
                raise

    async def send(self, mailbox: Task | str, value: Any, *, intent: str | None = None) -> None:
        """Add a message to a mailbox of this intent, or of `intent`.

        A task's own mailbox is named by its id.
        """
        state = self._state
        state.require()
        self._depend_on()
        to = state.intent if intent is None else intent
        message = _values.dump("the message", value, hide=state.progress.secrets)
        request = Send(state.authority, self._scope, to, id_of(mailbox), message.stored)
        if refusal := await state.ask(request):
            state.refuse(refusal)

    async def receive(
        self,
        mailbox: str | None = None,
        *,
        after: int | None = None,
        wait: float | None = None,
        as_type: Any = None,
    ) -> Stamped | None:
        """Return the next message in a mailbox, by default this task's own, or None after `wait` seconds.

        Check `stale` before acting on it, since its sender's version may have been stopped. Each attempt
        reads from the first message, unless `after` gives the last `sequence` dealt with. `as_type` names the
        classes in it. A stop ends the wait.
        """
        state, box = self._state, self._name if mailbox is None else mailbox
        limits.seconds("wait", math.inf if wait is None else wait)
        limits.name("mailbox", box)
        state.require()
        self._depend_on()
        give_up, session = math.inf if wait is None else time.monotonic() + wait, state.session
        async with session.wakeups.subscribe(
            subjects.mail(session.principal.tenant, state.intent, box)
        ) as woken:
            with yielding_slot(state) as before_wait:
                while True:
                    read = state.progress.read.get(box, 0)
                    message = await state.ask(Receive(state.intent, box, read if after is None else after))
                    if message and read == state.progress.read.get(box, 0):
                        self._has_read({box: message.sequence})
                        return _values.restored(message, as_type)
                    if not message:
                        if (left := give_up - time.monotonic()) <= 0:
                            return None
                        before_wait(woken.set)
                        await wait_or_poll(woken, left)

    @property
    def _name(self) -> str:
        return self._state.authority.mandate.task or self._state.name.run

    async def _child(self, call: TaskCall) -> tuple[str, TaskCall]:
        """Its id follows from the call's identity, unless an earlier attempt spelled it otherwise."""
        state = self._state
        own, *former = (TaskCall(call.name, form) for form in _values.identities(call.arguments))
        own_id, former_ids = self._child_id(own), [self._child_id(each, "former") for each in former]
        if state.task and len(state.task.attempts) > 1:
            for id, spelled in zip(former_ids, former, strict=True):
                with suppress(NotFound):
                    await state.ask(GetTask(state.intent, id))
                    return id, spelled
        return own_id, call

    def _child_id(self, call: TaskCall, count: str = "") -> str:
        # With the steps that it is in, since an attempt that skips those does not count their children.
        place = self._name, self.version, self._scope, [frame.name for frame in self._frames]
        digest = hashlib.sha256(msgspec.json.encode((place, call), order="sorted")).hexdigest()[:16]
        self._state.progress.spawned[count + digest] += 1
        nth = self._state.progress.spawned[count + digest]
        return f"{call.name[:100]}-{digest}" + (f"-{nth}" if nth > 1 else "")

    async def _queue(self, request: Submit | Adopt) -> Task:
        self._state.require()
        # A child ends with its version.
        self._depend_on()
        answer = await self._state.ask_or_raise(request)
        assert answer.first is not None
        return answer.first
