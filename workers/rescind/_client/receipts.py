"""The client's calls that read a receipt and the operations behind it."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from rescind._connection.connected import Call, Connected
from rescind._shared.backoff import backoff
from rescind_fence import limits
from rescind_fence.errors import Forbidden, Invalid, NotFound, Unavailable
from rescind_fence.forensics.fold import Fold
from rescind_fence.model.operations import GetOperation, ListOperations, OperationDetail, OperationEntry
from rescind_fence.model.plain_receipts import GetPlainReceipt, PlainReceipt
from rescind_fence.model.plain_words import plain
from rescind_fence.model.receipts import GetReceipt, GroupReceipt, Receipt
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

    async def plain_receipt(
        self,
        of: str | Receipt | GroupReceipt,
        *,
        epoch: int | None = None,
        turn: str | None = None,
        wait: float = 0,
    ) -> PlainReceipt:
        """Read a receipt in words that can be pasted to a customer, as it stands now.

        `of` is a `Receipt`, or an intent's id. With an id, it is the receipt of the latest stop, of the stop
        with this `epoch`, or of the `turn` with this id. `wait` is the most seconds to wait for it to be
        `settled`. A `GroupReceipt` is put into words as it is, in counts, and is not read again.
        """
        limits.seconds("wait", wait)
        give_up = time.monotonic() + wait
        if not isinstance(of, Receipt | GroupReceipt):
            return await settle_plain(self._call, GetPlainReceipt(of, epoch, turn), give_up)
        if epoch is not None or turn is not None:
            raise Invalid("a receipt names its own stop; give `epoch` or `turn` with an intent's id")
        if isinstance(of, GroupReceipt):
            return plain(of)
        if not of.cause.epoch and not (of := await settle(self._call, of, give_up)).cause.epoch:
            # The cancel is waiting for the store to be checked, so the ledger does not have it yet.
            return plain(of)
        request = GetPlainReceipt(of.intent, of.cause.epoch, of.cause.turn.id if of.cause.turn else None)
        return await settle_plain(self._call, request, give_up)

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


async def sentence_of(call: Call, fold: Fold, key: str) -> str:
    """Empty if the token may not read it, or if it is of an attempt that came after the fold was made."""
    with contextlib.suppress(Forbidden, NotFound):
        found = await call(GetOperation(fold.intent, key))
        return found.sentence if found.attempt <= len(fold.operations[key].attempts) else ""
    return ""


async def settle_plain(call: Call, request: GetPlainReceipt, give_up: float) -> PlainReceipt:
    """As `settle` does for the full receipt."""
    receipt, pauses = await call(request), backoff(0.02, _LONGEST_POLL_SECONDS)
    while not receipt.settled and (left := give_up - time.monotonic()) > 0:
        await asyncio.sleep(min(next(pauses), left))
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(left + _LONGEST_POLL_SECONDS):
                receipt = await call(request)
    return receipt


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
