"""Finding the key of a tool call that has no business key: is it new, a retry or a replay?

The control plane decides. This process adds what the ledger cannot know, such as the calls under way. A
call's stem is the part of its key that follows from the tool's name and arguments.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from rescind._connection.connected import Call as Send
from rescind._effects.tool_effect import ToolCall, unbound
from rescind._run.state import RunState
from rescind.tools._declaration import Tool, declare
from rescind_fence import limits
from rescind_fence.model import call_keys
from rescind_fence.model.runs import Authority
from rescind_fence.model.tool_calls import FirstCall, Identified, IdentifyCall, numbered


@dataclass
class _IdenticalCalls:
    """The calls with one stem that are under way."""

    # One is identified at a time, so that each knows of the keys before it.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # By a mark of each call: its id, and its key once it has one.
    calls: dict[object, tuple[str, str]] = field(default_factory=dict)


class ReplayTracker(Struct):
    """Tells a replay from a reused id, for a loop that gives no positions.

    A loop replays before it does anything new. Once a new call has been answered, what was answered before
    that began is in the past, and the same id with the same arguments is another call.
    """

    # The HTTP API stores these between requests.
    _clock: int = 0
    _moved_on: int = 0
    _answered: dict[str, int] = {}

    def restart(self) -> None:
        self._moved_on = 0
        self._answered = {}

    def now(self) -> int:
        self._clock += 1
        return self._clock

    def may_replay(self, call: str) -> bool:
        return self._answered.get(call, 0) >= self._moved_on

    def answered(self, call: str, began: int, *, new: bool) -> None:
        if new and began > self._moved_on:
            self._moved_on = began
            self._answered = {known: at for known, at in self._answered.items() if at > began}
        self._answered[call] = self.now()

    def looked(self, began: int) -> None:
        """A read is not recorded, so it is taken to be new if the loop had got as far as new calls."""
        self.answered("", began, new=self._moved_on > 0)


class Unique(str):
    """A position that no other response has, so that a checkpoint can be resumed in any task or scope."""


class Identity:
    def __init__(self, name: str, call: ToolCall, call_id: str | None, position: str | None) -> None:
        self._name, self._call = name, call
        self.stem = call_keys.stem(name, call.identity)
        self._id = _digest(call_id) if call_id else ""
        self._written = limits.digest(self.stem, call.arguments.given_secrets)
        self._position = limits.digest(_digest(position), self._written) if position and call_id else ""
        self.new = False
        former = call.effect._spec.former_names if name == call.effect.name else ()
        self._former = [Identity(old, call, call_id, position) for old in former if old != name]

    @property
    def mark(self) -> str:
        return f"{self._id} {self._written}"

    @asynccontextmanager
    async def turn(self, state: RunState, scope: str, progress: ReplayTracker) -> AsyncIterator["Keying"]:
        """Until the block ends, no other call from this process is taken for a retry of this one."""
        table, where = state.session.identical_calls, (state.intent, self.stem)
        identical: _IdenticalCalls = table.setdefault(where, _IdenticalCalls())
        twin = any(id == self._id for id, _ in identical.calls.values())
        keying = Keying(self, identical, state, scope, progress.may_replay(self.mark) and not twin)
        identical.calls[self] = self._id, ""
        try:
            await identical.lock.acquire()
            try:
                state.require()
                yield keying
            finally:
                if not identical.calls[self][1]:
                    identical.lock.release()
        finally:
            del identical.calls[self]
            if not identical.calls:
                del table[where]

    async def find(
        self, send: Send, held: Authority, scope: str, awaited: tuple[str, ...], may_replay: bool
    ) -> Identified:
        """A call that is new under its tool's name may replay or retry one under a former name."""
        answers = []
        for identity in (self, *self._former):
            answers.append(await send(identity._request(held, scope, awaited, may_replay)))
            if not answers[-1].new:
                break
        found = answers[0 if answers[-1].new else -1]
        self.new |= found.first_use or not (may_replay or self._position)
        return found

    def _request(
        self, held: Authority, scope: str, awaited: tuple[str, ...], may_replay: bool
    ) -> IdentifyCall:
        return IdentifyCall(
            held,
            scope,
            self.stem,
            self._id,
            self._position,
            self._written,
            may_replay,
            awaited,
            self._call.secrets,
            self._spellings(),
        )

    def _spellings(self) -> tuple[str, ...]:
        stems = (call_keys.stem(self._name, spelling) for spelling in self._call.spellings)
        return tuple(stem for stem in dict.fromkeys(stems) if stem != self.stem)


@dataclass
class Keying:
    """A call's turn to find its key. Like calls wait until it has one, or has given up."""

    identity: Identity
    identical: _IdenticalCalls
    state: RunState
    scope: str
    may_replay: bool

    @property
    def first_key(self) -> str:
        """Its key if there has been no like call."""
        return numbered(self.identity.stem, self.state.authority, self.scope, 0)

    def guess(self) -> str | None:
        """Have its admission confirm the key, which saves a request. None if that is known not to work."""
        own = self.identity
        if own._former or self._awaited():
            return None
        key = self.first_key

        def confirm() -> None:
            own.new = True
            self._found(key)

        first = FirstCall(own._id, own._position, own._written, self.may_replay, own._spellings())
        own._call.guess = first, confirm
        return key

    async def find(self) -> Identified:
        send, held = self.state.session.caller.call, self.state.authority
        found = await self.identity.find(send, held, self.scope, self._awaited(), self.may_replay)
        self._found(found.key)
        return found

    def _awaited(self) -> tuple[str, ...]:
        return tuple(key for _, key in self.identical.calls.values() if key)

    def _found(self, key: str) -> None:
        self.identical.calls[self.identity] = self.identity._id, key
        self.identical.lock.release()


def stem(name: str, arguments: Mapping[str, Any]) -> str:
    """What the keys of all calls of a tool with these arguments start with."""
    return Identity(name, declare(name, Tool()).call(arguments, unbound), None, None).stem


def _digest(text: object) -> str:
    return limits.digest(text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text)
