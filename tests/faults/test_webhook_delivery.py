"""Webhooks through a replica's death and a lost feed; and the guard, against servers of the test's own."""

import asyncio
import ssl
from itertools import dropwhile
from types import SimpleNamespace

import pytest
import trustme

import rescind
from rescind_controlplane.webhooks import guard, posting
from rescind_fence.records.webhooks import _QUEUES, DISPATCHER, TENANTS
from tests.support.harness import until
from tests.support.webhooks import ALLOW, Receiver, subscribe


async def test_damaged_listings_stop_neither_the_replica_nor_later_messages(own, worlds, tmp_path):
    own.db.set(TENANTS, "not a sorted set")
    own.db.zadd(_QUEUES, {"junk": 1})
    with (tmp_path / "log").open("ab") as log:
        own.start_plane("--partitions", "1", *ALLOW, stderr=log)
    await until(lambda: "webhooks have failed" in (tmp_path / "log").read_text())
    own.db.delete(TENANTS)
    world = await worlds(own)

    def polls():
        """What it reads for webhooks, from one look for tenants to the next."""
        with own.db.monitor() as monitor:
            keys = (words[1] for seen in monitor.listen() if len(words := seen["command"].split()) > 1)
            keys = dropwhile(TENANTS.__ne__, (key for key in keys if "webhook" in key))
            return [next(keys), next(keys)]

    # While nobody has a webhook, nothing else is polled.
    await until(lambda: polls() == [TENANTS, TENANTS])
    receiver = await subscribe(world)
    await world.owner.cancel(intent := await world.intent())
    await receiver.message("receipt.settled", intent=intent)


async def test_a_message_outlives_its_sender_and_a_lost_feed_is_owned_up_to(own, worlds, tmp_path):
    gate = own.start_plane("--role", "gate", "--partitions", "1", *ALLOW)
    world = await worlds(own)
    admin = await world.connect("admin")
    receiver = await subscribe(world, lambda received: None, admin=admin)

    with (tmp_path / "log").open("ab") as log:
        # The gate took the URL. This replica does not allow it, and judges for itself.
        strict = own.start_plane("--role", "reconciler", stderr=log)
        assert "--webhook-allow" in (await admin.test_webhook(receiver.id)).error
        strict.kill()
        # Only to save waiting for it to lapse, as the last replica will.
        own.db.delete(DISPATCHER)
        assert receiver.received == []
        await world.owner.cancel(first := await world.intent())
        sender = own.start_plane("--role", "reconciler", *ALLOW, stderr=log)
    await until(lambda: receiver.received)
    sender.kill()

    receiver.answer = lambda received: 204
    assert own.db.delete(*own.db.keys("*:feed:*"))
    await world.owner.cancel(second := await world.intent())
    own.start_plane("--role", "reconciler", *ALLOW)
    await receiver.message("missed")
    assert (await receiver.message("receipt.settled", intent=second))["url"].startswith(f"{gate.http}/#/")
    await until(lambda: [received.id for received in receiver.received].count(receiver.received[0].id) > 1)
    assert [m["data"]["intent"] for m in receiver.messages("receipt.settled")] == [first, second]
    logged = (tmp_path / "log").read_text()
    assert (receiver.id in logged, "s3cr3t" in logged, receiver.secret in logged) == (True, False, False)


async def test_by_default_loopback_is_refused_when_it_is_added(world):
    admin, receiver = await world.connect("admin"), await world.enter_async_context(Receiver())
    for host in ("127.0.0.1", "localhost", "0x7f.1", "[::ffff:127.0.0.1]"):
        with pytest.raises(rescind.Invalid, match="private, loopback"):
            await admin.add_webhook(f"https://{host}:{receiver.port}/")
    assert list(await admin.list_webhooks()) == []


async def test_the_checked_address_is_connected_to_and_tls_checks_the_name(monkeypatch):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("hooks.invalid").configure_cert(serving)
    authority.configure_trust(trusting := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    monkeypatch.setattr(posting, "_tls", lambda: trusting)
    looked_up = []

    def resolve(host, *_, **__):
        looked_up.append(host)
        return [(None, None, None, None, ("127.0.0.1", 0))]

    async with Receiver(tls=serving) as receiver, Receiver() as proxy:
        monkeypatch.setattr("socket.getaddrinfo", resolve)
        for name in ("HTTPS_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)

        async def post(host, allowed=guard.LOOPBACK):
            return (await posting.post(f"https://{host}:{receiver.port}/a?b", {}, b"{}", allowed)).error

        assert await post("hooks.invalid") == ""
        assert "certificate was refused" in await post("other.invalid")
        assert "private, loopback" in await post("hooks.invalid", ())
    [received] = receiver.received
    assert (received.path, received.headers["host"]) == ("/a?b", f"hooks.invalid:{receiver.port}")
    assert (looked_up, proxy.received) == (["hooks.invalid", "other.invalid", "hooks.invalid"], [])


async def test_an_answer_that_never_ends_is_cut_off(monkeypatch):
    deadline = asyncio.timeout(None)
    monkeypatch.setattr(posting, "asyncio", SimpleNamespace(timeout=lambda seconds: deadline))

    def begin_to_answer(received):
        deadline.reschedule(0)
        return b"HTTP/1.1 200 OK\r\nx-slow: "

    async with Receiver(begin_to_answer) as receiver:
        assert (await posting.post(receiver.url, {}, b"{}", guard.LOOPBACK)).error == "no answer within 15 s"
