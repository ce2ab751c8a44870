"""An event loop on a thread of its own, for the blocking client."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import anyio
from anyio.from_thread import BlockingPortal


@contextmanager
def start_portal() -> Iterator[BlockingPortal]:
    """As anyio's `start_blocking_portal`, whose exit hangs in a forked child, where the thread is gone."""
    started = Future[BlockingPortal]()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    def run() -> None:
        try:
            anyio.run(serve)
        except BaseException as error:
            # Later ones have reached the callers that were waiting.
            if not started.done():
                started.set_exception(error)

    pid, thread = os.getpid(), threading.Thread(target=run, name="rescind", daemon=True)
    thread.start()
    portal, failed = started.result(), True
    try:
        yield portal
        failed = False
    finally:
        if os.getpid() == pid:
            with suppress(RuntimeError):  # It has stopped already.
                portal.call(portal.stop, failed)
            thread.join()
