"""The client's calls that look across every intent of the tenant."""

from datetime import datetime

from rescind._connection.connected import Connected
from rescind._values import choice
from rescind_fence.model.operation_search import SearchOperations
from rescind_fence.model.operations import FoundOperation, State
from rescind_fence.wire import Page


class SearchCalls(Connected):
    async def search_operations(
        self,
        *,
        effect: str | None = None,
        state: State | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        needs_person: bool = False,
        failed: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[FoundOperation]:
        """Search the operations of every intent, newest first.

        `needs_person` gives those that wait for someone to `resolve` them, and `failed` gives tool calls that
        ended in an error. With `effect`, a page may be short and still have a cursor.
        """
        wanted = None if state is None else choice(State, "state", state)
        request = SearchOperations(effect, wanted, since, until, limit, cursor, needs_person, failed)
        return await self._call(request)
