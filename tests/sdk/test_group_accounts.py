"""A group's receipt accounts for every member, whatever stopped it; and groups can be listed and spelt."""

import asyncio
import csv
import io

import pytest

import rescind
from rescind_fence.store.store import open_store
from tests.support.group_histories import GROUPS, SEED, History, archive
from tests.support.harness import perform, until


@pytest.fixture
async def store(world):
    async with open_store(world.deployment.redis.url, watched=True) as opened:
        yield opened


async def exported_rows(client, group):
    text = "".join([line async for line in client.export_group(group)])
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


async def every_page(fetch, *arguments, **options):
    found, cursor = [], None
    while True:
        page = await fetch(*arguments, cursor=cursor, **options)
        assert len(page) <= options["limit"]
        found += page.items
        if not (cursor := page.cursor):
            return found


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
async def test_receipts_agree_with_the_bank_over_a_random_history(world, bank, store, seed):
    owner, history = world.owner, History(world, bank, await world.connect(), seed, store)
    for _ in range(10):
        await history.play(6)
        for group in GROUPS:
            members = history.members(group)
            at_the_bank = sum(len(bank.paid(id)) for id in members)
            assert (await owner.preview_group(group)).committed_operations == at_the_bank
            if (stop := history.stop_of(group)) is None:
                with pytest.raises(rescind.NotFound):
                    await owner.group_receipt(group)
                with pytest.raises(rescind.NotFound):
                    await every_page(owner.group_outcomes, group, limit=2)
                continue
            gone = stop.paid.keys() & history.archived
            stop = stop._replace(paid={id: n for id, n in stop.paid.items() if id not in gone})
            receipt, paid = await owner.group_receipt(group), sum(stop.paid.values())
            assert receipt.cause.group == ("" if stop.group is rescind.WHOLE_TENANT else stop.group)
            assert receipt.counts["committed"] == paid
            assert ("Nothing took effect" in receipt.summary) == (not paid and not gone and bool(stop.paid))
            assert (receipt.archived, receipt.certain, receipt.runs.total) == (len(gone), not gone, 0)
            resumed = stop.kind == "pause" and stop.group not in history.paused
            assert receipt.resumed_since == resumed
            if not (stop.paid or gone):
                with pytest.raises(rescind.NotFound, match="found no intent"):
                    await exported_rows(owner, group)
                continue
            assert receipt.summary.startswith("The pause has since been lifted") == resumed
            rows = await exported_rows(owner, group)
            assert sum(int(row["archived"] or 0) for row in rows) == len(gone)
            assert {row["resumed_since"] for row in rows if row["stop"] == "paused"} <= {str(resumed)}
            assert dict(receipt.notable).keys() == {id for id, n in stop.paid.items() if n}
            assert sum(receipt.outcomes.values()) + receipt.already_ended == len(stop.paid)
            assert receipt.created_since == len(members) - len(stop.paid)
            reopened = {id for id in stop.paid if history.reopenings[id] > stop.reopenings[id]}
            lines = await every_page(owner.group_outcomes, group, limit=3)
            assert {line.intent: line.counts["committed"] for line in lines} == stop.paid
            # After a pause, the work may go on, end and be reopened, and the pause is not what it lifts.
            if stop.kind == "stop":
                assert {line.intent for line in lines if line.reopened_since} == reopened
                assert receipt.reopened_since == len(reopened)
            for line in lines:
                assert (await owner.receipt(line.intent, epoch=line.epoch)).counts == line.counts


async def test_a_receipt_says_which_members_had_ended_and_which_came_later(world, board):
    owner = world.owner
    paid, idle = [await world.intent(groups=["g"]) for _ in range(2)]
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    await owner.cancel_group(rescind.WHOLE_TENANT)
    assert (await owner.group_receipt("g")).summary == (
        "1 operation took effect. The cancel by 'ana' has fenced all earlier work in the tenant. "
        "This is the account of the group 'g' alone. It covers 2 intents."
    )
    await owner.cancel_group("g")
    await owner.reopen(idle, expected_version=2)
    await world.intent(groups=["g", "new"])
    assert (await owner.group_receipt("g")).summary == (
        "1 operation took effect. The cancel by 'ana' has fenced all earlier work in the group 'g'. "
        "It covers 1 intent, of which 1 had ended earlier, and leaves out 1 that had already ended with no "
        "effect. This does not cover the later work of 1 intent created and 1 intent reopened since."
    )
    with pytest.raises(rescind.NotFound, match="never been"):
        await owner.group_receipt("new")


@pytest.mark.parametrize("first", ["g", rescind.WHOLE_TENANT, None])
async def test_no_later_stop_forgets_an_archived_member_that_acted(world, store, board, first):
    owner, worker = world.owner, await world.connect()

    async def pay_and_end(id):
        await perform(worker, id, board.effect("pay")(id), "pay")
        await (owner.cancel_group(first) if first else owner.complete(id))
        await archive(world, store, id)

    paid, _ = [await world.intent(groups=["g"]) for _ in range(2)]
    await pay_and_end(paid)
    for group in ("g", "g", rescind.WHOLE_TENANT, rescind.WHOLE_TENANT, "g"):
        await owner.cancel_group(group)
        for receipt in (await owner.group_receipt("g"), await owner.group_receipt(group)):
            assert (receipt.archived, receipt.certain) == (1, False)
            assert receipt.summary.startswith("This leaves out what was done in 1 intent since archived.")
    assert (await owner.group_outcomes("g", notable=True)).archived == 1
    last = (await exported_rows(owner, "g"))[-1]
    assert [last[name] for name in ("intent", "outcome", "certain", "archived")] == [
        "",
        "archived",
        "False",
        "1",
    ]

    # One that came after a stop is no part of its receipt, and is part of the next.
    first = None
    await pay_and_end(await world.intent(groups=["g"]))
    assert (await owner.group_receipt("g")).archived == 1
    await owner.pause_group(rescind.WHOLE_TENANT)
    assert (await owner.group_receipt("g")).archived == 2


async def test_a_stop_counts_no_run_or_task_that_was_over_before_it(world, board):
    owner, worker = world.owner, await world.connect()
    done, busy = [await world.intent(groups=["g"]) for _ in range(2)]
    async with worker.run(done, version=1) as run:
        await run.perform(board.effect("pay")(1), key="pay")
        await run.complete("done")
    await owner.submit(rescind.TaskCall("unserved", {}), busy, version=1)
    with pytest.raises(rescind.Revoked):  # noqa: PT012
        async with worker.run(busy, version=1):
            await owner.cancel_group("g")
            await asyncio.Event().wait()

    async def counted():
        receipt = await owner.group_receipt("g")
        return receipt.runs.total, receipt.runs.stopped, receipt.dropped_tasks, receipt.ended_earlier

    async def first_stop_is_counted():
        return await counted() == (1, 1, 1, 1)

    await until(first_stop_is_counted)
    await owner.cancel_group("g")
    assert await counted() == (0, 0, 0, 2)


async def test_a_group_in_which_a_stop_found_nothing_has_no_outcomes(world):
    owner, api = world.owner, await world.http("viewer")
    await owner.cancel_group("chekout")
    await owner.pause_group(rescind.WHOLE_TENANT)
    await world.intent(groups=["late"])
    for group in ("nosuch", "late"):
        for part in ("receipt", "outcomes", "export"):
            answer = await api.get(f"/groups/{group}/{part}")
            assert answer.status_code == 404
            assert "found no intent in it. Any that joined it later is paused with the tenant" in answer.text
    assert (await owner.group_receipt("chekout")).found_nothing
    assert (await api.get("/groups/chekout/export")).status_code == 404


async def test_every_member_is_listed_and_exported_as_text(world, board):
    owner, worker, api = world.owner, await world.connect(), await world.http("viewer")
    hostile = ["=cmd|' /C calc'!A0", " @SUM(1)", '-1","=2', "a;=1+1", "é"]
    ids = [*hostile, *(f"order {n}" for n in range(205))]
    await asyncio.gather(*(world.intent(id=id, groups=["g"]) for id in ids))
    await asyncio.gather(*(perform(worker, id, board.effect("pay")(id), "pay") for id in hostile))
    await owner.cancel_group("g")

    notable = await every_page(owner.group_outcomes, "g", notable=True, limit=2)
    assert sorted(f"pay {line.intent}" for line in notable) == sorted(board.writes)
    clean = await every_page(owner.group_outcomes, "g", outcome="cancelled_before_execution", limit=1000)
    assert len(clean) == 205
    exported = "".join([line async for line in owner.export_group("g")])
    assert (await api.get("/groups/g/export")).content == exported.encode()
    rows = list(csv.DictReader(io.StringIO(exported.removeprefix("\ufeff"))))
    assert len(rows) == len(ids)
    paid = {row["intent"] for row in rows if row["committed"] == "1"}
    assert paid == {*(f"'{id}" for id in hostile[:3]), *hostile[3:]}
    assert (await api.get("/groups/other/export")).status_code == 404
    assert (await api.get("/groups/g/outcomes", params={"cursor": "0.x"})).status_code == 422

    lines = owner.export_group("g")
    await anext(lines)
    await owner.pause_group(rescind.WHOLE_TENANT)
    with pytest.raises(rescind.Conflict, match="stopped again"):
        _ = [line async for line in lines]


async def test_groups_are_listed_by_name_whatever_their_sizes(world):
    owner = world.owner
    small = ["a", "a b", "a/B", "ab", "z", "é", "😀", *(f"n{n:02}" for n in range(8))]
    await asyncio.gather(*(world.intent(groups=[name]) for name in [*small, *["many"] * 300]))
    await owner.cancel_group("many")
    await owner.pause_group("empty")

    for limit in (1, 4, 1000):
        found = await every_page(owner.list_groups, limit=limit)
        assert [(g.name, g.intents) for g in found] == sorted([("many", 300), *((name, 1) for name in small)])
    assert [g.name for g in found if g.fence.cancel] == ["many"]
    assert [g.name for g in await every_page(owner.list_groups, prefix="a", limit=3)] == small[:4]
    assert [g.name for g in await every_page(owner.list_groups, text="b A ", limit=2)] == small[1:4]
    with pytest.raises(rescind.Invalid, match="cursor"):
        await owner.list_groups(cursor="nonsense")


async def test_a_name_that_matches_nothing_is_told_from_one_that_is_in_use(world, board):
    owner, intent = world.owner, await world.intent(groups=["checkout"])
    await perform(await world.connect(labels=["gpu"]), intent, board.effect("refund")(1), "refund")
    for kind, name in {"group": "checkout", "effect": "refund", "label": "gpu"}.items():
        assert await owner.check_name(**{kind: name}) == rescind.NameCheck(True, [], "")
        for slip in (f"{name} ", name.upper(), f"{name}s"):
            found = await owner.check_name(**{kind: slip})
            assert (found.in_use, found.similar) == (False, [name])
            assert ("with a space" in found.warning) == slip.endswith(" ")
        assert (await owner.check_name(**{kind: "other"})).warning.endswith("'other'. Check its spelling.")
    with pytest.raises(rescind.Invalid, match="name one"):
        await owner.check_name()
