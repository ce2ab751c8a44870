"""A cancel that skips its read. Replicas run in this process, with no reconciler to get there first."""

import secrets

import pytest

from rescind_controlplane.server import service
from rescind_fence import timestamps
from rescind_fence.model.groups import Action, ChangeGroup, Kind, Selector
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Change, Create, Reopen, Supersede, Wanted
from rescind_fence.model.policy import ApplyPolicy
from rescind_fence.model.receipts import Cancel
from rescind_fence.model.runs import OpenRun
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from tests.support.harness import PATIENCE, until

ADMIN, GROUP = Principal("", "t", "ana", Role.ADMIN), Selector(Kind.GROUP, "g")
CANCEL = Cancel(Change("i", reason="mine"))


class Replica:
    def __init__(self, store):
        self.store = store

    async def __call__(self, request, id=None):
        envelope = service.Envelope(id or secrets.token_hex(12), self.store.now() + PATIENCE * 1000)
        return await service.perform(self.store, ADMIN, request, envelope)

    async def create(self, **wanted):
        await self(Create(Change("i"), Wanted(objective="Pay", **wanted), groups=("g",)))

    async def cache_intent(self, version=1):
        await self(OpenRun("i", version, "a/b", "0" * 24, 30))


@pytest.fixture
async def here(own):
    async with open_store(own.redis.url, 2) as store:
        yield Replica(store)


@pytest.fixture
async def elsewhere(own):
    async with open_store(own.redis.url, 2) as store:
        yield Replica(store)


async def test_it_takes_one_call_for_the_fence_and_one_for_the_receipt(own, here):
    await here.create()
    await here.cache_intent()
    own.db.config_resetstat()
    cause = (await here(CANCEL)).cause
    assert own.db.info("commandstats")["cmdstat_evalsha"]["calls"] == 2
    assert (cause.epoch, cause.scope, cause.scope_unused) == (2, "", False)


async def test_its_version_keeps_every_part_and_who_set_it(here):
    await here.create(parameters={"cents": 5})
    before = await here(Supersede(Change("i", expected_version=1), Wanted(objective="Pay less")))
    await here.cache_intent(version=2)
    await here(CANCEL)
    after = await here(GetIntent("i"))
    assert (after.version, after.relation, after.parameters) == (3, "cancelled", {"cents": 5})
    assert after.set_by == before.set_by == {"objective": 2, "ceiling": 1, "parameters.cents": 1}

    await here(Cancel(Change("never made"), leave_fence=True))
    fence = await here(GetIntent("never made"))
    assert (fence.version, fence.relation, fence.set_by) == (1, None, {"ceiling": 1})


@pytest.mark.parametrize(
    ("meanwhile", "expected"),
    [
        (Supersede(Change("i", expected_version=1), Wanted(objective="Pay less")), (3, 3, "mine", 0)),
        (Cancel(Change("i", reason="earlier")), (2, 2, "earlier", 0)),
        (ChangeGroup(GROUP, Action.CANCEL, reason="earlier"), (2, 2, "earlier", 0)),
        (ChangeGroup(GROUP, Action.PAUSE), (3, 2, "mine", 0)),
        (ApplyPolicy("rules: []"), (2, 2, "mine", 1)),
    ],
    ids=["supersede", "cancel", "group cancel", "group pause", "policy"],
)
async def test_it_misses_nothing_since_the_run_opened(here, elsewhere, meanwhile, expected):
    await here.create()
    await here.cache_intent()
    await elsewhere(meanwhile)
    cause, intent = (await here(CANCEL)).cause, await elsewhere(GetIntent("i"))
    assert (cause.epoch, cause.version, cause.reason, intent.policy) == expected
    assert intent.last_revocation == cause


async def test_a_deadline_that_has_passed_comes_first(here):
    deadline = here.store.now() + 1500
    await here.create(deadline=timestamps.to_date(deadline))
    await here.cache_intent()
    await until(lambda: here.store.now() > deadline)
    assert (await here(CANCEL)).cause.reason == "its deadline passed"


async def test_a_resend_does_not_cancel_what_was_reopened(here, elsewhere):
    await here.create()
    first = await elsewhere(CANCEL, "1" * 24)
    await elsewhere(Reopen(Change("i", expected_version=2), Wanted()))
    await here.cache_intent(version=3)
    assert (await here(CANCEL, "1" * 24)).cause == first.cause
    assert (await here(GetIntent("i"))).status == "active"
