"""A chat's backend that has HTTP and nothing else."""

import asyncio

import pytest

from tests.support.api import ok, problem
from tests.support.harness import PATIENCE, until

CHAT = "/conversations/a%2Fchat"
REFUND = {"key": "refund", "effect": {"name": "refund"}, "arguments": {"cents": 500}}


@pytest.fixture
async def backend(world):
    return await world.http("worker", turns=True)


def send(api, text, key=None, wait=0, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return api.post(f"{CHAT}/turns", params={"wait": wait}, json={"text": text, **body}, headers=headers)


def run_of(turn):
    return f"/intents/a%2Fchat/runs/{turn['run']}"


def refused(response):
    return problem(response, 409, "refused")["refusal"]["reason_code"]


async def states(api):
    return [(turn["text"], turn["state"]) for turn in ok(await api.get(f"{CHAT}/turns"))["items"]][::-1]


async def close(api, turn, ending="finished"):
    return ok(await api.post(f"{run_of(turn)}/close", json={"ending": ending}))["ending"]


async def test_a_message_interrupts_and_is_briefed_on_what_settled_while_it_waited(world, backend):
    first = ok(await send(backend, "refund it all", id="m1", groups=["shop"]), 201)
    assert (first["turn"], first["number"]) == ("m1", 1)
    assert first["briefing"] == {"text": "", "operations": [], "unsettled": False}
    assert first["intent"]["groups"] == ["shop"]
    ticket = ok(await backend.post(f"{run_of(first)}/admit", json=REFUND), 201)["ticket"]

    sending = world.spawn(send(backend, "no, half", wait=min(PATIENCE, 60)))

    async def interrupted():
        return (await backend.post(f"{run_of(first)}/heartbeat", json={"lease": 30})).status_code == 409

    await until(interrupted)
    assert not sending.done()
    report = {"ticket": ticket, "outcome": "committed", "result": "re_1"}
    ok(await backend.post("/intents/a%2Fchat/operations/refund/report", json=report))
    assert await close(backend, first) == "stopped"

    second = ok(await sending, 201)
    assert '{"cents":500}: DONE: it took effect. Result: "re_1"' in second["briefing"]["text"]
    assert second["briefing"]["operations"] == [{"key": "refund", "state": "committed"}]
    half = REFUND | {"key": "half"}
    assert refused(await backend.post(f"{run_of(second)}/admit", json=half)) == "predecessor_committed"
    ok(await backend.post(f"{run_of(second)}/admit", json=half | {"after": ["refund"]}), 201)
    assert await states(backend) == [("refund it all", "interrupted"), ("no, half", "running")]


async def test_a_retry_or_a_second_delivery_makes_no_second_turn(backend):
    first = ok(await send(backend, "one", "k1", id="m1"), 201)
    assert ok(await send(backend, "one", "k1", id="m1"), 201) == first
    assert refused(await send(backend, "one", "other", id="m1")) == "duplicate_message"
    assert refused(await send(backend, "two", "k2", when_busy="reject")) == "conversation_busy"
    await close(backend, first)
    assert refused(await send(backend, "two", "k2", when_busy="reject")) == "conversation_busy"

    # With no text it goes on, and a late copy of that must not go on with a later turn.
    again = ok(await send(backend, None, "k3"), 201)
    assert (again["turn"], again["intent"]["version"], again["run"] != first["run"]) == ("m1", 1, True)
    third = ok(await send(backend, " ", "k4"), 201)
    await close(backend, third)
    assert refused(await send(backend, None, "k3")) == "stale_version"
    assert refused(await send(backend, "one", "k1", id="m1")) == "stale_version"
    assert refused(await send(backend, " ", "k4")) == "run_ended"
    assert await states(backend) == [("one", "interrupted"), ("(a message with no text)", "finished")]


async def test_enqueued_turns_keep_their_places_between_requests(world, backend):
    def enqueue(text, wait=0):
        return send(backend, text, text, wait, when_busy="enqueue")

    first = ok(await enqueue("one"), 201)
    assert (
        "Idempotency-Key" in problem(await send(backend, "x", when_busy="enqueue"), 422, "invalid")["detail"]
    )
    waiting = [problem(await enqueue(text), 409, "refused") for text in ("two", "three", "four")]
    assert {each["refusal"]["reason_code"] for each in waiting} == {"turn_queued"}
    assert ok(await backend.post(f"{CHAT}/stop", json={"turn": waiting[2]["turn"]})) is None
    assert refused(await enqueue("four")) == "intent_cancelled"

    later, earlier = (world.spawn(enqueue(text, min(PATIENCE, 60))) for text in ("three", "two"))
    await close(backend, first)
    second = ok(await earlier, 201)
    assert (second["turn"], second["number"], later.done()) == (waiting[0]["turn"], 2, False)
    await close(backend, second)
    assert ok(await later, 201)["number"] == 3
    assert [state for _, state in await states(backend)] == ["finished", "finished", "running", "dropped"]


async def test_a_stop_gives_the_receipt_of_its_turn_and_its_resend_spares_the_next(world, backend):
    def stop():
        return backend.post(f"{CHAT}/stop", json={"reason": "Stop"}, headers={"Idempotency-Key": "k"})

    assert ok(await backend.post(f"{CHAT}/stop")) is None
    first = ok(await send(backend, "one"), 201)
    ticket = ok(await backend.post(f"{run_of(first)}/admit", json=REFUND), 201)["ticket"]
    receipt = ok(await stop())
    assert (receipt["cause"]["turn"]["id"], receipt["settled"]) == (first["turn"], False)
    assert refused(await backend.post(f"{run_of(first)}/admit", json=REFUND | {"key": "more"}))

    second = ok(await send(backend, "two"), 201)
    assert "UNKNOWN" in second["briefing"]["text"]
    report = {"ticket": ticket, "outcome": "committed"}
    ok(await backend.post("/intents/a%2Fchat/operations/refund/report", json=report))
    again = ok(await stop())
    assert (again["cause"], again["outcome"]) == (receipt["cause"], "committed_before_cancel")
    ok(await backend.post(f"{run_of(second)}/heartbeat", json={"lease": 30}))

    plain = await world.http("worker", actor="plain")
    for response in await asyncio.gather(send(plain, "three"), plain.post(f"{CHAT}/stop")):
        assert "--turns" in problem(response, 403, "forbidden")["detail"]


async def test_the_run_has_the_lease_that_was_asked_for(world, backend):
    run, db = ok(await send(backend, "one", lease=600), 201)["run"], world.deployment.db
    [lease] = db.scan_iter(f"*:lease:*{run}", 10_000)
    assert 300_000 < db.pttl(lease) <= 600_000


async def test_observe_only_work_goes_on_after_a_stop_and_needs_a_token_that_allows_it(world, backend):
    problem(await send(backend, "one", observe_only=True), 403, "forbidden")
    admin = await world.http("admin")
    assert ok(await admin.post("/intents", json={"objective": "x", "observe_only": True}), 201)[
        "observe_only"
    ]
    turn = ok(await send(admin, "one", observe_only=True), 201)
    assert ok(await admin.post(f"{CHAT}/stop"))["fenced"] is False
    ok(await admin.post(f"{run_of(turn)}/admit", json=REFUND), 201)
    assert ok(await admin.get("/intents/a%2Fchat/operations/refund"))["would_refuse"] == "intent_cancelled"
