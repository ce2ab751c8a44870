"""Which operation a tool call is, and how one that is still running puts off its timeout."""

import asyncio
import time

import pytest

from rescind_fence import limits
from tests.support.harness import until
from tests.support.tool_calls import caller


async def test_a_replay_is_the_same_call_and_another_id_is_a_new_one(world):
    run = await caller(world)
    await run.commit(key := await run.identify("call_1"))
    assert await run.identify("call_1") == key
    assert key not in (await run.identify("call_2"), await run.identify())


async def test_an_id_that_is_used_again_is_a_new_call(world):
    run, keys = await caller(world), []
    for door in ("open", "close", "open"):
        keys.append(await run.identify("call_0", arguments={"door": door}))
        await run.commit(keys[-1])
    keys.append(await run.identify("call_0", arguments={"door": "open"}, may_replay=False))
    assert len(set(keys)) == 4


async def test_a_position_tells_a_replay_from_a_later_call_with_its_id(world):
    run, keys = await caller(world), []
    for position in map(limits.digest, (1, 2)):
        keys.append(await run.identify("call_0", position=position))
        await run.commit(keys[-1])
    assert keys[0] != keys[1]
    assert await run.identify("call_0", position=limits.digest(1), may_replay=False) == keys[0]


async def test_a_call_that_failed_runs_again_whatever_its_id(world):
    run = await caller(world)
    await run.fail(key := await run.identify("call_1"))
    assert key not in (await run.identify("call_1"), await run.identify("call_2"))


async def test_a_call_whose_outcome_was_not_heard_is_met_by_its_retry_once(world):
    old = await caller(world)
    await old.admit(key := await old.identify("call_1"))
    await old.report(key, "unknown")
    assert await old.identify("call_2") == key
    await old.report(key, "committed", heard=False)
    await world.owner.supersede(old.intent, "Fly later", expected_version=1)
    new = await caller(world, old.intent, version=2)
    assert await new.identify("call_3") == key
    assert "recorded" in await new.admit(key)
    assert await new.identify("call_4") != key


async def test_calls_made_together_each_run_and_a_refused_one_keeps_its_key(world):
    run = await caller(world)
    await run.admit(first := await run.identify("call_1"))
    second = await run.identify("call_2", awaited=[first])
    assert len({first, second, await run.identify("call_3", awaited=[first, second])}) == 3
    await run.report(first, "committed")
    assert await run.identify("call_4") == second


async def test_an_admission_links_its_call_whether_it_is_admitted_refused_or_replayed(world):
    run = await caller(world)
    asked = {"key": "seat", "effect": {"name": "book", "timeout": 600}, "arguments": {}}

    async def met(call):
        (outcome,) = await run.ok("call.outcomes", calls=[{"call": call * 32, "tool": "book"}])
        return [(made["status"], made["same"]) for made in outcome["operations"]], outcome["complete"]

    body = {"authority": run.authority, "scope": run.authority["scope"], "link": {"call": "1" * 32}} | asked
    run.tickets["seat"] = ticket = "a" * 24
    for _ in ("sent", "resent"):
        admission = await run.line.ok(run.token, "operation.admit", body, ticket)
        assert (admission["attempt"], admission["linked"]) == (1, True)
    assert "refusal" in await run.ok("operation.admit", **asked, link={"call": "2" * 32})
    await run.report("seat", "committed")
    assert "recorded" in await run.ok("operation.admit", **asked, link={"call": "3" * 32})
    assert [await met(call) for call in "1234"] == [([("done", True)], True)] * 3 + [([], False)]
    assert "digest" in (await run.send("operation.admit", **asked, link={"call": "?"}))["problem"]["message"]


async def test_a_run_that_has_been_stopped_writes_nothing(world):
    run = await caller(world)
    await run.commit(key := await run.identify("call_1"))
    await world.owner.supersede(run.intent, "Fly later", expected_version=1)
    await run.identify("call_1", arguments={"other": 1})
    assert await (await caller(world, run.intent, version=2)).identify("call_1") == key


async def test_it_reads_no_more_after_a_long_history(own, worlds):
    await asyncio.to_thread(own.start_plane, "--role", "gate", "--partitions", "1")
    world = await worlds(own)
    run = await caller(world)

    async def reads_after(calls):
        for n in range(calls):
            await (run.fail if n % 2 else run.commit)(await run.identify(f"call {calls} {n}"))
        with own.db.monitor() as monitor:
            await run.identify(f"call {calls}")
            own.db.echo("that is all")
            commands = iter(lambda: monitor.next_command()["command"], "ECHO that is all")
            return [words[:2] for words in map(str.split, commands) if run.intent in "".join(words[1:2])]

    few = await reads_after(2)
    assert {key.rpartition(":")[2] for _, key in few} == {"state", "runs", "values", "index", "operations"}
    assert await reads_after(300) == few


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"stem": "book"}, "a stem is"),
        ({"stem": f"{'x' * 190}:{'0' * 20}"}, "limit is 200"),
        ({"call_id": "call_1"}, "hexadecimal"),
        ({"awaited": ["k"] * 1001}, "limit is 1000"),
    ],
)
async def test_a_bad_request_is_named(world, body, cause):
    answer = await (await caller(world)).send("call.identify", **{"stem": f"book:{'0' * 20}"} | body)
    assert cause in answer["problem"]["message"]


async def test_an_attempt_that_keeps_extending_outlasts_its_timeout_and_one_that_stops_does_not(world):
    run = await caller(world)
    for key in ("kept up", "left"):
        await run.admit(key, timeout=2)
    # Well past the timeout of the one, so that the other's would have been seen too.
    until_at_least = time.monotonic() + 4

    async def left_behind():
        assert await run.about("operation.extend", "kept up")
        left = await world.owner.operation(run.intent, "left")
        return left.state == "ambiguous" and time.monotonic() > until_at_least

    await until(left_behind)
    assert not await run.about("operation.extend", "left")
    assert (await world.reaches(run.intent, "kept up", "ambiguous")).needs_person


async def test_nothing_is_extended_once_it_is_reported_or_revoked_even_with_no_reconciler(own, worlds):
    await asyncio.to_thread(own.start_plane, "--role", "gate", "--partitions", "1")
    world = await worlds(own)
    run = await caller(world, await world.intent(groups=["eu"]))
    await run.commit("done")
    for scope in ("trip", "hotel"):
        await run.admit(scope, scope=scope)
    await world.owner.cancel(run.intent, scope="trip")
    assert [await run.about("operation.extend", key) for key in run.tickets] == [False, False, True]
    await world.owner.pause_group("eu")
    assert not await run.about("operation.extend", "hotel")
    answer = await run.send("operation.extend", intent=run.intent, key="hotel", ticket="0" * 24)
    assert answer["problem"]["code"] == "not_found"
