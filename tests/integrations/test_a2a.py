"""A2A tasks through the SDK's request handler, judged at the bank."""

import asyncio
import os
import secrets
from contextlib import suppress

import pytest

# Unless its legacy tracing is turned off, the SDK warns as it is imported.
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"

from a2a import plugins, types
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils.errors import InternalError, TaskNotFoundError, UnsupportedOperationError

import rescind
from rescind.integrations.a2a import Executor, RequestHandler, current_run
from tests.support.harness import forever, news, until
from tests.support.shop import charge_effect
from tests.support.tool_calls import caller

CALLER = ServerCallContext()
CARD = types.AgentCard(name="shop", description="Pays for orders", version="1")


class Agent(AgentExecutor):
    """Runs a script, and when asked to cancel says that it has, as most executors do."""

    def __init__(self, script):
        self.script, self.cancels = script, 0

    async def execute(self, context, queue):
        if context.current_task is None:
            working = types.TaskStatus(state=types.TaskState.TASK_STATE_WORKING)
            await queue.enqueue_event(
                types.Task(id=context.task_id, context_id=context.context_id, status=working)
            )
        await self.script(TaskUpdater(queue, context.task_id, context.context_id))

    async def cancel(self, context, queue):
        self.cancels += 1
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


def end_the_sdks_dispatchers():
    """The SDK can cancel its producer while that is closing its two queues, and so leave one open."""
    for task in asyncio.all_tasks():
        if task.get_coro().__qualname__ == "EventQueueSource._dispatch_loop":
            task.cancel()


class Shop:
    """Replicas of one agent over one task store."""

    def __init__(self, world, bank):
        self.world, self.bank, self.store, self.order = world, bank, InMemoryTaskStore(), secrets.token_hex(4)
        world.callback(end_the_sdks_dispatchers)

    async def replica(self, agent, *, handler=RequestHandler, client=None, hooks=None, **options):
        agent = agent if isinstance(agent, AgentExecutor) else Agent(agent)
        options = {"owner": self.world.owner, "wait": 30} | options
        executor = Executor(agent, client or await self.world.connect(), **options)
        made = handler(executor, self.store, CARD, plugins=hooks)
        self.world.push_async_callback(made.aclose)
        return made

    def paying(self, then=lambda task: forever(), **options):
        charge = charge_effect(self.bank.port, **options)

        async def script(task):
            with suppress(rescind.Ambiguous):
                await current_run().perform(charge(self.order, 500), key="pay")
            await then(task)

        return script

    @property
    def paid(self):
        return self.bank.paid(self.order)

    async def becomes(self, id, expected):
        async def arrived():
            task = await self.store.get(id, CALLER)
            return task if state(task) == expected else None

        return await until(arrived)


@pytest.fixture
def shop(world, bank):
    return Shop(world, bank)


@pytest.fixture(params=["the same replica", "another replica", "the SDK's own handler"])
def canceller(request, shop):
    """Starts a task, and gives its id and the handler that is to cancel it."""

    async def start(script, **options):
        kind = DefaultRequestHandler if "SDK" in request.param else RequestHandler
        first = await shop.replica(script, handler=kind, **options)
        id = (await send(first)).id
        return id, await shop.replica(idle, **options) if "another" in request.param else first

    return start


async def idle(task):
    await forever()


async def send(handler, task_id=None, *, blocking=False):
    message = types.Message(
        message_id=secrets.token_hex(4),
        task_id=task_id,
        role=types.Role.ROLE_USER,
        parts=[types.Part(text="Pay")],
    )
    how = types.SendMessageConfiguration(return_immediately=not blocking)
    return await handler.on_message_send(types.SendMessageRequest(message=message, configuration=how), CALLER)


async def cancel(handler, id):
    return await handler.on_cancel_task(types.CancelTaskRequest(id=id), CALLER)


def state(task):
    return types.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def said(task):
    return task.status.message.parts[0].text


def facts(task):
    return dict(task.status.message.metadata["rescind"])


async def test_a_task_that_nobody_stops_completes(world, shop):
    task = await send(await shop.replica(shop.paying(TaskUpdater.complete), groups=["a2a"]), blocking=True)
    assert (state(task), shop.paid) == ("completed", [500])
    intent = await world.owner.get(task.id)
    assert (intent.objective, list(intent.groups)) == ("Pay", ["a2a"])


async def test_an_agent_may_complete_its_intent_before_its_task(world, shop):
    async def script(task):
        await current_run().complete("paid")
        await task.complete()

    task = await send(await shop.replica(script), blocking=True)
    assert (state(task), (await world.owner.get(task.id)).status) == ("completed", "completed")


async def test_a_task_that_had_done_nothing_is_canceled(world, shop, canceller):
    id, handler = await canceller(idle)
    task = await cancel(handler, id)
    assert (state(task), facts(task)["certain"]) == ("canceled", True)
    assert said(task).startswith("Nothing took effect.")
    await world.status_becomes(id, "cancelled")


async def test_a_task_that_had_paid_is_not_called_canceled(world, shop, canceller):
    id, handler = await canceller(shop.paying())
    await until(lambda: shop.paid)
    task = await cancel(handler, id)
    assert (state(task), facts(task)["outcome"]) == ("failed", "committed_before_cancel")
    assert "charge 'pay'" in said(task)
    assert state(await shop.store.get(id, CALLER)) == "failed"


async def test_a_payment_that_may_yet_land_is_not_called_canceled(shop, canceller, hold):
    id, handler = await canceller(shop.paying(before=hold, checks=None), wait=0)
    await until(lambda: hold.arrivals)
    task = await cancel(handler, id)
    assert (state(task), facts(task)["settled"]) == ("failed", False)
    assert "'pay'" in said(task)
    hold.release()
    assert await until(lambda: shop.paid) == [500]


async def test_a_probe_that_found_nothing_is_not_enough(world, shop, hold):
    handler = await shop.replica(shop.paying(before=hold, checks="probe", timeout=1))
    id = (await send(handler)).id
    await world.reaches(id, "pay", "not_found")
    task = await cancel(handler, id)
    assert (state(task), facts(task)["outcome"]) == ("failed", "no_effect_found")


async def test_a_payment_that_was_sealed_out_is_canceled_and_never_lands(world, shop, hold):
    client = await world.connect()
    handler = await shop.replica(shop.paying(before=hold), client=client)
    id = (await send(handler)).id
    await until(lambda: hold.arrivals)
    assert state(await cancel(handler, id)) == "canceled"
    hold.release()
    await until(lambda: world.events(id, "reported"))
    assert shop.paid == []


async def test_a_cancel_after_execute_has_gone_still_tells_what_was_paid(shop):
    first = await shop.replica(shop.paying())
    id = (await send(first)).id
    await until(lambda: shop.paid)
    await first.aclose()
    agent = Agent(idle)
    task = await cancel(await shop.replica(agent), id)
    assert (state(task), facts(task)["outcome"], agent.cancels) == ("failed", "committed_before_cancel", 1)


async def test_an_agent_that_cannot_cancel_is_stopped_all_the_same(shop):
    class Stubborn(Agent):
        async def cancel(self, context, queue):
            raise UnsupportedOperationError

    handler = await shop.replica(Stubborn(TaskUpdater.requires_input))
    assert state(await cancel(handler, (await send(handler, blocking=True)).id)) == "canceled"


async def test_an_agent_whose_cancel_awaits_its_cancelled_work_is_stopped_all_the_same(shop):
    class Tidy(Agent):
        async def cancel(self, context, queue):
            work = asyncio.create_task(forever())
            work.cancel()
            await work

    id = (await send(await shop.replica(idle))).id
    [task] = await asyncio.gather(cancel(await shop.replica(Tidy(idle)), id), return_exceptions=True)
    assert state(task) == "canceled"


@pytest.mark.parametrize("paused", [False, True])
async def test_the_sdk_cannot_call_a_paid_task_canceled_in_a_shutdown(world, shop, paused):
    class Abrupt(Agent):
        async def execute(self, context, queue):
            self.executing = asyncio.current_task()
            await super().execute(context, queue)

        async def cancel(self, context, queue):
            world.spawn(handler.aclose())
            await asyncio.wait([self.executing])

    handler = await shop.replica(Abrupt(shop.paying(idle if paused else TaskUpdater.requires_input)))
    id = (await send(handler)).id
    await world.reaches(id, "pay", "committed")
    if paused:
        await world.owner.pause(id)
    await shop.becomes(id, "input_required")
    await until(lambda: world.events(id, "run_ended"))
    task = await cancel(handler, id)
    assert (state(task), state(await shop.store.get(id, CALLER))) == ("failed", "failed")
    assert (facts(task)["stop"], facts(task)["outcome"]) == ("cancelled", "committed_before_cancel")


async def test_an_agent_cannot_call_its_own_task_canceled_after_paying(shop):
    task = await send(await shop.replica(shop.paying(TaskUpdater.cancel)), blocking=True)
    assert (state(task), facts(task)["outcome"]) == ("failed", "committed_before_cancel")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (lambda owner, id: owner.cancel(id), "canceled"),
        (lambda owner, id: owner.cancel_group("a2a"), "canceled"),
        (lambda owner, id: owner.supersede(id, "Pay less", expected_version=1), "canceled"),
        (lambda owner, id: owner.end(id, "already_satisfied", reason="paid by hand"), "completed"),
        (lambda owner, id: owner.end(id, "unachievable", reason="no such order", tried=["search"]), "failed"),
    ],
    ids=["cancel", "group", "supersede", "satisfied", "unachievable"],
)
async def test_a_stop_from_rescinds_side_ends_the_task(world, shop, stop, expected):
    id = (await send(await shop.replica(idle, groups=["a2a"]))).id
    await stop(world.owner, id)
    assert "Nothing took effect" in said(await shop.becomes(id, expected))


@pytest.mark.parametrize(("stop", "expected"), [("already_satisfied", "completed"), ("cancel", "failed")])
async def test_a_failed_call_keeps_a_task_from_being_canceled_but_not_completed(world, shop, stop, expected):
    id = (await send(await shop.replica(idle))).id
    run = await caller(world, id)
    await run.fail("seat")
    await run.end()
    await (world.owner.cancel(id) if stop == "cancel" else world.owner.end(id, stop, reason="booked by hand"))
    assert "1 operation failed with an error" in said(await shop.becomes(id, expected))


async def test_a_stop_before_the_agent_has_said_anything_still_gives_a_task(world, shop):
    class Silent(Agent):
        async def execute(self, context, queue):
            await world.owner.cancel(context.task_id)
            await forever()

    assert state(await send(await shop.replica(Silent(idle)), blocking=True)) == "canceled"


async def test_an_agent_that_missed_the_news_cannot_complete_a_cancelled_task(world, shop):
    proxy, go = await world.proxy(), asyncio.Event()

    async def finish(task):
        await go.wait()
        await task.complete()

    id = (await send(await shop.replica(shop.paying(finish), client=await world.connect(via=proxy)))).id
    await until(lambda: shop.paid)
    with proxy.trap(news):
        await world.owner.cancel(id)
        go.set()
        assert facts(await shop.becomes(id, "failed"))["outcome"] == "committed_before_cancel"


async def test_a_paused_task_carries_on_without_paying_again(world, shop):
    resumed = False
    handler = await shop.replica(shop.paying(lambda task: task.complete() if resumed else forever()))
    id = (await send(handler)).id
    await until(lambda: shop.paid)
    await world.owner.pause(id)
    assert facts(await shop.becomes(id, "input_required"))["stop"] == "paused"
    await world.owner.resume(id)
    resumed = True
    assert (state(await send(handler, id, blocking=True)), shop.paid) == ("completed", [500])


async def test_a_lost_lease_does_not_end_work_that_is_still_wanted(world, shop):
    proxy = await world.proxy()
    id = (await send(await shop.replica(idle, client=await world.connect(via=proxy, lease=2)))).id
    with proxy.severed():
        task = await shop.becomes(id, "input_required")
    assert (facts(task)["stop"], facts(task)["certain"]) == ("lease_lost", False)


async def test_a_later_message_does_not_take_up_a_newer_version(world, shop):
    id = (await send(await shop.replica(TaskUpdater.requires_input), blocking=True)).id
    # The reply comes while the run is still open, and an open run would end the task itself.
    await until(lambda: world.events(id, "run_ended"))
    await world.owner.supersede(id, "Pay less", expected_version=1)
    task = await send(await shop.replica(shop.paying()), id, blocking=True)
    assert (state(task), facts(task)["stop"], shop.paid) == ("canceled", "superseded", [])


async def test_a_cancel_that_rescind_did_not_take_leaves_the_task_to_be_canceled_again(world, shop):
    id = (await send(await shop.replica(idle))).id
    with pytest.raises(InternalError, match="not known to have stopped"):
        await cancel(await shop.replica(idle, owner=await world.connect("viewer")), id)
    assert state(await shop.store.get(id, CALLER)) == "working"
    assert state(await cancel(await shop.replica(idle), id)) == "canceled"


async def test_a_task_that_rescind_never_saw_is_not_called_canceled(shop):
    working = types.TaskStatus(state=types.TaskState.TASK_STATE_WORKING)
    await shop.store.save(types.Task(id="older", context_id="c", status=working), CALLER)
    with pytest.raises(InternalError, match="not known to have stopped"):
        await cancel(await shop.replica(idle), "older")


async def test_a_cancel_that_the_server_refuses_fences_nothing(world, shop):
    class NoCancels(plugins.ServerPlugin):
        async def before_handler_run(self, request):
            if request.method == "cancel_task":
                raise UnsupportedOperationError

    handler = await shop.replica(idle, hooks=plugins.sequential(NoCancels()))
    id, other = (await send(handler)).id, await world.intent()
    with pytest.raises(UnsupportedOperationError):
        await cancel(handler, id)
    with pytest.raises(TaskNotFoundError):
        await cancel(await shop.replica(idle), other)
    assert [(await world.owner.get(each)).status for each in (id, other)] == ["active", "active"]


async def test_bad_input_is_named(world):
    for cause, wrong in {
        "instance of AgentExecutor": lambda: Executor(Agent, world.owner),
        "rescind.connect": lambda: Executor(Agent(idle), None),
        "wait": lambda: Executor(Agent(idle), world.owner, wait=-1),
        "groups": lambda: Executor(Agent(idle), world.owner, groups="a2a"),
        "serves an Executor": lambda: RequestHandler(Agent(idle), InMemoryTaskStore(), CARD),
        "current_run": current_run,
    }.items():
        with pytest.raises(rescind.Invalid, match=cause):
            wrong()
