"""The work that is measured: five turns of a conversation, one of each kind."""

import asyncio
import contextlib

import rescind
from benchmarks.scale.site import require
from benchmarks.turns.stack import Stack

POLICY = "rules: [{effect: wire, then: require_approval}]"
CYCLE = 5


@rescind.effect
async def pay(op: rescind.Operation, cents: int) -> str:
    return op.idempotency_key


@rescind.effect
async def wire(op: rescind.Operation, cents: int) -> str:
    return op.idempotency_key


class Conversation:
    def __init__(self, stack: Stack, id: str) -> None:
        self.id, self.turns, self._backend, self._person = id, 0, stack.backend, stack.person

    async def say(self, idle: float = 86400) -> str:
        """A turn that pays and finishes. Returns its briefing."""
        async with self._backend.turn(self.id, "Pay", idle=idle) as turn:
            await turn.perform(pay(100), self._key(turn))
            # Inside the turn, since a briefing that was not read is given again.
            return turn.briefing

    async def cycle(self) -> None:
        """One is interrupted, one stopped, one briefed on those two, one approved late, and one is plain."""
        interrupted = await self._running()
        stopped = await self._running()
        await interrupted
        receipt = await self._backend.stop_turn(self.id)
        require(receipt and len(receipt.operations) == 1, "a turn's receipt does not have its one payment")
        await stopped
        require((await self.say()).count("DONE") == 2, "a briefing does not have the two payments before it")
        await self._approved_late()
        require(await self.say() == "", "there is a briefing with nothing to tell")

    async def _running(self) -> asyncio.Task[None]:
        paid = asyncio.Event()

        async def body() -> None:
            with contextlib.suppress(rescind.Revoked):
                async with self._backend.turn(self.id, "Pay") as turn:
                    await turn.perform(pay(100), self._key(turn))
                    paid.set()
                    await asyncio.Event().wait()

        task = asyncio.create_task(body())
        task.add_done_callback(lambda _: paid.set())
        await paid.wait()
        return task

    async def _approved_late(self) -> None:
        async with self._backend.turn(self.id, "Wire") as turn:
            with contextlib.suppress(rescind.Refused):
                await turn.perform(wire(100), self._key(turn), wait=0)
        [request] = (await self._person.inbox(self.id)).items
        await self._person.approve(self.id, request)
        async with self._backend.turn(self.id) as turn:
            require("approved" in turn.briefing, "a briefing does not tell of the late approval")
            await turn.perform(wire(100), self._key(turn))

    def _key(self, turn: rescind.Turn) -> str:
        self.turns = turn.number
        return f"payment-{turn.number:06}"
