"""A run whose calls are prepared is held to all that any other is. The replica runs in this process."""

import secrets

import pytest
from msgspec.structs import replace

from rescind_controlplane.server import service
from rescind_fence.actions.prepared_operations import PREPARED_AT
from rescind_fence.errors import Forbidden
from rescind_fence.model.findings import Absent, Committed, Unknown
from rescind_fence.model.groups import Action, ChangeGroup, Kind, Selector
from rescind_fence.model.intents import Change, Create, Pause, Supersede, Wanted
from rescind_fence.model.operations import Admit, EffectSpec, GetOperation, Report
from rescind_fence.model.policy import ApplyPolicy
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.runs import OpenRun
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.rules.gate import Gate
from rescind_fence.store.store import open_store
from tests.support.harness import PATIENCE

ANA = Principal("", "t", "ana", Role.ADMIN)


class Payer:
    def __init__(self, store):
        self.store = store

    async def __call__(self, request, id=None, principal=ANA):
        envelope = service.Envelope(id or secrets.token_hex(12), self.store.now() + PATIENCE * 1000)
        return await service.perform(self.store, principal, request, envelope)

    async def admit(self, key, ticket=None):
        self.ticket = ticket or secrets.token_hex(12)
        return await self(Admit(self.authority, "", key, EffectSpec("pay"), {"for": key}), self.ticket)

    def report(self, key, finding):
        return Report("i", "", key, self.ticket, finding)

    async def pay(self, key):
        assert (await self.admit(key)).attempt == 1
        assert await self(self.report(key, Committed(f"paid {key}"))) == "committed"


@pytest.fixture
async def payer(own):
    async with open_store(own.redis.url, 2) as store:
        payer = Payer(store)
        await payer(Create(Change("i"), Wanted(objective="Pay"), groups=("g",)))
        payer.authority = (await payer(OpenRun("i", 1, "", "0" * 24, 300))).authority
        for number in range(PREPARED_AT):
            await payer.pay(f"early {number}")
        yield payer


async def test_a_prepared_call_runs_no_rule_and_is_recorded_and_replayed(payer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Gate, "decide")
        await payer.pay('a "key"')
    stored = await payer(GetOperation("i", 'a "key"'))
    assert (stored.state, stored.arguments, stored.result) == (
        "committed",
        {"for": 'a "key"'},
        'paid a "key"',
    )
    assert (await payer.admit('a "key"')).recorded == Committed('paid a "key"')


async def test_resends_withdrawals_errors_and_strangers(payer):
    first = await payer.admit("resent")
    assert await payer.admit("resent", payer.ticket) == first

    await payer.admit("failed")
    assert await payer(payer.report("failed", Unknown("no answer"))) == "ambiguous"

    await payer.admit("another's")
    with pytest.raises(Forbidden):
        await payer(payer.report("another's", Committed()), principal=replace(ANA, actor="bo"))

    payer.ticket = secrets.token_hex(12)
    await payer(replace(payer.report("withdrawn", Absent()), started=False))
    assert (await payer.admit("withdrawn", payer.ticket)).refusal.reason_code == "admission_lapsed"


@pytest.mark.parametrize(
    ("change", "reason", "revokes"),
    [
        (Cancel(Change("i")), "intent_cancelled", True),
        (Pause(Change("i")), "intent_paused", True),
        (Supersede(Change("i", expected_version=1), Wanted(objective="Pay less")), "stale_version", True),
        (ChangeGroup(Selector(Kind.GROUP, "g"), Action.CANCEL), "intent_cancelled", True),
        (ChangeGroup(Selector(Kind.EFFECT, "pay"), Action.PAUSE), "held", False),
        (ApplyPolicy("rules: [{then: deny}]"), "blocked_by_policy", False),
    ],
)
async def test_a_change_between_an_admission_and_its_report(payer, change, reason, revokes):
    await payer.admit("under way")
    report = payer.report("under way", Committed())
    await payer(change)
    assert await payer(report) == "committed"
    assert (await payer(GetOperation("i", "under way"))).open_when_revoked is revokes
    assert (await payer.admit("next")).refusal.reason_code == reason
