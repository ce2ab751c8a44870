"""Real servers in real processes, and the few verbs that the tests are written in."""

import asyncio
import inspect
import os
import secrets
import shutil
import subprocess
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager

import httpx
import msgspec
import pytest
import redis

import rescind
from rescind._shared.discovery import Profile
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.devtools.demo.processes import DemoProcess
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.proxy import Proxy
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats, Redis
from rescind_controlplane.devtools.local.topologies import Cluster, NatsCluster
from rescind_controlplane.journal import register
from rescind_fence import subjects
from rescind_fence.model.tokens import new_token
from rescind_fence.records import groups
from rescind_fence.records.recovery import UNHEARD
from rescind_fence.store.store import open_store
from tests.support import forked
from tests.support.paths import ROOT

# Only ever reached by a test that is about to fail.
PATIENCE = 40
# What `make test-stores` runs on in place of the Redis that `rescind dev` would find.
STORE = os.environ.get("RESCIND_TEST_STORE", "")


class Deployment(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.root_token = new_token()
        # For every control plane.
        self.flags = []
        self._clients = {}

    def start_servers(self, store=None, bus=Nats, **settings):
        """`store` and `bus` are kinds of Redis and NATS, and `settings` are for the former."""
        if store is None and STORE == "cluster":
            store, self.flags = Cluster, ["--replicas", "0"]
        users = {user: secrets.token_hex(8) for user in (CONTROL_PLANE_USER, "people", "workers")}
        store, password = store or Redis, secrets.token_hex(8)
        self.redis = self.enter_context(store(self.folder / "redis", password, **settings))
        self.nats = self.enter_context(bus(self.folder / "nats", users))
        # Of several nodes, it is the first.
        self.db = self.client(self.redis if store is Redis else self.redis.nodes[0])
        return self

    @contextmanager
    def recording(self):
        """Gives a list that ends up with the commands that changed Redis, the journal's bookkeeping aside."""
        changing, found = ("HSET", "HDEL", "HINCRBY", "ZADD", "ZREM", "RPUSH", "XADD", "SET"), []
        with self.db.monitor() as monitor:
            yield found
            self.db.echo("that is all")
            while (words := monitor.next_command()["command"].split(maxsplit=2))[0] != "ECHO":
                if words[0].startswith(changing) and not words[1].endswith(
                    (":continuity", ":log", ":stamp", ":replicas", ":followers")
                ):
                    found.append(words[0])

    def client(self, node):
        if node not in self._clients:
            self._clients[node] = self.enter_context(redis.Redis.from_url(node.url, decode_responses=True))
        return self._clients[node]

    def clients(self):
        """One for each primary."""
        return [self.db] if isinstance(self.redis, Redis) else list(map(self.client, self.redis.primaries()))

    def writes(self):
        return sum(db.info("commandstats").get("cmdstat_hset", {}).get("calls", 0) for db in self.clients())

    def nats_url(self, user, port=None):
        return self.nats.url(user) if isinstance(self.nats, NatsCluster) else self.nats.url(user, port)

    def environment(self, nats_port=None):
        return os.environ | {
            "RESCIND_REDIS_URL": self.redis.url,
            "RESCIND_NATS_URL": self.nats_url(CONTROL_PLANE_USER, nats_port),
            "RESCIND_ROOT_TOKEN": self.root_token,
        }

    def back_up(self):
        self.db.save()
        return (self.redis.folder / "dump.rdb").read_bytes()

    def restore(self, backup):
        """As the manual says. With no backup, Redis comes back empty."""
        self.redis.child.kill()
        shutil.rmtree(self.redis.folder)
        if backup:
            (folder := self.redis.folder / "appendonlydir").mkdir(parents=True)
            (folder / "appendonly.aof.1.base.rdb").write_bytes(backup)
            (folder / "appendonly.aof.manifest").write_text("file appendonly.aof.1.base.rdb seq 1 type b\n")
        self.redis.start()

    def start_plane(self, *flags, nats_port=None, stderr=None, fresh=False):
        env = self.environment(nats_port)
        arguments = ["serve", "--grace", "0.1", "--http", "127.0.0.1:0", *self.flags, *flags]
        plane = self.enter_context(forked.start(arguments, env, stderr=stderr, fresh=fresh))
        greeting = plane.process.stdout.readline().decode()
        assert "serving" in greeting
        plane.http = self.http = greeting.split()[-1]
        return plane


class World(AsyncExitStack):
    """A tenant of its own on a deployment. Whatever is started through it ends with the test."""

    def __init__(self, deployment):
        super().__init__()
        self.deployment = deployment
        self.tenant = f"tenant {secrets.token_hex(4)}"

    async def start(self):
        url = self.deployment.nats.url("people")
        self.root = await self.enter_async_context(
            rescind.connect(url, self.deployment.root_token, timeout=20)
        )
        self.owner = await self.connect("owner", actor="ana")
        return self

    async def profile(
        self, role, *, actor=None, grants=None, via=None, tenant=None, worker_class=None, turns=False
    ):
        if grants is None:
            grants = [rescind.Grant()] if role in ("worker", "gateway") else []
        token, _ = await self.root.create_token(
            actor or role,
            role,
            grants=grants,
            tenant=tenant or self.tenant,
            worker_class=worker_class,
            turns=turns,
        )
        user = "workers" if role == "worker" else "people"
        return Profile(self.deployment.nats_url(user, via and via.port), token)

    async def connect(self, role="worker", *, actor=None, grants=None, via=None, tenant=None, **options):
        rights = {name: options.pop(name) for name in ("worker_class", "turns") if name in options}
        profile = await self.profile(role, actor=actor, grants=grants, via=via, tenant=tenant, **rights)
        options.setdefault("timeout", 20)
        return await self.enter_async_context(rescind.connect(profile.url, profile.token, **options))

    async def http(self, role="owner", **options):
        """A client of the HTTP API, whose paths start after /v1. Its `token` is there too."""
        token = (await self.profile(role, **options)).token
        client = httpx.AsyncClient(
            base_url=f"{self.deployment.http}/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=PATIENCE,
            trust_env=False,
            verify=False,  # Plain HTTP, and loading the certificates is slow.
        )
        client.token = token
        return await self.enter_async_context(client)

    async def proxy(self):
        return await self.enter_async_context(Proxy(self.deployment.nats.port))

    async def intent(self, objective="Pay 500", **options):
        return (await self.owner.create(objective, **options)).id

    async def agent(self, **job):
        """A worker in a process of its own; see `agent.py`."""
        arguments = ["-m", "tests.support.agent", msgspec.json.encode(job).decode()]
        return self.enter_context(DemoProcess(arguments, await self.profile("worker")))

    async def serve(self, worker, **options):
        """Runs a worker in this process. Returns what drains it."""
        profile, serving = await self.profile("worker", **options), AsyncExitStack()
        await serving.enter_async_context(worker.serve(profile.url, profile.token))
        self.push_async_callback(serving.aclose)
        return serving.aclose

    async def crew(self, **settings):
        """`rescind worker`, in a process of its own; see `crew.py`."""
        profile = await self.profile("worker")
        env = {
            "RESCIND_URL": profile.url,
            "RESCIND_TOKEN": profile.token,
            "CREW": msgspec.json.encode(settings).decode(),
        }
        command = [*RESCIND, "worker", "tests.support.task_worker:worker"]
        child = self.enter_context(Child(command, env=os.environ | env, cwd=ROOT, stdout=subprocess.PIPE))
        assert b"is running" in await asyncio.to_thread(child.process.stdout.readline)
        return child

    async def task_when(self, intent, task, condition):
        """`condition` is a state, or a function of the task."""

        async def matching():
            found = await self.owner.task(intent, task)
            return found if (condition(found) if callable(condition) else found.state == condition) else None

        return await until(matching)

    def spawn(self, work):
        task = asyncio.ensure_future(work)

        async def end():
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        self.push_async_callback(end)
        return task

    async def idle_run(self, client, intent, *, version=1, scope=""):
        """A run that does nothing until it is stopped. Returns it, and a task that gives its `Revoked`."""
        opened = asyncio.get_running_loop().create_future()

        async def body():
            try:
                async with client.run(intent, version=version, scope=scope) as run:
                    opened.set_result(run)
                    await asyncio.Event().wait()
            except rescind.Revoked as stop:
                return stop

        task = self.spawn(body())
        await asyncio.wait([opened, task], return_when=asyncio.FIRST_COMPLETED)
        assert opened.done(), task.result()
        return opened.result(), task

    async def journalled(self):
        async def level():
            return not any(p.unjournalled for p in await self.root.partitions())

        await until(level)

    async def walked(self, group):
        """Once the reconciler has been through a stopped group's members. No receipt waits for that."""
        async with open_store(self.deployment.redis.url, watched=True) as store:

            async def done():
                found = [await store.read(p, groups.walked(p, self.tenant, group)) for p in store.partitions]
                return all(generation and not entry for generation, entry in found)

            await until(done)

    async def reopened(self):
        """Once every partition has been compared with the journal, and admits work."""

        async def all_open():
            return all(p.verified and not p.closed for p in await self.root.partitions())

        await until(all_open)

    async def register(self):
        bus = NatsConnection(self.deployment.nats.url(CONTROL_PLANE_USER))
        connection = self.spawn(bus.run())
        try:
            await bus.wait_connected(PATIENCE)
            return register.parse((await register.read(bus))[1])
        finally:
            connection.cancel()

    async def accounted_for(self, replicas):
        """Once the register has so many replicas of the control plane, and a stamp from each partition."""

        async def complete():
            found = await self.register()
            return len(found.members) == replicas and all(p.stamped for p in found.partitions.values())

        await until(complete)

    async def no_stop_was_unjournalled(self):
        """The ruling that it takes when Redis has gone back, and a replica is not there to say."""

        async def decided():
            found = await self.root.partitions()
            return all(p.needs_admin or (p.verified and not p.closed) for p in found) and found

        if any(p.closed == UNHEARD for p in await until(decided)):
            await self.root.recover("nothing_lost", reason="NATS was there throughout")

    async def events(self, intent, *kinds):
        return [event for event in await self.owner.history(intent) if event.kind in kinds]

    async def reaches(self, intent, key, state):
        async def arrived():
            return next(
                (op for op in await self.owner.operations(intent) if (op.key, op.state) == (key, state)), None
            )

        return await until(arrived)

    async def policy(self, text):
        return await (await self.connect("admin")).apply_policy(text)

    async def request(self, intent):
        """The newest that is open, once there is one."""
        return (await until(lambda: self.owner.inbox(intent)))[0]

    async def parked(self, intent, task):
        return await self.task_when(
            intent, task, lambda t: t.state == "queued" and endings(t)[-1:] == ["waited"]
        )

    async def receipt_when(self, intent, condition):
        async def matching():
            receipt = await self.owner.receipt(intent)
            return receipt if condition(receipt) else None

        return await until(matching)

    async def status_becomes(self, intent, status):
        async def arrived():
            return (await self.owner.get(intent)).status == status

        await until(arrived)


async def until(condition):
    """Wait for a condition to hold, and return its value."""
    began = time.monotonic()
    async with asyncio.timeout(PATIENCE):
        while True:
            value = condition()
            if value := (await value if inspect.isawaitable(value) else value):
                return value
            # Asking costs the servers CPU, so it asks less often in a long wait.
            await asyncio.sleep(min(max((time.monotonic() - began) / 20, 0.02), 0.1))


async def perform(client, intent, call, key, *, version=1, scope="", **options):
    """One operation in a run of its own."""
    async with client.run(intent, version=version, scope=scope) as run:
        return await run.perform(call, key=key, **options)


async def refusal(performing):
    with pytest.raises(rescind.Refused) as refused:
        await performing
    return refused.value.decision


async def validities(client, intent):
    return {artifact.name: artifact.validity for artifact in await client.artifacts(intent)}


async def forever():
    await asyncio.Event().wait()


def endings(task):
    return [attempt.ending for attempt in task.attempts]


def attempts(operation):
    return [(attempt.state, attempt.evidence) for attempt in operation.attempts]


def states(receipt):
    return [(op.key, op.state, op.evidence) for op in receipt.operations]


def calls(method):
    return lambda message: (
        message.subject == subjects.CALLS and f'"method":"{method}"'.encode() in message.payload
    )


def answers(containing):
    return lambda message: (
        message.subject.startswith(subjects.INBOXES) and containing.encode() in message.payload
    )


def news(message):
    """Every way in which a worker can hear of a revocation, short of asking the gate."""
    return message.subject.startswith(subjects.EVENTS) or answers('"missed":[[')(message)
