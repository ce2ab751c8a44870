"""The part of a run that deals with other agents: children, their results, and messages."""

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
        """Queue a child in this scope. It may be given less than this run has, and never more.

        A later attempt that spawns the same calls under the same version gets the same children.
        """
        call = require_call(call)
        tasks = [await self._child(call) if task_id is None else (task_id, call)]
        parent = self._state.authority
        return await self._queue(
            submission(parent.intent, self.version, self._scope, tasks, options, parent=parent)
        )

    async def adopt(self, task: Task | str) -> Task:
        """Take on a task of an earlier version as a child. Nothing carries over unless it is adopted."""
        return await self._queue(Adopt(self._state.intent, self.version, id_of(task), self._state.authority))

    async def children(self, *, cursor: str | None = None) -> Page[Task]:
        """What this task has spawned or adopted, under any version."""
        request = ListTasks(self._state.intent, parent=self._name, cursor=cursor)
        return await self._state.ask(request)

    async def result(self, task: Task | str, *, wait: float | None = None, as_type: Any = None) -> Stamped:
        """Wait for a task to end, taking up no slot meanwhile. Raises `NoResult` unless it succeeded.

        `as_type` names the classes in its result. Without it, an object is given as a dict of its fields.
        """
        run_state = self._state
        run_state.require()
        self._depend_on()
        if id_of(task) == self._name:
            raise Invalid("a task cannot wait for its own result")
        with yielding_slot(run_state) as before_wait:
            try:
                return await submissions.result(
                    run_state.session,
                    run_state.intent,
                    id_of(task),
                    wait,
                    run_state.ask,
                    as_type,
                    before_wait,
                )
            except NoResult:
                # The stop that ended the child may be on its way here too, and is the better explanation.
                await RunProperties(run_state, run_state.authority.scope)._confirm()
                raise

    async def send(self, mailbox: Task | str, value: Any, *, intent: str | None = None) -> None:
        """Add a message to a mailbox of this intent, or of another. A task's own is named by its id."""
        run_state = self._state
        run_state.require()
        self._depend_on()
        to = run_state.intent if intent is None else intent
        message = _values.dump("the message", value, hide=run_state.progress.secrets)
        request = Send(run_state.authority, self._scope, to, id_of(mailbox), message.stored)
        if refusal := await run_state.ask(request):
            run_state.refuse(refusal)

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
        run_state, box = self._state, self._name if mailbox is None else mailbox
        limits.seconds("wait", math.inf if wait is None else wait)
        limits.name("mailbox", box)
        run_state.require()
        self._depend_on()
        give_up, session = math.inf if wait is None else time.monotonic() + wait, run_state.session
        async with session.wakeups.subscribe(
            subjects.mail(session.principal.tenant, run_state.intent, box)
        ) as woken:
            with yielding_slot(run_state) as before_wait:
                while True:
                    read = run_state.progress.read.get(box, 0)
                    message = await run_state.ask(
                        Receive(run_state.intent, box, read if after is None else after)
                    )
                    if message and read == run_state.progress.read.get(box, 0):
                        self._has_read({box: message.sequence})
                        return _values.restored(message, as_type)
                    if not message:
                        if (left := give_up - time.monotonic()) <= 0:
                            return None
                        before_wait(woken.set)
                        await wait_or_poll(woken, left)

    @property
    def _name(self) -> str:
        return self._state.authority.mandate.task or self.id

    async def _child(self, call: TaskCall) -> tuple[str, TaskCall]:
        """Its id follows from the call's identity, unless an earlier attempt spelled it otherwise."""
        run_state = self._state
        own, *former = (TaskCall(call.name, form) for form in _values.identities(call.arguments))
        own_id, former_ids = self._child_id(own), [self._child_id(each, "former") for each in former]
        if run_state.task and len(run_state.task.attempts) > 1:
            for id, spelled in zip(former_ids, former, strict=True):
                with suppress(NotFound):
                    await run_state.ask(GetTask(run_state.intent, id))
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
        answer = await self._state.ask(request)
        if answer.refusal:
            self._state.refuse(answer.refusal)
        assert answer.first is not None
        return answer.first
