"""A listing has everything but what is damaged, and names that."""

import pytest

import rescind
from rescind_fence.records import fences, intents, operations
from rescind_fence.records import inbox as inbox_records
from rescind_fence.store.store import open_store
from rescind_fence.transactions import keys
from tests.support.harness import perform, refusal

IDS = ["a", "b", "c"]
either_damage = pytest.mark.parametrize("value", ["{", b"\xff"])


async def damage(world, query, value, id="b"):
    async with open_store(world.deployment.redis.url, watched=True) as store:
        for read in query(store.intent(world.tenant, id)).reads:
            world.deployment.db.hset(read.key, read.field, value)


@pytest.fixture
async def world(own, worlds):
    own.start_plane("--partitions", "2")
    made = await worlds(own)
    for id in IDS:
        await made.intent(id=id, groups=["g"])
    return made


async def walk(listing, **filters):
    """A row at a time, so that a page may hold nothing else."""
    pages = [await listing(limit=1, **filters)]
    while pages[-1].cursor:
        pages.append(await listing(limit=1, cursor=pages[-1].cursor, **filters))
    return [item for page in pages for item in page], [name for page in pages for name in page.damaged]


@either_damage
@pytest.mark.parametrize("record", [intents.head, lambda keys: fences.along(keys, "")])
async def test_intents(world, record, value):
    await damage(world, record, value)
    for filters in ({}, {"group": "g"}, {"text": "pay"}, {"status": "active"}):
        found, damaged = await walk(world.owner.list, **filters)
        assert (sorted(intent.id for intent in found), damaged) == (["a", "c"], ["b"]), filters


@either_damage
async def test_operations_the_inbox_holds_and_tokens(own, world, board, value):
    agent, deploy = await world.connect(), board.effect("deploy", authority="privileged")
    asked = {}
    for id in IDS:
        await perform(agent, id, board.effect("note")(1), "note")
        asked[id] = (await refusal(perform(agent, id, deploy(1), "deploy", wait=0))).awaits
    await damage(world, lambda keys: operations.operation(keys, "note"), value)
    await damage(world, lambda keys: inbox_records.item(keys, asked["b"]), value)
    for listing in (world.owner.search_operations, world.owner.inbox):
        found, damaged = await walk(listing)
        assert (sorted(each.intent for each in found), damaged) == (["a", "c"], ["b"])

    admin = await world.connect("admin")
    for effect in ("mail", "refund"):
        await admin.hold(effect=effect)
    own.db.hset(keys.groups(world.tenant), "fence\0\1effect\1mail", value)
    held = await admin.holds()
    assert ([fence.selector.name for fence in held], held.damaged) == (["refund"], ("effect mail",))

    before = {token.id for token in await admin.list_tokens()}
    own.db.hset(keys.TOKENS, agent.principal.id, value)
    tokens = await admin.list_tokens()
    assert (before - {token.id for token in tokens}, tokens.damaged) == (
        {agent.principal.id},
        (agent.principal.id,),
    )


async def test_the_command_lists_the_rest_and_fails(world, cli):
    await damage(world, intents.head, "{")
    page = await cli("list", "--json", exits=1)
    assert (sorted(each["id"] for each in page["items"]), page["damaged"]) == (["a", "c"], ["b"])
    with pytest.raises(rescind.RescindError, match="stored record"):
        await world.owner.get("b")
