"""The header protocol, spoken from its page with a plain client."""

import asyncio
import sqlite3

import httpx
import pytest

import rescind
from rescind.targets.asgi import Sealable, SQLiteStore
from tests.support.harness import until


class Shop:
    """A bare ASGI application. Every request goes to a new replica, so that all they share is the file."""

    def __init__(self, path):
        self.store, self.handled, self.status = lambda: SQLiteStore(path), [], 201
        self.before_responding = self.after_responding = lambda: asyncio.sleep(0)

    async def __call__(self, scope, receive, send):
        self.handled.append((await receive())["body"])
        await self.before_responding()
        headers = [(b"Location", b"/orders/1"), (b"Set-Cookie", b"a=b"), (b"Rescind-Outcome", b"sealed")]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": b"order ", "more_body": True})
        await send({"type": "http.response.body", "body": b"%d" % len(self.handled)})
        await self.after_responding()

    async def request(self, method, headers, body=None):
        async def authenticate(scope):
            return {b"ana-1": "ana", b"ana-2": "ana", b"bo": "bo"}.get(dict(scope["headers"]).get(b"token"))

        app = Sealable(self, store=self.store(), authenticate=authenticate, refusals=[402], max_body=10)
        request = httpx.Request(method, "http://shop/orders", headers=headers, content=body)
        response = await httpx.ASGITransport(app).handle_async_request(request)
        await response.aread()
        self.last = response
        return response.status_code, response.headers.get("Rescind-Outcome")

    async def post(self, attempt, *, key="k", token="ana-1", body=b"lamp"):
        headers = {"Idempotency-Key": key, "Rescind-Attempt": str(attempt), "Token": token}
        return await self.request("POST", headers, body)

    async def seal(self, attempt, *, key="k", token="ana-2"):
        headers = {"Idempotency-Key": key, "Rescind-Seal": str(attempt), "Token": token}
        return await self.request("OPTIONS", headers)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "records?#%.sqlite")


async def test_a_commit_is_replayed_to_repeats_and_to_seals_without_its_cookies(shop):
    assert await shop.post(1) == (201, "committed")
    assert shop.last.headers["Set-Cookie"] == "a=b"
    for again in (shop.post(1), shop.post(2), shop.seal(1)):
        assert await again == (201, "committed")
        assert (shop.last.text, shop.last.headers["Location"]) == ("order 1", "/orders/1")
        assert "Set-Cookie" not in shop.last.headers
    assert await shop.post(2, body=b"sofa") == (422, "rejected")
    assert shop.handled == [b"lamp"]


async def test_a_seal_shuts_out_its_attempt_and_earlier_ones_for_ever_and_no_later_one(shop):
    assert [await shop.seal(2), await shop.seal(1)] == [(200, "sealed")] * 2
    assert [await shop.post(1), await shop.post(2)] == [(410, "sealed")] * 2
    assert shop.handled == []
    assert [await shop.post(3), await shop.post(2)] == [(201, "committed"), (410, "sealed")]


@pytest.mark.parametrize("sealed_first", [True, False])
async def test_a_retrys_commit_is_not_given_to_an_earlier_attempt_or_to_its_seal(shop, sealed_first):
    if sealed_first:
        await shop.seal(1)
    assert await shop.post(2) == (201, "committed")
    assert [await shop.seal(1), await shop.post(1)] == [(200, "sealed"), (410, "sealed")]
    assert [await shop.seal(2), await shop.post(3), await shop.seal(3)] == [(201, "committed")] * 3
    assert shop.handled == [b"lamp"]


async def test_a_refusal_seals_its_attempt_and_frees_the_next(shop):
    shop.status = 402
    assert await shop.post(1) == (402, "sealed")
    shop.status = 201
    assert [await shop.post(1), await shop.post(2)] == [(410, "sealed"), (201, "committed")]


@pytest.mark.parametrize("moment", ["before_responding", "after_responding"])
async def test_nothing_is_called_absent_while_the_handler_runs(shop, moment):
    go_on, shop.status = asyncio.Event(), 402
    setattr(shop, moment, go_on.wait)
    posting = asyncio.create_task(shop.post(1))
    await until(lambda: shop.handled)
    during = [await shop.seal(1), await shop.post(1), await shop.post(2)]
    go_on.set()
    assert (during, await posting, len(shop.handled)) == ([(409, "unknown")] * 3, (402, "sealed"), 1)


@pytest.mark.parametrize("status", [202, 303, 400, 500])
async def test_a_response_that_is_neither_success_nor_refusal_stays_unknown(shop, status):
    shop.status = status
    assert await shop.post(1) == (status, "unknown")
    assert [await shop.seal(1), await shop.post(2)] == [(409, "unknown")] * 2


@pytest.mark.parametrize("moment", ["before_responding", "after_responding"])
async def test_a_handler_that_raises_stays_unknown(shop, moment):
    setattr(shop, moment, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await shop.post(1)
    assert await shop.seal(1) == (409, "unknown")


async def test_in_a_race_a_key_is_applied_once_or_sealed_and_never_both(shop):
    for key in map(str, range(15)):
        racers = [shop.post(1, key=key, body=key.encode()) for _ in range(2)]
        racers.insert(place := int(key) % 3, shop.seal(1, key=key))
        outcomes = [outcome for _, outcome in await asyncio.gather(*racers)]
        assert shop.handled.count(key.encode()) == (0 if outcomes[place] == "sealed" else 1)


async def test_a_stranger_can_neither_seal_nor_read(shop):
    assert await shop.seal(1, token="wrong") == (403, "rejected")
    assert await shop.post(1) == (201, "committed")
    for token in ("wrong", "bo"):
        for asking in (shop.seal(1, token=token), shop.post(1, token=token)):
            assert await asking == (403, "rejected")
            assert "order" not in shop.last.text


async def test_a_seal_under_another_name_is_still_true(shop):
    assert await shop.seal(1, token="bo") == (200, "sealed")
    assert (await shop.post(1), shop.handled) == ((403, "rejected"), [])


async def test_a_malformed_request_reaches_no_handler_and_leaves_no_record(shop):
    good = [("Token", "ana-1"), ("Idempotency-Key", "k")]
    for asking in (
        *(shop.post(attempt) for attempt in (0, -1, "", "1.0", 10**9)),
        *(shop.seal(1, key=key) for key in ("", "a b", "k" * 2401)),
        shop.request("POST", [*good, ("Rescind-Seal", "1")]),
        shop.request("POST", [*good, ("Rescind-Attempt", "1"), ("Rescind-Seal", "1")]),
        shop.request("POST", [*good, ("Rescind-Attempt", "1"), ("Idempotency-Key", "j")]),
    ):
        assert await asking == (400, "rejected")
    assert await shop.post(1, body=b"x" * 11) == (413, "rejected")
    assert (await shop.post(1), shop.handled) == ((201, "committed"), [b"lamp"])


async def test_other_clients_pass_through(shop):
    for _ in range(2):
        await shop.request("POST", {"Idempotency-Key": "k"}, b"x" * 11)
    assert len(shop.handled) == 2


async def test_a_store_that_has_gone_is_not_taken_for_an_empty_one(shop, tmp_path):
    store = SQLiteStore(path := tmp_path / "gone.sqlite")
    shop.store = lambda: store
    path.unlink()
    for asking in (shop.seal(1), shop.post(1)):
        with pytest.raises(sqlite3.OperationalError):
            await asking
    assert shop.handled == []


def test_unsafe_settings_are_refused(shop, tmp_path):
    sound = {"store": shop.store(), "authenticate": lambda scope: "ana", "refusals": []}
    for make, cause in [
        (lambda: SQLiteStore(":memory:"), "needs a file"),
        (lambda: SQLiteStore(tmp_path / "no" / "folder"), "cannot be used"),
        (lambda: Sealable(shop, **sound | {"store": "records.sqlite"}), "read and swap"),
        (lambda: Sealable(shop, **sound | {"authenticate": None}), "authenticate must"),
        (lambda: Sealable(shop, **sound | {"refusals": [500]}), "500 cannot prove"),
    ]:
        with pytest.raises(rescind.Invalid, match=cause):
            make()
