"""An agent in its own process that pays for one order, under Rescind or under a plain cancel flag.

It prints where it has got to. At the point named by `wait_at` it waits for a line on standard input,
so that the scenario, and not luck, decides when the cancel arrives.
"""

import asyncio
import os
import secrets
import sys

import msgspec
import nats
from nats.aio.msg import Msg

import rescind
from rescind._shared.nats_connection import round_trip
from rescind_controlplane.devtools.demo import bank_client
from rescind_fence import subjects
from rescind_fence.model.tokens import DEFAULT_TENANT


class Job(msgspec.Struct, frozen=True):
    design: str
    bank: int
    order: str
    cents: int
    version: int = 1
    # "thinking", before it means to pay; or "paying", past every check and about to call the bank.
    wait_at: str = ""
    lose_reply: bool = False


def flag_subject(order: str) -> str:
    # Where the worker's NATS user may listen.
    return f"{subjects.events_of(DEFAULT_TENANT)}.plain-flag.{order}"


def bank_effect(job: Job) -> rescind.Effect[[str, int], str | None]:
    @rescind.effect(reversibility="compensatable", timeout=20)
    def charge(op: rescind.Operation, order: str, cents: int) -> str | None:
        try:
            return _pay(job, op.idempotency_key, op.attempt)
        except bank_client.Voided:
            raise rescind.NotCommitted("the bank had voided this attempt") from None

    @charge.seal
    def void_unless_charged(op: rescind.Operation, order: str, cents: int) -> rescind.Finding:
        payment = bank_client.post(job.bank, "/void", key=op.idempotency_key, attempt=op.attempt)
        return rescind.Committed(payment) if payment else rescind.Absent()

    return charge


async def with_rescind(job: Job) -> str:
    charge = bank_effect(job)
    try:
        async with (
            rescind.connect(effects=[charge]) as client,
            client.run(job.order, version=job.version) as run,
        ):
            await _think(job)
            try:
                await run.perform(charge(job.order, job.cents), key=f"pay-{job.cents}")
            except rescind.Ambiguous:
                await _reach_async("unsure", wait=True)
    except rescind.Revoked as stop:
        return f"stopped ({stop.kind}; it heard by {run.token.via})"
    return "paid"


async def with_a_flag(job: Job) -> str:
    """A careful use of a flag: it checks just before paying, and never retries after a stop."""
    cancelled = asyncio.Event()

    async def raise_flag(message: Msg) -> None:
        cancelled.set()

    async with await nats.connect(os.environ["RESCIND_URL"]) as bus:
        await bus.subscribe(flag_subject(job.order), cb=raise_flag)
        await round_trip(bus)
        await _think(job)
        # Take in whatever the server has already sent.
        await round_trip(bus)
        await asyncio.sleep(0.05)
        if cancelled.is_set():
            return "stopped"
        try:
            await asyncio.to_thread(_pay, job, secrets.token_hex(8), 1)
        except OSError:
            await _reach_async("unsure", wait=True)
            return "stopped"
    return "paid"


def _pay(job: Job, key: str, attempt: int) -> str | None:
    _reach("paying", wait=job.wait_at == "paying")
    payment = {"key": key, "attempt": attempt, "order": job.order, "cents": job.cents}
    return bank_client.post(job.bank, "/charges", lose_reply=job.lose_reply, **payment)


async def _think(job: Job) -> None:
    await _reach_async("thinking", wait=job.wait_at == "thinking")


def _reach(point: str, *, wait: bool) -> None:
    print(point, flush=True)
    if wait:
        os.read(sys.stdin.fileno(), 1)


async def _reach_async(point: str, *, wait: bool) -> None:
    _reach(point, wait=False)
    if wait:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(sys.stdin, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(sys.stdin)


if __name__ == "__main__":
    given = msgspec.json.decode(sys.argv[1], type=Job)
    agent = with_rescind if given.design == "rescind" else with_a_flag
    print("done:", asyncio.run(agent(given)), flush=True)
