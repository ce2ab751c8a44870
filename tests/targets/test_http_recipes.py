"""The recipes, against fakes of the two services."""

import asyncio
import os
import runpy
import subprocess
import sys

import pytest

import rescind
from tests.support.harness import PATIENCE, perform, refusal, states, until
from tests.support.http_fakes import GitHub, Stripe
from tests.support.paths import ROOT

RECIPES = ROOT / "examples" / "recipes"
PULL = "ana", "shop", "fix/a&b", "main", "Fix it"
pull_request_effect = runpy.run_path(RECIPES / "pull_request.py")["pull_request_effect"]
refund_effect = runpy.run_path(RECIPES / "refund.py")["refund_effect"]


@pytest.fixture
def github():
    with GitHub() as fake:
        yield fake


@pytest.fixture
def stripe():
    with Stripe() as fake:
        yield fake


async def run_recipe(world, *arguments):
    profile = await world.profile("admin")
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    env |= {"GITHUB_TOKEN": "sesame", "STRIPE_API_KEY": "sesame"}
    command = [sys.executable, "-W", "error", *arguments]
    ended = await asyncio.to_thread(
        subprocess.run, command, env=env, cwd=RECIPES, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.split()


@pytest.mark.parametrize(("lose_reply", "word"), [(False, "opened"), (True, "found")])
async def test_the_script_opens_one_pull_request(world, github, lose_reply, word):
    github.lose_reply = lose_reply
    printed = await run_recipe(world, "pull_request.py", github.url, *PULL)
    assert (printed, len(github.got("POST"))) == ([word, github.pulls[0]["html_url"]], 1)


@pytest.mark.parametrize("lose_reply", [False, True])
async def test_the_script_issues_one_refund(world, stripe, lose_reply):
    stripe.lose_reply = lose_reply
    assert await run_recipe(world, "refund.py", stripe.url, "pi_1", "400") == ["refunded", "re_1"]
    assert [refund["amount"] for refund in stripe.refunds] == [400]


async def test_a_pull_request_is_found_though_closed_and_buried_under_others(world, github):
    def bury(*arguments, add=github.add):
        ours = add(*arguments, state="closed")
        for body in (None, "by hand", "<!-- rescind another -->"):
            add(PULL[2], body, "closed")
        return ours

    intent, github.add, github.lose_reply = await world.intent(), bury, True
    worker, call = await world.connect(), pull_request_effect(github.url, "sesame")(*PULL)
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, call, "pull")
    assert await perform(worker, intent, call, "pull") == github.pulls[0]["html_url"]
    assert states(await world.owner.cancel(intent)) == [("pull", "committed", "probed")]


async def test_what_the_services_refuse_is_not_committed(world, github, stripe):
    intent, worker = await world.intent(), await world.connect()
    github.add(PULL[2], "by hand")
    with pytest.raises(rescind.NotCommitted, match="already exists"):
        await perform(worker, intent, pull_request_effect(github.url, "sesame")(*PULL), "pull")
    with pytest.raises(rescind.NotCommitted, match="More than was paid"):
        await perform(worker, intent, refund_effect(stripe.url, "sesame")("pi_1", 1001), "refund")
    assert (len(github.pulls), stripe.refunds) == (1, [])


async def test_a_pending_refund_stays_open_until_it_succeeds(world, stripe):
    intent, stripe.status = await world.intent(), "pending"
    call = refund_effect(stripe.url, "sesame")("pi_1", 100)
    assert await perform(await world.connect(), intent, call, "refund") == rescind.Pending("re_1")
    stripe.status = "succeeded"
    for _ in range(3):
        stripe.add(100, {})
    await world.owner.cancel(intent)
    await until(lambda: any("starting_after" in request.query for request in stripe.received))
    assert not (await world.owner.receipt(intent)).settled

    stripe.refunds[0]["status"] = "succeeded"
    assert states(await world.owner.receipt(intent, wait=PATIENCE)) == [("refund", "committed", "probed")]


async def test_a_refund_that_fails_after_it_succeeded_no_longer_counts_as_paid(world, stripe):
    intent, worker, refund = await world.intent(), await world.connect(), refund_effect(stripe.url, "sesame")
    for key in ("returned", "paid"):
        await perform(worker, intent, refund("pi_1", 100), key)
    stripe.fail(stripe.refunds[0])
    # Others' refunds, which push ours to a later page. One names our operation without being its refund.
    for metadata in (None, stripe.refunds[1]["metadata"], {"rescind_intent": "other", "rescind_key": "paid"}):
        stripe.fail(stripe.add(100, metadata))

    assert await run_recipe(world, "refund.py", stripe.url) == ["returned", "re_1"]
    assert await run_recipe(world, "refund.py", stripe.url) == []

    assert (
        await refusal(perform(worker, intent, refund("pi_1", 100), "returned"))
    ).reason_code == "key_compensated"
    assert "expired_or_canceled_card" in (await world.owner.operation(intent, "returned")).detail
    assert sorted(states(await world.owner.cancel(intent))) == [
        ("paid", "committed", "reported"),
        ("returned", "compensated", "attested"),
    ]


async def test_a_refund_that_a_person_attested_can_fail_too(world, stripe):
    intent, stripe.status = await world.intent(), "pending"
    await perform(await world.connect(), intent, refund_effect(stripe.url, "sesame")("pi_1", 100), "refund")
    await (await world.connect("admin")).resolve(intent, "refund", "committed", reason="it shows as paid")
    stripe.fail(stripe.add(100, stripe.refunds[0]["metadata"] | {"rescind": "another deployment's"}))
    stripe.fail(stripe.refunds[0])
    assert await run_recipe(world, "refund.py", stripe.url) == ["returned", "re_1"]
    assert (await world.owner.operation(intent, "refund")).state == "compensated"
