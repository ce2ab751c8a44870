"""The client's calls that undo operations, or settle them on a person's word, singly or in bulk."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from rescind import _values
from rescind._client import bulk
from rescind._connection.connected import Connected
from rescind._shared.backoff import backoff
from rescind._values import sequence
from rescind_fence import limits
from rescind_fence.errors import Invalid, RescindError, Unavailable
from rescind_fence.model import undo as model
from rescind_fence.model.operations import ATTESTABLE, FoundOperation, OperationEntry, Resolve, State
from rescind_fence.model.undo import Remedy, Undo, UndoEntry, UndoReport

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_AT_ONCE = 16


class UndoCalls(Connected):
    async def undo(
        self,
        id: str,
        *,
        scope: str = "",
        keys: Sequence[str] | None = None,
        effect: str | None = None,
        reason: str = "",
        wait: float = 30,
        dry_run: bool = False,
        as_of: int | None = None,
    ) -> UndoReport:
        """Have the intent's operations compensated, latest first, and wait up to `wait` seconds for that.

        `scope`, `keys` and `effect` narrow it, and `dry_run` only reports what could be undone. The undo goes
        on if the caller leaves. Repeating it undoes nothing twice, and retries what certainly failed.
        Pass a dry run's `as_of` to leave alone whatever was admitted after that dry run.
        """
        limits.seconds("wait", wait)
        limits.between("as_of", as_of, 1, 2**47)
        request = Undo(id, scope, None if keys is None else sequence("keys", keys), effect, reason, dry_run)
        request = replace(request, before=as_of and as_of + 1)
        return await self._follow(request, await self._undo(request), time.monotonic() + wait * (not dry_run))

    async def undo_many(
        self,
        ids: Iterable[str],
        *,
        effect: str | None = None,
        reason: str = "",
        wait: float = 30,
        dry_run: bool = False,
    ) -> dict[str, UndoReport | RescindError]:
        """Call `undo` for each intent. One that fails has its error in the result, and the rest go on."""
        limits.seconds("wait", wait)
        Undo("any", effect=effect, reason=reason).check()
        asked = await self._each(
            sequence("ids", ids), lambda id: self._undo(Undo(id, "", None, effect, reason, dry_run))
        )
        give_up = time.monotonic() + wait * (not dry_run)
        begun = {id: report for id, report in asked.items() if isinstance(report, UndoReport)}
        return asked | await self._each(
            begun, lambda id: self._follow(Undo(id, effect=effect), begun[id], give_up)
        )

    async def resolve(
        self,
        id: str,
        key: str,
        state: State | str,
        *,
        reason: str,
        result: Any = None,
        attempt: int | None = None,
    ) -> OperationEntry:
        """Record how an operation ended, once you have looked at its target yourself.

        `state` is `committed`, `not_committed`, `partial` or `compensated`. `result` is what a repeat of the
        call will return; `Conflict` is raised if it is already committed with another. `attempt` is the
        number of the attempt that you looked into.
        """
        given = _values.plain("the result", result)
        return await self._call(Resolve(id, key, attested(state), reason, given, attempt))

    async def resolve_many(
        self, operations: Iterable[FoundOperation | tuple[str, str]], state: State | str, *, reason: str
    ) -> dict[tuple[str, str], OperationEntry | RescindError]:
        """Call `resolve` for each (intent, key) pair, or for each operation that a search found.

        One that fails has its error in the result, and the rest go on.
        """
        blank = Resolve("any", "any", attested(state), reason)
        blank.check()
        attempts: dict[tuple[str, str], int | None] = {}
        for each in sequence("operations", operations):
            if isinstance(each, FoundOperation):
                attempts[each.intent, each.key] = each.attempt
            elif isinstance(each, tuple | list) and len(each) == 2:
                attempts[each[0], each[1]] = None
            else:
                raise Invalid(
                    f"resolve_many takes (intent, key) pairs or found operations, not {type(each).__name__}"
                )
        return await self._each(
            attempts, lambda op: self._call(replace(blank, intent=op[0], key=op[1], attempt=attempts[op]))
        )

    async def _each(self, items: Iterable[K], work: Callable[[K], Awaitable[T]]) -> dict[K, T | RescindError]:
        order = list(items)
        done = await bulk.each(self, order, work, _AT_ONCE)
        untried = Unavailable("it was not tried, since another got no answer; nothing was changed")
        return {item: done.get(item, untried) for item in order}

    async def _undo(self, request: Undo) -> UndoReport:
        entries: list[UndoEntry] = []
        as_of = 0
        while True:
            page = await self._call(request)
            entries += page.entries
            as_of = max(as_of, page.as_of)
            if page.before is None:
                return model.report(request.intent, entries, page, as_of)
            request = replace(request, before=page.before)

    async def _follow(self, request: Undo, report: UndoReport, give_up: float) -> UndoReport:
        pauses = backoff()
        while _under_way(report) and (left := give_up - time.monotonic()) > 0:
            await asyncio.sleep(min(next(pauses), left))
            # It has been asked for, and the report in hand is true, so an outage is no reason to fail.
            with suppress(Unavailable):
                report = await self._undo(replace(request, dry_run=True))
        return report


def attested(state: State | str) -> State:
    if state not in ATTESTABLE:
        raise Invalid(f"resolve to committed, not_committed, partial or compensated, not {state!r}")
    return State(state)


def _under_way(report: UndoReport) -> bool:
    return any(op.by and op.remedy in (Remedy.PENDING, Remedy.UNSETTLED) for op in report.operations)
