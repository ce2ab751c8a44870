"""A job as Celery tasks. The worker loads this."""

import time
from typing import Any

from celery import Celery, Task, signals

from benchmarks.peers import work
from benchmarks.peers.work import Job

app = Celery(broker=work.setup()["url"], backend=work.setup()["url"])


@app.task(name="wait")
def wait(job: list[str], number: int) -> None:
    with work.running(Job(*job)):
        time.sleep(3600)


class Chained(Task):
    def on_success(self, more: bool, task_id: str, args: list[Any], kwargs: object) -> None:
        """Celery calls this once the result is stored. Its own `chain` sends the next task before that."""
        job, number = Job(*args[0]), args[1] + 1
        if more:
            self.apply_async([args[0], number], task_id=f"{job.id}.{number}")
        else:
            work.mark("done", job.id)


@app.task(name="effect", base=Chained)
def effect(job: list[str], number: int) -> bool:
    return work.effect(Job(*job), number)


@signals.worker_init.connect
def _starting(**_: object) -> None:
    work.collect_rarely()


@signals.worker_ready.connect
def _ready(**_: object) -> None:
    work.mark("ready")
