"""`rescind provision` and `rescind smoke`."""

import json

import pytest

import rescind
from rescind_fence.model.tokens import new_token
from tests.support.harness import until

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


APP = {"env": "APP", "actor": "app", "role": "owner"}


async def works(world, token):
    try:
        return bool(await principal(world, token))
    except rescind.Forbidden:
        return False


async def until_working(world, tokens, expected):
    """A replica remembers a token for up to a second."""

    async def as_expected():
        return [await works(world, token) for token in tokens] == expected

    await until(as_expected)


async def test_a_token_that_leaves_its_set_ends_and_works_again_when_it_is_back(world, provision):
    tokens = {"SHOP": new_token(), "APP": new_token(), "OTHER": new_token()}
    await provision([SHOP | {"env": "OTHER"}], "--set", "another", **tokens)
    await provision([SHOP, APP], "--set", "ours", **tokens)

    left = await provision([APP], "--set", "ours", **tokens)
    assert [(t["actor"], t["state"]) for t in left["tokens"]] == [
        ("app", "registered"),
        ("shop", "withdrawn"),
    ]
    await until_working(world, tokens.values(), [False, True, True])

    await provision([APP], "--set", "ours", **tokens)
    back = await provision([SHOP, APP], "--set", "ours", **tokens)
    assert [token["state"] for token in back["tokens"]] == ["registered", "registered"]
    await until_working(world, tokens.values(), [True] * 3)
    assert (await principal(world, tokens["SHOP"])).ends_at is None


async def test_what_a_withdrawn_token_was_rotated_to_ends_with_it(world, provision):
    first = new_token()
    [made] = (await provision([SHOP], "--set", "ours", SHOP=first))["tokens"]
    second, between = await world.root.rotate_token(made["id"], grace=0)
    third, _ = await world.root.rotate_token(between.id)
    await provision([SHOP], "--set", "ours", SHOP=first)
    assert (await principal(world, third)).ends_at is None

    await provision([], "--set", "ours")
    await until_working(world, (first, second, third), [False] * 3)
    await provision([SHOP], "--set", "ours", SHOP=first)
    await until_working(world, (first, third), [False, True])


async def test_leaving_the_set_cuts_short_the_grace_period_of_a_rotation(world, provision):
    old = new_token()
    [made] = (await provision([SHOP], "--set", "ours", SHOP=old))["tokens"]
    new, _ = await world.root.rotate_token(made["id"], grace=86400)
    assert len((await provision([SHOP], "--set", "ours", SHOP=new))["tokens"]) == 1
    await provision([], "--set", "ours")
    await until_working(world, (old, new), [False, False])


async def test_a_token_that_is_left_out_or_replaced_has_time_to_stop_and_cannot_escape(world, provision):
    shop, app = new_token(), new_token()
    await provision([SHOP | {"grace": 600}, APP], "--set", "ours", SHOP=shop, APP=app)
    await provision([APP], "--set", "ours", APP=new_token())
    stopping, replaced = await principal(world, shop), await principal(world, app)
    assert (replaced.ends_at - stopping.ends_at).total_seconds() == 3600 - 600
    with pytest.raises(rescind.Conflict, match="withdrawn"):
        await world.root.rotate_token(stopping.id)

    await world.root.revoke_token(stopping.id)
    assert (await provision([SHOP], "--set", "ours", SHOP=shop))["tokens"][0]["state"] == "revoked"
    await until_working(world, [shop], [False])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- env: A\n  actor: a\n  role: owner\n  env: B\n", "line 4: `env` is given twice"),
        ("- {env: A, actor: a, role: worker, grants: [{effect: }]}\n", "grants[0].effect"),
        ("- {env: A, actor: a, role: owner, tenant: cafe\u0301}\n", "line 1: an accent"),
        ("```yaml\n[]\n```\n", "line 1: this is the fence"),
        ("- env:\xa0A\n  actor: a\n", "non-breaking spaces"),
    ],
)
async def test_a_slip_in_the_file_is_named(cli, tmp_path, text, cause):
    (file := tmp_path / "tokens.yaml").write_text(text, "utf-16")
    assert cause in await cli("provision", file, exits=2, A=new_token(), B=new_token())


async def test_a_token_from_a_run_that_failed_half_way_is_withdrawn_too(world, provision):
    tokens = {"SHOP": new_token(), "OTHER": (await world.profile("owner")).token}
    taken = SHOP | {"env": "OTHER", "actor": "other"}
    await provision([SHOP, taken], "--set", "s", exits=4, **tokens)
    await principal(world, tokens["SHOP"])

    assert [token["state"] for token in (await provision([], "--set", "s"))["tokens"]] == ["withdrawn"]

    async def refused():
        try:
            await principal(world, tokens["SHOP"])
        except rescind.Forbidden:
            return True

    await until(refused)
    # It was someone else's, and never the set's to end.
    await principal(world, tokens["OTHER"])
