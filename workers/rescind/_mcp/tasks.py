"""Tool calls that the server runs as tasks. The proxy follows each to its end, whether or not the agent does.

Revision 2025-11-25 has the client ask for a task, and fetch its result with `tasks/result`. In the extension
that replaced that, the server decides, and `tasks/get` has the result.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable
from datetime import UTC, datetime
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import ValidationError

from rescind._effects.invoke import describe
from rescind._mcp.connection import Json, NotSent
from rescind._mcp.exchange import Exchange
from rescind._mcp.upstream import RELATED_TASK, Upstream
from rescind.tools._failures import treat_as_unknown

log = logging.getLogger("rescind")

_ENDED = ("completed", "failed", "cancelled")
_POLL_SECONDS, _SHORTEST_POLL, _LONGEST_POLL = 1.0, 0.05, 30.0
# For the server to name a task that is to be cancelled, and then to say how that ended.
_CANCEL_SECONDS = 5
# How long a server may fail to say how a task is, and then to take its cancellation.
_OUTAGE_SECONDS = 300
# Where the server decides, the call may be a plain one, whose cancellation this holds up.
_MAYBE_A_TASK_SECONDS = 1
# Ended tasks whose results a caller can still fetch, and the size of those results.
_KEPT, _KEPT_BYTES = 256, 64 << 20


class Interrupted(Exception):
    """The server was told to cancel the call, which is no evidence of how far it had got."""


treat_as_unknown(Interrupted)


class Task:
    def __init__(self, exchange: Exchange, upstream: Upstream) -> None:
        self.exchange, self._upstream = exchange, upstream
        # As the server last gave it. Empty until the call has proved to be a task.
        self.state: Json = {}
        self.size = 0
        self._stirred, self._over = asyncio.Event(), asyncio.Event()
        self._awaited = False
        self._following: asyncio.Task[Any] | None = None
        self._result: Json | None = None
        self.cancelling: asyncio.Task[None] | None = None

    @property
    def id(self) -> str:
        return str(self.state["taskId"])

    async def call(self, params: Json, table: "TaskTable") -> Json:
        """Make a call that may become a task, and give its final result.

        If this is cancelled it cancels the task. It still gives the result of one that had completed.
        """
        self._following = asyncio.current_task()
        self._over.clear()
        try:
            self._result = await self._call(params, table)
            return self._result
        finally:
            self._following = None
            self._over.set()

    async def outlast(self, answering: Awaitable[types.CallToolResult]) -> types.CallToolResult:
        """The gate stops waiting after a timeout or a long pause, but the task goes on."""
        told = None
        try:
            told = await answering
            if not self.state:
                return told
            await self._over.wait()
            # What an error means is for the gate to say.
            if self._result is None or self._result.get("isError"):
                return told
            with contextlib.suppress(ValidationError):
                return types.CallToolResult.model_validate(self._result, by_name=False)
            return told
        except asyncio.CancelledError:
            # Until it has answered, the gate passes a cancellation on.
            if self._following and told:
                self._following.cancel()
            # The connection must not close before the server has been told.
            if self._following:
                await self._over.wait()
            raise

    async def _call(self, params: Json, table: "TaskTable") -> Json:
        creating = asyncio.create_task(self._upstream.converse(self.exchange, params))
        try:
            answer = await asyncio.shield(creating)
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):
                # Only `tasks/cancel` ends a task, and that takes its id.
                patience = _MAYBE_A_TASK_SECONDS if self._upstream.modern else _CANCEL_SECONDS
                await asyncio.wait([creating], timeout=patience)
                creating.cancel()
                await asyncio.wait([creating])
            if creating.cancelled() or creating.exception():
                raise
            if not self._created(answer := creating.result(), table):
                return answer
            if (result := await self._cancel()) is None:
                raise
            return result
        if not self._created(answer, table):
            return answer
        self.exchange.answer_for_now(answer)
        self._upstream.tasks[self.id] = self.exchange, self._stirred.set
        try:
            return await self._follow()
        except asyncio.CancelledError:
            if (result := await self._cancel()) is None:
                raise
            return result
        except Exception:
            # No stop could reach a task that is no longer followed.
            if self.state.get("status") in _ENDED or (result := await self._cancel()) is None:
                raise
            return result
        finally:
            self._upstream.tasks.pop(self.id, None)

    def stand_in(self) -> Json:
        """For a call that was refused or replayed. An agent that asked for a task expects one."""
        now = datetime.now(UTC).isoformat()
        self.state = {"taskId": secrets.token_hex(16), "createdAt": now, "lastUpdatedAt": now, "ttl": None}
        return {"task": self._ended()}

    async def get(self) -> Json:
        """It is said to have ended only once the ledger has that."""
        if not self.exchange.work.done() and self.state.get("status") not in _ENDED:
            with contextlib.suppress(MCPError, NotSent):
                await self._refresh()
            self._stirred.set()
            if self.state.get("status") not in _ENDED:
                return self.state
        await asyncio.wait([self.exchange.work])
        return self._ended()

    async def result(self) -> Json:
        self._awaited = True
        self._stirred.set()
        await asyncio.wait([self.exchange.work])
        if self.exchange.work.cancelled():
            raise MCPError(types.INTERNAL_ERROR, "the task was cancelled")
        answer = _dumped(self.exchange.work.result())
        return answer | {"_meta": answer.get("_meta", {}) | {RELATED_TASK: {"taskId": self.id}}}

    async def pass_on(self, method: str, params: Json) -> Json:
        """The agent's own `tasks/cancel` or `tasks/update`."""
        if self.exchange.work.done() and not self._upstream.modern:
            raise MCPError(types.INVALID_PARAMS, "the task has ended")
        try:
            return await self._upstream.request(method, params, self.exchange)
        finally:
            self._stirred.set()

    def _created(self, answer: Json, table: "TaskTable") -> bool:
        state = answer if answer.get("resultType") == "task" else answer.get("task")
        if not (isinstance(state, dict) and "taskId" in state):
            return False
        self.state = {name: value for name, value in state.items() if name != "resultType"}
        table.add(self)
        return True

    def _ended(self) -> Json:
        """The proxy's word on the call, which after a stop is not the server's."""
        work, modern = self.exchange.work, self._upstream.modern
        state = {name: value for name, value in self.state.items() if name not in ("inputRequests", "result")}
        if work.cancelled():
            return state | {"status": "cancelled"}
        if error := work.exception():
            told = {"code": error.code if isinstance(error, MCPError) else types.INTERNAL_ERROR}
            return {"error": told | {"message": str(error)}} | state | {"status": "failed"}
        answer = _dumped(work.result())
        if state.get("status") == "cancelled":
            said = " ".join(part.get("text", "") for part in answer["content"])
            return state | {"statusMessage": said}
        if modern:
            state.pop("error", None)
            return state | {"status": "completed", "result": answer}
        return state | {"status": state["status"] if state.get("status") in _ENDED else _status(answer)}

    async def _follow(self) -> Json:
        while self.state.get("status") not in _ENDED:
            # The server sends its requests for input on the answer to this.
            if self._awaited and self.state.get("status") == "input_required" and not self._upstream.modern:
                with contextlib.suppress(NotSent, MCPError):
                    return await self._ask("tasks/result")
            with anyio.move_on_after(self._interval):
                await self._stirred.wait()
            self._stirred.clear()
            if self.state.get("status") not in _ENDED:
                await self._surely(self._refresh)
        return await self._outcome()

    async def _outcome(self) -> Json:
        if self.state["status"] == "cancelled":
            raise Interrupted("the task was cancelled while the server had it")
        if not self._upstream.modern:
            return await self._surely(
                lambda: self._ask("tasks/result"), may_fail=self.state["status"] == "failed"
            )
        if "result" not in self.state and "error" not in self.state:
            await self._surely(self._refresh)
        if error := self.state.get("error"):
            raise MCPError.from_error_data(types.ErrorData.model_validate(error))
        return dict(self.state["result"])

    async def _surely(self, ask: Any, *, may_fail: bool = False) -> Json:
        """A question that goes unanswered says nothing of the task, which may be running still."""
        began = anyio.current_time()
        while True:
            try:
                return dict(await ask())
            except (NotSent, MCPError) as error:
                refused = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
                if refused and may_fail:
                    raise
                # With a task that has ended, only its result is at stake.
                patience = (
                    _CANCEL_SECONDS if refused and self.state.get("status") in _ENDED else _OUTAGE_SECONDS
                )
                forgotten = isinstance(error, MCPError) and error.code == types.INVALID_PARAMS
                if forgotten or self._upstream.has_exited or anyio.current_time() - began > patience:
                    raise Interrupted(f"the server lost track of the task: {error}") from None
            await anyio.sleep(max(self._interval, _POLL_SECONDS))

    async def _cancel(self) -> Json | None:
        """The result, if the task turns out to have completed."""
        self.cancelling = self._upstream.background.spawn(self._insist())
        with anyio.move_on_after(_CANCEL_SECONDS, shield=True), contextlib.suppress(Exception):
            await asyncio.wait([self.cancelling])
            while self.state.get("status") not in _ENDED:
                if (await self._surely(self._refresh)).get("status") not in _ENDED:
                    await anyio.sleep(_SHORTEST_POLL * 2)
            if self.state["status"] == "completed":
                return await self._outcome()
        return None

    async def _insist(self) -> None:
        """Send `tasks/cancel` until the server takes it, even after the call has been recorded as unknown."""
        upstream, pause, why = self._upstream, _SHORTEST_POLL, "it gave no answer"
        with anyio.move_on_after(_OUTAGE_SECONDS):
            while upstream.is_open and not upstream.has_exited:
                try:
                    with anyio.fail_after(_LONGEST_POLL):
                        self._note(await self._ask("tasks/cancel"))
                    return
                except (NotSent, MCPError, TimeoutError) as error:
                    # For a task that has ended or is forgotten, and from a server that cancels none.
                    if getattr(error, "code", None) in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
                        return
                    why = describe(error)
                with contextlib.suppress(NotSent, MCPError), anyio.move_on_after(_CANCEL_SECONDS):
                    if (await self._refresh()).get("status") in _ENDED:
                        return
                await anyio.sleep(pause := min(pause * 2, _CANCEL_SECONDS))
        log.warning("the MCP server did not take the cancellation of task %r: %s", self.id, why)

    async def _refresh(self) -> Json:
        self._note(await self._ask("tasks/get"))
        return self.state

    def _note(self, state: Json) -> None:
        # An answer may have been overtaken by a later one.
        if "status" in state and (self.state.get("status") not in _ENDED or state["status"] in _ENDED):
            self.state = state | {"taskId": self.id}

    async def _ask(self, method: str) -> Json:
        return await self._upstream.request(method, {"taskId": self.id}, self.exchange)

    @property
    def _interval(self) -> float:
        asked = self.state.get("pollInterval", self.state.get("pollIntervalMs"))
        seconds = asked / 1000 if isinstance(asked, int | float) else _POLL_SECONDS
        return min(max(seconds, _SHORTEST_POLL), _LONGEST_POLL)


class TaskTable:
    """One caller's tasks. It cannot name another's, even on a server that they share."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}

    def add(self, task: Task) -> None:
        self._tasks[task.id] = task
        task.exchange.work.add_done_callback(lambda _: self._trim(task))

    def find(self, id: object) -> Task:
        if not isinstance(id, str) or id not in self._tasks:
            raise MCPError(types.INVALID_PARAMS, f"there is no task {id!r}")
        return self._tasks[id]

    def list(self) -> list[Json]:
        return [task._ended() if task.exchange.work.done() else task.state for task in self._tasks.values()]

    async def ended(self) -> None:
        if self._tasks:
            await asyncio.wait([task.exchange.work for task in self._tasks.values()])
        if cancelling := [task.cancelling for task in self._tasks.values() if task.cancelling]:
            await asyncio.wait(cancelling)

    def _trim(self, latest: Task) -> None:
        work = latest.exchange.work
        latest.size = 0 if work.cancelled() or work.exception() else len(work.result().model_dump_json())
        ended = [task for task in self._tasks.values() if task.exchange.work.done() and task is not latest]
        while len(ended) >= _KEPT or (ended and sum(task.size for task in ended) > _KEPT_BYTES):
            del self._tasks[ended.pop(0).id]


def _dumped(result: types.CallToolResult) -> Json:
    return result.model_dump(by_alias=True, mode="json", exclude_unset=True)


def _status(answer: Json) -> str:
    return "failed" if answer.get("isError") else "completed"
