from datetime import UTC, datetime, timedelta

import pytest

import rescind
from rescind_fence.policy.file import parse
from tests.support.harness import calls, perform, refusal, until

POLICY = """
default: deny
rules:
  - {effect: [charge, mail], then: allow}
  - name: big
    effect: charge
    when: args.what > 500
    then: require_approval
  - {effect: charge, when: 'args.what > intent.parameters.most', then: deny, reason: over budget}
  - {target: production, when: '!state_bound', then: deny}
  - {level: minor, then: allow}
"""


@pytest.mark.parametrize(
    ("name", "what", "options", "code", "words"),
    [
        ("charge", 500, {}, None, ""),
        ("charge", 501, {}, "approval_required", "the rule 'big'"),
        ("charge", 901, {}, "blocked_by_policy", "line 9 forbids this (over budget)"),
        ("charge", "lots", {}, "blocked_by_policy", "cannot be decided"),
        ("mail", 1, {"target": "production"}, "blocked_by_policy", "line 10"),
        ("mail", 1, {"authority": "privileged"}, "approval_required", "privileged"),
        ("drop", 1, {}, "blocked_by_policy", "no rule allows"),
        ("drop", 1, {"authority": "minor"}, None, ""),
    ],
)
async def test_the_strictest_rule_that_fits_decides(world, board, name, what, options, code, words):
    await world.policy(POLICY)
    intent, agent = await world.intent(parameters={"most": 900}), await world.connect()
    # The agent's own word on the state does not make an effect bound.
    performing = perform(agent, intent, board.effect(name, **options)(what), "k", wait=0, state="trust me")
    if code:
        decision = await refusal(performing)
        assert (decision.reason_code, words in decision.message, board.writes) == (code, True, [])
    else:
        assert [await performing] == board.writes


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("# nothing\n", 1, "empty"),
        ("rules:\n", 1, "expected a list"),
        ("- then: deny", 1, "name: value"),
        ("rules: []\nrule: []", 2, "did you mean rules"),
        ("rules: []\nrules: []", 2, "twice"),
        ("rules:\n\t- then: deny", 2, "not YAML"),
        ("rules: []\n---\nrules: []", 2, "not YAML"),
        ("rules: []\n\x07", 2, "U\\+0007"),
        ("rules:\n- effect: a", 2, "needs `then`"),
        ("rules:\n- then: Deny", 2, "did you mean deny"),
        ("rules:\n- then: deny\n  effect:", 3, "missing"),
        ("rules:\n- then: deny\n  effect: []", 3, "empty"),
        ("rules:\n- then: deny\n  effect: drop_*", 3, "match exactly"),
        ("rules:\n- then: deny\n  effect: a, b", 3, "match exactly"),
        ("rules:\n- then: deny\n  environment: live", 3, "`target`"),
        ("rules:\n- then: deny\n  level: observe", 3, "not known"),
        ("rules:\n- then: deny\n  when: args.x >", 3, "not CEL"),
        ("rules:\n- then: deny\n  when: target == production", 3, "text needs quotes"),
        ("rules:\n- then: deny\n  when: len(args.x) > 1", 3, "calls 'len'"),
        ("rules:\n- then: deny\n  when: ! state_bound", 3, "in quotes"),
        ("rules:\n- then: deny\n  when: !state_bound && true", 3, "in quotes"),
        ("rules:\n- then: deny\n  when: level >= 'minor'", 3, "alphabet"),
        ("rules:\n- then: deny\n  when: level in ['minor', 'bounde']", 3, "never 'bounde'"),
        ("rules:\n- then: deny\n  when: intent.paramters.x == 5", 3, "no field 'paramters'"),
        ("rules:\n- then: deny\n  when: args.a.all(x, size(x) > 0 && args.a.exists(y, x == y))", 3, "inside"),
        ("rules:\n- then: deny\n  lasts: 1h", 3, "goes with"),
        ("rules:\n- then: require_approval\n  lasts: 60", 3, "length of time"),
        ("rules:\n- then: require_verification", 2, "needs `checks`"),
        ("competence:\n- effect: a", 2, "needs `class`"),
        ("exempt_existing: maybe", 1, "true or false"),
        pytest.param("rules: " + "[" * 5000, 1, "too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(text, line, cause):
    with pytest.raises(rescind.Invalid, match=f"^line {line}: .*{cause}"):
        parse(text)


def test_names_stay_text_and_macros_may_bind_variables():
    [rule] = parse(
        "rules: [{effect: [no, 1.10], when: 'args.to.exists(a, a.endsWith(\".org\"))', then: deny}]"
    ).rules
    assert rule.match.among["effect"] == ["no", "1.10"]
    assert rule.match.fits({"effect": "no", "args": {"to": ["a.org"]}})


async def test_a_bad_policy_leaves_the_old_in_force_and_the_same_one_is_no_change(world):
    admin = await world.connect("admin")
    assert await admin.policy() is None
    first = await admin.apply_policy("rules: []")
    with pytest.raises(rescind.Invalid, match="line 1"):
        await admin.apply_policy("rules: 3")
    with pytest.raises(rescind.Conflict):
        await admin.apply_policy("default: deny", expected_version=0)
    with pytest.raises(rescind.Forbidden):
        await world.owner.apply_policy("default: deny")
    assert await admin.apply_policy("rules: []") == await world.owner.policy() == first


async def test_a_policy_applied_while_an_admission_is_on_its_way_refuses_it_on_every_replica(world, board):
    await world.policy("rules: []")
    proxy, send, intent = await world.proxy(), board.effect("send"), await world.intent()
    async with (await world.connect(via=proxy)).run(intent, version=1) as run:
        # Enough for both replicas to have the old policy in hand.
        for n in range(12):
            await run.perform(send(n), key=str(n))
        with proxy.trap(calls("operation.admit")) as trap:
            late = world.spawn(run.perform(send("late"), key="late"))
            admission = await trap.first()
            await world.policy("default: deny")
        admission.deliver()
        assert (await refusal(late)).reason_code == "blocked_by_policy"
    assert len(board.writes) == 12


async def test_a_task_that_policy_forbids_waits_for_another_policy(world, worker, board):
    @worker.task
    async def mail(run):
        await run.perform(board.effect("send")(1), key="k")

    await world.policy("default: deny")
    await world.serve(worker)
    task = await world.owner.submit(mail(), intent := await world.intent(), version=1)
    assert "another policy" in (await world.parked(intent, task)).waiting_for
    assert "no rule allows" in (await world.owner.get(intent)).waiting_for
    await world.policy("default: allow")
    await world.owner.result(intent, task)
    assert (board.writes, (await world.owner.get(intent)).status) == (["send 1"], "active")


async def test_competence_is_the_tokens_and_is_never_exempt(world, board):
    intent = await world.intent()
    await world.policy("""
        exempt_existing: true
        competence: [{class: clerk, target: office}, {class: human, effect: fire}]
    """)
    clerk, impostor = await world.connect(worker_class="clerk"), await world.connect(labels=["clerk"])

    async def answer(client, name, target):
        return (
            await refusal(perform(client, intent, board.effect(name, target=target)(1), name))
        ).reason_code

    assert await answer(clerk, "fire", "office") == "human_required"
    assert await answer(clerk, "file", "vault") == "no_supported_execution_path"
    assert await answer(impostor, "file", "office") == "not_certified"
    await perform(clerk, intent, board.effect("file", target="office")(1), "file")
    assert board.writes == ["file 1"]


async def test_clean_up_is_no_way_round_policy(world, board):
    await world.policy("rules: [{effect: drop, then: deny}, {effect: wipe, then: require_approval}]")
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        assert (
            await refusal(run.register_cleanup(board.effect("drop")(1)))
        ).reason_code == "blocked_by_policy"
        assert "cannot wait" in (await refusal(run.register_cleanup(board.effect("wipe")(1)))).message
        await run.register_cleanup(board.effect("tidy")(1))
        await world.policy("default: deny")
    await until(lambda: world.events(intent, "refused"))
    assert board.writes == []
    await world.policy("rules: []")
    await until(lambda: board.writes == ["tidy 1"])


async def test_tasks_go_to_workers_with_the_labels_that_their_version_needs(world):
    def crew(name, *labels):
        worker = rescind.Worker(labels=labels, concurrency=1, timeout=20)
        return worker, worker.task(name="where")(lambda run: name)

    (plain, where), (fit, _) = crew("plain", "gpu"), crew("fit", "eu", "gpu", "big")
    await world.serve(plain)
    needy, easy = await world.intent(needs=["gpu", "eu"]), await world.intent()
    await world.owner.submit_many((where() for _ in range(20)), needy, version=1, priority=5)
    task = await world.owner.submit(where(), easy, version=1)
    assert (await world.owner.result(easy, task)).value == "plain"

    await world.owner.amend(easy, expected_version=1, needs=["eu"])
    assert "the label 'eu'" in (await world.owner.task(easy, task)).waiting_for
    assert (await world.owner.count_tasks(needy)).waiting == 20
    await world.serve(fit)
    assert (await world.owner.result(easy, task)).value == "fit"
    assert await world.events(needy, "run_refused") == []


async def test_a_rehearsal_says_what_would_have_been_refused_and_changes_nothing(world, board):
    intent, agent, admin = (
        await world.intent(parameters={"most": 900}),
        await world.connect(),
        await world.connect("admin"),
    )
    for cents in (100, 600, 1000):
        await perform(agent, intent, board.effect("charge")(cents), str(cents))
    found = await admin.check_policy(POLICY, since=datetime.now(UTC) - timedelta(hours=1))
    assert (found.operations, await admin.policy()) == (3, None)
    assert {o.key: o.reason_code for o in found.objections} == {
        "600": "approval_required",
        "1000": "blocked_by_policy",
    }
