"""What a probe, a seal and `idempotent=True` promise, each with a script that tries to break it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from rescind._effects.effect import Call, Effect
from rescind.testing._trial import Trial, resolved
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Absent, Committed, Finding, Pending, Unknown

ANSWERS = "a probe or seal answers while the target is healthy"
FINDS = "what landed is found Committed"
INVENTS_NOTHING = "what did not land is never called Committed"
DENIES_NOTHING = "an attempt that raises NotCommitted has not landed"
ONLY_LOOKS = "a probe changes nothing"
ONLY_SEALS = "a seal neither performs nor undoes the operation"
ONE_KEY = "a seal touches no other key"
SHUTS_OUT = "a seal shuts out its attempt and every earlier one"
LEAVES_OPEN = "a seal leaves later attempts open"
NEVER_LOWERS = "a seal never lowers another"
REPEATS = "a seal can be repeated"
ATOMIC = "a seal and the effect cannot both win"
CLAIMS_NOTHING = "a sealed attempt does not claim its retry's commit"
ONCE = "an idempotent effect lands once"

_Step = Callable[[], Awaitable[Finding]]


class BrokenPromise(AssertionError):
    """`check_effect` found a way for a receipt to be untrue. The message lists the steps that led there."""

    __module__ = "rescind.testing"


class ConformanceCheck:
    def __init__(
        self, effect: Effect[..., Any], fresh: Callable[[], Any], count: Callable[..., Any], races: int
    ) -> None:
        self._effect, self._fresh, self._count, self._races = effect, fresh, count, races
        self._intent = f"check-{secrets.token_hex(8)}"
        self._ways = [way for way in ("probe", "seal") if way in effect._hooks]
        # Those of the script under way.
        self._trials: list[Trial] = []

    async def run(self) -> None:
        """Each script relies on the promises before it, so the one that is named is the cause."""
        probe, seal = "probe" in self._ways, "seal" in self._ways
        scripts = [
            (True, self._landed),
            (probe, self._probe_only_looks),
            (seal, self._seal_keeps_to_its_key),
            (True, self._finds_what_landed),
            (True, self._invents_nothing),
            (seal, self._seal_shuts_out),
            (seal, self._seal_leaves_open),
            (seal, self._seal_never_lowers),
            (seal, self._seal_repeats),
            (seal, self._seal_is_atomic),
            (self._effect._spec.idempotent, self._lands_once),
            (seal, self._sealed_attempt_claims_nothing),
        ]
        for applies, script in scripts:
            if applies:
                self._trials.clear()
                await script()

    async def _probe_only_looks(self) -> None:
        trial = await self._trial()
        await trial.look("probe", 1)
        await self._counts(trial, 0, ONLY_LOOKS)
        await self._lands(trial, 1, ONLY_LOOKS)
        before = await trial.look("probe", 1)
        await self._counts(trial, 1, ONLY_LOOKS)
        if isinstance(before, Committed):
            await self._says(trial, "probe", 1, Committed, ONLY_LOOKS)

    async def _seal_keeps_to_its_key(self) -> None:
        sealed, other = await self._trial(), await self._trial()
        await sealed.look("seal", 1)
        await self._counts(sealed, 0, ONLY_SEALS)
        await self._lands(other, 1, ONE_KEY)
        await sealed.look("seal", 2)
        await self._counts(other, 1, ONE_KEY)

    async def _finds_what_landed(self) -> None:
        for way in self._ways:
            # The question may be about a retry, when it was the attempt before that landed.
            for number in (1, 2):
                trial = await self._landed()
                await self._says(trial, way, number, Committed, FINDS)
                await self._counts(trial, 1, ONLY_SEALS if way == "seal" else ONLY_LOOKS)

    async def _invents_nothing(self) -> None:
        trial = await self._trial()
        for way in self._ways:
            await self._says(trial, way, 1, Absent, INVENTS_NOTHING)
        if len(self._ways) == 2:
            # The seal's own record is easily taken for the operation's.
            await self._says(trial, "probe", 1, Absent, INVENTS_NOTHING)

    async def _seal_shuts_out(self) -> None:
        for sealed, late in ((1, 1), (2, 2), (2, 1)):
            await self._stays_out(await self._sealed(sealed), late, SHUTS_OUT)

    async def _seal_leaves_open(self) -> None:
        trial = await self._sealed(1)
        await self._lands(trial, 2, LEAVES_OPEN)
        await trial.attempt(1)
        await self._counts(trial, 1, SHUTS_OUT)
        for way in self._ways:
            await self._says(trial, way, 2, Committed, FINDS)

    async def _seal_never_lowers(self) -> None:
        for first, second, promise in ((3, 1, NEVER_LOWERS), (1, 3, SHUTS_OUT)):
            trial = await self._sealed(first)
            await self._says(trial, "seal", second, Absent, REPEATS)
            for late in (3, 2):
                await self._stays_out(trial, late, promise)

    async def _seal_repeats(self) -> None:
        trial = await self._sealed(1)
        await self._says(trial, "seal", 1, Absent, REPEATS)
        await self._stays_out(trial, 1, REPEATS)
        await self._lands(trial, 2, REPEATS)
        for _ in range(2):
            await self._says(trial, "seal", 2, Committed, REPEATS)

    async def _seal_is_atomic(self) -> None:
        effect_takes = await _timed((await self._trial()).attempt(1))
        seal_takes = await _timed((await self._trial()).look("seal", 1))
        for race in range(self._races):
            # From a seal that ends as the effect begins, to one that begins as the effect ends.
            lead = (effect_takes + seal_takes) * (race + 0.5) / self._races - seal_takes
            self._trials.clear()
            trial = await self._trial()
            reported, found = await _together(partial(trial.attempt, 1), partial(trial.look, "seal", 1), lead)
            if isinstance(found, Unknown):
                # A target need not answer while the effect is under way, however long that takes.
                found = await trial.look("seal", 1)
            self._require(not isinstance(found, Pending | Unknown), ANSWERS)
            await self._counts(trial, int(isinstance(found, Committed)), ATOMIC)
            self._require(isinstance(found, Committed) or not isinstance(reported, Committed), ATOMIC)
            self._require(isinstance(found, Absent) or not isinstance(reported, Absent), DENIES_NOTHING)

    async def _lands_once(self) -> None:
        trial = await self._landed()
        await trial.attempt(2)
        await self._counts(trial, 1, ONCE)
        for _ in range(self._races):
            self._trials.clear()
            trial = await self._trial()
            reports = await _together(partial(trial.attempt, 1), partial(trial.attempt, 2), 0)
            # A busy target may turn both away.
            fewest = int(any(isinstance(report, Committed) for report in reports))
            self._require(fewest <= await trial.landings(expecting=1) <= 1, ONCE)

    async def _sealed_attempt_claims_nothing(self) -> None:
        """Its report would overturn a receipt that was true."""
        trial = await self._sealed(1)
        await self._lands(trial, 2, LEAVES_OPEN)
        self._require(not isinstance(await trial.attempt(1), Committed), CLAIMS_NOTHING)

    async def _trial(self) -> Trial:
        call = await resolved(self._fresh())
        if not isinstance(call, Call) or call.effect is not self._effect:
            raise Invalid(f"fresh must return a call of the effect {self._effect.name!r}, not {call!r}")
        trial = Trial(call, self._intent, self._count)
        if found := await trial.count():
            raise Invalid(
                f"count gave {found} for a call that was never made: "
                "fresh must give new arguments each time, and count must count those alone"
            )
        self._trials.append(trial)
        return trial

    async def _landed(self) -> Trial:
        trial = await self._trial()
        reported = await trial.attempt(1)
        if await trial.landings(expecting=1) != 1:
            raise Invalid(
                f"a fresh call must land, and be counted once\n{self._transcript()}"
            ) from trial.error
        self._require(not isinstance(reported, Absent), DENIES_NOTHING)
        return trial

    async def _sealed(self, number: int) -> Trial:
        trial = await self._trial()
        await self._says(trial, "seal", number, Absent, INVENTS_NOTHING)
        return trial

    async def _lands(self, trial: Trial, number: int, promise: str) -> None:
        reported = await trial.attempt(number)
        await self._counts(trial, 1, promise)
        self._require(not isinstance(reported, Absent), DENIES_NOTHING)

    async def _stays_out(self, trial: Trial, number: int, promise: str) -> None:
        reported = await trial.attempt(number)
        if isinstance(reported, Pending):
            await self._says(trial, "seal", number, Absent, promise)
        await self._counts(trial, 0, promise)
        # An effect that swallows the target's refusal would be recorded as committed.
        self._require(not isinstance(reported, Committed), INVENTS_NOTHING)

    async def _says(self, trial: Trial, way: str, number: int, kind: type[Finding], promise: str) -> None:
        finding = await trial.look(way, number)
        self._require(not isinstance(finding, Pending | Unknown), ANSWERS)
        self._require(isinstance(finding, kind), promise)

    async def _counts(self, trial: Trial, expected: int, promise: str) -> None:
        self._require(await trial.landings(expecting=expected) == expected, promise)

    def _require(self, kept: bool, promise: str) -> None:
        if not kept:
            cause = self._trials[-1].error if promise == ANSWERS else None
            raise BrokenPromise(
                f"{self._effect.name!r} broke the promise that {promise}\n{self._transcript()}"
            ) from cause

    def _transcript(self) -> str:
        return "\n".join("\n  ".join(trial.steps) for trial in self._trials)


async def _timed(work: Awaitable[object]) -> float:
    started = time.monotonic()
    await work
    return time.monotonic() - started


async def _together(first: _Step, second: _Step, lead: float) -> list[Finding]:
    """`first` starts `lead` seconds before `second`. Neither is left running if the other fails."""

    async def after(seconds: float, step: _Step) -> Finding:
        await asyncio.sleep(seconds)
        return await step()

    ended = await asyncio.gather(after(-lead, first), after(lead, second), return_exceptions=True)
    for each in ended:
        if isinstance(each, BaseException):
            raise each
    return [each for each in ended if not isinstance(each, BaseException)]
