"""`rescind dev`, and how it comes by its servers."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import redis

import rescind
from rescind_controlplane.devtools.local import programs
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import HOST, Redis, free_port
from tests.conftest import MARK, assert_all_end, marked


@contextmanager
def dev(data):
    """Not a `Child`: its tether would hide the very leaks that these tests look for."""
    mark = secrets.token_hex(8)
    env = os.environ | {MARK: os.environ[MARK] + mark}
    with subprocess.Popen(
        [*RESCIND, "dev", "--data", data, "--json"], env=env, stdout=subprocess.PIPE
    ) as process:
        try:
            yield process, json.loads(process.stdout.readline()), mark
        finally:
            process.terminate()
    assert_all_end(mark)


def servers(mark):
    return {
        process.name().partition("-")[0]: process for process in marked(mark) if "-server" in process.name()
    }


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_it_leaves_no_process_behind_and_keeps_its_data(tmp_path, monkeypatch, ending):
    data = tmp_path / 'a folder\'s "name"'
    monkeypatch.setenv("RESCIND_DATA", str(data))
    with dev(data) as (process, first, mark):
        assert len(servers(mark)) == 2
        with rescind.blocking.connect() as client:
            client.cancel("o", leave_fence=True)
        process.send_signal(ending)
        assert process.wait() == (-ending if ending == signal.SIGKILL else 0)

    with dev(data) as (_, second, _), rescind.blocking.connect(**second["profiles"]["owner"]) as client:
        assert client.get("o").status == "cancelled"
        assert second["profiles"]["owner"]["token"] == first["profiles"]["owner"]["token"]


def test_the_stack_is_private_durable_and_supervised(tmp_path):
    with dev(tmp_path) as (_, stack, mark):
        assert set(stack["profiles"]) == {"admin", "owner", "reviewer", "worker"}
        assert (tmp_path / "stack.json").stat().st_mode & 0o077 == 0
        with redis.Redis.from_url(stack["redis"], decode_responses=True) as db:
            config = db.config_get("*")
        assert [config[name] for name in ("appendonly", "appendfsync", "maxmemory-policy")] == [
            "yes",
            "always",
            "noeviction",
        ]
        with (
            redis.Redis(host="127.0.0.1", port=config["port"]) as stranger,
            pytest.raises(redis.AuthenticationError),
        ):
            stranger.ping()

        second = subprocess.run([*RESCIND, "dev", "--data", tmp_path], capture_output=True, text=True)
        assert (second.returncode, "another `rescind dev`" in second.stderr) == (4, True)

        with rescind.blocking.connect(**stack["profiles"]["owner"], timeout=30) as client:
            client.create("Pay", id="o")
            for server in servers(mark).values():
                assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
                server.kill()
            assert client.get("o").version == 1


def fake_program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """A PATH with nothing on it, and an empty cache."""
    (path := tmp_path / "path").mkdir()
    monkeypatch.setenv("PATH", str(path))
    monkeypatch.setenv("RESCIND_CACHE", str(tmp_path / "cache"))
    return path


def test_valkey_on_path_serves_when_redis_there_is_too_old(bare_machine):
    fake_program(bare_machine, "redis-server", "echo Redis server v=6.2.6")
    fake_program(bare_machine, "valkey-server", "echo Valkey server v=9.1.0")
    assert programs.find(programs.REDIS).path == str(bare_machine / "valkey-server")


def test_where_nothing_can_be_fetched_it_gives_the_one_command_to_run(bare_machine):
    fake_program(bare_machine, "brew", "exit 1")
    said = []
    with pytest.raises(
        rescind.Unavailable, match=r"(?s)2\.9 or later is needed.*Install it with: brew install nats-server$"
    ):
        programs.find(programs.NATS, said.append)
    assert said == ["nats-server is not on PATH."]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian or Ubuntu")
def test_the_distributions_build_is_fetched_even_with_no_package_lists(tmp_path, monkeypatch):
    (tmp_path / "lists/partial").mkdir(parents=True)
    (tmp_path / "apt.conf").write_text(f'Dir::State::Lists "{tmp_path}/lists";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("RESCIND_CACHE", str(tmp_path / "cache"))
    (path := tmp_path / "path").mkdir()
    for tool in Path("/usr/bin").iterdir():
        if tool.name not in programs.REDIS.names:
            (path / tool.name).symlink_to(tool)
    monkeypatch.setenv("PATH", str(path))
    said = []

    program = programs.find(programs.REDIS, said.append)

    assert program.path.startswith(str(tmp_path / "cache"))
    assert said[0] == "redis-server is not on PATH."
    assert "Fetching the distribution's build" in said[1]
    assert programs.find(programs.REDIS, pytest.fail).path == program.path


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs a conda client")
def test_conda_forges_redis_is_fetched_where_there_is_no_apt(tmp_path, request):
    client = shutil.which("micromamba")
    (request.getfixturevalue("bare_machine") / "micromamba").symlink_to(client)

    with Redis(tmp_path / "redis", "secret") as server, redis.Redis.from_url(server.url) as db:
        assert db.info("server")["executable"].startswith(str(tmp_path / "cache/redis-server/conda"))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_a_download_ends_it_and_the_download(tmp_path, bare_machine, ending):
    fake_program(bare_machine, "micromamba", f"echo >{tmp_path}/downloading; exec /bin/sleep 600")
    os.mkfifo(tmp_path / "downloading")
    mark = secrets.token_hex(8)
    env = os.environ | {MARK: os.environ[MARK] + mark}

    with subprocess.Popen(
        [*RESCIND, "dev", "--data", tmp_path / "data"],
        env=env,
        stdout=subprocess.PIPE,
        # A shell starts its background jobs with SIGINT ignored, and that is inherited.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        (tmp_path / "downloading").read_text()
        process.send_signal(ending)
        assert process.stdout.read() == b""
    assert_all_end(mark)


@pytest.mark.parametrize("wrong", ["Redis refused", "lacks a permission"])
def test_serve_refuses_to_start_with_credentials_that_cannot_work(deployment, wrong):
    urls = ["--redis", deployment.redis.url, "--nats", deployment.nats.url("workers")]
    if wrong == "Redis refused":
        urls[1] = urls[1].replace("@", "x@")
    ended = subprocess.run([*RESCIND, "serve", "--role", "gate", *urls], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (5, "")
    assert wrong in ended.stderr


def test_a_free_port_stays_claimed_and_can_be_listened_on():
    port = free_port()
    # The claim that keeps other processes from choosing it.
    with socket.socket(type=socket.SOCK_DGRAM) as other, pytest.raises(OSError, match="in use"):
        other.bind((HOST, port))
    socket.create_server((HOST, port)).close()
