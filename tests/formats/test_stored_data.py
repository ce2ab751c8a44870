"""Data that an earlier release stored still opens. See `scripts/format_fixture.py`."""

import asyncio
import json
from pathlib import Path

import pytest

import rescind
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_fence.transactions import codec, keys
from scripts import format_fixture, story
from tests.support.harness import World, perform, until

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def stored(request):
    return {path.stem: json.loads(path.read_text()) for path in (FIXTURES / request.param).glob("*.json")}


@pytest.fixture
async def opened(own, stored):
    """Starts a gate on the stored journal and whatever Redis holds."""
    async with World(own) as world:

        async def start():
            await format_fixture.load_journal(own.nats.url(CONTROL_PLANE_USER), stored["journal"])
            await asyncio.to_thread(
                own.start_plane, "--role", "gate", "--partitions", str(format_fixture.PARTITIONS)
            )
            world.tenant = format_fixture.TENANT
            root = rescind.connect(own.nats.url("people"), own.root_token, timeout=20)
            world.root = await world.enter_async_context(root)
            await world.reopened()
            keeper = rescind.connect(own.nats.url("people"), stored["expected"]["token"], timeout=20)
            world.owner = await world.enter_async_context(keeper)
            return world, await format_fixture.answers(world.owner, stored["expected"]["intents"])

        yield start


def as_far_as(expected, found):
    """Without the fields that have been added since."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {name: as_far_as(expected[name], found[name]) for name in expected if name in found}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return list(map(as_far_as, expected, found))
    return found


async def carry_on(world, expected):
    owner, agent = world.owner, await world.connect(effects=[story.book])
    assert (story.GROUP, 1) in [(group.name, group.intents) for group in await owner.list_groups()]
    assert [line.intent for line in await owner.group_outcomes(story.GROUP)] == ["ended"]
    # Before any reconciler, which would wait a minute after a miss at so old an undo.
    booked = await owner.operation("owed", "book")
    own, offers = world.deployment, keys.performers(world.tenant, "book.undo", booked.target)
    await until(lambda: own.db.zcount(offers, own.db.time()[0] * 1000, "+inf"))
    await asyncio.to_thread(own.start_plane)
    await world.serve(story.crew()[0])
    await owner.resume("queued")
    assert (await owner.result("queued", "job", wait=30)).value == 42

    await owner.resolve("in doubt", "mail", "not_committed", reason="it is not in the outbox")
    assert (await owner.receipt("in doubt")).settled
    assert (await owner.undo("in doubt")).finished
    [refund] = [op for op in await owner.operations("in doubt") if op.effect == "pay.undo"]
    assert (await owner.operation("in doubt", refund.key)).result == "refunded 5"

    await world.reaches("owed", "book", "compensated")

    await owner.accept("asked", await world.request("asked"))
    assert (await owner.get("asked")).objective == "Go further"

    with pytest.raises(rescind.Revoked, match="cancelled"):
        await perform(agent, "ended", story.pay(1), "revived", version=2)
    version = (await owner.reopen("ended", expected_version=3)).version
    async with agent.run("ended", version=version) as run:
        assert (await run.receive("news: {today}", wait=0)).value == "hello"
        assert await run.perform(story.pay(100), key="kept") == "paid 100"
    assert len(await world.events("ended", "replayed")) == 1
    with pytest.raises(rescind.Conflict, match="archived"):
        await owner.create("Again", id="old")

    for token in expected["retired"]:
        with pytest.raises(rescind.Forbidden, match=r"rotated|revoked"):
            await rescind.connect(own.nats.url("people"), token).__aenter__()
    south = await world.connect("viewer", tenant=format_fixture.WAITING_TENANT)
    assert (await south.receipt(format_fixture.WAITING)).cause.reason == "it waited"


def test_the_present_format_has_a_fixture():
    assert (FIXTURES / f"format-{codec.FORMAT}" / "redis.json").exists()


async def test_a_snapshot_gives_its_answers_and_its_work_goes_on(own, stored, opened):
    format_fixture.load_snapshot(own.redis.url, stored["redis"])
    world, found = await opened()
    assert {partition.incarnation for partition in await world.root.partitions()} == {0}
    for name, expected in stored["expected"]["answers"].items():
        assert as_far_as(expected, found[name]) == expected, name
    await carry_on(world, stored["expected"])


async def test_an_empty_redis_is_restored_from_the_journal(stored, opened):
    world, found = await opened()
    assert all(partition.incarnation for partition in await world.root.partitions())
    for name, expected in stored["expected"]["answers"].items():
        call, answer = name.split()[0], found[name]
        # A restoration is itself an event, and puts each intent's epoch past any that was lost.
        if call == "history" and isinstance(answer, list):
            assert answer.pop()["kind"] == "recovered"
        elif call in ("get", "first-version", "list") and "error" not in answer:
            for now, then in zip(
                answer.get("items", [answer]), expected.get("items", [expected]), strict=True
            ):
                assert now.pop("epoch") > then.pop("epoch")
        assert as_far_as(expected, answer) == expected, name
    await carry_on(world, stored["expected"])
