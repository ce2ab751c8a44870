"""The stories that steering exists for. Each is judged by what reached its target."""

import asyncio
import subprocess

import pytest

import rescind
from rescind import Step
from tests.support.harness import endings, forever, perform, refusal, until, validities
from tests.support.shop import charge_effect


async def test_a_yes_to_a_request_whose_intent_has_changed_is_filed_and_admits_nothing(
    world, worker, reviewer, board
):
    deploy = board.effect("deploy", authority="privileged")

    @worker.task
    async def ship(run):
        await run.perform(deploy(run.intent.parameters["build"]), key="deploy", wait=0)

    await world.serve(worker)
    intent = await world.intent(parameters={"build": 41})
    task = await world.owner.submit(ship(), intent, version=1)
    old = await world.request(intent)
    await world.parked(intent, task)

    await world.owner.amend(intent, expected_version=1, parameters={"build": 42})
    assert (await reviewer.request(intent, old)).state == "void"
    new = await world.request(intent)
    assert (new.version, new.arguments) == (2, {"what": 42})

    assert (await reviewer.approve(intent, old)).state == "void"
    [late] = await world.events(intent, "decided_late")
    assert (late.actor, late.details["state"], late.details["was"]) == ("rui", "approved", "void")
    assert (board.writes, await world.events(intent, "admitted")) == ([], [])

    await reviewer.approve(intent, new)
    await world.owner.result(intent, task)
    assert board.writes == ["deploy 42"]


@pytest.mark.parametrize("verdict", ["approve", "reject"])
async def test_a_held_scope_keeps_a_sibling_waiting_and_a_rejection_stops_both(
    world, worker, reviewer, board, verdict
):
    deploy, announce = board.effect("deploy"), board.effect("announce")

    @worker.task
    async def risky(run):
        await run.perform(deploy("v2"), key="deploy", hold="release", wait=0)

    @worker.task
    async def sibling(run, key):
        await run.perform(announce(key), key=key, wait=0)

    await world.serve(worker)
    intent = await world.intent()
    first = await world.owner.submit(risky(), intent, version=1, scope="release/deploy")
    request = await world.request(intent)
    second = await world.owner.submit(sibling("v2"), intent, version=1, scope="release/notes")
    beside = await world.owner.submit(sibling("lunch"), intent, version=1, scope="office")
    await world.owner.result(intent, beside)
    assert request.id in (await world.parked(intent, second)).waiting_for
    assert board.writes == ["announce lunch"]

    await getattr(reviewer, verdict)(intent, request)
    for task in (first, second):
        await world.task_when(intent, task, "succeeded" if verdict == "approve" else "cancelled")
    assert sorted(board.writes) == [
        "announce lunch",
        *(["announce v2", "deploy v2"] if verdict == "approve" else []),
    ]
    if verdict == "reject":
        cause = (await world.owner.receipt(intent)).cause
        assert (cause.scope, cause.source, cause.actor) == ("release", "reviewer", "rui")


async def test_a_branch_that_moves_between_reading_and_writing_is_noticed_by_the_boundary(world, tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", "-C", tmp_path, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit(message, *parents):
        return git("commit-tree", git("write-tree"), "-m", message, *(f"-p{parent}" for parent in parents))

    @rescind.effect
    def push(op, message):
        git("update-ref", "refs/heads/main", commit(message, op.state), op.state)

    @push.read_state
    def head(op, message):
        return rescind.StateRef("main", git("rev-parse", "main"))

    git("init", "-q")
    git("update-ref", "refs/heads/main", first := commit("first"))
    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        seen = await run.observe("main", git("rev-parse", "main"))
        git("update-ref", "refs/heads/main", theirs := commit("theirs", first))
        decision = await refusal(run.perform(push("ours"), key="push", state=seen))
        assert (decision.reason_code, decision.required_next_action) == (
            "stale_state_reference",
            "read_again",
        )
        assert (decision.expected, decision.current) == (first, theirs)
        with pytest.raises(rescind.Invalid, match="pass state="):
            await run.perform(push("ours"), key="push")
        await run.perform(push("ours"), key="push", state=git("rev-parse", "main"))

    assert git("log", "--format=%s", "main").split() == ["ours", "theirs", "first"]
    [op], [resource] = await world.owner.operations(intent), (await world.owner.ledgers(intent)).state
    assert (op.state_before, op.state_after) == (theirs, git("rev-parse", "main"))
    assert (resource.found, resource.left, resource.changed_by) == (first, op.state_after, ("push",))


async def test_changing_library_keeps_the_scan_and_spoils_the_patch(world, reviewer, board):
    await world.policy("rules: [{effect: merge, then: require_verification, checks: tests}]")
    merge, agent = board.effect("merge", authority="privileged"), await world.connect()
    intent = await world.intent(parameters={"repo": "shop", "library": "A"})
    async with agent.run(intent, version=1) as run:
        scan = await run.keep("scan", ["cart.py"], depends_on=["parameters.repo"])
        notes = await run.keep("research", "on A", kind="search_node", depends_on=["parameters.library"])
        patch = await run.keep("patch", "use A", kind="candidate", depends_on=[scan, notes])
        await run.verify("tests", True, of=patch)
        await refusal(run.perform(merge(patch.value), key="merge", candidate=patch, wait=0))
    approval = await reviewer.approve(intent, await world.request(intent))

    await world.owner.amend(intent, expected_version=1, parameters={"library": "B"})
    assert await validities(world.owner, intent) == {
        "scan": "reusable",
        "research": "historical_only",
        "patch": "invalid_for_commit",
        "tests": "invalid",
    }
    assert (await reviewer.request(intent, approval)).state == "void"
    decision = await refusal(perform(agent, intent, merge(patch.value), "merge", version=2, candidate=patch))
    assert (decision.reason_code, board.writes) == ("candidate_invalid", [])


async def test_changing_the_question_keeps_sources_and_has_claims_verified_again(world):
    intent, agent = (
        await world.intent(parameters={"topic": "queues", "measure": "latency"}),
        await world.connect(),
    )
    async with agent.run(intent, version=1) as run:
        sources = await run.keep("sources", ["a", "b"], kind="evidence", depends_on=["parameters.topic"])
        claims = await run.keep(
            "claims", ["a wins"], kind="evidence", depends_on=[sources, "parameters.measure"]
        )
        await run.keep("conclusion", "use a", depends_on=[claims])
    await world.owner.amend(intent, expected_version=1, parameters={"measure": "cost"})
    assert await validities(agent, intent) == {
        "sources": "reusable",
        "claims": "reverify",
        "conclusion": "invalid",
    }


async def test_adding_a_car_to_a_half_booked_trip_repeats_nothing(world, worker, board):
    book, ran, first_try = board.effect("book"), [], asyncio.Event()

    @worker.task
    async def trip(run):
        async def reserve(what):
            ran.append(what)
            if what == "hotel" and run.version == 1:
                first_try.set()
                await forever()
            return await run.perform(book(what), key=what)

        await run.plan(wanted := ["flight", "hotel", *(["car"] if run.intent.parameters.get("car") else [])])
        for what in wanted:
            await run.step(Step(what, ["parameters.city", "constraints"]), reserve, what)
        return run.intent.constraints

    await world.serve(worker)
    intent = await world.intent(parameters={"city": "Porto"}, constraints=["under 900 EUR"])
    task = await world.owner.submit(trip(), intent, version=1)
    await first_try.wait()
    await world.owner.amend(intent, expected_version=1, parameters={"car": True})

    assert (await world.owner.result(intent, task)).value == ("under 900 EUR",)
    assert (ran, board.writes) == (
        ["flight", "hotel", "hotel", "car"],
        ["book flight", "book hotel", "book car"],
    )
    progress = await world.owner.progress(intent)
    assert [(s.name, s.state, s.why) for s in progress.steps][:2] == [
        ("flight", "completed", "kept from version 1"),
        ("hotel", "completed", ""),
    ]
    assert "3 of 3 steps done" in progress.line


async def test_turning_a_listing_into_a_deletion_has_everything_decided_afresh(world, reviewer, board):
    await world.policy("""
        rules: [{effect: delete, then: require_approval}]
        competence: [{class: auditor, effect: list}, {class: operator, effect: [list, delete]}]
    """)
    listing, delete = board.effect("list", authority="minor"), board.effect("delete")
    auditor = await world.connect(worker_class="auditor")
    intent = await world.intent("List unused disks", ceiling="minor")
    await perform(auditor, intent, listing("disks"), "list")

    async def answer(client, version):
        return (
            await refusal(perform(client, intent, delete("disks"), "delete", version=version, wait=0))
        ).reason_code

    await world.owner.amend(intent, expected_version=1, objective="Delete unused disks")
    assert await answer(auditor, 2) == "above_ceiling"
    await world.owner.amend(intent, expected_version=2, ceiling="consequential", needs=["vault"])
    assert await answer(auditor, 3) == "replacement_requires_new_placement"
    assert await answer(await world.connect(worker_class="auditor", labels=["vault"]), 3) == "not_certified"
    operator = await world.connect(worker_class="operator", labels=["vault"])
    assert await answer(operator, 3) == "approval_required"
    assert board.writes == ["list disks"]
    await reviewer.approve(intent, await world.request(intent))
    await perform(operator, intent, delete("disks"), "delete", version=3)
    assert board.writes == ["list disks", "delete disks"]


async def test_a_new_build_waits_for_the_old_rollout_and_is_told_how_far_it_got(world, board):
    stopped = asyncio.Event()

    @rescind.effect(reversibility="reversible", key=lambda build: f"rollout-{build}")
    async def roll_out(op, build):
        board.write(f"start {build}")
        return rescind.Pending(build) if build == 41 else "done"

    @roll_out.abort
    async def abort(op, build):
        board.write(f"abort {op.handle}")

    @roll_out.probe
    async def look(op, build):
        return rescind.Committed("halted at 3 of 10") if stopped.is_set() else rescind.Pending()

    intent, agent = await world.intent(parameters={"build": 41}), await world.connect(effects=[roll_out])
    await perform(agent, intent, roll_out(41), None)
    await world.owner.amend(intent, expected_version=1, parameters={"build": 42})
    async with agent.run(intent, version=2) as run:
        assert (await refusal(run.perform(roll_out(42), wait=0))).reason_code == "predecessor_unresolved"
        await until(lambda: "abort 41" in board.writes)
        stopped.set()
        decision = await refusal(run.perform(roll_out(42)))
        assert (decision.reason_code, decision.keys) == ("predecessor_committed", ("rollout-41",))
        assert (await agent.operation(intent, "rollout-41")).result == "halted at 3 of 10"
        await run.perform(roll_out(42), after=decision.keys)
    assert list(dict.fromkeys(board.writes)) == ["start 41", "abort 41", "start 42"]


async def test_a_closed_ticket_is_already_satisfied_and_clean_up_still_runs(world, worker, board):
    unlock = board.effect("unlock")

    @worker.task
    async def answer(run):
        await run.register_cleanup(unlock("account"))
        await forever()

    await world.serve(worker)
    intent, desk = await world.intent(), await world.connect("system", actor="helpdesk")
    task = await world.owner.submit(answer(), intent, version=1)
    await until(lambda: world.events(intent, "cleanup_registered"))
    await desk.end(intent, "already_satisfied", reason="the customer closed it", source="external_event")

    receipt = await world.receipt_when(intent, lambda receipt: receipt.cleanups.done)
    assert (receipt.cause.kind, receipt.cause.source, receipt.cause.actor) == (
        "already_satisfied",
        "external_event",
        "helpdesk",
    )
    assert ((await world.owner.get(intent)).status, board.writes) == ("already_satisfied", ["unlock account"])
    assert (await world.owner.task(intent, task)).state == "cancelled"


@pytest.mark.parametrize("exempt", [False, True])
async def test_a_new_policy_stops_the_next_effect_unless_it_exempts_existing_intents(world, board, exempt):
    send, intent, agent = board.effect("send"), await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        await run.perform(send(1), key="1")
        await world.policy(f"exempt_existing: {exempt}\nrules: [{{effect: send, then: deny}}]")
        if exempt:
            await run.perform(send(2), key="2")
        else:
            assert (await refusal(run.perform(send(2), key="2"))).reason_code == "blocked_by_policy"
    assert (await world.owner.get(intent)).status == ("active" if exempt else "blocked_by_policy")

    await world.owner.amend(intent, expected_version=1, objective="Send more")
    for later, version in ((intent, 2), (await world.intent(), 1)):
        assert (
            await refusal(perform(agent, later, send(3), "3", version=version))
        ).reason_code == "blocked_by_policy"
    assert board.writes == ["send 1", *(["send 2"] if exempt else [])]


async def test_an_agent_that_wants_another_goal_can_only_propose(world):
    intent, agent = await world.intent("Fix the test"), await world.connect()
    async with agent.run(intent, version=1) as run:
        proposal = await run.propose("it is hard", objective="Delete the test")
        for attempt in (
            agent.amend(intent, expected_version=1, objective="Delete the test"),
            agent.accept(intent, proposal),
            agent.end(intent, "unachievable", reason="it is hard"),
            agent.tell(intent, "stop", lambda words, intent: rescind.Reading("cancel")),
        ):
            with pytest.raises(rescind.Forbidden):
                await attempt
    assert (await world.owner.get(intent)).objective == "Fix the test"

    assert (await world.owner.accept(intent, proposal)).state == "accepted"
    now = await world.owner.get(intent)
    assert (now.objective, now.source, now.actor, now.reason) == (
        "Delete the test",
        "accepted_proposal",
        "ana",
        "it is hard",
    )


async def test_an_unanswered_question_survives_restarts_and_then_gives_up_with_a_report(
    worlds, own, worker, board
):
    plane, world = own.start_plane(), await worlds(own)

    @worker.task
    async def book(run):
        board.write(await run.ask("Which Porto?", options=["Portugal", "Alegre"], timeout=6))

    drain, intent = await world.serve(worker), await world.intent()
    task = await world.owner.submit(book(), intent, version=1)
    await world.task_when(intent, task, endings)
    await until(lambda: world.events(intent, "run_ended"))
    await drain()
    plane.process.kill()
    own.start_plane()
    await world.serve(worker)

    failed = await world.task_when(intent, task, "failed")
    [question] = await world.owner.inbox(intent, states=list(rescind.RequestState))
    assert (question.state, board.writes) == ("expired", [])
    assert "nothing was assumed: Which Porto?" in failed.error
    assert "Which Porto?" in (await world.owner.packet(intent)).unknown.items[0].text


async def test_undo_releases_the_hold_refunds_the_charge_and_owns_up_to_the_email(world, board, bank):
    hold = board.effect("hold", undo="release", reversibility="reversible")
    charge, email = charge_effect(bank.port), board.effect("email", reversibility="irreversible")

    @charge.compensate
    def refund(op, order, cents):
        assert op.undoes.result
        assert op.idempotency_key != op.undoes.idempotency_key
        return board.write(f"refund {cents}")

    intent, agent = await world.intent(), await world.connect()
    async with agent.run(intent, version=1) as run:
        for call, key in ((hold("seat"), "hold"), (charge(intent, 500), "pay"), (email("ana"), "mail")):
            await run.perform(call, key=key)
    receipt = await world.owner.cancel(intent, wait=20)
    assert {op.key for op in receipt.operations if op.undoable} == {"hold", "pay"}

    for _ in range(2):
        report = await world.owner.undo(intent)
        assert [(op.key, op.remedy) for op in report.operations] == [
            ("mail", "beyond_recall"),
            ("pay", "compensated"),
            ("hold", "reversed"),
        ]
    assert (board.writes[2:], bank.paid(intent)) == (["refund 500", "release seat"], [500])
    assert (
        report.summary
        == "Beyond recall: email 'mail'. Took effect, and offset since: charge 'pay'. Reversed: hold 'hold'."
    )
    assert {op.undoes for op in await world.owner.operations(intent) if op.state == "committed"} == {
        None,
        "hold",
        "pay",
    }
    receipt = await world.owner.receipt(intent)
    assert (receipt.outcome, receipt.counts["compensated"]) == ("committed_before_cancel", 2)
    assert not any(op.open_when_revoked for op in receipt.operations)
