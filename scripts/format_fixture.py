"""Stores a small deployment's data, and its public answers, for later releases to be tested against.

Usage: python -m scripts.format_fixture tests/formats/fixtures/format-N. A stored fixture is never made again.
"""

import asyncio
import base64
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import nats
import redis

import rescind
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal.stream import NAME
from rescind_fence import subjects
from rescind_fence.actions import deferred_cancels
from rescind_fence.model.intents import Change
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from rescind_fence.transactions.context import RequestContext
from rescind_reconciler.jobs.retention import Retention, retire
from scripts import story
from tests.support.harness import Deployment, World, until

PARTITIONS = 2
TENANT = "acme: {north}"
# Apart, so that making its cancel changes none of the stored answers.
WAITING_TENANT, WAITING = "south", "cancelled in the dark"


async def answers(admin, ids):
    """All that can be read, but for what depends on the time of reading."""
    found = {}

    async def ask(name, reading):
        try:
            found[name] = msgspec.json.decode(msgspec.json.encode(await reading))
        except rescind.NotFound as error:
            found[name] = {"error": error.code}

    for id in ids:
        for call in ("get", "history", "receipt", "operations", "tasks", "artifacts", "ledgers", "kept"):
            await ask(f"{call} {id}", getattr(admin, call)(id))
        await ask(f"budget {id}", admin.budget(id))
        await ask(f"first-version {id}", admin.get(id, 1))
        await ask(f"inbox {id}", admin.inbox(id, states=list(rescind.RequestState)))
        for operation in found[f"operations {id}"].get("items", ()):
            await ask(f"operation {id} {operation['key']}", admin.operation(id, operation["key"]))
    for call in ("list", "search_operations", "policy", "holds", "limits", "list_tokens"):
        await ask(call, getattr(admin, call)())
    await ask("group", admin.group(story.GROUP))
    await ask("group_receipt", admin.group_receipt(story.GROUP))
    await ask("cancel old", admin.cancel("old"))
    return found


def snapshot(url):
    """Every key as JSON, which any server can be given. Leases and locks are left out."""
    keys = {}
    with closing(redis.Redis.from_url(url, decode_responses=True, encoding_errors="surrogateescape")) as db:
        readers = {
            "string": db.get,
            "hash": db.hgetall,
            "list": lambda key: db.lrange(key, 0, -1),
            "zset": lambda key: dict(db.zrange(key, 0, -1, withscores=True, score_cast_func=_whole)),
            "stream": lambda key: dict(db.xrange(key)),
        }
        for key in sorted(db.scan_iter()):
            lifetime, kind = db.pttl(key), db.type(key)
            lasting = lifetime == -1 or (lifetime > 0 and key.split(":")[2] == "answer")
            # On a live store, a key may go between any two of these calls.
            if lasting and kind != "none" and (value := readers[kind](key)) is not None:
                keys[key] = {"type": kind, "lifetime": lifetime, "value": value}
    return keys


def _whole(score):
    return int(float(score))


def load_snapshot(url, keys):
    with closing(redis.Redis.from_url(url, encoding_errors="surrogateescape")) as db:
        writers = {
            "string": db.set,
            "hash": lambda key, value: db.hset(key, mapping=value),
            "list": lambda key, value: db.rpush(key, *value),
            "zset": db.zadd,
            "stream": lambda key, value: [db.xadd(key, fields, id) for id, fields in value.items()],
        }
        for key, stored in keys.items():
            writers[stored["type"]](key, stored["value"])
            if stored["lifetime"] > 0:
                db.pexpire(key, stored["lifetime"])


async def journal(url):
    async with await nats.connect(url) as bus:
        js = bus.jetstream()
        last = (await js.stream_info(NAME)).state.last_seq
        messages = [await js.get_msg(NAME, place) for place in range(1, last + 1)]
    return [[message.subject, base64.b64encode(message.data).decode()] for message in messages]


async def load_journal(url, messages):
    async with await nats.connect(url) as bus:
        js = bus.jetstream()
        await js.add_stream(name=NAME, subjects=[f"{subjects.JOURNAL}.>"])
        for subject, data in messages:
            await js.publish(subject, base64.b64decode(data))


async def retired_tokens(root):
    """One that has been rotated and one that has been revoked, neither of which may work again."""
    rotated, old = await root.create_token("rotated", "viewer", tenant=TENANT)
    await root.rotate_token(old.id, grace=0)
    revoked, old = await root.create_token("revoked", "viewer", tenant=TENANT)
    await root.revoke_token(old.id)
    return [rotated, revoked]


async def leave_a_cancel_waiting(deployment, store):
    """As a replica would that acknowledged it during a change of primary, and was then upgraded."""
    partition = store.intent(WAITING_TENANT, WAITING).partition
    deployment.db.hdel(partition.continuity, "primary")
    origin = RequestContext(Principal("", WAITING_TENANT, "ana", Role.OWNER), "0" * 24, 0, "0" * 32)
    kept = await deferred_cancels.keep(store, origin, Cancel(Change(WAITING, reason="it waited")))
    async with await nats.connect(deployment.nats.url(CONTROL_PLANE_USER)) as bus:
        await bus.jetstream().publish(subjects.waiting_cancels(partition.number), kept.text.encode())


async def make(deployment):
    plane = deployment.start_plane("--partitions", str(PARTITIONS))
    async with World(deployment) as world, open_store(deployment.redis.url, watched=True) as store:
        world.tenant = TENANT
        await world.start()
        await story.eventful(world, "old")
        await story.eventful(world, "ended")
        await world.owner.cancel_group(story.GROUP, reason="the launch is off")
        await until(lambda: retire(store, store.intent(TENANT, "old"), Retention(0, None)))
        ids = ["old", "ended", *await story.unfinished(world)]
        retired = await retired_tokens(world.root)
        await (await world.connect("owner", tenant=WAITING_TENANT)).create("Go on", id=WAITING)

        def only_waits_are_left():
            jobs = (job for p in store.partitions for job in deployment.db.zrange(p.jobs, 0, -1))
            return all(job.startswith(("lease", "timer", "aftermath\0" + TENANT + "\0owed")) for job in jobs)

        await until(only_waits_are_left)
        # With no reconciler from here on, nothing moves, and an event stays in the outbox.
        plane.kill()
        plane = deployment.start_plane("--role", "gate")
        ids.append(await world.intent("Be announced", id="unannounced"))
        profile = await world.profile("admin", actor="keeper")
        async with rescind.connect(profile.url, profile.token) as admin:
            expected = {"token": profile.token, "intents": ids, "answers": await answers(admin, ids)}
        await world.journalled()
    plane.kill()
    async with open_store(deployment.redis.url, watched=True) as store:
        await leave_a_cancel_waiting(deployment, store)
    return {
        "expected": expected | {"retired": retired},
        "redis": snapshot(deployment.redis.url),
        "journal": await journal(deployment.nats.url(CONTROL_PLANE_USER)),
    }


def store(make, usage):
    if len(sys.argv) != 2:
        sys.exit(usage)
    if (folder := Path(sys.argv[1])).exists():
        sys.exit(f"{folder} exists, and a stored fixture is never made again")
    with tempfile.TemporaryDirectory() as scratch, Deployment(Path(scratch)) as deployment:
        files = asyncio.run(make(deployment.start_servers()))
    folder.mkdir(parents=True)
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")


if __name__ == "__main__":
    store(make, __doc__)
