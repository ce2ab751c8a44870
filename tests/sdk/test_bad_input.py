"""Bad input gets an error that names the cause, changes nothing, and leaves the connection working."""

import json
import secrets
import uuid

import nats
import pytest

import rescind
from rescind_controlplane.server.routes import ROUTES
from rescind_fence import subjects
from tests.support.harness import perform

AWKWARD = [
    "a.b",
    "a b",
    "*",
    ">",
    "a.>",
    "{0}",
    "}{",
    "a:b",
    "a%3Ab",
    "[x",
    "(",
    "-",
    "+",
    "日本語",
    "می\u200cروم",
    "🛑" * 200,
]


@rescind.effect
async def echo(op, value=None):
    return value


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


MISTAKES = {
    "unknown id": (lambda c: c.cancel("nope"), rescind.NotFound, "no intent 'nope'"),
    "history of nothing": (lambda c: c.history("nope"), rescind.NotFound, "no intent 'nope'"),
    "unknown version": (lambda c: c.get("o", 7), rescind.NotFound, "no version 7"),
    "unknown operation": (
        lambda c: c.resolve("o", "k", "committed", reason="r"),
        rescind.NotFound,
        "no operation",
    ),
    "no receipt yet": (lambda c: c.receipt("o"), rescind.NotFound, "never been stopped"),
    "future version": (lambda c: c.supersede("o", "x", expected_version=2), rescind.Conflict, "no version 2"),
    "no version": (
        lambda c: c.supersede("o", "x", expected_version=None),
        rescind.Invalid,
        "expected_version",
    ),
    "taken id": (lambda c: c.create("x", id="o"), rescind.Conflict, "already exists"),
    "empty id": (lambda c: c.create("x", id=""), rescind.Invalid, "id is empty"),
    "long id": (lambda c: c.get("x" * 201), rescind.Invalid, "limit is 200"),
    "enormous id": (lambda c: c.cancel("x" * 5_000_000), rescind.Invalid, "limit is 200"),
    "newline in id": (lambda c: c.create("x", id="a\r\nb"), rescind.Invalid, r"U\+000D"),
    "NUL in scope": (lambda c: c.cancel("o", scope="a\0"), rescind.Invalid, r"U\+0000"),
    "surrogate": (lambda c: c.create("\ud800"), rescind.Invalid, "cannot be sent"),
    "id of another type": (lambda c: c.get(881), rescind.Invalid, "Expected `str`, got `int`"),
    "huge version": (lambda c: c.get("o", 2**80), rescind.Invalid, "version"),
    "blank objective": (lambda c: c.create("  "), rescind.Invalid, "objective is empty"),
    "long objective": (lambda c: c.create("é" * 32769), rescind.Invalid, "limit is 64 KiB"),
    "long reason": (lambda c: c.pause("o", reason="x" * 4097), rescind.Invalid, "limit is 4 KiB"),
    "deep parameters": (lambda c: c.create("x", parameters={"a": nested(64)}), rescind.Invalid, "64 levels"),
    "bottomless parameters": (
        lambda c: c.create("x", parameters={"a": nested(5000)}),
        rescind.Invalid,
        "parameters",
    ),
    "many groups": (lambda c: c.create("x", groups=list("123456789")), rescind.Invalid, "limit is 8"),
    "one group as text": (lambda c: c.create("x", groups="checkout"), rescind.Invalid, "groups takes a list"),
    "deep scope": (lambda c: c.cancel("o", scope="/".join("a" * 17)), rescind.Invalid, "limit is 16"),
    "stray slash": (lambda c: c.cancel("o", scope="a/"), rescind.Invalid, "empty segment"),
    "unknown status": (lambda c: c.list(status="done"), rescind.Invalid, "one of active, paused.*not 'done'"),
    "id as a UUID": (lambda c: c.run(uuid.uuid4(), version=1).__aenter__(), rescind.Invalid, "got `uuid`"),
    "id as bytes": (lambda c: c.create("x", id=b"ab"), rescind.Invalid, "got `bytes`"),
    "intent for its id": (lambda c: c.cancel({"id": "o"}), rescind.Invalid, "pass its id"),
    "limit as text": (lambda c: c.history("o", limit="3"), rescind.Invalid, "limit"),
    "no wait": (lambda c: c.cancel("o", wait=None), rescind.Invalid, "wait"),
    "foreign cursor": (lambda c: c.list(cursor="é!"), rescind.Invalid, "cursor"),
    "empty group": (lambda c: c.cancel_group(""), rescind.Invalid, "group is empty"),
    "no group": (lambda c: c.cancel_group(None), rescind.Invalid, "Expected `str`"),
    "hold of nothing": (lambda c: c.hold(), rescind.Invalid, "an effect or a label"),
    "nothing to release": (lambda c: c.release(effect="e"), rescind.Conflict, "not paused or held"),
    "no group receipt": (lambda c: c.group_receipt("g"), rescind.NotFound, "never been"),
    "foreign search cursor": (lambda c: c.search_operations(cursor="x"), rescind.Invalid, "cursor"),
    "negative wait": (lambda c: c.cancel("o", wait=-1), rescind.Invalid, "wait"),
    "wait as text": (lambda c: c.cancel("o", wait="10"), rescind.Invalid, "wait"),
    "claimed source": (lambda c: c.cancel("o", source="policy"), rescind.Forbidden, "cannot give policy"),
    "unresolving": (lambda c: c.resolve("o", "k", "ambiguous", reason="r"), rescind.Invalid, "resolve to"),
    "wrong role": (lambda c: c.run("o", version=1).__aenter__(), rescind.Forbidden, "'ana' has owner"),
}


async def test_each_mistake_is_named_and_changes_nothing(world):
    before = await world.owner.create("Pay", id="o")
    for name, (mistake, error, cause) in MISTAKES.items():
        with pytest.raises(error, match=cause):
            await mistake(world.owner)
        assert (await world.owner.list()).items == [before], name
    assert len(await world.owner.history("o")) == 1


async def test_mistakes_in_perform_admit_nothing_and_leave_the_run_working(world):
    intent = await world.intent()
    run, _ = await world.idle_run(await world.connect(), intent)
    for mistake, cause in [
        (run.perform(echo()), "needs a key"),
        (run.perform(echo, key="k"), "takes a call of an effect"),
        (run.perform(echo(), key="k" * 201), "limit is 200"),
        (run.perform(echo("x" * 65536), key="k"), "limit is 64 KiB"),
        (run.perform(echo("x" * 5_000_000), key="k"), "limit is 64 KiB"),
        (run.perform(echo(object()), key="k"), "cannot be stored as JSON"),
        (run.perform(echo(), key="k", after="old"), "after takes a list"),
        (run.perform(echo(), key="k", after=None), "after takes a list"),
        (run.perform(echo(float("nan")), key="k"), "cannot be stored as JSON"),
        (echo(), "not awaited directly"),
    ]:
        with pytest.raises(rescind.Invalid, match=cause):
            await mistake

    assert await run.perform(echo("x" * 65000), key="k") == "x" * 65000
    assert len(await world.events(intent, "admitted", "refused")) == 1


async def test_values_at_the_limits_are_accepted(world):
    scope, worker = "/".join(["🛑" * 200] * 16), await world.connect()
    intent = await world.intent(
        "x" * 65536, id="i" * 200, groups=list("12345678"), parameters={"a": nested(63)}
    )
    big = rescind.effect(name="n" * 200)(lambda op: "x" * (256 * 1024 - 2))
    for _ in range(2):
        assert len(await perform(worker, intent, big(), "k" * 200, scope=scope)) == 256 * 1024 - 2
    assert (await world.owner.cancel(intent, scope=scope, reason="r" * 4096)).counts["committed"] == 1


async def test_awkward_text_stays_text_in_every_name(world):
    worker, runs = await world.connect(), {}
    for text in AWKWARD:
        await world.intent(id=text, groups=[text])
        runs[text] = await world.idle_run(worker, text, scope=text)
        await runs[text][0].perform(rescind.effect(name=text, target=text)(lambda op: op.key)(), key=text)

    for done, text in enumerate(AWKWARD, 1):
        receipt = await world.owner.cancel(text, scope=text, reason=text)
        assert (await runs[text][1]).reason == text
        assert [(op.key, op.effect, op.scope) for op in receipt.operations] == [(text, text, text)]
        assert sum(run.token.revoked for run, _ in runs.values()) == done
        assert [intent.id for intent in await world.owner.list(group=text)] == [text]


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: rescind.effect(reversibility="refundable")(lambda op: 0), "one of irreversible, unknown"),
        (lambda: rescind.effect(timeout=0)(lambda op: 0), "timeout"),
        (lambda: rescind.effect(timeout="10")(lambda op: 0), "timeout"),
        (lambda: rescind.effect(lambda: 0), "Operation first"),
        (lambda: rescind.effect(lambda self, op: 0), "Operation first"),
        (lambda: rescind.effect("charge"), "by name"),
        (lambda: rescind.effect(lambda op, order: 0).seal(lambda op: 0), r"same arguments, \(op, order\)"),
        (lambda: rescind.effect(lambda op: (yield)), "generator"),
    ],
)
def test_a_badly_declared_effect_fails_where_it_is_declared(declare, cause):
    with pytest.raises(rescind.Invalid, match=cause):
        declare()


async def test_bad_connection_settings_are_named(world):
    profile = await world.profile("owner")
    wrong_password = profile.url.replace("people:", "people:x")
    for arguments, options, error, cause in [
        ((), {}, rescind.Unavailable, "rescind dev"),
        ((None, ""), {}, rescind.Invalid, "token is empty"),
        ((profile.url, profile.token), {"effects": echo}, rescind.Invalid, "effects takes a list"),
        ((profile.url,), {}, rescind.Invalid, "without a token"),
        (("redis://127.0.0.1", profile.token), {}, rescind.Invalid, "nats://"),
        ((profile.url, "rsc_wrong"), {}, rescind.Forbidden, "token is not known"),
        ((wrong_password, profile.token), {}, rescind.Forbidden, "refused the user and password"),
        ((profile.url, profile.token), {"effects": [print]}, rescind.Invalid, "not an effect"),
    ]:
        with pytest.raises(error, match=cause) as raised:
            await rescind.connect(*arguments, **options).__aenter__()
        assert profile.url.rpartition("@")[0] not in str(raised.value)


@pytest.fixture
async def raw(world):
    """Sends bytes to the control plane with none of the SDK's checks, and returns the answers."""
    profile = await world.profile("admin")
    async with await nats.connect(profile.url, inbox_prefix=subjects.inboxes_of("people")) as bus:

        async def send(data):
            inbox = f"{subjects.inboxes_of('people')}.{secrets.token_hex(8)}"
            subscription = await bus.subscribe(inbox, max_msgs=1)
            await bus.publish(subjects.CALLS, data, inbox)
            return json.loads((await subscription.next_msg(30)).data)["answers"][0]

        async def call(method, body, format=1, **fields):
            one = {"id": secrets.token_hex(12), "method": method, "body": body, "deadline": 2**50} | fields
            return await send(json.dumps({"format": format, "token": profile.token, "calls": [one]}).encode())

        send.call = call
        yield send


async def test_malformed_messages_are_answered_and_the_control_plane_goes_on(world, raw):
    for data in (
        b"",
        b"\xff\x00",
        b"{",
        b"[]",
        b'{"format":1}',
        b'{"format":1,"token":"","calls":[' + b"[" * 200_000,
    ):
        problem = (await raw(data))["problem"]
        assert (problem["code"], problem["message"][:17]) == ("invalid", "malformed message")

    cancel = {"change": {"intent": await world.intent()}}
    for answer, cause in [
        (await raw.call("intent.cancel", cancel, format=2), "format 2"),
        (await raw.call("intent.cancel", cancel, id="{0}"), "hexadecimal"),
        (await raw.call("intent.cancel", cancel, deadline=0), "needs a deadline"),
        (await raw.call("intent.delete", cancel), "no method 'intent.delete'"),
        (await raw.call("intent.cancel", {"change": {"intent": "x" * 201}}), "limit is 200"),
    ]:
        assert answer["problem"]["code"] == "invalid"
        assert cause in answer["problem"]["message"]
    for method in ROUTES:
        assert (await raw.call(method, [1]))["problem"]["code"] == "invalid"
    assert [intent.status for intent in await world.owner.list()] == ["active"]


async def test_unknown_fields_are_ignored_and_cannot_name_the_actor(world, raw):
    intent = await world.intent()
    body = {"change": {"intent": intent, "actor": "ana", "tenant": "other"}, "priority": 9}
    assert (await raw.call("intent.cancel", body, hops=1))["body"]["cause"]["actor"] == "admin"
