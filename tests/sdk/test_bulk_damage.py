"""One damaged record keeps no other intent from being stopped, undone or settled."""

import pytest

import rescind
from rescind_fence.records import fences
from rescind_fence.store.store import open_store

IDS = [f"order-{n}" for n in range(80)]
DAMAGED = IDS[3]


@pytest.fixture
async def world(own, worlds):
    own.start_plane("--partitions", "1")
    made = await worlds(own)
    for id in IDS:
        await made.intent(id=id, groups=["g"])
    return made


async def damage(own, world, value):
    async with open_store(own.redis.url, watched=True) as store:
        for read in fences.along(store.intent(world.tenant, DAMAGED), "").reads:
            own.db.hset(read.key, read.field, value)


async def statuses(world):
    return {(await world.owner.get(id)).status for id in IDS if id != DAMAGED}


@pytest.mark.parametrize(("value", "named_in", "exits"), [("{", "failed", 1), (b"\xff", "unanswered", 6)])
async def test_the_rest_of_a_list_is_cancelled(own, world, cli, tmp_path, value, named_in, exits):
    await damage(own, world, value)
    (file := tmp_path / "ids.txt").write_text("\n".join(IDS))
    account = await cli("cancel-many", file, "--json", exits=exits)
    assert (list(account[named_in]), len(account["found"]), account["not_tried"]) == ([DAMAGED], 79, [])
    assert await statuses(world) == {"cancelled"}


async def test_a_dry_run_counts_the_rest_and_gives_the_cause(own, world, cli, tmp_path):
    await damage(own, world, "{")
    (file := tmp_path / "ids.txt").write_text("\n".join(IDS))
    assert f"{DAMAGED}: internal: a stored record is" in await cli("cancel-many", file, "--dry-run", exits=1)


async def test_one_that_goes_unanswered_does_not_halt_the_rest(world):
    async def work(id):
        if id in IDS[:20]:
            raise rescind.Unavailable("its partition is away")
        return await world.owner.cancel(id)

    done = await world.owner._each(IDS, work)
    assert [id for id, result in done.items() if isinstance(result, rescind.Receipt)] == IDS[20:]


async def test_the_rest_of_a_group_is_undone(own, world, cli):
    await damage(own, world, "{")
    done = await cli("undo-many", "--group", "g", "--json", exits=1)
    assert ([each["intent"] for each in done if "error" in each], len(done)) == ([DAMAGED], 80)


@pytest.mark.parametrize("value", ["{", b"\xff"])
async def test_the_rest_of_a_group_is_reached_and_accounted_for(own, world, cli, value):
    await damage(own, world, value)
    assert await world.owner.preview_group("g") == rescind.Impact(intents=79, damaged=1)
    receipt = await cli("group", "cancel", "g", "--wait", "120", "--json", exits=8)
    assert (receipt["damaged"], receipt["certain"]) == ([DAMAGED], False)
    assert receipt["outcomes"] == {"cancelled_before_execution": 79}
    assert receipt["summary"].startswith(f"What was done in {DAMAGED!r} is not known")


async def test_a_list_is_cancelled_though_its_title_cannot_be_checked(own, world, cli, tmp_path):
    await damage(own, world, b"\xff")
    (file := tmp_path / "ids.csv").write_text(f"Note:,{DAMAGED}\nid,note\n{IDS[0]},x\n")
    account = await cli("cancel-many", file, "--json", exits=6)
    assert (list(account["found"]), account["unanswered"]) == ([IDS[0]], [DAMAGED])
