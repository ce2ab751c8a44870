"""The client's calls that read a receipt and the operations behind it."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from rescind._connection.connected import Call, Connected
from rescind._shared.backoff import backoff
from rescind_fence import limits
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model.operations import GetOperation, ListOperations, OperationDetail, OperationEntry
from rescind_fence.model.receipts import GetReceipt, Receipt
from rescind_fence.wire import Page

# Once effects are settled, how long a wait lingers for runs to stop. A frozen one never will.
_LINGER_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 0.25


class ReceiptCalls(Connected):
    async def receipt(self, id: str, *, epoch: int | None = None, wait: float = 0) -> Receipt:
        """Read the receipt of the latest stop, or of the stop with this `epoch`.

        `wait` is the most seconds to wait for it to be `settled`. It is returned either way.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        return await settle(self._call, await self._call(GetReceipt(id, epoch)), give_up)

    async def operations(
        self,
        id: str,
        *,
        epoch: int | None = None,
        since: int | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[OperationEntry]:
        """List an intent's operations. To continue a receipt's list, pass its `cause.epoch` and `cursor`.

        `since` leaves out those admitted before that epoch, such as a turn's.
        """
        return await self._call(ListOperations(id, epoch, limit, cursor, since))

    async def operation(self, id: str, key: str) -> OperationDetail:
        """Read one operation, with its arguments, result, idempotency key and attempts."""
        return await self._call(GetOperation(id, key))


async def settle(call: Call, receipt: Receipt, give_up: float) -> Receipt:
    """Poll until the receipt has settled or the monotonic time `give_up` comes, and return the latest."""
    pauses, unjournalled = backoff(0.005, _LONGEST_POLL_SECONDS), receipt.unjournalled
    while (left := give_up - time.monotonic()) > 0:
        if receipt.settled:
            if receipt.reconciled and not receipt.runs.running:
                break
            give_up = min(give_up, time.monotonic() + _LINGER_SECONDS)
        await asyncio.sleep(min(next(pauses), left))
        # The fence stands, and the receipt in hand is true, so an outage now is no reason to fail.
        with contextlib.suppress(Unavailable, NotFound, TimeoutError):
            async with asyncio.timeout(left + _LONGEST_POLL_SECONDS):
                # A cancel that is waiting for the store to be checked has no epoch yet.
                newer = await call(
                    GetReceipt(receipt.intent, receipt.cause.epoch or None, receipt.cause.turn)
                )
                if receipt.cause.epoch or newer.cause.trace_id == receipt.cause.trace_id:
                    receipt = newer
    return replace(receipt, unjournalled=unjournalled)
