"""A transaction commits with its record or not at all, and the receipt says what the database shows."""

import asyncio
import contextlib
import itertools
import json
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import sqlalchemy as sa
from msgspec.structs import replace
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

import rescind
from rescind.targets.sql import ABSENT, Database
from rescind.testing import check_effect
from rescind_controlplane.devtools.demo.processes import DemoProcess
from tests.support.harness import PATIENCE, forever, perform, refusal, states
from tests.support.postgres import Postgres
from tests.support.sql_agent import accounts, debit_effect, take

on_postgresql = pytest.mark.parametrize("url", ["postgresql"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server.start()


@pytest.fixture(params=["postgresql", "sqlite"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/accounts.sqlite"
    return request.getfixturevalue("postgres").emptied()


@pytest.fixture
def engine(url):
    made = sa.create_engine(url)
    with made.begin() as connection:
        accounts.create(connection)
        connection.execute(accounts.insert().values(name="ana", cents=100, version=1))
    yield made
    made.dispose()


@pytest.fixture
async def async_engine(engine, url):
    yield (made := create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:")))
    await made.dispose()


def balance(engine):
    with engine.connect() as connection:
        return connection.scalar(sa.select(accounts.c.cents).where(accounts.c.name == "ana"))


def version_of_ana(cents):
    return sa.select(accounts.c.version).where(accounts.c.name == "ana")


def attempt(number, key="it's; -- a key", state=None):
    return rescind.Operation("intent", "debit", number, 1, 1, "", key, state=state)


def seal(effect, op):
    return effect._hooks["seal"](op, 30)


async def frozen(world, url, intent, wait_at, timeout=120):
    job = json.dumps({"url": url, "intent": intent, "wait_at": wait_at, "timeout": timeout})
    agent = world.enter_context(
        DemoProcess(["-m", "tests.support.sql_agent", job], await world.profile("worker"))
    )
    await agent.reaches("waiting")
    agent.freeze()
    return agent


async def woken(agent):
    agent.go_on()
    agent.thaw()
    return await agent.reaches("ended:")


async def test_a_frozen_worker_cannot_commit_once_the_receipt_says_it_did_not(engine, url, world):
    intent = await world.intent()
    await world.connect(effects=[debit_effect(engine)])
    agent = await frozen(world, url, intent, "before")

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("cancelled_before_execution", True)
    assert states(receipt) == [("debit", "not_committed", "sealed")]

    assert await woken(agent) == "NotCommitted attempt 1 of 'debit' is sealed out"
    assert balance(engine) == 100


@on_sqlite
async def test_a_worker_that_wakes_after_a_retry_does_not_claim_its_commit(engine, url, world):
    intent, debit = await world.intent(), debit_effect(engine)
    worker = await world.connect(effects=[debit])
    agent = await frozen(world, url, intent, "before")
    await world.owner.supersede(intent, "Pay all the same", expected_version=1)
    assert await perform(worker, intent, debit(30), "debit", version=2) == 70

    assert (await woken(agent)).endswith("is sealed out")
    assert ((await world.owner.receipt(intent)).outcome, balance(engine)) == ("superseded", 70)


def test_a_sealed_attempt_does_not_claim_what_another_intent_committed_under_its_key(engine):
    debit, elsewhere = debit_effect(engine), replace(attempt(2), intent="another")
    seal(debit, attempt(1))
    assert debit._function(elsewhere, 30) == rescind.Committed(70)
    with pytest.raises(rescind.NotCommitted, match="sealed out"):
        debit._function(attempt(1), 30)
    assert (seal(debit, attempt(1)), seal(debit, attempt(2))) == (rescind.Absent(), rescind.Committed(70))


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_transaction_passes_the_conformance_check(engine, async_engine, kind):
    def insert(name):
        return accounts.insert().values(name=secrets.token_hex(8), cents=0, version=name)

    def plain(op, connection, name: int) -> None:
        connection.execute(insert(name))

    async def awaited(op, connection, name: int) -> None:
        await connection.execute(insert(name))

    def count(op, name):
        with engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.count()).where(accounts.c.version == name))

    enrol = Database(engine).effect(plain) if kind == "plain" else Database(async_engine).effect(awaited)
    names = itertools.count(2)
    await check_effect(enrol, fresh=lambda: enrol(next(names)), count=count, races=5)


@on_postgresql
async def test_postgresql_ends_a_frozen_workers_open_transaction_at_the_timeout(engine, url, world):
    intent = await world.intent()
    await world.connect(effects=[debit_effect(engine)])
    agent = await frozen(world, url, intent, "inside", timeout=4)

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (states(receipt), receipt.certain) == ([("debit", "not_committed", "sealed")], True)
    assert (await woken(agent)).startswith("NotCommitted")
    assert balance(engine) == 100


async def test_a_seal_gives_no_answer_while_an_open_transaction_could_still_commit(engine, url, world):
    intent = await world.intent()
    agent = await frozen(world, url, intent, "inside")
    await world.owner.cancel(intent)
    op = attempt(1, (await world.owner.operation(intent, "debit")).idempotency_key)
    patient = sa.create_engine(url, connect_args={"timeout": 3600} if "sqlite" in url else {})
    world.callback(patient.dispose)

    with pytest.raises(sa.exc.OperationalError, match=r"timeout|locked"):
        await asyncio.to_thread(seal, debit_effect(patient), op)

    assert await woken(agent) == "committed"
    assert (seal(debit_effect(engine), op), balance(engine)) == (rescind.Committed(70), 70)
    assert (await world.owner.receipt(intent, wait=PATIENCE)).outcome == "committed_before_cancel"


def test_a_seal_shuts_out_earlier_attempts_and_lets_a_later_one_commit_once(engine):
    debit = debit_effect(engine)
    assert [seal(debit, attempt(2)), seal(debit, attempt(1))] == [rescind.Absent()] * 2
    for number in (1, 2):
        with pytest.raises(rescind.NotCommitted, match="sealed out"):
            debit._function(attempt(number), 30)
    assert balance(engine) == 100

    found = [debit._function(attempt(3), 30), debit._function(attempt(4), 30), seal(debit, attempt(4))]
    assert (found, balance(engine)) == ([rescind.Committed(70)] * 3, 70)


def test_attempts_that_race_their_seals_commit_exactly_when_the_seal_says_so(engine):
    debit, checker = debit_effect(engine), debit_effect(engine)

    def try_to_debit(op):
        with contextlib.suppress(rescind.NotCommitted):
            debit._function(op, 1)

    def insist(op):
        for _ in range(10):
            with contextlib.suppress(sa.exc.OperationalError):
                return seal(checker, op)
        pytest.fail("the seal never got its lock")

    with ThreadPoolExecutor(4) as threads:
        seals = []
        for op in (attempt(1, f"key {n}") for n in range(30)):
            threads.submit(try_to_debit, op)
            seals.append(threads.submit(insist, op))
    assert balance(engine) == 100 - sum(isinstance(each.result(), rescind.Committed) for each in seals)


def swallowing(action):
    def then(connection):
        with contextlib.suppress(Exception):
            action(connection)

    return then


@pytest.mark.parametrize(
    ("then", "why"),
    [
        (lambda connection: 1 / 0, "ZeroDivisionError"),
        (lambda connection: connection.execute(take(500)), "IntegrityError"),
        (lambda connection: connection.commit(), "must not commit"),
        (swallowing(lambda connection: connection.commit()), "must not commit"),
        (lambda connection: (connection.rollback(), connection.execute(take(1))), "must not commit"),
        (lambda connection: connection.exec_driver_sql("ROLLBACK"), "was rolled back"),
        (lambda connection: connection.invalidate(), "nothing was committed"),
    ],
)
def test_a_failure_before_the_commit_is_not_committed_and_can_be_retried(engine, then, why):
    with pytest.raises(rescind.NotCommitted, match=why):
        debit_effect(engine, then)._function(attempt(1), 30)
    assert balance(engine) == 100
    debit_effect(engine)._function(attempt(2), 30)
    assert balance(engine) == 70


@on_postgresql
def test_a_swallowed_error_that_aborted_the_transaction_is_not_called_a_commit(engine):
    debit = debit_effect(engine, swallowing(lambda connection: connection.execute(take(500))))
    with pytest.raises(rescind.NotCommitted, match="aborted"):
        debit._function(attempt(1), 30)
    assert balance(engine) == 100


def test_a_commit_in_the_users_own_sql_is_never_called_nothing(engine):
    debit = debit_effect(engine, lambda connection: (connection.exec_driver_sql("COMMIT"), 1 / 0))
    assert isinstance(debit._function(attempt(1), 30), rescind.Partial)
    assert isinstance(seal(debit, attempt(1)), rescind.Partial)
    assert balance(engine) == 70


def test_an_orm_session_joins_the_transaction(engine):
    def with_a_session(connection):
        with Session(connection) as session, session.begin():
            session.execute(take(5))

    with pytest.raises(rescind.NotCommitted, match="ZeroDivisionError"):
        debit_effect(engine, lambda c: (with_a_session(c), 1 / 0))._function(attempt(1), 30)
    debit_effect(engine, with_a_session)._function(attempt(2), 30)
    assert balance(engine) == 65


@pytest.mark.parametrize("result", [object(), rescind.Absent()])
def test_a_result_that_cannot_be_recorded_rolls_back(engine, result):
    @Database(engine).effect
    def debit(op, connection):
        connection.execute(take(30))
        return result

    with pytest.raises(rescind.NotCommitted, match=r"cannot be stored|cannot return"):
        debit._function(attempt(1))
    assert balance(engine) == 100


@pytest.mark.parametrize(("lands", "state", "left"), [(True, "committed", 70), (False, "not_committed", 100)])
async def test_a_failure_during_commit_is_left_for_the_seal_to_settle(engine, world, lands, state, left):
    intent, commit, broken = await world.intent(), engine.dialect.do_commit, []

    def losing_the_reply(connection):
        failing = broken and broken.pop()
        if lands or not failing:
            commit(connection)
        if failing:
            raise ConnectionResetError

    engine.dialect.do_commit = losing_the_reply
    debit = debit_effect(engine, lambda connection: broken.append(True))
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, debit(30), "debit")
    assert (await world.reaches(intent, "debit", state)).evidence == "sealed"
    assert balance(engine) == left


@on_sqlite
def test_a_commit_that_sqlite_refused_is_not_left_open_in_the_pool(engine, url):
    hasty = sa.create_engine(url, connect_args={"timeout": 0.05})
    with contextlib.closing(sqlite3.connect(engine.url.database)) as reader:
        debit = debit_effect(hasty, lambda _: reader.executescript("BEGIN; SELECT * FROM accounts"))
        with pytest.raises(sa.exc.OperationalError, match="locked"):
            debit._function(attempt(1), 30)
    assert (seal(debit, attempt(1)), balance(engine)) == (rescind.Absent(), 100)
    hasty.dispose()


def test_the_limits_do_not_stay_on_a_pooled_connection(engine):
    setting = "PRAGMA busy_timeout" if engine.name == "sqlite" else "SHOW statement_timeout"

    def current():
        with engine.connect() as connection:
            return connection.exec_driver_sql(setting).scalar()

    before = current()
    seal(debit_effect(engine), attempt(1))
    assert current() == before


def test_an_engine_in_autocommit_runs_nothing(engine):
    debit = debit_effect(engine.execution_options(isolation_level="AUTOCOMMIT"))
    with pytest.raises(rescind.NotCommitted, match="autocommit"):
        debit._function(attempt(1), 30)
    assert balance(engine) == 100


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///file::memory:?cache=shared&uri=true"])
def test_a_database_in_memory_is_refused_whatever_its_pool(url):
    forgetful = sa.create_engine(url, poolclass=sa.QueuePool, connect_args={"check_same_thread": False})
    with pytest.raises(rescind.Invalid, match="use a file"):
        seal(debit_effect(forgetful), attempt(1))
    forgetful.dispose()


@on_sqlite
def test_an_engine_that_sends_its_own_begin_is_not_taken_for_autocommit(engine, url):
    explicit = sa.create_engine(url, connect_args={"isolation_level": None})
    sa.event.listen(explicit, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with pytest.raises(rescind.NotCommitted, match="ZeroDivisionError"):
        debit_effect(explicit, lambda connection: 1 / 0)._function(attempt(1), 30)
    debit_effect(explicit)._function(attempt(2), 30)
    assert balance(engine) == 70
    explicit.dispose()


async def test_a_write_is_bound_to_the_version_that_was_seen(engine, world):
    intent, worker = await world.intent(), await world.connect()
    debit = debit_effect(engine, version=version_of_ana)
    assert await perform(worker, intent, debit(30), "a", state=1) == 70
    assert await perform(worker, intent, debit(30), "a", state=1) == 70
    assert (await refusal(perform(worker, intent, debit(30), "b", state=1))).current == "2"
    # As if the row had moved between the gate's look and the transaction.
    with pytest.raises(rescind.NotCommitted, match="the row is at '2'"):
        debit._function(attempt(1, state="1"), 30)
    assert balance(engine) == 70


@on_postgresql
def test_the_row_cannot_move_between_the_check_and_the_write(engine):
    @Database(engine).effect(version=version_of_ana)
    def debit(op, connection, cents):
        with engine.connect() as other, pytest.raises(sa.exc.OperationalError, match="could not obtain lock"):
            other.execute(accounts.select().with_for_update(nowait=True))
        return connection.scalar(take(cents))

    assert debit._function(attempt(1, state="1"), 30) == rescind.Committed(70)


async def test_an_insert_is_undone_by_a_transaction_with_a_record_of_its_own(engine, world):
    database, intent = Database(engine, table='odd "name"'), await world.intent()

    def version(name):
        return sa.select(accounts.c.version).where(accounts.c.name == name)

    @database.effect(version=version)
    def enrol(op, connection, name: str) -> str:
        connection.execute(accounts.insert().values(name=name, cents=0, version=1))
        return name

    @database.compensate(enrol, version=version)
    def remove(op, connection, name):
        connection.execute(accounts.delete().where(accounts.c.name == op.undoes.result))

    await perform(await world.connect(effects=[enrol]), intent, enrol("o'neil"), "enrol", state=ABSENT)
    await world.owner.cancel(intent)
    await world.owner.undo(intent, wait=PATIENCE)
    await world.reaches(intent, "enrol", "compensated")
    with engine.connect() as connection:
        assert connection.scalars(sa.select(accounts.c.name)).all() == ["ana"]
        assert connection.scalars(sa.select(database.table.c.state)).all() == ["committed"] * 2
    assert seal(remove, attempt(1)) == rescind.Absent()


async def test_an_async_engine_commits_once_for_a_key_that_spans_intents(engine, async_engine, world):
    @Database(async_engine).effect(version=lambda cents: sa.select(sa.literal(1)))
    async def debit(op, connection, cents: int) -> Decimal:
        return Decimal(await connection.scalar(take(cents)))

    worker = await world.connect()
    for intent in (await world.intent(), await world.intent()):
        assert await perform(worker, intent, debit(30), "debit", state=1, idempotency_key="k") == Decimal(70)
    assert balance(engine) == 70


async def test_an_async_transaction_that_times_out_is_rolled_back_and_sealed(engine, async_engine, world):
    @Database(async_engine).effect(timeout=1)
    async def debit(op, connection, cents):
        await connection.execute(take(cents))
        await forever()

    intent = await world.intent()
    with pytest.raises((rescind.Ambiguous, rescind.NotCommitted)):
        await perform(await world.connect(), intent, debit(30), "debit")
    await world.reaches(intent, "debit", "not_committed")
    assert balance(engine) == 100


@on_sqlite
def test_bad_declarations_are_named(engine):
    async def awaited(op, connection): ...
    def unconnected(op, cents: int): ...
    def debit(op, connection, cents): ...

    database = Database(engine)
    for declare, why in [
        (lambda: Database("sqlite://"), "Engine or AsyncEngine, not str"),
        (lambda: Database(sa.create_engine("sqlite://")), "use a file"),
        (lambda: Database(engine, table=""), "name of a table"),
        (lambda: database.effect(awaited), "a plain `def`"),
        (lambda: database.effect(unconnected), "then a connection"),
        (lambda: database.effect("debit"), "options by name"),
        (lambda: database.effect(version=lambda: None)(debit), r"arguments, \(cents\)"),
        (lambda: database.compensate(debit), "the effect to undo"),
    ]:
        with pytest.raises(rescind.Invalid, match=why):
            declare()
