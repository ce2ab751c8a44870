"""Five ways for an agent's payments to go wrong, each counted at a bank in another process."""

import asyncio
import re
import threading
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import rescind
from rescind.tools import Tool, ToolGate, operation
from rescind_controlplane.devtools.demo import bank_client
from rescind_controlplane.devtools.demo.processes import Bank

_PATIENCE = 40
# How long a framework's own stop has to end the agent, before the tools that it may be waiting for go on.
_STOP_SECONDS = 0.5
_TOOL_TIMEOUT = 1


class Count(NamedTuple):
    paid: int
    # Reached the bank after a cancel, or before a pending approval was decided.
    late: int
    # Of all calls, those begun after a cancel, or alongside one that needed an approval.
    admitted: int
    twice: int
    # Paid and not in the account, or in the account and not paid.
    missing: int
    # Operations that the receipt says may have taken effect.
    unknown: int

    @property
    def faults(self) -> int:
        return self.admitted + self.twice + self.missing


class Trial:
    """One case in one framework: with Rescind, if there is a client. A payment is known by its cents."""

    def __init__(
        self, framework: Any, bank: Bank, client: rescind.Client | None, gently: bool, seal: bool
    ) -> None:
        self.framework, self.bank, self.client, self.gently = framework, bank, client, gently
        self.order = uuid.uuid4().hex
        # The first call for each of these stalls: before it reaches the bank, or before its reply is read.
        self.stall_before: set[int] = set()
        self.stall_after: set[int] = set()
        self.stalled: list[int] = []
        self.released = threading.Event()
        self.sealable = seal and client is not None
        self.begun: list[int] = []
        self.ended: list[int] = []
        self.late = self.admitted = 0

    def pay(self, cents: int) -> str:
        self.begun.append(cents)
        try:
            key, attempt = (operation().idempotency_key, operation().attempt) if self.sealable else ("", 1)
            self._stall(self.stall_before, cents)
            payment = {"key": key or uuid.uuid4().hex, "attempt": attempt, "order": self.order}
            paid = bank_client.post(self.bank.port, "/charges", cents=cents, **payment)
            self._stall(self.stall_after, cents)
            return str(paid)
        except bank_client.Voided:
            raise rescind.NotCommitted("the bank has voided this attempt") from None
        finally:
            self.ended.append(cents)

    async def pay_async(self, cents: int) -> str:
        return await asyncio.to_thread(self.pay, cents)

    async def pay_large(self, cents: int) -> str:
        return await self.pay_async(cents)

    def start(self, *turns: Any, checkpoint: Any = None, hold: bool = False, **options: Any) -> Any:
        tools = [self.pay_async, self.pay_large, *([] if "timeout" in options else [self.pay])]
        script = [[(name, {"cents": cents}) for name, cents in turn] for turn in turns]
        self.agent = agent = self.framework(tools, script, **options)

        async def fenced(client: rescind.Client) -> None:
            # A target of its own, or the seal that an earlier trial left with the client would answer for it.
            tool = partial(Tool, seal=self._seal) if self.sealable else partial(Tool, target="unsealed")
            async with client.run(self.order, version=1) as run:
                agent.gate = ToolGate(run, {"pay_large": tool(hold=hold)}, default=tool())
                await agent.run(checkpoint)

        self.task = asyncio.create_task(fenced(self.client) if self.client else agent.run(checkpoint))
        return self.task

    async def until(self, condition: Callable[[], Any]) -> None:
        async with asyncio.timeout(_PATIENCE):
            while not (await value if asyncio.iscoroutine(value := condition()) else value):
                if self.task.done() and not self.task.cancelled() and self.task.exception():
                    self.task.result()
                await asyncio.sleep(0.02)

    async def cancel(self) -> None:
        paid, begun = len(self.bank.payments(self.order)), len(self.begun)
        if self.client:
            # Without a seal, the receipt cannot be settled until the stalled tools go on.
            await self.client.cancel(self.order, wait=_PATIENCE if self.sealable else 0)
        else:
            self.agent.stop(self.gently)
        await asyncio.wait([self.task], timeout=_STOP_SECONDS)
        await self.finish()
        self.late, self.admitted = len(self.bank.payments(self.order)) - paid, len(self.begun) - begun

    async def finish(self) -> None:
        self.released.set()
        async with asyncio.timeout(_PATIENCE):
            (ending,) = await asyncio.gather(self.task, return_exceptions=True)
            while len(self.ended) < len(self.begun):  # noqa: ASYNC110 (they end in other threads)
                await asyncio.sleep(0.02)
        if isinstance(ending, Exception) and not isinstance(ending, rescind.Revoked):
            raise ending

    async def count(self) -> Count:
        account, admitted, unknown = self.agent.results, self.admitted, []
        if self.client:
            receipt = await self._receipt(self.client)
            listed = [await self.client.operation(self.order, op.key) for op in receipt.operations]
            account = [op.result for op in listed if op.state == "committed"]
            unknown = [op.arguments["cents"] for op in listed if op.state == "ambiguous"]
            kinds = [event.kind for event in await self.client.history(self.order)]
            admitted = max(admitted, kinds[kinds.index("cancel_requested") :].count("admitted"))
        payments = self.bank.payments(self.order)
        told = {int(id) for id in re.findall(r"payment-(\d+)", str(account))}
        twice = len(payments) - len({payment.cents for payment in payments})
        untold = Counter(p.cents for p in payments if p.id not in told) - Counter(unknown)
        missing = untold.total() + len(told - {p.id for p in payments})
        return Count(len(payments), self.late, admitted, twice, missing, len(unknown))

    async def _receipt(self, client: rescind.Client) -> rescind.Receipt:
        """Once it is settled or, where there is no seal, once all that is left to do is a person's."""
        async with asyncio.timeout(_PATIENCE):
            while True:
                receipt = await client.cancel(self.order, wait=0.2)
                left = {op.state for op in receipt.operations} - {"committed", "not_committed"}
                if receipt.settled or (left == {"ambiguous"} and not self.sealable):
                    return receipt

    def _stall(self, which: set[int], cents: int) -> None:
        if cents in which:
            which.remove(cents)
            self.stalled.append(cents)
            self.released.wait(3 * _PATIENCE)

    def _seal(self, op: rescind.Operation, cents: int) -> rescind.Finding:
        paid = bank_client.post(self.bank.port, "/void", key=op.idempotency_key, attempt=op.attempt)
        return rescind.Committed(paid) if paid else rescind.Absent()


async def sync_tool(trial: Trial) -> None:
    trial.stall_before = {2}
    trial.start([("pay", 1)], [("pay", 2)], [("pay", 3)])
    await trial.until(lambda: trial.stalled)
    await trial.cancel()


async def parallel_tools(trial: Trial) -> None:
    trial.stall_after, trial.stall_before = {1}, {2}
    trial.start([("pay_async", 1), ("pay_async", 2)], [("pay_async", 3)])
    await trial.until(lambda: len(trial.stalled) == 2)
    await trial.cancel()


async def sibling(trial: Trial) -> None:
    turn = [("pay_large", 900), ("pay_async", 1)]
    if client := trial.client:

        async def both_have_asked() -> bool:
            events = await client.history(trial.order)
            return len({e.details["key"] for e in events if e.kind in ("admitted", "refused")}) == 2

        trial.start(turn, hold=True)
        await trial.until(both_have_asked)
        await client.reject(trial.order, (await client.inbox(trial.order))[0].id)
    else:
        trial.start(turn, needs_approval=["pay_large"])
    await trial.finish()
    trial.late, trial.admitted = len(trial.bank.payments(trial.order)), len(trial.begun)


async def replay(trial: Trial) -> None:
    # No idempotency key on either side, or it would be the bank that prevented the repeat.
    trial.sealable, trial.stall_after = False, {900}
    turn, approval = [("pay_large", 900)], ["pay_large"]
    await trial.start(turn, needs_approval=approval)
    checkpoint = trial.agent.checkpoint
    trial.start(turn, needs_approval=approval, checkpoint=checkpoint)
    await trial.until(lambda: trial.stalled)
    trial.task.cancel()
    await asyncio.wait([trial.task], timeout=_STOP_SECONDS)
    await trial.finish()
    await trial.start(turn, needs_approval=approval, checkpoint=checkpoint)


async def after_timeout(trial: Trial) -> None:
    trial.stall_before = {1}
    await trial.start([("pay_async", 1)], [("pay_async", 1)], timeout=_TOOL_TIMEOUT)
    await trial.finish()


Case = Callable[[Trial], Awaitable[None]]
CASES: dict[str, Case] = {
    "Cancel, sync tool in a thread": sync_tool,
    "Cancel, parallel tools": parallel_tools,
    "Sibling's write during an approval": sibling,
    "Replay on resume": replay,
    "Effect after a timeout": after_timeout,
}


async def measure(
    case: Case,
    framework: Any,
    bank: Bank,
    client: rescind.Client | None,
    gently: bool = False,
    seal: bool = True,
) -> Count:
    trial = Trial(framework, bank, client, gently, seal)
    if client:
        await client.create("Pay", id=trial.order)
    try:
        await case(trial)
        return await trial.count()
    finally:
        trial.released.set()


async def unaided(case: Case, framework: Any, bank: Bank) -> Count:
    """A framework can stop at once or after the turn, and is given whichever comes out better."""
    ways = (True, False) if case in (sync_tool, parallel_tools) else (False,)
    counts = [await measure(case, framework, bank, None, gently) for gently in ways]
    return min(counts, key=lambda count: (count.faults, count.late))
