"""`rescind provision` and `rescind smoke`."""

import json

import pytest

import rescind
from rescind_fence.tokens.model import new_token

SHOP = {"env": "SHOP", "actor": "shop", "role": "worker", "grants": [{"effect": "charge"}]}


@pytest.fixture
def provision(cli, tmp_path):
    async def run(entries, *flags, **options):
        (file := tmp_path / "tokens.yaml").write_text(json.dumps(entries))
        return await cli("provision", str(file), *flags, "--json", **options)

    return run


async def principal(world, token):
    async with rescind.connect(world.deployment.nats_url("workers"), token, timeout=20) as client:
        return client.principal


async def test_repeating_it_changes_only_what_the_files_changed(world, provision, tmp_path):
    token, policy = new_token(), tmp_path / "policy.yaml"
    policy.write_text("rules: []")
    first = await provision([SHOP], "--policy", str(policy), SHOP=token)
    made = await principal(world, token)
    assert first == {"policy": 1, "tokens": [{"actor": "shop", "id": made.id, "state": "registered"}]}
    assert (made.tenant, made.role, made.grants) == (world.tenant, "worker", (rescind.Grant("charge"),))
    assert await provision([SHOP], "--policy", str(policy), SHOP=token) == first

    policy.write_text("rules: [{effect: refund, then: deny}]")
    changed = SHOP | {"grants": [{"effect": "refund", "remote": True}], "class": "till"}
    assert (await provision([changed], "--policy", str(policy), SHOP=token))["policy"] == 2
    [now] = [each for each in await world.root.list_tokens(tenant=world.tenant) if each.id == made.id]
    assert (now.grants, now.worker_class) == ((rescind.Grant("refund", remote=True),), "till")
    promoted = {"env": "SHOP", "actor": "shop", "role": "admin"}
    assert "take a new token" in (await provision([promoted], exits=4, SHOP=token))["message"]


async def test_a_token_that_was_revoked_or_rotated_does_not_come_back(world, provision):
    entries, tokens = [SHOP, SHOP | {"env": "OLD"}], {"SHOP": new_token(), "OLD": new_token()}
    revoked, rotated = (token["id"] for token in (await provision(entries, **tokens))["tokens"])
    await world.root.revoke_token(revoked)
    await world.root.rotate_token(rotated, grace=0)
    again = await provision([entry | {"grants": [{}]} for entry in entries], **tokens)
    assert [token["state"] for token in again["tokens"]] == ["revoked", "rotated"]
    for token in tokens.values():
        with pytest.raises(rescind.Forbidden):
            await principal(world, token)


@pytest.mark.parametrize(
    ("second", "value", "exits", "named"),
    [
        ({}, "", 2, "OTHER must hold 24"),
        ({}, "a" * 30, 2, "each needs its own"),
        ({"grants": [{"efect": "charge"}]}, "b" * 30, 2, "efect"),
        ({"role": "owner"}, "b" * 30, 2, "grants are for a worker"),
    ],
)
async def test_a_bad_entry_is_named_and_nothing_is_registered(world, provision, second, value, exits, named):
    entries = [SHOP, SHOP | {"env": "OTHER"} | second]
    assert named in (await provision(entries, exits=exits, SHOP="a" * 30, OTHER=value))["message"]
    assert "shop" not in [each.actor for each in await world.root.list_tokens(tenant=world.tenant)]


async def test_the_smoke_test_passes_on_a_whole_deployment(world, cli):
    receipt = await world.owner.receipt((await cli("smoke", "--json"))["intent"])
    assert {op.key: op.state for op in receipt.operations} == {"landed": "committed", "lost": "not_committed"}


async def test_the_smoke_test_fails_without_a_reconciler(own, cli):
    own.start_plane("--role", "gate")
    there = {"RESCIND_URL": own.nats_url("people"), "RESCIND_TOKEN": own.root_token}
    assert "is a reconciler running?" in await cli("smoke", "--wait", "0.5", exits=1, **there)
