"""What the chart and the Compose file would run, run as local processes."""

import asyncio
import base64
import json
import os
import re
import shlex
import subprocess
import tomllib
from contextlib import suppress

import pytest
import trustme

import rescind
from rescind_controlplane.devtools.local.servers import Nats, Redis, free_port
from rescind_controlplane.devtools.local.topologies import Cluster, Sentinels
from rescind_controlplane.transports.nats import permissions
from tests.deploy import shop
from tests.deploy.chart import PAYMENTS, ROOT, SHOP, render
from tests.deploy.node import Machine, Node, eventually
from tests.support.harness import until
from tests.support.nats_accounts import JwtNats
from tests.support.programs import program

USERS = dict.fromkeys(("controlplane", "root", "test"), "pw")
POLICY = "rules:\n  - {effect: pay, when: args.number < 0, then: deny}\n"


async def insist(call):
    while True:
        with suppress(rescind.Unavailable):
            return await call()


@pytest.mark.timeout(400)
async def test_the_release_passes_its_test_and_a_rolling_restart_under_load_loses_nothing(tmp_path):
    books = tmp_path / "books.sqlite"
    values = {
        "policy": POLICY,
        "partitions": 4,
        "reconciler": {"replicas": 1},
        "workers": {"shop": SHOP},
        "gateways": {"payments": PAYMENTS | {"replicas": 1, "env": [{"name": "BOOKS", "value": str(books)}]}},
    }

    def paid():
        with shop.books(books) as db:
            return sorted(number for (number,) in db.execute("select number from paid"))

    with Node(tmp_path, render(values)) as node:
        node.install()
        assert "passed" in node.finish(node.start("test"))
        secret = node.data("Secret", "rescind-credentials")
        url = f"nats://app:{secret['app-nats-password']}@127.0.0.1:{node.ports[4222]}"
        async with rescind.connect(url, secret["app-token"], timeout=20) as app:
            await app.create("Take orders", id="orders")
            await app.create("Take none", id="stopped")
            await app.submit(shop.order(10**6), "stopped", version=1, delay=3600)
            await app.cancel("stopped")
            submitted, enough = [], asyncio.Event()

            async def load():
                while not enough.is_set():
                    n = len(submitted)
                    await insist(lambda n=n: app.submit(shop.order(n), "orders", version=1, task_id=str(n)))
                    submitted.append(n)
                    await asyncio.sleep(0.05)

            loading = asyncio.create_task(load())
            try:
                await until(lambda: submitted and app.kept("orders", task="0"))
                for component in ("redis", "nats", "reconciler", "gate", "gateway-payments", "worker-shop"):
                    before = len(paid())
                    await until(lambda before=before: len(paid()) > before + 3)
                    await asyncio.to_thread(node.roll, component)
            finally:
                enough.set()
                await loading
            for n in submitted:
                await app.result("orders", str(n), wait=100)
            assert paid() == submitted
            assert (await app.get("stopped")).status == "cancelled"
            assert len((await app.task("orders", "0")).attempts) > 1
            receipt = await app.cancel("orders", wait=60)
            assert (receipt.certain, receipt.counts["committed"]) == (True, len(submitted))

            again = node.start("provision"), node.start("test")
            for pod in again:
                await asyncio.to_thread(node.finish, pod)
            assert ((policy := await app.policy()).version, policy.text) == (1, POLICY)

        for server in ("nats", "redis"):
            node.stop(*node.running.pop(server))
        for pod in (pod for replicas in node.running.values() for pod in replicas):
            eventually(lambda pod=pod: not node.probe(pod, "readiness"))
            eventually(lambda pod=pod: node.probe(pod, "liveness"))
            assert not [value for value in secret.values() if value in pod.log()]
            pod.kill()


def test_the_manuals_backup_can_be_restored(tmp_path):
    backup = re.search(
        r"kubectl exec rescind-redis-0 -- (.*) > ", (ROOT / "docs/deployment/operate.md").read_text()
    )
    steps = re.search(
        r"```sh\n(mkdir appendonlydir.*?)```", (ROOT / "docs/deployment/recovery.md").read_text(), re.S
    )
    with Node(tmp_path, render({})) as node:
        redis = node.ready(node.start("redis"))

        def run(command):
            command = command.replace("redis-cli", f"redis-cli -p {node.ports[6379]}")
            return subprocess.check_output(["sh", "-ec", command], env=redis.env, cwd=tmp_path, text=True)

        run(f"redis-cli set fence kept; {backup[1]} > backup.rdb; redis-cli del fence")
        node.stop(redis)
        run(f"rm -r redis-volume/*; mv backup.rdb redis-volume; cd redis-volume; {steps[1]}")
        node.ready(node.start("redis"))
        assert run("redis-cli get fence") == "kept\n"


def test_the_room_that_nats_has_for_the_journal_does_not_depend_on_what_is_free(tmp_path):
    with Node(tmp_path, render({"nats": {"storageGi": 2}, "journal": {"megabytes": 1400}})) as node:
        nats = node.ready(node.start("nats"))
        room = node.http.get(f"http://127.0.0.1:{nats.port['monitor']}/jsz").json()["config"]["max_storage"]
    assert 1400 * 2**20 <= room < 2 * 2**30


def passes_its_test(folder, values, files, keys=()):
    """With external servers, whose passwords are all "pw". `files` are in the Secret `tls`."""
    secret = {f"{user}-nats-password": password for user, password in USERS.items()}
    secret |= {f"{user}-token": user * 10 for user in ("root", "app", "test")}
    secret |= {"redis-password": "pw", "redis-sentinel-password": "pw", **dict(keys)}
    values |= {"credentials": {"existingSecret": "mine"}, "partitions": 4}
    objects = render(values | {role: {"replicas": 1} for role in ("gate", "reconciler")})
    for name, data in (("mine", secret), ("tls", files)):
        encoded = {key: base64.b64encode(value.encode()) for key, value in data.items()}
        objects["Secret", name] = {"kind": "Secret", "data": encoded}
    with Node(folder, objects) as node:
        node.install()
        return "passed" in node.finish(node.start("test"))


def test_it_runs_on_external_servers_that_ask_for_client_certificates(tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    pem = {"ca.crt": authority.cert_pem, "tls.crt": leaf.cert_chain_pems[0], "tls.key": leaf.private_key_pem}
    for name, blob in pem.items():
        blob.write_to_path(tmp_path / name)
    (ca, cert, key), port = (str(tmp_path / name) for name in pem), free_port()
    tls = {"tls_port": port, "tls_ca_cert_file": ca, "tls_cert_file": cert, "tls_key_file": key}
    nats = Nats(tmp_path / "nats", USERS)
    nats.settings["tls"] = {"ca_file": ca, "cert_file": cert, "key_file": key, "verify": True}
    with Redis(tmp_path / "redis", "pw", **tls), nats:
        values = {
            server: {
                "external": {"addresses": [f"127.0.0.1:{there}"], "caSecret": "tls", "certSecret": "tls"}
            }
            for server, there in (("redis", port), ("nats", nats.port))
        }
        assert passes_its_test(tmp_path, values, {name: blob.bytes().decode() for name, blob in pem.items()})


def test_it_runs_on_a_nats_that_takes_credentials_files(tmp_path):
    with JwtNats(tmp_path / "nats", USERS) as nats:
        external = {"addresses": [f"127.0.0.1:{nats.port}"], "tls": False, "auth": "creds"}
        keys = {f"{user}-nats-creds": (nats.folder / f"{user}.creds").read_text() for user in USERS}
        values = {"nats": {"external": external}, "accept": {"plainText": True}}
        assert passes_its_test(tmp_path, values, {}, keys)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Sentinels, {"mode": "sentinel", "sentinelName": "rescind"}),
        (Cluster, {"mode": "cluster", "confirmations": 0}),
    ],
    ids=["sentinel", "cluster"],
)
def test_it_runs_on_sentinel_and_on_cluster(tmp_path, kind, settings):
    with kind(tmp_path / "redis", "pw") as redis, Nats(tmp_path / "nats", USERS) as nats:
        addresses = [f"127.0.0.1:{node.port}" for node in getattr(redis, "sentinels", redis.nodes)]
        values = {
            "redis": {"external": settings | {"addresses": addresses, "tls": False}},
            "nats": {"external": {"addresses": [f"127.0.0.1:{nats.port}"], "tls": False}},
            "accept": {"plainText": True, "unconfirmedWrites": True},
        }
        assert passes_its_test(tmp_path, values, {})


def test_the_compose_file_passes_the_smoke_test_with_the_manuals_env_file(tmp_path):
    recipe = re.search(
        r"```sh\n(\(umask.*?\.env\))\n", (ROOT / "docs/deployment/install.md").read_text(), re.DOTALL
    )
    subprocess.run(["sh", "-c", recipe[1]], cwd=tmp_path, check=True)
    secret = dict(line.split("=") for line in (tmp_path / ".env").read_text().split())

    def config(env_file):
        command = [program("docker-compose", "docker-compose"), "-f", ROOT / "compose.yaml"]
        command += ["--env-file", env_file, "config", "--format", "json"]
        return subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)

    assert "see docs/deployment/install.md" in config(os.devnull).stderr
    # It prints a file that could be read again, with its dollars still doubled.
    project = json.loads(config(tmp_path / ".env").stdout.replace("$$", "$"))
    conf = project["configs"]["nats"]["content"]
    for block in (
        permissions.CONTROL_PLANE,
        *(permissions.of_client(u, ["default"]) for u in ("app", "worker")),
    ):
        assert all(f"{verb}: {json.dumps(subjects)}" in conf for verb, subjects in block.items())

    with Machine(tmp_path, {"redis": 6379, "nats": 4222}) as machine:
        for name, port in (("redis", 6379), ("nats", 4222), ("rescind", 8080)):
            service = project["services"][name]
            assert all(published["host_ip"] == "127.0.0.1" for published in service.get("ports", []))
            command = (service.get("entrypoint") or ["rescind"]) + (service.get("command") or [])
            files = {each["target"]: conf for each in service.get("configs", [])}
            kept = [each["target"] for each in service.get("volumes", [])]
            child = machine.launch(name, command, service["environment"], files, kept, [port])
            if check := service.get("healthcheck"):
                eventually(lambda c=child, check=check: c.passes(check["test"][1:]) or not c.alive)
                assert child.alive, child.log()
            if name == "redis":
                assert child.passes(
                    ["sh", "-c", "redis-cli -p 6379 config get repl-diskless-sync | grep -qx no"]
                )
        env = {"RESCIND_URL": f"nats://app:{secret['APP_PASSWORD']}@nats:4222"}
        env["RESCIND_TOKEN"] = secret["ROOT_TOKEN"]
        smoke = machine.launch("smoke", ["rescind", "smoke", "--connect-within=60"], env, {}, [], [])
        assert smoke.process.wait(100) == 0, smoke.log()


def test_the_dockerfile_copies_all_that_the_wheel_is_built_from():
    lines = [shlex.split(line, comments=True) for line in (ROOT / "Dockerfile").read_text().splitlines()]
    copied = {name for line in lines if line[:1] == ["COPY"] and line[1][0] != "-" for name in line[1:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {
        path.split("/")[0] for path in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    }
    assert copied == folders | {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    assert ["USER", "65532:65532"] in lines
