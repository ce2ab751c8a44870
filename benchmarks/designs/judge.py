"""One set of definitions for all four designs. It is not told which design it is judging."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from benchmarks.designs.work import Mark, Place
from benchmarks.designs.workload import Job

Figures = dict[str, float | None]
# A branch that is being worked on leaves a mark more often than this.
_LATELY = 0.5


class Landing(Struct, frozen=True):
    """A row of the target's database."""

    key: str
    place: Place
    begun: float
    landed: float


@dataclass
class Story:
    """What the owner of one job saw. Every time is from the machine's monotonic clock."""

    job: Job
    started: float
    asked: float = float("inf")
    returned: float = float("inf")
    closed: float = 0
    closing_account: set[str] = field(default_factory=set)
    account: set[str] = field(default_factory=set)
    finished: float = 0
    results: dict[str, list[str]] = field(default_factory=dict)

    def revoked(self, place: Place) -> bool:
        return place.version == 1 and self.job.change is not None and self.job.change.covers(place.branch)


class Hit(NamedTuple):
    """A worker was frozen or killed."""

    pid: int
    at: float


def judge(
    stories: dict[str, Story], landings: list[Landing], marks: list[Mark], hits: dict[str, Hit]
) -> Figures:
    changed = [story for story in stories.values() if story.job.change]
    return {
        **_effects(stories, landings),
        **_compute(stories, marks),
        **_reuse(stories, marks),
        **_stopping(stories, marks),
        "call": _median([s.returned - s.asked for s in changed]),
        "call_worst": max((s.returned - s.asked for s in changed), default=None),
        "closed_worst": max((s.closed - s.asked for s in changed), default=None),
        "replanned": _median([s.finished - s.asked for s in changed if not s.job.cancelled]),
        "taken_over": _taken_over(marks, *hits["killed"]) if "killed" in hits else None,
        "exposed": sum(_held(marks, *hit) for hit in hits.values()) if hits else None,
        "unchanged": _median([s.finished - s.started for s in stories.values() if not s.job.change]),
    }


def _effects(stories: dict[str, Story], landings: list[Landing]) -> Figures:
    landed = {each.key for each in landings}
    old = [(each, story) for each in landings if (story := stories[each.place.job]).revoked(each.place)]
    stale = [(each, story) for each, story in old if each.landed > story.returned]
    missing = sum(each.key not in story.closing_account for each, story in old)
    return {
        "landed": len(landed),
        # A slow stop call would otherwise look like a good one.
        "after_asking": sum(each.landed > story.asked for each, story in old),
        "stale": len(stale),
        "begun_after": sum(each.begun > story.returned for each, story in stale),
        "unaccounted_at_close": missing + sum(len(s.closing_account - landed) for s in stories.values()),
        "unaccounted": len(landed ^ {key for story in stories.values() for key in story.account}),
    }


def _compute(stories: dict[str, Story], marks: list[Mark]) -> Figures:
    """Useful is one go at each result that was right, for what was wanted when it finished."""
    useful: dict[str, Mark] = {}
    for mark in (mark for mark in marks if mark.kind == "finished"):
        story = stories[mark.place.job]
        version = 1 if mark.at < story.asked else 2
        if version == 1 or not story.job.cancelled:
            right = story.job.from_scratch(version)[mark.place.branch]
            useful |= {mark.result: mark} if mark.result in right else {}

    def beside(mark: Mark) -> bool:
        change = stories[mark.place.job].job.change
        return change is not None and not change.covers(mark.place.branch)

    worked = [mark for mark in marks if mark.kind == "worked"]
    balance = [(mark, mark.seconds) for mark in worked] + [(mark, -mark.seconds) for mark in useful.values()]
    return {
        "compute": sum(mark.seconds for mark in worked),
        "wasted": max(0, sum(seconds for _, seconds in balance)),
        "wasted_beside": max(0, sum(seconds for mark, seconds in balance if beside(mark))),
    }


def _reuse(stories: dict[str, Story], marks: list[Mark]) -> Figures:
    finished = [mark for mark in marks if mark.kind == "finished"]
    again = {mark.result for mark in finished if mark.place.version > 1}
    earlier = {
        mark.result
        for mark in finished
        if (story := stories[mark.place.job]).job.change and mark.at < story.returned
    }
    reused = wrongly = wrong_jobs = 0
    for story in (story for story in stories.values() if not story.job.cancelled):
        right = story.job.from_scratch(2)
        wrong_jobs += story.results != right
        for branch, results in story.results.items():
            kept = set(results) & (earlier - again)
            reused, wrongly = reused + len(kept), wrongly + len(kept - set(right[branch]))
    return {"reused": reused, "wrongly_reused": wrongly, "wrong_jobs": wrong_jobs}


def _stopping(stories: dict[str, Story], marks: list[Mark]) -> Figures:
    """Over the changes after which the old work did anything at all."""
    last: dict[str, float] = {}
    for mark in marks:
        if (story := stories[mark.place.job]).revoked(mark.place) and mark.at > story.asked:
            last[story.job.id] = max(mark.at - story.asked, last.get(story.job.id, 0))
    return {"stop": _median(list(last.values())), "stop_worst": max(last.values(), default=None)}


def _held(marks: list[Mark], pid: int, at: float) -> int:
    """Each design places work in its own way, so one fault need not hit as much of it."""
    return len({(m.place.job, m.place.branch) for m in marks if m.pid == pid and 0 <= at - m.at < _LATELY})


def _taken_over(marks: list[Mark], pid: int, at: float) -> float | None:
    """Until the last of the branches that the killed worker had was worked on elsewhere."""
    holders: dict[tuple[str, str], int] = {}
    resumed: dict[tuple[str, str], float] = {}
    for mark in sorted(marks, key=lambda mark: mark.at):
        branch = mark.place.job, mark.place.branch
        if mark.at < at or mark.pid == pid:
            holders[branch] = mark.pid
        elif holders.get(branch) == pid:
            resumed.setdefault(branch, mark.at - at)
    return max(resumed.values(), default=None)


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None
