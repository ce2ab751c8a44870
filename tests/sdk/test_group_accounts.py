"""A group's receipt accounts for every member, whatever stopped it; and groups can be listed and spelt."""

import asyncio
import csv
import io

import pytest

import rescind
from tests.support.group_histories import GROUPS, SEED, History
from tests.support.harness import perform


async def every_page(fetch, *arguments, **options):
    found, cursor = [], None
    while True:
        page = await fetch(*arguments, cursor=cursor, **options)
        assert len(page) <= options["limit"]
        found += page.items
        if not (cursor := page.cursor):
            return found


@pytest.mark.parametrize("seed", [SEED, SEED + 1])
async def test_receipts_agree_with_the_bank_over_a_random_history(world, bank, seed):
    owner, history = world.owner, History(world, bank, await world.connect(), seed)
    for _ in range(6):
        await history.play(8)
        for group in GROUPS:
            members = history.members(group)
            at_the_bank = sum(len(bank.paid(id)) for id in members)
            assert (await owner.preview_group(group)).committed_operations == at_the_bank
            if (stop := history.stop_of(group)) is None:
                with pytest.raises(rescind.NotFound):
                    await owner.group_receipt(group)
                continue
            receipt, paid = await owner.group_receipt(group), sum(stop.paid.values())
            assert receipt.cause.group == ("" if stop.group is rescind.WHOLE_TENANT else stop.group)
            assert receipt.counts["committed"] == paid
            assert ("Nothing took effect" in receipt.summary) == (not paid and bool(stop.paid))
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
