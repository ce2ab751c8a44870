"""Agents that have HTTP and nothing else."""

import asyncio
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import rescind
from rescind_controlplane.local.child import Child
from tests.api import ok, problem
from tests.harness import PATIENCE, states, until
from tests.programs import program

PAY = {"key": "pay", "effect": {"name": "charge"}, "arguments": {"cents": 500}}


@pytest.fixture
async def agent(world):
    """With a run open: `agent.run` is its path."""
    client = await world.http("worker")
    client.intent = await world.intent()
    opened = ok(await client.post(f"/intents/{client.intent}/runs", json={"version": 1}), 201)
    client.run = f"/intents/{client.intent}/runs/{opened['run']}"
    client.report = f"/intents/{client.intent}/operations/pay/report"
    return client


async def test_only_a_fresh_admission_is_a_success(world, agent):
    leave = ok(await agent.post(f"{agent.run}/admit", json=PAY), 201)
    again = problem(await agent.post(f"{agent.run}/admit", json=PAY), 409, "refused")
    assert again["refusal"]["reason_code"] == "operation_unresolved"

    report = {"ticket": leave["ticket"], "outcome": "committed", "result": "payment-7"}
    assert [ok(await agent.post(agent.report, json=report)) for _ in range(2)] == [{"state": "committed"}] * 2
    assert (
        problem(await agent.post(f"{agent.run}/admit", json=PAY), 409, "already_committed")["result"]
        == "payment-7"
    )
    assert (await world.owner.operation(agent.intent, "pay")).idempotency_key == leave["idempotency_key"]


async def test_a_resent_admission_is_checked_against_the_fence_again(world, agent):
    def admit():
        return agent.post(f"{agent.run}/admit", json=PAY, headers={"Idempotency-Key": "k"})

    leave = ok(await admit(), 201)
    assert ok(await admit(), 201) == leave
    assert not (await world.owner.cancel(agent.intent)).settled

    refused = problem(await admit(), 409, "refused")
    assert (refused["refusal"]["reason_code"], refused["ticket"]) == ("intent_cancelled", leave["ticket"])
    ok(await agent.post(agent.report, json={"ticket": refused["ticket"], "outcome": "not_started"}))
    assert states(await world.owner.receipt(agent.intent)) == [("pay", "not_committed", "reported")]


async def test_a_revoked_run_is_told_and_cannot_pass_for_finished(world, agent):
    ok(await agent.post(f"{agent.run}/heartbeat"))
    await world.owner.supersede(agent.intent, "Pay 450", expected_version=1)
    for path, body in ((f"{agent.run}/heartbeat", {}), (f"/intents/{agent.intent}/runs", {"version": 1})):
        assert (
            problem(await agent.post(path, json=body), 409, "refused")["refusal"]["required_next_action"]
            == "replan"
        )
    assert (await world.owner.receipt(agent.intent)).runs.running == 1
    assert (
        ok(await agent.post(f"{agent.run}/close", json={"ending": "finished"}))["revoked_by"]["kind"]
        == "superseded"
    )
    assert [event.reason for event in await world.events(agent.intent, "run_ended")] == ["stopped"]


async def test_a_run_without_heartbeats_loses_its_lease_for_good(world, agent):
    ok(await agent.post(f"{agent.run}/heartbeat", json={"lease": 20}))
    await agent.post(f"{agent.run}/heartbeat", json={"lease": 0.1})
    await until(lambda: world.deployment.db.keys(f"*:lease:*:{agent.run.rpartition('/')[2]}") == [])
    for action, body in (("heartbeat", {}), ("admit", PAY)):
        refused = problem(await agent.post(f"{agent.run}/{action}", json=body), 409, "refused")
        assert refused["refusal"]["reason_code"] == "lease_lost"


async def test_a_worker_acts_in_its_own_runs_and_within_its_grants(world, agent):
    leave = ok(await agent.post(f"{agent.run}/admit", json=PAY), 201)
    other = await world.http("worker", actor="other", grants=[rescind.Grant("email")])
    for action, body in (("heartbeat", {}), ("admit", PAY), ("close", {"ending": "stopped"})):
        problem(await other.post(f"{agent.run}/{action}", json=body), 403, "forbidden")
    problem(
        await other.post(agent.report, json={"ticket": leave["ticket"], "outcome": "not_committed"}),
        403,
        "forbidden",
    )
    own = ok(await other.post(f"/intents/{agent.intent}/runs", json={"version": 1}), 201)["run"]
    problem(await other.post(f"/intents/{agent.intent}/runs/{own}/admit", json=PAY), 403, "forbidden")


async def test_an_agent_asks_proposes_and_completes_through_its_run(world, agent):
    path, run = f"/intents/{agent.intent}", agent.run.rpartition("/")[2]
    asked = ok(await agent.post(f"{agent.run}/questions", json={"text": "Which card?"}), 201)
    owner = await world.http()
    ok(await owner.post(f"{path}/inbox/{asked['id']}/answer", json={"answer": "the blue one"}))
    problem(await owner.post(f"{path}/inbox/{asked['id']}/answer", json={"answer": "red"}), 409, "too_late")
    assert (
        ok(await agent.post(f"{agent.run}/questions", json={"text": "Which card?"}), 201)["answer"]
        == "the blue one"
    )

    proposal = ok(
        await agent.post(f"{path}/inbox", json={"reason": "paid?", "stop": "cancelled", "run": run}), 201
    )
    ok(await owner.post(f"{path}/inbox/{proposal['id']}/decline"))
    done = {"how": "completed", "reason": "the bank shows it"}
    problem(await agent.post(f"{path}/end", json=done), 403, "forbidden")
    assert ok(await agent.post(f"{path}/end", json=done | {"run": run}))["status"] == "completed"


@pytest.fixture
def till():
    """Takes payments. It records one of 2 cents, and then holds its answer back."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.paid.append(
                cents := json.loads(self.rfile.read(int(self.headers["content-length"])))["cents"]
            )
            assert cents != 2 or server.released.wait(PATIENCE)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paid, server.released = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.released.set()
        server.shutdown()


async def javascript(world, till, intent, version=1):
    env = {"RESCIND_HTTP_URL": world.deployment.http, "RESCIND_TOKEN": (await world.profile("worker")).token}
    command = [
        program("node", "nodejs"),
        Path(__file__).parents[1] / "examples/agent.mjs",
        intent,
        str(version),
    ]
    command += [f"http://127.0.0.1:{till.server_port}", "1", "2", "3"]
    return world.enter_context(Child(command, env=os.environ | env, stdout=subprocess.PIPE)).process


@pytest.mark.parametrize("frozen", [False, True])
async def test_the_javascript_agent_pays_nothing_after_a_cancel_and_nothing_twice(world, till, frozen):
    intent = await world.intent(id="order/881")
    process = await javascript(world, till, intent)
    await until(lambda: till.paid == [1, 2])
    if frozen:
        process.send_signal(signal.SIGSTOP)
    assert (await world.owner.cancel(intent)).outcome == "cancellation_pending_external_confirmation"
    till.released.set()
    process.send_signal(signal.SIGCONT)

    assert await asyncio.to_thread(process.stdout.read) == b"cancelled\n"
    receipt = await world.owner.receipt(intent)
    assert states(receipt) == [("pay-0", "committed", "reported"), ("pay-1", "committed", "reported")]
    assert (till.paid, receipt.runs.stopped, receipt.certain) == ([1, 2], 1, True)
    assert len(await world.events(intent, "run_learned")) == 1

    await world.owner.reopen(intent, expected_version=2)
    assert await asyncio.to_thread((await javascript(world, till, intent, 3)).stdout.read) == b"done\n"
    assert till.paid == [1, 2, 3]
