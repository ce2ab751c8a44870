"""Random histories of one intent, made through the SDK. A seed fixes the steps, and not their timing."""

import asyncio
from contextlib import suppress

import rescind
from rescind_controlplane.devtools.demo import bank_client
from tests.support.harness import PATIENCE

SCOPES = ("", "trip", "trip/hotel", "gifts")
PAYMENTS = ("commits", "stays in flight", "loses its reply", "is declined", "needs approval")
UNDOS = ("works", "is refused", "loses its reply")
CHANGES = ("amend", "pause", "cancel", "lift", "pause group", "pause tenant", "stop group", "stop tenant")
HELD = "wire"


class Shop:
    """Effects at the bank, whose arguments say how each is to end. A refund is a negative payment."""

    def __init__(self, bank):
        self.arrived, self.released = {}, {}

        async def post(op, order, cents, lose_reply):
            payment = {"key": op.idempotency_key, "attempt": op.attempt, "order": order, "cents": cents}
            return await asyncio.to_thread(
                bank_client.post, bank.port, "/charges", lose_reply=lose_reply, **payment
            )

        async def charge(op, order: str, cents: int, how: str, undo: str) -> None:
            if how == "is declined":
                raise rescind.NotCommitted("declined")
            await post(op, order, cents, how == "loses its reply")
            if how == "stays in flight":
                self.arrived[order, cents].set()
                await self.released[order].wait()

        async def refund(op, order: str, cents: int, how: str, undo: str) -> None:
            if undo == "is refused":
                raise rescind.NotCommitted("too late")
            await post(op, order, -cents, undo == "loses its reply")

        terms = {"reversibility": "compensatable", "timeout": 10 * PATIENCE}
        self.charge = rescind.effect(name="charge", **terms)(charge)
        self.wire = rescind.effect(name="wire", authority="privileged", **terms)(charge)
        self.charge.compensate(refund)


class History:
    """Payment `n` has the key `pay-n`, is made in the plan's step `step-n`, and is of `n` cents."""

    def __init__(self, world, agent, shop, people, rng, id):
        self.world, self.agent, self.shop, self.people, self.rng = world, agent, shop, people, rng
        self.id, self.group, self.told = id, f"{id} group", []
        self._payments, self._flying = 0, []
        shop.released[id] = asyncio.Event()

    async def begin(self):
        await self.world.intent(id=self.id, groups=[self.group])

    async def end(self):
        await self.land()
        with suppress(rescind.Conflict):
            await self.world.owner.release(effect=HELD)
        with suppress(rescind.Conflict):
            await self.world.owner.resume_group(rescind.WHOLE_TENANT)

    async def take(self, step, *details):
        """A step that the intent's state does not allow is refused, which is part of the history too."""
        self.told.append((step, *details))
        with suppress(
            rescind.Conflict, rescind.Refused, rescind.Revoked, rescind.Ambiguous, rescind.NotCommitted
        ):
            await getattr(self, step)(*details)

    async def pay(self, how, undo, scope):
        self._payments = n = self._payments + 1
        effect = self.shop.wire if how == "needs approval" else self.shop.charge
        arrived = self.shop.arrived[self.id, n] = asyncio.Event()
        version = (await self.world.owner.get(self.id)).version

        async def work():
            async with self.agent.run(self.id, version=version, scope=scope) as run:

                async def step():
                    await run.perform(effect(self.id, n, how, undo), key=f"pay-{n}", wait=0)

                await run.plan([f"step-{n}", "thank"])
                await run.step(f"step-{n}", step)

        working, arriving = self.world.spawn(work()), self.world.spawn(arrived.wait())
        await asyncio.wait([working, arriving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        else:
            self._flying.append(working)

    async def land(self):
        self.shop.released[self.id].set()
        await asyncio.gather(*self._flying, return_exceptions=True)
        self.shop.released[self.id], self._flying = asyncio.Event(), []

    async def undo(self):
        offered = (await self.world.owner.undo(self.id, dry_run=True)).operations
        if keys := [op.key for op in offered if op.remedy == "offered"]:
            await self.world.owner.undo(self.id, keys=keys[-1:], wait=PATIENCE)

    async def resolve(self):
        for op in await self.world.owner.operations(self.id):
            if op.state == "ambiguous":
                await self.world.owner.resolve(self.id, op.key, "committed", reason="the bank has it")

    async def hold(self):
        await self.rng.choice(self.people).hold(effect=HELD)

    async def change(self, how, scope):
        person, now = self.rng.choice(self.people), await self.world.owner.get(self.id)
        many = rescind.WHOLE_TENANT if how.endswith("tenant") else self.group
        if how == "amend":
            objective = f"Pay {now.version}"
            await person.amend(self.id, expected_version=now.version, scope=scope, objective=objective)
        elif how in ("pause", "cancel"):
            await getattr(person, how)(self.id, scope=scope)
        elif how != "lift":
            await (person.pause_group if how.startswith("pause") else person.cancel_group)(many)
        elif hold := next(iter(now.holds), None):
            if hold.kind == "cancelled":
                await person.reopen(self.id, expected_version=now.version, scope=hold.scope)
            elif hold.group is None:
                await person.resume(self.id, scope=hold.scope, pause=hold.epoch)
            else:
                await person.resume_group(hold.group or rescind.WHOLE_TENANT, pause=hold.generation)


def rounds(rng, number):
    """The steps of the history with this number, in rounds. Successive numbers go through every kind."""

    def pay(how=None, undo=None):
        return "pay", how or rng.choice(PAYMENTS), undo or rng.choice(UNDOS), rng.choice(SCOPES)

    def change(how=None):
        return "change", how or rng.choice(CHANGES), rng.choice(SCOPES)

    def shuffled(*steps):
        return rng.sample(steps, len(steps))

    first = pay("commits", UNDOS[number % len(UNDOS)])
    return [
        [first, pay(PAYMENTS[number % len(PAYMENTS)]), change(CHANGES[number % len(CHANGES)])],
        shuffled(change("lift"), change(), pay(), ("undo",), *[("hold",)] * (number % 2 == 0)),
        shuffled(change("lift"), change(), pay(), rng.choice([("land",), ("resolve",), ("undo",)])),
    ]
