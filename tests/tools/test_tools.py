import asyncio
import functools

import pytest

import rescind
from rescind import tools
from rescind.tools import Tool, ToolGate
from tests.support.harness import refusal, until


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent("Pay 500")))[0]


async def test_a_replayed_call_runs_once_and_a_new_call_runs_again_unless_it_has_a_business_key(run, board):
    gate = ToolGate(run, {"pay": Tool(key=lambda order: f"pay {order}"), "look": Tool(read_only=True)})
    for name in ("pay", "pull", "look"):
        for call_id in ("1", "1", "2"):
            assert (
                await gate.call(name, {"order": 7}, functools.partial(board.write, name), call_id=call_id)
                == name
            )
    assert board.writes == ["pay", "pull", "pull", "look", "look", "look"]


@pytest.mark.parametrize("restarted", [False, True])
async def test_a_model_that_retries_an_unknown_write_under_a_new_call_id_does_not_repeat_it(
    run, board, restarted
):
    def pay():
        board.write("paid")
        raise ConnectionError("the reply was lost")

    gate = ToolGate(run)
    for call_id in ("1", "2"):
        with pytest.raises(rescind.Ambiguous) as unknown:
            await gate.call("pay", {"cents": 5}, pay, call_id=call_id)
        gate = ToolGate(run) if restarted else gate
    told = gate.explain(unknown.value)
    assert (told["status"], "MAY HAVE" in told["happened"], board.writes) == ("unknown", True, ["paid"])


async def test_policy_sees_a_tools_arguments_and_a_refusal_says_that_nothing_happened(world, run, board):
    await world.policy("rules: [{effect: pay, when: args.cents > 5, then: deny}]")
    gate = ToolGate(run)
    await gate.call("pay", {"cents": 5}, lambda: board.write(tools.operation().key))
    decision = await refusal(gate.call("pay", {"cents": 6}, lambda: board.write("6")))
    told = gate.explain(rescind.Refused(decision))
    assert (told["reason_code"], told["objective"], told["happened"][:16]) == (
        "blocked_by_policy",
        "Pay 500",
        "Nothing happened",
    )
    assert board.writes == [op.key for op in await world.owner.operations(run.intent.id)]


async def test_a_harmless_exception_comes_out_as_itself_and_is_recorded_as_nothing(world, run):
    with pytest.raises(KeyError):
        await ToolGate(run).call("get", {}, lambda: {}["x"], harmless=[KeyError])
    assert [op.state for op in await world.owner.operations(run.intent.id)] == ["not_committed"]


async def test_a_tool_that_outlasts_its_timeout_in_a_thread_is_still_recorded(world, run, board, hold):
    async def tool():
        return await asyncio.to_thread(lambda: hold() or board.write("late"))

    with pytest.raises(rescind.Ambiguous):
        await ToolGate(run, {"slow": Tool(timeout=0.5, key=lambda: "k")}).call("slow", {}, tool)
    hold.release()
    await world.reaches(run.intent.id, "k", "committed")


async def test_a_tools_seal_and_compensation_get_its_arguments(world, run, board):
    def pay():
        raise ConnectionError

    tool = Tool(
        key=lambda cents: "k",
        seal=lambda op, cents: rescind.Committed(cents),
        compensate=lambda op, cents: board.write(f"refund {cents}"),
    )
    with pytest.raises(rescind.Ambiguous):
        await ToolGate(run, {"pay": tool}).call("pay", {"cents": 5}, pay)
    await world.reaches(run.intent.id, "k", "committed")
    await world.owner.undo(run.intent.id)
    assert board.writes == ["refund 5"]


async def test_a_blocking_run_serves_sync_tools_and_those_on_another_event_loop(world, board):
    profile, intent = await world.profile("worker"), await world.intent()

    async def elsewhere(gate):
        loop = asyncio.get_running_loop()

        async def tool():
            return board.write(f"{asyncio.get_running_loop() is loop} {tools.operation().attempt}")

        await gate.call("b", {}, tool)

    def agent():
        with (
            rescind.blocking.connect(profile.url, profile.token) as client,
            client.run(intent, version=1) as run,
        ):
            gate = ToolGate(run)
            gate.call_sync("a", {}, lambda: board.write("sync"))
            asyncio.run(elsewhere(gate))
            with pytest.raises(rescind.Revoked):
                run.token.sleep(60)
            gate.call_sync("a", {}, lambda: board.write("late"))

    working = world.spawn(asyncio.to_thread(agent))
    await until(lambda: len(board.writes) == 2)
    await world.owner.cancel(intent)
    with pytest.raises(rescind.Revoked):
        await working
    assert board.writes == ["sync", "True 1"]


async def test_a_checkpoint_of_an_older_version_is_not_resumed_unnoticed(world, run):
    stamp = ToolGate(run).stamp
    await world.owner.amend(run.intent.id, expected_version=1, objective="Pay 450")
    async with run.take_up(2) as newer:
        with pytest.raises(rescind.Conflict, match="made under version 1"):
            ToolGate(newer).resume(stamp)
        with pytest.raises(rescind.Conflict):
            ToolGate(newer).resume(stamp | {"intent": "another"}, from_version=1)
        ToolGate(newer).resume(stamp, from_version=1)


async def test_a_retry_that_took_over_an_unknown_write_meets_it_again_when_replayed(world, run, board):
    def pay():
        board.write("paid")
        raise ConnectionError("the reply was lost")

    gate = ToolGate(run, default=Tool(seal=lambda op: rescind.Committed("paid")))
    with pytest.raises(rescind.Ambiguous):
        await gate.call("pay", {}, pay, call_id="1")
    assert [await gate.call("pay", {}, pay, call_id="2") for _ in range(2)] == ["paid", "paid"]
    assert board.writes == ["paid"]


async def test_a_call_does_not_overtake_the_hold_of_one_made_before_it(world, run, board, reviewer):
    # The second has its key at once, while the first must read the ledger for its own.
    gate = ToolGate(run, {"large": Tool(hold=True), "small": Tool(key=lambda: "small")})
    calls = [
        world.spawn(gate.call(name, {}, functools.partial(board.write, name))) for name in ("large", "small")
    ]

    async def both_wait():
        return len({event.details["key"] for event in await world.events(run.intent.id, "refused")}) == 2

    await until(both_wait)
    assert board.writes == []
    await reviewer.approve(run.intent.id, (await world.request(run.intent.id)).id)
    assert await asyncio.gather(*calls) == ["large", "small"]


def lossy(board, losses=1):
    def pay():
        board.write("paid")
        if len(board.writes) <= losses:
            raise ConnectionError("the reply was lost")
        return "paid"

    return pay


SEALED = Tool(seal=lambda op: rescind.Committed("paid"))


async def test_an_unknown_write_that_was_settled_meanwhile_is_not_repeated_by_a_new_gate(world, run, board):
    async def call(call_id):
        return await ToolGate(run, default=SEALED).call("pay", {}, lossy(board), call_id=call_id)

    with pytest.raises(rescind.Ambiguous) as unknown:
        await call("1")
    await world.reaches(run.intent.id, unknown.value.key, "committed")
    # The retry, and then its replay.
    assert ([await call("2"), await call("2")], board.writes) == (["paid", "paid"], ["paid"])
    # The model has had its answer, so this one is meant.
    assert (await call("3"), board.writes) == ("paid", ["paid", "paid"])


async def test_a_result_that_came_after_the_timeout_is_what_a_retry_gets_from_a_new_gate(
    world, run, board, hold
):
    def pay():
        return hold() or board.write("paid")

    with pytest.raises(rescind.Ambiguous) as unknown:
        await ToolGate(run, default=Tool(timeout=0.5)).call("pay", {}, pay, call_id="1")
    hold.release()
    await world.reaches(run.intent.id, unknown.value.key, "committed")
    await ToolGate(run).call("pay", {}, pay, call_id="2")
    assert board.writes == ["paid"]


async def test_a_retry_that_an_approval_let_through_is_not_repeated_when_a_new_gate_replays_it(
    world, run, board, reviewer
):
    pay, tool = lossy(board, 0), Tool(hold=True, wait=0)
    gate = ToolGate(run, default=tool)
    await refusal(gate.call("pay", {}, pay, call_id="1"))
    await reviewer.approve(run.intent.id, (await world.request(run.intent.id)).id)
    await gate.call("pay", {}, pay, call_id="2")
    await ToolGate(run).call("pay", {}, pay, call_id="2")
    assert board.writes == ["paid"]


async def test_a_replay_keeps_its_own_operation_while_a_like_call_is_unanswered(run, board):
    def unreachable():
        raise ConnectionError

    gate, pay = ToolGate(run, default=Tool(seal=lambda op: rescind.Absent())), lossy(board, 0)
    await gate.call("pay", {}, pay, call_id="1")
    with pytest.raises(rescind.Ambiguous):
        await gate.call("pay", {}, unreachable, call_id="2")
    await gate.call("pay", {}, pay, call_id="1")
    assert board.writes == ["paid"]


async def test_two_like_calls_that_are_both_unknown_are_each_met_by_a_retry(run, board, hold):
    def pay():
        board.write("paid")
        hold()
        raise ConnectionError

    gate = ToolGate(run, default=SEALED)
    both = asyncio.gather(*(gate.call("pay", {}, pay, call_id=id) for id in "12"), return_exceptions=True)
    await until(lambda: len(board.writes) == 2)
    hold.release()
    await both
    assert [await gate.call("pay", {}, pay, call_id=id) for id in "34"] == ["paid", "paid"]
    assert len(board.writes) == 2


async def test_a_model_that_was_told_of_a_lost_result_may_make_the_call_anew(world, run, board):
    gate = ToolGate(run, default=Tool(seal=lambda op: rescind.Committed(object())))
    for call_id, error in (("1", rescind.Ambiguous), ("2", rescind.ResultLost)):
        with pytest.raises(error):
            await gate.call("pay", {}, lossy(board), call_id=call_id)
    assert (await gate.call("pay", {}, lossy(board), call_id="3"), len(board.writes)) == ("paid", 2)


@pytest.mark.parametrize("scope", ["", "part"])
async def test_a_retry_that_is_stopped_does_not_say_that_the_earlier_call_did_nothing(
    world, run, board, scope
):
    gate = ToolGate(run.within("part"))
    with pytest.raises(rescind.Ambiguous):
        await gate.call("pay", {}, lossy(board), call_id="1")
    await world.owner.cancel(run.intent.id, scope=scope)
    with pytest.raises((rescind.Revoked, rescind.Refused)) as stopped:
        await gate.call("pay", {}, lossy(board), call_id="2")
    for error in (stopped.value, rescind.Unavailable("the gate did not answer")):
        assert "says nothing of any earlier call" in gate.explain(error)["happened"]


async def test_a_tool_that_is_granted_remotely_is_the_gateways_effect_of_that_name(world, board):
    await world.connect("gateway", effects=[board.effect("pay", key=lambda what: f"pay-{what}")])
    worker = await world.connect(grants=[rescind.Grant(remote=True)])
    run, _ = await world.idle_run(worker, await world.intent())
    call = {"name": "pay", "arguments": {"what": 1}, "function": lambda: board.write("here")}
    with pytest.raises(rescind.Invalid, match="the gateway derives the keys"):
        await ToolGate(run).call(**call)
    await ToolGate(run, {"pay": Tool(key=lambda what: f"pay-{what}")}).call(**call)
    assert (len(board.writes), "here" in board.writes) == (1, False)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda run: ToolGate(run, [print]), "a Tool for each name"),
        (lambda run: ToolGate(run, {"pay": print}), "'pay' must be a Tool"),
        (lambda run: ToolGate(run, default=Tool), "default must be a Tool"),
        (lambda run: Tool(key="order"), "key must be a function"),
        (lambda run: Tool(harmless=KeyError), "harmless takes"),
        (lambda run: Tool(read_only="no"), "read_only must be True or False"),
        (lambda run: ToolGate(run).resume("1"), "not a stamp"),
        (lambda run: ToolGate(run).call("pay", '{"cents": 5}', print), "must be a mapping"),
        (lambda run: ToolGate(run).call("pay", {}, "paid"), "takes a function"),
        (
            lambda run: ToolGate(run, default=Tool(key=lambda order: order)).call("pay", {"id": 5}, print),
            "the key of 'pay' could not be made",
        ),
    ],
)
async def test_a_mistake_is_named_and_leaves_no_operation(world, run, mistake, cause):
    with pytest.raises(rescind.Invalid, match=cause):
        await mistake(run)
    assert not await world.owner.operations(run.intent.id)
