"""A wrapped tool's arguments: what identifies the call, and what policy, hooks and the tool each get."""

import copy
import uuid
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from langchain_core.tools import InjectedToolCallId, tool
from pydantic import (
    AnyUrl,
    BaseModel,
    Field,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
)

import rescind
from benchmarks.frameworks.agents import FRAMEWORKS, OpenAIAgents
from rescind._connection.calls import encode, new_id
from rescind.tools import Tool, ToolGate
from rescind_fence import limits
from rescind_fence.model import call_keys
from rescind_fence.model.findings import Committed
from rescind_fence.model.operations import Admit, EffectSpec, Report
from tests.integrations.test_framework_wrappers import THREAD, langchain_agent
from tests.support.harness import until

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
keyed_or_not = pytest.mark.parametrize(
    "declared", [Tool(), Tool(key=lambda **_: "k")], ids=["plain", "keyed"]
)


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


class Line(BaseModel):
    cents: int
    card: SecretStr | None = None
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    to: list[str] = Field(default_factory=lambda: [new_id()])
    token: SecretStr = Field(default_factory=lambda: SecretStr(new_id()))


class Lines(RootModel[list[Line]]):
    pass


@dataclass
class Note:
    text: str
    id: str = field(default_factory=new_id)


WRITTEN = {"lines": [{"cents": 5, "card": "4242-4242"}], "note": {"text": "hi"}}


def paying(got, error=None):
    def pay(lines: list[Line], note: Note, id: str = Field(default_factory=new_id)) -> str:
        assert lines[0].card.get_secret_value() == "4242-4242"
        got.append((str(lines[0].id), lines[0].to, note.id, id))
        if error and len(got) == 1:
            raise error
        return "paid"

    return pay


def generated_in(shown):
    return shown["lines"][0]["id"], shown["lines"][0]["to"], shown["note"]["id"], shown["id"]


async def call(framework, function, written, gate):
    await (agent := framework([function], [[(function.__name__, written)]], gate)).run()
    return agent.results


async def resume_with_each(framework, run, declared, functions, written):
    def agent(function):
        return framework([function], [[("pay", written)]], ToolGate(run, default=declared), ["pay"])

    await (paused := agent(functions[0])).run()
    for function in functions:
        await (resumed := agent(function)).run(copy.deepcopy(paused.checkpoint))
        assert resumed.results == ["paid"]


@every_framework
@keyed_or_not
async def test_a_deploy_that_adds_optional_parameters_and_fields_repeats_nothing(
    run, board, framework, declared
):
    old = create_model("Payment", cents=(int, ...), rush=(bool, False))
    new = create_model(
        "Payment", __base__=old, memo=(str | None, None), id=(str, Field(default_factory=new_id))
    )

    def before(payment: old, order: str = "1") -> str:
        return board.write("paid")

    def after(
        payment: new,
        order: str = "1",
        memo: str | None = None,
        day: date = date(2030, 1, 1),
        token: SecretStr = SecretStr("s3cret"),  # noqa: B008
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        mark: str = Field("x", alias="Mark"),
    ) -> str:
        return board.write("again")

    before.__name__ = after.__name__ = "pay"
    await resume_with_each(framework, run, declared, [before, after], {"payment": {"cents": 5}, "order": "1"})
    assert board.writes == ["paid"]


@every_framework
async def test_generated_values_within_a_root_model_do_not_make_another_call(run, board, framework):
    def pay(lines: Lines, order: str) -> str:
        return board.write("paid")

    await resume_with_each(framework, run, Tool(), [pay, pay], {"lines": [{"cents": 5}], "order": "1"})
    assert board.writes == ["paid"]


@every_framework
@pytest.mark.parametrize("keyed", [False, True])
async def test_a_call_that_the_first_release_keyed_on_stars_and_defaults_is_replayed(
    run, board, framework, keyed
):
    payment = create_model("Payment", pin=(SecretStr, ...), rush=(bool, False), added=(int, 0))

    def pay(card: SecretStr, payment: payment, memo: str = "x") -> str:
        return board.write("again")

    stored = {"card": "**********", "payment": {"pin": "**********", "rush": False}, "memo": "x"}
    key = "k-False" if keyed else f"{call_keys.stem('pay', stored)}:{limits.digest('call-0-0')[:12]}"
    caller, ticket = run._state.session.caller, new_id()
    request = Admit(run._state.authority, "", key, EffectSpec("pay"), stored)
    await caller.send(request, encode(request), ticket)
    await caller.call(Report(run.intent.id, "", key, ticket, Committed("paid")))
    gate = ToolGate(run, default=Tool(key=(lambda payment, **_: f"k-{payment['rush']}") if keyed else None))
    results = await call(framework, pay, {"card": "4242-4242", "payment": {"pin": "9876"}}, gate)
    assert (results, board.writes) == (["paid"], [])


@every_framework
async def test_a_seal_gets_what_the_tool_got_or_a_dict_if_it_asks_for_one(run, framework):
    got, sealed = [], []

    def book(day: date, price: Decimal, notes: list[Note], id: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        got.append((day, price, [vars(note) for note in notes], id))
        raise ConnectionError

    def seal(op, day, price, notes: list[dict], id):
        sealed.append((day, price, notes, id))
        return rescind.Committed()

    written = {"day": "2030-01-01", "price": "5.10", "notes": [{"text": "hi"}]}
    await call(framework, book, written, ToolGate(run, default=Tool(seal=seal)))
    assert (await until(lambda: sealed))[0] == got[0]


@every_framework
async def test_a_seal_that_would_get_something_else_refuses_the_call(world, run, board, framework):
    def book(day: date, note: Note):
        return board.write("booked")

    def expects_text(op, day: str, **_):
        return rescind.Committed(day)

    written = {"day": "2030-01-01", "note": {"text": "hi"}}
    for seal, words in ((expects_text, "'day' is of type date"), (lambda op, note, **_: note, "class Note")):
        with pytest.raises(Exception, match=words):
            await call(framework, book, written, ToolGate(run, default=Tool(seal=seal)))
    assert (board.writes, list(await world.owner.operations(run.intent.id))) == ([], [])


@every_framework
async def test_policy_sees_generated_fields_and_addresses(world, run, board, framework):
    query = create_model("Query", table=(str, Field(default_factory=lambda: "users")))

    def purge(query: query, at: AnyUrl) -> str:
        return board.write(query.table)

    when = "has(args.query.table) && args.query.table == 'users' || args.at != 'db://a'"
    await world.policy(f'rules: [{{when: "{when}", then: deny}}]')
    turns = [[("purge", {"query": given, "at": "db://a"})] for given in ({}, {"table": "logs"})]
    await framework([purge], turns, ToolGate(run)).run()
    assert board.writes == ["logs"]


@every_framework
async def test_a_retry_of_what_was_not_found_gets_the_recorded_generated_values(world, run, framework):
    declared = Tool(idempotent=True, timeout=0.5, probe=lambda op, **_: rescind.Absent())
    pay, turns = paying(got := [], ConnectionError), [[("pay", WRITTEN)]] * 2
    await framework([pay], turns, ToolGate(run, default=declared)).run()
    [operation] = await world.owner.operations(run.intent.id)
    assert got == [generated_in((await world.owner.operation(run.intent.id, operation.key)).arguments)] * 2


@every_framework
async def test_an_approved_call_runs_with_the_generated_values_that_were_shown(
    world, run, reviewer, framework
):
    await world.policy("rules: [{effect: pay, then: require_approval}]")
    pay, gate = paying(got := []), ToolGate(run, default=Tool(wait=0))
    await call(framework, pay, WRITTEN, gate)
    approval = await reviewer.approve(run.intent.id, await world.request(run.intent.id))
    assert await call(framework, pay, WRITTEN, gate) == ["paid"]
    assert got == [generated_in(approval.arguments)]


@every_framework
async def test_a_computed_field_does_not_show_a_secret(world, run, framework):
    class Database(BaseModel):
        password: SecretStr

        @computed_field
        def address(self) -> str:
            return f"db://{self.password.get_secret_value()}@host"

    def connect(database: Database, port: int) -> str:
        return "connected"

    await call(framework, connect, {"database": {"password": "s3cret"}, "port": 1}, ToolGate(run))
    [operation] = await world.owner.operations(run.intent.id)
    assert "s3cret" not in repr(await world.owner.operation(run.intent.id, operation.key))


async def test_openai_admits_validated_values_for_a_function_with_any_kind_of_parameter(world, run):
    got = []

    def book(*days: date, force: bool = Field(False, alias="Force")) -> str:
        return got.append((days, force))

    await call(OpenAIAgents, book, {"days": ["2030-01-01"], "Force": "yes"}, ToolGate(run))
    [operation] = await world.owner.operations(run.intent.id)
    shown = (await world.owner.operation(run.intent.id, operation.key)).arguments
    assert (got, shown) == ([((date(2030, 1, 1),), True)], {"days": ["2030-01-01"], "Force": True})


async def test_langchain_admits_what_validators_make_beside_an_injected_argument(world, run, board):
    class Schema(BaseModel):
        table: str
        call: Annotated[str, InjectedToolCallId]
        lowered = field_validator("table")(lambda value: value.lower())

    @tool(description="Purge", args_schema=Schema)
    def purge(table: str, call: str) -> str:
        return board.write(table)

    await world.policy("""rules: [{when: "args.table == 'users'", then: deny}]""")
    turns = [[("purge", {"table": table})] for table in ("USERS", "LOGS")]
    await langchain_agent(purge, ToolGate(run), *turns).ainvoke({"messages": ["Purge"]}, THREAD)
    assert board.writes == ["logs"]
