"""Running a plain tool on the thread that called the gate."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rescind._cancellation.activities import Ended, unwrap
from rescind._errors import NotCommitted

_Job = tuple[contextvars.Context, Callable[[], Any], Future[Ended]]
_LEFT = "its caller had left before it could start"


class CallerThread:
    """Runs a plain tool on the thread that waits for it, since a connection may belong to that thread."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[_Job | None]()
        self._lock, self._serving = threading.Lock(), True

    async def run(self, call: Callable[[], Any]) -> Any:
        ended = Future[Ended]()
        with self._lock:
            if not self._serving:
                raise NotCommitted(_LEFT)
            self._jobs.put((contextvars.copy_context(), call, ended))
        return unwrap(await asyncio.wrap_future(ended))

    def serve(self, until: Future[Any]) -> None:
        until.add_done_callback(lambda _: self._jobs.put(None))
        try:
            while job := self._jobs.get():
                _execute(*job)
        finally:
            with self._lock:
                self._serving = False
            while not self._jobs.empty():
                if (job := self._jobs.get()) and job[2].set_running_or_notify_cancel():
                    job[2].set_result((None, NotCommitted(_LEFT)))


def _execute(context: contextvars.Context, call: Callable[[], Any], ended: Future[Ended]) -> None:
    if ended.set_running_or_notify_cancel():
        try:
            ended.set_result((context.run(call), None))
        except BaseException as error:
            ended.set_result((None, error))
