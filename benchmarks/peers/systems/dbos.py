"""DBOS, on PostgreSQL. Run as a program, it is the worker."""

import asyncio
import itertools
from collections.abc import Sequence
from importlib.metadata import version
from typing import ClassVar

import psycopg
from dbos import DBOS, DBOSClient, SetWorkflowID, _core

from benchmarks.peers import driver, work
from benchmarks.peers.stage import Broken
from benchmarks.peers.work import Job
from tests.support.postgres import Postgres

_POLL_SECONDS = {"default": _core._PREEMPTIBLE_POLL_INTERVAL_SEC, "tuned": 0.002}
_TUNED_POOL = 64


class Driver(driver.Driver):
    settings: ClassVar = {
        "default": "PostgreSQL with fsync and synchronous_commit on. An effect is a step of a threaded "
        "workflow. Waiting work is a preemptible step, which looks for a cancel every "
        f"{_POLL_SECONDS['default']:g} s. A crowd is stopped by one `cancel_workflows`.",
        "tuned": f"The same, looking every {_POLL_SECONDS['tuned'] * 1000:g} ms, by patching a private "
        f"constant, and with {_TUNED_POOL} connections.",
    }

    async def open(self) -> str:
        self.polls_every = _POLL_SECONDS[self.variant]
        try:
            url = self.stage.enter_context(Postgres()).start(fsync=True).emptied()
        except RuntimeError as error:
            raise driver.Unobtainable(str(error)) from None
        self.stage.worker = await self.stage.spawn(__name__, url=url, variant=self.variant)
        self._client = await asyncio.to_thread(DBOSClient, system_database_url=url)
        self.stage.callback(self._client.destroy)
        with psycopg.connect(url.replace("+psycopg", "")) as database:
            server, *durable = (
                database.execute(f"SHOW {name}").fetchone()[0]
                for name in ("server_version", "fsync", "synchronous_commit")
            )
        if durable != ["on", "on"]:
            raise Broken("PostgreSQL does not fsync its commits")
        return f"DBOS {version('dbos')}, PostgreSQL {server.split()[0]}"

    async def cancel(self, job: Job) -> None:
        await self._client.cancel_workflow_async(job.id)

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        await self._client.cancel_workflows_async([job.id for job in jobs])

    async def last_word(self, job: Job) -> str | None:
        [workflow] = await self._client.list_workflows_async(workflow_ids=[job.id])
        return None if workflow.status == "PENDING" else workflow.status

    async def recorded(self, job: Job) -> set[int]:
        steps = await self._client.list_workflow_steps_async(job.id)
        return {step["output"][0] for step in steps if step["output"]}


async def _work() -> None:
    setup = work.setup()
    _core._PREEMPTIBLE_POLL_INTERVAL_SEC = _POLL_SECONDS[setup["variant"]]
    tuning = {"sys_db_pool_size": _TUNED_POOL} if setup["variant"] == "tuned" else {}
    DBOS(config={"name": "bench", "system_database_url": setup["url"], **tuning})

    wait = DBOS.step(preemptible=True)(work.wait)

    @DBOS.step()
    def effect(job: Job, number: int) -> tuple[int, bool]:
        return number, work.effect(job, number)

    @DBOS.workflow()
    async def waiting(job: Job) -> None:
        await wait(job)

    # An async workflow would hand each of its writes to a thread, which is slower.
    @DBOS.workflow()
    def performing(job: Job) -> None:
        for number in itertools.count():
            if not effect(job, number)[1]:
                break
        work.mark("done", job.id)

    async def carry_out(job: Job) -> None:
        with SetWorkflowID(job.id):
            if job.kind == "wait":
                await DBOS.start_workflow_async(waiting, job)
            else:
                await asyncio.to_thread(DBOS.start_workflow, performing, job)

    await asyncio.to_thread(DBOS.launch)
    await work.take_jobs(carry_out)


if __name__ == "__main__":
    work.serve(_work())
