"""Who takes part, and in what order. Each turn has fresh servers, and no other system is running."""

import importlib
import sys
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.peers.driver import Unobtainable
from benchmarks.peers.stage import Stage
from benchmarks.peers.trials import TRIALS, OutOfTime, Result, Sizes

# A peer's trial that takes longer than this, or runs out of time, is not repeated.
SLOW_SECONDS = 10


class Entrant(NamedTuple):
    name: str
    system: str
    variant: str
    trials: tuple[str, ...] = tuple(TRIALS)


ENTRANTS = [
    Entrant("Rescind", "rescind", "plain"),
    Entrant("Floor", "floor", "bare", ("effect", "stop", "rate", "crowd")),
    Entrant("Floor, shared messages", "floor", "shared", ("rate",)),
    Entrant("Rescind, sealed target", "rescind", "sealed", ("frozen",)),
    Entrant("Restate, defaults", "restate", "default"),
    Entrant("Restate, tuned", "restate", "tuned"),
    Entrant("Temporal, defaults", "temporal", "default"),
    Entrant("Temporal, tuned", "temporal", "tuned"),
    Entrant("Temporal, local activities", "temporal", "local", ("effect", "rate")),
    Entrant("DBOS, defaults", "dbos", "default"),
    Entrant("DBOS, tuned", "dbos", "tuned"),
    Entrant("Celery, defaults", "celery", "default"),
    Entrant("Celery, tuned to stop", "celery", "gevent", ("stop", "late", "frozen", "crowd")),
    Entrant("Celery, tuned for effects", "celery", "processes", ("effect", "rate")),
]


class Gap(NamedTuple):
    """Why a trial has no figure: it was `not run`, was `out of time`, or `failed`, in any round."""

    kind: str
    reason: str


@dataclass
class Record:
    """All that was seen of one entrant. The collections are by trial."""

    versions: str = ""
    settings: str = ""
    rounds: dict[str, list[Result]] = field(default_factory=dict)
    gaps: dict[str, Gap] = field(default_factory=dict)
    slow: set[str] = field(default_factory=set)


async def play(entrants: list[Entrant], sizes: Sizes) -> dict[str, Record]:
    records = {entrant.name: Record() for entrant in entrants}
    for number in range(1, sizes.rounds + 1):
        # To and fro, so that a drift in the machine favours nobody.
        for entrant in entrants if number % 2 else reversed(entrants):
            record = records[entrant.name]
            if trials := [trial for trial in entrant.trials if trial not in {*record.gaps, *record.slow}]:
                print(
                    f"round {number} of {sizes.rounds}: {entrant.name}", end="", file=sys.stderr, flush=True
                )
                began = time.monotonic()
                await _turn(entrant, trials, sizes, record)
                print(f" ({time.monotonic() - began:.0f} s)", file=sys.stderr)
    return records


async def _turn(entrant: Entrant, trials: list[str], sizes: Sizes, record: Record) -> None:
    async with Stage() as stage:
        try:
            module = importlib.import_module(f"benchmarks.peers.systems.{entrant.system}")
            driver = module.Driver(stage, entrant.variant)
            record.versions, record.settings = await driver.open(), driver.settings[entrant.variant]
        except (ImportError, Unobtainable) as error:
            record.gaps |= dict.fromkeys(trials, Gap("not run", str(error)))
            return
        except Exception as error:
            record.gaps |= dict.fromkeys(trials, Gap("failed", f"it did not start: {error!r}"))
            return
        for trial in trials:
            began = time.monotonic()
            try:
                result = await TRIALS[trial](driver, sizes)
            except OutOfTime as error:
                record.gaps[trial] = Gap("out of time", str(error))
            except Exception as error:
                # One fault must not cost the others' figures. The report and the exit status show it.
                record.gaps[trial] = Gap("failed", repr(error))
            else:
                record.rounds.setdefault(trial, []).append(result)
                if driver.peer and time.monotonic() - began > SLOW_SECONDS:
                    record.slow.add(trial)
