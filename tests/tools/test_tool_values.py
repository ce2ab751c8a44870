"""A tool's arguments and results: of any type, and up to 16 MiB."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, SecretStr

import rescind
from rescind._effects.tool_effect import ToolEffect, unbound
from rescind._values.encoding import Encoder
from rescind.tools import Tool, ToolGate
from rescind_fence import limits
from rescind_fence.model.operations import EffectSpec
from tests.support.harness import refusal, until

FILE = 'a "line"\n' * (limits.TOOL_BYTES // 9)


class Payment(BaseModel):
    order_id: str | None = Field(None, alias="orderId")
    key: SecretStr | None = None


class Lazy(BaseModel):
    rows: Iterable[int]


class Hostile:
    def __repr__(self):
        raise RuntimeError

    def __eq__(self, other):
        raise RuntimeError


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


def odd_values():
    cycle = []
    cycle += [cycle, cycle]
    numbers = [float("nan"), float("-inf"), 10**5000, 10**400, 1j]
    keys = [
        {1: "a", "1": "b"},
        {(1, 2): 3, None: 4},
        {"$omitted": 1},
        {"$exact": 1},
        {"$value": 1, "$exact": {}},
    ]
    sizes = [nested(61), nested(63), nested(5000), dict.fromkeys(range(30_000)), [(0,), {1}] * 9000]
    sizes += [defaultdict(lambda: 1, a=1), type("Rows", (list,), {})([1]), Path("\ud800")]
    return [*numbers, *keys, *sizes, "\ud800", {"\udfff": 1}, b"\xff", object(), Hostile(), cycle, print, int]


def lose():
    raise ConnectionError


@pytest.fixture
async def run(world):
    run, _ = await world.idle_run(await world.connect(), await world.intent())
    return run


async def test_no_value_breaks_a_tool_that_would_run_bare(world, run):
    gate = ToolGate(run)
    for number, value in enumerate(odd_values()):
        for arguments in ({"value": value}, value if isinstance(value, dict) else {"$exact": value}):
            assert (
                await gate.call(
                    "tool",
                    arguments,
                    lambda v=value: v,
                    call_id=f"{number}{len(arguments)}{'value' in arguments}",
                )
                is value
            )
    rows, lazy = iter([1, 2]), Lazy(rows=iter([3]))
    assert await gate.call("tool", {"rows": rows, "lazy": lazy}, lambda: [*rows, *lazy.rows]) == [1, 2, 3]
    assert (await world.owner.cancel(run.intent.id, wait=20)).certain


def test_identity_and_spellings():
    def call(arguments):
        made = ToolEffect(unbound, EffectSpec("tool"), None).call(arguments, print)
        return limits.canonical([made.identity, *made.spellings]), bool(made.secrets)

    assert call({"b": [1, 2.5], "a": None}) == ('[{"a":null,"b":[1,2.5]}]', False)
    assert call({"n": 5.0}) == ('[{"n":5},{"n":5.0}]', False)
    assert call({"p": Payment(key="s3cret")}) == (
        '[{"p":{"key":{"$omitted":"secret"}}},{"p":{"key":"**********","order_id":null}},'
        '{"p":{"key":"**********"}}]',
        True,
    )
    assert call({"rows": [5.0] * 40_000}) == call({"rows": [5] * 40_000}) != call({"rows": [6] * 40_000})
    assert call({"x": float("nan")}) != call({"x": float("inf")})


async def test_a_whole_file_passes_and_nobody_decides_on_less_than_they_think(world, run, reviewer):
    await world.policy(
        """rules:
        - {effect: scan, when: "args.file.text.contains('virus')", then: deny}
        - {effect: write, when: "args.file.path.startsWith('/etc')", then: deny}
        - {effect: write, then: require_approval}"""
    )
    gate, written, intent = ToolGate(run, default=Tool(wait=0)), [], run.intent.id

    def call(name, path, text=FILE):
        return gate.call(
            name, {"file": {"path": path, "text": text}}, lambda: written.append(path) or text, call_id="1"
        )

    assert "too large" in (await refusal(call("scan", "a"))).message
    assert (await refusal(call("write", "/etc/a"))).reason_code == "blocked_by_policy"
    assert (await refusal(call("write", "a"))).reason_code == "approval_required"
    request = await world.request(intent)
    assert "not shown in full (file.text)" in request.text
    assert request.arguments["file"]["text"]["sha256"] == hashlib.sha256(FILE.encode()).hexdigest()
    await reviewer.approve(intent, request)
    assert (await refusal(call("write", "a", FILE[:-1] + "!"))).reason_code == "approval_required"
    assert (await call("write", "a") is FILE, written) == (True, ["a"])
    [operation] = await world.owner.operations(intent)
    assert (await world.owner.operation(intent, operation.key)).result["preview"] == FILE[:200]
    for too_much in (FILE + FILE, FILE.encode() * 2, ["line"] * 4_000_000):
        with pytest.raises(rescind.Invalid, match="the limit is 16 MiB"):
            await call("other", "b", too_much)


async def test_a_replayed_result_has_its_builtin_types(run):
    gate = ToolGate(run, default=Tool(key=lambda n: f"k{n}"))
    result = {"image": b"\x89PNG\xff", "size": (1, 2), 3: {date(2031, 1, 2)}, "of": Payment(orderId="881")}
    await gate.call("draw", {"n": 1}, lambda: result)
    assert await gate.call("draw", {"n": 1}, lose) == result | {"of": {"order_id": "881", "key": None}}
    for number, lost in enumerate((FILE, object(), Payment(key="s3cret")), 2):
        assert await gate.call("draw", {"n": number}, lambda value=lost: value) is lost
        with pytest.raises(rescind.ResultLost):
            await gate.call("draw", {"n": number}, lose)


async def test_a_tool_whose_arguments_change_after_admission_does_not_run(world, run):
    await world.policy("rules: [{effect: email, then: require_approval}]")
    to, sent = ["ana"], []
    sending = asyncio.create_task(ToolGate(run).call("email", {"to": to}, lambda: sent.extend(to)))
    request = await world.request(run.intent.id)
    to.append("bob")
    await (await world.connect("reviewer")).approve(run.intent.id, request)
    with pytest.raises(rescind.Invalid, match="'to' was changed after it was admitted"):
        await sending
    assert (sent, [op.state for op in await world.owner.operations(run.intent.id)]) == ([], ["not_committed"])


async def test_a_tools_hook_gets_what_it_names_as_its_types_and_never_a_stand_in(run):
    seen = []

    def seal(op, payment: Payment, day: date, **_):
        seen.append((payment, day))
        return rescind.Committed()

    def reads_all(op, **arguments):
        return rescind.Committed(arguments)

    gate = ToolGate(run, {"pay": Tool(seal=seal, key=lambda **_: "k"), "all": Tool(probe=reads_all)})
    arguments = {"payment": {"orderId": "881"}, "day": "2031-01-02", "file": FILE, "key": SecretStr("s3cret")}
    for name, given, words in (
        ("all", arguments, "'file' is too large"),
        ("pay", arguments | {"payment": Payment(key="s3cret")}, "'payment.key' is a secret"),
    ):
        with pytest.raises(rescind.Invalid, match=words):
            await gate.call(name, given, lambda: seen.append("ran"))
    with pytest.raises(rescind.Ambiguous):
        await gate.call("pay", arguments, lose)
    assert await until(lambda: seen) == [(Payment(orderId="881"), date(2031, 1, 2))]


@pytest.mark.parametrize("content", ["x" * 100_000, {"text": "x" * 100_000}, ["x"] * 100_000], ids=type)
async def test_a_hook_that_does_not_read_a_large_argument_gets_the_others(run, content):
    seen = []
    gate = ToolGate(run, default=Tool(seal=lambda op, path, **_: seen.append(path) or rescind.Committed()))
    with pytest.raises(rescind.Ambiguous):
        await gate.call("save", {"path": "a", "content": content}, lose)
    assert await until(lambda: seen) == ["a"]


async def test_policy_reads_a_path_and_a_seal_gets_it_back(world, run):
    await world.policy("""rules: [{when: "args.path.startsWith('/etc')", then: deny}]""")
    seen = []
    gate = ToolGate(run, default=Tool(wait=0, seal=lambda op, path: seen.append(path) or rescind.Committed()))
    assert "forbids" in (await refusal(gate.call("save", {"path": Path("/etc/a")}, lose))).message
    with pytest.raises(rescind.Ambiguous):
        await gate.call("save", {"path": Path("/srv/a")}, lose)
    assert await until(lambda: seen) == [Path("/srv/a")]


def test_a_long_table_is_not_walked_item_by_item_and_is_still_told_apart(monkeypatch):
    def identity(rows):
        return ToolEffect(unbound, EffectSpec("tool"), None).call({"rows": rows}, print).identity

    rows = [(number, "a", {"day": date(2030, 1, 1)}) for number in range(5000)]
    lasts = (None, float("nan"), float("inf"), {1: 2}, {1: 3}, 10**5000, 10**5001, -(10**4299))
    assert len({limits.canonical(identity([*rows, (last,)])) for last in lasts}) == len(lasts)
    monkeypatch.setattr(Encoder, "_sequence", None)
    assert identity(rows)["rows"]["$omitted"] == "too large"
