"""One row for each idempotency key, and the two transactions that compete for it: an attempt and a seal.

Each begins by writing the row, so the database puts them in order. A seal that gets there first shuts the
attempt out, and one that comes second cannot answer until the attempt has committed or rolled back.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rescind import _values
from rescind._effects.effect import Operation
from rescind._effects.invoke import describe
from rescind._errors import NotCommitted
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Absent, Committed, Finding, Partial

INSERTS: dict[str, Callable[[sa.Table], Any]] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
Encode = Callable[[Any], _values.Encoded]

# `begun` is replaced before the commit. Others see it only if the user's SQL committed part of the way.
_BEGUN, _COMMITTED, _SEALED = "begun", "committed", "sealed"
_CUT_SHORT = Partial("its own SQL committed the transaction before the function had finished")

# A seal gives up after this, and the reconciler asks again.
_SEAL_SECONDS = 2

# For this transaction alone, and never in place of a stricter limit.
_POSTGRESQL_LIMITS = sa.text(
    "SELECT set_config(name, CAST(:ms AS text), true) FROM pg_settings"
    " WHERE name IN ('statement_timeout', 'idle_in_transaction_session_timeout')"
    " AND setting::numeric NOT BETWEEN 1 AND CAST(CAST(:ms AS text) AS numeric)"
)


class Records:
    def __init__(self, engine: sa.Engine, name: str, schema: str | None) -> None:
        self.table = sa.Table(
            name,
            sa.MetaData(),
            sa.Column("idempotency_key", sa.Text, primary_key=True),
            sa.Column("state", sa.Text, nullable=False),
            sa.Column("intent", sa.Text, nullable=False),
            # The attempt that committed, or the last that is shut out. It never falls.
            sa.Column("attempt", sa.Integer, nullable=False),
            # Outlives a commit, so that what was shut out cannot claim it, whichever intent made it.
            sa.Column("sealed_through", sa.Integer, nullable=False, default=0),
            sa.Column("result", sa.Text),
            schema=schema,
        )
        self._engine = engine
        self._exists = False

    def attempt(
        self, op: Operation, seconds: float, work: Callable[[sa.Connection], Any], encode: Encode
    ) -> Finding:
        """Commit `work` with the record. Of the errors, only `NotCommitted` says that it did not."""
        worked = committing = False
        try:
            self._create(seconds)
            with self._transaction(seconds) as connection:
                if not self._claim(connection, op, _BEGUN):
                    found = self._read(connection, op)
                    if isinstance(found, Absent):
                        raise NotCommitted(f"attempt {op.attempt} of {op.key!r} is sealed out")
                    return found
                worked = True
                with _kept_open(connection):
                    result = work(connection)
                self._finish(connection, op, result, encode)
                committing = True
            return Committed(result)
        except Exception as error:
            if committing:
                raise
            if worked:
                # No COMMIT of ours was sent. The record shows whether the user's SQL held one.
                with self._transaction(seconds) as connection:
                    if self._read(connection, op) is _CUT_SHORT:
                        return _CUT_SHORT
            if isinstance(error, NotCommitted):
                raise
            raise NotCommitted(f"nothing was committed: {describe(error)}") from error

    def seal(self, op: Operation) -> Finding:
        self._create(_SEAL_SECONDS)
        with self._transaction(_SEAL_SECONDS) as connection:
            self._claim(connection, op, _SEALED)
            return self._read(connection, op)

    def _claim(self, connection: sa.Connection, op: Operation, state: str) -> bool:
        """Take the row, if there is none or it shuts out only earlier attempts."""
        row, values = self.table.c, {"state": state, "intent": op.intent, "attempt": op.attempt}
        if state == _SEALED:
            values["sealed_through"] = op.attempt
        claim = (
            INSERTS[connection.dialect.name](self.table)
            .values(idempotency_key=op.idempotency_key, **values)
            .on_conflict_do_update(
                index_elements=[row.idempotency_key],
                set_=values,
                where=(row.state == _SEALED) & (row.attempt < op.attempt),
            )
            .returning(row.attempt)
        )
        return bool(connection.execute(claim).all())

    def _finish(self, connection: sa.Connection, op: Operation, result: Any, encode: Encode) -> None:
        if isinstance(result, Finding):
            raise Invalid(f"a transaction returns a result or raises, and cannot return {result!r}")
        stored, row = msgspec.json.encode(encode(result).stored).decode(), self.table.c
        finish = (
            self.table.update()
            .where(row.idempotency_key == op.idempotency_key, row.state == _BEGUN)
            .values(state=_COMMITTED, result=stored)
        )
        if connection.execute(finish).rowcount != 1:
            raise Invalid("the transaction was rolled back before the function had finished")

    def _read(self, connection: sa.Connection, op: Operation) -> Finding:
        mine = self.table.select().where(self.table.c.idempotency_key == op.idempotency_key)
        row = connection.execute(mine).one_or_none()
        if row is None or row.state == _SEALED:
            return Absent()
        # A retry's commit is not this attempt's. Claiming it would overturn a receipt that was true.
        if op.attempt <= row.sealed_through or (row.intent == op.intent and row.attempt > op.attempt):
            return Absent()
        if row.state != _COMMITTED:
            return _CUT_SHORT
        found = _values.Encoded.of_stored(msgspec.json.decode(row.result))
        return Committed(found if found.note else found.view)

    def _create(self, seconds: float) -> None:
        if self._exists:
            return
        try:
            with self._transaction(seconds) as connection:
                _require_file(connection)
                self.table.create(connection, checkfirst=True)
        except sa.exc.DBAPIError:
            # Another process may have created it in the same moment.
            with self._transaction(seconds) as connection:
                if not sa.inspect(connection).has_table(self.table.name, self.table.schema):
                    raise
        self._exists = True

    @contextlib.contextmanager
    def _transaction(self, seconds: float) -> Iterator[sa.Connection]:
        """Commits when the block ends. No lock is waited for, or on PostgreSQL held idle, past `seconds`."""
        with self._engine.connect() as connection:
            transaction = connection.begin()
            try:
                _require_transactions(connection)
                with _limited(connection, math.ceil(seconds * 1000)):
                    yield connection
                transaction.commit()
            except BaseException:
                # After a failed commit SQLAlchemy sends no rollback, and SQLite keeps the transaction
                # open. Back in the pool, it would be committed by whoever had the connection next.
                if not transaction.is_active:
                    connection.invalidate()
                raise


def _require_file(connection: sa.Connection) -> None:
    if (
        connection.dialect.name == "sqlite"
        and not connection.exec_driver_sql("PRAGMA database_list").all()[0].file
    ):
        raise Invalid("a seal that a restart forgets proves nothing; for SQLite, use a file")


def _require_transactions(connection: sa.Connection) -> None:
    pooled = connection.connection
    driver = pooled.driver_connection
    assert pooled.dbapi_connection is not None
    # SQLite's driver is often put in autocommit so that a listener can send BEGIN itself.
    begun = getattr(driver, "in_transaction", False) and getattr(driver, "autocommit", None) is not True
    automatic = connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)
    if not begun and (automatic or getattr(driver, "autocommit", None) is True):
        raise Invalid("the engine is in autocommit, so statements could commit without their record")


@contextlib.contextmanager
def _limited(connection: sa.Connection, milliseconds: int) -> Iterator[None]:
    if connection.dialect.name == "postgresql":
        connection.execute(_POSTGRESQL_LIMITS, {"ms": str(milliseconds)})
        yield
        return
    usual = int(connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one())
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {min(usual, milliseconds)}")
    transaction = connection.get_transaction()
    try:
        yield
    finally:
        # Otherwise the connection is about to be thrown away.
        if transaction and transaction.is_active and not connection.invalidated:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {usual}")


@contextlib.contextmanager
def _kept_open(connection: sa.Connection) -> Iterator[None]:
    def refuse(*_: object) -> None:
        raise Invalid("the function must not commit or roll back: return to commit, and raise to roll back")

    transaction = connection.get_transaction()
    sa.event.listen(connection, "commit", refuse)
    try:
        yield
    finally:
        sa.event.remove(connection, "commit", refuse)
    if not (transaction and transaction.is_active):
        refuse()
