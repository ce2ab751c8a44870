"""Tokens at rest, rotated and revoked."""

import asyncio
import zlib

import nats
import pytest

import rescind
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal import pages
from rescind_controlplane.journal.stream import NAME
from rescind_fence.model.tokens import digest, new_token
from tests.support.api import ok
from tests.support.harness import perform, until


@rescind.effect
async def pay(op):
    return "paid"


@pay.probe
async def _(op):
    return rescind.Absent()


async def refusal_of(client):
    async def refused():
        [result] = await asyncio.gather(client.list(), return_exceptions=True)
        return str(result) if isinstance(result, rescind.Forbidden) else None

    return await until(refused)


async def test_neither_redis_nor_the_journal_nor_the_log_ever_holds_a_token(own, worlds, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        await asyncio.to_thread(own.start_plane, "--partitions", "1", stderr=log)
    world = await worlds(own)
    api, profile = await world.http(), await world.profile("worker")
    intent = ok(await api.post("/intents", json={"objective": "x"}, headers={"Idempotency-Key": "k"}), 201)[
        "id"
    ]
    async with rescind.connect(profile.url, profile.token, effects=[pay]) as worker:
        await perform(worker, intent, pay(), "k")
        rotated, principal = await world.root.rotate_token(worker.principal.id)
    await world.root.revoke_token(principal.id)
    await world.journalled()

    # The append-only file has every write, including those of keys that have since gone.
    redis = b"".join(file.read_bytes() for file in own.redis.folder.glob("appendonlydir/*"))
    async with await nats.connect(own.nats.url(CONTROL_PLANE_USER)) as bus:
        state = (await bus.jetstream().stream_info(NAME)).state
        messages = [await bus.jetstream().get_msg(NAME, n) for n in range(1, state.last_seq + 1)]
    journal = b"".join(zlib.decompress(pages.part(message.data).data) for message in messages)
    for kept in (redis, journal):
        assert all(digest(token).encode() in kept for token in (api.token, profile.token, rotated))
    for token in (api.token, profile.token, rotated, own.root_token):
        assert token.encode() not in redis + journal + (tmp_path / "log").read_bytes()


async def test_a_rotated_token_has_the_same_rights_and_takes_over_the_old_ones_run(world):
    old = await world.http("worker", actor="bot", grants=[rescind.Grant("pay")], worker_class="vetted")
    intent, before = await world.intent(), ok(await old.get("/me"))["principal"]
    run = ok(await old.post(f"/intents/{intent}/runs", json={"version": 1}), 201)["run"]

    token, principal = await world.root.rotate_token(before["id"])
    new = {"Authorization": f"Bearer {token}"}
    assert ok(await old.get("/me", headers=new))["principal"] == before | {"id": principal.id}
    for key, headers in (("with the old", {}), ("with the new", new)):
        operation = {"key": key, "effect": {"name": "pay"}}
        assert (
            await old.post(f"/intents/{intent}/runs/{run}/admit", json=operation, headers=headers)
        ).is_success
    listed = await world.root.list_tokens(tenant=world.tenant)
    assert [p.id for p in listed if p.ends_at] == [before["id"]]
    with pytest.raises(rescind.Conflict, match="rotated already"):
        await world.root.rotate_token(before["id"], grace=86400)

    await world.root.revoke_token(before["id"])

    async def ended():
        return (await old.get("/me")).status_code == 401

    await until(ended)
    ok(await old.get("/me", headers=new))


async def test_the_old_token_ends_with_its_grace_and_the_next_rotation_removes_it(world, cli):
    viewer = await world.connect("viewer")
    second = (await cli("token", "rotate", viewer.principal.id, "--grace", "0.2", "--json"))["principal"][
        "id"
    ]
    assert "grace period is over" in await refusal_of(viewer)
    assert "ends" in await cli("token", "list")

    _, third = await world.root.rotate_token(second)
    viewers = {p.id for p in await world.root.list_tokens(tenant=world.tenant) if p.role == "viewer"}
    assert viewers == {second, third.id}


async def test_of_rotations_at_once_one_wins_and_bad_ones_are_named(world):
    id = (await world.connect("viewer")).principal.id
    for grace in (-1, 1e9, float("nan"), "1h"):
        with pytest.raises(rescind.Invalid, match="grace"):
            await world.root.rotate_token(id, grace=grace)
    with pytest.raises(rescind.Invalid, match="RESCIND_PREVIOUS_ROOT_TOKEN"):
        await world.root.rotate_token(world.root.principal.id)
    results = await asyncio.gather(*(world.root.rotate_token(id) for _ in range(8)), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["Conflict"] * 7 + ["tuple"]


async def test_the_root_token_changes_one_replica_at_a_time(own, monkeypatch):
    url, old, new = own.nats.url("people"), own.root_token, new_token()
    own.root_token = new
    with monkeypatch.context() as patch:
        patch.setenv("RESCIND_PREVIOUS_ROOT_TOKEN", old)
        both = await asyncio.to_thread(own.start_plane, "--partitions", "1")
    async with rescind.connect(url, old) as leaving, rescind.connect(url, new) as coming:
        assert (leaving.principal.root, coming.principal.root) == (True, True)
        await asyncio.to_thread(own.start_plane)
        await asyncio.to_thread(both.stop)
        assert "not known" in await refusal_of(leaving)
        assert await coming.partitions()
