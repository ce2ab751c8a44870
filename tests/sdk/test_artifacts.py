import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import rescind
from rescind import Step
from tests.support.harness import perform, refusal, validities


@pytest.fixture
async def agent(world):
    return await world.connect()


@pytest.fixture
async def intent(world):
    return await world.intent(parameters={"a": 1, "b": 1})


async def test_what_declares_nothing_depends_on_the_whole_version_and_a_pause_spoils_nothing(
    world, agent, intent
):
    async with agent.run(intent, version=1) as run:
        await run.keep("plain", 1)
        await run.keep("chosen", 1, if_changed="reverify")
        await run.keep("absent", 1, depends_on=["parameters.c?"])
        await run.keep("ruled", 1, depends_on=["policy"])
    await world.owner.pause(intent)
    assert set((await validities(agent, intent)).values()) == {"reusable"}
    await world.owner.amend(intent, expected_version=1, parameters={"a": 2})
    assert await validities(agent, intent) == {
        "plain": "invalid",
        "chosen": "reverify",
        "absent": "reusable",
        "ruled": "reusable",
    }
    await world.policy("rules: []")
    await world.owner.amend(intent, expected_version=2, parameters={"c": 0})
    assert "reusable" not in (await validities(agent, intent)).values()


async def test_cancelled_work_is_history_even_after_a_reopening(world, agent, intent):
    async with agent.run(intent, version=1) as run:
        inner = await run.within("part").keep("inner", 1, depends_on=["parameters.a"])
        await run.keep("outer", 1, depends_on=[inner])
        await run.keep("beside", 1, depends_on=["parameters.a"])
    await world.owner.cancel(intent, scope="part")
    await world.owner.reopen(intent, scope="part", expected_version=2)
    assert await validities(agent, intent) == {
        "inner": "historical_only",
        "outer": "invalid",
        "beside": "reusable",
    }


async def test_a_new_revision_supersedes_the_old_and_spoils_what_rested_on_it(world, agent, intent):
    async with agent.run(intent, version=1) as run:
        source = await run.keep("source", "old", kind="evidence")
        await run.keep("top", 1, depends_on=[await run.keep("middle", 1, depends_on=[source])])
        assert (await run.keep("source", "old", kind="evidence")).id == source.id
        assert (await run.artifact("top")).validity == "reusable"
        await run.keep("source", "new", kind="evidence")
        assert (await run.artifact("top")).why == "it rests on 'middle'"
        assert (await run.keep("late", 1, depends_on=[source])).validity == "invalid"
        with pytest.raises(rescind.Invalid, match="revision that it replaces"):
            await run.keep("source", "newer", depends_on=[source])
    evidence = (await world.owner.ledgers(intent)).evidence
    assert [each.validity for each in evidence] == ["reusable", "historical_only"]
    assert (await world.owner.artifact(intent, source.id)).value == "old"


async def test_a_resource_that_moves_spoils_what_was_reasoned_on_it(world, agent, intent):
    async with agent.run(intent, version=1) as run:
        await run.keep("scan", 1, depends_on=[await run.observe("row 7", 3)])
    await world.owner.observe(intent, "row 7", 4)
    assert (await agent.artifact(intent, "scan")).why == "'row 7' has moved from '3' to '4'"


async def test_a_run_beside_an_amended_scope_keeps_its_own_view(world, agent, intent, board):
    run, _ = await world.idle_run(agent, intent, scope="front")
    made = await run.keep("page", "p", kind="candidate", depends_on=["parameters.a"])
    await world.owner.amend(intent, expected_version=1, scope="back", parameters={"a": 2})
    decision = await refusal(
        perform(agent, intent, board.effect("put")("p"), "2", version=2, scope="back", candidate=made)
    )
    await run.perform(board.effect("put")("p"), key="1", candidate=made)
    assert (decision.reason_code, board.writes) == ("candidate_invalid", ["put p"])


async def test_the_gate_judges_a_deep_candidate_itself_with_no_reconciler(worlds, own, board):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    intent, agent, put = (
        await world.intent(parameters={"a": 1, "b": 1}),
        await world.connect(),
        board.effect("put"),
    )
    async with agent.run(intent, version=1) as run:
        node = await run.keep("0", 0, depends_on=["parameters.a"])
        for depth in range(1, 300):
            node = await run.keep(str(depth), depth, kind="candidate", depends_on=[node])
    await world.owner.amend(intent, expected_version=1, parameters={"b": 2})
    await perform(agent, intent, put(299), "kept", version=2, candidate=node)
    await world.owner.amend(intent, expected_version=2, parameters={"a": 2})
    assert (
        await refusal(perform(agent, intent, put(299), "spoilt", version=3, candidate=node))
    ).reason_code == "candidate_invalid"
    assert board.writes == ["put 299"]


async def test_policy_wants_a_standing_check_of_the_very_thing_that_is_committed(world, agent, intent, board):
    await world.policy("rules: [{then: require_verification, checks: [tests, lint]}]")
    merge = board.effect("merge")
    async with agent.run(intent, version=1) as run:

        async def why(what, **options):
            return (await refusal(run.perform(merge(what), key="merge", **options))).message

        patch, other = await run.keep("patch", "p", kind="candidate"), await run.keep("other", "q")
        assert "no candidate" in await why("p")
        await run.verify("tests", True, of=patch)
        await run.verify("lint", True, of=other)
        assert "'lint' has not been made" in await why("p", candidate=patch)
        await run.verify("lint", True, of=patch, depends_on=[await run.observe("rules", 1)])
        assert "not one of the call's arguments" in await why("q", candidate=patch)
        await run.observe("rules", 2)
        assert "'lint' has to be made again" in await why("p", candidate=patch)
        await run.verify("lint", False, of=patch)
        assert "'lint' failed" in await why("p", candidate=patch)
        await run.verify("lint", True, of=patch)
        await run.perform(merge("p"), key="merge", candidate=patch)
    assert board.writes == ["merge p"]


async def test_a_candidate_is_judged_on_the_state_that_the_reader_finds(world, agent, intent, board):
    push = board.effect("push")
    push.read_state(lambda op, what: rescind.StateRef("main", "new"))
    async with agent.run(intent, version=1) as run:
        patch = await run.keep("patch", "p", kind="candidate", depends_on=[await run.observe("main", "old")])
        decision = await refusal(run.perform(push("p"), key="push", state="new", candidate=patch))
    assert (decision.reason_code, board.writes) == ("candidate_invalid", [])


async def test_a_state_that_cannot_be_read_admits_nothing_but_a_committed_key_is_still_replayed(
    agent, intent, board
):
    push, answers = board.effect("push"), [7, 8]
    push.read_state(lambda op, what: answers.pop(0))
    async with agent.run(intent, version=1) as run:
        assert [await run.perform(push(1), key="1", state=7) for _ in range(2)] == ["push 1"] * 2
        assert (
            await refusal(run.perform(push(2), key="2", state=8, wait=0))
        ).reason_code == "state_unreadable"
    assert board.writes == ["push 1"]


@pytest.mark.parametrize("part", ["parameters.aa", "a", "parameters.a.b", "objectives", 7])
async def test_a_misspelt_dependency_is_an_error(agent, intent, part):
    async with agent.run(intent, version=1) as run:
        for keeping in (
            run.keep("x", 1, depends_on=[part]),
            run.step(Step("x", [part]), int),
            run.cache_key(depends_on=[part]),
        ):
            with pytest.raises(rescind.Invalid, match=r"parameter|part"):
                await keeping


async def test_a_cache_key_changes_exactly_when_an_artifact_on_its_terms_would(world, agent, intent):
    async def keys(version):
        async with agent.run(intent, version=version) as run:
            base = await run.artifact("base") or await run.keep("base", 1, depends_on=["parameters.a"])
            terms = [], ["parameters.a"], ["parameters.b"], [base]
            return [await run.cache_key("x", depends_on=on) for on in terms] + [await run.cache_key("y")]

    first = await keys(1)
    assert (await keys(1), len(set(first))) == (first, 5)
    await world.owner.amend(intent, expected_version=1, parameters={"b": 2})
    assert [a == b for a, b in zip(first, await keys(2), strict=True)] == [False, True, False, True, False]
    await world.owner.amend(intent, expected_version=2, parameters={"a": 2})
    assert not set(first) & set(await keys(3))


async def test_a_step_that_leaves_something_of_its_version_behind_is_run_again(world, agent, intent, board):
    ran, lock, book = [], board.effect("lock"), board.effect("book", undo="unbook")

    async def refused(run):
        await refusal(run.perform(board.effect("drop", authority="privileged")(1), key="drop", wait=0))

    bodies = {
        "pure": lambda run: asyncio.sleep(0),
        "booked": lambda run: run.perform(book(1), key="1"),
        "undone": lambda run: run.perform(book(2), key=f"2 under {run.version}"),
        "cleaned": lambda run: run.register_cleanup(lock(1)),
        "spawned": lambda run: run.spawn(rescind.TaskCall("child", {})),
        "nested": lambda run: run.step(Step("inner", ["parameters.b"]), int),
        "kept": lambda run: run.keep("made", 1, depends_on=["parameters.b"]),
        "refused": refused,
    }

    async def work(version):
        async def body(run, name):
            ran.append((version, name))
            await bodies[name](run)

        async with agent.run(intent, version=version) as run:
            for name in bodies:
                await run.step(Step(name, ["parameters.a"]), body, run, name)

    await work(1)
    await world.owner.undo(intent, keys=["2 under 1"])
    await world.owner.amend(intent, expected_version=1, parameters={"b": 2})
    await work(2)
    assert bodies.keys() - {name for version, name in ran if version == 2} == {"pure", "booked"}


async def test_a_declared_step_is_run_again_within_a_version_if_its_arguments_change(agent, intent):
    for given in (1, 2, 2):
        async with agent.run(intent, version=1) as run:
            assert await run.step(Step("double", ["arguments"]), lambda n: 2 * n, given) == 2 * given
            with pytest.raises(rescind.Invalid, match="closure"):
                await run.step(Step("opaque", ["arguments"]), id, object())
    assert len([e for e in await agent.history(intent) if e.kind == "checkpointed"]) == 2


@pytest.mark.parametrize("seed", range(3))
async def test_after_any_amendments_kept_steps_agree_with_a_run_from_scratch(world, agent, seed):
    rng, names = random.Random(seed), "abcde"
    graph = [
        (rng.sample(names, rng.randint(0, 2)), rng.sample(range(n), min(n, rng.randint(0, 2))))
        for n in range(15)
    ]
    intent = await world.intent(parameters=dict.fromkeys(names, 0))

    def compute(n, parameters, results):
        return [
            n,
            [parameters[p] for p in graph[n][0]],
            sum(len(str(results[m])) + sum(results[m][1]) for m in graph[n][1]),
        ]

    before = {}
    for version in range(1, 7):
        ran, results, scratch, inputs = set(), {}, {}, {}
        async with agent.run(intent, version=version) as run:
            parameters = run.intent.parameters
            for n, (parts, earlier) in enumerate(graph):

                async def body(n=n, ran=ran, parameters=parameters, results=results):
                    ran.add(n)
                    return compute(n, parameters, results)

                on = [*(f"parameters.{p}" for p in parts), *(Step(str(m), []) for m in earlier), "arguments"]
                results[n], scratch[n] = (
                    await run.step(Step(str(n), on), body),
                    compute(n, parameters, scratch),
                )
                inputs[n] = [parameters[p] for p in parts], [scratch[m] for m in earlier]
        assert results == scratch
        assert ran == {n for n in inputs if inputs[n] != before.get(n)}
        before = inputs
        await world.owner.amend(
            intent, expected_version=version, parameters={rng.choice(names): rng.randrange(3)}
        )


async def test_a_step_is_run_again_for_another_function_or_after_a_scope_it_worked_in_is_cancelled(
    world, agent, intent
):
    ran = []

    def plane():
        return "plane"

    def train():
        return "train"

    async def outer(run):
        ran.append(run.version)
        await run.within("hotel").step(Step("inner", ["arguments"]), int)

    async def work(version, by):
        async with agent.run(intent, version=version) as run:
            await run.step(Step("outer", ["arguments"]), outer, run)
            return await run.step(Step("travel", ["arguments"]), by)

    await work(1, plane)
    await world.owner.cancel(intent, scope="hotel")
    await world.owner.reopen(intent, scope="hotel", expected_version=2)
    assert (await work(3, train), ran) == ("train", [1, 3])


async def test_within_a_version_a_step_stands_though_a_later_one_revises_what_it_kept(agent, intent):
    ran = []

    async def write(run, text):
        ran.append(text)
        await run.keep("mail", text)

    for _ in range(2):
        async with agent.run(intent, version=1) as run:
            for text in ("draft", "polished"):
                await run.step(Step(text, ["objective"]), write, run, text)
    assert ran == ["draft", "polished"]


async def test_what_a_step_does_through_a_thread_pool_counts_as_its_own(world, worker, intent, board):
    book = board.effect("book", undo="unbook")

    @worker.task
    def trip(run):
        def body():
            with ThreadPoolExecutor() as pool:
                return pool.submit(run.perform, book(run.version), f"room {run.version}").result()

        return run.step(Step("book", ["arguments"]), body)

    await world.serve(worker)
    await world.owner.result(intent, task := await world.owner.submit(trip(), intent, version=1))
    await world.owner.undo(intent)
    await world.owner.amend(intent, expected_version=1, objective="Again")
    assert (await world.owner.result(intent, task)).value == "book 2"
