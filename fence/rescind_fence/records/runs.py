"""How runs and leases are kept.

A lease is a key that Redis expires, holding the lease's id. A process that comes back after it
has expired gets a new id, so nothing can revive the runs of the old one.
"""

from enum import StrEnum

from msgspec import Struct

from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import Authority, Ending
from rescind_fence.records import fences, groups, intents, ownership
from rescind_fence.records.fences import Fence
from rescind_fence.transactions import IntentKeys, PartitionKeys, Stored, codec, index, queries, tombstones
from rescind_fence.transactions.jobs import Job
from rescind_fence.transactions.steps import Add, Drop, Equals, Guard, Join, Members, Put, Remove
from rescind_fence.transactions.txn import Query, Txn, build, each, one, together

_BINDING = "binding\0"
_MARKED = "run.marked"


class RunState(StrEnum):
    RUNNING = "running"
    # It knows that it was revoked, and its stop window has passed.
    BLOCKED = "blocked"
    ENDED = "ended"
    # Its lease expired. It can be admitted to nothing, but nobody saw it stop.
    LOST = "lost"


class Mark(Struct, frozen=True, array_like=True):
    """The last step or checkpoint that a run saved."""

    name: str
    at: int


class Run(Struct, frozen=True, omit_defaults=True):
    authority: Authority
    actor: str
    state: RunState = RunState.RUNNING
    knows_revoked: bool = False
    # The latest few revocations beneath it that it has said it heard of, by which a resend is known.
    noted: tuple[int, ...] = ()
    mark: Mark | None = None
    # The intent's epoch when the run left it, if it had been revoked by then.
    ended_at_epoch: int = 0
    ending: Ending | None = None
    owes_briefing: bool = False

    @property
    def live(self) -> bool:
        return self.state in (RunState.RUNNING, RunState.BLOCKED)


class RunAuthorization(Struct, frozen=True):
    """Everything that decides whether a run may still act in a scope."""

    epoch: int | None
    binding: str | None
    lease: str | None
    fences: list[Fence]
    # Those on the path that came after the run began, earliest first.
    revocations: list[Revocation]
    # Says so, if the intent has been archived.
    archived: str | None = None


def run(keys: IntentKeys, id: str) -> Query[Stored[Run] | None]:
    return queries.stored(keys.runs, id, Run)


def unchanged(keys: IntentKeys, id: str, seen: Stored[Run] | None) -> Guard:
    return Equals(keys.runs, id, seen.text if seen else None)


def binding(actor: str, authority: Authority) -> str:
    """One value that pins everything a run was issued, so that one guard checks a claim to it."""
    a = authority
    return index.join(
        actor,
        str(a.version),
        str(a.epoch),
        a.scope,
        a.ceiling,
        a.session,
        a.lease,
        codec.dump((a.groups, a.labels, a.mandate, a.worker_class)),
    )


def lease(key: str) -> Query[str | None]:
    return queries.text(key)


def authorization(keys: IntentKeys, actor: str, authority: Authority, scope: str) -> Query[RunAuthorization]:
    return build(
        RunAuthorization,
        intents.epoch(keys),
        queries.text(keys.runs, _BINDING + authority.run),
        lease(keys.partition.lease(keys.tenant, actor, authority.session)),
        together(fences.along(keys, scope), groups.memberships(keys)).map(
            lambda found: found[0] + groups.as_fences(found[1])
        ),
        intents.revocations_after(keys, scope, authority.epoch),
        tombstones.archive_notice(keys),
    )


def assume_authorized(actor: str, authority: Authority) -> RunAuthorization:
    return RunAuthorization(authority.epoch, binding(actor, authority), authority.lease, [], [])


def bound(keys: IntentKeys, actor: str, authority: Authority) -> Guard:
    """The run was issued this authority and has not ended, though it may have been revoked."""
    return Equals(keys.runs, _BINDING + authority.run, binding(actor, authority))


def still_authorized(keys: IntentKeys, actor: str, authority: Authority, scope: str) -> list[Guard]:
    """The guards that fence a write: they fail once the run is revoked, has ended or has lost its lease."""
    lease_key = keys.partition.lease(keys.tenant, actor, authority.session)
    alive = [bound(keys, actor, authority), Equals(lease_key, None, authority.lease)]
    if authority.mandate.observed:
        return alive
    return [
        *alive,
        intents.in_time(keys),
        *fences.passable(keys, scope, authority.version, authority.epoch),
        *groups.not_stopped_since(keys, authority.groups),
    ]


def save(keys: IntentKeys, before: Stored[Run] | None, after: Run) -> Txn:
    id = after.authority.run
    leased = index.join(after.authority.lease, keys.id, id)
    txn = Txn([unchanged(keys, id, before)])
    txn.write(Put(keys.runs, id, codec.dump(after)))
    txn.write(*index.changes(keys.index, _entries(before.record) if before else set(), _entries(after)))
    if before is None:
        txn.write(
            Put(keys.runs, _BINDING + id, binding(after.actor, after.authority)),
            Add(keys.partition.leased, leased),
        )
    elif not after.live:
        txn.write(
            Drop(keys.runs, _BINDING + id),
            Remove(keys.partition.leased, leased),
            stop_window(keys, id).finish(keys.partition.jobs),
        )
    if not after.live and not after.authority.mandate.task:
        txn.write(ownership.wake(keys, ownership.of("", id)))
    return txn


def stop_window(keys: IntentKeys, id: str) -> Job:
    return Job.of("run", keys, id)


def lease_expiry(tenant: str, actor: str, session: str, id: str) -> Job:
    return Job("lease", tenant, actor, f"{session}.{id}")


def under_lease(partition: PartitionKeys, id: str, limit: int) -> Query[list[tuple[str, ...]]]:
    """The intent and id of live runs under a lease."""
    read = Members(partition.leased, [index.starting(index.join(id, ""))], limit)
    return one(read, lambda entries: [tuple(entry.split("\0")[1:]) for entry in entries])


def tally(keys: IntentKeys, scope: str, epoch: int, since: int = 0) -> Query[dict[RunState, int]]:
    """What became of the runs that a revocation found alive. With `since`, of a turn's own."""

    def count(family: str) -> Query[int]:
        if since:
            return queries.count(keys.index, index.at(family, scope, since=since, before=epoch))
        return index.count_as_of(keys.index, family, scope, epoch)

    counts = each([count(f"run.{state}") for state in RunState])
    return counts.map(lambda found: dict(zip(RunState, found, strict=True)))


def live(keys: IntentKeys, scope: str, epoch: int, since: int = 0) -> Query[int]:
    """How many of the runs that `tally` counts have yet to end."""
    families = f"run.{RunState.RUNNING}", f"run.{RunState.BLOCKED}"
    return queries.count(keys.index, *(index.at(f, scope, since=since, before=epoch) for f in families))


def marked(keys: IntentKeys, scope: str, epoch: int, limit: int) -> Query[list[Run]]:
    """Some of the runs that a revocation stopped, of those that had saved a step or a checkpoint."""
    read = Join(keys.index, [index.at(_MARKED, scope, since=epoch)], limit, keys.runs)
    found = one(read, lambda rows: [codec.parser(Run)(stored) for _, stored in rows])
    return found.map(lambda runs: [run for run in runs if run.authority.epoch < epoch])


def _entries(seen: Run) -> set[str]:
    family, a = f"run.{seen.state}", seen.authority
    if seen.live:
        return index.along(family, a.scope, a.epoch, a.run)
    if not seen.ended_at_epoch:
        return set()
    ends = [index.ended(family), *([_MARKED] if seen.mark else [])]
    return index.along(family, a.scope, a.epoch, a.run).union(
        *(index.along(end, a.scope, seen.ended_at_epoch, a.run) for end in ends)
    )
