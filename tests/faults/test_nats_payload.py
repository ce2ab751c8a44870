"""A NATS with a low `max_payload` carries all that one with the default does."""

import asyncio
import random
import secrets
from contextlib import suppress
from functools import partial

import pytest

import rescind
from rescind._shared import fragments
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats
from rescind_fence import subjects, wire
from tests.faults.test_doctor import complaints
from tests.faults.test_durability import refusal_of
from tests.faults.test_nats_credentials import connected
from tests.support.harness import perform, until
from tests.support.nats_accounts import JwtNats


class SmallNats(Nats):
    def __init__(self, folder, users):
        super().__init__(folder, users)
        self.settings["max_payload"] = wire.LEAST_PAYLOAD


def noise(kibibytes):
    """It does not compress to fit."""
    return secrets.token_urlsafe(kibibytes * 768)


@pytest.mark.parametrize(
    "kind", [SmallNats, partial(JwtNats, payload=wire.LEAST_PAYLOAD)], ids=["server", "account"]
)
async def test_large_calls_answers_questions_and_pages_get_through(deploy, worlds, kind):
    own = deploy(bus=kind)
    for _ in range(2):
        own.start_plane("--partitions", "1")
    world, objective, text, result = await worlds(own), noise(60), noise(60), noise(250)

    @rescind.effect
    async def render(op, text: str, lose_reply: bool) -> str:
        if lose_reply:
            raise ConnectionError
        return result

    @render.probe
    async def look(op, text: str, lose_reply: bool):
        return rescind.Committed(result)

    intent, worker = await world.intent(objective), await world.connect(effects=[render])
    assert await perform(worker, intent, render(text, False), "reported") == result
    with suppress(rescind.Ambiguous):
        await perform(worker, intent, render(text, True), "probed", wait=0)
    await world.reaches(intent, "probed", "committed")
    assert await perform(worker, intent, render(text, True), "probed") == result
    found = await asyncio.gather(*(world.owner.get(intent) for _ in range(20)))
    assert {each.objective for each in found} == {objective}

    assert not (await world.owner.cancel(intent, reason="\x01" * 4096)).unjournalled
    await world.journalled()

    own.restore(None)
    await world.reopened()
    restored = await world.owner.get(intent)
    assert restored.objective == objective
    assert [op.state for op in await world.owner.operations(intent)] == ["committed"] * 2


async def test_a_large_event_reaches_every_listener_whole(tmp_path):
    event, heard = noise(200).encode(), []

    async def hear(message):
        heard.append(message.data)

    with SmallNats(tmp_path, dict.fromkeys((CONTROL_PLANE_USER, "workers"), "pw")) as nats:
        async with connected(nats.url(CONTROL_PLANE_USER)) as plane, connected(nats.url("workers")) as worker:
            for subject in (f"{subjects.events_of('acme')}.>", subjects.events("acme", "pay")):
                await worker.listen(subject, hear)
            await worker.confirm_subscriptions()
            assert await plane.publish(subjects.events("acme", "pay"), event)
            await until(lambda: heard == [event, event])


async def test_a_burst_of_small_calls_is_bundled_within_the_limit(deploy, worlds):
    own = deploy(bus=SmallNats)
    own.start_plane("--partitions", "1")
    world = await worlds(own)
    proxy = await world.proxy()
    owner = await world.connect("owner", via=proxy)
    # A client of release 0.1 could not read a fragment.
    with proxy.trap(lambda message: fragments.is_fragment(message.payload)):
        await asyncio.gather(*(owner.create(noise(1)) for _ in range(200)))


async def test_a_limit_that_is_too_low_is_named(own):
    own.nats.child.kill()
    own.nats.settings["max_payload"] = 8192
    own.nats.start()
    assert "max_payload of 8192 bytes; raise it to 32768" in refusal_of(own)
    assert "problem: its max_payload is 8192 bytes; raise it to 32768 or more" in await complaints(
        own, "nats"
    )


def test_fragments_come_together_in_any_order_and_apart_for_each_subscription():
    messages, assembler = [secrets.token_bytes(size) for size in (1, 100, 101, 5000)], fragments.Assembler()
    arriving = [(to, piece) for to in "ab" for each in messages for piece in fragments.split(each, 100)]
    random.Random(1).shuffle(arriving)
    whole = [found for to, piece in arriving if (found := assembler.add(to, piece))]
    assert (sorted(whole), assembler.held) == (sorted(messages * 2), 0)


def test_fragments_that_never_come_together_take_bounded_room():
    assembler = fragments.Assembler()
    for _ in range(500):
        assert assembler.add("a", next(fragments.split(bytes(200_000), 100_000))) is None
    assert assembler.held <= 32 * 2**20
    with pytest.raises(rescind.Invalid, match="more than 1024 KiB"):
        [assembler.add("a", piece) for piece in fragments.split(bytes(2**21), 100_000)]
    for bad in (b"fragment ", b"fragment %b 2 2\n" % (b"a" * 32), b"fragment %b 0 0\n" % (b"a" * 32)):
        with pytest.raises(rescind.Invalid, match="malformed"):
            assembler.add("a", bad)
