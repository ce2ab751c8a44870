import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import rescind
from rescind.integrations.pydantic_ai import Interpreter
from tests.support.harness import refusal, until

SOON = datetime.now(UTC) + timedelta(days=1)


async def test_an_amendment_keeps_what_it_does_not_mention_and_each_part_knows_its_version(world):
    intent = await world.intent(
        "Book",
        parameters={"trip": {"to": "Porto", "days": 3}, "pet": "cat"},
        constraints=["cheap", "direct"],
        deadline=SOON,
    )
    await world.owner.amend(intent, expected_version=1, parameters={"trip": {"days": 4}, "pet": None})
    now = await world.owner.amend(
        intent, expected_version=2, add_constraints=["aisle"], remove_constraints=["direct"], deadline=None
    )
    assert (now.objective, now.parameters, now.constraints, now.deadline) == (
        "Book",
        {"trip": {"to": "Porto", "days": 4}},
        ("cheap", "aisle"),
        None,
    )
    assert now.set_by == {
        "objective": 1,
        "ceiling": 1,
        "parameters.trip": 2,
        "constraints.cheap": 1,
        "constraints.aisle": 3,
    }
    changes = (await world.owner.diff(intent, 1, 3)).changes
    assert [(c.before, c.after) for c in changes if c.part == "constraints"] == [
        ("direct", None),
        (None, "aisle"),
    ]
    assert [(c.text, c.version, c.actor) for c in (await world.owner.ledgers(intent)).constraints] == [
        ("cheap", 1, "ana"),
        ("aisle", 3, "ana"),
    ]


@pytest.mark.parametrize(
    ("changes", "relation", "guidance"),
    [
        ({"objective": "Pay"}, "identical", "keep_plan"),
        (
            {"add_constraints": ["today"], "ceiling": "minor", "deadline": SOON},
            "narrower_scope",
            "review_plan",
        ),
        ({"remove_constraints": ["by card"], "ceiling": "privileged"}, "broader_scope", "review_plan"),
        (
            {"add_constraints": ["today"], "remove_constraints": ["by card"]},
            "modified_objective",
            "replan_required",
        ),
        ({"objective": "Pay less"}, "modified_objective", "replan_required"),
        ({"parameters": {"skip": []}}, "modified_objective", "replan_required"),
        (
            {"parameters": {"cents": 450}, "add_constraints": ["today"]},
            "conflicting_objective",
            "replan_required",
        ),
        ({"parameters": {"cents": True}}, "conflicting_objective", "replan_required"),
    ],
)
async def test_a_changes_class_comes_from_exact_comparison(world, changes, relation, guidance):
    intent = await world.intent(
        "Pay", parameters={"cents": 1, "skip": ["a"]}, constraints=["by card"], ceiling="bounded"
    )
    foreseen = (await world.owner.preview_amend(intent, **changes)).difference
    made = await world.owner.amend(intent, expected_version=1, **changes)
    [event] = await world.events(intent, "amended")
    assert (made.relation, event.details["relation"], foreseen.guidance) == (relation, relation, guidance)
    assert await world.owner.diff(intent) == foreseen
    await world.owner.cancel(intent)
    assert (await world.owner.diff(intent)).relation == "cancelled"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({}, "nothing to change"),
        ({"remove_constraints": ["cheep"]}, "no constraint 'cheep'"),
        ({"add_constraints": "cheap"}, "takes a list"),
        ({"constraints": ["cheap"]}, "no option 'constraints'"),
        ({"parameters": {"more": "x" * 40_000}}, "the limit is 64 KiB"),
        ({"parameters": [1]}, "must be an object"),
        ({"objective": " "}, "empty"),
    ],
)
async def test_a_bad_amendment_changes_nothing(world, changes, complaint):
    intent = await world.intent(parameters={"some": "x" * 40_000}, constraints=["cheap"])
    with pytest.raises(rescind.Invalid, match=complaint):
        await world.owner.amend(intent, expected_version=1, **changes)
    assert (await world.owner.get(intent)).version == 1


async def test_a_preview_says_what_stops_stays_and_lapses_and_changes_nothing(world, board):
    intent, agent = await world.intent(parameters={"a": 1, "b": 1}), await world.connect()
    for scope in ("in", "out"):
        run, _ = await world.idle_run(agent, intent, scope=scope)
        await refusal(run.perform(board.effect("go")(1), key=scope, hold=True, wait=0))
    await run.keep("on a", 1, depends_on=["parameters.a"])
    await run.step(rescind.Step("on b", ["parameters.b"]), lambda: 1)
    before = await world.owner.history(intent)

    forecast = await world.owner.preview_amend(intent, scope="in", parameters={"a": 2})
    assert (forecast.impact.runs, [m.key for m in forecast.lapsing]) == (1, ["in"])
    assert ([a.name for a in forecast.kept], [a.name for a in forecast.not_kept]) == (["on b"], ["on a"])
    assert await world.owner.history(intent) == before

    await world.owner.amend(intent, expected_version=1, scope="in", parameters={"a": 2})
    assert (await world.owner.artifacts(intent)).items == [*forecast.kept, *forecast.not_kept]
    assert [m.key for m in await world.owner.inbox(intent)] == ["out"]


async def test_a_long_lived_agent_takes_up_the_new_version_and_its_owner_sees_that(world):
    intent, agent = await world.intent(), await world.connect(actor="bot")
    old, stopped = await world.idle_run(agent, intent)
    await world.owner.amend(intent, expected_version=1, objective="Pay 450")
    assert (await stopped).kind == "superseded"
    assert (await world.owner.get(intent)).taken_up is None
    assert "no run has taken it up" in (await world.owner.progress(intent)).line
    with pytest.raises(rescind.Invalid, match="version to take up"):
        old.take_up(1)
    async with old.take_up(2) as new:
        assert (new.intent.objective, old.token.revoked, new.token.revoked) == ("Pay 450", True, False)
    uptake = (await world.owner.get(intent)).taken_up
    assert (uptake.actor, uptake.run, uptake.continues) == ("bot", new.id, old.id)
    assert len(await world.events(intent, "taken_up")) == 1


async def test_of_two_proposals_accepted_at_once_one_is_void(world):
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        made = [await run.within(s).propose("why not", parameters={s: 1}) for s in "abc"]
    assert (await world.owner.decline(intent, made[2], reason="no")).state == "declined"
    decided = await asyncio.gather(*(world.owner.accept(intent, proposal) for proposal in made))
    assert sorted(proposal.state for proposal in decided) == ["accepted", "declined", "void"]
    now = await world.owner.get(intent)
    assert (now.version, len(now.parameters), now.scope in "ab") == (2, 1, True)
    await until(lambda: world.events(intent, "lapsed"))


def scripted(**output):
    def respond(messages, info):
        asked = json.loads(messages[0].parts[0].content)
        assert asked == {
            "task": {"objective": "Deploy", "parameters": {"to": "production"}, "constraints": []},
            "words": "no, staging",
        }
        return ModelResponse(parts=[ToolCallPart(info.output_tools[0].name, output)])

    return Interpreter(FunctionModel(respond))


@pytest.mark.parametrize(
    ("output", "guidance", "after"),
    [
        ({"meaning": "amend", "parameters": {"to": "staging"}}, "replan_required", ("active", "staging")),
        ({"meaning": "cancel"}, "stop", ("cancelled", "production")),
        ({"meaning": "pause"}, "stop", ("paused", "production")),
        ({"meaning": "unclear"}, "human_required", None),
        ({"meaning": "amend"}, "human_required", None),
        ({"meaning": "amend", "remove_constraints": ["made up"]}, "human_required", None),
        ({"meaning": "dance"}, "human_required", None),
    ],
)
async def test_free_text_becomes_a_proposal_and_changes_nothing_by_itself(world, output, guidance, after):
    intent = await world.intent("Deploy", parameters={"to": "production"})
    before = await world.owner.get(intent)
    proposal = await world.owner.tell(intent, "no, staging", scripted(**output))
    assert (proposal.text, proposal.guidance, await world.owner.get(intent)) == (
        "no, staging",
        guidance,
        before,
    )
    if after is None:
        with pytest.raises(rescind.Invalid, match="not understood"):
            await world.owner.accept(intent, proposal)
    else:
        await world.owner.accept(intent, proposal)
        now = await world.owner.get(intent)
        assert (now.status, now.parameters["to"]) == after


async def test_a_status_question_gets_the_progress_and_files_nothing(world):
    intent = await world.intent("Deploy", parameters={"to": "production"})
    told = await world.owner.tell(intent, "no, staging", scripted(meaning="status"))
    assert (told.line, (await world.owner.inbox(intent)).items) == (
        "active at version 1; nothing written",
        [],
    )


async def test_words_about_a_version_that_has_been_replaced_meanwhile_are_refused(world):
    async def slow(words, intent):
        await world.owner.amend(intent.id, expected_version=1, objective="Other")
        return rescind.Reading("cancel")

    with pytest.raises(rescind.Conflict, match="moved on"):
        await world.owner.tell(await world.intent(), "forget it", slow)
