"""Paging through a group: members with a summary are counted by range, and the rest are named."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rescind_fence.actions.batch_reads import read_each
from rescind_fence.actions.damage import Damaged, unless_damaged
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.groups import TENANT
from rescind_fence.records import group_summaries as records
from rescind_fence.records import groups, receipts
from rescind_fence.rules import group_summaries as rules
from rescind_fence.rules.group_summaries import Reading, Summary, stop_name
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, PartitionKeys, Txn, each, index, queries, together

# For one page: the partitions that it may cover, and how many times it may list how many ids.
_PARTITIONS, _LISTINGS, _IDS = 64, 32, 1000
# Members whose summary is not among the first so many different ones are read.
_DIFFERENT = 16
_CANCELS = 64


class Members(NamedTuple):
    counted: Counter[Summary]
    to_read: list[IntentKeys]
    # Of each partition, from before any of those is read. None if summaries are of no use.
    eras: dict[PartitionKeys, int | None]
    cursor: str | None


class _Survey(NamedTuple):
    era: int | None
    # Each by its stored text.
    summaries: dict[str, Summary]
    # None unless every member has one of those.
    counted: Counter[Summary] | None


def place(cursor: str | None, group: str) -> tuple[int, str]:
    """The partition in which a listing of members goes on, and the last id that it gave there."""
    start, _, after = (cursor or "0.").partition(".")
    if not (start.isascii() and start.isdecimal() and len(start) < 5):
        raise Invalid("the cursor does not belong to this listing")
    index.resume([groups.members(group)], after or None)
    return int(start), index.from_cursor(after).removeprefix(groups.member_prefix(group))


async def page(store: Store, tenant: str, reading: Reading, cursor: str | None, limit: int) -> Members:
    """A page is a range of ids, so each member is in one page, though summaries come and go meanwhile."""
    start, after = place(cursor, reading.group)
    partitions = store.partitions[start : start + _PARTITIONS]
    surveys = await asyncio.gather(
        *(_survey(store, p, tenant, reading, after if p.number == start else "") for p in partitions)
    )
    found, listings = Members(Counter(), [], {}, None), 0
    for partition, survey in zip(partitions, surveys, strict=True):
        found.eras[partition] = survey.era
        found.counted.update(survey.counted or ())
        more = survey.counted is None
        while more:
            if listings == _LISTINGS or len(found.to_read) == limit:
                last = after and index.cursor(groups.member_prefix(reading.group) + after)
                return found._replace(cursor=f"{partition.number}.{last}")
            listings += 1
            listed = await _list(store, partition, tenant, reading.group, survey, after)
            more = len(listed) == _IDS
            for id, summary in listed:
                if summary:
                    found.counted[summary] += 1
                elif len(found.to_read) < limit:
                    found.to_read.append(store.intent(tenant, id))
                else:
                    more = True
                    break
                after = id
        after = ""
    following = start + _PARTITIONS
    return found._replace(cursor=f"{following}." if following < len(store.partitions) else None)


async def write(store: Store, partition: PartitionKeys, txn: Txn) -> None:
    """For a write that only saves a later reader some work, so no receipt fails for want of it."""
    with suppress(Unavailable):
        await store.commit(partition, txn, essential=False)


async def add_to_stops(store: Store, era: int, stops: Sequence[tuple[Edit, Txn]]) -> None:
    """Give idle members their summaries in the transactions that bring them a stop. `era` was read before."""
    wanted = [
        (edit, txn, cause)
        for edit, txn in stops
        if (cause := edit.revocation or edit.fence.hold) and rules.to_summarise(edit, era)
    ]
    reads = [(edit.keys, receipts.dropped_if_idle(edit.keys, cause)) for edit, _, cause in wanted]
    for (edit, txn, cause), dropped in zip(wanted, await read_each(store, reads), strict=True):
        if isinstance(dropped, int):
            txn.include(rules.save_with_stop(edit, era, cause, dropped))


async def remove(store: Store, keys: IntentKeys) -> None:
    """Have receipts read a member, as they must one that turns out to be damaged."""
    while not isinstance(
        seen := await unless_damaged("", store.read(keys.partition, records.of(keys))), Damaged
    ):
        if not seen or await store.commit(keys.partition, records.remove(keys, seen)):
            return


async def _survey(
    store: Store, partition: PartitionKeys, tenant: str, reading: Reading, after: str
) -> _Survey:
    group, listing, era_now = reading.group, partition.intents(tenant), records.era(partition, tenant)
    size = queries.count(listing, index.past(groups.member_prefix(group), after))
    copied = groups.copied(partition, tenant, reading.stop.group or TENANT)
    query = together(era_now, size, copied, groups.cancels_under_way(partition, tenant, _CANCELS))
    era, total, generation, cancels = await store.read(partition, query)
    if not total:
        return _Survey(None, {}, Counter())
    # With no journal, nothing shows that an older release has written here. And until the stop has been
    # copied here, a member answers for the one before, which a summary would then pass off as this.
    if not store.router.known.watched or generation < reading.stop.generation:
        return _Survey(None, {}, None)

    prefixes = (records.prefix(group, era, stop) for stop in (stop_name(reading.stop), records.UNUSED))
    made, unused = await asyncio.gather(*(_different(store, partition, tenant, each) for each in prefixes))
    summaries = {summary: Summary.parse(records.said_by(summary)) for summary in made}
    # An unused member loses its summary when another group's cancel reaches it, so all must have.
    if unused and await _all_walked(store, partition, tenant, group, cancels):
        summaries |= {text: said for text in unused if (said := reading.of_unused(records.said_by(text)))}

    counts = each(
        [queries.count(listing, index.past(records.members_with(text), after)) for text in summaries]
    )
    still, total, sizes = await store.read(partition, together(era_now, size, counts))
    counted = Counter[Summary]()
    for summary, members in zip(summaries.values(), sizes, strict=True):
        counted[summary] += members
    return _Survey(era, summaries, counted if (still, total) == (era, counted.total()) else None)


async def _different(store: Store, partition: PartitionKeys, tenant: str, prefix: str) -> list[str]:
    found: list[str] = []
    while len(found) < _DIFFERENT:
        query = records.first_after(partition, tenant, prefix, found[-1] if found else None)
        if (summary := await store.read(partition, query)) is None:
            break
        found.append(summary)
    return found


async def _all_walked(
    store: Store, partition: PartitionKeys, tenant: str, group: str, cancels: list[tuple[str, int]]
) -> bool:
    if not (others := [(name, generation) for name, generation in cancels if name != group]):
        return len(cancels) < _CANCELS
    query = each([groups.walked(partition, tenant, name) for name, _ in others])
    if isinstance(walks := await unless_damaged(group, store.read(partition, query)), Damaged):
        return False
    # A resume lists its group's last cancel again, and an older release's walk leaves one listed.
    done = [
        one for one, (reached, entry) in zip(others, walks, strict=True) if reached >= one[1] and not entry
    ]
    if done:
        await write(
            store, partition, Txn(writes=[groups.unlist_cancels(partition, tenant, *one) for one in done])
        )
    return len(done) == len(others) and len(cancels) < _CANCELS


async def _list(
    store: Store, partition: PartitionKeys, tenant: str, group: str, survey: _Survey, after: str
) -> list[tuple[str, Summary | None]]:
    """The next ids, each with its summary if it has one."""
    starts = [groups.member_prefix(group), *map(records.members_with, survey.summaries)]
    query = each(
        [queries.members(partition.intents(tenant), [index.past(start, after)], _IDS) for start in starts]
    )
    members, *summarised = await store.read(partition, query)
    known = {
        entry[len(start) :]: summary
        for start, entries, summary in zip(starts[1:], summarised, survey.summaries.values(), strict=True)
        for entry in entries
    }
    return [(id := entry[len(starts[0]) :], known.get(id)) for entry in members]
