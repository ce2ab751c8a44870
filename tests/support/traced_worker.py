"""A worker for `test_telemetry.py`, whose errors and log lines quote what must not get out."""

import asyncio
import contextlib
import logging
import os

import rescind


@rescind.effect(timeout=60)
async def charge(op, card):
    await sealed.wait()
    raise rescind.NotCommitted(f"{card} was declined")


@charge.seal
async def seal(op, card):
    sealed.set()
    return rescind.Absent()


sealed = asyncio.Event()
worker = rescind.Worker(effects=[charge], timeout=20)


@worker.task
async def idle(run):
    await asyncio.Event().wait()


@worker.task
async def buy(run, card):
    with contextlib.suppress(rescind.NotCommitted):
        await run.perform(charge(card), key="buy")
    await asyncio.Event().wait()


@worker.task(attempts=1)
async def crash(run, card):
    logging.getLogger("library").warning(
        "using %s at %s", os.environ["RESCIND_TOKEN"], os.environ["RESCIND_URL"]
    )
    raise ValueError(f"{card} is no good")
