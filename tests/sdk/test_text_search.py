"""Searching intents by text and group gives what a plain filter gives, and reads little to do so."""

import asyncio
import random
import secrets

import pytest
from msgspec.structs import replace

from rescind_fence.actions import intent_listing, intents
from rescind_fence.model.intent_reads import ListIntents
from rescind_fence.model.intents import Change, Create, Wanted
from rescind_fence.store.store import open_store
from rescind_fence.transactions import Query, system
from rescind_fence.transactions.steps import Get, GetEach

CTX = system("t")
# Some change their length when their case is folded, JSON escapes some, and some are in every stored head.
PIECES = [*'aAsSkKiI"\\/:%{}[,ßẞİΣςéÉ語😀ﬁ\u017f\u212a\u0131\u03c3', "ss", "fi", "e\u0301"]
PIECES += ["\\u00e9", "\\n", "objective", "null"]


@pytest.fixture
async def store(own):
    async with open_store(own.redis.url, 2) as opened:
        yield opened


async def create(store, id, objective, groups=(), **wanted):
    ctx = replace(CTX, request=secrets.token_hex(12))
    await intents.create(store, ctx, Create(Change(id), Wanted(objective, **wanted), groups))


async def pages(store, **filters):
    found = [await intent_listing.page(store, CTX, ListIntents(**filters))]
    while cursor := found[-1].cursor:
        found.append(await intent_listing.page(store, CTX, ListIntents(cursor=cursor, **filters)))
    return found


async def listed(store, **filters):
    return [intent for page in await pages(store, **filters) for intent in page]


def reads_of(store):
    """A list that gains each step that this store reads from now on, with what it found."""
    steps, read = [], store.read

    async def recorded(partition, query, *rest):
        def parse(found):
            steps.extend(zip(query.reads, found, strict=True))
            return query.parse(found)

        return await read(partition, Query(query.reads, parse), *rest)

    store.read = recorded
    return steps


async def test_any_text_finds_what_a_plain_filter_finds(store, monkeypatch):
    monkeypatch.setattr(intent_listing, "_SCAN", 16)
    seeded = random.Random(19)

    def text(most, *more):
        return "".join(seeded.choices([*PIECES, *more], k=seeded.randint(1, most)))

    groups = ["eu", "EU", 'a"b', "ß"]
    for n in range(40):
        # A few are too large for the first pass.
        parameters = {"note": text(5) + "x" * seeded.choice([0, 0, 0, 0, 20_000])}
        objective = "x" + text(12, " ", "\n", "\t", "\u2028")
        id = f"{n}{text(3)}" if n % 2 else f"plain-{n}"
        await create(store, id, objective, tuple(seeded.sample(groups, n % 3)), parameters=parameters)
    everything, hits = await listed(store), 0
    for _ in range(60):
        words, group = text(2, " "), seeded.choice([None, None, *groups[:3]])
        expected = [
            intent
            for intent in everything
            if group in (None, *intent.groups)
            if all(
                any(word in part.casefold() for part in (intent.id, intent.objective, *intent.groups))
                for word in words.casefold().split()
            )
        ]
        assert await listed(store, text=words, group=group, limit=seeded.choice([2, 50])) == expected, words
        hits += bool(expected)
    assert hits > 20


async def test_it_reads_in_bulk_within_a_bound_and_names_what_is_damaged(own, store):
    await create(store, "needle", "Pay")
    await asyncio.gather(*(create(store, f"hay-{n}", "Pay") for n in range(200)))
    steps = reads_of(store)

    def heads_read_singly():
        return {step.key for step, _ in steps if type(step) is Get and step.field == "head"}

    assert [intent.id for intent in await listed(store, text="NEEDLE")] == ["needle"]
    assert heads_read_singly() == {store.intent("t", "needle").state}
    steps.clear()
    assert len(await intent_listing.page(store, CTX, ListIntents(text="pay", limit=2))) == 2
    assert len(heads_read_singly()) < 10

    await asyncio.gather(*(create(store, f"large-{n}", "x" * 60_000) for n in range(40)))
    for id, damage in ("hay-1", "[1,{]"), ("hay-2", b"\xff"), ("hay-3", '[2,{"later":"format"}]'):
        own.db.hset(store.intent("t", id).state, "head", damage)
    steps.clear()
    found = await pages(store, text="needle")
    assert [intent.id for page in found for intent in page] == ["needle"]
    assert sorted(id for page in found for id in page.damaged) == ["hay-1", "hay-2", "hay-3"]
    assert len(found) > 1
    assert max(len("".join(heads)) for step, heads in steps if type(step) is GetEach) <= 256 * 1024
