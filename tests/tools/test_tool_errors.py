"""A tool's own error is an answer, a lost answer is not, and what a model is told to do can be done."""

import asyncio
import contextlib
import http.server
import socket
import sqlite3
import subprocess
import threading
import urllib.request

import anyio
import httpx
import psycopg
import pytest
import redis
import requests
import sqlalchemy

import rescind
from rescind import tools
from rescind.tools import TOOL_ERRORS, Tool, ToolGate, _declaration, _failures
from tests.support.harness import until


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


class SeatTaken(Exception):
    pass


def raising(error, board=None):
    def tool():
        if board:
            board.write("began")
        raise error

    return tool


def chained(error, **links):
    for name, other in links.items():
        setattr(error, f"__{name}__", other)
    return error


async def told(gate, *call, **options):
    with pytest.raises(TOOL_ERRORS) as caught:
        await gate.call(*call, **options)
    return gate.explain(caught.value)


async def test_an_error_comes_out_as_itself_runs_again_and_holds_nothing_back(world, run, board):
    error, gate = SeatTaken("12A is taken"), ToolGate(run)
    for call_id in "112":
        with pytest.raises(SeatTaken) as caught:
            await gate.call("book", {"seat": "12A"}, raising(error, board), call_id=call_id)
        assert (caught.value, error.__context__, error.__cause__) == (error, None, None)
    await world.owner.amend(run.intent.id, expected_version=1, objective="Book 12B")
    async with run.take_up(2) as newer:
        await ToolGate(newer, default=Tool(wait=0)).call("book", {"seat": "12B"}, lambda: board.write("12B"))
    receipt = await world.owner.cancel(run.intent.id)
    assert board.writes == [*["began"] * 3, "12B"]
    assert (receipt.settled, receipt.certain, receipt.needs_person, receipt.failed) == (True, False, 0, 3)
    assert {op.detail for op in receipt.operations if op.failed} == {"SeatTaken: 12A is taken"}


@pytest.mark.parametrize(
    ("harmless", "error", "certain"),
    [
        ((), SeatTaken(), False),
        ((SeatTaken,), SeatTaken(), True),
        ((SeatTaken,), chained(SeatTaken(), context=TimeoutError()), False),
        ((httpx.ConnectError,), chained(httpx.ConnectError(""), cause=ConnectionRefusedError()), True),
    ],
)
async def test_nothing_is_certain_after_an_error_unless_it_is_harmless(world, run, harmless, error, certain):
    with pytest.raises((type(error), rescind.Ambiguous)):
        await ToolGate(run, default=Tool(harmless=harmless)).call("book", {}, raising(error))
    assert (await world.owner.cancel(run.intent.id)).certain is certain


@pytest.mark.parametrize(
    "tool",
    [Tool(key=lambda: "k", wait=0), Tool(probe=lambda op: rescind.Unknown(), wait=0)],
    ids=["key", "probe"],
)
async def test_a_strict_tool_is_unknown_after_its_own_error(run, board, tool):
    gate = ToolGate(run, default=tool)
    for call_id in "12":
        assert (await told(gate, "pay", {}, raising(SeatTaken(), board), call_id=call_id))[
            "status"
        ] == "unknown"
    assert board.writes == ["began"]


def caught(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("it raised nothing")


@pytest.fixture(scope="module")
def site():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/drop":
                self.connection.shutdown(socket.SHUT_RDWR)
            elif self.path == "/stall":
                self.rfile.read(1)
            else:
                self.send_error(int(self.path[1:]))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


CLIENTS = {
    "urllib": lambda url, limit: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=limit
    ),
    "requests": lambda url, limit: requests.get(url, timeout=limit, proxies={"http": ""}).raise_for_status(),
    "httpx": lambda url, limit: httpx.get(
        url, timeout=limit, trust_env=False, verify=False
    ).raise_for_status(),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_real_http_clients_errors_are_told_apart(site, client):
    paths = {"404": True, "409": True, "429": True, "408": False, "500": False, "503": False, "drop": False}
    errors = {path: caught(lambda path=path: CLIENTS[client](f"{site}/{path}", 30)) for path in paths}
    assert {path: _failures.answered(error) for path, error in errors.items()} == paths
    assert not _failures.answered(caught(lambda: CLIENTS[client](f"{site}/stall", 0.05)))
    for error in errors.values():
        getattr(error, "close", lambda: None)()


@pytest.mark.parametrize(
    ("client", "declared"), [("httpx", httpx.ConnectError), ("requests", requests.ConnectionError)]
)
def test_a_refused_connection_is_harmless_unless_an_earlier_try_timed_out(site, client, declared):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))

        def refused():
            CLIENTS[client](f"http://127.0.0.1:{unused.getsockname()[1]}", 30)

        def again():
            try:
                CLIENTS[client](f"{site}/stall", 0.05)
            except (httpx.ReadTimeout, requests.ReadTimeout):
                refused()

        assert [_failures.harmless(caught(tool), (declared,)) for tool in (refused, again)] == [True, False]


async def test_call_sync_runs_a_tool_where_its_connection_is(run):
    def work():
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            gate = ToolGate(run, {"read": Tool(read_only=True)})
            return [gate.call_sync(name, {}, lambda: db.execute("select 1").fetchone()) for name in names]

    names = "read", "write"
    assert await asyncio.to_thread(work) == [(1,), (1,)]


async def test_a_tool_may_return_an_error_for_its_model(run):
    error = SeatTaken()
    assert await ToolGate(run).call("book", {}, lambda: error) is error


@pytest.mark.parametrize(
    ("error", "answered"),
    [
        (KeyError("seat"), True),
        (FileNotFoundError(2, "no such file"), True),
        (sqlite3.IntegrityError(), True),
        (psycopg.errors.UniqueViolation(), True),
        (psycopg.errors.DeadlockDetected(), True),
        (psycopg.OperationalError("server closed the connection"), False),
        (sqlalchemy.exc.OperationalError("commit", {}, Exception(), connection_invalidated=True), False),
        (redis.ResponseError(), True),
        (redis.ConnectionError(), False),
        (subprocess.CalledProcessError(1, "git"), True),
        (subprocess.CalledProcessError(-9, "git"), False),
        (subprocess.TimeoutExpired("git", 1), False),
        (OSError(113, "no route"), False),
        (asyncio.CancelledError(), False),
        (type("APITimeoutError", (Exception,), {})(), False),
        (chained(SeatTaken(), cause=TimeoutError()), False),
        (chained(SeatTaken(), context=chained(KeyError(), context=BrokenPipeError())), False),
        (SeatTaken(TimeoutError()), False),
        (ExceptionGroup("", [SeatTaken(), KeyError()]), True),
        (ExceptionGroup("", [SeatTaken(), ExceptionGroup("", [ConnectionResetError()])]), False),
    ],
    ids=repr,
)
def test_the_table(error, answered):
    assert _failures.answered(error) is answered


async def test_a_user_can_extend_the_table(run):
    class Carrier(Exception):
        pass

    tools.treat_as_unknown(Carrier, when=lambda error: error.args == ("no reply",))
    with pytest.raises(Carrier):
        await ToolGate(run).call("ship", {}, raising(Carrier("too heavy")))
    assert (await told(ToolGate(run), "ship", {}, raising(Carrier("no reply"))))["status"] == "unknown"
    with pytest.raises(rescind.Invalid, match="exception types"):
        tools.treat_as_unknown("Carrier")


async def test_an_error_of_a_call_within_a_tool_is_not_taken_for_the_gates_word_on_that_tool(
    world, run, board
):
    gate = ToolGate(run)

    async def outer():
        board.write("half")
        await gate.call("inner", {}, raising(rescind.NotCommitted("no")))

    assert (await told(gate, "outer", {}, outer))["status"] == "error"
    ledger = {op.effect: (op.state, op.failed) for op in await world.owner.operations(run.intent.id)}
    assert ledger == {"outer": ("ambiguous", True), "inner": ("not_committed", False)}


async def test_a_tool_with_no_timeout_is_waited_for(world, run, monkeypatch):
    monkeypatch.setattr(_declaration, "LAST_SECONDS", 1)

    async def slow():
        await asyncio.sleep(3)
        return "done"

    assert await ToolGate(run).call("slow", {}, slow) == "done"
    assert [op.state for op in await world.owner.operations(run.intent.id)] == ["committed"]


@pytest.mark.parametrize("limit", [asyncio.timeout, anyio.fail_after])
async def test_a_callers_own_timeout_ends_its_wait_and_the_retry_gets_the_result(run, board, hold, limit):
    gate = ToolGate(run)

    async def call(call_id):
        return await gate.call("pay", {}, lambda: hold() or board.write("paid"), call_id=call_id)

    async def impatient():
        if limit is asyncio.timeout:
            return await asyncio.wait_for(call("1"), 2)
        with limit(2):
            return await call("1")

    with pytest.raises(TimeoutError):
        await impatient()
    hold.release()
    assert (await call("2"), board.writes) == ("paid", ["paid"])


async def test_generators_run_within_their_operation(world, run, board):
    def plain():
        yield board.write(tools.operation().key)

    async def streaming():
        yield board.write("first")
        raise SeatTaken

    gate = ToolGate(run)
    lines = await gate.call("plain", {}, plain)
    stream = await gate.call("streaming", {}, streaming)
    await gate.call("lazy", {}, lambda: map(board.write, ["mapped"]))
    await anext(stream)
    with pytest.raises(SeatTaken):
        await anext(stream)
    ledger = {op.effect: op for op in await world.owner.operations(run.intent.id)}
    assert board.writes == [ledger["plain"].key, "first", "mapped"]
    assert (list(lines), ledger["streaming"].failed) == (board.writes[:1], True)


async def test_advice_to_repeat_an_unknown_call_never_repeats_the_write(world, run, board):
    gate, pay = ToolGate(run), raising(TimeoutError(), board)
    assert "very same call is safe" in (await told(gate, "pay", {}, pay, call_id="1"))["next"]
    assert (await told(gate, "pay", {}, pay, call_id="2"))["status"] == "unknown"
    (op,) = await world.owner.operations(run.intent.id)
    await world.owner.resolve(run.intent.id, op.key, "not_committed", reason="the bank has none")
    assert await gate.call("pay", {}, lambda: board.write("paid"), call_id="3") == "paid"
    assert board.writes == ["began", "paid"]


async def test_advice_to_try_again_lets_the_tool_run(run, board):
    gate = ToolGate(run, default=Tool(key=lambda: "k"))
    assert "safe to try again" in (await told(gate, "pay", {}, raising(rescind.NotCommitted())))["next"]
    assert await gate.call("pay", {}, lambda: board.write("paid")) == "paid"


@pytest.mark.parametrize(("decide", "then"), [("approve", None), ("reject", "Do not repeat this call")])
async def test_advice_to_wait_for_an_approval_or_to_plan_again(world, run, board, reviewer, decide, then):
    await world.policy("rules: [{effect: large, then: require_approval}]")
    gate = ToolGate(run, default=Tool(wait=0))

    def pay():
        return board.write("paid")

    assert "once it is approved" in (await told(gate, "large", {}, pay, call_id="1"))["next"]
    await getattr(reviewer, decide)(run.intent.id, (await world.request(run.intent.id)).id, reason="so")
    if then:
        assert then in (await told(gate, "large", {}, pay, call_id="2"))["next"]
    assert await gate.call("small" if then else "large", {}, pay, call_id="3") == "paid"


async def test_advice_to_wait_for_earlier_work_and_then_to_tell_the_user(world, run, board):
    await told(ToolGate(run), "pay", {"cents": 500}, raising(TimeoutError()))
    await world.owner.amend(run.intent.id, expected_version=1, objective="Pay 450")
    async with run.take_up(2) as newer:
        gate, call = (
            ToolGate(newer, default=Tool(wait=0)),
            ("pay", {"cents": 450}, lambda: board.write("450")),
        )
        assert "Do not work around" in (await told(gate, *call))["next"]
        (op,) = await world.owner.operations(run.intent.id)
        await world.owner.resolve(run.intent.id, op.key, "committed", reason="the bank has it")
        said = await told(gate, *call)
        assert ("tell the user" in said["next"], "after=" in said["reason"]) == (True, False)
        gate.acknowledge([op.key])
        assert await gate.call(*call) == "450"


@pytest.mark.parametrize(
    ("stop", "advice"),
    [
        ("pause", "until the work is resumed"),
        ("amend", "goes on under the new one"),
        ("cancel", "no longer wanted"),
    ],
)
async def test_advice_after_a_stop_says_whether_the_work_goes_on(world, run, board, stop, advice):
    options = {"expected_version": 1, "objective": "Pay 450"} if stop == "amend" else {}
    await getattr(world.owner, stop)(run.intent.id, **options)
    await until(lambda: run.token.revoked)
    with pytest.raises(rescind.Revoked) as stopped:
        await ToolGate(run).call("pay", {}, lambda: board.write("late"))
    assert advice in ToolGate(run).explain(stopped.value)["next"]
    if stop == "pause":
        await world.owner.resume(run.intent.id)
    if stop != "cancel":
        async with (await world.connect()).run(run.intent.id, version=1 + (stop == "amend")) as again:
            await ToolGate(again).call("pay", {}, lambda: board.write("paid"))
    assert board.writes == ["paid"] * (stop != "cancel")
