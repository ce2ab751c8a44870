"""One operation tried straight at its target, with no gate: attempted, looked for and counted."""

import asyncio
import inspect
import secrets
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from rescind import _values
from rescind._effects.dependencies import state_ref
from rescind._effects.effect import Call, Operation
from rescind._effects.invoke import describe, invoke
from rescind._errors import NotCommitted
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import StateRef
from rescind_fence.model.findings import Absent, Committed, Finding, Pending, Unknown

_POLL_SECONDS = 0.02
# A target may be busy for a moment, and the reconciler would ask again too.
_TRIES = 5


class Trial:
    def __init__(self, call: Call[Any], intent: str, count: Callable[..., Any]) -> None:
        self._call, self._effect, self._count = call, call.effect, count
        named, bound = self._effect._key, call.bound
        key = named(*bound.args, **bound.kwargs) if named else f"check-{secrets.token_hex(8)}"
        self._operation = Operation(intent, key, 1, 1, 1, "", secrets.token_hex(16))
        # A probe or seal gets the arguments back from the ledger, and not the caller's own objects.
        self._stored = call.arguments.encoded
        self._states: dict[int, str] = {}
        self._handles: dict[int, Any] = {}
        # What has been done, for the message of a failure; and the last exception on the way.
        arguments = ", ".join(map(repr, bound.arguments.values()))
        self.steps = [f"{self._effect.name}({arguments}), with the key {key!r}:"]
        self.error: Exception | None = None

    async def attempt(self, number: int) -> Finding:
        """What it would have reported: `Absent` for `NotCommitted`, `Unknown` for any other exception."""
        await self._read_state(number)
        finding: Finding
        try:
            async with asyncio.timeout(self._effect._spec.timeout):
                value = await invoke(self._effect._function, self._op(number), self._call.bound)
        except Exception as error:
            self.error = error
            finding = Absent() if isinstance(error, NotCommitted) else Unknown(describe(error))
            self.steps.append(f"attempt {number} raised {describe(error)}")
        else:
            finding = value if isinstance(value, Finding) else Committed(value)
            if isinstance(finding, Absent):  # The SDK does not believe it either.
                finding = Unknown("it returned Absent")
            self.steps.append(f"attempt {number} returned {value!r}")
        if isinstance(finding, Pending):
            self._handles[number] = finding.handle
        return finding

    async def look(self, way: str, number: int) -> Finding:
        """Ask the probe or the seal, and again while it cannot yet say."""
        await self._read_state(number)
        give_up, tries = time.monotonic() + self._patience, _TRIES
        while True:
            finding = await self._ask(way, number)
            if isinstance(finding, Pending) and finding.handle is not None:
                self._handles[number] = finding.handle
            tries -= isinstance(finding, Unknown)
            if not isinstance(finding, Pending | Unknown) or not tries or time.monotonic() >= give_up:
                self.steps.append(f"the {way} of attempt {number} said {finding!r}")
                return finding
            await asyncio.sleep(_POLL_SECONDS)

    async def count(self) -> int:
        bound = self._call.bound
        found = await resolved(self._count(self._operation, *bound.args, **bound.kwargs))
        if not isinstance(found, int):
            raise Invalid(f"count must return how many times the call landed, not {type(found).__name__}")
        return found

    async def landings(self, *, expecting: int) -> int:
        """The count once it is past doubt: a landing is waited for, and a wrong one is given time to show."""
        spec = self._effect._spec
        started = time.monotonic()
        while (found := await self.count()) <= expecting:
            wait = self._patience if found < expecting and self._handles else spec.settles_within
            if time.monotonic() - started >= wait:
                break
            await asyncio.sleep(_POLL_SECONDS)
        self.steps.append(f"the count was {found}")
        return found

    @property
    def _patience(self) -> float:
        return self._effect._spec.timeout + self._effect._spec.settles_within

    def _op(self, number: int) -> Operation:
        return replace(self._operation, attempt=number, state=self._states.get(number))

    async def _ask(self, way: str, number: int) -> Finding:
        operation = replace(self._op(number), handle=self._handles.get(number))
        try:
            async with asyncio.timeout(self._effect._spec.timeout):
                hook = self._effect._hooks[way]
                bound = _values.Hook(hook, f"the {way}", self._effect._parameters).bind(self._stored)
                finding = await invoke(hook, operation, bound)
        except Exception as error:
            self.error = error
            return Unknown(f"it raised {describe(error)}")
        if not isinstance(finding, Finding):
            return Unknown(f"it returned {type(finding).__name__}, not a rescind.Finding")
        return finding

    async def _read_state(self, number: int) -> None:
        """Once for each attempt, as its admission would."""
        if (reader := self._effect._reader) and number not in self._states:
            async with asyncio.timeout(self._effect._spec.timeout):
                found = await invoke(
                    reader, replace(self._operation, attempt=0, idempotency_key=""), self._call.bound
                )
            reference = found.reference if isinstance(found, StateRef) else found
            self._states.setdefault(number, state_ref(self._operation.key, reference).reference)


async def resolved(value: Any) -> Any:
    """The result of a function that may be async."""
    return await value if inspect.isawaitable(value) and not isinstance(value, Call) else value
