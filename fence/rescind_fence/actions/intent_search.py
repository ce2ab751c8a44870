"""Filtering listed intents by text and group, in two passes: many at a time, and then those that are left."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from rescind_fence import limits
from rescind_fence.actions import paging
from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged
from rescind_fence.model.intent_reads import ListIntents
from rescind_fence.model.intents import Version
from rescind_fence.records import intents as records
from rescind_fence.records.intent_search import Searched, searched
from rescind_fence.store.store import Store
from rescind_fence.transactions import PartitionKeys, index
from rescind_fence.transactions.codec import Unreadable

# One read of the first pass takes so many heads, for as long as they average no more than this size.
_AT_ONCE = 128
_HEAD_BYTES = 2 * limits.KIB


class Search:
    def __init__(self, store: Store, tenant: str, request: ListIntents) -> None:
        self._store, self._tenant, self._request = store, tenant, request
        self._words = (request.text or "").casefold().split()

    async def without_misfits(self, listed: Sequence[Sequence[str]]) -> list[str]:
        """The first pass, over each partition's entries. It leaves in what is too large or is damaged."""
        reads = [
            self._sift(partition, entries[start : start + _AT_ONCE])
            for partition, entries in zip(self._store.partitions, listed, strict=True)
            for start in range(0, len(entries), _AT_ONCE)
        ]
        # The fair queue spreads these over round trips, so Redis reads some while others are filtered.
        return list(chain(*await asyncio.gather(*reads)))

    async def fitting(self, entries: Sequence[str]) -> tuple[list[str], str | None]:
        """The second pass: the entries that fit or are damaged, and the last one read if that was not all."""
        store, found = self._store, list[str]()

        async def load(some: Sequence[str]) -> list[records.Head | Damaged | None]:
            intents = [store.intent(self._tenant, index.name_in(entry)) for entry in some]
            heads = await read_each(store, [(keys, records.head(keys)) for keys in intents])
            for entry, keys, head in zip(some, intents, heads, strict=True):
                if isinstance(head, Damaged) or (head and self._fits(keys.id, head.current)):
                    found.append(entry)
            return heads

        def fills_page() -> bool:
            return not self._request.status and len(found) > self._request.limit

        read = len(await paging.leading_in_batches(entries, load, fills_page))
        return found, entries[read - 1] if read < len(entries) else None

    async def _sift(self, partition: PartitionKeys, entries: Sequence[str]) -> Sequence[str]:
        ids = list(map(index.name_in, entries))
        query = searched(partition, self._tenant, ids, _HEAD_BYTES * len(ids))
        with suppress(Unreadable):
            found = await self._store.read(partition, query)
            read = zip(entries, ids, found, strict=False)
            return [entry for entry, id, it in read if it and self._fits(id, it)] + [*entries[len(found) :]]
        return entries

    def _fits(self, id: str, version: Version | Searched) -> bool:
        text, group = "\n".join((id, version.objective, *version.groups)).casefold(), self._request.group
        return all(map(text.__contains__, self._words)) and (group is None or group in version.groups)
