"""The probes and metrics of `rescind worker`, and the count of queued tasks behind them."""

import asyncio
import os
import subprocess

import httpx

import rescind
from rescind import TaskCall
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import free_port
from rescind_fence.model.tasks import CountQueued
from rescind_fence.model.tokens import CreateToken, digest, new_token
from tests.support.harness import PATIENCE, until

MODULE = """
import asyncio, pathlib, rescind
worker = rescind.Worker(concurrency=1)

async def until_let_go():
    pathlib.Path("began").touch()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.02)

@worker.task
async def job(run):
    await run.step("wait", until_let_go)
"""


async def test_each_probe_answers_its_own_question(own, worlds, tmp_path):
    own.start_plane()
    world, token, address = await worlds(own), new_token(), f"127.0.0.1:{free_port()}"
    (tmp_path / "jobs.py").write_text(MODULE)
    env = os.environ | {"RESCIND_URL": own.nats_url("workers"), "RESCIND_TOKEN": token}
    flags = ["--http", address, "--connect-within", "600", "--stop-window", "600"]
    command = [*RESCIND, "worker", "jobs:worker", *flags]
    child = world.enter_context(Child(command, env=env, cwd=tmp_path, stderr=subprocess.PIPE))
    http = await world.enter_async_context(
        httpx.AsyncClient(base_url=f"http://{address}", trust_env=False, timeout=PATIENCE)
    )

    async def passing(*names):
        probes = "healthz", "startupz", "readyz"
        return tuple([name for name in probes if (await http.get(f"/{name}")).is_success]) == names

    async def gauges(**wanted):
        lines = [line.split() for line in (await http.get("/metrics")).text.splitlines() if line[0] != "#"]
        return {name.removeprefix("rescind_worker_tasks_"): int(value) for name, value in lines} == wanted

    assert b"the token is not known" in await asyncio.to_thread(child.process.stderr.readline)
    assert await passing("healthz")
    await world.root._call(CreateToken(digest(token), "jobs", rescind.Role.WORKER, world.tenant))
    await until(lambda: passing("healthz", "startupz", "readyz"))

    await world.owner.submit_many([TaskCall("job", {})] * 4, await world.intent(), version=1)
    await until(lambda: gauges(running=1, queued=3))
    await until((tmp_path / "began").exists)

    own.nats.child.kill()
    await until(lambda: passing("healthz", "startupz"))
    assert await gauges(running=1)
    await asyncio.to_thread(own.nats.start)
    await until(lambda: passing("healthz", "startupz", "readyz"))

    child.process.terminate()
    await until(lambda: passing("healthz", "startupz"))
    (tmp_path / "go").touch()
    assert await asyncio.to_thread(child.process.wait, PATIENCE) == 0


async def test_a_worker_that_is_never_let_in_gives_up_with_the_reason(cli, tmp_path):
    (tmp_path / "jobs.py").write_text(MODULE)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    arguments = "worker", "jobs:worker", "--connect-within", "1", "--http", "127.0.0.1:0"
    assert "not known here" in await cli(*arguments, exits=5, RESCIND_TOKEN=new_token(), PYTHONPATH=path)


async def test_the_count_is_of_what_more_workers_could_start(world):
    owner, worker = world.owner, await world.connect()

    async def queue(count, name="job", delay=0, **options):
        intent = await world.intent(**options)
        await owner.submit_many([TaskCall(name, {})] * count, intent, version=1, delay=delay)
        return intent

    await queue(1)
    await queue(2, needs=["gpu"])
    await queue(4, "other")
    await queue(8, delay=3600)
    await owner.pause(await queue(16))
    await owner.cancel(await queue(32))
    assert await worker._call(CountQueued(["job"])) == 1
    assert await worker._call(CountQueued(["job", "other"], ("gpu",))) == 7
    await owner.hold(label="gpu")
    assert await worker._call(CountQueued(["job"], ("gpu",))) == 0

    # More lines than are looked into.
    await asyncio.gather(*(queue(1, "wide") for _ in range(100)))
    assert await worker._call(CountQueued(["wide"])) == 100
