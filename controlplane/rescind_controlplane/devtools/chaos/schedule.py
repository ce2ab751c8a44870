"""Plans which fault comes when, from the seed, the run's length and the topology."""

import sys
from collections.abc import Collection
from typing import NamedTuple

from rescind_controlplane.devtools.chaos.workload import seeded
from rescind_fence.errors import Invalid

TOPOLOGIES = ("alone", "plain", "sentinel", "cluster")
WORKERS = ("worker0", "worker1", "worker2")
PLANES = ("plane0", "plane1")
CLIENTS = (*WORKERS, "owner")
_ON_LINUX = TOPOLOGIES if sys.platform == "linux" else ()


class Kind(NamedTuple):
    family: str
    # How often it occurs, relative to the other kinds.
    weight: int
    victims: tuple[str, ...]
    longest: float
    topologies: tuple[str, ...] = TOPOLOGIES
    # Redis loses what it had acknowledged, which excuses some of what the checker would object to.
    lossy: bool = False


KINDS = {
    "drop_events": Kind("message", 2, WORKERS, 2.5),
    "delay_events": Kind("message", 1, WORKERS, 2.5),
    "duplicate_events": Kind("message", 1, WORKERS, 2.5),
    "reorder_events": Kind("message", 1, WORKERS, 2.5),
    "repeat_requests": Kind("message", 1, (*CLIENTS, "owner"), 2),
    "skew_clock": Kind("clock", 1, WORKERS, 3),
    "lose_replies": Kind("network", 5, (*CLIENTS, "owner"), 1),
    "cut_nats": Kind("network", 5, (*CLIENTS, *PLANES), 1.2),
    "cut_redis": Kind("network", 3, ("redis",), 0),
    "freeze_worker": Kind("process", 4, WORKERS, 4.5),
    "kill_worker": Kind("process", 3, WORKERS, 0.2),
    "kill_plane": Kind("process", 2, PLANES, 0.2),
    "freeze_plane": Kind("process", 1, PLANES, 1),
    "restart_nats": Kind("process", 1, ("nats",), 0.5),
    "restart_redis": Kind("process", 1, ("redis",), 0.4),
    "freeze_redis": Kind("process", 1, ("redis",), 0.6),
    "fail_over": Kind("process", 1, ("redis",), 0.8, TOPOLOGIES[2:]),
    "restore_redis": Kind("process", 1, ("redis",), 1.5, TOPOLOGIES[:1], lossy=True),
    "flush_redis": Kind("process", 1, ("redis",), 0, lossy=True),
    "split": Kind("process", 2, ("redis",), 6, TOPOLOGIES[1:], lossy=True),
    "lose_journal": Kind("process", 1, ("nats",), 0, TOPOLOGIES[:2]),
    "fill_redis_disk": Kind("process", 1, ("redis",), 0.6, _ON_LINUX),
    "fill_nats_disk": Kind("process", 1, ("nats",), 1.5, _ON_LINUX),
}
# Two sequences of faults run side by side, each with this many seconds between faults on average.
_SEQUENCES = {("process", "network"): 1.1, ("message", "clock"): 0.9}


class Planned(NamedTuple):
    at: float
    kind: str
    victim: str
    seconds: float
    # Seeds the fault's own random choices.
    seed: int


def plan(seed: int, seconds: float, topology: str, only: Collection[str] = ()) -> list[Planned]:
    possible = [name for name, kind in KINDS.items() if topology in kind.topologies]
    if unknown := [name for name in only if name not in possible]:
        raise Invalid(f"the topology {topology!r} has no fault {unknown[0]!r}; it has {', '.join(possible)}")
    # In even seeds Redis loses nothing, so nothing is excused. Odd ones keep the journal to restore it from.
    left_out = ["lose_journal"] if seed % 2 else [name for name in possible if KINDS[name].lossy]
    names = [name for name in possible if (name in only if only else name not in left_out)]
    planned = []
    for families, gap in _SEQUENCES.items():
        rng, shuffled = seeded(seed, *families), list[str]()
        weight = [name for name in names if KINDS[name].family in families for _ in range(KINDS[name].weight)]
        at = rng.uniform(0.5, 1)
        while weight and at < seconds:
            # Shuffled rather than drawn one by one, so that every kind occurs before the list is reused.
            shuffled = shuffled or rng.sample(weight, len(weight))
            kind = KINDS[name := shuffled.pop()]
            lasts = kind.longest * rng.uniform(0.3, 1)
            planned.append(Planned(at, name, rng.choice(kind.victims), lasts, rng.getrandbits(32)))
            at += gap * rng.uniform(0.2, 1.8)
    return sorted(planned)
