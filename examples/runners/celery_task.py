"""A run inside a Celery task. However often Celery runs the task, the order is charged once.

    celery --app celery_task worker                       # with CELERY_BROKER_URL and SHOP, a folder
    checkout.delay(intent.id, intent.version, "881")      # from the application

The folder stands in for two services: a bank that charges whenever it is asked, and a warehouse
that answers by writing the file `881.answer`.
"""

import os
from pathlib import Path

from celery import Celery, Task

import rescind

app = Celery("shop", broker=os.environ["CELERY_BROKER_URL"])
SHOP = Path(os.environ["SHOP"])
# The seconds for which a run outlives its connection to Rescind.
LEASE = float(os.environ.get("SHOP_LEASE", "30"))
# After these the same version is still wanted. After any other stop, a retry would be refused for ever.
PASSING = ("paused", "deferred", "blocked", "lease_lost")


class Stopped(Exception):
    """Plain text, which any result backend can keep."""


@rescind.effect(reversibility="compensatable")
def charge(op: rescind.Operation, order: str) -> None:
    with (SHOP / "charges").open("a") as charges:
        print(order, file=charges)


def wait_for_warehouse(run: rescind.blocking.Run, order: str) -> str:
    while not (answer := SHOP / f"{order}.answer").exists():
        # Nothing can interrupt a thread, so it sleeps on the token, which raises `Revoked`.
        run.token.sleep(0.1)
    if (said := answer.read_text()) == "busy":
        raise ConnectionError("the warehouse is busy")
    return said


@app.task(
    name="checkout",
    bind=True,
    # Deliver it again if its process dies.
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=(ConnectionError, rescind.Unavailable, rescind.Ambiguous),
    default_retry_delay=1,
    max_retries=None,
)
def checkout(self: Task, intent: str, version: int, order: str) -> str:
    """`version` is an argument. Looked up here, it would pass an old plan off as the latest."""
    try:
        # Connected within the task, since a connection does not survive the pool's fork.
        with (
            rescind.blocking.connect(effects=[charge], lease=LEASE) as client,
            client.run(intent, version=version) as run,
        ):
            # The key names the business event, so every delivery finds the same operation.
            # A longer wait is left to the retries, which free this process meanwhile.
            run.perform(charge(order), key=f"charge-{order}", wait=1)
            return wait_for_warehouse(run, order)
    except (rescind.Revoked, rescind.Refused) as stop:
        if stop.kind in PASSING if isinstance(stop, rescind.Revoked) else stop.decision.retryable:
            raise self.retry(exc=Stopped(str(stop))) from stop
        raise Stopped(str(stop)) from stop
