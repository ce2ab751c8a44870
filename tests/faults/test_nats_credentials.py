"""Each way of signing in to NATS, for every connection that Rescind makes."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest

import rescind
from rescind import TaskCall
from rescind._shared import discovery
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.devtools.local.servers import HOST, Nats, free_port
from tests.faults.test_doctor import doctor
from tests.support.harness import PATIENCE, endings, until
from tests.support.nats_accounts import JwtNats, Key, NkeyNats
from tests.support.task_worker import notes

ODD = "p@ss, w/rd?#%41:é"


class OddPasswords(Nats):
    def __init__(self, folder, users):
        super().__init__(folder, dict.fromkeys(users, ODD))

    def url(self, user, port=None):
        return f"nats://{user}:{quote(ODD, safe='')}@{HOST}:{self.port}"


@asynccontextmanager
async def connected(url):
    running = asyncio.create_task((bus := NatsConnection(url)).run())
    try:
        await bus.wait_connected(PATIENCE)
        yield bus
    finally:
        running.cancel()
        await asyncio.wait([running])


@pytest.mark.parametrize("kind", [JwtNats, NkeyNats, OddPasswords])
async def test_the_server_the_doctor_a_worker_and_its_isolated_task_sign_in(deploy, worlds, tmp_path, kind):
    own = deploy(bus=kind)
    own.start_plane("--partitions", "2")
    world = await worlds(own)
    intent = await world.intent()
    await world.crew()
    task = await world.owner.submit(TaskCall("apart", {"folder": str(tmp_path)}), intent, version=1)
    await until(lambda: notes(tmp_path, "waiting"))
    assert not (await world.owner.cancel(intent)).unjournalled
    await world.task_when(intent, task, "cancelled")
    assert "a gate answers" in await asyncio.to_thread(doctor, own, exits=0)


async def test_a_blocked_worker_that_has_changed_folder_keeps_its_lease(deploy, worlds, monkeypatch):
    own = deploy(bus=JwtNats)
    own.start_plane("--partitions", "1")
    world, worker = await worlds(own), rescind.Worker(lease=3, timeout=20)

    @worker.task
    async def scan(run):
        os.chdir("/")
        time.sleep(6)  # noqa: ASYNC251
        await run.check()

    monkeypatch.chdir(own.nats.folder)
    intent, token = await world.intent(), (await world.profile("worker")).token
    async with worker.serve(f"nats://{HOST}:{own.nats.port}?creds=workers.creds", token):
        task = await world.owner.submit(scan(), intent, version=1)
        assert endings(await world.task_when(intent, task, "succeeded")) == ["finished"]


async def test_a_jwt_may_be_apart_from_its_seed_or_need_none_and_the_url_may_name_the_user(tmp_path):
    with JwtNats(tmp_path / "nats", []) as nats:
        key, plain = Key(), f"nats://{HOST}:{nats.port}"
        files = {
            "a, b.jwt": nats.jwt("ana", key),
            "seed": key.seed,
            "bearer": nats.jwt("bo", key, bearer=True),
        }
        for name, text in files.items():
            (tmp_path / name).write_text(f"{text}\r\n")
        jwt, seed, bearer = (f"creds={quote(str(tmp_path / name))}" for name in files)
        for url, user in (
            (f"{plain}?{jwt}&{seed}", "ana"),
            (f"{plain},{plain}?{bearer}", "bo"),
            (f"nats://c%40y@{HOST}:{nats.port}?{bearer}", "c@y"),
        ):
            async with connected(discovery.find(url, "token").url) as bus:
                assert bus.user == user


async def test_a_jwt_that_is_renewed_in_its_file_is_used_when_the_old_one_ends(tmp_path):
    with JwtNats(tmp_path / "nats", []) as nats:
        nats.write_creds("ana", exp=int(time.time()) + 5)
        async with connected(nats.url("ana")) as bus:
            await until(lambda: "whose JWT has expired" in str(bus.unreachable()))
            assert not bus.connected
            nats.write_creds("ana")
            await until(lambda: bus.connected)


async def test_a_token_is_decoded_and_never_shown(tmp_path):
    nats = Nats(tmp_path, {})
    nats.settings["authorization"] = {"token": "s3cret/token"}
    with nats:
        async with connected(f"nats://s3cret%2Ftoken@{HOST}:{nats.port}"):
            pass
        with pytest.raises(rescind.Forbidden, match="refused the token in the URL") as refused:
            await rescind.connect(f"nats://s3cret@{HOST}:{nats.port}", "token").__aenter__()
        assert "s3cret" not in str(refused.value)


@pytest.mark.parametrize("form", ["nats://ana:pw@{down},nats://{up}", "nats://{up},nats://ana:pw@{down}"])
async def test_a_password_that_is_given_once_is_for_every_server(tmp_path, form):
    with Nats(tmp_path, {"ana": "pw"}) as nats:
        async with connected(form.format(down=f"{HOST}:{free_port()}", up=f"{HOST}:{nats.port}")) as bus:
            assert bus.user == "ana"


async def test_what_is_wrong_with_credentials_is_named_and_no_secret_is(tmp_path):
    with JwtNats(tmp_path / "nats", ["ana"]) as nats:
        nats.write_creds("late", exp=int(time.time()) - 30)
        key, plain = Key(), f"nats://{HOST}:{nats.port}"
        files = {"empty": "", "stranger": key.seed, "cut": "eyJh.eyJzdW.c2ln", "other": nats.jwt("x", Key())}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        at = f"{plain}?creds={tmp_path}"
        for url, error, cause in (
            (plain, rescind.Forbidden, "refused a URL with no user and password"),
            (nats.url("late"), rescind.Forbidden, r"late\.creds, whose JWT has expired"),
            (f"{at}/stranger", rescind.Forbidden, "refused the credentials in .*stranger"),
            (f"{at}/missing", rescind.Invalid, "cannot be read.*missing"),
            (f"{at}/empty", rescind.Invalid, "no JWT in .*empty"),
            (f"{at}/cut", rescind.Invalid, "cut is damaged"),
            (f"{at}/other&creds={tmp_path}/stranger", rescind.Invalid, "not that of the JWT's user"),
            (f"{plain}?creds={key.seed}", rescind.Invalid, "name of a file"),
            (f"{plain}?seed={key.seed}", rescind.Invalid, "only option"),
            (nats.url("ana").replace("//", "//ana:pw@", 1), rescind.Invalid, "both a password"),
            (f"nats://ana:a/{key.seed}@{HOST}:{nats.port}", rescind.Invalid, "percent-encode"),
        ):
            with pytest.raises(error, match=cause) as raised:
                await rescind.connect(url, "token", timeout=PATIENCE).__aenter__()
            assert key.seed not in str(raised.value)
