"""Waiting for a receipt to settle."""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from rescind._connection.connected import Call
from rescind._shared.backoff import backoff
from rescind_fence.errors import NotFound, Unavailable
from rescind_fence.model.receipts import GetReceipt, Receipt

# Once effects are settled, how long a wait lingers for runs to stop. A frozen one never will.
_LINGER_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 0.25


async def settle(call: Call, receipt: Receipt, give_up: float) -> Receipt:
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
                newer = await call(GetReceipt(receipt.intent, receipt.cause.epoch or None))
                receipt = (
                    newer
                    if receipt.cause.epoch or newer.cause.trace_id == receipt.cause.trace_id
                    else receipt
                )
    return replace(receipt, unjournalled=unjournalled)
