import asyncio
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field, SecretStr

import rescind
from tests.support.harness import answers, calls, perform, refusal, until


@pytest.fixture
async def asked(world, board):
    """An intent, a privileged effect, and a way to try it that does not wait."""
    intent, agent = await world.intent(), await world.connect()
    deploy = board.effect("deploy", authority="privileged", target="production")

    def attempt(what=41, key="deploy", effect=deploy, **options):
        return perform(agent, intent, effect(what), key, **{"wait": 0} | options)

    return intent, attempt


async def test_an_approval_records_all_that_it_binds(world, reviewer, asked, board):
    intent, attempt = asked
    await world.policy("rules: [{effect: deploy, then: require_approval, lasts: 10m, reason: it is live}]")
    first, again = await refusal(attempt()), await refusal(attempt())
    [request] = await reviewer.inbox()
    assert first.awaits == again.awaits == request.id
    assert "it is live" in request.text
    given = await reviewer.approve(intent, request, valid_for=86400)
    assert (given.key, given.target, given.arguments, given.version, given.policy, given.decided_by) == (
        "deploy",
        "production",
        {"what": 41},
        1,
        1,
        "rui",
    )
    assert (given.expires - given.decided_at).total_seconds() == 600
    await attempt()
    [admitted] = await world.events(intent, "admitted")
    assert (admitted.details["approval"], board.writes, (await reviewer.inbox()).items) == (
        request.id,
        ["deploy 41"],
        [],
    )


@pytest.mark.parametrize("other", ["arguments", "key", "target", "scope", "version", "policy"])
async def test_an_approval_covers_nothing_else(world, reviewer, asked, board, other):
    intent, attempt = asked
    await reviewer.approve(intent, first := (await refusal(attempt())).awaits)
    options = {
        "arguments": {"what": 42},
        "key": {"key": "again"},
        "target": {"effect": board.effect("deploy", authority="privileged", target="staging")},
        "scope": {"scope": "elsewhere"},
        "version": {"version": 2},
    }.get(other, {})
    if other == "version":
        await world.owner.amend(intent, expected_version=1, objective="Pay 500")
    if other == "policy":
        await world.policy("rules: []")
    decision = await refusal(attempt(**options))
    assert (decision.reason_code, decision.awaits != first, board.writes) == ("approval_required", True, [])


async def test_expiry_is_checked_at_each_attempt_and_ages_through_a_pause(world, reviewer, board):
    @rescind.effect(authority="privileged")
    def flaky(op):
        board.write("tried")
        raise rescind.NotCommitted("busy")

    intent, agent = await world.intent(), await world.connect()
    request = (await refusal(perform(agent, intent, flaky(), "k", wait=0))).awaits
    await reviewer.approve(intent, request)
    with pytest.raises(rescind.NotCommitted):
        await perform(agent, intent, flaky(), "k")
    assert (await reviewer.reject(intent, request, reason="on second thoughts")).state == "rejected"
    assert (await refusal(perform(agent, intent, flaky(), "k"))).reason_code == "approval_rejected"

    request = (await refusal(perform(agent, intent, flaky(), "other", wait=0))).awaits
    await reviewer.approve(intent, request, valid_for=0.2)
    await world.owner.pause(intent)
    await until(lambda: reviewer.inbox(intent, states=["expired"]))
    await world.owner.resume(intent)
    assert (await refusal(perform(agent, intent, flaky(), "other", wait=0))).awaits not in (None, request)
    assert board.writes == ["tried"]


async def test_a_waiting_run_goes_on_when_approved_and_reads_the_state_again_first(world, reviewer, board):
    head, push = ["a"], board.effect("push", authority="privileged")
    push.read_state(lambda op, what: head[0])
    intent, agent = await world.intent(), await world.connect()
    moved, still = (
        world.spawn(perform(agent, intent, push(1), key, state="a")) for key in ("moved", "still")
    )

    async def both():
        return len(found := await reviewer.inbox(intent)) == 2 and {m.key: m for m in found}

    requests = await until(both)
    await reviewer.approve(intent, requests["still"])
    assert await still == "push 1"
    head[0] = "b"
    await reviewer.approve(intent, requests["moved"])
    assert ((await refusal(moved)).reason_code, board.writes) == ("stale_state_reference", ["push 1"])


async def test_a_hold_outlasts_a_change_of_policy_but_not_its_version(world, reviewer, asked, board):
    intent, attempt = asked
    note = board.effect("note")
    first = (await refusal(attempt(hold=True))).awaits
    await world.policy("rules: []")
    assert (await refusal(attempt(key="note", effect=note))).reason_code == "held_for_approval"
    second = await world.request(intent)
    assert (second.id != first, second.policy, second.hold) == (True, 1, "")
    assert (await refusal(attempt(key="note", effect=note))).awaits == second.id
    await world.owner.amend(intent, expected_version=1, objective="Other")
    await attempt(key="note", effect=note, version=2)
    assert (await reviewer.reject(intent, second)).state == "void"
    assert ((await world.owner.get(intent)).status, board.writes) == ("active", ["note 41"])


async def test_a_hold_made_while_an_admission_is_on_its_way_keeps_it_out(world, asked, board):
    intent, attempt = asked
    proxy = await world.proxy()
    slow = await world.connect(via=proxy)
    with proxy.trap(calls("operation.admit")) as trap:
        sibling = world.spawn(perform(slow, intent, board.effect("note")(1), "note", wait=0))
        admission = await trap.first()
        await refusal(attempt(hold=True))
    admission.deliver()
    assert ((await refusal(sibling)).reason_code, board.writes) == ("held_for_approval", [])


async def test_each_kind_of_request_is_for_its_own_role(world, reviewer, asked):
    intent, attempt = asked
    request = (await refusal(attempt())).awaits
    for role in ("owner", "worker", "system", "viewer"):
        with pytest.raises(rescind.Forbidden):
            await (await world.connect(role)).approve(intent, request)
    for deciding in (world.owner.accept(intent, request), world.owner.answer(intent, request, "yes")):
        with pytest.raises(rescind.Invalid, match="approve or reject"):
            await deciding
    with pytest.raises(rescind.NotFound):
        await (await world.connect("reviewer", tenant="another")).approve(intent, request)
    assert (await reviewer.request(intent, request)).state == "open"


async def test_a_yes_and_a_no_at_once_never_end_as_a_yes(reviewer, asked):
    intent, attempt = asked
    for key in map(str, range(10)):
        request = (await refusal(attempt(key=key))).awaits
        await asyncio.gather(reviewer.approve(intent, request), reviewer.reject(intent, request))
        assert (await refusal(attempt(key=key))).reason_code == "approval_rejected"


async def test_the_inbox_pages_across_intents_and_drops_a_groups_requests_when_it_is_cancelled(
    world, reviewer, board
):
    agent, deploy = await world.connect(), board.effect("deploy", authority="privileged")
    intents = [await world.intent(groups=["odd"] if n % 2 else []) for n in range(7)]
    for intent in intents:
        await refusal(perform(agent, intent, deploy(1), "k", wait=0))
    await world.owner.cancel_group("odd")
    found, cursor = [], None
    while (page := await reviewer.inbox(limit=2, cursor=cursor)).cursor:
        found, cursor = found + page.items, page.cursor
    assert sorted(m.intent for m in found + page.items) == sorted(intents[::2])


async def test_requests_for_one_key_do_not_replace_each_other_so_a_hold_and_a_rejection_last(
    reviewer, asked, board
):
    intent, attempt = asked
    first, second = (await refusal(attempt(1))).awaits, (await refusal(attempt(2, hold=True))).awaits
    await reviewer.reject(intent, first)
    await refusal(attempt(3))
    assert (await refusal(attempt(2))).awaits == second
    assert (await refusal(attempt(1))).reason_code == "approval_rejected"
    assert (
        await refusal(attempt(key="note", effect=board.effect("note")))
    ).reason_code == "held_for_approval"


async def test_a_clean_up_is_no_way_round_a_hold(world, asked, board):
    intent, attempt = asked
    await refusal(attempt(hold=True))
    async with (await world.connect()).run(intent, version=1) as run:
        assert (
            await refusal(run.register_cleanup(board.effect("note")(1)))
        ).reason_code == "held_for_approval"


async def test_a_request_that_passes_to_a_new_policy_lasts_as_that_one_says(world, reviewer, asked, board):
    intent, attempt = asked
    await refusal(attempt(hold=True))
    await world.policy("rules: [{then: require_approval, lasts: 1s}]")
    given = await reviewer.approve(intent, await world.request(intent))
    await until(lambda: datetime.now(UTC) > given.decided_at + timedelta(seconds=1.1))
    assert ((await refusal(attempt())).reason_code, board.writes) == ("approval_required", [])


async def test_an_approval_taken_back_before_a_lost_admission_is_resent_starts_nothing(
    world, reviewer, board
):
    proxy, intent, deploy = (
        await world.proxy(),
        await world.intent(),
        board.effect("deploy", authority="privileged"),
    )
    agent = await world.connect(via=proxy)
    request = (await refusal(perform(agent, intent, deploy(1), "k", wait=0))).awaits
    await reviewer.approve(intent, request)
    with proxy.trap(answers('"idempotency_key"')) as trap:
        performing = world.spawn(perform(agent, intent, deploy(1), "k", wait=0))
        await trap.first()
        await reviewer.reject(intent, request)
        assert (await refusal(performing)).reason_code == "approval_rejected"
    await world.reaches(intent, "k", "not_committed")
    assert board.writes == []


async def test_an_approval_covers_a_secret_and_shows_no_digest_of_it(world, reviewer, asked):
    (intent, attempt), got = asked, []
    wire = rescind.effect(name="wire", authority="privileged")(
        lambda op, to: got.append(to.get_secret_value())
    )
    first = await refusal(attempt(SecretStr("account A"), effect=wire))
    approved = await reviewer.approve(intent, first.awaits)
    second = await refusal(attempt(SecretStr("account B"), effect=wire))
    assert (second.reason_code, got) == ("approval_required", [])
    assert (await reviewer.approve(intent, second.awaits)).digest == approved.digest
    await attempt(SecretStr("account B"), effect=wire)
    assert got == ["account B"]


class Order(BaseModel):
    cents: int
    pin: SecretStr = SecretStr("1234")
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize("waiting", [False, True])
async def test_an_approved_call_runs_with_the_generated_id_that_was_shown(world, reviewer, asked, waiting):
    (intent, attempt), got = asked, []
    order = rescind.effect(name="order", authority="privileged")(lambda op, what: got.append(what))
    first = await refusal(attempt(Order(cents=5), effect=order))
    again = attempt(Order(cents=5), effect=order, wait=30)
    if waiting:
        again = asyncio.create_task(again)

        async def refused_twice():
            return len(await world.events(intent, "refused")) == 2

        await until(refused_twice)
    assert [request.id for request in await reviewer.inbox(intent)] == [first.awaits]
    shown = (await reviewer.approve(intent, first.awaits)).arguments["what"]
    for other in () if waiting else (Order(cents=6), Order(cents=5, id=uuid.UUID(int=1))):
        assert (await refusal(attempt(other, effect=order))).reason_code == "approval_required"
    await again
    assert got == [Order(cents=5, id=shown["id"])]


async def test_a_rejected_call_stays_rejected_with_another_generated_id(reviewer, asked):
    intent, attempt = asked
    await reviewer.reject(intent, (await refusal(attempt(Order(cents=5)))).awaits, reason="no")
    assert (await refusal(attempt(Order(cents=5)))).reason_code == "approval_rejected"


async def test_a_rejection_says_what_became_of_the_approval_that_it_would_take_back(world, reviewer, board):
    began, finish = asyncio.Event(), asyncio.Event()

    @rescind.effect(authority="privileged")
    async def pay(op, cents):
        began.set()
        await finish.wait()
        board.write(f"paid {cents}")

    intent, agent, http = await world.intent(), await world.connect(), await world.http("reviewer")

    async def approved(key, cents=5):
        request = (await refusal(perform(agent, intent, pay(cents), key, wait=0))).awaits
        assert not (await reviewer.approve(intent, request)).too_late
        return request

    async def refused(request):
        answer = await http.post(f"/intents/{intent}/inbox/{request}/reject")
        assert (answer.status_code, answer.json()["code"]) == (409, "too_late")
        return answer.json()["detail"]

    running, unused, done = await approved("a"), await approved("b", 6), await approved("b")
    paying = world.spawn(perform(agent, intent, pay(5), "a"))
    await began.wait()
    assert "'a' is running; the rejection does not recall it" in await refused(running)
    finish.set()
    await paying
    assert "already rejected by 'reviewer', and 'a' has already run" in await refused(running)

    await perform(agent, intent, pay(5), "b")
    late = await reviewer.reject(intent, done)
    assert (late.state, late.too_late, late.operation.state) == ("approved", True, "committed")
    assert "already approved by 'rui', and 'b' has already run" in await refused(done)
    assert (await reviewer.approve(intent, done)).too_late
    assert not (await reviewer.request(intent, done)).too_late

    # Its key has run, but under another approval.
    back = await reviewer.reject(intent, unused)
    assert (back.state, back.too_late, back.approved_by, back.operation) == ("rejected", False, "rui", None)
    assert board.writes == ["paid 5"] * 2


async def test_a_rejection_that_races_an_admission_never_hides_it(world, reviewer, asked, board):
    intent, attempt = asked
    for key in map(str, range(10)):
        await reviewer.approve(intent, request := (await refusal(attempt(key, key))).awaits)
        async with (await world.connect()).run(intent, version=1) as run:
            deploy = board.effect("deploy", authority="privileged", target="production")
            racing = run.perform(deploy(key), key=key, wait=0), reviewer.reject(intent, request)
            _, answer = await asyncio.gather(*racing, return_exceptions=True)
        assert answer.may_have_run == (f"deploy {key}" in board.writes)
