"""A value comes back equal, or is refused before anything acts on it."""

import asyncio
import dataclasses
import logging
from datetime import date
from functools import partial
from typing import Annotated, Any

import msgspec
import pytest
import sqlalchemy as sa
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, field_serializer, field_validator

import rescind
from rescind import Grant, _values
from rescind._connection.calls import encode, new_id
from rescind.targets.sql import Database
from rescind_fence.model.findings import Unknown
from rescind_fence.model.operations import Admit, Report
from tests.support.harness import perform, refusal, until

KEY = "sk-live-\u00e9-4417"


class Payment(BaseModel):
    cents: int
    order_id: str | None = Field(None, alias="orderId")


class Refund(Payment):
    pass


class Login(BaseModel):
    user: str
    key: SecretStr


class Masked(BaseModel):
    card: str

    @field_serializer("card")
    def _mask(self, card):
        return card[-4:]


class Excluding(BaseModel):
    dry_run: bool = Field(False, exclude=True)


class Stateful(BaseModel):
    _session: int = PrivateAttr(0)


class InCents(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def _to_cents(cls, amount):
        return amount * 100


def stateful():
    made = Stateful()
    made._session = 7
    return made


def typed(function, kind):
    function.__annotations__ = {"request": kind}
    return function


async def left_unknown(world, client, effect, arguments):
    """An operation with these stored arguments and no note, as the first release or older code left it."""
    async with client.run(intent := await world.intent(), version=1) as run:
        caller, ticket = client._session.caller, new_id()
        request = Admit(run._state.authority, "", "k", effect._spec, arguments)
        await caller.send(request, encode(request), ticket)
        await caller.call(Report(intent, "", "k", ticket, Unknown("the reply was lost")))
    return intent


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (Login, Login(user="ana", key=KEY), "'request.key' is a secret"),
        (Masked, Masked(card="4242424242424242"), "'card' would come back changed"),
        (Excluding, Excluding(dry_run=True), "'dry_run' would come back changed"),
        (Stateful, stateful(), "'_session' would come back changed"),
        (list[Payment], [Refund(cents=1)], "'request.0' is of the class Refund"),
        (Any, {"to": Payment(cents=1)}, "'request.to' is of the class Payment"),
        (dict, {1: "a", "1": "b"}, "'request' has two keys"),
    ],
)
async def test_what_cannot_come_back_is_refused_by_name_before_anything_acts(world, kind, value, words):
    acted, intent = [], await world.intent()
    act = typed(lambda op, request: acted.append(request), kind)
    plain, sealed, undone = (rescind.effect(name=name)(act) for name in ("plain", "sealed", "undone"))
    sealed.seal(lambda op, request: rescind.Committed(request))
    undone.compensate(lambda op, request: request)

    def look():
        return value

    look.__annotations__["return"] = kind
    with pytest.raises(rescind.Invalid, match=words):
        rescind.Worker().task(name="task")(act)(value)
    async with (await world.connect()).run(intent, version=1) as run:
        for refused in (
            run.perform(sealed(value), "k"),
            run.perform(undone(value), "k"),
            run.register_cleanup(plain(value)),
        ):
            with pytest.raises(rescind.Invalid, match=words):
                await refused
        with pytest.raises(rescind.Invalid, match="the result of the step 'look'"):
            await run.step("look", look)
    assert (acted, (await world.owner.operations(intent)).items) == ([], [])


async def test_a_validator_is_not_applied_twice_and_a_value_that_fits_no_annotation_stays_as_it_is(
    world, worker
):
    given = []

    @worker.task
    async def book(run, price: InCents, day: date, count: float, *more: date, **rest: tuple):
        given.append((price, day, count, more, rest))

    await world.serve(worker)
    intent = await world.intent()
    for call in (
        book(InCents(amount=5), "2031-01-02", 5, date(2031, 1, 3), pair=(1, 2)),
        # Written by hand, as over HTTP, so the annotations say what it is.
        rescind.TaskCall("book", {"price": {"amount": 5}, "day": date(2031, 1, 2), "count": 5}),
    ):
        await world.owner.result(intent, await world.owner.submit(call, intent, version=1), wait=20)
    assert repr(given) == repr(
        [
            (InCents(amount=5), "2031-01-02", 5, (date(2031, 1, 3),), {"pair": (1, 2)}),
            (InCents(amount=5), date(2031, 1, 2), 5.0, (), {}),
        ]
    )


async def test_an_effect_gets_what_was_admitted_whatever_the_caller_or_an_earlier_attempt_does(world):
    sent, intent = [], await world.intent()

    @dataclasses.dataclass
    class Batch:
        to: list[str]

    @rescind.effect
    async def email(op, batch: Batch):
        sent.append(batch.to.pop())
        if op.attempt == 1:
            raise rescind.NotCommitted("busy")

    call = email(batch := Batch(["ana"]))
    batch.to.append("bob")
    async with (await world.connect()).run(intent, version=1) as run:
        with pytest.raises(rescind.NotCommitted):
            await run.perform(call, key="k")
        await run.perform(call, key="k")
    assert (sent, (await world.owner.operation(intent, "k")).arguments) == (
        ["ana"] * 2,
        {"batch": {"to": ["ana"]}},
    )


async def test_an_object_that_cannot_be_copied_is_not_used_once_it_has_changed(world):
    @dataclasses.dataclass(eq=False)
    class Row:
        total: int

    rows, row, intent = [], Row(1), await world.intent()
    save = rescind.effect(name="save")(lambda op, row: rows.append(row))
    async with (await world.connect()).run(intent, version=1) as run:
        await run.perform(save(row), key="same")
        saving = asyncio.create_task(run.perform(save(row), key="changed"))
        await asyncio.sleep(0)
        row.total = 2
        with pytest.raises(rescind.Invalid, match="'row' was changed after it was admitted"):
            await saving
    assert (rows, (await world.owner.operation(intent, "changed")).state) == ([row], "not_committed")


async def test_a_result_that_cannot_come_back_reaches_its_caller_and_no_replay(world):
    intent, agent, undone = await world.intent(), await world.connect(), []
    issue = rescind.effect(name="issue")(lambda op: Login(user="ana", key=KEY))
    issue.compensate(lambda op: undone.append(op.undoes.result["key"] if op.undoes.result else None))
    assert (await perform(agent, intent, issue(), "k")).key.get_secret_value() == KEY
    with pytest.raises(rescind.ResultLost, match="cannot come back equal"):
        await perform(agent, intent, issue(), "k")
    await world.owner.undo(intent, wait=0)
    await until(lambda: world.owner.search_operations(state="ambiguous"))
    assert (undone, (await world.owner.operation(intent, "k")).state) == ([], "committed")


@pytest.mark.parametrize(
    ("kind", "stored", "given"),
    [
        (Payment, {"cents": 5, "order_id": "881"}, Payment(cents=5, orderId="881")),
        (Payment, {"cents": 5, "renamed_since": "881"}, None),
        (Payment, {"order_id": "881"}, None),
        (InCents, {"amount": 500}, None),
        (Login, {"user": "ana", "key": "**********"}, None),
        (Any, {"user": "ana", "key": "**********"}, None),
    ],
)
async def test_a_seal_gets_what_older_code_stored_or_is_not_asked(world, kind, stored, given):
    asked, pay = [], rescind.effect(name="pay")(typed(lambda op, request: None, kind))
    pay.seal(lambda op, request: asked.append(request) or rescind.Absent())
    intent = await left_unknown(world, await world.connect(effects=[pay]), pay, {"request": stored})

    async def looked_at():
        found = await world.owner.operation(intent, "k")
        return found if found.evidence == "sealed" or "cannot come back equal" in found.waiting_for else None

    state = (await until(looked_at)).state
    assert (asked, state) == (([given], "not_committed") if given else ([], "ambiguous"))


async def test_a_sql_effects_seal_and_retry_give_the_result_that_its_record_has(world, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db")

    @Database(engine).effect
    def enrol(op, connection, login: Login) -> tuple[Payment, bytes]:
        return Payment(cents=5, orderId="881"), b"\xff"

    agent, call = await world.connect(), enrol(Login(user="ana", key=KEY))
    first = await perform(agent, await world.intent(), call, "k", idempotency_key="once")
    assert await perform(agent, await world.intent(), call, "k", idempotency_key="once") == first
    sealed = enrol._hooks["seal"](rescind.Operation("another", "k", 1, 1, 1, "", "once"))
    stored = _values.Encoded.of_stored(_values.for_the_ledger(sealed).result)
    assert enrol._restore_result("k", stored) == first
    engine.dispose()


async def test_a_secret_reaches_its_effect_and_nothing_that_is_kept_or_shown(
    world, worker, deployment, caplog
):
    used = []

    @rescind.effect
    async def log_in(op, login: Login, how: str):
        used.append(key := login.key.get_secret_value())
        if how == "echo":
            return {"url": f"https://example.com/?key={key}"}
        raise (ConnectionError if how == "lost" else rescind.NotCommitted)(f"{'x' * 470} bad key {key!r}")

    @log_in.seal
    async def look(op, login: Login, how: str):
        return rescind.Committed(how)

    @worker.task
    async def visit(run):
        login = Login(user="ana", key=KEY)
        assert KEY in (await run.perform(log_in(login, "echo"), key="echo"))["url"]
        with pytest.raises(rescind.Refused, match="key_conflict"):
            await run.perform(log_in(Login(user="ana", key="another"), "echo"), key="echo")
        with pytest.raises(rescind.Ambiguous):
            await run.perform(log_in(login, "lost"), key="lost")
        assert await run.perform(log_in(login, "lost"), key="lost") == "lost"
        await run.perform(log_in(login, "refused"), key="refused")

    caplog.set_level(logging.DEBUG, "rescind")
    await world.serve(worker)
    task = await world.owner.submit(visit(), intent := await world.intent(), version=1)
    failed = await world.task_when(intent, task, lambda task: task.attempts and task.attempts[0].error)
    assert ("bad key" in failed.attempts[0].error, "bad key" in caplog.text, used[:3]) == (
        True,
        True,
        [KEY] * 3,
    )
    shown = [
        await world.owner.cancel(intent, wait=20),
        await world.owner.history(intent),
        failed,
        caplog.text,
    ]
    shown += [await world.owner.operation(intent, key) for key in ("echo", "lost", "refused")]
    assert shown[-1].arguments["login"] == {"user": "ana", "key": {"$omitted": "secret"}}
    for db in deployment.clients():
        read = {
            "hash": db.hgetall,
            "string": db.get,
            "list": partial(db.lrange, start=0, end=-1),
            "stream": db.xrange,
        }
        shown += [read.get(db.type(key), str)(key) for key in db.scan_iter(f"*{intent}*", count=10_000)]
    assert ("sk-live" in repr(shown), '"user":"ana"' in repr(shown)) == (False, True)


async def test_a_gateway_takes_no_secret_and_no_shape_that_its_types_do_not_allow(world):
    class Order(msgspec.Struct):
        cents: Annotated[int, msgspec.Meta(gt=0)]
        note: str = ""

    done = []

    @rescind.effect
    def place(op, order: Order, payment: Payment | Login | None = None):
        done.append(order)

    await world.connect("gateway", effects=[place])
    agent, intent = await world.connect(grants=[Grant(remote=True)]), await world.intent()
    for call, words in (
        (place(Order(1), Login(user="ana", key=KEY)), "'payment.key' is a secret"),
        (place(Order(-1)), "'order' of the effect 'place' is not of its declared type"),
        (place(Order(1, date(2031, 1, 2))), "'order.note' of the effect 'place' is not of its declared type"),
        (place(Order(1), Payment.model_construct(cents="all")), "refused by the validation of Payment"),
    ):
        with pytest.raises(rescind.Invalid, match=words):
            await perform(agent, intent, call, "k")
    await perform(agent, intent, place(Order(1)), "k")
    assert (await refusal(perform(agent, intent, place(Order(2)), "k"))).reason_code == "key_conflict"
    assert done == [Order(1)]
