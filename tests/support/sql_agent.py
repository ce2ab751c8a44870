"""A table of accounts, and a worker process that debits one and waits for a line of input on the way."""

import contextlib
import json
import sys
import threading

import sqlalchemy as sa

import rescind
from rescind.targets.sql import Database

accounts = sa.Table(
    "accounts",
    sa.MetaData(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("cents", sa.Integer, sa.CheckConstraint("cents >= 0")),
    sa.Column("version", sa.Integer),
)


def take(cents, name="ana"):
    change = accounts.update().values(cents=accounts.c.cents - cents, version=accounts.c.version + 1)
    return change.where(accounts.c.name == name).returning(accounts.c.cents)


def debit_effect(engine, then=lambda connection: None, **options):
    @Database(engine).effect(**options)
    def debit(op: rescind.Operation, connection: sa.Connection, cents: int) -> int:
        left = connection.scalar(take(cents))
        then(connection)
        return left

    return debit


def wait(*_):
    print("waiting", flush=True)
    sys.stdin.readline()


def main(url, intent, wait_at, timeout):
    engine = sa.create_engine(url)
    debit = debit_effect(engine, timeout=timeout, **({"then": wait} if wait_at == "inside" else {}))
    if wait_at == "before":
        sa.event.listen(engine, "engine_connect", wait, once=True)

    def telling(op, cents):
        try:
            found = debit._function(op, cents)
        except Exception as error:
            print("ended:", type(error).__name__, " ".join(str(error).split()), flush=True)
            raise
        print("ended: committed", flush=True)
        return found

    # It has no seal, so that the questions go to a process that can answer them.
    told = rescind.effect(name="debit", timeout=timeout)(telling)
    with rescind.blocking.connect() as client:
        with contextlib.suppress(rescind.RescindError), client.run(intent, version=1) as run:
            run.perform(told(30), key="debit")
        threading.Event().wait()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
