"""The commands that list groups, give each member's outcome, and catch a misspelt name."""

import asyncio

import rescind
from rescind_fence.store.store import open_store
from tests.support import forked
from tests.support.group_histories import archive
from tests.support.harness import perform


async def test_a_group_is_found_and_accounted_for_under_the_tenants_stop(cli, world, board):
    paid, idle = [await world.intent(groups=["[eu]"]) for _ in range(2)]
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    await world.owner.cancel_group(rescind.WHOLE_TENANT)

    listing, status, receipt, notable, exported = await asyncio.gather(
        cli("group", "list", "--text", "EU"),
        cli("group", "get", "[eu]"),
        cli("group", "receipt", "[eu]"),
        cli("group", "outcomes", "[eu]", "--notable"),
        cli("group", "export", "[eu]"),
    )
    assert "The whole tenant is paused" in listing
    assert listing.splitlines()[-1].split() == ["[eu]", "2"]
    assert "yes: paused with its whole tenant" in status
    assert "cancelled with its whole tenant" in status
    assert "1 operation took effect" in receipt
    assert (paid in notable, idle in notable) == (True, False)
    assert f'"{paid}","committed_before_cancel"' in exported
    assert f'"{idle}","cancelled_before_execution"' in exported


async def test_a_lifted_pause_and_an_archived_member_are_owned_up_to(cli, world, board):
    paid, _ = [await world.intent(groups=["g"]) for _ in range(2)]
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    await world.owner.complete(paid)
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await archive(world, store, paid)
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    await world.owner.resume_group(rescind.WHOLE_TENANT)

    receipt, lines, as_json, _ = await asyncio.gather(
        cli("group", "receipt", "g"),
        cli("group", "outcomes", "g"),
        cli("group", "outcomes", "g", "--notable", "--json"),
        cli("group", "export", "nosuch", exits=3),
    )
    assert "UTC, which has been lifted" in receipt
    assert "This leaves out what was done in 1 archived intent." in lines
    assert "resumed since" in " ".join(lines.split())
    assert (as_json["items"], as_json["archived"]) == ([], 1)


async def test_a_misspelt_name_is_accepted_and_said_to_match_nothing(cli, world):
    await world.intent(groups=["checkout"])

    async def warned(exits, *arguments):
        ended = await asyncio.to_thread(forked.run, arguments, cli.env)
        assert ended.returncode == exits, ended.stderr
        return ended.stderr

    held, paused, cancelled, right = await asyncio.gather(
        warned(0, "hold", "--label", "gpu"),
        warned(0, "group", "pause", "checkout "),
        warned(3, "group", "cancel", "chekout", "--wait", "0"),
        warned(0, "group", "get", "checkout"),
    )
    assert "'checkout '. That name starts or ends with a space. Did you mean 'checkout'?" in paused
    assert "No intent is in the group 'chekout'. Did you mean 'checkout'?" in cancelled
    assert "No run of the last day is on record with the label 'gpu'" in held
    assert right == ""
    assert (await cli("group", "receipt", "nowhere", "--json", exits=3))["error"] == "not_found"
    assert (await world.owner.create("Later", groups=["checkout "])).status == "paused"
