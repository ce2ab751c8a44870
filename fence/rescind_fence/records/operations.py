"""How the ledger is kept and indexed, so that no question about it needs a scan."""

from collections.abc import Iterable, Sequence

from rescind_fence import limits, scopes
from rescind_fence.model import call_keys
from rescind_fence.model.intents import LEVELS
from rescind_fence.model.operations import Reversibility, State
from rescind_fence.records import failed_undos, ledger, ownership, unfenced_placeholders
from rescind_fence.records.ledger import Attempt, Bucket, Record
from rescind_fence.transactions import IntentKeys, Stored, codec, index, queries, values
from rescind_fence.transactions.jobs import Job, Lane
from rescind_fence.transactions.steps import Empty, Equals, Guard, Join, Put, Span, Write
from rescind_fence.transactions.txn import Query, Txn, each, together

# Unresolved, for the next revocation's sweep to find: under its own scope, and under each one above.
_UNFLAGGED = "unflagged"
_UNFLAGGED_BENEATH = "unflagged.beneath"
# Holds back new work in any overlapping scope. Filed under its own scope alone.
PREDECESSOR = "predecessor"
# Tool calls whose outcome no model has been given, by their keys' stems.
_UNANSWERED = "unanswered"
# Every operation that is filed in each of those ways.
UNFLAGGED = Span(f"[{_UNFLAGGED}\0", f"({_UNFLAGGED_BENEATH}\1")
UNANSWERED = index.starting(index.join(_UNANSWERED, ""))
# In a partition's listing of a tenant, where a group's stop begins.
OPEN_IRREVERSIBLE = "irreversible\0"
FOR_A_PERSON = "person\0"
FAILED = "failed\0"

# Where a page finds each bucket's operations. Failed ones are among the `not_found`; see `_as_not_found`.
LISTED = tuple(bucket for bucket in Bucket if bucket is not Bucket.FAILED)

_REVERSIBILITIES = list(Reversibility)
RANKS = len(_REVERSIBILITIES) * len(LEVELS)


def operation(keys: IntentKeys, key: str) -> Query[Stored[Record] | None]:
    return queries.stored(keys.operations, key, Record)


def unchanged(keys: IntentKeys, key: str, seen: Stored[Record] | None) -> Guard:
    return Equals(keys.operations, key, seen.text if seen else None)


def indexed(keys: IntentKeys, spans: Sequence[Span], limit: int) -> Query[list[tuple[str, Stored[Record]]]]:
    return queries.rows(Join(keys.index, spans, limit, keys.operations), codec.stored_parser(Record))


def save(keys: IntentKeys, before: Stored[Record] | None, after: Record) -> Txn:
    txn = Txn([unchanged(keys, after.key, before)], [Put(keys.operations, after.key, codec.dump(after))])
    txn.write(*index.changes(keys.index, entries(before.record) if before else set(), entries(after)))
    listed = listing_entries(keys, before.record) if before else set()
    txn.write(*index.changes(keys.partition.intents(keys.tenant), listed, listing_entries(keys, after)))
    if before:
        txn.write(*(ownership.wake(keys, ownership.of(a.task, a.run)) for a in _in_the_way(before.record)))
    if after.undoing and after.deciding.state is State.COMPENSATED:
        txn.write(failed_undos.mark(keys, after.key, failed=False))
    if (ended := after.deciding).undoes and ended.state is State.COMMITTED:
        txn.write(Job.of("undone", keys, after.key).schedule(keys.partition.jobs, ended.admitted_at))
    job = Job.of("operation", keys, after.key)
    if before and (was_due := next_look(before.record)):
        txn.write(job.finish(lane(keys, was_due).queue(keys.partition)))
    if due := next_look(after):
        txn.write(*lane(keys, due).schedule(keys.partition, job, due.look_at or 0, rank(due)))
    return txn


def _in_the_way(record: Record) -> list[Attempt]:
    return [
        attempt
        for attempt in record.unresolved()
        if (attempt.blocks_retry or attempt.pending) and not attempt.cleanup
    ]


def listing_prefix(state: State) -> str:
    return f"operation.{state}\0"


def unlist(keys: IntentKeys, record: Record) -> list[Write]:
    writes = index.changes(keys.partition.intents(keys.tenant), listing_entries(keys, record), set())
    return [*writes, failed_undos.mark(keys, record.key, failed=False)] if record.undoing else writes


def listing_entries(keys: IntentKeys, record: Record) -> set[str]:
    attempt = record.deciding
    where = index.join(index.age(attempt.admitted_at), attempt.effect.name, record.key, keys.id)
    irreversible = attempt.open and attempt.effect.reversibility is Reversibility.IRREVERSIBLE
    listings = {
        listing_prefix(attempt.state): True,
        OPEN_IRREVERSIBLE: irreversible,
        FOR_A_PERSON: attempt.for_a_person,
        FAILED: attempt.failed,
    }
    return {prefix + where for prefix, listed in listings.items() if listed}


def next_look(record: Record) -> Attempt | None:
    waiting = (attempt for attempt in record.attempts if attempt.look_at is not None)
    return min(waiting, key=lambda attempt: attempt.look_at or 0, default=None)


def lane(keys: IntentKeys, attempt: Attempt) -> Lane:
    return Lane(keys.tenant, attempt.effect.target, attempt.effect.name)


def rank(attempt: Attempt) -> int:
    """Lowest first: what cannot be taken back, and within that, what needed the most authority."""
    effect = attempt.effect
    by_level = len(LEVELS) - 1 - LEVELS.index(effect.authority)
    return _REVERSIBILITIES.index(effect.reversibility) * len(LEVELS) + by_level


def entries(record: Record) -> set[str]:
    found = bucket_entries(record) | unanswered_entries(record)
    if any(attempt.failed for attempt in record.attempts):
        found |= set(map(_as_not_found, found))
    for attempt in _in_the_way(record):
        owner = ownership.of(attempt.task, attempt.run)
        family = ownership.PENDING if attempt.pending else ownership.UNSETTLED
        found.add(ownership.entry(family, owner, attempt.version, record.key))
    for attempt in record.unresolved():
        if attempt.revoked_by:
            found.add(index.member(PREDECESSOR, attempt.scope, attempt.epoch, record.key))
        if (epoch := attempt.sweep_epoch) is not None:
            *above, own = scopes.path(attempt.scope)
            # So that a sweep comes to the most serious first.
            name = index.join(f"{rank(attempt):02}", record.key)
            found.add(index.member(_UNFLAGGED, own, epoch, name))
            found.update(index.member(_UNFLAGGED_BENEATH, scope, epoch, name) for scope in above)
    return found | {index.member(PREDECESSOR, a.scope, a.epoch, record.key) for a in record.unacknowledged()}


def _as_not_found(member: str) -> str:
    """A failed operation is indexed under `not_found` as well, and `tally` takes that off again.

    So a replica of release 0.1, which does not know of failed calls, is never certain that nothing happened.
    The copy differs from a real member, so such a replica removes neither when it rewrites the record.
    """
    family, _, rest = member.partition("\0")
    if family not in (Bucket.FAILED, index.ended(Bucket.FAILED), _again(Bucket.FAILED)):
        return member
    where, _, key = rest.rpartition("\0")
    return index.join(family.replace(Bucket.FAILED, Bucket.NOT_FOUND), where, "failed", key)


def unanswered_entries(record: Record) -> set[str]:
    attempt, stem = record.deciding, call_keys.stem_of(record.key)
    if stem is None or attempt.failed or not (record.unheard or record.unresolved()):
        return set()
    # One that is in flight for another task or scope is that agent's own, and no earlier try of this one.
    place = (attempt.task, attempt.scope) if attempt.state is State.IN_FLIGHT else None
    # Under its former names too, for a process that has yet to be given the new code.
    return {_unanswered(known, place) + record.key for known in (stem, *attempt.former_stems)}


def unanswered(stem: str, task: str, scope: str) -> list[Span]:
    return [index.starting(_unanswered(stem, place)) for place in (None, (task, scope))]


def _unanswered(stem: str, place: tuple[str, str] | None) -> str:
    return index.join(_UNANSWERED, limits.digest(stem, place)[:16], "")


def bucket_entries(record: Record) -> set[str]:
    """A bucket's member starts at the epoch from which receipts put the operation in it."""
    if len(record.attempts) == 1:
        [only] = record.attempts
        return index.along(ledger.bucket(only), only.scope, only.filed_at, record.key)
    found: set[str] = set()
    for scope in {above for attempt in record.attempts for above in scopes.path(attempt.scope)}:
        within = [attempt for attempt in record.attempts if scopes.covers(scope, attempt.scope)]
        previous = None
        for epoch in sorted({attempt.filed_at for attempt in within}):
            bucket = ledger.bucket(ledger.deciding([a for a in within if a.filed_at <= epoch]))
            if bucket is not previous:
                found.add(index.member(bucket, scope, epoch, record.key))
                if previous:
                    found.add(index.member(index.ended(previous), scope, epoch, record.key))
                previous = bucket
            elif scope == scopes.ROOT:
                found.add(index.member(_again(bucket), scope, epoch, record.key))
    return found


def _again(bucket: Bucket) -> str:
    """For a retry under a later epoch that left the operation where it was. A turn's receipt counts it."""
    return f"{bucket}.again"


def listed(scope: str, since: int, before: int) -> list[Span]:
    """Where a page finds the operations that were admitted from one epoch until another."""
    return [index.at(family, scope, since=since, before=before) for family in families(LISTED, since)]


def families(buckets: Iterable[Bucket], since: int) -> list[str]:
    return [family for bucket in buckets for family in ([bucket, _again(bucket)] if since else [bucket])]


def unflagged(revoked: str, epoch: int, overlapping: str) -> list[Span]:
    """What a revocation left open and the reconciler has yet to flag, in scopes that overlap a given one."""
    if (shared := scopes.overlap(revoked, overlapping)) is None:
        return []
    on_the_way = (scope for scope in scopes.path(shared) if scopes.covers(revoked, scope))
    return [
        *(index.at(_UNFLAGGED, scope, before=epoch) for scope in on_the_way),
        index.at(_UNFLAGGED_BENEATH, shared, before=epoch),
    ]


def tally(keys: IntentKeys, scope: str, epoch: int, since: int = 0) -> Query[dict[Bucket, int]]:
    """Count the operations admitted in a scope before an epoch, as their attempts before it stand now.

    With `since`, count those admitted from that epoch on, once for each epoch in which they were tried.
    """

    def parse(found: list[int]) -> dict[Bucket, int]:
        counts = dict(zip(Bucket, found[:-1], strict=True))
        counts[Bucket.NOT_FOUND] -= counts[Bucket.FAILED] + found[-1]
        return counts

    buckets = [in_bucket(keys, bucket, scope, epoch, since) for bucket in Bucket]
    return each([*buckets, unfenced_placeholders.count(keys, scope, epoch, since)]).map(parse)


def in_bucket(keys: IntentKeys, bucket: Bucket, scope: str, epoch: int, since: int) -> Query[int]:
    """One of the counts of `tally`, as the index has it: `not_found` includes its stand-ins."""
    if not since:
        return index.count_as_of(keys.index, bucket, scope, epoch)
    spans = (index.at(family, scope, since=since, before=epoch) for family in families([bucket], since))
    return queries.count(keys.index, *spans)


def none_in(
    keys: IntentKeys, buckets: Sequence[Bucket], scope: str, epoch: int, since: int = 0
) -> list[Guard]:
    return [Empty(keys.index, index.at(bucket, scope, since=since, before=epoch)) for bucket in buckets]


def call_values(keys: IntentKeys, key: str, attempt: Attempt) -> Query[tuple[values.Boxed, values.Boxed]]:
    """An attempt's arguments and its result."""
    arguments = values.read(keys, arguments_field(key, attempt))
    return together(arguments, values.read(keys, result_field(key, attempt.fingerprint)))


def arguments_field(key: str, attempt: Attempt) -> str:
    return index.join("arguments", key, attempt.fingerprint)


def result_field(key: str, fingerprint: str) -> str:
    return index.join("result", key, fingerprint)


def handle_field(key: str, attempt: Attempt) -> str:
    return index.join("handle", key, str(attempt.number))
