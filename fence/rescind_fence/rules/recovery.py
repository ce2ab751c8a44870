"""Whether Redis has lost data, what that does to an intent, and how a lost admission is put back."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence.errors import Forbidden
from rescind_fence.model.history import EventKind
from rescind_fence.model.recovery import Redeclare, Ruling
from rescind_fence.records import (
    fences,
    group_summaries,
    history,
    intents,
    ledger,
    operations,
    plain_receipts,
    shared_names,
)
from rescind_fence.records import recovery as records
from rescind_fence.records.fences import Fence
from rescind_fence.records.runs import Run, binding
from rescind_fence.rules import runs
from rescind_fence.rules.gate import Gate
from rescind_fence.transactions import IntentKeys, PartitionKeys, Plan, RequestContext, Stored, Txn, positions
from rescind_fence.transactions.steps import Put, Write

# In milliseconds. Stamps are a second apart, and are reported with the next renewal.
_STAMP_SLACK, _PROMOTION_SLACK = 1000, 60_000
# How long a replica that has left must still confirm. One that is promoted later is seen to be out of date.
REPLICA_REMEMBERED = _PROMOTION_SLACK + 30_000


class ReplicaReports(NamedTuple):
    """What the control plane's replicas knew of a partition when its primary changed."""

    # The highest position that one had seen, and Redis's clock when one last stamped the partition.
    position: int
    stamped: int
    # The position and description of the latest stop that one had answered without the journal.
    stop: tuple[int, str]
    # One did not answer, so it may have known more. Or none was running that would have known.
    silent: bool
    absent: bool


def as_it_was(heard: ReplicaReports, state: records.Continuity, stamp: records.LastStamp) -> bool:
    """Whether Redis is as the replicas last saw it. If not, what none of them remembers may be gone."""
    earliest, latest = heard.stamped - 2 * _STAMP_SLACK, heard.stamped + 4 * _STAMP_SLACK
    if stamp.replicas and state.identity == state.actual:
        # It was promoted. It had confirmed each unjournalled stop, though the old primary may have run on.
        earliest, latest = heard.stamped - _PROMOTION_SLACK, heard.stamped + _PROMOTION_SLACK
    return not heard.stamped or (stamp.unbroken and earliest <= stamp.at <= latest)


class NextGeneration(NamedTuple):
    generation: int
    # As in `Continuity`.
    loss: str
    writes: list[Write]


def renew(
    partition: PartitionKeys,
    state: records.Continuity,
    accounted: int | None,
    heard: ReplicaReports,
    *,
    unseen: bool,
    trusting: bool,
) -> NextGeneration:
    """The next generation of a partition that is level with the journal.

    `accounted` is for the witness's generation, if that is over. `unseen` says that admissions may be missing
    which nobody has seen.
    """
    current, witnessed = positions.generation(state.position), positions.generation(state.witness)
    # It was thought to have ended whole, and then a replica came that had seen more of it.
    late = witnessed < current and state.witness > (accounted or state.witness)
    short = state.finding == "short" or witnessed > current
    lost = state.loss or state.finding == "behind" or state.witness > state.position or unseen
    unbounded = late or state.ruling == Ruling.ACCEPT_LOSS or state.loss == "all" or (lost and short)
    loss = "all" if unbounded else "some" if lost else ""

    closed = state.closed or records.RECOVERING
    if state.ruling or closed in (records.GAP, records.DIVERGED, records.UNHEARD):
        closed = records.RECOVERING
    if short and not (trusting or state.ruling) and closed == records.RECOVERING:
        closed = records.SHORT
    if heard.stop[0] > state.position and not state.ruling:
        closed = records.lost_stops([heard.stop[1]], closed)
    following = max(current, witnessed) + 1
    writes = [
        *records.end(partition, state.position, lossy=bool(loss)),
        *records.note(partition, closed=closed, loss=loss),
    ]
    if loss:
        writes += records.note(partition, incarnation=following)
        writes += records.note(partition, **{f"accounted:{witnessed}": positions.start(witnessed + 1)})
    return NextGeneration(following, loss, writes)


class RecoveredIntent(NamedTuple):
    head: intents.Head | None
    fences: list[Fence]
    doubt: int | None
    events: int
    skips: history.Skips


def skip_past_loss(
    keys: IntentKeys, ctx: RequestContext, found: RecoveredIntent, floor: int, everything: bool, now: int
) -> Txn:
    """Put an intent's epoch and sequence past any that were lost, and mark its receipts as in doubt.

    The journal holds a prefix of what happened, so unless `everything` is in doubt, work that had ended is
    whole: no run could open under it, and a reopening would have been journalled.
    """
    if (head := found.head) is None or head.epoch >= floor:
        return Txn()
    # The revision too, or a change that was decided on a lost one could pass for current.
    after = replace(head, revision=max(head.revision + 1, floor), epoch=floor)
    txn, doubted = intents.save(keys, head, after), everything or not fences.ended(found.fences)
    if doubted:
        earlier = head.epoch if found.doubt is None else found.doubt
        txn.write(records.set_doubt(keys, 0 if everything else earlier))
    where = history.Where(head.current.version, floor, "")
    follows = found.skips.sequence(found.events)
    txn.write(*history.save_skips(keys, found.skips.jump(found.events, floor)))
    txn.write(history.recovered(keys, ctx, now, where, follows, doubted=doubted))
    return txn


class RedeclareSnapshot(NamedTuple):
    head: intents.Head
    floor: int
    stored: Stored[ledger.Record] | None
    fences: list[Fence]
    run: Stored[Run] | None


def redeclare(
    keys: IntentKeys, ctx: RequestContext, request: Redeclare, found: RedeclareSnapshot, now: int
) -> Plan[bool]:
    admit, gate = request.admit, Gate(keys, ctx, request.admit)
    record, authority = found.stored.record if found.stored else ledger.Record(admit.key, ()), admit.authority
    if record.ticketed(request.ticket) or authority.epoch >= found.floor:
        return Plan(False)
    # The admission is gone, so it is taken on the worker's word, but never against what survived.
    if found.run and not authority.mandate.cleanup:
        issued = found.run.record
        if binding(issued.actor, issued.authority) != binding(gate.actor, authority):
            raise Forbidden(f"run {authority.run} was not issued to {gate.actor!r} with this authority")
    for earlier in record.attempts:
        ctx.principal.require_grant(earlier.effect.name, earlier.effect.target)
    # Its own number at least, since a seal shuts out attempts by number. Earlier ones were lost with it.
    numbers = range(len(record.attempts) + 1, max(request.attempt, len(record.attempts) + 1) + 1)
    fenced = fences.min_epoch(found.fences)
    attempts = [
        replace(
            gate.new_attempt(number, now),
            ticket=request.ticket if number == numbers[-1] else "",
            version=min(authority.version, found.head.current.version),
            reference=admit.state.expected.reference if admit.state else None,
            revoked_by=fenced if authority.epoch < fenced and not authority.mandate.cleanup else 0,
            look_at=now,
        )
        for number in numbers
    ]
    txn = operations.save(keys, found.stored, ledger.with_attempts(record, attempts))
    txn.require(intents.unchanged(keys, found.head))
    # A group's receipt may be counting the intent as one that has no operation.
    txn.write(group_summaries.end_era(keys), *shared_names.add(keys, admit))
    txn.write(Put(keys.values, operations.arguments_field(admit.key, attempts[0]), gate.arguments))
    txn.write(*plain_receipts.save_sentence(keys, admit, gate.fingerprint))
    details: dict[str, Any] = runs.named(authority) | {"key": admit.key, "effect": admit.effect.name}
    details |= {"redeclared": True, "target": admit.effect.target, "arguments": gate.fingerprint}
    for attempt in attempts:
        txn.write(
            history.append(keys, ctx, now, EventKind.ADMITTED, attempt, attempt=attempt.number, **details)
        )
    return Plan(True, txn)
