"""Celery, with Redis as its broker and its result backend."""

import dataclasses
import itertools
import json
import secrets
from collections.abc import Sequence
from importlib.metadata import version
from typing import ClassVar

import redis
from celery import Celery

from benchmarks.peers import driver, work
from benchmarks.peers.work import Job
from rescind_controlplane.devtools.local.servers import Redis

_QUIET = ["--without-gossip", "--without-heartbeat"]
_OPTIONS = {
    "default": [],
    "gevent": ["--pool=gevent", "--concurrency=2000", *_QUIET],
    "processes": ["--concurrency=4", "--prefetch-multiplier=16", *_QUIET],
}


class Driver(driver.Driver):
    settings: ClassVar = {
        "default": "Redis as broker and backend, with appendfsync always. A process for each core. An effect "
        "is a task whose result is stored before the next is sent. A cancel is `revoke(terminate=True)`: "
        "a broadcast, which returns before anything is written.",
        "processes": "Four processes that prefetch 16 tasks, without gossip or heartbeats.",
        "gevent": "A gevent pool of 2,000, without gossip or heartbeats. Payments are revoked "
        "without `terminate`, so that the one under way is recorded.",
    }

    async def open(self) -> str:
        self._gevent = self.variant == "gevent"
        versions = f"Celery {version('celery')}" + (f", gevent {version('gevent')}" if self._gevent else "")
        url = self.stage.enter_context(Redis(self.stage.folder / "redis", secrets.token_hex(8))).url
        self._app = self.stage.enter_context(Celery(broker=url, set_as_current=False))
        self._results = self.stage.enter_context(redis.Redis.from_url(url))
        self.stage.worker = await self.stage.spawn(
            "celery",
            "--app",
            f"{__name__}_tasks",
            "worker",
            "--without-mingle",
            *_OPTIONS[self.variant],
            url=url,
        )
        return versions

    async def start(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            task = "wait" if job.kind == "wait" else "effect"
            self._app.send_task(task, [dataclasses.astuple(job), 0], task_id=f"{job.id}.0")

    async def cancel(self, job: Job) -> None:
        tasks = [f"{job.id}.{number}" for number in range(work.PAYMENTS if job.kind == "pay" else 1)]
        self._app.control.revoke(tasks, terminate=job.kind == "wait" or not self._gevent)

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        self._app.control.revoke([f"{job.id}.0" for job in jobs], terminate=True)

    async def last_word(self, job: Job) -> str | None:
        """A frozen worker cannot mark its task as revoked, so the call's return is all that there is."""
        return "nothing; `revoke` had returned"

    async def recorded(self, job: Job) -> set[int]:
        kept = (self._results.get(f"celery-task-meta-{job.id}.{number}") for number in itertools.count())
        results = map(json.loads, itertools.takewhile(bool, kept))
        return {number for number, result in enumerate(results) if result["status"] == "SUCCESS"}
