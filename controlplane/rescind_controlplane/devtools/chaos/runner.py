"""One run: start everything, inject the faults, let it settle, and hand the logs to the checker."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from redis import RedisError

from rescind_controlplane.devtools.chaos import checks, report, workload
from rescind_controlplane.devtools.chaos.checks.evidence import Evidence, read_target
from rescind_controlplane.devtools.chaos.faults import FAULTS
from rescind_controlplane.devtools.chaos.logs import Fault, Log, Reader, Ruled, Trouble, now
from rescind_controlplane.devtools.chaos.redis_faults import REDIS_FAULTS
from rescind_controlplane.devtools.chaos.schedule import CLIENTS, KINDS, Planned
from rescind_controlplane.devtools.chaos.stack import TIMEOUT, Stack
from rescind_fence.errors import Conflict, Unavailable


async def run(
    folder: Path, seed: int, seconds: float, topology: str, plan: Sequence[Planned], load: int
) -> report.Run:
    began = now()
    with contextlib.closing(Log(folder, "runner")) as log:
        async with Stack(folder, seed, topology, load) as stack:
            await stack.set_up()
            runner = _Runner(stack, log, seconds)
            await runner.execute(plan)
    evidence = runner.evidence()
    return report.of_run(seed, evidence, checks.check(evidence), runner.start, now() - began)


class _Runner:
    def __init__(self, stack: Stack, log: Log, seconds: float) -> None:
        self._stack, self._log, self._reader = stack, log, Reader(stack.folder)
        self.start = now()
        self._end = self.start + seconds
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._lossy = False

    def evidence(self) -> Evidence:
        # The target first, so that each of its rows has its call in the logs.
        writes = read_target(self._stack.folder / "target.db")
        return Evidence(self._reader.lines(), writes)

    async def execute(self, plan: Sequence[Planned]) -> None:
        try:
            await self._stack.processes["owner"].send("work")
            async with asyncio.TaskGroup() as tasks:
                admin = tasks.create_task(self._administer())
                await asyncio.gather(*(tasks.create_task(self._inject(fault)) for fault in plan))
                await asyncio.sleep(self._end - now())
                await self._settle()
                admin.cancel()
        except* (Unavailable, RedisError) as errors:
            self._log.write(Trouble(str(errors.exceptions[0]), now()))

    async def _inject(self, fault: Planned) -> None:
        await asyncio.sleep(self.start + fault.at - now())
        kind = KINDS[fault.kind]
        # A process, or a connection, has one fault at a time. Those of messages overlap with anything.
        lock = self._locks[fault.victim + (" wire" if fault.kind in ("cut_nats", "lose_replies") else "")]
        async with contextlib.nullcontext() if kind.family == "message" else lock:
            if (began := now()) > self._end:
                return
            # Only under the lock, since another fault may have just killed it.
            if kind.family in ("process", "clock"):
                self._require_alive(fault.victim)
            self._lossy |= kind.lossy
            try:
                if fault.kind in FAULTS:
                    await FAULTS[fault.kind](self._stack, fault)
                elif outage := await asyncio.to_thread(REDIS_FAULTS[fault.kind], self._stack, fault):
                    self._log.write(outage)
            finally:
                self._log.write(Fault(fault.kind, fault.victim, began, now(), kind.lossy))

    async def _administer(self) -> None:
        root = self._stack.root
        while True:
            await asyncio.sleep(0.25)
            with contextlib.suppress(Unavailable):
                if not (closed := sum(partition.needs_admin for partition in await root.partitions())):
                    continue
                # Logged first, since the answer may be lost.
                self._log.write(Ruled(closed, now()))
                # The runner knows whether it caused a loss. "nothing_lost" is refused if one is proven.
                for ruling in ("accept_loss",) if self._lossy else ("nothing_lost", "accept_loss"):
                    with contextlib.suppress(Conflict):
                        await root.recover(ruling, reason="chaos")
                        break

    async def _settle(self) -> None:
        """Ask again about whatever has not settled. What is left at the end is the checker's to report."""
        processes, give_up = self._stack.processes, now() + TIMEOUT
        await asyncio.gather(*(processes[name].send("rest") for name in CLIENTS))
        quiet = now() + workload.LATEST_WRITE
        while closed := await self._closed():
            if now() > give_up:
                raise Unavailable(f"the store did not open again: {closed}")
            await asyncio.sleep(0.1)
        while now() < give_up:
            landed = now() > quiet
            if waiting := [found.intent for found in checks.unsettled(self.evidence())]:
                await processes["owner"].send("audit", *waiting)
            elif landed:
                break
            await asyncio.sleep(0.3)
        for name in processes:
            self._require_alive(name)

    async def _closed(self) -> str:
        try:
            found = await self._stack.root.partitions()
        except Unavailable as error:
            return str(error)
        return "; ".join(p.closed or "unverified" for p in found if p.closed or not p.verified)

    def _require_alive(self, name: str) -> None:
        if (child := self._stack.processes.get(name)) and not child.alive:
            raise Unavailable(child.exit_message())
