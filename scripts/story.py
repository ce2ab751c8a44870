"""Work that leaves every kind of record behind. It is told through a `tests.support.harness.World`."""

import contextlib
from datetime import UTC, datetime

import rescind
from tests.support.harness import perform, refusal, until

GROUP = "launch"
FAR_OFF = datetime(2300, 1, 1, tzinfo=UTC)
POLICY = "rules: [{effect: deploy, then: require_approval, lasts: 10m}, {effect: erase, then: deny}]"


@rescind.effect(reversibility="compensatable")
def pay(op, cents):
    return f"paid {cents}"


@pay.compensate
def refund(op, cents):
    return f"refunded {cents}"


@rescind.effect(reversibility="compensatable")
def book(op, room):
    return f"booked {room}"


@book.compensate
def unbook(op, room):
    return f"freed {room}"


@rescind.effect(reversibility="reversible")
def unlock(op, name):
    return name


@rescind.effect(authority="privileged", target="production")
def deploy(op, build):
    return f"deployed {build}"


@rescind.effect
def mail(op, to):
    raise ConnectionError("the reply was lost")


@rescind.effect
def erase(op, table):
    return table


def crew():
    worker = rescind.Worker(effects=[pay, unlock], timeout=20)

    @worker.task
    async def double(run, n):
        await run.register_cleanup(unlock("table"))
        return await run.step("double", lambda: 2 * n)

    return worker, double


async def eventful(world, id):
    """An intent in `GROUP` that a cancel would settle."""
    owner, admin, agent = world.owner, await world.connect("admin"), await world.connect()
    if await admin.policy() is None:
        await admin.apply_policy(POLICY)
        await admin.set_limits(running=8)
    options = {"parameters": {"city": "Zürich"}, "budget": {"execution": 50}, "deadline": FAR_OFF}
    await owner.create("Launch", id=id, groups=[GROUP], constraints=["under 900 EUR"], **options)
    worker, double = crew()
    drain = await world.serve(worker)
    await world.task_when(id, await owner.submit(double(2), id, version=1, restart=False), "succeeded")
    async with agent.run(id, version=1) as run:
        await run.perform(pay(100), key="kept")
        await run.within("a/b").perform(pay(200), key="undone")
        await run.spend(3)
        await run.checkpoint({"page": 2})
        await run.send("news: {today}", "hello")
        await run.plan(["draft", "publish"])
        await run.decide("by train", "it is cheaper")
        await run.constrain("no mail", withhold=["mail"])
        draft = await run.keep("draft", "text", kind="candidate", depends_on=[await run.observe("row", 1)])
        await run.verify("lint", True, of=draft)
        await run.propose("go further", parameters={"city": "Porto"})
        asking = world.spawn(run.ask("Which colour?", options=["red", "blue"]))
        question = await until(lambda: _question(owner, id))
        await owner.answer(id, question, "red")
        await asking
        request = (await refusal(run.perform(deploy(1), key="deploy", wait=0))).awaits
        await admin.reject(id, request, reason="not yet")
    assert (await owner.undo(id, keys=["undone"])).finished
    await until(lambda: _cleaned_up(owner, id))
    await drain()
    await owner.amend(id, expected_version=1, parameters={"car": True})
    await perform(agent, id, pay(300), "later", version=2)
    await owner.defer(id, FAR_OFF, scope="later")
    for scope in ("", "later"):
        await owner.submit(double(3), id, version=2, scope=scope)


async def unfinished(world):
    """Intents with work left to do. Returns their ids."""
    owner, agent = world.owner, await world.connect()
    ids = queued, doubt, asked, owed, done, fenced = "queued", "in doubt", "asked", "owed", "done", "fenced"
    for id in ids[:-1]:
        await owner.create("Go on", id=id, deadline=FAR_OFF)
    await owner.submit(crew()[1](21), queued, version=1, task_id="job")
    await owner.pause(queued)
    await perform(agent, doubt, pay(5), "paid")
    with contextlib.suppress(rescind.RescindError, ConnectionError):
        await perform(agent, doubt, mail("ana"), "mail", wait=0)
    await owner.cancel(doubt)
    await world.receipt_when(doubt, lambda receipt: receipt.needs_person and receipt.reconciled)
    async with agent.run(asked, version=1) as run:
        await run.propose("aim higher", objective="Go further")
    # The one process that could undo it leaves, so the undo waits in its target's queue.
    profile = await world.profile("worker")
    async with rescind.connect(profile.url, profile.token) as leaving:
        await perform(leaving, owed, book(7), "book")
    await owner.undo(owed, wait=0)
    await until(lambda: world.deployment.db.keys("*:inquiries:*book.undo"))
    await owner.complete(done, reason="it is there")
    await owner.cancel(fenced, leave_fence=True)
    await owner.hold(effect="mail", reason="it loses replies")
    return [*ids, *await _marked(owner, agent)]


async def _marked(owner, agent):
    """Intents whose status rests on a mark, or on a group."""
    ids = denied, final, paused = "denied", "final", "paused as one of many"
    for id in ids:
        await owner.create("Go on", id=id, groups=["resting"] if id == paused else [])
    await refusal(perform(agent, denied, erase("orders"), "erase", wait=0))
    await perform(agent, final, pay(9), "last", final=True)
    await owner.pause_group("resting")
    return ids


async def _question(owner, id):
    return next((matter for matter in await owner.inbox(id) if isinstance(matter, rescind.Question)), None)


async def _cleaned_up(owner, id):
    return any(op.effect == "unlock" and op.state == "committed" for op in await owner.operations(id))
