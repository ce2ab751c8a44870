"""Reports to the control plane which runs have learned of a stop or ended.

One batch is on its way at a time. An idle process sends each report at once, and in a mass stop the rest
gather behind the batch that is on its way.
"""

import asyncio
from collections import deque

import msgspec

from rescind._connection.calls import Caller, may_have_applied
from rescind_fence import limits
from rescind_fence.errors import RescindError
from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import RunName, RunNews, TellRuns

_BATCH = 64
_AFTER_A_FAULT = 1.0

Delivery = asyncio.Future[Revocation | None]


class RunReporter:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._waiting: deque[tuple[RunNews, Delivery]] = deque()
        # Runs whose ending is waiting. It says all that an acknowledgement ahead of it would.
        self._ending: set[RunName] = set()
        self._wake = asyncio.Event()

    async def report(self, news: RunNews) -> Revocation | None:
        """In order, and through any outage. For an ending, gives the revocation that had fenced the run."""
        while True:
            delivered: Delivery = asyncio.get_running_loop().create_future()
            self._waiting.append((news, delivered))
            if news.run_outcome:
                self._ending.add(news.name)
            self._wake.set()
            try:
                return await delivered
            except RescindError as error:
                # After a fault in the control plane, giving up would leave the run's task held for good.
                if not may_have_applied(error):
                    raise
            await asyncio.sleep(_AFTER_A_FAULT)

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._waiting:
                if batch := self._next_batch():
                    await self._send(batch)

    def _next_batch(self) -> list[tuple[RunNews, Delivery]]:
        batch: dict[RunName, tuple[RunNews, Delivery]] = {}
        room = limits.CHECKPOINT_BYTES
        while self._waiting and len(batch) < _BATCH and room > 0:
            news, delivered = self._waiting[0]
            if news.name in batch:
                break
            self._waiting.popleft()
            if news.run_outcome:
                self._ending.discard(news.name)
            elif news.window_seconds is not None and news.name in self._ending and not delivered.done():
                delivered.set_result(None)
                continue
            batch[news.name] = news, delivered
            room -= len(msgspec.json.encode(news))
        return list(batch.values())

    async def _send(self, batch: list[tuple[RunNews, Delivery]]) -> None:
        try:
            causes = await self._caller.call_until_answered(TellRuns([news for news, _ in batch]))
        except RescindError as error:
            if len(batch) > 1:
                # One run's trouble must not cost the others their endings.
                await asyncio.gather(*(self._send([item]) for item in batch))
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
        else:
            for (_, delivered), cause in zip(batch, causes, strict=True):
                if not delivered.done():
                    delivered.set_result(cause)
