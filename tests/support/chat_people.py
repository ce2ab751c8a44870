"""A person in a conversation, who sends messages, presses Stop and decides approvals as a seed dictates."""

import asyncio
import itertools
import json
import random
import time

from tests.support.chat_backend import APPROVED_TOOLS
from tests.support.chat_evidence import Decision, Delivery, Stop
from tests.support.harness import PATIENCE, until

# Longer than the reconciler leaves a stopped call before it seals it.
_STALL = 2.5
_POINTS = ("opened", "paying", "paying", "paid")


class Person:
    """`backends` is shared, and has those that are alive. The first of them hears of a stop late."""

    def __init__(self, chat, seed, evidence, backends, owner, reviewer):
        self.chat, self.evidence, self.backends = chat, evidence, backends
        self.owner, self.reviewer = owner, reviewer
        self.random, self.numbers = random.Random(seed), itertools.count(1)
        self.sent, self.recent = [], []

    def scenes(self):
        """Each in turn, in a new order every time round."""
        scenes = [self.interrupt, self.race, self.queue, self.stop_late, self.stop_early]
        scenes += [self.stop_running, self.stop_running, self.interrupt_stalled]
        scenes += [self.approve_promptly, self.approve_late, self.reject, self.void_approval]
        while True:
            yield from self.random.sample(scenes, len(scenes))

    async def interrupt(self):
        first = self.say(self.step(before=self.random.choice([0, 0.3]), after=0.3), self.step())
        await self.reaches(first, self.random.choice(_POINTS))
        second = self.say(self.step())
        if self.random.random() < 0.5:
            await self.reaches(second, "opened")
            second = self.say()
        await self.reaches(second, "ended")

    async def interrupt_stalled(self):
        """One turn does not wait to learn how the payment ends, and the next waits until it is sealed."""
        await self.reaches(self.say(self.step(before=_STALL)), "paying")
        await self.reaches(self.say(self.step(think=0.3), wait=0), "opened")
        await self.reaches(self.say(wait=5), "ended")

    async def race(self):
        modes = self.random.choices(["interrupt", "interrupt", "enqueue", "reject"], k=3)
        for delivery in [self.say(self.step(), self.step(), when_busy=mode) for mode in modes]:
            await self.reaches(delivery, "ended")

    async def queue(self):
        """The first turn stays until it is stopped, so that the rest are all waiting at once."""
        await self.reaches(first := self.say(self.step(), self.step(think=PATIENCE), twice=False), "opened")
        line = []
        for _ in range(3):
            line.append(self.say(self.step(), when_busy="enqueue", twice=False))
            await self.is_placed(line[-1])
        self.say(self.step(), when_busy="reject")
        if self.random.random() < 0.3:
            await self.stop(self.random.choice(line).id)
        await self.stop(first.id)
        await self.reaches(line[-1], "ended")

    async def stop_running(self):
        point = self.random.choice(_POINTS)
        steps = self.step(before=0.6 if point == "paying" else 0), self.step(think=0.2), self.step()
        running = self.say(*steps, backend=self.random.choice([self.backends[0], None]))
        await self.reaches(running, point)
        await self.stop(self.random.choice([running.id, None]))
        await self.reaches(self.go_on(running), "ended")
        await self.reaches(running, "ended")

    async def stop_late(self):
        await self.reaches(first := self.say(self.step()), self.random.choice(["paid", "ended"]))
        await self.reaches(second := self.say(self.step(think=0.7)), "opened")
        # Neither may run while the turn does, or beside the other. A wait for the briefing would hide that.
        going_on = [self.go_on(second, self.step(), self.step(), wait=0) for _ in range(2)]
        await self.stop(first.id)
        for delivery in going_on:
            await self.reaches(delivery, "ended")

    async def stop_early(self):
        stopping = asyncio.ensure_future(self.stop(id := self.new("message")))
        if self.random.random() < 0.6:
            await stopping
        delivery = self.say(self.step(), id=id)
        await stopping
        await self.reaches(delivery, "ended")

    async def approve_promptly(self):
        await self.decide(asking := self.say(self.wire()), approved=True)
        await self.reaches(asking, "ended")

    async def approve_late(self):
        await self.reaches(asking := self.say(self.wire()), "ended")
        await self.decide(asking, approved=True)
        for delivery in [self.go_on(asking) for _ in range(self.random.choice([1, 2]))]:
            await self.reaches(delivery, "ended")

    async def reject(self):
        asking = self.say(self.wire())
        await self.reaches(asking, self.random.choice(["opened", "ended"]))
        await self.decide(asking, approved=False)
        await self.reaches(self.go_on(asking), "ended")

    async def void_approval(self):
        await self.reaches(asking := self.say(wire := self.wire()), "ended")
        await self.decide(asking, approved=True)
        if self.random.random() < 0.5:
            await self.stop()
            self.go_on(asking)
        await self.reaches(self.say(wire), "ended")

    async def be_in_mid_payment(self, backend, **stall):
        """Leaves a turn in its tool at this backend, and another waiting there behind it."""
        while True:
            stuck = self.say(self.step(lose_reply=False, **stall), backend=backend, twice=False, again=False)
            await self.reaches(stuck, "paid" if "after" in stall else "paying")
            if not stuck.over:
                break
        await self.is_placed(self.say(self.step(), when_busy="enqueue", backend=backend, twice=False))

    async def recover(self):
        """What a dead backend did not answer is delivered again, as a message queue would."""
        last = self.say(when_busy="enqueue")
        for lost in [sent for sent in self.sent if not (sent.ending or sent.backend.alive)]:
            self.deliver(lost.id, lost.text, lost.steps, lost.when_busy)
        await self.reaches(last, "ended")

    def new(self, kind):
        return f"{self.chat}-{kind}-{next(self.numbers)}"

    def step(self, tool=None, **given):
        step = {name: self.random.choice([0, 0, 0.05]) for name in ("think", "before", "after")}
        step |= {"tool": tool or self.random.choice(["pay", "refund"]), "order": self.new("order")}
        return step | {"lose_reply": self.random.random() < 0.1} | given

    def wire(self):
        return self.step(self.random.choice(APPROVED_TOOLS))

    def say(self, *steps, when_busy="interrupt", id=None, backend=None, twice=True, again=True, wait=None):
        """It also asks again for the last few orders, which the model is to pay only if they are not paid."""
        id, earlier = id or self.new("message"), self.recent[-3:] if again else []
        self.recent += [
            step | {"think": 0, "before": 0, "after": 0}
            for step in steps
            if step["tool"] not in APPROVED_TOOLS
        ]
        first = self.deliver(id, f"Pay for {id}", [*steps, *earlier], when_busy, backend, wait)
        if twice and self.random.random() < 0.25:
            self.deliver(id, first.text, first.steps, when_busy, wait=wait)
        return first

    def go_on(self, delivery, *steps, wait=None):
        return self.deliver(delivery.id, None, [*delivery.steps, *steps], "enqueue", wait=wait)

    def deliver(self, id, text, steps, when_busy, backend=None, wait=None):
        backend = backend or self.random.choice(self.backends)
        wait = self.random.choice([0, 3, 3]) if wait is None else wait
        delivery = Delivery(self.chat, id, text, when_busy, steps, backend, time.monotonic())
        message = {"chat": self.chat, "id": id, "text": text, "when_busy": when_busy, "steps": steps}
        message |= {"delivery": len(self.evidence.deliveries), "wait": wait}
        self.evidence.deliveries.append(delivery)
        self.sent.append(delivery)
        print(json.dumps(message), file=backend.process.stdin, flush=True)
        return delivery

    def copies(self, delivery):
        """Of a message that was delivered twice, either may be the one that runs."""
        return [sent for sent in self.sent if sent.text == delivery.text] if delivery.text else [delivery]

    async def reaches(self, delivery, point):
        copies = self.copies(delivery)

        def reached():
            self.evidence.catch_up()
            return all(c.over for c in copies) or (point != "ended" and any(c.log[point] for c in copies))

        await until(reached)

    async def is_placed(self, delivery):
        async def listed():
            self.evidence.catch_up()
            if delivery.opened or delivery.over:
                return True
            return any(turn.id == delivery.id for turn in (await self.owner.turns(self.chat, limit=4)).items)

        await until(listed)
        delivery.placed = time.monotonic()

    async def stop(self, named=None):
        receipt = await self.owner.stop_turn(self.chat, named)
        returned, in_bank = time.monotonic(), {id for id, *_ in self.evidence.in_bank(self.chat)}
        self.evidence.stops.append(Stop(self.chat, named, receipt, returned, in_bank))

    async def decide(self, asking, approved):
        order, found = asking.steps[0]["order"], []
        await self.reaches(asking, "opened")

        async def asked():
            self.evidence.catch_up()
            over = all(copy.over for copy in self.copies(asking))
            found.extend(
                r for r in (await self.reviewer.inbox(self.chat)).items if r.arguments["order"] == order
            )
            return found or over

        await until(asked)
        for request in found:
            began, decide = time.monotonic(), self.reviewer.approve if approved else self.reviewer.reject
            state = (await decide(self.chat, request)).state
            self.evidence.decisions.append(Decision(order, request.version, approved, began, state))
