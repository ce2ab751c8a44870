"""A worker cannot report on, declare again, or answer for what it was not given."""

import asyncio
import json

import pytest

import rescind
from rescind_fence import subjects
from tests.support.every_request import INTENT, NOTHING, bodies, code, furnish, line_to
from tests.support.harness import perform, until

OF_A_RUN = """run.get run.check run.tell operation.admit operation.enquire operation.report
    operation.report_state cleanup.register gateway.perform kept.save mail.send budget.spend
    artifact.keep question.ask operation.extend run.unfenced call.identify""".split()  # noqa: SIM905


async def test_knowing_anothers_run_and_ticket_gives_a_worker_nothing(world):
    async with line_to(world.deployment) as line:
        things = await furnish(world, line, (await world.profile("admin")).token)
        thief, asked = (await world.profile("worker", actor="thief")).token, bodies(things)
        before = await world.owner.history(INTENT)
        for method in OF_A_RUN:
            answer = await line.call(thief, method, asked[method])
            assert code(answer) == "forbidden" or (answer.get("body") or {}).get("refusal"), (method, answer)
        assert (await line.ok(thief, "heartbeat", asked["heartbeat"]))["lost_leases"]
        assert await world.owner.history(INTENT) == before

        # Not even the holder, with a token that is not granted the effect.
        narrowed = (await world.profile("worker", actor="admin", grants=[rescind.Grant("refund")])).token
        for method in ("report", "extend", "report_state", "redeclare", "admit", "enquire", "get"):
            assert (
                code(await line.call(narrowed, f"operation.{method}", asked[f"operation.{method}"]))
                == "forbidden"
            )
        assert code(await line.call(narrowed, "effects.offer", asked["effects.offer"])) == "forbidden"
        # With no loss, there is nothing to declare again.
        assert await line.ok(thief, "operation.redeclare", asked["operation.redeclare"]) is False
        assert await world.owner.history(INTENT) == before


async def test_after_a_loss_a_worker_declares_nothing_under_anothers_run_or_operation(own, worlds):
    await asyncio.to_thread(own.start_plane, "--partitions", "1")
    world = await worlds(own)
    holder = (await world.profile("admin")).token
    thief = (await world.profile("worker", actor="thief")).token
    refunder = (await world.profile("worker", grants=[rescind.Grant("refund")])).token
    async with line_to(own) as line:
        things = await furnish(world, line, holder)
        await world.journalled()
        backup = own.back_up()
        await world.owner.cancel(await world.intent())
        await asyncio.to_thread(own.restore, backup)
        await until(lambda: world.events(INTENT, "recovered"))
        await world.reopened()

        async def declare(token, **changes):
            body = bodies(things)["operation.redeclare"]
            return await line.call(token, "operation.redeclare", body | {"admit": body["admit"] | changes})

        for answer in (
            await declare(thief),
            await declare(thief, holder="admin"),
            await declare(holder, authority=things["authority"] | {"scope": "a"}, scope="a"),
            await declare(refunder, authority=NOTHING["authority"]),
            await declare(refunder, authority=NOTHING["authority"], key="k", effect={"name": "refund"}),
        ):
            assert code(answer) == "forbidden", answer
        assert len(await world.events(INTENT, "admitted")) == 1
        assert (await declare(holder))["body"] is True


@pytest.mark.parametrize("whose", ["ungranted", "remote", "foreign", "viewer", "unknown"])
async def test_a_finding_is_not_believed_without_the_grant(world, whose):
    options = {
        "ungranted": {"grants": [rescind.Grant("refund")]},
        "remote": {"grants": [rescind.Grant("pay", remote=True)]},
        "foreign": {"tenant": f"{world.tenant}:other"},
    }.get(whose, {})
    role = "viewer" if whose == "viewer" else "worker"
    token = "rsc_x" if whose == "unknown" else (await world.profile(role, **options)).token

    @rescind.effect
    async def pay(op):
        raise ConnectionError

    @pay.probe
    async def _(op):
        return rescind.Committed("the truth")

    intent, proxy, forged = await world.intent(), await world.proxy(), []
    worker = await world.connect(via=proxy, effects=[pay])

    def forge(message):
        forged.append(lie := json.loads(message.payload) | {"token": token, "evidence": "sealed"})
        message.saying(json.dumps(lie | {"finding": {"found": "absent"}}).encode()).deliver()

    def first_finding(message):
        return (
            message.subject.startswith(subjects.FINDINGS) and b"the truth" in message.payload and not forged
        )

    with proxy.divert(first_finding, forge):
        world.spawn(perform(worker, intent, pay(), "k"))
        await world.reaches(intent, "k", "committed")
    assert forged
    assert "not_committed" not in str(await world.owner.history(intent))
