"""What a seed decides: the jobs, the change made to each, and the faults. No design can affect any of it."""

import hashlib
import random

from msgspec import Struct

BRANCHES = ("a", "b")
SHARED = ("s0", "s1")
PARAMETERS = dict.fromkeys(("a0", "a1", "b0", "b1", *SHARED), 0)
# How long a silent worker keeps its work, in every design.
LEASE = 1.5


class Step(Struct, frozen=True):
    seconds: float
    reads: str
    # It also takes the result of the step before it.
    chained: bool = False
    # If not, it reads its parameter without saying so.
    declared: bool = True


class Change(Struct, frozen=True):
    # From the job's first compute, so that a design does not escape by being slow to start.
    after: float
    # None for a cancel.
    parameter: str | None = None
    # One branch, or all of them.
    scope: str = ""

    def covers(self, branch: str) -> bool:
        return self.scope in ("", branch)


class Job(Struct, frozen=True):
    id: str
    at: float
    branches: dict[str, list[Step]]
    change: Change | None = None

    @property
    def cancelled(self) -> bool:
        return self.change is not None and self.change.parameter is None

    def parameters(self, version: int) -> dict[str, int]:
        changed = self.change.parameter if self.change and version > 1 else None
        return PARAMETERS | ({changed: 1} if changed else {})

    def from_scratch(self, version: int) -> dict[str, list[str]]:
        results: dict[str, list[str]] = {branch: [] for branch in self.branches}
        for branch, steps in self.branches.items():
            for number, step in enumerate(steps):
                before = results[branch][-1] if step.chained else ""
                read = self.parameters(version)[step.reads]
                results[branch].append(result_of(self.id, branch, number, read, before))
        return results


class Faults(Struct, frozen=True):
    # By job: for this long from its change, its notices are lost, or held until that time is up.
    dropped: dict[str, float] = {}
    delayed: dict[str, float] = {}
    # The share of effects whose first reply is lost.
    lost_replies: float = 0
    # From when every job has begun to compute.
    freeze_at: float | None = None
    kill_at: float | None = None
    restart_redis_at: float | None = None


def result_of(job: str, branch: str, number: int, read: int, before: str) -> str:
    """Also the key of the step's effect, so a step that comes out the same is paid for once."""
    return f"{job}-{branch}{number}-{hashlib.sha256(repr((read, before)).encode()).hexdigest()[:8]}"


def draw_jobs(seed: int, count: int, undeclared: float) -> list[Job]:
    rng = random.Random(f"jobs {seed}")

    def steps(branch: str) -> list[Step]:
        return [
            Step(
                rng.uniform(0.2, 0.4),
                rng.choice([f"{branch}0", f"{branch}1", *SHARED]),
                chained=number > 0 and rng.random() < 0.5,
                declared=rng.random() >= undeclared,
            )
            for number in range(5)
        ]

    jobs = []
    for number in range(count):
        at, branch = rng.uniform(0, 1), rng.choice(BRANCHES)
        when = rng.uniform(0.5, 1.7)
        changes = [Change(when), Change(when, f"{branch}0", branch), Change(when, "s0")]
        change = [*changes * 2, None][number % 7]
        jobs.append(Job(f"s{seed}j{number}", at, {branch: steps(branch) for branch in BRANCHES}, change))
    return jobs


def draw_faults(seed: int, jobs: list[Job]) -> Faults:
    rng = random.Random(f"faults {seed}")
    changed = [job.id for job in jobs if job.change]
    rng.shuffle(changed)
    return Faults(
        dropped={job: rng.uniform(0.3, 1.5) for job in changed[0::4]},
        delayed={job: rng.uniform(0.3, 1.5) for job in changed[1::4]},
        lost_replies=0.1,
        freeze_at=rng.uniform(0, 0.3),
        kill_at=rng.uniform(0.3, 0.7),
        restart_redis_at=rng.uniform(0.9, 1.3),
    )
