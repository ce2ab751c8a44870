"""Redis goes back in time, and a cancel stays a cancel."""

import asyncio
import base64
import os
import shutil
from collections import Counter

import pytest

import rescind
from rescind import TaskCall
from tests.support.api import ok, problem
from tests.support.harness import perform, states, until
from tests.support.shop import Hold
from tests.support.tool_calls import caller, stopped_in_doubt


@pytest.fixture
async def world(own, worlds):
    own.planes = [own.start_plane("--partitions", "2")]
    return await worlds(own)


def stop_planes(own):
    """So that no replica remembers how far Redis had come."""
    while own.planes:
        own.planes.pop().kill()


async def restore(world, backup, *, planes_too=False):
    own = world.deployment
    if planes_too:
        stop_planes(own)
    await asyncio.to_thread(own.restore, backup)
    if planes_too:
        own.planes.append(await asyncio.to_thread(own.start_plane, "--partitions", "2"))
        await world.no_stop_was_unjournalled()


async def needing_admin(world):
    async def found():
        return [p for p in await world.root.partitions() if p.needs_admin]

    return await until(found)


def lose_journal(own):
    own.nats.child.kill()
    shutil.rmtree(own.nats.folder)
    own.nats.start()


@pytest.mark.parametrize("planes_too", [False, True])
@pytest.mark.parametrize("how", ["an old backup", "a flush"])
async def test_a_cancel_and_its_account_survive(world, own, board, how, planes_too):
    intent, worker, pay = await world.intent(), await world.connect(), board.effect("pay")
    await perform(worker, intent, pay(1), "early")
    backup = own.back_up() if how == "an old backup" else None
    await perform(worker, intent, pay(2), "late")
    before = await world.owner.cancel(intent, wait=20)
    await world.journalled()
    history = await world.owner.history(intent)
    assert not before.unjournalled

    await restore(world, backup, planes_too=planes_too)
    with pytest.raises(rescind.Revoked, match="cancelled"):
        await perform(worker, intent, pay(3), "revived")
    assert await world.owner.receipt(intent) == before
    *kept, recovered, _ = await world.owner.history(intent)
    assert (kept, recovered.kind, len(board.writes)) == (history, "recovered", 2)


async def test_a_flush_under_a_running_redis_is_restored_key_for_key(world, own, board, worker):
    @worker.task
    async def job(run, n):
        return await run.step("s", lambda: n)

    await world.policy("rules: [{effect: nothing, then: deny}]")
    drain, intent = await world.serve(worker), await world.intent(groups=["g"], budget={"execution": 9})
    big = os.urandom(30_000).hex()
    for id in await world.owner.submit_many([job(big + str(n)) for n in range(40)], intent, version=1):
        await world.task_when(intent, id, "succeeded")
    await perform(await world.connect(), intent, board.effect("pay")(1), "pay")
    await drain()
    await world.owner.cancel_group("g")
    await world.receipt_when(intent, lambda receipt: receipt.reconciled)
    await world.walked("g")
    await world.journalled()

    def contents():
        readers = {"hash": own.db.hgetall, "list": lambda key: own.db.lrange(key, 0, -1)}
        readers["zset"] = lambda key: own.db.zrange(key, 0, -1)
        lasting = (
            key
            for key in own.db.scan_iter()
            if key.split(":")[2] in ("intent", "tokens", "policies", "groups")
        )
        return {key: readers[own.db.type(key)](key) for key in lasting}

    before = contents()
    own.db.flushall()
    await until(lambda: own.db.exists("rescind:{0}:layout"))
    await world.reopened()
    after = contents()
    for key in before:
        if key.endswith(":history"):
            after[key].pop()
        elif key.endswith(":state"):
            for field in ("head", "revision", "epoch", "skips", "skipped"):
                assert before[key].pop(field, None) != after[key].pop(field)
    assert after == before
    assert len(before) > 6


async def test_a_plain_restart_costs_nothing(world, own, board):
    intent = await world.intent()
    run, _ = await world.idle_run(await world.connect(), intent)
    await asyncio.to_thread(lambda: (own.redis.child.kill(), own.redis.start()))
    await run.perform(board.effect("pay")(1), key="pay")
    receipt = await world.owner.cancel(intent, wait=20)
    assert (receipt.certain, receipt.cause.epoch) == (True, 2)
    await world.reopened()
    assert [(p.generation, p.incarnation) for p in await world.root.partitions()] == [(2, 0)] * 2


async def test_after_a_loss_leases_are_gone_numbers_are_fresh_and_open_work_is_in_doubt(
    world, own, cli, tmp_path
):
    worker, live, ended = await world.connect(), await world.intent(), await world.intent()
    await asyncio.gather(*(world.intent(groups=["unused"]) for _ in range(4)))
    backup = own.back_up()
    run, stopped = await world.idle_run(worker, live)
    await world.owner.cancel(ended, wait=20)
    await world.journalled()
    issued = await world.owner.history(live)

    await restore(world, backup)
    assert (await stopped).kind == "lease_lost"
    await world.reopened()
    assert (await world.owner.history(live, after=issued[-1].sequence + 5))[0].kind == "recovered"
    await world.idle_run(worker, live)

    doubted = await world.owner.cancel(live, wait=20)
    assert (doubted.outcome, doubted.settled, doubted.certain) == ("no_effect_found", True, False)
    assert doubted.incomplete
    assert "Nothing took effect" not in doubted.summary
    assert "lost data" in (await world.owner.progress(live)).line
    assert "lost data" in (await world.owner.undo(live, dry_run=True)).summary
    assert (await world.owner.receipt(ended)).certain
    await world.owner.cancel_group(rescind.WHOLE_TENANT)
    assert not (await world.owner.group_receipt(rescind.WHOLE_TENANT)).certain
    unused = await world.owner.group_receipt("unused")
    assert unused.outcomes == Counter(line.outcome for line in await world.owner.group_outcomes("unused"))

    history, replay = await world.owner.history(live), await world.owner.replay(live)
    assert [event.sequence for event in history] == sorted({event.sequence for event in history})
    assert await world.owner.history(live, after=history[-3].sequence) == history[-2:]
    assert (replay.epoch, replay.sequence) == (doubted.cause.epoch, history[-1].sequence)
    assert doubted.cause.epoch > 10**9
    assert [each.fenced_by for each in replay.runs][-1] == doubted.cause.epoch
    (file := tmp_path / "export.jsonl").write_text("".join([line async for line in world.owner.export(live)]))
    assert (await cli("replay", "--from", file, "--json"))["epoch"] == doubted.cause.epoch
    assert run.token.revoked


async def test_a_worker_declares_an_admission_that_neither_redis_nor_the_journal_has(world, own):
    intent, hold, paid = await world.intent(), Hold(), []

    @rescind.effect(timeout=60)
    def pay(op):
        hold()
        paid.append(op.attempt)

    # The replica's own way to JetStream is cut, while calls still reach it.
    proxy = await world.proxy()
    stop_planes(own)
    own.planes.append(await asyncio.to_thread(own.start_plane, nats_port=proxy.port))
    worker = await world.connect()
    await world.accounted_for(1)
    await world.journalled()
    backup = own.back_up()
    with proxy.trap(lambda message: message.subject.startswith("rescind.journal")):
        paying = world.spawn(perform(worker, intent, pay(), "pay"))
        await until(lambda: hold.arrivals)
        await restore(world, backup)
    await world.reopened()

    assert states(await world.owner.cancel(intent)) == [("pay", "in_flight", None)]
    hold.release()
    await asyncio.wait([paying])
    receipt = await world.receipt_when(intent, lambda receipt: receipt.settled)
    assert (states(receipt), receipt.certain, paid) == ([("pay", "committed", "reported")], False, [1])
    assert (await world.events(intent, "admitted"))[0].details["redeclared"]
    assert (await world.owner.explain(intent, "pay")).operation.state == "committed"


async def test_with_nats_down_a_changed_redis_admits_nothing_and_still_takes_cancels(world, own):
    intent, api, agent = await world.intent(), await world.http(), await world.http("worker")
    run = ok(await agent.post(f"/intents/{intent}/runs", json={"version": 1}), 201)["run"]
    own.nats.child.kill()
    await asyncio.to_thread(lambda: (own.redis.child.kill(), own.redis.start()))

    operation = {"key": "k", "effect": {"name": "pay"}}
    refused, receipt = await asyncio.gather(
        agent.post(f"/intents/{intent}/runs/{run}/admit", json=operation),
        api.post(f"/intents/{intent}/cancel", headers={"Idempotency-Key": "k"}),
    )
    assert "compared with the journal" in problem(refused, 503, "unavailable")["detail"]
    claims = [ok(receipt)[name] for name in ("fenced", "settled", "certain", "unjournalled")]
    assert claims == [True, False, False, True]

    await asyncio.to_thread(own.nats.start)
    await world.reopened()
    problem(await agent.post(f"/intents/{intent}/runs/{run}/admit", json=operation), 409, "refused")
    assert (await world.owner.receipt(intent)).cause.actor == "owner"


async def test_a_cancel_made_while_nats_was_down_says_so_and_its_loss_closes_the_partition(world, own):
    intent, api, worker = await world.intent(), await world.http(), await world.connect(timeout=1)
    admin = await world.connect("admin")
    await world.journalled()
    backup = own.back_up()
    own.nats.child.kill()
    assert ok(await api.post(f"/intents/{intent}/cancel?wait=0.1"))["unjournalled"]
    await restore(world, backup)
    await asyncio.to_thread(own.nats.start)

    [closed] = await needing_admin(world)
    assert f"intent.cancel of {intent!r}" in closed.closed
    with pytest.raises(rescind.Unavailable, match="closed to new work") as refused:
        await worker.run(intent, version=1).__aenter__()
    assert intent not in str(refused.value)
    with pytest.raises(rescind.Conflict, match="known to have lost"):
        await world.root.recover("nothing_lost", reason="a guess")
    with pytest.raises(rescind.Forbidden, match="root"):
        await admin.recover("accept_loss", reason="not mine to say")
    assert not (await world.owner.cancel(intent)).certain
    assert await world.root.recover("accept_loss", reason="cancelled again") == [closed.partition]
    await world.reopened()


@pytest.mark.parametrize("ruling", ["nothing_lost", "accept_loss"])
async def test_when_the_journal_is_lost_too_an_admin_decides(world, own, cli, ruling):
    intent, root = await world.intent(), {"RESCIND_TOKEN": own.root_token}
    await world.journalled()
    stop_planes(own)
    await asyncio.to_thread(lose_journal, own)
    await restore(world, own.back_up(), planes_too=True)

    assert "the journal has lost data" in await cli("recover", exits=8, **root)
    await cli("recover", f"--{ruling.replace('_', '-')}", "--reason", "I looked", **root)
    await world.reopened()
    assert (await world.owner.cancel(intent)).certain is (ruling == "nothing_lost")


@pytest.mark.parametrize("remedy", ["a newer backup", "accept_loss"])
async def test_a_backup_older_than_the_journal_stays_closed_and_keeps_the_cancels_made_meanwhile(
    world, own, remedy
):
    ids = [await world.intent(id=f"order-{n}") for n in range(6)]
    too_old = own.back_up()
    for id in ids:
        await world.owner.pause(id)
    await asyncio.to_thread(lose_journal, own)
    for id in ids:
        await world.owner.resume(id)
        await world.owner.pause(id)
        await world.owner.resume(id)
    await world.journalled()
    newer = own.back_up()
    assert not (await world.owner.cancel(ids[0])).unjournalled

    await restore(world, too_old, planes_too=True)
    assert "does not reach back" in (await needing_admin(world))[0].closed
    meanwhile = await world.owner.cancel(ids[1])
    assert (meanwhile.fenced, meanwhile.certain, meanwhile.unjournalled) == (True, False, False)
    if remedy == "accept_loss":
        await until(lambda: all_need_admin(world))
        await world.root.recover(remedy, reason="there is no newer backup")
    else:
        await restore(world, newer)
        await until(lambda: no_gap(world))
        await world.no_stop_was_unjournalled()
    await world.reopened()
    assert [(await world.owner.get(id)).status for id in ids[:3]] == ["cancelled", "cancelled", "active"]
    assert (await world.owner.receipt(ids[0])).certain is (remedy == "a newer backup")


async def no_gap(world):
    return all("does not reach back" not in p.closed for p in await world.root.partitions())


async def all_need_admin(world):
    return all(p.needs_admin for p in await world.root.partitions())


async def test_a_revoked_token_and_a_policy_are_restored_as_well(world, own, board):
    intent = await world.intent()
    token, principal = await world.root.create_token("leaver", "owner", tenant=world.tenant)
    backup = own.back_up()
    await world.root.revoke_token(principal.id)
    await world.policy("rules: [{effect: pay, then: deny}]")
    await restore(world, backup, planes_too=True)
    await world.reopened()

    with pytest.raises(rescind.Forbidden):
        await rescind.connect(own.nats.url("people"), token).__aenter__()
    with pytest.raises(rescind.Refused, match="policy"):
        await perform(await world.connect(), intent, board.effect("pay")(1), "pay")


async def test_a_token_that_a_backup_brings_back_reads_nothing_meanwhile(world, own):
    intent, api = await world.intent(), await world.http()
    await world.journalled()
    # As when the shard with the tokens alone is restored.
    own.nats.child.kill()
    own.db.hdel("rescind:{0}:continuity", "primary")

    async def refused():
        return "tokens are being compared" in (await api.get(f"/intents/{intent}")).text

    await until(refused)
    assert ok(await api.post(f"/intents/{intent}/cancel"))["fenced"]


async def test_a_second_loss_is_restored_across_the_first_with_two_replicas_at_work(world, own):
    own.planes.append(await asyncio.to_thread(own.start_plane))
    intent, backup = await world.intent(), own.back_up()
    epochs = []
    for _ in range(2):
        epochs.append((await world.owner.pause(intent)).epoch)
        await world.owner.resume(intent)
        await world.journalled()
        await restore(world, backup)
        await world.reopened()
    kinds = [event.kind for event in await world.events(intent, "paused", "resumed", "recovered")]
    assert kinds == ["paused", "resumed", "recovered"] * 2
    assert epochs[0] < epochs[1] < (await world.owner.get(intent)).epoch


async def test_a_waiting_cancel_that_lingers_in_the_journal_does_not_cancel_again(world, own):
    intent, api = await world.intent(), await world.http()
    own.nats.child.kill()
    await asyncio.to_thread(lambda: (own.redis.child.kill(), own.redis.start()))
    ok(await api.post(f"/intents/{intent}/cancel"))
    [key] = own.db.keys("*:waiting-cancels")
    [waiting] = own.db.zrange(key, 0, -1)
    await asyncio.to_thread(own.nats.start)
    await world.reopened()
    await world.owner.reopen(intent, expected_version=2)
    assert [answer for answer in own.db.keys("*:answer:*") if own.db.ttl(answer) > 365 * 86_400]

    own.db.zadd(key, {waiting: 0})
    await asyncio.to_thread(lambda: (own.redis.child.kill(), own.redis.start()))
    await world.reopened()
    assert ((await world.owner.get(intent)).status, own.db.exists(key)) == ("active", 0)


async def test_a_transaction_larger_than_a_message_is_journalled_in_parts(world, own):
    intent, noise = await world.intent(), lambda: base64.b85encode(os.urandom(40_000)).decode()
    ids = await world.owner.submit_many([TaskCall("t", {"n": noise()}) for _ in range(40)], intent, version=1)
    # Starting them again rewrites 32 in one transaction.
    await world.owner.supersede(intent, "Again", expected_version=1)
    await until(lambda: restarted(world, intent, 40))
    await world.journalled()
    before = [await world.owner.task(intent, id) for id in ids]
    await restore(world, None, planes_too=True)
    assert [await world.owner.task(intent, id) for id in ids] == before


async def restarted(world, intent, count):
    return sum(event.details["count"] for event in await world.events(intent, "tasks_restarted")) == count


@pytest.mark.parametrize("how", ["an old backup", "a flush"])
async def test_a_failed_call_and_an_unfenced_ability_survive(world, own, how):
    backup = own.back_up() if how == "an old backup" else None
    intent = await stopped_in_doubt(world)
    await world.journalled()
    await restore(world, backup, planes_too=True)
    await world.reopened()
    receipt = await world.owner.receipt(intent)
    assert (receipt.settled, receipt.certain, receipt.incomplete) == (True, False, False)
    assert (receipt.failed, receipt.unfenced) == (1, ("web_search",))


async def test_a_failed_call_and_an_unfenced_ability_that_are_lost_leave_doubt(world, own):
    failing, searching = await caller(world), await caller(world)
    backup = own.back_up()
    await failing.fail("seat")
    await searching.declare("web_search")
    await world.journalled()
    stop_planes(own)
    await asyncio.to_thread(lose_journal, own)
    await restore(world, backup, planes_too=True)

    async def ruled():
        await world.root.recover("accept_loss", reason="both were lost")
        return all(p.verified and not p.closed for p in await world.root.partitions())

    await until(ruled)
    for run in (failing, searching):
        receipt = await world.owner.cancel(run.intent)
        assert (receipt.failed, receipt.unfenced) == (0, ())
        assert (receipt.outcome, receipt.certain, receipt.incomplete) == ("no_effect_found", False, True)
