"""Starts the stack and the bank, runs each scenario under both designs, and reads the bank's rows."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import nats
from nats.aio.client import Client as NatsClient

import rescind
from rescind._shared.discovery import Profile
from rescind_controlplane.devtools.demo import report, worker
from rescind_controlplane.devtools.demo.processes import Bank
from rescind_controlplane.devtools.demo.report import Ending, Result
from rescind_controlplane.devtools.demo.scenarios import SCENARIOS, Scenario, WithAFlag, WithRescind
from rescind_controlplane.devtools.local.launch import temporary_stack
from rescind_controlplane.devtools.local.proxy import Proxy


async def run_demo(progress: Callable[[str], None]) -> list[Result]:
    async with AsyncExitStack() as resources:
        progress("Starting Redis, NATS, the control plane and a bank...")
        stack = resources.enter_context(temporary_stack())
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        bank = resources.enter_context(Bank(folder / "bank.sqlite"))
        owner, workers = stack.profiles["owner"], stack.profiles["worker"]
        client = await resources.enter_async_context(rescind.connect(owner.url, owner.token))
        bus = await resources.enter_async_context(await nats.connect(stack.nats))
        # Another member of the fleet, which can ask the bank on behalf of a worker that cannot.
        standby = worker.bank_effect(worker.Job("rescind", bank.port, "", 0))
        await resources.enter_async_context(rescind.connect(workers.url, workers.token, effects=[standby]))

        results = []
        for number, scenario in enumerate(SCENARIOS, 1):
            progress(f"{number}/{len(SCENARIOS)} {scenario.title}...")
            results.append(await _compare(scenario, f"order-{880 + number}", bank, workers, client, bus))
        return results


async def _compare(
    scenario: Scenario, order: str, bank: Bank, workers: Profile, client: rescind.Client, bus: NatsClient
) -> Result:
    server = urlsplit(workers.url)
    await client.create(f"Pay 500 for {order}", id=order)
    async with Proxy(server.port or 0) as wire:
        profile = Profile(f"{workers.url.rpartition(':')[0]}:{wire.port}", workers.token)
        with ExitStack() as processes:
            fenced = WithRescind(order, bank, wire, profile, processes, client)
            flagged = WithAFlag(f"{order}-flag", bank, wire, profile, processes, bus)
            endings = await scenario.run(fenced), await scenario.run(flagged)

    assert fenced.receipt is not None
    # What the receipt said at the time, and the ledger for the work of the version that followed it.
    states = {
        op.key: op.state for op in await client.operations(order) if op.epoch >= fenced.receipt.cause.epoch
    }
    states |= {op.key: op.state for op in fenced.receipt.operations}
    details = await asyncio.gather(*(client.operation(order, key) for key in states))
    ledger = {op.idempotency_key: (states[op.key], (op.arguments or {})["cents"]) for op in details}
    said = sum(cents for state, cents in ledger.values() if state is rescind.State.COMMITTED)

    ours, theirs = bank.payments(order), bank.payments(flagged.order)
    mismatches = report.audit(fenced.receipt, ledger, ours, scenario.promised)
    return Result(
        scenario.title,
        scenario.plot,
        Ending(endings[0], ours, said, sum(payment.cents for payment in ours), fenced.receipt, mismatches),
        Ending(endings[1], theirs, scenario.wanted, sum(payment.cents for payment in theirs), None, []),
    )
