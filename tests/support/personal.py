"""An intent with personal data in every place that can hold any, and a search for what is left of it."""

import contextlib
import json
import secrets
from urllib.parse import quote

import msgspec
import redis

import rescind
from tests.support.harness import refusal, until

READS = """get history receipt plain_receipt operations tasks artifacts ledgers kept budget packet progress
    replay undo"""


def new_marker():
    return f"personal{secrets.token_hex(6)}"


@rescind.effect(reversibility="compensatable", sentence="Paid {to}")
def pay(op, to):
    return {"paid": to}


@pay.compensate
def refund(op, to):
    return f"refunded {to}"


@rescind.effect(authority="privileged")
def publish(op, text):
    return text


@rescind.effect
def mail(op, to):
    raise ConnectionError(f"no reply from {to}")


@rescind.effect(reversibility="reversible")
def unlock(op, name):
    return name


async def fill(world, id, marker):
    """Makes the intent and ends it, by way of the SDK and of HTTP."""
    owner, admin, agent = world.owner, await world.connect("admin"), await world.connect()
    api = await world.http()
    wanted = {"objective": marker, "parameters": {marker: marker}, "constraints": [marker], "reason": marker}
    made = await api.post(
        "/intents", json={"id": id, **wanted}, headers={"Idempotency-Key": f"make-{id.encode().hex()}"}
    )
    assert made.status_code == 201, made.text
    worker = rescind.Worker(effects=[pay, unlock], timeout=20)

    @worker.task
    async def greet(run, name):
        await run.register_cleanup(unlock(name))
        return await run.step("greeting", lambda: f"hello {name}")

    @worker.task
    async def fail(run, name):
        raise ValueError(name)

    drain = await world.serve(worker)
    await world.task_when(id, await owner.submit(greet(marker), id, version=1, restart=False), "succeeded")
    await world.task_when(id, await owner.submit(fail(marker), id, version=1, restart=False), "failed")
    async with agent.run(id, version=1) as run:
        state = await run.observe(marker, marker)
        await run.perform(pay(marker), key="paid", state=state)
        await run.within("a/b").perform(pay(marker), key="undone")
        with contextlib.suppress(rescind.RescindError, ConnectionError):
            await run.perform(mail(marker), key="mail", wait=0)
        await owner.resolve(id, "mail", "not_committed", reason=marker)
        await run.checkpoint({marker: 7})
        await run.send("news", marker)
        await run.plan([marker])
        await run.decide(marker, marker, abandoned=[marker])
        await run.constrain(f"not {marker}")
        draft = await run.keep("draft", marker, kind="candidate", depends_on=[state, f"parameters.{marker}"])
        await run.verify("lint", True, of=draft)
        await run.propose(marker, parameters={"city": marker})
        asking = world.spawn(run.ask(marker, options=[marker, "no"]))
        [question] = await until(lambda: _questions(owner, id))
        await owner.answer(id, question, marker)
        await asking
        request = (await refusal(run.perform(publish(marker), key="publish", wait=0))).awaits
        await admin.reject(id, request, reason=marker)
    assert (await owner.undo(id, keys=["undone"], reason=marker)).finished
    await until(lambda: _cleaned_up(owner, id))
    await drain()
    await owner.pause(id, reason=marker)
    await owner.resume(id, reason=marker)
    await owner.amend(id, expected_version=1, parameters={"car": marker}, reason=marker)
    await owner.submit(greet(marker), id, version=2)
    async with agent.run(id, version=2) as run:
        await run.perform(pay(marker), key="later")
    tools = await world.http("worker")
    opened = await tools.post(f"/intents/{quote(id, safe='')}/runs", json={"version": 2})
    path = f"/intents/{quote(id, safe='')}/runs/{opened.json()['run']}"
    call = {"name": "note", "arguments": {"text": marker}}
    admitted = (await tools.post(f"{path}/calls", json=call)).json()["operation"]
    failed = {"outcome": "raised", "error": {"message": marker}}
    await tools.post(
        f"{path}/calls/report", json={name: admitted[name] for name in ("key", "ticket")} | failed
    )
    await owner.cancel(id, scope="a", reason=marker)
    await owner.cancel(id, reason=marker)
    assert (await tools.post(f"{path}/calls", json=call)).is_error
    await tools.post(f"{path}/close", json={"ending": "stopped"})
    with contextlib.suppress(rescind.Revoked):
        await agent.run(id, version=2).__aenter__()
    return api, made.request


async def _questions(owner, id):
    return [request for request in await owner.inbox(id) if isinstance(request, rescind.Question)]


async def _cleaned_up(owner, id):
    return any(op.effect == "unlock" and op.state == "committed" for op in await owner.operations(id))


async def everything_read(client, id):
    """By name, as JSON."""
    found = {
        name: await getattr(client, name)(id, **({"dry_run": True} if name == "undo" else {}))
        for name in READS.split()
    }
    found["export"] = [line async for line in client.export(id)]
    found["inbox"] = await client.inbox(id, states=list(rescind.RequestState))
    found["feed"] = await client.events(cursor="oldest", limit=500)
    found["search"] = [op for op in await client.search_operations() if op.intent == id]
    for number in range(1, found["get"].version):
        found[f"version {number}"] = await client.get(id, version=number)
    for op in found["operations"]:
        found[f"operation {op.key}"] = await client.operation(id, op.key)
        found[f"explain {op.key}"] = await client.explain(id, op.key)
    for task in found["tasks"]:
        found[f"task {task.id}"] = await client.task(id, task.id)
    for artifact in found["artifacts"]:
        found[f"artifact {artifact.id}"] = await client.artifact(id, artifact.id)
    return json.loads(msgspec.json.encode(found))


async def reads_with(client, id, marker):
    return [
        name for name, answer in (await everything_read(client, id)).items() if marker in json.dumps(answer)
    ]


def keys_with(deployment, marker):
    """Of every type, in every node."""
    found = []
    for db in deployment.clients():
        db = redis.Redis(
            connection_pool=redis.ConnectionPool(**db.get_connection_kwargs() | {"decode_responses": False})
        )
        with db:
            keys = list(db.scan_iter(count=10_000))
            kinds, contents = db.pipeline(transaction=False), db.pipeline(transaction=False)
            for key in keys:
                kinds.type(key)
            for key, kind in zip(keys, kinds.execute(), strict=True):
                command, *rest = _READ[kind]
                contents.execute_command(command, key, *rest)
            found += [
                k.decode() for k, v in zip(keys, contents.execute(), strict=True) if marker in repr((k, v))
            ]
            db.connection_pool.disconnect()
    return found


_READ = {
    b"none": ["EXISTS"],
    b"string": ["GET"],
    b"hash": ["HGETALL"],
    b"list": ["LRANGE", 0, -1],
    b"set": ["SMEMBERS"],
    b"zset": ["ZRANGE", 0, -1],
    b"stream": ["XRANGE", "-", "+"],
}
