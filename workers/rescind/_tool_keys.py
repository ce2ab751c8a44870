"""Keys for tools that have no business key.

A replayed call has the key that it had before. So does a retry, under a new call id, of a call whose outcome
the model has not been given. Both must hold after a restart, so neither rests on memory alone.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rescind import _values
from rescind._calls import new_id
from rescind._connected import read_history
from rescind._run import Run
from rescind_fence import limits
from rescind_fence.history.model import EventKind
from rescind_fence.operations.model import State

_NEWS = (EventKind.REPORTED, EventKind.EXAMINED, EventKind.RESOLVED)


def stem(name: str, arguments: Mapping[str, Any]) -> str:
    """What the keys of all calls of a tool with these arguments start with. A last part tells them apart."""
    return f"{name[:120]}:{limits.digest(arguments)[:20]}"


def stem_of(key: str) -> str:
    return key.rpartition(":")[0]


class ToolKeys:
    def __init__(self, run: Run) -> None:
        self._run, self._recalled = run, False
        # The key that each call has been given, by the one that its own id makes.
        self._given: dict[str, str] = {}
        # Those of them that are another call's, until that is stored.
        self._unsaved: set[str] = set()
        # For each stem that was ever called, the keys whose outcome the model has not had.
        self._unanswered = defaultdict[str, list[str]](list)

    async def choose(self, name: str, arguments: Mapping[str, Any], call_id: str | None) -> str:
        self._run._holder.require()
        if not self._recalled:
            await self._recall()
        same = stem(name, _values.plain("the arguments", arguments))
        own = f"{same}:{limits.digest(call_id or new_id())[:12]}"
        label = f"retry {limits.digest(own)[:24]}"
        unsure = call_id and own not in self._given and same in self._unanswered
        if unsure and (kept := await self._run.restore(label)):
            self._given[own] = kept.value
        waiting = self._unanswered[same]
        if waiting and own not in self._given:
            # In turn, so that retries made together meet one operation each.
            waiting.append(waiting.pop(0))
            self._given[own] = waiting[-1]
            self._unsaved.add(own)
        key = self._given.setdefault(own, own)
        if call_id and own in self._unsaved:
            await self._run.checkpoint(key, label)
        self._unsaved.discard(own)
        return key

    def note(self, key: str, *, answered: bool) -> None:
        waiting = self._unanswered[stem_of(key)]
        if answered and key in waiting:
            waiting.remove(key)
        elif not answered and key not in waiting:
            waiting.append(key)

    async def _recall(self) -> None:
        """From the history, since the ledger does not show that what is settled now was once unknown."""
        holder = self._run._holder
        events = await read_history(holder.ask, holder.intent)
        if self._recalled:
            return
        self._recalled, awaited = True, set()
        for event in events:
            key = event.details.get("key", "")
            if event.kind == EventKind.ADMITTED:
                self._given[key] = key
                self.note(key, answered=False)
                awaited.add(key)
            elif event.kind == EventKind.REPLAYED:
                self.note(key, answered=True)
            elif event.kind in _NEWS and key in awaited:
                # Only the first word on an attempt goes back to its caller.
                awaited.remove(key)
                ended = event.details["state"] in (State.COMMITTED, State.NOT_COMMITTED)
                self.note(key, answered=ended and event.kind == EventKind.REPORTED)
