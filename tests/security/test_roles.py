import asyncio

import msgspec
import nats
import pytest

import rescind
from rescind._connection.calls import new_id
from rescind._shared.nats_connection import round_trip
from rescind_fence import subjects
from rescind_fence.model.findings import Absent
from rescind_fence.model.operations import Admit, Report
from tests.support.harness import perform, until
from tests.support.shop import charge_effect

STEERS = {"admin", "owner", "system"}
ACTS = {
    "create": (lambda c, i: c.create("x"), STEERS),
    "supersede": (lambda c, i: c.supersede(i, "x", expected_version=1), STEERS),
    "cancel": (lambda c, i: c.cancel(i), STEERS),
    "reopen": (lambda c, i: c.reopen(i, expected_version=1), STEERS),
    "pause": (lambda c, i: c.pause(i), STEERS),
    "resume": (lambda c, i: c.resume(i), STEERS),
    "complete": (lambda c, i: c.complete(i), STEERS),
    "cancel a group": (lambda c, i: c.cancel_group("g"), STEERS),
    "hold": (lambda c, i: c.hold(effect="other"), STEERS),
    "search": (lambda c, i: c.search_operations(), set(rescind.Role)),
    "resolve": (lambda c, i: c.resolve(i, "k", "committed", reason="r"), {"admin", "owner"}),
    "run": (lambda c, i: perform(c, i, rescind.effect(name="e")(lambda op: 0)(), "k"), {"admin", "worker"}),
    "make a token": (lambda c, i: c.create_token("x", "viewer"), {"admin"}),
    "list tokens": (lambda c, i: c.list_tokens(), {"admin"}),
    "revoke a token": (lambda c, i: c.revoke_token("x"), {"admin"}),
    "get": (lambda c, i: c.get(i), set(rescind.Role)),
    "history": (lambda c, i: c.history(i), set(rescind.Role)),
    "receipt": (lambda c, i: c.receipt(i), set(rescind.Role)),
}


@pytest.mark.parametrize("role", rescind.Role)
async def test_a_role_can_do_what_it_is_for_and_no_more(world, role):
    client, allowed = await world.connect(role), set()
    for name, (act, _) in ACTS.items():
        [result] = await asyncio.gather(act(client, await world.intent()), return_exceptions=True)
        assert not isinstance(result, Exception) or type(result) in (
            rescind.Forbidden,
            rescind.Conflict,
            rescind.NotFound,
        )
        if not isinstance(result, rescind.Forbidden):
            allowed.add(name)
    assert allowed == {name for name, (_, roles) in ACTS.items() if role in roles}


async def test_tenants_share_ids_and_nothing_else(world):
    await world.intent(id="order-1")
    run, _ = await world.idle_run(await world.connect(), "order-1")
    stranger = await world.connect("admin", tenant=f"{world.tenant}:other")

    with pytest.raises(rescind.NotFound):
        await stranger.cancel("order-1")
    assert (await stranger.list()).items == []
    await stranger.create("Mine", id="order-1")
    await stranger.cancel("order-1")
    await stranger.cancel_group(rescind.WHOLE_TENANT)
    with pytest.raises(rescind.Forbidden, match="root token"):
        await stranger.create_token("spy", "admin", tenant=world.tenant)
    with pytest.raises(rescind.NotFound):
        await stranger.revoke_token(world.owner.principal.id)

    await run.check()


async def test_an_external_system_says_what_its_source_was(world):
    system = await world.connect("system", actor="helpdesk")
    cause = (await system.cancel(await world.intent(), source="external_event")).cause
    assert (cause.actor, cause.source) == ("helpdesk", "external_event")


async def test_a_token_is_stored_as_a_hash_and_stops_working_once_revoked(world):
    profile = await world.profile("viewer", actor="temp")
    assert profile.token not in str(world.deployment.db.hgetall("rescind:{0}:tokens"))
    async with rescind.connect(profile.url, profile.token) as viewer:
        assert viewer.principal in (await world.root.list_tokens(tenant=world.tenant)).items
        await world.root.revoke_token(viewer.principal.id)

        async def refused():
            results = await asyncio.gather(viewer.list(), return_exceptions=True)
            return isinstance(results[0], rescind.Forbidden)

        await until(refused)
    assert [principal.actor for principal in await world.root.list_tokens(tenant=world.tenant)] == ["ana"]


async def test_the_gate_believes_nothing_that_a_worker_says_about_its_own_authority(world, bank):
    intent, charge = await world.intent(ceiling="minor"), charge_effect(bank.port, authority="minor")
    worker, thief = await world.connect(), await world.connect(actor="thief")
    ungranted = await world.connect(grants=[rescind.Grant("refund")])
    run, _ = await world.idle_run(worker, intent, scope="a")
    issued = run._state.authority

    def admit(client, **claims):
        authority = msgspec.structs.replace(issued, **claims)
        return client._call(Admit(authority, authority.scope, "k", charge._spec, {}), ticket)

    ticket = new_id()
    for forgery in (
        admit(worker, version=2),
        admit(worker, epoch=2),
        admit(worker, scope="b"),
        admit(worker, ceiling="privileged"),
        admit(worker, groups=()),
        admit(thief),
        admit(ungranted),
    ):
        with pytest.raises(rescind.Forbidden):
            await forgery

    assert (await admit(worker)).attempt == 1
    for other in (thief, ungranted):
        with pytest.raises(rescind.Forbidden):
            await other._call(Report(intent, "a", "k", ticket, Absent()))
    with pytest.raises(rescind.Forbidden):
        await ungranted.operation(intent, "k")
    assert (await world.owner.operation(intent, "k")).state == "in_flight"


async def test_a_clients_nats_user_can_neither_forge_an_event_nor_overhear_a_token(world):
    violations = []

    async def note(error):
        violations.append(str(error).lower())

    async with await nats.connect(world.deployment.nats.url("workers"), error_cb=note) as bus:
        await bus.publish(subjects.events(world.tenant, "o"), b"{}")
        for subject in (subjects.CALLS, f"{subjects.FINDINGS}.>", f"{subjects.inboxes_of('people')}.>"):
            await bus.subscribe(subject)
        await round_trip(bus)
    assert ["permissions violation" in violation for violation in violations] == [True] * 4
