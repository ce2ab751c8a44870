"""The TypeScript package, packed and installed in an empty project, against a real stack and bank."""

import asyncio
import json
import os
import re
import signal
import subprocess

import pytest

from rescind_controlplane.devtools.demo.processes import Bank
from rescind_controlplane.devtools.local.child import Child
from tests.support import node
from tests.support.harness import until
from tests.support.paths import ROOT

# The first test may have to fetch packages, and the others wait for it.
pytestmark = pytest.mark.timeout(600)

AI_6, AI_7 = node.VERSIONS["ai"], "7.1.5"
GUIDES = {
    page.stem: re.search(r"```ts\n(.*?)```\n\n```text\n(.*?)```", page.read_text(), re.DOTALL).groups()
    for page in (ROOT / "docs/guides/typescript.md", ROOT / "docs/integrations/vercel-ai-sdk.md")
}


@pytest.fixture
def project(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    files = [*node.PACKAGE.glob("test/*.ts"), *ROOT.glob("examples/typescript/*.ts")]
    sources = {it.name: it.read_text() for it in files} | {f"{it}.ts": GUIDES[it][0] for it in GUIDES}
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return node.project(shared, getattr(request, "param", AI_6), sources)


async def settings(world, bank, role="worker"):
    return {
        "RESCIND_HTTP_URL": world.deployment.http,
        "RESCIND_TOKEN": (await world.profile(role, turns=role == "worker")).token,
        "OWNER_TOKEN": (await world.profile("owner")).token,
        "REVIEWER_TOKEN": (await world.profile("reviewer")).token,
        "BANK_URL": f"http://127.0.0.1:{bank.port}",
    }


def start(world, *arguments, cwd, env):
    options = {"cwd": cwd, "env": node.environment() | env, "stdout": subprocess.PIPE, "text": True}
    return world.enter_context(Child(["node", *map(str, arguments)], **options)).process


@pytest.mark.parametrize(
    ("project", "suite"), [(AI_6, "runs"), (AI_6, "ai"), (AI_7, "ai")], indirect=["project"]
)
async def test_the_packages_own_tests_pass_and_the_bank_agrees(project, suite, world, bank):
    await world.intent(id="from-python", parameters={"large": 2**63 - 1, "small": 5})
    # Nothing ends the process for it, so a timer or a socket that was left would time this out.
    command, env = ["node", "--test-reporter=tap", f"{suite}.test.js"], await settings(world, bank)
    printed = await asyncio.to_thread(node.run, *command, cwd=project, **env)
    expected = dict(json.loads(line) for line in re.findall(r"^expect (.*)$", printed, re.MULTILINE))
    assert len(expected) > 5
    assert {order: bank.paid(order) for order in expected} == expected


@pytest.mark.parametrize("point", ["before", "admitted"])
async def test_a_frozen_worker_pays_nothing_after_the_stop(project, world, bank, point):
    intent = await world.intent()
    worker = start(world, "frozen.js", intent, point, cwd=project, env=await settings(world, bank))
    await until(lambda: os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WNOHANG))
    # With an operation in flight the wait runs out, so the admission is old enough to need confirming.
    assert (await world.owner.cancel(intent, wait=0.6)).settled == (point == "before")
    worker.send_signal(signal.SIGCONT)
    assert await asyncio.to_thread(worker.stdout.read) == "Revoked\n"
    receipt = await world.receipt_when(intent, lambda it: it.settled)
    assert (bank.paid(intent), receipt.certain) == ([], True)
    assert [op.state for op in receipt.operations] == ["not_committed"] * (point == "admitted")


async def test_a_chat_is_interrupted_from_python_and_its_next_turn_is_briefed(project, world, tmp_path):
    bank = world.enter_context(Bank(tmp_path / "bank.sqlite"))
    env = await settings(world, bank)
    chat = project / "chat.js", "chat-18", env["BANK_URL"]

    async def say(text):
        return await asyncio.to_thread(node.run, "node", *chat, text, cwd=tmp_path, **env)

    bank.process.send_signal(signal.SIGSTOP)
    try:
        first = start(world, *chat, "Refund 500", cwd=tmp_path, env=env)
        assert await asyncio.to_thread(first.stdout.readline) == "refunding 500\n"
        receipt = await world.owner.stop_turn("chat-18", reason="wrong order")
        assert [op.state for op in receipt.operations] == ["in_flight"]
        await until(lambda: world.events("chat-18", "run_learned"))
    finally:
        bank.process.send_signal(signal.SIGCONT)
    assert await asyncio.to_thread(first.stdout.read) == "stopped: wrong order\n"
    [payment] = bank.payments("chat-18")
    assert "payment-" not in (tmp_path / "chat-18.json").read_text()

    briefing, answer = (await say("What happened?")).split("answer: ")
    told = json.loads(answer)["value"]
    assert (told["status"], told["result"]) == ("done", f"payment-{payment.id}")
    assert re.search(rf"refund.*500.*payment-{payment.id}", briefing)
    # The model has been told, so nothing is said again, and the next refund passes at its first try.
    assert (await say("Refund 200")).startswith("refunding 200\n")
    assert [it.cents for it in bank.payments("chat-18")] == [500, 200]


@pytest.mark.parametrize("guide", GUIDES)
async def test_a_guide_starts_with_code_that_runs(project, world, bank, guide):
    env = await settings(world, bank, "admin")
    assert await asyncio.to_thread(node.run, "node", f"{guide}.js", cwd=project, **env) == GUIDES[guide][1]
