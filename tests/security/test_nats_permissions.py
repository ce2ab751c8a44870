"""What each NATS user can say and hear, on a server configured from `rescind token permissions`."""

import asyncio
import json
import os
import subprocess
from contextlib import asynccontextmanager

import nats
import pytest

import rescind
from rescind._shared.nats_connection import round_trip
from rescind_controlplane.devtools.local.launch import RESCIND, temporary_stack
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats, Redis
from rescind_controlplane.transports.nats import permissions
from rescind_fence import subjects
from tests.support.harness import PATIENCE


@asynccontextmanager
async def watched(url):
    """A connection, and the subjects that the server has refused it."""
    refused = []

    async def note(error):
        assert "permissions violation" in str(error)
        refused.append(str(error).split('"')[1])

    async with await nats.connect(url, error_cb=note) as bus:
        yield bus, refused


async def test_the_local_stacks_worker_is_confined_to_its_own_subjects_and_tenant():
    with temporary_stack() as stack:
        worker, admin = stack.profiles["worker"], stack.profiles["admin"]
        unsayable = [
            subjects.events("default", "o"),
            subjects.group_events("default"),
            subjects.work("default", "job"),
            subjects.journal(0),
            subjects.waiting_cancels(0),
            f"{subjects.inboxes_of('owner')}.x",
            f"{subjects.inboxes_of('worker')}.x",
            "$JS.API.STREAM.INFO.RESCIND",
            "$JS.API.STREAM.MSG.GET.RESCIND",
            "_INBOX.x",
        ]
        unhearable = [
            subjects.CALLS,
            f"{subjects.FINDINGS}.>",
            *(f"{subjects.inboxes_of(user)}.>" for user in ("admin", "owner", "reviewer")),
            f"{subjects.INBOXES}.*.>",
            subjects.events("other", "o"),
            f"{subjects.events_of('other')}.>",
            f"{subjects.EVENTS}.*.groups",
            f"{subjects.EVENTS}.>",
            f"{subjects.JOURNAL}.>",
            "$JS.>",
            "_INBOX.>",
            "rescind.>",
            ">",
        ]
        async with watched(worker.url) as (bus, refused), rescind.connect(admin.url, admin.token) as root:
            for subject in unsayable:
                await bus.publish(subject, b"")
            for subject in unhearable:
                await bus.subscribe(subject)
            await bus.subscribe(subjects.CALLS, subjects.CALLS_QUEUE)
            own = await bus.subscribe(subjects.events("default", "o"))
            await round_trip(bus)
            assert refused == [subject.lower() for subject in (*unsayable, *unhearable, subjects.CALLS)]

            # Nor will the control plane publish an event for it, in the guise of an answer.
            await bus.publish(subjects.CALLS, b"{}", subjects.events("default", "o"))
            await round_trip(bus)
            await root.create("Pay", id="o")
            await root.cancel("o")
            assert json.loads((await own.next_msg(PATIENCE)).data)["event"]["intent"] == "o"

            foreign, _ = await root.create_token("bot", "worker", tenant="other")
        with pytest.raises(
            rescind.Forbidden, match=r"'worker' lacks a permission.*rescind\.events.*token perm"
        ):
            await rescind.connect(worker.url, foreign).__aenter__()


def printed(*arguments):
    return subprocess.run([*RESCIND, "token", "permissions", *arguments], capture_output=True, text=True)


def configure(server, **users):
    server.child.stop()
    listed = [{"user": u, "password": server._passwords[u], "permissions": p} for u, p in users.items()]
    server.settings["authorization"] = {"users": listed}
    server.start()


async def test_the_printed_permissions_are_enough_and_a_missing_one_is_named(own, worlds):
    workers = json.loads(printed("--user", "workers", "--tenant", "a.b *").stdout)
    control = json.loads(printed("--control-plane").stdout)
    people = permissions.of_client("people", None)
    configure(own.nats, controlplane=control, people=people, workers=workers)
    await asyncio.to_thread(own.start_plane, "--partitions", "1")
    world = await worlds(own)
    owner, worker = [await world.connect(role, tenant="a.b *") for role in ("owner", "worker")]
    intent = (await owner.create("Pay")).id
    _, stopped = await world.idle_run(worker, intent)
    assert not (await owner.cancel(intent)).unjournalled
    assert (await stopped).kind == "cancelled"
    with pytest.raises(rescind.Forbidden, match="lacks a permission"):
        await world.connect("worker")
    assert "--tenant or --all-tenants" in printed("--user", "workers").stderr


@pytest.mark.parametrize(("verb", "missing"), [("publish", "$js.api"), ("subscribe", "_inbox")])
def test_a_control_plane_that_may_not_use_the_journal_says_so(tmp_path, verb, missing):
    with Nats(tmp_path, {CONTROL_PLANE_USER: "x"}) as server, Redis(tmp_path / "redis", "x") as redis:
        configure(server, controlplane=permissions.CONTROL_PLANE | {verb: ["rescind.>"]})
        env = os.environ | {
            "RESCIND_REDIS_URL": redis.url,
            "RESCIND_NATS_URL": server.url(CONTROL_PLANE_USER),
        }
        ended = subprocess.run([*RESCIND, "serve"], env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 5
    assert missing in ended.stderr.partition("lacks a permission")[2]


async def test_a_user_that_may_not_hear_its_answers_is_told_at_once(tmp_path):
    with Nats(tmp_path, {"bot": "x"}) as server:
        configure(server, bot=permissions.of_client("another", None))
        with pytest.raises(rescind.Forbidden, match=r"lacks a permission.*rescind\.inbox"):
            await rescind.connect(server.url("bot"), "rsc_x").__aenter__()
