"""A run inside a Temporal activity. However often Temporal runs the activity, the order is charged once.

    python temporal_activity.py                           # with TEMPORAL_ADDRESS and SHOP, a folder
    await temporal.start_workflow(                        # from the application
        "Checkout", args=[intent.id, intent.version, "881"], id="checkout-881", task_queue="shop"
    )

The folder stands in for two services: a bank that charges whenever it is asked, and a warehouse
that answers by writing the file `881.answer`.
"""

import asyncio
import os
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import rescind

# After these the same version is still wanted. After any other stop, a retry would be refused for ever.
PASSING = ("paused", "deferred", "blocked", "lease_lost")


@rescind.effect(reversibility="compensatable")
def charge(op: rescind.Operation, order: str) -> None:
    with Path(os.environ["SHOP"], "charges").open("a") as charges:
        print(order, file=charges)


async def wait_for_warehouse(order: str) -> str:
    answer = Path(os.environ["SHOP"], f"{order}.answer")
    while not await asyncio.to_thread(answer.exists):
        activity.heartbeat()
        await asyncio.sleep(0.1)
    if (said := await asyncio.to_thread(answer.read_text)) == "busy":
        raise ConnectionError("the warehouse is busy")
    return said


def may_pass(error: rescind.RescindError) -> bool:
    """Temporal would otherwise retry every error for ever."""
    if isinstance(error, rescind.Revoked):
        return error.kind in PASSING
    if isinstance(error, rescind.Refused):
        return error.decision.retryable
    return isinstance(error, rescind.Unavailable | rescind.Ambiguous)


class Shop:
    def __init__(self, client: rescind.Client) -> None:
        self._client = client

    @activity.defn
    async def checkout(self, intent: str, version: int, order: str) -> str:
        """`version` is an argument. Looked up here, it would pass an old plan off as the latest."""
        try:
            async with self._client.run(intent, version=version) as run:
                # The key names the business event, so every attempt finds the same operation.
                # A longer wait is left to the retries, since nothing sends heartbeats during it.
                await run.perform(charge(order), key=f"charge-{order}", wait=1)
                return await wait_for_warehouse(order)
        except rescind.RescindError as error:
            raise ApplicationError(
                str(error), type=type(error).__name__, non_retryable=not may_pass(error)
            ) from None


@workflow.defn
class Checkout:
    """A workflow is replayed and does no I/O, so it only carries the version."""

    @workflow.run
    async def run(self, intent: str, version: int, order: str) -> str:
        return await workflow.execute_activity_method(
            Shop.checkout,
            args=[intent, version, order],
            start_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(seconds=5),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=1)),
        )


async def main() -> None:
    temporal = await Client.connect(os.environ["TEMPORAL_ADDRESS"])
    # The seconds for which a run outlives its connection to Rescind.
    lease = float(os.environ.get("SHOP_LEASE", "30"))
    async with rescind.connect(effects=[charge], lease=lease) as client:
        await Worker(
            temporal,
            task_queue="shop",
            workflows=[Checkout],
            activities=[Shop(client).checkout],
            # So that the work of a process that died moves on soon.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=1),
        ).run()


if __name__ == "__main__":
    asyncio.run(main())
