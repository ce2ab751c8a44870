"""Seeded messages, stops and approvals at two backends and two replicas, one of each of which is killed.

RESCIND_TEST_SEED chooses another seed. It fixes what each person does, and not how their acts interleave.
"""

import asyncio
import itertools
import secrets

from rescind_controlplane.devtools.demo.processes import DemoProcess
from rescind_controlplane.devtools.local.proxy import events
from tests.support import chat_checks
from tests.support.chat_backend import POLICY
from tests.support.chat_evidence import Evidence
from tests.support.chat_people import Person
from tests.support.damage import SEED
from tests.support.harness import PATIENCE

CONVERSATIONS = 6
# Scenes of each conversation before the kills, and as many after. More follow while a case has yet to occur.
SCENES, EXTRA_SCENES = 5, 20


async def test_conversations_hold_at_the_bank_through_races_and_kills(own, worlds, bank, tmp_path):
    planes = [own.start_plane("--partitions", "2", "--grace", "1") for _ in range(2)]
    world = await worlds(own)
    await world.policy(POLICY)
    reviewer, proxy = await world.connect("reviewer"), await world.proxy()
    # The first backend gets no events, so it goes on calling after a stop and the gate has to refuse it.
    world.enter_context(proxy.divert(events, lambda message: None))

    async def start_backend(via=None):
        arguments = ["-m", "tests.support.chat_backend", str(tmp_path), str(bank.port)]
        backend = DemoProcess(arguments, await world.profile("worker", turns=True, via=via))
        world.callback(backend.kill)
        await backend.reaches("ready")
        return backend

    backends = list(await asyncio.gather(start_backend(proxy), start_backend()))
    evidence, unique = Evidence(tmp_path / "log", bank), secrets.token_hex(2)
    people = [
        Person(f"chat{n}-{unique}", f"{SEED} {n}", evidence, backends, world.owner, reviewer)
        for n in range(CONVERSATIONS)
    ]
    scripts = {person: person.scenes() for person in people}

    async def play(person, count):
        for scene in itertools.islice(scripts[person], count):
            await scene()

    async def kill_in_mid_payment(victims):
        doomed, stalls = backends[1], [{"before": PATIENCE}, {"after": PATIENCE}]
        await asyncio.gather(*(play(person, SCENES) for person in victims))
        await asyncio.gather(
            *(p.be_in_mid_payment(doomed, **s) for p, s in zip(victims, stalls, strict=True))
        )
        backends.remove(doomed)
        doomed.kill()
        planes[SEED % 2].kill()
        backends.append(await start_backend())
        await asyncio.gather(*(person.recover() for person in victims))
        await asyncio.gather(*(play(person, SCENES - 2) for person in victims))

    # The others carry on through the kills, wherever those find them.
    await asyncio.gather(
        kill_in_mid_payment(people[:2]), *(play(person, 2 * SCENES + 2) for person in people[2:])
    )
    for _ in range(EXTRA_SCENES):
        if all(chat_checks.cases(evidence).values()):
            break
        await asyncio.gather(*(play(person, 1) for person in people))

    async def settle(person):
        await person.recover()
        for delivery in person.sent:
            await person.reaches(delivery, "ended")
        for turn in {delivery.turn for delivery in person.sent if delivery.opened}:
            evidence.receipts[turn] = await world.owner.stop_turn(person.chat, turn, wait=PATIENCE)

    await asyncio.gather(*map(settle, people))
    cases = chat_checks.cases(evidence)
    print(f"seed {SEED}: {len(evidence.runs())} runs, {len(evidence.payments())} payments, {cases}")
    assert chat_checks.faults(evidence) == {}
    assert [case for case, times in cases.items() if not times] == []
