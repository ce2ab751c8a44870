"""TLS to Redis, to NATS and for HTTP, against real servers and a throwaway authority."""

import asyncio
import os
import ssl
import subprocess
from types import SimpleNamespace

import httpx
import pytest
import trustme
from nats import connect

import rescind
from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, HOST, Nats, Redis, free_port
from rescind_fence.model.tokens import new_token
from rescind_fence.store.store import open_store
from tests.support.api import ok
from tests.support.harness import PATIENCE, perform, until


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The servers' certificate is for the address alone, so `localhost` is a wrong name for them."""
    folder, ca = tmp_path_factory.mktemp("pem"), trustme.CA()
    server, client = ca.issue_cert(HOST), ca.issue_cert("client.invalid")
    blobs = {
        "ca": ca.cert_pem,
        "other_ca": trustme.CA().cert_pem,
        "cert": server.cert_chain_pems[0],
        "key": server.private_key_pem,
        "client_cert": client.cert_chain_pems[0],
        "client_key": client.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: str(folder / name) for name in blobs})


@pytest.fixture(scope="module")
def redis(pem, tmp_path_factory):
    files = {"tls_cert_file": pem.cert, "tls_key_file": pem.key, "tls_ca_cert_file": pem.ca}
    with Redis(tmp_path_factory.mktemp("redis"), "pw", tls_port=(port := free_port()), **files):
        identity = f"ssl_certfile={pem.client_cert}&ssl_keyfile={pem.client_key}"
        yield lambda host=HOST, ca=pem.ca: f"rediss://:pw@{host}:{port}?ssl_ca_certs={ca}&{identity}"


def nats_server(folder, pem):
    server = Nats(folder, {CONTROL_PLANE_USER: "pw", "people": "pw"})
    server.settings["tls"] = {"cert_file": pem.cert, "key_file": pem.key, "ca_file": pem.ca, "verify": True}
    return server


@pytest.fixture(scope="module")
def nats(pem, tmp_path_factory):
    with nats_server(tmp_path_factory.mktemp("nats"), pem) as server:
        yield server


@pytest.fixture(autouse=True)
def _trusting(pem, monkeypatch):
    for name, file in {"CA": pem.ca, "CERT": pem.client_cert, "KEY": pem.client_key}.items():
        monkeypatch.setenv(f"RESCIND_NATS_{name}", file)


def secure(server, user="people", host=HOST):
    return f"tls://{user}:pw@{host}:{server.port}"


async def test_a_stop_goes_through_with_every_link_encrypted(pem, redis, nats):
    env = os.environ | {"RESCIND_ROOT_TOKEN": (token := new_token())}
    command = [*RESCIND, "serve", "--redis", redis(), "--nats", secure(nats, CONTROL_PLANE_USER)]
    command += ["--partitions", "1", "--http", f"{HOST}:0", "--tls-cert", pem.cert, "--tls-key", pem.key]

    def https(ca):
        context, headers = ssl.create_default_context(cafile=ca), {"Authorization": f"Bearer {token}"}
        return httpx.AsyncClient(verify=context, headers=headers, trust_env=False, timeout=PATIENCE)

    with Child(command, env=env, stdout=subprocess.PIPE) as plane:
        url = plane.process.stdout.readline().decode().split()[-1]
        assert url.startswith("https://")
        async with rescind.connect(secure(nats), token, timeout=20) as client, https(pem.ca) as api:
            intent = (await client.create("Pay")).id
            await perform(client, intent, rescind.effect(name="pay")(lambda op: 1)(), "k")
            # Both find their way back, over TLS again.
            nats.child.kill()
            await asyncio.to_thread(nats.start)
            await client.get(intent)
            assert (await api.post(f"{url}/v1/intents/{intent}/cancel")).is_success
            assert (await client.receipt(intent)).counts["committed"] == 1

            with pytest.raises(httpx.ConnectError, match="Hostname mismatch"):
                await api.get(f"{url.replace(HOST, 'localhost')}/v1/me")
            with pytest.raises(httpx.TransportError):
                await api.get(f"{url.replace('https', 'http')}/v1/me")
            async with https(pem.other_ca) as doubter:
                with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
                    await doubter.get(f"{url}/v1/me")
            ok(await api.get(f"{url}/v1/me"))


async def test_redis_must_prove_its_name(pem, redis):
    for url, error, cause in [
        (redis(ca=pem.other_ca), rescind.Forbidden, "TLS handshake.*verify failed.*ssl_ca_certs"),
        (redis(host="localhost"), rescind.Forbidden, "TLS handshake.*Hostname mismatch"),
        (redis(host="localhost").replace("rediss", "rediss+cluster"), rescind.Forbidden, "Hostname mismatch"),
        (redis(ca="/no/such"), rescind.Invalid, "ssl_ca_certs.*/no/such"),
        (redis() + "&ssl_cert_reqs=maybe", rescind.Invalid, "not usable.*maybe"),
        (redis().replace("rediss", "redis"), rescind.Invalid, "not usable.*ssl_"),
    ]:
        with pytest.raises(error, match=cause):
            await open_store(url).__aenter__()


async def test_nats_must_prove_its_name(pem, nats, monkeypatch):
    for url, settings, error, cause in [
        (
            secure(nats),
            {"CA": pem.other_ca},
            rescind.Forbidden,
            "TLS handshake.*verify failed.*RESCIND_NATS_CA",
        ),
        (secure(nats), {"CA": ""}, rescind.Forbidden, "verify failed"),
        (secure(nats, host="localhost"), {}, rescind.Forbidden, "Hostname mismatch"),
        (secure(nats), {"CERT": "", "KEY": ""}, rescind.Forbidden, "RESCIND_NATS_CERT"),
        (secure(nats), {"CA": "/no/such"}, rescind.Invalid, "RESCIND_NATS_CA names /no/such"),
        (secure(nats), {"CA": pem.key}, rescind.Invalid, "no PEM certificate"),
        (secure(nats), {"KEY": pem.key}, rescind.Invalid, "its key cannot be read"),
        (secure(nats), {"CERT": ""}, rescind.Invalid, "without RESCIND_NATS_CERT"),
        (f"{secure(nats)},{nats.url('people')}", {}, rescind.Invalid, "mixes"),
    ]:
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setenv(f"RESCIND_NATS_{name}", value)
            with pytest.raises(error, match=cause):
                await rescind.connect(url, "rsc_x", timeout=20).__aenter__()


async def test_a_tls_url_says_nothing_to_a_server_without_tls_even_on_reconnecting(pem, tmp_path):
    with nats_server(tmp_path, pem) as server:
        bus = NatsConnection(secure(server))
        running = asyncio.create_task(bus.run())
        try:
            await bus.wait_connected(PATIENCE)
            server.child.kill()
            server.settings = {"trace": True}
            await asyncio.to_thread(server.start)
            await until(lambda: "does not offer TLS" in str(bus.unreachable()))
            assert not bus.connected
        finally:
            running.cancel()
            await asyncio.wait([running])
        with pytest.raises(rescind.Forbidden, match="does not offer TLS"):
            await rescind.connect(secure(server), "rsc_x").__aenter__()
        assert "CONNECT" not in (tmp_path / "server.log").read_text()
        async with await connect(server.url("people")):
            assert "CONNECT" in (tmp_path / "server.log").read_text()


def test_serve_stops_at_a_certificate_that_will_not_do(pem, redis, nats):
    command = [*RESCIND, "serve", "--redis", redis(), "--http", f"{HOST}:0"]
    good, misnamed = (["--nats", secure(nats, CONTROL_PLANE_USER, host)] for host in (HOST, "localhost"))
    for flags, exits, cause in [
        ([*good, "--tls-key", pem.key], 2, "needs --tls-cert"),
        ([*good, "--tls-cert", pem.cert, "--tls-key", pem.client_key], 2, "KEY_VALUES_MISMATCH"),
        (misnamed, 5, "Hostname mismatch"),
    ]:
        ended = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=PATIENCE)
        assert (ended.returncode, cause in ended.stderr, "Traceback" in ended.stderr) == (exits, True, False)
