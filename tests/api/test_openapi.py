"""The API does what its document says, for whatever schemathesis makes up."""

import asyncio
import subprocess
import sys

import pytest

from rescind_controlplane.transports.http import openapi
from tests.support.api import ok
from tests.support.harness import perform, refusal

# Every check is on. A request that fits the document may be refused for what it says, and never as malformed.
CONFIG = """
headers = {{ Authorization = "Bearer {token}" }}

[checks]
positive_data_acceptance.expected-statuses = ["2xx", 401, 403, 404, 409, 412, 422]
missing_required_header.expected-statuses = [401, 428]
negative_data_rejection.expected-statuses = [400, 401, 404, 405, 412, 415, 422, 428]

[parameters]
{parameters}
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("phases", ["coverage", "fuzzing"])
async def test_schemathesis_finds_nothing(world, board, tmp_path, phases):
    api = await world.http("admin")
    intent, worker = await world.intent(groups=["g"]), await world.connect()
    await perform(worker, intent, board.effect("pay")(1), "pay")
    await refusal(
        perform(worker, intent, board.effect("deploy", authority="privileged")(1), "deploy", wait=0)
    )
    run = ok(await api.post(f"/intents/{intent}/runs", json={"version": 1, "lease": 900}), 201)["run"]
    task = ok(await api.post(f"/intents/{intent}/tasks", json={"name": "t", "version": 1}), 201)["id"]
    # Things that exist, so that it sees real answers and not only 404s.
    real = {"intent": intent, "run": run, "task": task, "key": "pay", "group": "g"}
    real["request"] = (await world.request(intent)).id
    parameters = [f'"path.{name}" = "{value}"' for name, value in real.items()] if phases == "fuzzing" else []
    config = CONFIG.format(token=api.token, parameters="\n".join([*parameters, '"query.wait" = 0']))
    (tmp_path / "schemathesis.toml").write_text(config)

    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{world.deployment.http}/openapi.json"]
    command += ["--checks", "all", "--phases", phases, "--max-examples", "15", "--seed", "1", "--no-color"]
    # A stream has no end for it to wait for. `test_api.py` covers it.
    # Streams never end, and a made-up webhook would be sent to.
    command += ["--exclude-operation-id-regex", "^watch|^add_webhook", "--suppress-health-check", "all"]
    ended = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout.partition("WARNINGS")[0][-12_000:] + ended.stderr
    operations = sum(map(len, openapi.document()["paths"].values()))
    assert f"Tested: {operations - 3}" in ended.stdout, ended.stdout
