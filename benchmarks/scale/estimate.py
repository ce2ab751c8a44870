"""Arithmetic on the measured costs: what a million concurrent runs would need. Nothing here is measured."""

import math
from typing import NamedTuple

from benchmarks.scale.idling import Beating, Footprint
from benchmarks.scale.site import Cpu
from benchmarks.scale.working import Costs

RUNS = 1_000_000
RUN_SECONDS = 600
SECONDS_BETWEEN_EFFECTS = 60
CANCELLED = 0.1
RETAINED_HOURS = 1
# How busy a core may be on average.
UTILISATION = 0.6


class Estimate(NamedTuple):
    connections: int
    # Busy cores, by what keeps them busy.
    cores: dict[str, Cpu]
    worker_bytes: float
    live_bytes: float
    retained_bytes: float

    @property
    def total(self) -> Cpu:
        return Cpu(*map(sum, zip(*self.cores.values(), strict=True)))

    @property
    def provisioned(self) -> Cpu:
        return Cpu(*(math.ceil(busy / UTILISATION) for busy in self.total))


def estimate(costs: Costs, beating: Beating, idle: Cpu, run: Footprint, operation_bytes: float) -> Estimate:
    """`beating` is of connections with as many runs as each is assumed to have."""
    effects, starts = RUNS / SECONDS_BETWEEN_EFFECTS, RUNS / RUN_SECONDS
    cores = {
        "heartbeats": beating.cores.less(idle).times(RUNS / beating.runs),
        "effects": costs.effect.times(effects),
        "new intents": costs.create.times(starts),
        "runs opened and closed": costs.run.times(starts),
        "cancels": costs.cancel.times(starts * CANCELLED),
    }
    return Estimate(
        round(RUNS * beating.connections / beating.runs),
        cores,
        RUNS * run.worker,
        RUNS * (run.redis + operation_bytes * RUN_SECONDS / SECONDS_BETWEEN_EFFECTS / 2),
        RETAINED_HOURS * 3600 * (effects * operation_bytes + starts * run.redis),
    )
