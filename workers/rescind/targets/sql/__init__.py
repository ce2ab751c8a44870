"""Effects that are one transaction on PostgreSQL or SQLite, through SQLAlchemy, and can be sealed."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import await_, greenlet_spawn

from rescind import _values
from rescind._effects.effect import Effect, Operation, effect
from rescind._effects.invoke import is_async
from rescind._errors import NotCommitted
from rescind.targets.sql._records import INSERTS, Records
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Committed, Finding

__all__ = ["ABSENT", "Database"]

# The state of a row that does not exist.
ABSENT = "absent"

P = ParamSpec("P")
R = TypeVar("R")
_Function = Callable[..., Any]
# From an effect's arguments to the query for the version of the row that it changes.
_Version = Callable[..., sa.Select[Any]]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Operation, AsyncConnection, P], Awaitable[R]], /
    ) -> Effect[P, R]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Operation, sa.Connection, P], R], /
    ) -> Effect[P, R]: ...


class Database:
    """A PostgreSQL or SQLite database, on which each effect is one transaction that can be sealed.

    A record of each operation is kept in `table`, within `schema`. The table is created if it is missing.
    """

    def __init__(
        self, engine: sa.Engine | AsyncEngine, *, table: str = "rescind_operations", schema: str | None = None
    ) -> None:
        if not isinstance(engine, sa.Engine | AsyncEngine):
            raise Invalid(f"Database takes a SQLAlchemy Engine or AsyncEngine, not {type(engine).__name__}")
        if engine.dialect.name not in INSERTS:
            raise Invalid(f"only PostgreSQL and SQLite can be sealed, not {engine.dialect.name}")
        if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise Invalid(
                "an attempt and its seal each need a connection of their own to the same database, "
                f"which {type(engine.pool).__name__} does not give; for SQLite, use a file"
            )
        if not isinstance(table, str) or not table:
            raise Invalid(f"table takes the name of a table, not {table!r}")
        self._async = engine if isinstance(engine, AsyncEngine) else None
        self._engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        self._records = Records(self._engine, table, schema)

    @property
    def table(self) -> sa.Table:
        """The table of records, for a migration to create where workers may not."""
        return self._records.table

    @overload
    def effect(
        self, function: Callable[Concatenate[Operation, AsyncConnection, P], Awaitable[R]], /
    ) -> Effect[P, R]: ...
    @overload
    def effect(self, function: Callable[Concatenate[Operation, sa.Connection, P], R], /) -> Effect[P, R]: ...
    @overload
    def effect(self, /, *, version: _Version | None = None, **options: Any) -> _Decorator: ...
    def effect(
        self, function: _Function | None = None, /, *, version: _Version | None = None, **options: Any
    ) -> Any:
        """Like `rescind.effect`, for a function that takes a connection after its operation.

        Returning commits the function's statements with the operation's record, and raising rolls both back.
        `version` takes the effect's arguments and returns a `select()` of a row's version. The effect then
        commits only if that is still the `state` given to `perform`.
        """

        def declare(function: _Function) -> Any:
            return self._declare(effect(**options), function, version)

        return declare if function is None else declare(function)

    def compensate(
        self, original: Effect[P, Any], *, version: _Version | None = None
    ) -> Callable[[_Function], Effect[P, Any]]:
        """Declare the transaction that undoes `original`.

        It has a seal too, and `version` is as for `effect`.
        """
        if not isinstance(original, Effect):
            raise Invalid("compensate takes the effect to undo, as in @database.compensate(debit)")
        return lambda function: self._declare(original.compensate, function, version)

    def _declare(
        self, register: Callable[[_Function], Effect[..., Any]], function: _Function, version: _Version | None
    ) -> Any:
        signature = self._without_connection(function)
        if version is not None:
            _require_same_arguments(version, signature)

        def perform(op: Operation, /, *args: Any, **kwargs: Any) -> Any:
            returned = []

            def work(connection: sa.Connection) -> Any:
                if version is not None:
                    # Locked until the commit, which is what makes the function's writes conditional.
                    found = _version_of(connection, version(*args, **kwargs), lock=True)
                    if found != op.state:
                        raise NotCommitted(f"the row is at {found!r}, and this was reasoned on {op.state!r}")
                if self._async:
                    value = await_(function(op, AsyncConnection(self._async, connection), *args, **kwargs))
                else:
                    value = function(op, connection, *args, **kwargs)
                returned.append(value)
                return value

            types, hide = made._parameters.result_types, _values.secrets_in([args, kwargs])
            encode = functools.partial(_values.encode_result, among=types, hide=hide)
            found = self._records.attempt(op, made._spec.timeout, work, encode)
            if isinstance(found, Committed) and not returned:
                return Committed(made._restore_result(op.key, _values.encode_result(found.result, None)))
            return found

        def seal(op: Operation, /, *args: Any, **kwargs: Any) -> Finding:
            return self._records.seal(op)

        def read(op: Operation, /, *args: Any, **kwargs: Any) -> str:
            assert version is not None
            with self._engine.connect() as connection:
                return _version_of(connection, version(*args, **kwargs), lock=False)

        declared = functools.wraps(function)(self._runnable(perform))
        declared.__signature__ = signature  # type: ignore[attr-defined]
        made = register(declared)
        # So that the ledger knows a retry that was handed the record's result for the same change.
        made._spec = msgspec.structs.replace(made._spec, idempotent=True)
        made.seal(self._runnable(seal))
        if version is not None:
            made.read_state(self._runnable(read))
        return made

    def _runnable(self, function: _Function) -> _Function:
        """An async engine runs the same code, in the way that SQLAlchemy runs its own."""

        @functools.wraps(function)
        async def on_the_loop(*args: Any, **kwargs: Any) -> Any:
            return await greenlet_spawn(functools.partial(function, *args, **kwargs))

        return on_the_loop if self._async else function

    def _without_connection(self, function: _Function) -> inspect.Signature:
        if not callable(function):
            raise Invalid(f"effect takes its options by name, as in effect(name={function!r})")
        name, signature = getattr(function, "__name__", "the function"), inspect.signature(function)
        parameters = list(signature.parameters.values())
        if (
            len(parameters) < 2
            or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD
            or parameters[1].annotation in (str, int, float, "str", "int", "float")
        ):
            raise Invalid(f"{name} must take a rescind.Operation and then a connection")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"{name} is a generator, so calling it would not run it")
        if is_async(function) != bool(self._async):
            needed = "`async def` on an AsyncEngine" if self._async else "a plain `def` on an Engine"
            raise Invalid(f"{name} must be {needed}")
        return signature.replace(parameters=[parameters[0], *parameters[2:]])


def _require_same_arguments(version: _Version, signature: inspect.Signature) -> None:
    expected = list(signature.parameters.values())[1:]
    positional = [p for p in expected if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = {p.name: p for p in expected if p.kind is p.KEYWORD_ONLY}
    try:
        inspect.signature(version).bind(*positional, **named)
    except TypeError as error:
        wanted = ", ".join(p.name for p in expected)
        raise Invalid(f"version must be a function of the effect's arguments, ({wanted}): {error}") from None


def _version_of(connection: sa.Connection, query: sa.Select[Any], *, lock: bool) -> str:
    if not isinstance(query, sa.Select) or len(query.selected_columns) != 1:
        raise Invalid("version must give a select() of one column")
    # SQLite has no row locks, and needs none: writing the record took the whole database's.
    row = connection.execute(query.with_for_update() if lock else query).one_or_none()
    return ABSENT if row is None else str(row[0])
