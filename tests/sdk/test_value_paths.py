"""Generated values go down every path through the ledger, and must come back as they were."""

import pytest

import rescind
from rescind import Grant
from rescind.tools import Tool, ToolGate
from tests.support.generated_values import Generator, described
from tests.support.harness import perform, until

SEEDS = range(30)
PATHS = {
    "effects": ("effect", "replay", "compensation", "undone result", "clean-up"),
    "hooks": ("seal", "handle", "abort", "found result", "tool's seal"),
    "tasks": ("task", "step", "kept step", "checkpoint", "message", "child's result", "handoff"),
    "gateway": ("gateway", "gateway's result"),
}


def typed(function, kind, *names):
    function.__annotations__ = dict.fromkeys(names, kind)
    return function


async def through_effects(world, samples, arrived):
    agent, intent = await world.connect(), await world.intent()

    async def send(run, seed, kind, value):
        def act(op, value):
            arrived("clean-up" if op.key.startswith("cleanup:") else "effect", seed, value)
            return value

        def undo(op, value):
            arrived("compensation", seed, value)
            arrived("undone result", seed, op.undoes.result)

        effect = rescind.effect(name=f"act-{seed}")(typed(act, kind, "value", "return"))
        effect.compensate(undo)
        await run.register_cleanup(effect(value))
        await run.perform(effect(value), key=f"k{seed}")
        arrived("replay", seed, await run.perform(effect(value), key=f"k{seed}"))

    async with agent.run(intent, version=1) as run:
        for sample in samples:
            await send(run, *sample)
    await world.owner.undo(intent, keys=[f"k{seed}" for seed, *_ in samples], wait=0)


async def through_hooks(world, samples, arrived):
    agent = await world.connect()

    async def send(seed, kind, value):
        stopped = []

        def lose(op, value):
            raise ConnectionError

        def seal(op, value):
            arrived("seal", seed, value)
            return rescind.Committed(value)

        def tools_seal(op, value):
            arrived("tool's seal", seed, value)
            return rescind.Committed()

        def stop(op, value):
            stopped.append(op.key)
            arrived("abort", seed, value)
            if op.handle == (seed, {2: b"\xff", 1: {"a"}}):
                arrived("handle", seed, value)

        lost = rescind.effect(name=f"lose-{seed}")(typed(lose, kind, "value", "return"))
        lost.seal(seal)
        start = typed(lambda op, value: rescind.Pending((seed, {2: b"\xff", 1: {"a"}})), kind, "value")
        started = rescind.effect(name=f"start-{seed}")(start)
        started.abort(stop)
        started.seal(lambda op, value: rescind.Absent() if stopped else rescind.Pending())
        async with agent.run(intent := await world.intent(), version=1) as run:
            gate = ToolGate(run, {f"tool-{seed}": Tool(seal=typed(tools_seal, kind, "value"))})
            with pytest.raises(rescind.Ambiguous):
                await gate.call(f"tool-{seed}", {"value": value}, lambda: lose(None, None), call_id="1")
            with pytest.raises(rescind.Ambiguous):
                await run.perform(lost(value), key="lost")
            arrived("found result", seed, await run.perform(lost(value), key="lost"))
        async with agent.run(intent, version=1) as run:
            await run.perform(started(value), key="started")
        await world.owner.cancel(intent)

    for sending in [world.spawn(send(*sample)) for sample in samples]:
        await sending


async def through_tasks(world, samples, arrived):
    worker, intent = rescind.Worker(timeout=20), await world.intent()

    def declare(seed, kind):
        async def child(run, value):
            arrived("handoff" if len(run.task.attempts) > 1 else "task", seed, value)
            if len(run.task.attempts) == 1:
                await run.handoff(spawned(value))
            return value

        async def parent(run, value):
            again = len(run.task.attempts) > 1
            step = typed(lambda: None if again else value, kind, "return")
            arrived("kept step" if again else "step", seed, await run.step("step", step))
            if not again:
                await run.checkpoint(value)
                await run.send(run.task.id, value)
                await run.handoff()
            arrived("checkpoint", seed, (await run.restore(as_type=kind)).value)
            arrived("message", seed, (await run.receive(as_type=kind)).value)
            result = await run.result(await run.spawn(spawned(value)), as_type=kind)
            arrived("child's result", seed, result.value)

        spawned = worker.task(name=f"child-{seed}")(typed(child, kind, "value"))
        return worker.task(name=f"parent-{seed}")(typed(parent, kind, "value"))

    calls = [declare(seed, kind)(value) for seed, kind, value in samples]
    await world.serve(worker)
    for id in await world.owner.submit_many(calls, intent, version=1):
        await world.owner.result(intent, id, wait=60)


async def through_a_gateway(world, samples, arrived):
    def declare(seed, kind):
        def act(op, value):
            arrived("gateway", seed, value)
            return value

        return rescind.effect(name=f"act-{seed}")(typed(act, kind, "value", "return"))

    effects = [declare(seed, kind) for seed, kind, _ in samples]
    await world.connect("gateway", effects=effects)
    agent, intent = await world.connect(grants=[Grant(remote=True)]), await world.intent()
    for effect, (seed, _, value) in zip(effects, samples, strict=True):
        arrived("gateway's result", seed, await perform(agent, intent, effect(value), f"k{seed}"))


@pytest.mark.parametrize(
    ("send", "paths"),
    list(
        zip((through_effects, through_hooks, through_tasks, through_a_gateway), PATHS.values(), strict=True)
    ),
    ids=list(PATHS),
)
async def test_generated_values_come_back_as_they_were(world, send, paths):
    first = len(SEEDS) * list(PATHS.values()).index(paths)
    samples, found = [(seed, *Generator(first + seed).sample()) for seed in SEEDS], {}
    await send(world, samples, lambda path, seed, value: found.update({(path, seed): described(value)}))
    await until(lambda: len(found) == len(paths) * len(samples))
    for seed, _, value in samples:
        assert {path: found[path, seed] for path in paths} == dict.fromkeys(paths, described(value)), seed
