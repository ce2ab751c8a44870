import asyncio
import gc
import json
import os
import secrets
import time

import psutil
import pytest

import rescind
from rescind_controlplane.devtools.demo.processes import Bank
from tests.support import forked
from tests.support.board import Board
from tests.support.harness import PATIENCE, STORE, Deployment, World
from tests.support.programs import program
from tests.support.shop import Hold

MARK = "RESCIND_TEST_PROCESS"


def marked(mark):
    """Processes that inherited a mark through their environment, whoever their parent is now."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        inherited = mark in (process.info["environ"] or {}).get(MARK, "")
        if inherited and process.pid != os.getpid() and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


def assert_all_end(mark):
    give_up = time.monotonic() + PATIENCE
    while left := marked(mark):
        assert time.monotonic() < give_up, f"left behind: {left}"
        time.sleep(0.05)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the frameworks allocate on import is never garbage, so the collector need not walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Tests with servers of their own go first. They are long, and need no shared one idling."""
    items.sort(key=lambda item: {"own", "deploy"}.isdisjoint(item.fixturenames))


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test can reach the developer's own stack, or leave a process behind."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RESCIND_URL", "RESCIND_TOKEN", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        patch.setenv("RESCIND_DATA", str(tmp_path_factory.mktemp("no-stack")))
        if name := {"latest": "redis-server", "valkey": "valkey-server"}.get(STORE):
            folder = tmp_path_factory.mktemp("store")
            (folder / "redis-server").symlink_to(program(name, name, latest=True))
            patch.setenv("PATH", str(folder), prepend=os.pathsep)
        patch.setenv(MARK, mark := secrets.token_hex(8))
        with forked.enabled():
            yield
        assert_all_end(mark)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    """Shared by the tests that break nothing but their own connections. Two replicas, as in production."""
    with Deployment(tmp_path_factory.mktemp("deployment")) as shared:
        shared.start_servers()
        # It idles through most of the suite, and an idle replica polls every partition.
        # One has a fresh interpreter, so that the two hash strings differently.
        planes = [shared.start_plane("--partitions", "4", fresh=fresh) for fresh in (True, False)]
        yield shared
        assert all(plane.alive for plane in planes)
        for db in shared.clients():
            keys = list(db.scan_iter(count=10_000))
            assert not [key for key in keys if not key.startswith("rescind:{")]
            assert not [
                key
                for key in keys
                if key.split(":")[2] in ("answer", "idempotency", "lease", "charge") and db.ttl(key) == -1
            ]


@pytest.fixture
def own(tmp_path):
    """Servers that a test may break, with no control plane until it starts one."""
    with Deployment(tmp_path) as private:
        yield private.start_servers()


@pytest.fixture
def deploy(tmp_path):
    """Like `own`, for a test that chooses its servers; see `Deployment.start_servers`."""
    with Deployment(tmp_path) as private:
        yield private.start_servers


@pytest.fixture
async def worlds():
    """Starts a world on a deployment. Fails a test that leaves a task running."""
    before = asyncio.all_tasks()
    started = []

    async def start(deployment):
        started.append(world := World(deployment))
        return await world.start()

    yield start
    for world in started:
        await world.aclose()
    if left := [task for task in asyncio.all_tasks() - before if "TestRunner" not in repr(task.get_coro())]:
        assert not (await asyncio.wait(left, timeout=5))[1]


@pytest.fixture
async def world(worlds, deployment):
    return await worlds(deployment)


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    with Bank(tmp_path_factory.mktemp("bank") / "bank.sqlite") as process:
        process.paid = lambda order: [payment.cents for payment in process.payments(order)]
        yield process


@pytest.fixture
def worker():
    return rescind.Worker(timeout=20)


@pytest.fixture
def hold(world):
    yield (held := Hold())
    held.release()


@pytest.fixture
async def cli(world):
    profile = await world.profile("admin", actor="ana")
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}

    async def run(*arguments, exits=0, **overrides):
        ended = await asyncio.to_thread(forked.run, arguments, env | overrides)
        assert ended.returncode == exits, ended.stderr
        assert "Traceback" not in ended.stderr
        output = ended.stdout or ended.stderr
        return json.loads(output) if "--json" in arguments else output

    run.env = env
    return run


@pytest.fixture
async def reviewer(world):
    return await world.connect("reviewer", actor="rui")


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path / "board.sqlite")
