"""A streamed turn: its events, each way in which it ends, slow readers and disconnects."""

import asyncio
import contextlib
import json
import secrets

import anyio
import pytest
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

import rescind
from rescind.integrations.starlette import TurnResponse
from rescind.integrations.streaming import TurnStream
from rescind.tools import Tool, ToolGate, operation
from rescind_controlplane.devtools.demo.bank_client import post
from tests.support.chats import Chat
from tests.support.harness import calls, forever, until
from tests.support.streams import serving

PAID = [{"name": "pay", "state": "committed"}]
NOTHING = {"actions": [], "certain": True, "summary": "Nothing took effect."}
NOT_KNOWN = {"actions": None, "certain": False, "summary": "It is not known what had been done."}


@pytest.fixture
async def chat(world):
    return Chat(world, await world.connect(turns=True))


@pytest.fixture
async def site(world):
    # Most apps have such a middleware, which runs the response in a task group of its own.
    passing = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    async with serving(world, await world.connect(turns=True), [passing]) as running:
        yield running


class Payer:
    """An answer that pays once `go` is set, and finishes once `finish` is."""

    def __init__(self, bank, *, go=True, slow=False):
        self.bank, self.order = bank, secrets.token_hex(4)
        self.began, self.paying, self.ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.go, self.answered, self.finish = asyncio.Event(), asyncio.Event(), asyncio.Event()
        for event, is_set in ((self.go, go), (self.answered, not slow)):
            if is_set:
                event.set()

    async def __call__(self, turn):
        try:
            self.began.set()
            yield "paying"
            await self.go.wait()
            gate = ToolGate(turn, {"pay": Tool(key=lambda order: f"pay {order}")})
            await gate.call("pay", {"order": self.order}, self._pay, call_id="1")
            yield "paid"
            await self.finish.wait()
        finally:
            await asyncio.sleep(0.001)  # as if it saved its messages
            self.ended.set()

    async def _pay(self):
        self.paying.set()
        await self.answered.wait()
        charge = {"key": operation().idempotency_key, "attempt": 1, "order": self.order, "cents": 500}
        return await asyncio.to_thread(post, self.bank.port, "/charges", **charge)

    @property
    def paid(self):
        return self.bank.paid(self.order)


async def after_paying(site, payer, text="Pay", **options):
    reader = site.send(text, payer, **options)
    await until(lambda: "paid" in reader.items)
    return reader


def says(end, reason, **fields):
    return end | fields | {"reason": reason} == end


async def becomes(chat, *states):
    async def arrived():
        return [state for _, state in await chat.states()][-len(states) :] == list(states)

    await until(arrived)


async def test_text_stays_text_and_silence_is_filled(site):
    items = ['a\n\ndata: {"type": "end"}\n\n', "\r\u2028\x85é\ud800", "", {"type": "end"}, None]

    async def answer(turn):
        for item in items:
            yield item
        await until(lambda: reader.comments > 1)

    reader = site.send("Hello", answer, id="m\N{SNOWMAN}", keep_alive=0.01)
    assert says(await reader.end(), "finished", actions=[], summary="No action is on record.")
    assert (reader.events[0], reader.items) == ({"type": "start", "turn": "m\N{SNOWMAN}"}, items)


async def test_a_failure_says_what_was_done_and_keeps_its_error_from_the_browser(site, chat, bank, caplog):
    (payer := Payer(bank)).finish.set()

    async def answer(turn):
        async for item in payer(turn):
            yield item
        await turn.spend(-1)

    async def not_json(turn):
        yield {"a set"}

    assert await site.send("Pay", answer, id="m1").end() == {
        "type": "end",
        "turn": "m1",
        "reason": "failed",
        "actions": PAID,
        "certain": False,
        "summary": "Took effect: pay.",
    }
    assert says(await site.send("Again", not_json).end(), "failed", actions=[])
    assert says(await site.send("Again", lambda turn: "text").end(), "failed")
    assert [state for _, state in await chat.states()] == ["failed"] * 3
    for cause in ("the amount", "must yield text or other JSON values", "async generator function"):
        assert cause in caplog.text


async def test_a_message_that_is_not_run_says_why(site, chat, bank):
    first, never = await after_paying(site, payer := Payer(bank), id="m1"), Payer(bank)
    assert says(await site.send("Pay", never, id="m1").end(), "duplicate", **NOT_KNOWN)
    assert says(await site.send("More", never, when_busy="reject", id="m2").end(), "busy", **NOTHING)
    assert says(await site.send(None, never, when_busy="reject").end(), "busy", **NOT_KNOWN)
    queued = site.send("Later", never, when_busy="enqueue")
    await becomes(chat, "running", "queued")
    await chat.stop(await queued.turn())
    assert says(await queued.end(), "stopped", **NOTHING)

    payer.finish.set()
    assert says(await first.end(), "finished", actions=PAID)
    going_on = site.send(None, payer)
    assert says(await going_on.end(), "finished", turn="m1", actions=PAID)
    assert await going_on.turn() == "m1"
    await chat.stop()
    assert says(await site.send(None, never).end(), "stopped", actions=PAID, certain=True)
    assert (never.began.is_set(), payer.paid) == (False, [500])


async def test_the_last_event_does_not_wait_long_for_a_slow_tool(site, chat, bank):
    reader = site.send("Pay", payer := Payer(bank, slow=True), receipt_wait=0.05)
    await payer.paying.wait()
    await chat.stop()
    try:
        end = await reader.end()
        await until(payer.ended.is_set)
    finally:
        payer.answered.set()
    assert says(end, "stopped", certain=False, summary="May have taken effect: pay.")
    await until(lambda: payer.paid)


@pytest.mark.parametrize("wider", ["conversation", "group"])
async def test_a_wider_stop_lists_this_turn_alone(world, site, bank, wider):
    (earlier := Payer(bank)).finish.set()
    await site.send("Pay", earlier, groups=["shop"]).end()
    reader = await after_paying(site, Payer(bank))
    await (world.owner.cancel_group("shop") if wider == "group" else world.owner.cancel(site.chat))
    assert says(await reader.end(), "stopped", actions=PAID)


async def test_an_outage_is_never_reported_as_nothing_done(world, chat, bank):
    proxy = await world.proxy()
    client = await world.connect(turns=True, via=proxy, timeout=1.5, lease=1.5)
    async with serving(world, client) as site:
        reader = await after_paying(site, Payer(bank))
        with proxy.divert(lambda message: True, lambda message: None):
            unheard = site.send("Hello", Payer(bank), id="m2", when_busy="reject")
            assert says(await unheard.end(), "unavailable", **NOT_KNOWN)
            assert says(await reader.end(), "lease_lost", **NOT_KNOWN)


async def test_a_disconnect_stops_the_turn_here_if_the_stop_cannot_be_sent(world, chat, bank):
    proxy = await world.proxy()
    async with serving(world, await world.connect(turns=True, via=proxy, timeout=1.5)) as site:
        reader = await after_paying(site, payer := Payer(bank))
        with proxy.divert(calls("turn.stop"), lambda message: None):
            await reader.disconnect()
            await becomes(chat, "stopped")
    assert payer.ended.is_set()


async def test_a_slow_reader_holds_the_generator_back_and_never_a_stop(chat):
    yielded = 0

    async def answer(turn):
        nonlocal yielded
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(forever)
            while True:
                yielded += 1
                yield "x" * 1024

    async with TurnStream(chat.client, chat.id, "Talk", answer) as events:
        await until(lambda: yielded)
        await becomes(chat, "running")
        assert (held := yielded) <= 64
        assert (await chat.stop(wait=20)).runs.stopped == 1
        read = [json.loads(event) async for event in events]
    assert len(read) == held + 2
    assert says(read[-1], "stopped", **NOTHING)


async def test_a_generator_that_ignores_its_cancellation_is_cancelled_again(world):
    async def answer(turn):
        yield "thinking"
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        yield "too late"
        await forever()

    chat = Chat(world, await world.connect(turns=True, stop_window=0))
    async with TurnStream(chat.client, chat.id, "Talk", answer, receipt_wait=20) as events:
        assert [json.loads(await anext(events))["type"] for _ in range(2)] == ["start", "item"]
        await chat.stop()
        assert says(json.loads(await anext(events)), "stopped")
    assert (await chat.stop()).runs.stopped == 1


async def test_a_timeout_around_a_yield_is_the_generators_own(chat):
    async def answer(turn):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                yield "x" * 100_000
        timed_out.set()

    timed_out = asyncio.Event()
    async with TurnStream(chat.client, chat.id, "Talk", answer) as events:
        await until(timed_out.is_set)
        assert json.loads([event async for event in events][-1])["reason"] == "finished"


async def test_a_disconnect_stops_its_own_turn_and_no_other(site, chat, bank):
    first = site.send("Pay", payer := Payer(bank, go=False), id="m1")
    await payer.began.wait()
    queued = site.send("Later", never := Payer(bank), when_busy="enqueue")
    await becomes(chat, "running", "queued")
    await queued.disconnect()
    await becomes(chat, "running", "dropped")
    for text in ("Pay", None):
        async with TurnStream(chat.client, chat.id, text, never, id="m1") as events:
            await anext(events)
    assert await chat.states() == [("Pay", "running"), ("Later", "dropped")]

    await first.disconnect()
    await becomes(chat, "stopped", "dropped")
    await until(payer.ended.is_set)
    assert (await chat.stop("m1")).cause.reason == "its reader left"
    assert (payer.paid, never.began.is_set()) == ([], False)


@pytest.mark.parametrize(("on_disconnect", "state"), [("stop", "stopped"), ("finish", "finished")])
@pytest.mark.parametrize("server", ["says so", "fails the send", "cancels the task"])
async def test_each_way_that_a_server_reports_a_disconnect(world, chat, bank, server, on_disconnect, state):
    payer, gone = Payer(bank, go=False), asyncio.Event()

    async def receive():
        await (gone.wait() if server == "says so" else forever())
        return {"type": "http.disconnect"}

    async def send(message):
        if gone.is_set() and server == "fails the send":
            raise ConnectionResetError

    response = TurnResponse(chat.client, chat.id, "Pay", payer, on_disconnect=on_disconnect, keep_alive=0.01)
    version = "2.4" if server == "fails the send" else "2.3"
    request = world.spawn(response({"type": "http", "asgi": {"spec_version": version}}, receive, send))
    await payer.began.wait()
    gone.set()
    if server == "cancels the task":
        request.cancel()
    await until(lambda: response._stream._reader_left)
    if on_disconnect == "finish":
        payer.go.set()
        payer.finish.set()
    await becomes(chat, state)
    await asyncio.wait([request])
    assert request.cancelled() if server == "cancels the task" else request.result() is None
    assert payer.paid == [500] * (state == "finished")


async def test_closing_the_client_ends_a_turn_that_was_left_to_finish(world, chat, bank):
    profile, payer = await world.profile("worker", turns=True), Payer(bank, go=False)
    async with rescind.connect(profile.url, profile.token, timeout=20) as client:

        async def read():
            async with TurnStream(client, chat.id, "Pay", payer, on_disconnect="finish") as events:
                return [json.loads(event) async for event in events]

        reading = world.spawn(read())
        await until(payer.began.is_set)
    assert says((await reading)[-1], "failed", **NOT_KNOWN)
    assert payer.ended.is_set()
    assert await chat.states() == [("Pay", "stopped")]


async def test_bad_arguments_are_refused_before_anything_is_sent(chat, bank):
    async def returns(turn):
        return "text"

    good = {"client": chat.client, "conversation": chat.id, "text": "Hello", "answer": Payer(bank)}
    for bad, cause in [
        ({"answer": returns}, "async generator function"),
        ({"client": object()}, "async client"),
        ({"conversation": ""}, "conversation id"),
        ({"text": 5}, "must be text"),
        ({"on_disconnect": "wait"}, "on_disconnect"),
        ({"keep_alive": 0}, "keep_alive"),
        ({"receipt_wait": -1}, "receipt_wait"),
    ]:
        with pytest.raises(rescind.Invalid, match=cause):
            TurnResponse(**good | bad)
    with pytest.raises(rescind.Invalid, match="async with"):
        await anext(TurnStream(**good))
