"""The client's calls that look across every intent of the tenant."""

from datetime import datetime
from enum import Enum
from pathlib import PurePath

import msgspec
from msgspec.structs import replace

from rescind._connection.connected import Connected
from rescind._values import choice
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.operation_search import SearchOperations, SearchPage
from rescind_fence.model.operations import State


class SearchCalls(Connected):
    async def search_operations(
        self,
        *,
        value: object = None,
        argument: str | None = None,
        group: str | None = None,
        effect: str | None = None,
        state: State | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        needs_person: bool = False,
        failed: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> SearchPage:
        """Search the operations of every intent, or of a `group`, newest first.

        `value` gives those with an argument that equals it, at any depth, and `argument` names that argument.
        It may be text, a number, a UUID, a date or the like, and 881 finds both the number and the text.
        `needs_person` gives those that wait for someone to `resolve` them, and `failed` gives tool calls that
        ended in an error.

        It goes on until it has `limit` operations or has looked through them all. The answer's `unsearched`
        says what it could not look into, such as archived and erased intents.
        """
        wanted = None if state is None else choice(State, "state", state)
        filters = needs_person, failed, group, None if value is None else _as_text(value), argument
        request = SearchOperations(effect, wanted, since, until, limit, cursor, *filters)
        found = await self._search(request)
        while found.cursor and len(found) < limit:
            page = await self._search(replace(request, limit=limit - len(found), cursor=found.cursor))
            found = found + page
        return found

    async def _search(self, request: SearchOperations) -> SearchPage:
        page = await self._call(request)
        if page.searched is None and (request.group or request.value):
            # It has ignored them, and its answer is every operation.
            raise Unavailable("a replica of the control plane is too old to search by group or by value")
        return page


def _as_text(value: object) -> str:
    """As it is written in stored arguments."""
    value = value.value if isinstance(value, Enum) else value
    try:
        stored = str(value) if isinstance(value, PurePath) else msgspec.to_builtins(value)
        if isinstance(stored, str):
            return stored
        if isinstance(stored, int | float) and (text := msgspec.json.encode(stored).decode()) != "null":
            return text
    except (TypeError, ValueError):
        pass
    raise Invalid(f"search for one text, finite number, date or id, not this {type(value).__name__}")
