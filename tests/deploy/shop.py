"""A user's image. Its target does not deduplicate, so whatever is done twice shows as two rows."""

import asyncio
import os
import sqlite3
from contextlib import closing, contextmanager

import rescind


@contextmanager
def books(path=None):
    with closing(sqlite3.connect(path or os.environ["BOOKS"], timeout=60)) as db, db:
        db.execute("pragma synchronous = off")
        db.execute("begin immediate")
        db.execute("create table if not exists paid (number, key)")
        db.execute("create table if not exists sealed (key, attempt)")
        yield db


@rescind.effect(key=lambda number: f"pay-{number}")
def pay(op, number: int) -> None:
    with books() as db:
        sealed = "select 1 from sealed where key = ? and attempt >= ?"
        if db.execute(sealed, (op.idempotency_key, op.attempt)).fetchone():
            raise rescind.NotCommitted("sealed")
        db.execute("insert into paid values (?, ?)", (number, op.idempotency_key))


@pay.seal
def seal(op, number: int):
    with books() as db:
        if db.execute("select 1 from paid where key = ?", (op.idempotency_key,)).fetchone():
            return rescind.Committed(None)
        db.execute("insert into sealed values (?, ?)", (op.idempotency_key, op.attempt))
        return rescind.Absent()


worker = rescind.Worker()


@worker.task(attempts=20, backoff=0.05)
async def order(run, number: int):
    await run.perform(pay(number))
    # So that a restart finds tasks that have paid, and must not pay again.
    await asyncio.sleep(0.5)
    if number == 0 and await run.restore("held") is None:
        # This one cannot end until its worker is stopped.
        await run.checkpoint(True, "held")
        await asyncio.Event().wait()
