"""Temporal, on its development server. Run as a program, it is the worker."""

import asyncio
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from importlib.metadata import version
from typing import Any, ClassVar

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.peers import driver, work
from benchmarks.peers.systems.temporal_workflow import QUEUE, Performing, Waiting, effect, wait
from benchmarks.peers.work import Job
from tests.support.programs import program
from tests.support.temporal_server import temporal_server

# A frozen worker's workflow is run elsewhere, or nothing would be left to call it cancelled.
_ELSEWHERE = "elsewhere"
# Each heartbeat is a write, so what is best for one activity would swamp the server with a crowd.
_LONE_HEARTBEAT, _CROWD_HEARTBEAT = 0.005, 4
_TUNED_SERVER = (
    "system.enableActivityEagerExecution=true",
    "matching.numTaskqueueReadPartitions=1",
    "matching.numTaskqueueWritePartitions=1",
)
_TUNED: dict[str, Any] = {
    "workflow_runner": UnsandboxedWorkflowRunner(),
    "nonsticky_to_sticky_poll_ratio": 0.5,
    "max_eager_activity_reservations_per_workflow_task": 100,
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
        "A crowd has 100 to a workflow. The worker has 100 activity slots.",
        "tuned": "Eager activities, one queue partition, no sandbox, 10,000 slots, and no throttle: a "
        f"heartbeat every {_LONE_HEARTBEAT * 1000:g} ms, or {_CROWD_HEARTBEAT} s in a crowd. Waiting work is "
        "ended by `terminate`, which needs no workflow task. A cancelled workflow awaits its effect, to "
        "record it.",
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
            options += [f"--dynamic-config-value={setting}" for setting in _TUNED_SERVER]
        address = self.stage.enter_context(temporal_server(*options))
        self._client = await Client.connect(address)
        self._elsewhere: Worker | None = None
        # By crowd: the jobs whose ids its workflows have.
        self._waiting: dict[str, list[Job]] = defaultdict(list)
        self.stage.worker = await self.stage.spawn(__name__, address=address, variant=self.variant)
        shown = await asyncio.to_thread(subprocess.check_output, [command, "--version"], text=True)
        return (
            f"Temporal {re.search(r'Server [0-9.]+', shown)[0].lower()}, temporalio {version('temporalio')}"
        )

    async def start(self, jobs: Sequence[Job]) -> None:
        start, first = self._client.start_workflow, jobs[0]
        if first.kind == "wait":
            # A workflow for each job of a crowd is several times slower to stop.
            self._waiting[first.crowd].append(first)
            heartbeat = _CROWD_HEARTBEAT if first.crowd else _LONE_HEARTBEAT
            await start(Waiting.run, args=[jobs, heartbeat], id=first.id, task_queue=QUEUE)
            return
        if first.kind == "freeze" and not self._elsewhere:
            self._elsewhere = Worker(self._client, task_queue=_ELSEWHERE, workflows=[Performing], **_TUNED)
            await self.stage.enter_async_context(self._elsewhere)
        queue = _ELSEWHERE if first.kind == "freeze" else QUEUE
        await asyncio.gather(
            *(start(Performing.run, args=[job, self.variant], id=job.id, task_queue=queue) for job in jobs)
        )

    async def cancel(self, job: Job) -> None:
        handle = self._client.get_workflow_handle(job.id)
        await (handle.terminate() if job.kind == "wait" and self.variant != "default" else handle.cancel())

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        await asyncio.gather(*map(self.cancel, self._waiting[jobs[0].crowd]))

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


async def _work() -> None:
    client = await Client.connect(work.setup()["address"])
    options = {} if work.setup()["variant"] == "default" else _TUNED
    workflows = [Waiting, Performing]
    async with Worker(client, task_queue=QUEUE, workflows=workflows, activities=[wait, effect], **options):
        work.mark("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    work.serve(_work())
