"""The examples in examples/runners, each in a real worker process, judged by a bank that takes repeats."""

import asyncio
import json
import os
import secrets
import sys

import celery
import psutil
import pytest
import redis
from temporalio.client import Client, WorkflowFailureError

import rescind
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import Redis
from tests.support.harness import PATIENCE, perform, until
from tests.support.paths import ROOT
from tests.support.temporal_server import temporal_server

EXAMPLES = ROOT / "examples/runners"


class Runner:
    def __init__(self, world, folder, fixture):
        self.world, self.folder, self.fixture = world, folder, fixture

    async def start(self, **settings):
        self.proxy = await self.world.proxy()
        profile = await self.world.profile("worker", via=self.proxy)
        ours = {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token, "SHOP": str(self.folder)}
        self.env = os.environ | ours | settings | await self.serve()
        self.start_worker()

    def start_worker(self):
        self.worker = Child([sys.executable, *self.arguments], env=self.env, cwd=EXAMPLES)
        self.world.callback(self.worker.kill)

    def answer(self, order, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / f"{order}.answer")

    @property
    def charges(self):
        return path.read_text().split() if (path := self.folder / "charges").exists() else []

    async def refusals(self, intent):
        """Each is an attempt that began after a stop."""
        return len(await self.world.events(intent, "run_refused"))


class Celery(Runner):
    arguments = ("-m", "celery", "--app", "celery_task", "worker", "--concurrency", "1", "--without-mingle")

    async def serve(self):
        self.url = self.world.enter_context(Redis(self.folder / "broker", secrets.token_hex(8))).url
        return {"CELERY_BROKER_URL": self.url, "CELERY_RESULT_BACKEND": self.url}

    async def submit(self, *arguments):
        with celery.Celery(broker=self.url, set_as_current=False) as app:
            return app.send_task("checkout", arguments).id

    async def ending(self, job):
        def ended():
            kept = json.loads(results.get(f"celery-task-meta-{job}") or "{}")
            return kept if kept.get("status") in ("SUCCESS", "FAILURE") else None

        with redis.Redis.from_url(self.url) as results:
            kept = await until(ended)
        return (
            kept["result"] if kept["status"] == "SUCCESS" else f"failed: {kept['result']['exc_message'][0]}"
        )

    def crash(self):
        """Kills the pool's process, which the worker replaces."""
        for child in psutil.Process(self.worker.process.pid).children():
            if "celery" in " ".join(child.cmdline()) and child.name() != "sh":
                child.kill()


class Temporal(Runner):
    arguments = ("temporal_activity.py",)

    async def serve(self):
        address = self.fixture("temporal")
        self.client = await Client.connect(address)
        return {"TEMPORAL_ADDRESS": address}

    async def submit(self, *arguments):
        return await self.client.start_workflow(
            "Checkout", args=arguments, id=secrets.token_hex(4), task_queue="shop"
        )

    async def ending(self, job):
        try:
            return await asyncio.wait_for(job.result(), PATIENCE)
        except WorkflowFailureError as failure:
            return f"failed: {failure.cause.cause.message}"

    def crash(self):
        self.worker.kill()
        self.start_worker()


@pytest.fixture(scope="module")
def temporal():
    with temporal_server() as address:
        yield address


@pytest.fixture(params=[Celery, Temporal])
async def runner(request, world, tmp_path, monkeypatch):
    # Celery lets these outrank its arguments, and they could name the developer's own broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        monkeypatch.delenv(name)
    return request.param(world, tmp_path, request.getfixturevalue)


async def test_neither_a_redelivery_nor_a_retry_charges_again(world, runner):
    await runner.start()
    intent = await world.intent()
    job = await runner.submit(intent, 1, "881")
    await world.reaches(intent, "charge-881", "committed")

    runner.crash()
    runner.answer("881", "busy")

    async def redelivered_and_retried():
        return len(await world.events(intent, "replayed")) >= 2

    await until(redelivered_and_retried)
    runner.answer("881", "shipped")
    assert (await runner.ending(job), runner.charges) == ("shipped", ["881"])


async def test_a_stale_version_a_cancel_or_a_lasting_refusal_ends_the_work_without_a_retry(world, runner):
    await runner.start()
    intent = await world.intent()
    await world.owner.supersede(intent, "Send order 882 instead", expected_version=1)
    ending = await runner.ending(await runner.submit(intent, 1, "881"))
    assert ending.startswith("failed")
    assert "superseded" in ending
    assert (await runner.refusals(intent), runner.charges) == (1, [])

    job = await runner.submit(intent, 2, "882")
    await world.reaches(intent, "charge-882", "committed")
    await world.owner.cancel(intent, reason="ordered by mistake")
    ending = await runner.ending(job)
    assert ending.startswith("failed")
    assert "ordered by mistake" in ending
    assert (await runner.refusals(intent), runner.charges) == (1, ["882"])

    @rescind.effect
    def charge(op: rescind.Operation, order: str) -> None:
        pass

    intent = await world.intent()
    await perform(await world.connect(), intent, charge("another"), "charge-883")
    assert "key_conflict" in await runner.ending(await runner.submit(intent, 1, "883"))
    assert "no-such-intent" in await runner.ending(await runner.submit("no-such-intent", 1, "884"))
    assert runner.charges == ["882"]


async def test_the_work_goes_on_after_a_hold_a_lost_lease_a_pause_and_a_block(world, runner):
    await runner.start(SHOP_LEASE="2")
    intent = await world.intent()
    admin = await world.connect("admin")
    await admin.hold(effect="charge")
    job = await runner.submit(intent, 1, "881")
    await until(lambda: world.events(intent, "run_ended"))
    await admin.release(effect="charge")
    await world.reaches(intent, "charge-881", "committed")

    async def count(kind, above=-1):
        return (found := len(await world.events(intent, kind))) > above and found

    ended = await count("run_ended")
    with runner.proxy.severed():
        await until(lambda: count("run_ended", ended))
    await until(lambda: world.events(intent, "replayed"))

    await world.owner.pause(intent)
    await until(lambda: world.events(intent, "run_refused"))
    await world.owner.resume(intent)

    with pytest.raises(rescind.Revoked):
        async with admin.run(intent, version=1) as run:
            await run.block("decision", "two addresses", needs="the right one")
    refused = await count("run_refused")
    await until(lambda: count("run_refused", refused))
    runner.answer("881", "shipped")
    await world.owner.resume(intent)
    assert (await runner.ending(job), runner.charges) == ("shipped", ["881"])
