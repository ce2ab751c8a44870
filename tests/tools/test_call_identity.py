"""The same call is the same in every process, after a compatible deploy, and after an upgrade."""

import hashlib
import os
import subprocess
import sys
import uuid
from datetime import timedelta
from decimal import Decimal

import msgspec
import pytest
from pydantic import BaseModel, Field, SecretStr

import rescind
from rescind._connection.calls import encode, new_id
from rescind_fence import limits
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.findings import Committed
from rescind_fence.model.operations import Admit, Report
from tests.support.harness import perform, refusal, until
from tests.support.paths import ROOT


class Before(BaseModel):
    cents: float


class After(BaseModel):
    cents: float
    tags: list[str] = Field(default_factory=list)
    memo: str = "none"
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Rich(BaseModel):
    tags: set[str]
    key: SecretStr
    within: timedelta = timedelta(days=400)


def deploys(paid):
    @rescind.effect(name="pay")
    def before(op, payment):
        paid.append(payment)
        return "paid"

    @rescind.effect(name="pay")
    def after(op, payment, rush: bool = False, *more):
        paid.append(payment)

    return before, after


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (5, 5.0, True),
        (Decimal("5.10"), Decimal("5.1"), True),
        ({"b": [1.0], "a": 2}, {"a": 2.0, "b": [1]}, True),
        (Before(cents=5), After(cents=5), True),
        (After(cents=5), After(cents=5), True),
        (1, True, False),
        (2**53 + 1, float(2**53), False),
        ("5.10", "5.1", False),
        ({"a": 1}, {"a": 1, "b": None}, False),
        (Before(cents=5), After(cents=5, memo="more"), False),
        (Before(cents=5), After(cents=5, tags=["more"]), False),
        (After(cents=5), After(cents=5, id=uuid.UUID(int=1)), False),
    ],
)
async def test_a_key_is_replayed_just_for_the_same_call(world, first, second, same):
    agent, intent, (before, after) = await world.connect(), await world.intent(), deploys(paid := [])
    await perform(agent, intent, before(first), "k")
    assert (await refusal(perform(agent, intent, after(first, rush=True), "k"))).reason_code == "key_conflict"
    if same:
        assert await perform(agent, intent, after(second), "k") == "paid"
    else:
        assert (await refusal(perform(agent, intent, after(second), "k"))).reason_code == "key_conflict"
    assert paid == [first]


async def test_a_repeat_of_what_was_not_found_has_the_first_attempts_generated_id_and_idempotency_key(world):
    sent, agent, intent = [], await world.connect(), await world.intent()

    @rescind.effect(idempotent=True, timeout=0.2)
    def pay(op, payment: After):
        sent.append((op.idempotency_key, payment))
        if op.attempt == 1:
            raise ConnectionError

    pay.probe(lambda op, payment: rescind.Absent())
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, pay(After(cents=5)), "k")
    await perform(agent, intent, pay(After(cents=5)), "k")
    assert sent == [sent[0]] * 2


async def test_an_operation_that_the_first_release_stored_is_replayed(world):
    (_, after), agent, intent = deploys(paid := []), await world.connect(), await world.intent()
    stored = {"payment": {"key": "**********", "tags": ["c", "a", "b"], "within": "P1Y35D"}}
    async with agent.run(intent, version=1) as run:
        caller, ticket = agent._session.caller, new_id()
        request = Admit(run._state.authority, "", "k", after._spec, stored)
        await caller.send(request, encode(request), ticket)
        await caller.call(Report(intent, "", "k", ticket, Committed("paid")))
        assert (await run.perform(after(Rich(tags={"a", "b", "c"}, key="s3cret")), key="k"), paid) == (
            "paid",
            [],
        )


@pytest.mark.parametrize("first_release", [False, True])
async def test_a_task_that_goes_on_after_a_deploy_finds_its_children_and_clean_ups(world, first_release):
    old, new, ran, intent = rescind.Worker(timeout=20), rescind.Worker(timeout=20), [], await world.intent()
    old_unlock = rescind.effect(name="unlock")(lambda op, what, force=False: ran.append("unlock"))
    new_unlock = rescind.effect(name="unlock")(lambda op, what, force=False, why="": ran.append("unlock"))
    old_child = rescind.Worker().task(name="child")(lambda run, n, size=1: None)
    new_child = new.task(name="child")(lambda run, n, size=1, memo=None: ran.append(n))

    @old.task(name="parent")
    async def before(run):
        if first_release:
            spelled = rescind.TaskCall("child", {"n": 5, "size": 1})
            place = run.task.id, 1, "", []
            digest = hashlib.sha256(msgspec.json.encode((place, spelled), order="sorted")).hexdigest()
            await run.spawn(spelled, task_id=f"child-{digest[:16]}")
            await run.spawn(rescind.TaskCall("child", {"n": 6, "size": 1}), task_id="named")
            await run._state.ask(RegisterCleanup(run._state.authority, "", old_unlock._spec, {"what": "db"}))
        else:
            await run.spawn(old_child(5))
            await run.spawn(old_child(6), task_id="named")
            await run.register_cleanup(old_unlock("db"))
        ran.append("before")
        await run.receive("never")

    @new.task(name="parent")
    async def after(run):
        await run.register_cleanup(new_unlock("db"))
        await run.result(await run.spawn(new_child(5)))
        await run.result(await run.spawn(new_child(6), task_id="named"))

    drain = await world.serve(old)
    task = await world.owner.submit(before(), intent, version=1)
    await until(lambda: ran)
    await drain()
    await world.serve(new)
    await world.owner.result(intent, task, wait=30)
    assert len((await world.owner.tasks(intent)).items) == 3
    assert len(await world.events(intent, "cleanup_registered")) == 1


async def test_clean_ups_that_differ_in_a_generated_name_are_each_registered(world):
    @rescind.effect
    def remove(op, folder: After): ...

    first, intent = After(cents=0), await world.intent()
    async with (await world.connect()).run(intent, version=1) as run:
        for folder in (first, After(cents=0), first):
            await run.register_cleanup(remove(folder))
    assert len(await world.events(intent, "cleanup_registered")) == 2


async def test_a_step_is_run_again_for_a_mapping_in_another_order_and_for_another_secret(world):
    agent, intent, ran = await world.connect(), await world.intent(), []
    given = [
        {"a": 1, "b": 2},
        {"a": 1, "b": 2},
        {"b": 2, "a": 1},
        SecretStr("one"),
        SecretStr("one"),
        SecretStr("two"),
    ]
    for number, value in enumerate(given):
        async with agent.run(intent, version=1) as run:
            await run.step(rescind.Step("s", ["objective"]), lambda _, n=number: ran.append(n), value)
    assert ran == [0, 2, 3, 5]
    assert rescind._values.digest_of("it", [{"a": {1, 2}}]) == limits.digest([{"a": [1, 2]}])


def test_a_tool_calls_identity_is_the_same_in_every_process():
    script = """if True:
        from rescind._effects.tool_effect import ToolEffect, unbound
        from rescind_fence.model.operations import EffectSpec
        from tests.tools.test_call_identity import After, Rich
        odd = [object(), {frozenset("ab"), frozenset("cd"), "e", None}, float("nan"), lambda: None]
        given = {"a": Rich(tags=set("abcdef"), key="s3cret"), "b": After(cents=5), "c": odd}
        call = ToolEffect(unbound, EffectSpec("tool"), None).call(given, print)
        print(call.identity, call.secrets)
    """
    seen = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=ROOT,
            text=True,
        )
        for seed in "12"
    }
    [identity] = seen
    assert ("'b': {'cents': 5}" in identity, "s3cret" in identity) == (True, False)
