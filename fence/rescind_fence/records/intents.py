"""How intents, their versions and their revocations are kept."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from rescind_fence import limits, scopes, timestamps
from rescind_fence.errors import NotFound
from rescind_fence.model.history import Source
from rescind_fence.model.intents import Intent, Revocation, Status, StopKind, Version
from rescind_fence.records import fences, group_summaries, groups, recovery
from rescind_fence.records import policy as policy_records
from rescind_fence.records.fences import Fence
from rescind_fence.records.groups import Membership
from rescind_fence.transactions import IntentKeys, codec, index, queries
from rescind_fence.transactions.jobs import Job, Rank
from rescind_fence.transactions.steps import Add, Before, Drop, Equals, Guard, Join, Put, Write
from rescind_fence.transactions.txn import Query, Txn, build, constant, each, one, together

_HEAD = "head"
_REVISION = "revision"
_EPOCH = "epoch"
_DEADLINE = "deadline"
_VERSION = "version\0"
_REVOCATION = "revocation\0"
_REVOCATIONS = "revocation"
_LISTED = "intent\0"
# In a partition's listing of a tenant. Entries sort newest first, and end with the intent's id.
LISTED = index.starting(_LISTED)
REVOCATIONS = index.starting(index.join(_REVOCATIONS, ""))
# Marks a revocation until the reconciler has flagged each operation that it left open.
UNSWEPT = "unswept"


class Head(Struct, frozen=True):
    # Rises with every change, a resume included, which moves neither version nor epoch.
    revision: int
    epoch: int
    current: Version
    last_revocation: Revocation | None = None
    erased_at: datetime | None = None


class State(Struct, frozen=True):
    """An intent as seen from one scope."""

    head: Head | None
    fences: list[Fence]
    own_holds: list[Revocation]
    scope_unused: bool
    groups: list[Membership]
    policy: policy_records.InForce
    # A new intent's epochs start above this, in case a loss took an earlier one with its id.
    floor: int
    # As `group_summaries` has them. The era is read only for an intent that does not exist yet.
    summaries: Sequence[str] = ()
    era: int = 0

    @property
    def holds(self) -> list[Revocation]:
        """By scope, the intent's own before its groups'."""
        return sorted([*self.own_holds, *groups.pauses(self.groups)], key=lambda hold: hold.scope)


def missing(keys: IntentKeys) -> NotFound:
    return NotFound(f"there is no intent {keys.id!r}")


def head(keys: IntentKeys) -> Query[Head | None]:
    return queries.record(keys.state, _HEAD, Head)


def existing_head(keys: IntentKeys) -> Query[Head]:
    def required(found: Head | None) -> Head:
        if found is None:
            raise missing(keys)
        return found

    return head(keys).map(required)


def epoch(keys: IntentKeys) -> Query[int | None]:
    """None if there is no such intent."""
    return queries.number(keys.state, _EPOCH)


def revision(keys: IntentKeys) -> Query[str | None]:
    return queries.text(keys.state, _REVISION)


def at_revision(keys: IntentKeys, expected: str | None) -> Guard:
    return Equals(keys.state, _REVISION, expected)


def at_epoch(keys: IntentKeys, expected: int) -> Guard:
    return Equals(keys.state, _EPOCH, str(expected))


def unchanged(keys: IntentKeys, seen: Head | None) -> Guard:
    return at_revision(keys, str(seen.revision) if seen else None)


def head_is(keys: IntentKeys, expected: Head) -> Guard:
    """For a head that this process wrote. One that was read may have had fields that it does not know."""
    return Equals(keys.state, _HEAD, codec.dump(expected))


def deadline(keys: IntentKeys) -> Query[int | None]:
    """None as well once the intent has ended."""
    return queries.number(keys.state, _DEADLINE)


def in_time(keys: IntentKeys) -> Guard:
    return Before(keys.state, _DEADLINE)


def set_deadline(keys: IntentKeys, at: datetime | None) -> list[Write]:
    job = Job.of("timer", keys, "")
    if at is None:
        return [Drop(keys.state, _DEADLINE), job.finish(keys.partition.jobs)]
    due = timestamps.from_date(at)
    return [Put(keys.state, _DEADLINE, str(due)), job.schedule(keys.partition.jobs, due)]


def state(keys: IntentKeys, scope: str, *, holds: bool = True) -> Query[State]:
    """The holds of other scopes are needed only by a change whose answer shows the intent."""
    return build(
        State,
        head(keys),
        fences.along(keys, scope),
        fences.holds(keys) if holds else constant([]),
        fences.unused(keys, scope),
        groups.memberships(keys),
        policy_records.in_force(keys.partition, keys.tenant),
        recovery.floor(keys.partition),
        group_summaries.of(keys),
    )


def past_version(keys: IntentKeys, number: int) -> Query[Version | None]:
    return queries.record(keys.state, f"{_VERSION}{number}", Version)


def numbered(keys: IntentKeys, number: int | None) -> Query[tuple[Head, Version]]:
    """The head, and the version with this number, or else the latest."""

    def pick(found: tuple[Head, Version | None]) -> tuple[Head, Version]:
        seen, past = found
        if past is None and number not in (None, latest := seen.current.version):
            raise NotFound(f"intent {keys.id!r} has no version {number}; the latest is {latest}")
        return seen, past or seen.current

    return together(existing_head(keys), past_version(keys, number or 0)).map(pick)


def revocation(keys: IntentKeys, at: int) -> Query[Revocation | None]:
    return queries.record(keys.state, f"{_REVOCATION}{at}", Revocation)


def revocations_after(keys: IntentKeys, scope: str, seen: int) -> Query[list[Revocation]]:
    """For each scope on the path, the first revocation past an epoch; earliest first."""
    parse = codec.parser(Revocation)
    spans = [index.at(_REVOCATIONS, above, since=seen + 1) for above in scopes.path(scope)]
    found = each([one(Join(keys.index, [span], 1, keys.state, _REVOCATION), list) for span in spans])
    return found.map(lambda rows: sorted((parse(row[0][1]) for row in rows if row), key=lambda r: r.epoch))


def listing(id: str, created: datetime) -> str:
    return f"{_LISTED}{index.age(timestamps.from_date(created))}\0{id}"


def save(keys: IntentKeys, before: Head | None, after: Head) -> Txn:
    txn = Txn([unchanged(keys, before)])
    txn.write(
        Put(keys.state, _HEAD, codec.dump(after)),
        Put(keys.state, _REVISION, str(after.revision)),
        Put(keys.state, _EPOCH, str(after.epoch)),
    )
    if before is None:
        txn.write(Add(keys.partition.intents(keys.tenant), listing(keys.id, after.current.at)))
        txn.write(Add(keys.partition.tenants, keys.tenant))
    elif before.current.version != after.current.version:
        txn.write(Put(keys.state, f"{_VERSION}{before.current.version}", codec.dump(before.current)))
    return txn


def save_revocation(keys: IntentKeys, made: Revocation, now: int) -> list[Write]:
    return [
        Put(keys.state, f"{_REVOCATION}{made.epoch}", codec.dump(made)),
        Add(keys.index, index.member(_REVOCATIONS, made.scope, made.epoch, str(made.epoch))),
        Add(keys.index, index.member(UNSWEPT, made.scope, made.epoch)),
        reconciliation(keys, made.epoch).schedule(
            keys.partition.jobs, now, Rank.PROMPT if made.group is None else Rank.MEMBER
        ),
    ]


def deferral(keys: IntentKeys, at: int) -> Job:
    return Job.of("timer", keys, str(at))


def reconciliation(keys: IntentKeys, at: int) -> Job:
    return Job.of("revocation", keys, str(at))


def view(keys: IntentKeys, seen: Head, holds: Sequence[Revocation], version: Version | None = None) -> Intent:
    """A cancelled intent reads `cancel_requested` here: only the ledger can justify saying more."""
    version = version or seen.current
    whole = next((hold for hold in holds if hold.scope == scopes.ROOT), None)
    status = _status_under(whole) if whole else Status.ACTIVE
    return Intent(
        **{name: getattr(version, name) for name in Version.__struct_fields__},
        id=keys.id,
        status=status if version.version == seen.current.version else Status.SUPERSEDED,
        latest_version=seen.current.version,
        epoch=seen.epoch,
        holds=tuple(limits.fit(holds[: fences.HOLDS_SHOWN], 128 * limits.KIB)),
        last_revocation=seen.last_revocation,
        waiting_for=whole.remainder.needs if whole and whole.remainder else "",
        erased_at=seen.erased_at,
    )


def _status_under(hold: Revocation) -> Status:
    if hold.kind is StopKind.CANCELLED:
        return Status.CANCEL_REQUESTED
    by_policy = hold.kind is StopKind.BLOCKED and hold.source == Source.POLICY
    return Status.BLOCKED_BY_POLICY if by_policy else Status(hold.kind.value)
