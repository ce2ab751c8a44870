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
    # What a request costs on several replicas and shards, beside its cost on one of each.
    dearer: Cpu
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


def estimate(
    costs: Costs, spread: Cpu, beating: Beating, idle: Cpu, run: Footprint, operation_bytes: float
) -> Estimate:
    """`spread` is what an effect costs on several replicas and shards. Any request is taken to grow as much.

    `beating` is of connections with as many runs as each is assumed to have.
    """
    dearer = Cpu(*(max(many / one, 1) if one else 1 for many, one in zip(spread, costs.effect, strict=True)))

    def busy(each: Cpu, a_second: float) -> Cpu:
        return Cpu(*(part * factor * a_second for part, factor in zip(each, dearer, strict=True)))

    effects, starts = RUNS / SECONDS_BETWEEN_EFFECTS, RUNS / RUN_SECONDS
    cores = {
        "heartbeats": beating.cores.less(idle).times(RUNS / beating.runs),
        "effects": busy(costs.effect, effects),
        "new intents": busy(costs.create, starts),
        "runs opened and closed": busy(costs.run, starts),
        "cancels": busy(costs.cancel, starts * CANCELLED),
    }
    return Estimate(
        round(RUNS * beating.connections / beating.runs),
        dearer,
        cores,
        RUNS * run.worker,
        RUNS * (run.redis + operation_bytes * RUN_SECONDS / SECONDS_BETWEEN_EFFECTS / 2),
        RETAINED_HOURS * 3600 * (effects * operation_bytes + starts * run.redis),
    )
