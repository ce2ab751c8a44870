"""What an HTTP effect sends, and how little it concludes from what comes back."""

import socket
import subprocess
import sys

import pytest

import rescind
from rescind.targets import asgi, http
from rescind.targets.http import Request, Service
from tests.support.harness import PATIENCE, perform, refusal, states
from tests.support.http_fakes import HANG_UP, Fake


@pytest.fixture
def fake():
    with Fake(lambda request: (200, "done")) as server:
        yield server


@pytest.fixture
async def once(world):
    """Performs one request under a new intent."""
    worker = await world.connect()

    async def send(service, request=None, state=None, **options):
        effect = service.effect(name="send", **options)(lambda op: request or Request("POST", "/pay"))
        return await perform(worker, await world.intent(), effect(), "send", state=state)

    return send


async def test_a_request_carries_its_key_and_a_repeat_gives_the_recorded_result(world, fake):
    intent, worker, fake.respond = (
        await world.intent(),
        await world.connect(),
        lambda _: (201, {"method": "a", "path": "b"}),
    )

    @Service(fake.url + "/v1/", headers=lambda: {"Authorization": "Bearer t"}).effect(key=lambda name: name)
    def create(op: rescind.Operation, name: str) -> Request:
        return Request("POST", ["users", name], params={"q": name}, json=[1])

    name = "../a b?c#%2F/é"
    results = [await perform(worker, intent, create(name), None) for _ in range(2)]
    assert results == [{"method": "a", "path": "b"}] * 2
    [request] = fake.received
    assert (request.path, request.query) == ("/v1/users/..%2Fa%20b%3Fc%23%252F%2F%C3%A9", {"q": name})
    assert request.headers["Idempotency-Key"] == (await world.owner.operation(intent, name)).idempotency_key
    assert (request.headers["Authorization"], request.body) == ("Bearer t", b"[1]")
    assert (request.headers["Rescind-Attempt"], request.headers["If-Match"]) == ("1", None)


@pytest.mark.parametrize(
    "reply",
    [
        HANG_UP,
        (200, b"cut short", {"Content-Length": 99}),
        *((status, "") for status in (202, 400, 408, 409, 429, 500, 503)),
        *((status, "", {"Location": "/elsewhere"}) for status in (303, 307)),
        (410, "", {"Rescind-Outcome": "sealed"}),
    ],
    ids=str,
)
async def test_an_answer_that_proves_nothing_is_ambiguous_and_is_not_sent_again(once, fake, reply):
    fake.respond = lambda _: reply
    with pytest.raises(rescind.Ambiguous):
        await once(Service(fake.url))
    assert len(fake.received) == 1


async def test_a_timeout_after_sending_is_ambiguous(once, fake, hold):
    fake.respond = lambda _: hold()
    with pytest.raises(rescind.Ambiguous, match="did not finish within"):
        await once(Service(fake.url), timeout=2)
    hold.release()
    assert len(fake.received) == 1


async def test_a_failed_connect_proves_that_nothing_was_sent(once, fake):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for service in (Service(url), Service(fake.url, proxy=url)):
            with pytest.raises(rescind.NotCommitted, match="connecting failed: ConnectError"):
                await once(service)
    assert fake.received == []


async def test_a_handshake_that_hangs_fails_in_time_to_be_proof(once):
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(rescind.NotCommitted, match="ConnectTimeout"),
    ):
        await once(Service(f"https://127.0.0.1:{mute.getsockname()[1]}"), timeout=4)


async def test_a_status_is_a_refusal_where_the_author_says_so_and_the_service_does_not_doubt_it(once, fake):
    fake.respond = lambda _: (402, "no funds")
    with pytest.raises(rescind.NotCommitted, match=r"402.*no funds"):
        await once(Service(fake.url), refusals=[402])
    fake.respond = lambda _: (409, "", {"Rescind-Outcome": "unknown"})
    for sealable in (True, False):
        with pytest.raises(rescind.Ambiguous):
            await once(Service(fake.url, sealable=sealable), refusals=[409])


@pytest.mark.parametrize(("body", "result"), [(b"", None), (b"<p>ok", "<p>ok"), (b"\xff", "\ufffd")])
async def test_a_success_commits_whatever_its_body(once, fake, body, result):
    fake.respond = lambda _: (200, body)
    assert await once(Service(fake.url)) == result


async def test_a_write_is_bound_to_the_etag_at_the_gate_and_at_the_service(world, fake):
    intent, worker, shop = await world.intent(), await world.connect(), Service(fake.url)
    price = {"version": 1, "moves_after_reading": False}

    def respond(request):
        etag = f'"{price["version"]}"'
        if request.method == "GET":
            price["version"] += price.pop("moves_after_reading", False)
            return 200, "", {"ETag": etag}
        if request.headers["If-Match"] != etag:
            return 412, ""
        price.update(version=price["version"] + 1, cents=int(request.body))
        return 200, "set"

    @shop.effect
    def set_price(op, cents):
        return Request("PUT", "/price", json=cents)

    set_price.read_state(lambda op, cents: shop.etag("/price"))
    fake.respond = respond

    decision = await refusal(perform(worker, intent, set_price(9), "price", state='"0"'))
    assert (decision.reason_code, fake.got("PUT")) == ("stale_state_reference", [])
    price["moves_after_reading"] = True
    with pytest.raises(rescind.NotCommitted, match="412"):
        await perform(worker, intent, set_price(9), "price", state='"1"')
    await perform(worker, intent, set_price(9), "price", state=await shop.etag("/price"))
    [operation] = await world.owner.operations(intent)
    assert (price["cents"], operation.state_before, operation.state_after) == (9, '"2"', '"3"')


@pytest.mark.parametrize(("headers", "cause"), [({}, "has no ETag"), ({"ETag": 'W/"1"'}, "strong ETag")])
async def test_a_resource_without_a_strong_etag_cannot_be_bound(fake, headers, cause):
    fake.respond = lambda _: (200, "", headers)
    with pytest.raises(rescind.Invalid, match=cause):
        await Service(fake.url).etag("/price")


async def test_a_compensation_is_a_request_with_a_key_of_its_own(world, fake):
    intent, shop = await world.intent(), Service(fake.url)
    book = shop.effect(name="book")(lambda op: Request("POST", "/bookings"))
    shop.compensation(book)(lambda op: Request("DELETE", ["bookings", op.undoes.result]))
    await perform(await world.connect(effects=[book]), intent, book(), "book")
    await world.owner.cancel(intent)
    await world.owner.undo(intent)
    await world.reaches(intent, "book", "compensated")
    assert [(r.method, r.path) for r in fake.received] == [
        ("POST", "/bookings"),
        ("DELETE", "/bookings/done"),
    ]
    assert len({request.headers["Idempotency-Key"] for request in fake.received}) == 2


async def test_a_service_that_knows_nothing_of_seals_is_neither_believed_nor_made_to_act(world, fake):
    intent, fake.respond = await world.intent(), lambda r: HANG_UP if r.method == "POST" else (200, "")
    pay = Service(fake.url, sealable=True).effect(name="pay")(lambda op: Request("POST", "/pay", json=5))
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, pay(), "pay")
    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: "is the service sealable?" in receipt.summary)
    assert states(receipt) == [("pay", "ambiguous", None)]
    assert (len(fake.got("POST")), fake.got("OPTIONS")[0].body) == (1, b"")


@pytest.mark.parametrize(
    ("reply", "listing", "finding"),
    [
        ((200, 7), False, rescind.Committed),
        ((404, ""), False, rescind.Absent),
        ((403, ""), False, rescind.Unknown),
        ((302, "", {"Location": "/login"}), False, rescind.Unknown),
        ((200, []), True, rescind.Absent),
        ((404, ""), True, rescind.Unknown),
        ((200, [], {"Link": '</again>; rel="next"'}), True, rescind.Unknown),
    ],
)
async def test_a_probe_says_absent_only_when_it_has_seen_everything(fake, reply, listing, finding):
    fake.respond = lambda _: reply
    find = (lambda page: next(iter(page.json()), None)) if listing else None
    assert type(await Service(fake.url).probe("/things", find=find)) is finding


async def test_a_probe_takes_credentials_to_no_other_origin(fake):
    with Fake(lambda _: (200, [])) as other:
        fake.respond = lambda _: (200, [], {"Link": f'<{other.url}/things>; rel="next"'})
        finding = await Service(fake.url).probe("/things", find=lambda page: None)
    assert (type(finding), other.received) == (rescind.Unknown, [])


@pytest.mark.parametrize(
    ("request_", "state", "cause"),
    [
        (Request("POST", "pay"), None, "begins with '/'"),
        (Request("POST", ["users", ".."]), None, "segment"),
        (Request("DELETE", ["users", ""]), None, "segment"),
        (Request("DELETE", ["users", None]), None, "list of text"),
        (Request("POST /x", "/pay"), None, "not an HTTP method"),
        (Request("POST", "/pay", headers={"Note": "a\r\nAdmin: 1"}), None, "printable ASCII"),
        (Request("POST", "/pay", headers={"Idempotency-Key": "mine"}), None, "set by Rescind"),
        (Request("POST", "/pay", json=object()), None, "cannot be encoded"),
        (Request("POST", "/pay", json=1, content=b"1"), None, "one of json"),
        (Request("POST", "/pay"), "*", "strong ETag"),
        (Request("POST", "/pay"), '"1", "2"', "strong ETag"),
    ],
)
async def test_a_malformed_request_is_not_sent_and_says_why(once, fake, request_, state, cause):
    with pytest.raises(rescind.NotCommitted, match=cause) as refused:
        await once(Service(fake.url), request_, state)
    assert (type(refused.value.__cause__), fake.received) == (rescind.Invalid, [])


async def test_a_function_that_returns_no_request_may_have_acted_by_itself(once, fake):
    with pytest.raises(rescind.Ambiguous, match="Request, not str"):
        await once(Service(fake.url), "a response")


def test_bad_declarations_are_named(fake):
    async def awaited(op): ...

    for declare, cause in [
        (lambda: Service("127.0.0.1"), "must begin with http"),
        (lambda: Service(fake.url + "?key=1"), "a query"),
        (lambda: Service(fake.url, headers={"Token": "secret\n"}), "printable ASCII"),
        (lambda: Service(fake.url, tls=False), "SSLContext"),
        (lambda: Service(fake.url, proxy="nowhere"), "proxy must be"),
        (lambda: Service(fake.url).effect(refusals=[503]), "503 cannot prove"),
        (lambda: Service(fake.url).effect(result="id"), "result must be"),
        (lambda: Service(fake.url).effect()(awaited), "plain function"),
        (lambda: Service(fake.url).effect("pay"), "options by name"),
        (lambda: Service(fake.url).compensation(awaited), "the effect to undo"),
        (lambda: Service(fake.url, sealable="false"), "True or False"),
    ]:
        with pytest.raises(rescind.Invalid, match=cause):
            declare()


def test_the_surface_is_small_and_the_middleware_needs_no_extra():
    assert (http.__all__, asgi.__all__) == (["Request", "Service"], ["SQLiteStore", "Sealable", "Store"])
    script = "import sys, rescind.targets.asgi; print({'httpx', 'starlette'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=PATIENCE) == "set()\n"
