"""Agents that have HTTP and nothing else."""

import asyncio
import json
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import rescind
from rescind_controlplane.devtools.local.child import Child
from tests.support.api import ok, problem
from tests.support.harness import PATIENCE, states, until
from tests.support.paths import ROOT
from tests.support.programs import program

PAY = {"key": "pay", "effect": {"name": "charge"}, "arguments": {"cents": 500}}
BEAT = {"lease": 30}
KEYED = {"Idempotency-Key": "k"}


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
    problem(await agent.post(f"{agent.run}/heartbeat"), 400, "malformed")
    ok(await agent.post(f"{agent.run}/heartbeat", json=BEAT))
    await world.owner.supersede(agent.intent, "Pay 450", expected_version=1)
    for path, body in ((f"{agent.run}/heartbeat", BEAT), (f"/intents/{agent.intent}/runs", {"version": 1})):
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
    for action, body in (("heartbeat", BEAT), ("admit", PAY)):
        refused = problem(await agent.post(f"{agent.run}/{action}", json=body), 409, "refused")
        assert refused["refusal"]["reason_code"] == "lease_lost"
    closed = ok(await agent.post(f"{agent.run}/close", json={"ending": "finished"}))
    assert closed == {"ending": "lease_lost", "revoked_by": None}
    assert {event.reason for event in await world.events(agent.intent, "run_ended")} == {"lease_lost"}


async def test_a_resent_close_says_what_was_recorded_though_the_lease_has_expired_since(world, agent):
    closed = ok(await agent.post(f"{agent.run}/close", json={"ending": "finished"}))
    db = world.deployment.db
    assert db.delete(*db.keys(f"*:lease:*:{agent.run.rpartition('/')[2]}"))
    assert ok(await agent.post(f"{agent.run}/close", json={"ending": "finished"})) == closed
    assert closed == {"ending": "finished", "revoked_by": None}


@pytest.mark.parametrize(
    ("outcome", "code", "reason"),
    [
        ("committed", "already_committed", None),
        ("unknown", "refused", "operation_unresolved"),
        ("not_committed", "refused", "admission_lapsed"),
    ],
)
async def test_an_admission_resent_after_its_report_has_nothing_to_withdraw(agent, outcome, code, reason):
    leave = ok(await agent.post(f"{agent.run}/admit", json=PAY, headers=KEYED), 201)
    ok(await agent.post(agent.report, json={"ticket": leave["ticket"], "outcome": outcome, "result": 7}))
    again = problem(await agent.post(f"{agent.run}/admit", json=PAY, headers=KEYED), 409, code)
    assert (again.get("refusal", {}).get("reason_code"), again.get("ticket")) == (reason, None)
    assert again.get("result") == (None if reason else 7)


async def test_a_withdrawal_under_the_wrong_key_is_not_taken_for_made(world, agent):
    leave = ok(await agent.post(f"{agent.run}/admit", json=PAY, headers=KEYED), 201)
    ok(await agent.post(f"{agent.run}/admit", json=PAY | {"key": "other"}), 201)
    report = {"ticket": leave["ticket"], "outcome": "not_started"}
    for key in ("other", "none"):
        problem(await agent.post(agent.report.replace("/pay/", f"/{key}/"), json=report), 404, "not_found")
    assert ok(await agent.post(f"{agent.run}/admit", json=PAY, headers=KEYED), 201) == leave


@pytest.mark.parametrize(
    ("action", "body", "via"), [("heartbeat", BEAT, "heartbeat"), ("admit", PAY, "gate")]
)
async def test_a_run_that_was_told_to_stop_and_does_not_close_is_blocked(world, agent, action, body, via):
    await world.owner.cancel(agent.intent, scope="beneath")
    problem(await agent.post(f"{agent.run}/admit", json=PAY | {"scope": "beneath"}), 409, "refused")
    assert await world.events(agent.intent, "run_learned") == []

    await world.owner.cancel(agent.intent)
    for _ in range(2):
        problem(await agent.post(f"{agent.run}/{action}", json=body), 409, "refused")
    assert [event.details["via"] for event in await world.events(agent.intent, "run_learned")] == [via]
    await world.receipt_when(agent.intent, lambda receipt: receipt.runs.blocked == 1)


async def test_a_worker_acts_in_its_own_runs_and_within_its_grants(world, agent):
    leave = ok(await agent.post(f"{agent.run}/admit", json=PAY), 201)
    other = await world.http("worker", actor="other", grants=[rescind.Grant("email")])
    for action, body in (("heartbeat", BEAT), ("admit", PAY), ("close", {"ending": "stopped"})):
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
    closed = ok(await agent.post(f"{agent.run}/close", json={"ending": "finished"}))
    assert closed == {"ending": "finished", "revoked_by": None}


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


async def javascript(world, till, intent, version=1, url=None):
    env = {
        "RESCIND_HTTP_URL": url or world.deployment.http,
        "RESCIND_TOKEN": (await world.profile("worker")).token,
    }
    command = [
        program("node", "nodejs"),
        ROOT / "examples/agent.mjs",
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


async def test_the_javascript_agent_says_plainly_that_its_run_was_refused(world, till):
    await world.owner.cancel(intent := await world.intent())
    process = await javascript(world, till, intent)
    assert (await asyncio.to_thread(process.stdout.read)).startswith(b"failed: the work was cancelled")
    assert await asyncio.to_thread(process.wait) == 1


async def test_the_javascript_agent_withdraws_an_admission_whose_answer_it_never_got(world, till):
    intent, admitted, cancelled = await world.intent(), threading.Event(), threading.Event()

    class LosesTheAdmission(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            answer = client.post(self.path, content=body, headers=dict(self.headers))
            if self.path.endswith("/admit") and answer.status_code == 201:
                admitted.set()
                cancelled.wait(PATIENCE)
                return
            self.send_response(answer.status_code)
            self.end_headers()
            self.wfile.write(answer.content)

        def log_message(self, *_):
            pass

    with (
        httpx.Client(base_url=world.deployment.http, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), LosesTheAdmission) as relay,
    ):
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            process = await javascript(world, till, intent, url=f"http://127.0.0.1:{relay.server_port}")
            await until(admitted.is_set)
            await world.owner.cancel(intent)
            cancelled.set()
            assert await asyncio.to_thread(process.stdout.read) == b"cancelled\n"
        finally:
            relay.shutdown()
    assert states(await world.owner.receipt(intent)) == [("pay-0", "not_committed", "reported")]
    assert till.paid == []
