"""Malformed, huge and deeply nested input gets a clear error from every decoder, and stops nothing."""

import asyncio
import json
import logging
import re
import zlib
from datetime import UTC, datetime
from functools import partial

import msgspec
import nats
import pytest

import rescind
from rescind._shared.nats_connection import round_trip
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal import pages
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http.api import ENDPOINTS
from rescind_fence import subjects, wire
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.forensics import export
from rescind_fence.model.intents import Version
from rescind_fence.model.tokens import digest
from rescind_fence.policy import file as policy
from rescind_fence.records.ledger import Record
from rescind_fence.records.runs import Run
from rescind_fence.transactions import codec
from rescind_fence.transactions.keys import PartitionKeys
from rescind_fence.transactions.steps import Keep, Put
from tests.support.damage import ODD, dice, spoilt, torn, warped
from tests.support.every_request import INTENT, bodies, code, furnish, line_to
from tests.support.harness import PATIENCE, perform, until
from tests.support.paths import ROOT

CLEAR = ("ok", "invalid", "not_found", "conflict", "forbidden")
POLICY = {
    "default": "deny",
    "rules": [{"effect": "pay", "level": "bounded", "when": "args.cents > 5", "then": "require_approval"}],
}


def errors(decode, inputs, kind):
    """Anything but `kind` fails the test. Some damage leaves a valid message, but not most."""
    found = []
    for data in inputs:
        try:
            decode(data)
        except kind as error:
            found.append(str(error))
    assert len(found) > len(inputs) / 3
    assert all(0 < len(message) < 1000 for message in found)
    return found


def filled(request, body):
    """With the optional fields too, so that they are damaged as well."""
    return msgspec.to_builtins(msgspec.convert(body, request)) | body


async def test_calls_and_every_request_body(world):
    token, unclear = (await world.profile("admin")).token, []
    async with line_to(world.deployment) as line:
        things = await furnish(world, line, token)
        for method, body in bodies(things).items():
            rng, whole = dice(method), filled(ROUTES[method].request, body)
            for data in (warped(rng, whole) for _ in range(12)):
                answer = await line.call(token, method, data)
                if code(answer) not in CLEAR or len(str(answer.get("problem"))) > 2000:
                    unclear.append((method, data[:400], str(answer)[:200]))
        assert not unclear

        call = {"id": "0" * 24, "method": "hello", "body": {}, "deadline": 1, "traceparent": ""}
        for data in spoilt("calls", json.dumps({"format": 1, "token": token, "calls": [call]}).encode(), 150):
            # No call, or a great many, get as many answers. Those are counted out below.
            if not re.search(rb'"calls": \[(\]|0,)', data):
                assert code(await line.send(data)) in CLEAR, data[:400]
        many = json.dumps({"format": 1, "token": token, "calls": [0] * 5000}).encode()
        assert code(await line.send(many)) == "invalid"
        await until(lambda: line.answers.qsize() == 4999)
    assert (await world.owner.cancel(await world.intent())).settled


def with_each_number(value, number):
    """Copies of a body, each with one number, or one null, replaced."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from (value | {name: changed} for changed in with_each_number(inner, number))
    elif isinstance(value, list | tuple):
        for at, inner in enumerate(value):
            yield from (
                [*value[:at], changed, *value[at + 1 :]] for changed in with_each_number(inner, number)
            )
    elif value is None or type(value) in (int, float):
        yield number


@pytest.mark.parametrize("number", [2**70, -(2**70)])
async def test_no_number_gets_into_a_round_that_could_not_then_be_packed(world, number):
    token = (await world.profile("admin")).token
    async with line_to(world.deployment) as line:
        for method, body in bodies(await furnish(world, line, token)).items():
            for changed in with_each_number(filled(ROUTES[method].request, body), number):
                answer = await line.call(token, method, json.dumps(changed).encode())
                assert code(answer) in CLEAR, (method, changed, answer)


async def test_http_bodies(world):
    api, statuses = await world.http("admin"), set()
    await world.intent(id=INTENT)
    for endpoint in (each for each in ENDPOINTS if each.body):
        path = re.sub(r"{\w+}", INTENT, endpoint.path.removeprefix("/v1"))
        headers = {"Content-Type": "application/json"}
        if endpoint.if_match.name == "REQUIRED":
            headers["If-Match"] = '"1"'
        body = json.dumps(sample(msgspec.inspect.type_info(endpoint.body))).encode()
        for data in [*spoilt(endpoint.name, body, 16), b" " * (wire.MESSAGE_BYTES + 1)]:
            response = await api.request(endpoint.method, path, content=data, headers=headers)
            assert response.status_code < 500, (endpoint.name, data[:400], response.text)
            assert response.is_success or 0 < len(response.json()["detail"]) < 2000
            statuses.add(response.status_code)
    assert statuses >= {400, 413}
    assert (await api.get("/me")).is_success


def sample(kind):
    """A value of a type, with every field present."""
    match type(kind).__name__.removesuffix("Type"):
        case "Struct":
            tag = {kind.tag_field: kind.tag} if kind.tag_field else {}
            return tag | {field.encode_name: sample(field.type) for field in kind.fields}
        case "Metadata":
            return sample(kind.type)
        case "Union":
            return sample(kind.types[0])
        case "Enum":
            return next(iter(kind.cls)).value
        case "Literal":
            return kind.values[0]
        case "List" | "VarTuple":
            return [sample(kind.item_type)]
        case name:
            return {"Str": "x", "Int": 1, "Float": 1, "Bool": False, "DateTime": "2400-01-01T00:00:00Z"}.get(
                name, {}
            )


@pytest.fixture
async def forger(deployment):
    """Publishes what a faulty control plane might."""
    async with await nats.connect(deployment.nats.url(CONTROL_PLANE_USER)) as bus:
        yield bus


@pytest.fixture
def unexplained(caplog):
    """Errors that were logged with a traceback, in place of a sentence."""
    return lambda: {
        repr(r.exc_info[1])[:200] for r in caplog.get_records("call") if r.levelno >= logging.ERROR
    }


async def test_answers_at_a_client(world, unexplained):
    intent, proxy, rng = await world.intent(), await world.proxy(), dice("answers")
    client = await world.connect("owner", via=proxy)

    def spoil(message):
        turned_away = {"problem": {"code": "unavailable", "message": "busy", "retry_after": 0.001}}
        answers = json.loads(message.payload)
        answers["answers"][0] |= turned_away if rng.random() < 0.1 else {}
        message.saying(warped(rng, answers) if rng.random() < 0.8 else torn(rng, message.payload)).deliver()
        message.deliver()

    with proxy.divert(lambda message: not message.to_server, spoil):
        results = await asyncio.gather(*(client.get(intent) for _ in range(20)), return_exceptions=True)
        for _ in range(200):
            results += await asyncio.gather(client.get(intent), return_exceptions=True)
    assert all(isinstance(result, rescind.Intent | RescindError) for result in results)
    assert any("malformed answer" in str(result) for result in results)
    assert (await client.cancel(intent)).settled
    assert not unexplained()


async def test_events_at_a_worker(world, forger, caplog, unexplained):
    worker, heard = await world.connect(), await forger.subscribe(f"{subjects.events_of(world.tenant)}.>")
    await round_trip(forger)
    await world.owner.defer(await world.intent(id="sample"), datetime(2400, 1, 1, tzinfo=UTC), scope="aside")
    await world.owner.pause_group("g")
    samples = {}
    while len(samples) < 2:
        message = await heard.next_msg(PATIENCE)
        if b'"deferred"' in message.data or b'"stop"' in message.data:
            samples[b'"stop"' in message.data] = message.data
    await heard.unsubscribe()

    intent = await world.intent()
    run, stopped = await world.idle_run(worker, intent, scope="work")
    for subject, data in (
        (subjects.events(world.tenant, intent), samples[False]),
        (subjects.group_events(world.tenant), samples[True]),
    ):
        for damaged in spoilt("events", data, 300):
            await forger.publish(subject, damaged)
        await forger.publish(subject, b'{"format":"the last"}')
    await until(lambda: sum("got `str` - at `$.format`" in m for m in caplog.messages) >= 2)

    # A damaged stop that still reads as one may have stopped that run. The subscriptions are what matter.
    listening = worker._session.caller.bus._subscriptions
    assert {each._wait_for_msgs_task.done() for each in listening[subjects.group_events(world.tenant)]} == {
        False
    }
    await world.owner.cancel(intent)
    await stopped
    assert run.token.revoked
    assert not unexplained()


@rescind.effect
async def pay(op, cents: int = 1):
    raise ConnectionError


@pay.probe
async def _(op, cents: int = 1):
    return rescind.Committed("paid")


async def test_questions_at_a_worker_and_replies_at_the_reconciler(world, forger, caplog, unexplained):
    intent, proxy, rng = await world.intent(), await world.proxy(), dice("replies")
    worker = await world.connect(via=proxy, effects=[pay])
    with proxy.trap(lambda message: b'"case":{' in message.payload) as trap:
        world.spawn(perform(worker, intent, pay(5), "first"))
        (question := await trap.first()).deliver()
    await world.reaches(intent, "first", "committed")
    for data in spoilt("questions", question.payload, 400):
        await forger.publish(question.subject, data, f"{subjects.FINDINGS}.no.body")
    await round_trip(forger)

    def spoil(message):
        reply, spoiling[0] = json.loads(message.payload), spoiling[0] - 1
        message.saying(warped(rng, reply) if rng.random() < 0.8 else torn(rng, message.payload)).deliver()

    def findings(message):
        return (
            message.to_server
            and b'"found":"committed"' in message.payload
            and b"no.body" not in message._frame
            and spoiling[0] > 0
        )

    async def dealt_with(intent):
        # A null finding is well formed: it says that there is no way to look, so a person is asked.
        return any(op.state == "committed" or op.needs_person for op in await world.owner.operations(intent))

    spoiling = [24]
    with proxy.divert(findings, spoil):
        others = [await world.intent() for _ in range(24)]
        for other in others:
            world.spawn(perform(worker, other, pay(), "k"))
        for other in others:
            await until(partial(dealt_with, other))
    assert spoiling == [0]
    assert any("malformed question" in message for message in caplog.messages)
    assert not unexplained()


def test_policy_files():
    rng, text = dice("policy"), json.dumps(POLICY).encode()
    assert policy.parse(text.decode()).deny_by_default
    small = [odd for odd in ODD if len(odd) < 10_000]
    inputs = [warped(rng, POLICY, small) for _ in range(80)] + [torn(rng, text)[:3000] for _ in range(60)]
    conditions = ["(" * 900 + "1" + ")" * 900, "!" * 3000 + "true", "1+" * 2000 + "1", "[" * 900, "a." * 2000]
    inputs += [text.replace(b"args.cents > 5", condition.encode()) for condition in conditions]
    laughs = "".join(f"- &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
    inputs += [
        b"rules: &a [*a]",
        b"rules:\n- &a0 x\n" + laughs.encode(),
        b"- " * 3000,
        b'rules: "\\U99999999"',
    ]
    found = errors(lambda data: policy.parse(data.decode(errors="replace")), inputs, Invalid)
    assert all(message.startswith("line ") for message in found)


def test_exports():
    lines = (ROOT / "tests/formats/exports/format-1.jsonl").read_bytes().splitlines()
    inputs = [
        [*lines[:at], damaged, *lines[at + 1 :]]
        for at, line in enumerate(lines)
        for damaged in spoilt(f"export {at}", line, 60)
    ]
    found = errors(
        lambda file: export.read(each.decode(errors="surrogateescape") for each in file), inputs, Invalid
    )
    assert all(message.startswith("line ") for message in found)


@pytest.mark.parametrize("kind", [Record, Run, Version, rescind.Principal])
def test_stored_records(kind):
    stored = codec.dump(sample(msgspec.inspect.type_info(kind))).encode()
    inputs = [data.decode(errors="replace") for data in spoilt(kind.__name__, stored, 300)]
    assert all("stored record" in message for message in errors(codec.parser(kind), inputs, RescindError))


async def test_a_damaged_record_costs_no_other_request_its_answer(world):
    profile, db = await world.profile("viewer"), world.deployment.db
    id = digest(profile.token)[:16]
    db.hset("rescind:{0}:tokens", id, "[1," + "[" * 100_000)
    with pytest.raises(RescindError, match="stored record is damaged"):
        await rescind.connect(profile.url, profile.token).__aenter__()
    outbox = PartitionKeys(0).outbox
    entry = db.xadd(outbox, {"topic": world.tenant, "at": 0, "record": "[1,{]"})
    await until(lambda: not db.xrange(outbox, entry, entry))
    assert (await world.owner.cancel(await world.intent())).settled


def test_journal_messages():
    rng, writes = dice("journal"), [Put("rescind:{0}:a", "f", "v"), Keep("rescind:{0}:answer:x", "v", 1)]
    [message] = pages.parts(1, 0, 1, [(1, writes)])
    assert pages.entries(pages.part(message).data) == [(1, writes)]
    packed, deep = zlib.decompress(pages.part(message).data), b"\x91" * 200_000
    errors(
        pages.part,
        [*(torn(rng, message) for _ in range(300)), deep, b"\x98" + message[1:] + deep],
        RescindError,
    )

    inputs = [torn(rng, zlib.compress(packed)) for _ in range(100)]
    inputs += [zlib.compress(torn(rng, packed)) for _ in range(300)]
    inputs += [zlib.compress(data) for data in (deep, b"\xdd\xff\xff\xff\xff", packed.replace(b":", b"."))]
    assert all("journal is damaged" in message for message in errors(pages.entries, inputs, RescindError))

    errors(pages.cancel, [rng.randbytes(20) for _ in range(20)], RescindError)

    packer = zlib.compressobj(1)
    bomb = b"".join(packer.compress(bytes(2**20)) for _ in range(257)) + packer.flush()
    with pytest.raises(RescindError, match="over 256 MiB"):
        pages.entries(bomb)


async def test_a_damaged_journal_closes_its_partition_and_ends_no_process(own, worlds, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        plane = await asyncio.to_thread(own.start_plane, "--partitions", "1", stderr=log)
    world = await worlds(own)
    await world.journalled()
    backup, intent = own.back_up(), await world.intent()
    await world.journalled()
    async with await nats.connect(own.nats.url(CONTROL_PLANE_USER)) as bus:
        tip = pages.part((await bus.jetstream().get_last_msg("RESCIND", subjects.journal(0))).data)
        damaged = msgspec.structs.replace(tip, after=tip.last, last=tip.last + 1, data=b"not zlib")
        await bus.jetstream().publish(subjects.journal(0), msgspec.msgpack.encode(damaged))
    await asyncio.to_thread(own.restore, backup)
    await until(lambda: "journal is damaged" in (tmp_path / "log").read_text() or not plane.alive)
    assert plane.alive
    assert not (await world.root.partitions())[0].verified
    assert not (await world.owner.cancel(intent, wait=0)).certain
