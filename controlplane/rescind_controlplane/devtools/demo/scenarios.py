"""Five scenarios, each run twice with the same faults: with Rescind, and with a plain cancel flag."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from nats.aio.client import Client as NatsClient

import rescind
from rescind._shared.discovery import Profile
from rescind._shared.nats_connection import round_trip
from rescind_controlplane.devtools.demo import worker
from rescind_controlplane.devtools.demo.processes import Bank, DemoProcess
from rescind_controlplane.devtools.local import proxy


@dataclass
class Trial(ABC):
    """One scenario under one design. Workers reach NATS through the proxy `wire`."""

    order: str
    bank: Bank
    wire: proxy.Proxy
    profile: Profile
    processes: ExitStack
    design = ""

    def start_worker(self, cents: int, **job: Any) -> DemoProcess:
        encoded = msgspec.json.encode(worker.Job(self.design, self.bank.port, self.order, cents, **job))
        process = DemoProcess(["-m", worker.__name__, encoded.decode()], self.profile)
        return self.processes.enter_context(process)

    @abstractmethod
    async def cancel(self) -> None:
        """Return once the person would be told that the cancel went through."""

    @abstractmethod
    async def change_amount(self, cents: int) -> None: ...

    @abstractmethod
    async def answer(self) -> None:
        """Return once the person has been given the final word."""


@dataclass
class WithRescind(Trial):
    owner: rescind.Client
    receipt: rescind.Receipt | None = None
    design = "rescind"

    async def cancel(self) -> None:
        await self.owner.cancel(self.order, reason="ordered by mistake")

    async def change_amount(self, cents: int) -> None:
        await self.owner.supersede(
            self.order, f"Pay {cents} instead", expected_version=1, reason="wrong amount"
        )

    async def answer(self) -> None:
        self.receipt = await self.owner.receipt(self.order, wait=30)


@dataclass
class WithAFlag(Trial):
    bus: NatsClient
    design = "flag"

    async def cancel(self) -> None:
        await self.bus.publish(worker.flag_subject(self.order))
        await round_trip(self.bus)

    async def change_amount(self, cents: int) -> None:
        await self.cancel()

    async def answer(self) -> None:
        """A flag has nothing to add to "cancelled"."""


Script = Callable[[Trial], Awaitable[str]]


class Scenario(NamedTuple):
    title: str
    plot: str
    run: Script
    # What the person wants paid in the end.
    wanted: int
    # What Rescind must leave at the bank. The lost reply's payment was made before anyone said stop.
    promised: int


SCENARIOS: list[Scenario] = []


def _scenario(title: str, plot: str, wanted: int = 0, promised: int = 0) -> Callable[[Script], None]:
    return lambda script: SCENARIOS.append(Scenario(title, plot, script, wanted, promised))


@_scenario("A clean cancel", "The agent is still thinking when the order is cancelled.")
async def clean_cancel(trial: Trial) -> str:
    agent = trial.start_worker(500, wait_at="thinking")
    await agent.reaches("thinking")
    await trial.cancel()
    await trial.answer()
    agent.go_on()
    return await agent.reaches("done:")


@_scenario("The cancel event is dropped", "The network loses the event, and the agent goes to pay.")
async def dropped_event(trial: Trial) -> str:
    agent = trial.start_worker(500, wait_at="thinking")
    await agent.reaches("thinking")
    with trial.wire.trap(proxy.events) as lost:
        await trial.cancel()
        await lost.first()
        agent.go_on()
        ending = await agent.reaches("done:")
    await trial.answer()
    return ending


@_scenario(
    "The bank's reply is lost", "The bank takes 500, its answer is lost, and a cancel follows.", promised=500
)
async def lost_reply(trial: Trial) -> str:
    agent = trial.start_worker(500, lose_reply=True)
    await agent.reaches("unsure")
    await trial.cancel()
    await trial.answer()
    agent.go_on()
    return await agent.reaches("done:")


@_scenario(
    "The amount changes", "500 is on its slow way to the bank when it becomes 450.", wanted=450, promised=450
)
async def changed_amount(trial: Trial) -> str:
    slow = trial.start_worker(500, wait_at="paying")
    await slow.reaches("paying")
    await trial.change_amount(450)
    new = await trial.start_worker(450, version=2).reaches("done:")
    slow.go_on()
    old = await slow.reaches("done:")
    await trial.answer()
    return f"old: {old}; new: {new}"


@_scenario("A worker is frozen mid-payment", "It is frozen past its last check, and wakes after the cancel.")
async def frozen_worker(trial: Trial) -> str:
    agent = trial.start_worker(500, wait_at="paying")
    await agent.reaches("paying")
    await asyncio.to_thread(agent.freeze)
    await trial.cancel()
    await trial.answer()
    agent.go_on()
    agent.thaw()
    return await agent.reaches("done:")
