"""How often starting a turn or opening a run waits for Redis. The replica runs in this process."""

import secrets

import pytest

from rescind_controlplane.server import service
from rescind_fence.model.briefings import ReadBriefing
from rescind_fence.model.intents import Change, Create, Wanted
from rescind_fence.model.runs import OpenRun
from rescind_fence.model.tokens import Principal
from rescind_fence.model.turns import OpenTurn, StartTurn, WhenBusy
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from tests.support.harness import PATIENCE

ADMIN, SESSION = Principal("", "t", "ana", Role.ADMIN), "0" * 24


class Replica:
    def __init__(self, store):
        self.store, self.commands, self.reads = store, [], []
        send, read = store.router.send, store.read

        def recorded(partition, command, **options):
            self.commands.append(command)
            return send(partition, command, **options)

        def noted(partition, query, *rest):
            self.reads += query.reads
            return read(partition, query, *rest)

        store.router.send, store.read = recorded, noted

    async def __call__(self, request, id=None):
        self.commands, self.reads = [], []
        envelope = service.Envelope(id or secrets.token_hex(12), self.store.now() + PATIENCE * 1000)
        return await service.perform(self.store, ADMIN, request, envelope)

    def reads_of_conversation(self):
        return sum(getattr(read, "field", "") == "conversation" for read in self.reads)

    async def turn(self):
        """Also gives the rounds that its start and its opening took."""
        started = await self(StartTurn("chat", run := secrets.token_hex(12), "Hello"))
        to_start = len(self.commands)
        opened = await self(OpenTurn(OpenRun("chat", started.version, "", SESSION, 300)), run)
        return opened, (to_start, len(self.commands))


@pytest.fixture
async def here(own):
    async with open_store(own.redis.url, 2) as store:
        yield Replica(store)


async def test_a_turn_starts_with_one_read_and_one_write_and_opens_likewise(own, here):
    assert (await here.turn())[1] == (2, 2)
    opened, rounds = await here.turn()
    assert (rounds, here.reads_of_conversation(), opened.brief) == ((2, 2), 1, True)
    await here(ReadBriefing(opened.authority, False, False))
    assert len(here.commands) == 4

    # A turn that opened on another replica is not mistaken for the one that this replica knows.
    async with open_store(own.redis.url, 2) as store:
        await Replica(store).turn()
    started = await here(StartTurn("chat", secrets.token_hex(12), "Hello", when_busy=WhenBusy.REJECT))
    assert started.refusal.reason_code == "conversation_busy"


async def test_a_fenced_run_opens_without_looking_for_a_conversation(here):
    await here(Create(Change("i"), Wanted("Pay")))
    await here(OpenRun("i", 1, "", SESSION, 300))
    assert (len(here.commands), here.reads_of_conversation()) == (2, 0)

    # Only observe-only work needs to know, since a plain run of a conversation is always fenced.
    await here(StartTurn("chat", secrets.token_hex(12), "Hello", observe_only=True))
    await here(Create(Change("trial"), Wanted("Pay", observe_only=True)))
    for intent, observed in ("chat", False), ("trial", True):
        assert (await here(OpenRun(intent, 1, "", SESSION, 300))).authority.mandate.observed is observed
