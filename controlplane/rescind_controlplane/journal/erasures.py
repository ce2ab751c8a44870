"""The list of erasures in NATS. Nothing in it expires, so it outlasts the journal and every backup.

The stream is made for the first erasure, so an account that has no room for it can do all else.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from nats.js import api
from nats.js.errors import NotFoundError

from rescind._shared.nats_connection import NatsConnection
from rescind_controlplane.journal import jetstream
from rescind_fence import limits
from rescind_fence.actions import erasure as actions
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.records import erasure as records
from rescind_fence.records.erasure import Entry
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, codec

log = logging.getLogger("rescind.journal")

NAME = "RESCIND_ERASURES"
_SUBJECT = "rescind.erasures"
# An account may require a limit, and reserves all of it. So it starts small, and doubles when half full.
_FIRST_BYTES = 2**20
_AUDIT_SECONDS, _BATCH = 10, 256


class ErasureList:
    def __init__(self, store: Store, bus: NatsConnection) -> None:
        self._store, self._bus = store, bus

    async def make_room(self) -> None:
        with jetstream.context(self._bus) as js:
            try:
                info = await js.stream_info(NAME)
            except NotFoundError:
                config = api.StreamConfig(NAME, subjects=[f"{_SUBJECT}.>"], discard=api.DiscardPolicy.NEW)
                return await jetstream.create(js, config.evolve(max_bytes=_FIRST_BYTES))
            if 0 < (most := info.config.max_bytes or 0) < 2 * info.state.bytes:
                info = await js.update_stream(info.config.evolve(max_bytes=2 * most))
            return await jetstream.add_copies(js, info)

    async def add(self, keys: IntentKeys) -> None:
        """Copy an erasure from Redis, unless it is here already."""
        if not await self.has(keys.tenant, keys.id):
            entry = codec.dump(await actions.entry(self._store, keys)).encode()
            await self.make_room()
            with contextlib.suppress(jetstream.WriteConflict):
                await jetstream.publish_after(self._bus, _subject(keys), 0, entry)

    async def has(self, tenant: str, id: str) -> bool:
        return await self._message(_subject(self._store.intent(tenant, id)), None) is not None

    async def count(self) -> int:
        with jetstream.context(self._bus) as js, contextlib.suppress(NotFoundError):
            return (await js.stream_info(NAME)).state.messages
        return 0

    async def latest(self, partition: int) -> Entry | None:
        found = await self._message(f"{_SUBJECT}.{partition}.*", None)
        return found[1] if found else None

    async def entries(self, partition: int) -> AsyncIterator[Entry]:
        seq = 0
        while found := await self._message(f"{_SUBJECT}.{partition}.*", seq + 1):
            seq, entry = found
            # One from a store with another number of partitions is of no intent here.
            if self._store.intent(entry.tenant, entry.intent).partition.number == partition:
                yield entry

    async def run(self) -> None:
        """Put back what NATS has lost, or what a replica died before adding."""
        last_error = ""
        while True:
            try:
                await self._mend()
                last_error = ""
            except RescindError as error:
                if last_error != (last_error := str(error)):
                    level = logging.INFO if isinstance(error, Unavailable) else logging.ERROR
                    log.log(level, "the list of erasures could not be compared with Redis: %s", error)
            await asyncio.sleep(_AUDIT_SECONDS)

    async def _mend(self) -> None:
        store = self._store
        counts = await store.read_all(records.count, "either")
        if not any(counts) or await self.count() >= sum(counts):
            return
        for partition, count in zip(store.partitions, counts, strict=True):
            for start in range(0, count, _BATCH):
                for tenant, id in await store.read(partition, records.listed(partition, start, _BATCH)):
                    await self.add(store.intent(tenant, id))

    async def _message(self, subject: str, seq: int | None) -> tuple[int, Entry] | None:
        """The subject's first message at or after `seq`, or its last if `seq` is None."""
        with jetstream.context(self._bus) as js:
            try:
                message = await js.get_msg(NAME, seq, subject, next=seq is not None)
            except NotFoundError:
                return None
        return message.seq or 0, codec.parser(Entry)((message.data or b"").decode(errors="replace"))


def _subject(keys: IntentKeys) -> str:
    return f"{_SUBJECT}.{keys.partition.number}.{limits.digest(keys.tenant, keys.id)}"
