"""How group fences and memberships are stored.

A change is made in the home partition and copied to each of the others, where guards can see it. A member
records the last generation that was applied to it, so a stop fences it without visiting it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rescind_fence import limits, timestamps
from rescind_fence.model.groups import TENANT, GroupEvent, GroupFence, latest_stop
from rescind_fence.model.intents import Revocation
from rescind_fence.records import task_queues
from rescind_fence.records.fences import Fence
from rescind_fence.transactions import IntentKeys, PartitionKeys, codec, index, queries, steps
from rescind_fence.transactions import keys as key_names
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.txn import Query, Txn, each, one, optional

_FENCE = "fence\0"
_GENERATION = "generation\0"
_STOPPED = "stopped\0"
_PAUSED = "paused\0"
_WALKED = "walked\0"
# Counts of archived members. For each stop: those that its receipt had counted.
_ARCHIVED = "archived\0"
# For each group: those that had acted, for which every later stop's receipt must account too.
_ACTED = "archived-acted\0"
# For each stop: those of the latter that it had counted, and those that were created after it.
_ACTED_COUNTED = "archived-acted-counted\0"
_ACTED_LATER = "archived-acted-later\0"
_CHANGED_AT = "changed-at"
# In a partition's listing of a tenant: cancels of groups that may not have reached every member.
_CANCELLING = "cancelling\0"
_MEMBER_OF = "member-of\0"
_HISTORY_SHOWN = 20

Walked = tuple[int, str]
_parse = codec.parser(GroupFence)


class Membership(NamedTuple):
    group: str
    # The group's generation that was last applied to the intent.
    generation: int
    # The intent's own revocation that answers for the group's latest stop; 0 if it was created since.
    epoch: int
    fence: GroupFence | None

    @property
    def entry(self) -> str:
        return f"{_MEMBER_OF}{self.generation}\0{self.epoch}\0{self.group}"

    @property
    def pending(self) -> list[Revocation]:
        return self.fence.stops_after(self.generation) if self.fence else []


# The original, in the home partition


def original(tenant: str, key: str) -> Query[GroupFence | None]:
    return optional(steps.Get(key_names.groups(tenant), _FENCE + key), _parse)


def at_generation(tenant: str, key: str, generation: int) -> steps.Guard:
    return steps.AtMost(key_names.groups(tenant), _GENERATION + key, generation)


def save(
    home: PartitionKeys, tenant: str, before: int, fence: GroupFence, event: GroupEvent, copy_by: int
) -> Txn:
    key, listed = fence.selector.key, index.join("paused", fence.selector.key)
    return Txn(
        [at_generation(tenant, key, before)],
        [
            steps.Put(key_names.groups(tenant), _FENCE + key, codec.dump(fence)),
            steps.Put(key_names.groups(tenant), _GENERATION + key, str(fence.generation)),
            (steps.Add if fence.paused else steps.Remove)(key_names.group_index(tenant), listed),
            steps.Append(key_names.group_history(tenant, key), codec.dump(event)),
            copying(tenant, key).schedule(home.jobs, copy_by),
        ],
    )


def history(tenant: str, key: str) -> Query[list[GroupEvent]]:
    read = steps.Slice(key_names.group_history(tenant, key), -_HISTORY_SHOWN, _HISTORY_SHOWN)
    return one(read, lambda rows: list(map(codec.parser(GroupEvent), rows)))


def paused(tenant: str, cursor: str | None, limit: int) -> Query[list[tuple[str, str]]]:
    """Each entry with its fence's key."""
    read = steps.Members(
        key_names.group_index(tenant), index.resume([index.starting("paused\0")], cursor), limit
    )
    return one(read, lambda entries: [(entry, entry.partition("\0")[2]) for entry in entries])


def copying(tenant: str, key: str) -> Job:
    return Job("copy", tenant, key, "")


# Each partition's copy


def copy(partition: PartitionKeys, tenant: str, fence: GroupFence, now: int) -> Txn:
    """Refused only where this generation, or a later one, has already arrived."""
    copies, key, stop = partition.groups(tenant), fence.selector.key, fence.last_stop
    txn = Txn([steps.AtMost(copies, _GENERATION + key, fence.generation - 1)])
    txn.write(
        steps.Put(copies, _FENCE + key, codec.dump(fence)),
        steps.Put(copies, _GENERATION + key, str(fence.generation)),
        steps.Put(copies, _STOPPED + key, str(stop.generation if stop else 0)),
        steps.Put(copies, _PAUSED + key, "1") if fence.paused else steps.Drop(copies, _PAUSED + key),
    )
    if fence.selector.has_members:
        txn.write(
            steps.Put(copies, _CHANGED_AT, str(now)),
            Job("walk", tenant, key, "").schedule(partition.jobs, now, Rank.WALK),
        )
        if stop:
            txn.write(Job("triage", tenant, key, "0.").schedule(partition.jobs, triage_turn(stop, 0)))
        if fence.cancel and key != TENANT:
            txn.write(steps.Add(partition.intents(tenant), _cancelling(key, fence.cancel.generation)))
        if fence.pause and not fence.paused:
            txn.write(task_queues.wake(partition, tenant, "", now))
    return txn


def triage_turn(stop: Revocation, phase: int) -> int:
    """Backdated, so that triage comes before other sweeps, and all partitions go through it in step."""
    return timestamps.from_date(stop.at) - 100 + 2 * phase


def copies(partition: PartitionKeys, tenant: str, keys: Iterable[str]) -> Query[list[GroupFence | None]]:
    return each([optional(steps.Get(partition.groups(tenant), _FENCE + key), _parse) for key in keys])


def copied(partition: PartitionKeys, tenant: str, key: str) -> Query[int]:
    """The generation of this partition's copy."""
    return one(steps.Get(partition.groups(tenant), _GENERATION + key), int)


def changed_at(partition: PartitionKeys, tenant: str) -> Query[int]:
    """When a change to any of a tenant's groups last arrived here."""
    return one(steps.Get(partition.groups(tenant), _CHANGED_AT), int)


def not_stopped_since(keys: IntentKeys, generations: Iterable[tuple[str, int]]) -> list[steps.Guard]:
    return [steps.AtMost(keys.groups, _STOPPED + group, generation) for group, generation in generations]


def as_seen(keys: IntentKeys, joined: Sequence[Membership]) -> list[steps.Guard]:
    """No group of the intent has been changed in any way, a resume included."""
    return [
        steps.AtMost(keys.groups, _GENERATION + m.group, m.fence.generation if m.fence else 0) for m in joined
    ]


def not_held(keys: IntentKeys, held: Iterable[str]) -> list[steps.Guard]:
    return [steps.Equals(keys.groups, _PAUSED + key, None) for key in held]


def walked(partition: PartitionKeys, tenant: str, group: str) -> Query[Walked]:
    """The stop that the reconciler is bringing to a group's members, and the last entry it dealt with."""
    return one(
        steps.Get(partition.groups(tenant), _WALKED + group),
        lambda found: codec.parser(tuple[int, str])(found) if found else (0, ""),
    )


def save_walked(partition: PartitionKeys, tenant: str, group: str, before: Walked, after: Walked) -> Txn:
    """Guarded, since a newer stop starts a second walker, whose progress an older one must not undo."""
    copies, field = partition.groups(tenant), _WALKED + group
    return Txn(
        [steps.Equals(copies, field, codec.dump(before) if before[0] else None)],
        [
            steps.Put(copies, field, codec.dump(after)),
            *([] if after[1] else [unlist_cancels(partition, tenant, group, after[0])]),
        ],
    )


def cancels_under_way(partition: PartitionKeys, tenant: str, limit: int) -> Query[list[tuple[str, int]]]:
    """Each one's group and generation. Some may have been walked already."""
    found = queries.members(partition.intents(tenant), [index.starting(_CANCELLING)], limit)
    return found.map(lambda entries: [(entry.split("\0")[1], int(entry.split("\0")[2])) for entry in entries])


def unlist_cancels(partition: PartitionKeys, tenant: str, group: str, through: int) -> steps.Write:
    span = steps.Span(f"[{_cancelling(group, 0)}", f"[{_cancelling(group, through)}")
    return steps.Clear(partition.intents(tenant), span)


def _cancelling(group: str, generation: int) -> str:
    return f"{_CANCELLING}{group}\0{generation:016}"


# Members


def members(group: str) -> steps.Span:
    """In a partition's listing of a tenant. Each entry ends with the intent's id."""
    return index.starting(member_prefix(group))


def member_prefix(group: str) -> str:
    return index.join("member", group, "")


def named_members(partition: PartitionKeys, tenant: str, start: str, limit: int) -> Query[list[str]]:
    """The group of each of the first members, in the groups whose names are not below `start`."""
    span = steps.Span(f"[{index.join('member', start or chr(1))}", index.starting("member\0").high)
    found = queries.members(partition.intents(tenant), [span], limit)
    return found.map(lambda entries: [entry.split("\0")[1] for entry in entries])


def count(partition: PartitionKeys, tenant: str, span: steps.Span) -> Query[int]:
    return queries.count(partition.intents(tenant), span)


def memberships(keys: IntentKeys) -> Query[list[Membership]]:
    def parse(entry: str, stored: str) -> Membership:
        _, generation, epoch, group = entry.split("\0")
        return Membership(group, int(generation), int(epoch), _parse(stored) if stored else None)

    read = steps.Join(keys.index, [index.starting(_MEMBER_OF)], limits.GROUPS + 1, keys.groups, _FENCE)
    return one(read, lambda rows: [parse(*row) for row in rows])


def joining(keys: IntentKeys, names: Sequence[str]) -> Query[list[Membership]]:
    """The memberships that an intent would have if it joined these groups now."""

    def parse(found: list[GroupFence | None]) -> list[Membership]:
        return [
            Membership(name, f.generation if f else 0, 0, f) for name, f in zip(names, found, strict=True)
        ]

    return copies(keys.partition, keys.tenant, names).map(parse)


def join(keys: IntentKeys, joined: Sequence[Membership]) -> list[steps.Write]:
    listing = keys.partition.intents(keys.tenant)
    return [
        *(steps.Add(keys.index, membership.entry) for membership in joined),
        *(steps.Add(listing, index.join("member", membership.group, keys.id)) for membership in joined),
    ]


def leave(
    keys: IntentKeys, joined: Sequence[Membership], counted_in: set[str], *, acted: bool
) -> list[steps.Write]:
    """For an intent that is archived. Each receipt that would count it is to say that it is missing."""
    listing = keys.partition.intents(keys.tenant)
    counted = {m.group: m for m in joined if m.group in counted_in}
    fields: list[str] = []
    for group in (membership.group for membership in joined):
        if acted:
            fields.append(_ACTED + group)
        if under := counted.get(group) or counted.get(TENANT):
            stop = _under(group, under.group, under.generation)
            fields += [_ARCHIVED + stop, _ACTED_COUNTED + stop] if acted else [_ARCHIVED + stop]
        elif acted and (before := latest_stop(*(m.fence for m in joined if m.group in (group, TENANT)))):
            fields.append(_ACTED_LATER + _under(group, before.group, before.generation))
    return [
        *(steps.Remove(listing, index.join("member", m.group, keys.id)) for m in joined),
        *(steps.Increment(keys.groups, field, 1) for field in fields),
    ]


def archived(
    partition: PartitionKeys, tenant: str, group: str, own: Revocation | None, latest: Revocation
) -> Query[int]:
    """The archived members that the latest stop's receipt lacks. That is its `own` stop, or the tenant's."""
    last = _under(group, latest.group, latest.generation)
    signs = {_ACTED + group: 1, _ACTED_LATER + last: -1}
    for stop in (last, _under(group, group, own.generation) if own else last):
        signs |= {_ARCHIVED + stop: 1, _ACTED_COUNTED + stop: -1}
    counts = each([one(steps.Get(partition.groups(tenant), field), int) for field in signs])
    return counts.map(lambda found: sum(n * sign for n, sign in zip(found, signs.values(), strict=True)))


def _under(group: str, stopped: str | None, generation: int) -> str:
    return f"{generation}\0{group}" + ("" if stopped == group else "\0tenant")


def apply_stop(keys: IntentKeys, txn: Txn, before: Membership, generation: int, epoch: int) -> None:
    txn.require(steps.Scored(keys.index, before.entry, 0))
    after = before._replace(generation=generation, epoch=epoch)
    txn.write(steps.Remove(keys.index, before.entry), steps.Add(keys.index, after.entry))


def generations(joined: Sequence[Membership]) -> tuple[tuple[str, int], ...]:
    return tuple((membership.group, membership.generation) for membership in joined)


def pauses(joined: Sequence[Membership]) -> list[Revocation]:
    return [m.fence.pause for m in joined if m.fence and m.fence.paused and m.fence.pause]


def as_fences(joined: Sequence[Membership]) -> list[Fence]:
    """A paused group keeps new work out just as a pause of the whole intent does."""
    return [Fence("", hold=pause) for pause in pauses(joined)]
