"""Temporal, on its development server. Run as a program, it is the worker."""

import asyncio
import json
import re
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from importlib.metadata import version
from typing import Any, ClassVar

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.peers import driver, work
from benchmarks.peers.systems.temporal_workflow import QUEUE, Work, effect, wait
from benchmarks.peers.work import Job
from tests.programs import program
from tests.temporal_server import temporal_server

# A frozen worker's workflow is run elsewhere, or nothing would be left to call it cancelled.
_ELSEWHERE = "elsewhere"
# Each heartbeat is a write, so what is best for one activity would swamp the server with a crowd.
_LONE_HEARTBEAT, _CROWD_HEARTBEAT = 0.005, 4
_CALLS_AT_ONCE = 32
_TUNED: dict[str, Any] = {
    "workflow_runner": UnsandboxedWorkflowRunner(),
    "max_cached_workflows": 10_000,
    "max_concurrent_activities": 10_000,
    "default_heartbeat_throttle_interval": timedelta(milliseconds=1),
    "max_heartbeat_throttle_interval": timedelta(milliseconds=1),
}


class Driver(driver.Driver):
    polls_every = _LONE_HEARTBEAT
    settings: ClassVar = {
        "default": "The development server, on a SQLite file with WAL and synchronous=FULL. An effect is an "
        "activity. Waiting work is an activity that heartbeats, which the SDK throttles to once in 30 s. "
        "The worker has 100 activity slots.",
        "tuned": "The same server, with eager activities. No sandbox, 10,000 slots, no throttle: a heartbeat "
        f"every {_LONE_HEARTBEAT * 1000:g} ms, or {_CROWD_HEARTBEAT} s in a crowd. Waiting work is ended by "
        "`terminate`, which needs no workflow task. A cancelled workflow awaits its effect, to record it.",
        "local": "Tuned, with local activities. Their results are written only when the workflow task ends, "
        "so an effect is not durable before the next begins.",
    }

    async def open(self) -> str:
        try:
            command = program("temporal", "temporalio-cli")
        except (pytest.skip.Exception, pytest.fail.Exception) as error:
            raise driver.Unobtainable(str(error)) from None
        options = ["--db-filename", str(self.stage.folder / "temporal.sqlite")]
        options += ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"]
        if self.variant != "default":
            options += ["--dynamic-config-value", "system.enableActivityEagerExecution=true"]
        address = self.stage.enter_context(temporal_server(*options))
        self._client = await Client.connect(address)
        self._elsewhere: Worker | None = None
        self.stage.worker = await self.stage.spawn(__name__, address=address, variant=self.variant)
        shown = await asyncio.to_thread(subprocess.check_output, [command, "--version"], text=True)
        return (
            f"Temporal {re.search(r'Server [0-9.]+', shown)[0].lower()}, temporalio {version('temporalio')}"
        )

    async def start(self, jobs: Sequence[Job]) -> None:
        if jobs[0].kind == "freeze" and not self._elsewhere:
            self._elsewhere = Worker(self._client, task_queue=_ELSEWHERE, workflows=[Work], **_TUNED)
            await self.stage.enter_async_context(self._elsewhere)
        await _for_each(jobs, self._start)

    async def _start(self, job: Job) -> None:
        await self._client.start_workflow(
            Work.run,
            args=[job, self.variant, _CROWD_HEARTBEAT if job.crowd else _LONE_HEARTBEAT],
            id=job.id,
            task_queue=_ELSEWHERE if job.kind == "freeze" else QUEUE,
        )

    async def cancel(self, job: Job) -> None:
        handle = self._client.get_workflow_handle(job.id)
        await (handle.terminate() if job.kind == "wait" and self.variant != "default" else handle.cancel())

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        await _for_each(jobs, self.cancel)

    async def last_word(self, job: Job) -> str | None:
        status = (await self._client.get_workflow_handle(job.id).describe()).status
        return None if status is WorkflowExecutionStatus.RUNNING else status.name

    async def recorded(self, job: Job) -> set[int]:
        results = []
        async for event in self._client.get_workflow_handle(job.id).fetch_history_events():
            results += event.activity_task_completed_event_attributes.result.payloads
            if "result" in (of_local_activity := event.marker_recorded_event_attributes.details):
                results += of_local_activity["result"].payloads
        return {json.loads(result.data)[0] for result in results}


async def _for_each(jobs: Sequence[Job], call: Callable[[Job], Awaitable[None]]) -> None:
    left = iter(jobs)

    async def take() -> None:
        for job in left:
            await call(job)

    await asyncio.gather(*(take() for _ in range(_CALLS_AT_ONCE)))


async def _work() -> None:
    client = await Client.connect(work.setup()["address"])
    options = {} if work.setup()["variant"] == "default" else _TUNED
    async with Worker(client, task_queue=QUEUE, workflows=[Work], activities=[wait, effect], **options):
        work.mark("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    work.serve(_work())
