"""Searching operations by group and by value, and listing the intents that need a person."""

import asyncio
import contextlib

import pytest
from pydantic import SecretStr

import rescind
from rescind_fence.actions import intent_listing, operation_listing, operation_search
from rescind_fence.model.intent_reads import ListIntents
from rescind_fence.model.operation_search import SearchOperations, Unsearched
from rescind_fence.records import failed_undos
from rescind_fence.store.store import open_store
from rescind_fence.transactions import system
from rescind_reconciler.jobs.retention import Retention, retire
from tests.api.test_tool_calls import Loop
from tests.console.situations import ask_approval, leave_in_doubt
from tests.support.api import ok
from tests.support.harness import perform, until


@rescind.effect(target="shop")
async def refund(op, order, note=None):
    if note == "declined":
        raise rescind.NotCommitted(note)


@rescind.effect(target="post")
async def ship(op, parcel):
    pass


@pytest.fixture
async def store(world):
    async with open_store(world.deployment.redis.url, watched=True) as opened:
        yield opened


async def walk(listing, **filters):
    pages = [await listing(**filters)]
    while pages[-1].cursor:
        pages.append(await listing(cursor=pages[-1].cursor, **filters))
    return [item for page in pages for item in page]


def counting(store):
    """A list that gains each step that this store reads from now on."""
    steps, read = [], store.read

    async def counted(partition, query, *rest):
        steps.extend(query.reads)
        return await read(partition, query, *rest)

    store.read = counted
    return steps


async def test_what_was_done_to_an_order_is_found_in_every_front(world, cli):
    agent, search = await world.connect(), world.owner.search_operations
    for id, group, call in (
        ("a", "eu", refund(881)),
        ("b", "us", ship({"orders": ["7", "881"]})),
        ("c", "eu", refund(8810, "order 881")),
        ("d", "eu", refund(5, SecretStr("881"))),
    ):
        await perform(agent, await world.intent(id=id, groups=[group]), call, "k")
    with pytest.raises(rescind.NotCommitted):
        await perform(agent, await world.intent(id="e"), refund(881, "declined"), "k")
    await perform(agent, "e", refund(882), "k")

    async def found(**filters):
        return {op.intent: (op.state, *(m.path for m in op.matches)) for op in await walk(search, **filters)}

    refunded = {"a": ("committed", "order")}
    # The key of "e" was committed too, but for another order.
    both = refunded | {"e": ("not_committed", "order")}
    assert await found(value=881, limit=1) == both | {"b": ("committed", "parcel.orders[1]")}
    assert await found(value=" 881 ", argument="order") == await found(value=881, effect="refund") == both
    assert await found(value=881, group="eu") == refunded
    assert await found(value=881, state="committed", effect="refund") == refunded
    assert sorted(await found(group="eu", limit=2)) == ["a", "c", "d"]

    page = ok(await (await world.http("viewer")).get("/operations?value=881&group=us"))
    assert [op["matches"] for op in page["items"]] == [[{"path": "parcel.orders[1]", "value": "881"}]]
    assert 'parcel.orders[1]="881"' in await cli("search", "--value", "881", "--group", "us")
    assert "check the spelling" in await cli("search", "--value", "881", "--group", "eu ")
    for bad in ({"value": " "}, {"argument": "order"}, {"value": [881]}, {"value": SecretStr("881")}):
        with pytest.raises(rescind.Invalid, match=r"value|search for one"):
            await search(**bad)


async def test_a_tool_call_is_found_whatever_its_size(world):
    loop = await Loop.open(await world.http("worker"), await world.intent())
    await loop.start("write", arguments={"order": 881, "text": "x" * 100_000})
    await loop.start("import", arguments={"orders": list(range(20_000))})
    page = await world.owner.search_operations(value=881)
    assert ([op.effect for op in page], page.unsearched) == (["write"], Unsearched(abridged=1))


async def test_a_search_says_what_it_could_not_look_into(world, store, cli):
    agent = await world.connect()
    for id, call in (("a", refund(881)), ("b", ship(881)), ("erased", refund(881)), ("old", refund(881))):
        await perform(agent, await world.intent(id=id), call, "k")
    assert not (await world.owner.search_operations(value=881)).unsearched

    courier = await world.connect(grants=[rescind.Grant("ship", "post")])
    right, wrong = [await courier.search_operations(value=n, effect="refund") for n in (881, 882)]
    assert (right, right.items, right.unsearched.forbidden) == (wrong, [], 3)
    assert [op.intent for op in await courier.search_operations(value=881)] == ["b"]

    keys = store.intent(world.tenant, "erased")
    world.deployment.db.delete(keys.values)
    await world.owner.cancel("old", wait=20)
    await until(lambda: retire(store, store.intent(world.tenant, "old"), Retention(0, None)))
    page = await world.owner.search_operations(value=881)
    assert (sorted(op.intent for op in page), page.unsearched) == (["a", "b"], Unsearched(True, 1))
    assert (await cli("search", "--value", "882")).splitlines() == [
        "No operations among those that could be searched.",
        "Not searched: 1 operation whose arguments were erased.",
        "Not searched: any intent that has been archived.",
    ]


async def test_an_erased_intent_counts_as_archived_only_once_it_is(world, store):
    await world.owner.cancel(intent := await world.intent(), wait=20)
    await (await world.connect("admin")).erase(intent, reason="asked", wait=20)
    assert not (await world.owner.search_operations()).unsearched.archived
    await until(lambda: retire(store, store.intent(world.tenant, intent), Retention(0, None)))
    assert (await world.owner.search_operations()).unsearched.archived


async def test_a_call_is_bounded_and_a_small_group_costs_what_it_holds(world, store):
    agent, ctx = await world.connect(), system(world.tenant)
    await perform(agent, await world.intent(id="needle", groups=["small"]), refund(881), "k")
    async with agent.run(await world.intent(id="hay", groups=["large"]), version=1) as run:
        # All in one partition, which has to give more than its share, and more bytes than a call reads.
        await asyncio.gather(*(run.perform(refund(n, "x" * 14_000), key=f"k{n}") for n in range(200)))

    first = await operation_search.search(store, ctx, SearchOperations(value="881"))
    assert (first.items, bool(first.cursor), first.searched < 200) == ([], True, True)
    whole = await world.owner.search_operations(value=881)
    assert ([op.intent for op in whole], whole.cursor, whole.searched) == (["needle"], None, 201)
    everything = await walk(world.owner.search_operations, limit=70)
    assert len({(op.intent, op.key) for op in everything}) == len(everything) == 201
    hay = [op for op in everything if op.intent == "hay"]
    assert await walk(world.owner.search_operations, group="large", limit=70) == hay

    # As it is read once a group has too many members to go through.
    request = SearchOperations(group="small")
    wide = await operation_listing.of_group(store, world.tenant, request, 10**6, 1000)
    assert [entry.rpartition("\0")[2] for entry in wide.entries] == ["needle"]

    steps = counting(store)
    assert len(await operation_search.search(store, ctx, SearchOperations(group="small", value="881"))) == 1
    assert not [step for step in steps if "operation." in repr(getattr(step, "spans", ""))]
    assert not await intent_listing.page(store, ctx, ListIntents(needs_person=True))
    assert not [step for step in steps if ":hay:" in step.key]


async def fail_undo(world, board, intent):
    await world.policy("rules: [{effect: book.undo, then: deny, reason: no refunds}]")
    await perform(await world.connect(), intent, board.effect("book", undo="unbook")(1), "room")
    assert [op.remedy for op in (await world.owner.undo(intent)).operations] == ["failed"]


async def needs(client, **filters):
    listed = await walk(client.list, needs_person=True, **filters)
    return [(intent.id, *(need.kind for need in intent.needs_person)) for intent in listed]


async def test_each_intent_that_needs_a_person_is_listed_once_with_what_it_needs(world, store, board, cli):
    owner = world.owner
    for id in ("all", "all of it is fine", "approval", "blocked", "doubt", "proposal", "question", "undo"):
        await world.intent(id=id, groups=[id[0]])
    await leave_in_doubt(world, "doubt")
    for arguments in ((), ("doubt",)):
        said = await cli("inbox", *arguments)
        assert ("Nothing is waiting" in said, "rescind explain doubt mail" in said) == (False, True)
    assert "Nothing is waiting" in await cli("inbox", "all")

    for id in ("all", "undo"):
        await fail_undo(world, board, id)
    await leave_in_doubt(world, "all")
    asked = {id: await ask_approval(world, board, id) for id in ("all", "approval")}
    await owner.block("blocked", blocker="decision", reason="two quotes", needs="a choice")
    await (await world.idle_run(await world.connect(), "proposal"))[0].propose("Cheaper", objective="Pay 5")

    async def ask():
        with contextlib.suppress(rescind.Revoked):
            async with (await world.connect()).run("question", version=1) as run:
                await run.ask("Which card?")

    world.spawn(ask())
    await world.request("question")
    expected = [("all", "failed_undo", "doubt", "approval")]
    expected += [(id, id) for id in ("approval", "blocked", "doubt", "proposal", "question")]
    expected += [("undo", "failed_undo")]
    assert await needs(owner) == await needs(owner, limit=1) == expected
    assert await needs(owner, group="a") == expected[:2]
    assert await needs(owner, need="approval") == [("all", "approval"), ("approval", "approval")]
    [first] = await owner.list(needs_person=True, limit=1)
    assert first == await owner.get("all")
    assert [(need.key, need.request) for need in first.needs_person] == [
        ("room", None),
        ("mail", None),
        ("deploy", asked["all"]),
    ]
    assert f"rescind request all {asked['all']}" in await cli("list", "--needs-person")

    await (await world.connect("reviewer")).reject("all", asked["all"])
    await world.policy("rules: []")
    await owner.undo("undo")
    await owner.resolve("all", "room", "compensated", reason="cancelled by telephone")
    for id in ("all", "doubt"):
        await owner.resolve(id, "mail", "committed", reason="it is in the outbox")
    await owner.resume("blocked")
    for id in ("approval", "proposal", "question"):
        await owner.cancel(id)
    assert await needs(owner) == []
    # Or the listing would get slower with each one that was dealt with.
    listing = store.intent(world.tenant, "all").partition.intents(world.tenant)
    assert not world.deployment.db.zlexcount(listing, *failed_undos.EVERY)


async def test_a_void_request_is_not_listed_before_it_is_swept(own, worlds, board):
    own.start_plane("--role", "gate")
    world = await worlds(own)
    for id in ("kept", "void"):
        await ask_approval(world, board, await world.intent(id=id, groups=[id]))
    await world.owner.cancel_group("void")
    assert await needs(world.owner) == [("kept", "approval")]


async def test_an_undo_that_failed_under_the_first_release_is_listed(world, store, board):
    intent = await world.intent()
    await fail_undo(world, board, intent)
    async with (await world.connect()).run(intent, version=1) as run:
        # More than one call looks through.
        await asyncio.gather(*(run.perform(ship(n), key=f"k{n}") for n in range(130)))
    db, partition = world.deployment.db, store.intent(world.tenant, intent).partition
    assert db.zrem(partition.intents(world.tenant), f"undo-failed\0{intent}\0room")
    assert db.zrem(partition.key("failed-undos-since"), world.tenant)
    [listed] = await world.owner.list(needs_person=True)
    assert [need.kind for need in listed.needs_person] == ["failed_undo"]
