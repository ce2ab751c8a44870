"""A POST that is repeated under its Idempotency-Key, after the world has moved on."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from tests.support.api import ok

KEYED = {"Idempotency-Key": "k"}


@pytest.fixture(params=["kept", "lost"])
async def twice(request, world):
    """Sends a POST, and gives a way to resend it. If `lost`, the replica died before keeping the answer."""
    api, db = await world.http(), world.deployment.db

    async def send(path, body):
        first = await api.post(path, json=body, headers=KEYED)
        ok(first)
        [name] = db.scan_iter(f"*:idempotency:{quote(world.tenant)}:*", 10_000)
        form, (fingerprint, id, _, *rest) = json.loads(db.get(name))
        if request.param == "lost":
            lost = [form, [fingerprint, id, None, *rest]]
            db.set(name, json.dumps(lost, separators=(",", ":")), keepttl=True)
        # A resolution's answer is kept just once, with the resolution.
        elif not path.endswith("/resolve"):
            # So that the kept answer is all that stands in the way.
            assert db.delete(*db.scan_iter(f"*:answer:{quote(world.tenant)}:*", 10_000))

        async def resend():
            again = await api.post(path, json=body, headers=KEYED)
            assert (ok(again), again.headers.get("etag")) == (ok(first), first.headers.get("etag"))

        return resend

    return send


async def attempt(world, intent, key, outcome):
    agent, path = await world.http("worker"), f"/intents/{intent}"
    run = ok(await agent.post(f"{path}/runs", json={"version": 1}), 201)["run"]
    operation = {
        "key": key,
        "effect": {"name": "charge", "reversibility": "compensatable", "undoable": True},
    }
    ticket = ok(await agent.post(f"{path}/runs/{run}/admit", json=operation), 201)["ticket"]
    ok(await agent.post(f"{path}/operations/{key}/report", json={"ticket": ticket, "outcome": outcome}))


@pytest.mark.parametrize("before", [[], ["a"]])
async def test_an_undo_does_not_undo_what_was_done_since(world, twice, before):
    intent = await world.intent()
    for key in before:
        await attempt(world, intent, key, "committed")
    resend = await twice(f"/intents/{intent}/undo", {})
    await attempt(world, intent, "b", "committed")
    await resend()
    assert [event.details["key"] for event in await world.events(intent, "undo_requested")] == before


async def test_an_ending_that_changed_nothing_does_not_end_what_was_reopened(world, twice):
    intent, ending = await world.intent(), {"how": "already_satisfied", "reason": "closed"}
    ended = ok(await (await world.http()).post(f"/intents/{intent}/end", json=ending))
    resend = await twice(f"/intents/{intent}/end", ending)
    await world.owner.reopen(intent, expected_version=ended["version"])
    await resend()
    assert (await world.owner.get(intent)).status == "active"


async def test_an_attestation_that_changed_nothing_does_not_settle_a_later_attempt(world, twice):
    await attempt(world, intent := await world.intent(), "a", "not_committed")
    word = {"state": "not_committed", "reason": "not in the books"}
    resend = await twice(f"/intents/{intent}/operations/a/resolve", word)
    await attempt(world, intent, "a", "unknown")
    await resend()
    assert (await world.owner.operation(intent, "a")).state == "ambiguous"


@pytest.mark.parametrize(
    ("what", "action", "body", "lifted_by"),
    [
        ("/intents/i", "pause", {}, "epoch"),
        ("/intents/i", "defer", {"until": (datetime.now(UTC) + timedelta(days=1)).isoformat()}, "epoch"),
        ("/groups/g", "pause", {}, "generation"),
    ],
)
async def test_a_repeated_hold_does_not_hold_what_was_resumed(world, twice, what, action, body, lifted_by):
    intent, api = await world.intent(id="i", groups=["g"]), await world.http()
    earlier = ok(await api.post(f"{what}/{action}", json=body))[lifted_by]
    resend = await twice(f"{what}/{action}", body)
    ok(await api.post(f"{what}/resume", json={"pause": earlier + 1}))
    await resend()
    assert (await world.owner.get(intent)).status == "active"


async def test_a_decision_is_not_filed_again_as_late(world, twice):
    intent, api = await world.intent(), await world.http()
    made = ok(await api.post(f"/intents/{intent}/inbox", json={"reason": "stop?", "stop": "paused"}), 201)
    await (await twice(f"/intents/{intent}/inbox/{made['id']}/accept", {}))()
    assert await world.events(intent, "decided_late") == []
