"""Frozen workers and killed services, judged by what the service kept."""

import json
import secrets

import pytest

import rescind
from rescind.testing import check_effect
from rescind_controlplane.devtools.demo.processes import DemoProcess
from rescind_controlplane.devtools.local.servers import free_port
from tests.support.harness import PATIENCE, perform, states, until
from tests.support.http_fakes import Fake
from tests.support.sealable_service import charge_effect, paid


def start(world, role, profile=None, **job):
    return world.enter_context(
        DemoProcess(["-m", "tests.support.sealable_service", role, json.dumps(job)], profile)
    )


async def open_till(world, folder, **options):
    till = start(world, "serve", folder=str(folder), **{"port": free_port()} | options)
    till.port = int(await till.reaches("port"))
    till.url = f"http://127.0.0.1:{till.port}"
    return till


async def frozen_after_admission(world, **job):
    agent = start(world, "work", await world.profile("worker"), **job)
    await agent.reaches("waiting")
    agent.freeze()
    return agent


def wake(agent):
    agent.go_on()
    agent.thaw()


@pytest.mark.parametrize("wait_at", ["the start", "the last write"])
async def test_a_frozen_worker_cannot_pay_a_service_that_was_sealed(world, tmp_path, wait_at):
    intent, till = await world.intent(), await open_till(world, tmp_path)
    await world.connect(effects=[charge_effect(till.url)])
    agent = await frozen_after_admission(world, url=till.url, intent=intent, wait_at=wait_at, timeout=120)

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("cancelled_before_execution", True)
    assert states(receipt) == [("pay", "not_committed", "sealed")]

    if wait_at == "the start":
        # It has no connection yet, so the seal can be made to outlive the service as well.
        till.kill()
        till = await open_till(world, tmp_path, port=till.port)
    wake(agent)
    assert await till.reaches("POST") == "410"
    await agent.reaches("done")
    assert paid(tmp_path) == []
    assert states(await world.owner.receipt(intent)) == states(receipt)


async def test_a_sealable_service_passes_the_conformance_check(world, tmp_path):
    charge = charge_effect((await open_till(world, tmp_path)).url)
    # So the check also races it against its own retry, and the ledger takes a replay for the same change.
    assert charge._spec.idempotent
    await check_effect(
        charge,
        fresh=lambda: charge(secrets.token_hex(4), 500),
        count=lambda op, order, cents: paid(tmp_path).count((order, cents)),
        races=5,
    )


async def test_a_worker_that_wakes_after_a_retry_does_not_claim_its_commit(world, tmp_path):
    intent, till = await world.intent(), await open_till(world, tmp_path)
    worker = await world.connect(effects=[charge := charge_effect(till.url)])
    agent = await frozen_after_admission(world, url=till.url, intent=intent, wait_at="the start", timeout=120)
    await world.owner.supersede(intent, "Pay all the same", expected_version=1)
    assert await perform(worker, intent, charge(intent, 500), "pay", version=2) == {"payment": 1}

    wake(agent)
    assert [await till.reaches("POST"), await till.reaches("POST")] == ["201", "410"]
    await agent.reaches("done")
    assert ((await world.owner.receipt(intent)).outcome, paid(tmp_path)) == ("superseded", [(intent, 500)])


async def test_with_a_probe_alone_the_receipt_is_never_certain_and_is_corrected(world):
    intent, payments = await world.intent(), {}

    def respond(request):
        if request.method == "POST":
            payments[f"/charges/{request.headers['Idempotency-Key']}"] = json.loads(request.body)["cents"]
            return 201, "paid"
        return (200, "paid") if request.path in payments else (404, "")

    url = world.enter_context(Fake(respond)).url
    await world.connect(effects=[charge_effect(url, sealable=False)])
    agent = await frozen_after_admission(
        world, url=url, intent=intent, wait_at="the last write", sealable=False, timeout=4
    )

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.settled, receipt.certain) == ("no_effect_found", True, False)
    assert payments == {}

    wake(agent)
    receipt = await world.receipt_when(intent, lambda receipt: receipt.certain)
    assert (receipt.outcome, list(payments.values())) == ("committed_before_cancel", [500])
    [correction] = await world.events(intent, "receipt_corrected")
    assert (correction.details["was"], correction.details["state"]) == ("not_found", "committed")


async def test_a_seal_waits_out_a_handler_that_its_client_gave_up_on(world, tmp_path):
    intent, till = await world.intent(), await open_till(world, tmp_path, wait_after_paying=True)
    worker, charge = await world.connect(), charge_effect(till.url, timeout=3)
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, charge(intent, 500), "pay")
    await until(lambda: paid(tmp_path))
    assert await till.reaches("OPTIONS") == "409"

    till.go_on()
    assert await perform(worker, intent, charge(intent, 500), "pay") == {"payment": 1}
    assert states(await world.owner.cancel(intent)) == [("pay", "committed", "sealed")]
    assert paid(tmp_path) == [(intent, 500)]


async def test_a_service_killed_inside_its_handler_never_says_absent(world, tmp_path):
    intent, till = await world.intent(), await open_till(world, tmp_path, wait_after_paying=True)
    paying = world.spawn(perform(await world.connect(), intent, charge_effect(till.url)(intent, 500), "pay"))
    await till.reaches("waiting")
    till.kill()
    with pytest.raises(rescind.Ambiguous):
        await paying

    await open_till(world, tmp_path, port=till.port)
    await world.owner.cancel(intent)
    receipt = await world.receipt_when(intent, lambda receipt: "has not seen it end" in receipt.summary)
    assert (states(receipt), receipt.certain) == ([("pay", "ambiguous", None)], False)
    assert paid(tmp_path) == [(intent, 500)]


async def test_a_key_in_any_script_spans_intents_and_is_applied_once(world, tmp_path):
    worker, charge = await world.connect(), charge_effect((await open_till(world, tmp_path)).url)
    for intent in (await world.intent(), await world.intent()):
        result = await perform(worker, intent, charge("a", 5), "pay", idempotency_key="🧾" * 200)
        assert result == {"payment": 1}
    assert paid(tmp_path) == [("a", 5)]
