"""Which jobs of a group's stop must wait for others, so that it is followed up in order of consequence."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from rescind_fence.transactions.jobs import Job, Rank

# A tenant's walks under way. Some are decided while Redis writes the others. More would only queue ahead of
# the tenant's checks and reports.
_WALKS = 4
# The phase of triage that finds irreversible operations. See `jobs.groups`.
_IRREVERSIBLE = 1


def held_back(waiting: Sequence[tuple[Job, int]], under_way: Sequence[Job]) -> Iterator[bool]:
    """For each job that is due, given with its rank."""
    earliest: dict[tuple[str, str], float] = {}
    for job in (*(job for job, _ in waiting), *under_way):
        if job.kind == "triage":
            group = job.tenant, job.owner
            earliest[group] = min(_phase(job), earliest.get(group, math.inf))
    finding_irreversible = {tenant for (tenant, _), phase in earliest.items() if phase <= _IRREVERSIBLE}
    walking = Counter(job.tenant for job in under_way if job.kind == "walk")
    for job, rank in waiting:
        phase = earliest.get((job.tenant, job.owner), math.inf)
        if job.kind == "triage":
            # All partitions go through the phases in step.
            yield _phase(job) > phase
        elif job.kind == "walk":
            walking[job.tenant] += phase == math.inf
            yield phase != math.inf or walking[job.tenant] > _WALKS
        else:
            # Any request can bring a stop to a member, and so give it a sweep out of turn.
            yield rank == Rank.MEMBER and job.tenant in finding_irreversible


def _phase(triage: Job) -> int:
    return int(triage.name.partition(".")[0])
