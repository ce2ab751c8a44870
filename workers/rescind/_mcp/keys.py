"""Which operation a write is. A repeat of one whose outcome the agent never had must be the same one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rescind._calls import new_id
from rescind._mcp.settings import Settings
from rescind._tool_keys import stem, stem_of
from rescind_fence.operations.model import Evidence, OperationEntry, State

IN_DOUBT = (State.IN_FLIGHT, State.AMBIGUOUS, State.NOT_FOUND, State.PARTIAL)


class Keys:
    """Not left to a `ToolGate`, whose memory ends with its run."""

    def __init__(self, settings: Settings, ledger: Callable[[], Awaitable[list[OperationEntry]]]) -> None:
        self._settings, self._ledger = settings, ledger
        # Keys by their stems. None until the ledger has been read.
        self._unanswered: dict[str, str] | None = None
        self._recalling = asyncio.Lock()

    async def of(self, name: str, arguments: dict[str, Any]) -> str:
        if name in self._settings.keys:
            return self._settings.business_key(name, arguments)
        async with self._recalling:
            if self._unanswered is None:
                latest = {stem_of(op.key): op for op in await self._ledger()}
                self._unanswered = {call: op.key for call, op in latest.items() if _never_answered(op)}
        call = stem(name, arguments)
        return self._unanswered.setdefault(call, f"{call}:{new_id()[:12]}")

    def answered(self, key: str) -> None:
        """From now on, the same call is a new operation."""
        if self._unanswered and self._unanswered.get(stem_of(key)) == key:
            del self._unanswered[stem_of(key)]


def _never_answered(op: OperationEntry) -> bool:
    """What a person had to settle was "unknown" when the agent last heard of it."""
    return op.state in IN_DOUBT or (op.state is State.COMMITTED and op.evidence is not Evidence.REPORTED)
