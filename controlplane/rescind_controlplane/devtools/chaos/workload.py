"""What the owner and the workers set out to do. All of it follows from the seed."""

import os
import random
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

OWNER_LANES, WORKER_LANES = 30, 12
# The owner's first lanes have plain intents, and the rest have conversations.
_RUN_LANES = 22
# So many of a worker's lanes only take turns, which long runs would otherwise crowd out under load.
TURN_LANES = 2
SCOPES = ("", "a", "a/x", "b")
# Of each intent, at a load of 1. Few enough that workers meet on one, and enough that some receipts have a
# second page.
KEYS = 60
EFFECT_SECONDS = 0.5
# The longest that a write is on its way to the target. It is past the time when a probe gives up.
LATEST_WRITE = 2.5
LEASE_SECONDS = 3
CALL_SECONDS = 4
# Longer than a call, so that a cancel which is resent does not find its own intent archived.
RETAIN_SECONDS = 6
# Within the run's folder.
ARCHIVE = "archive"

_EPISODES = {
    ("amend",): 30,
    ("supersede",): 5,
    ("pause", "resume"): 30,
    ("cancel", "reopen"): 25,
    ("cancel_group", "reopen"): 3,
    ("look",): 15,
}
_CHAT_EPISODES = {("stop_turn",): 70, ("pause", "resume"): 10, ("look",): 20}
_MODES = {"lands": 920, "slow": 30, "declined": 20, "reply lost": 15, "request lost": 5, "late": 10}
_TOOL_MODES = {"lands": 60, "fails": 15, "fails half way": 15, "late": 10}
# Their intents get tool calls. Few, since a failed call keeps a receipt from being certain, and a late one
# holds back the rest until a person has looked.
TOOL_LANES = range(0, _RUN_LANES, 6)
TOOL = "book"
# The workers' turns create these. Their slow calls are there to be interrupted.
CHAT_LANES = range(_RUN_LANES, OWNER_LANES)
_CHAT_MODES = {"lands": 62, "slow": 22, "fails": 7, "fails half way": 7, "late": 2}
_WHEN_BUSY = {"interrupt": 6, "enqueue": 2, "reject": 2}


class ProcessConfig(Struct, frozen=True):
    """What a process is told when it starts."""

    seed: int
    name: str
    folder: str
    target: int
    # The operation keys that are this worker's to try first. Others reach them only by chance.
    keys: list[int]
    load: int


class Step(NamedTuple):
    after: float
    kind: str
    scope: str = ""


class Try(NamedTuple):
    # The key to try. If `fresh`, one that this worker has not used is taken instead.
    key: int
    fresh: bool
    # Beneath the run's own scope.
    within: str
    mode: str
    delay: float


class Job(NamedTuple):
    lane: int
    scope: str
    # Each is a pause, and then tries made side by side.
    bursts: list[tuple[float, list[Try]]]
    # For a turn: what it does if another is under way, and how long it waits for its briefing.
    when_busy: str = ""
    wait: float = 0


def seeded(seed: int, *names: object) -> random.Random:
    return random.Random(repr((seed, *names)))


def script(seed: int, intent: str, load: int = 1, *, chat: bool = False) -> list[Step]:
    """An intent's life after its creation."""
    rng, steps, episodes = seeded(seed, intent), list[Step](), _CHAT_EPISODES if chat else _EPISODES
    # Under load, a run gets time for many operations before it is stopped.
    pause = partial(rng.uniform, 0.2 * load**0.5, 1.2 * load**0.5)
    for first, *rest in rng.choices(list(episodes), list(episodes.values()), k=rng.randint(1, 4)):
        scope = "" if chat or first == "cancel_group" or rng.random() < 0.4 else rng.choice(SCOPES[1:])
        steps.append(Step(pause(), first, scope))
        steps += (Step(rng.uniform(0, 0.15), kind, scope) for kind in rest)
    # Some are left running, since a loss treats what has ended differently.
    ending = [Step(pause(), "cancel")] if rng.random() < 0.9 else []
    return [*steps, *ending, Step(0.1, "look")]


def job(rng: random.Random) -> Job:
    lane, scope = rng.randrange(_RUN_LANES), rng.choice(SCOPES)
    modes = _TOOL_MODES if lane in TOOL_LANES else _MODES
    bursts = [
        (rng.uniform(0, 0.1), [_try(rng, scope, modes) for _ in range(rng.randint(1, 10))])
        for _ in range(rng.randint(2, 5))
    ]
    return Job(lane, scope, bursts)


def sequel(rng: random.Random, key: int) -> Try:
    """Under load, the try that follows one which committed `key`. It is in the run's own scope.

    One in ten is drawn like any other, so about as many go wrong in a second as at a load of 1.
    """
    if rng.random() < 0.9:
        return Try(key, True, "", "lands", 0)
    # The keys beside it are those that the other workers are reaching.
    return _try(rng, "", _MODES)._replace(key=max(key + rng.randint(-5, 5), 0), within="")


def turn(rng: random.Random) -> Job:
    [when_busy] = rng.choices(list(_WHEN_BUSY), list(_WHEN_BUSY.values()))
    bursts = [
        (rng.uniform(0, 0.05), [_try(rng, "", _CHAT_MODES) for _ in range(rng.randint(1, 3))])
        for _ in range(rng.randint(1, 3))
    ]
    return Job(rng.choice(CHAT_LANES), "", bursts, when_busy, rng.choice((0, 0.2, 1)))


def _try(rng: random.Random, scope: str, modes: dict[str, int]) -> Try:
    [mode] = rng.choices(list(modes), list(modes.values()))
    delay = {"slow": rng.uniform(0.05, 0.4), "late": rng.uniform(EFFECT_SECONDS, LATEST_WRITE)}.get(mode, 0)
    return Try(rng.randrange(KEYS), rng.random() < 0.9, "" if scope else rng.choice(SCOPES), mode, delay)


class Board:
    """Where the owner posts each lane's intent and version. No fault touches it."""

    _WIDTH = 32

    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / "board", os.O_RDWR | os.O_CREAT, 0o600)

    def post(self, lane: int, intent: str, version: int) -> None:
        os.pwrite(self._file, f"{intent} {version}".ljust(self._WIDTH).encode(), lane * self._WIDTH)

    def read(self, lane: int) -> tuple[str, int] | None:
        words = os.pread(self._file, self._WIDTH, lane * self._WIDTH).strip(b"\0").decode().split()
        return (words[0], int(words[1])) if len(words) == 2 else None
