"""Random histories of member, group and tenant stops, with a naive account of each group's receipt."""

import contextlib
import os
import random
from typing import NamedTuple

import rescind
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support.harness import perform, until
from tests.support.shop import charge_effect

SEED = int(os.environ.get("RESCIND_TEST_SEED", "0"))
GROUPS = "eu", "us", rescind.WHOLE_TENANT
_ACTS = {"create": 3, "pay": 8, "cancel": 1, "complete": 1, "reopen": 3, "stop": 2, "pause": 1, "resume": 3}
# These need the store. Runs that end their own intents come with them.
_MORE_ACTS = {"archive": 3, "finish": 3, "create": 4, "pause": 2}
_ENDED = "cancel_requested", "cancelling", "cancelled", "completed"


async def archive(world, store, id):
    await until(lambda: retire(store, store.intent(world.tenant, id), Retention(0, None)))


class Stop(NamedTuple):
    """A stop, with each intent's payments at the bank, and its reopenings, by then."""

    group: object
    kind: str
    paid: dict[str, int]
    reopenings: dict[str, int]


class History:
    def __init__(self, world, bank, worker, seed, store=None):
        self.world, self.bank, self.worker, self.random = world, bank, worker, random.Random(seed)
        self.groups, self.reopenings, self.stops, self.paused = {}, {}, [], set()
        self.store, self.archived, self.acts = store, set(), _ACTS | _MORE_ACTS if store else _ACTS

    async def play(self, steps):
        for act in self.random.choices(list(self.acts), list(self.acts.values()), k=steps):
            while len(present := self.members(rescind.WHOLE_TENANT)) < 4:
                await self._create()
            # An act that the state does not allow is refused, and changes nothing.
            with contextlib.suppress(rescind.Conflict, rescind.Revoked):
                await self._act(act, self.random.choice(present), self.random.choice(GROUPS))

    async def _create(self):
        groups = self.random.choice([["eu"], ["us"], ["eu", "us"]])
        id = await self.world.intent(groups=groups)
        self.groups[id], self.reopenings[id] = [*groups, rescind.WHOLE_TENANT], 0

    async def _act(self, act, id, group):
        owner = self.world.owner
        version = (await owner.get(id)).version
        if act == "create":
            await self._create()
        elif act == "pay":
            charge = charge_effect(self.bank.port)(id, 5)
            await perform(self.worker, id, charge, f"pay {self.random.random()}", version=version)
        elif act == "finish":
            async with self.worker.run(id, version=version) as run:
                await run.perform(charge_effect(self.bank.port)(id, 5), key=f"pay {self.random.random()}")
                await run.complete("done")
        elif act == "archive":
            for each in self.members(group):
                if self.bank.paid(each) and (await owner.get(each)).status in _ENDED:
                    await archive(self.world, self.store, each)
                    self.archived.add(each)
                    break
        elif act in ("cancel", "complete"):
            await getattr(owner, act)(id)
        elif act == "reopen":
            await owner.reopen(id, expected_version=version)
            self.reopenings[id] += 1
        elif act == "resume":
            for each in [each for each in GROUPS if each in self.paused][:1]:
                await owner.resume_group(each)
                self.paused.remove(each)
        else:
            await (owner.cancel_group if act == "stop" else owner.pause_group)(group)
            self.paused |= {group} if act == "pause" else set()
            paid = {id: len(self.bank.paid(id)) for id in self.groups}
            self.stops.append(Stop(group, act, paid, dict(self.reopenings)))

    def members(self, group):
        return [id for id, groups in self.groups.items() if group in groups and id not in self.archived]

    def stop_of(self, group):
        """The stop that the group's receipt is of, if it has one, with its own members, archived or not."""
        stops = [stop for stop in self.stops if stop.group in (group, rescind.WHOLE_TENANT)]
        paid = {id: n for id, n in stops[-1].paid.items() if group in self.groups[id]} if stops else {}
        return stops[-1]._replace(paid=paid) if paid or any(s.group == group for s in stops) else None
