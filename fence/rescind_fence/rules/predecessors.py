"""The operations that `replaces` names, and the predecessors that a caller has yet to allow for."""

from collections.abc import Iterable, Sequence

from rescind_fence import limits
from rescind_fence.model.operations import FAILED, Admit, State
from rescind_fence.model.refusals import Decision, NextAction, ReasonCode, refuse
from rescind_fence.records import shared_names
from rescind_fence.records.ledger import Record
from rescind_fence.transactions import Stored


def named(
    request: Admit, by_key: Sequence[Stored[Record] | None], by_name: shared_names.Rows
) -> list[Record]:
    found = [stored.record for stored in by_key if stored]
    if not request.shares_names:
        return found
    found += [stored.record for _, stored in by_name]
    others = (record for record in found if record.key != request.key)
    return sorted(others, key=lambda record: record.deciding.admitted_at)


def unacknowledged(request: Admit, flagged: Sequence[Record], named: Sequence[Record]) -> Decision | None:
    known = request.faced if request.shares_names else request.after
    unfaced = [record for record in named if record.key not in known]
    earlier = [record for record in flagged if record.key not in request.after] + unfaced
    if keys := _keys(record for record in earlier if record.deciding.state is State.COMMITTED):
        message = (
            f"earlier work committed {some(keys)}, which this may duplicate. "
            "If it is still right, acknowledge that with `after=`"
        )
        if len(request.after) == limits.NAMED_KEYS:
            message += ". With this many, do so from their own scope or one above, where it is remembered"
        return refuse(ReasonCode.PREDECESSOR_COMMITTED, message, keys=keys)
    if request.shares_names and (keys := _keys(record for record in unfaced if record.deciding.failed)):
        message = f"{some(keys)} failed, and may first have made a change that this would duplicate"
        return refuse(ReasonCode.PREDECESSOR_COMMITTED, message, current=FAILED, keys=keys)
    return None


def some(keys: Sequence[str]) -> str:
    return ", ".join(map(repr, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _keys(records: Iterable[Record]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(record.key for record in records))[: limits.NAMED_KEYS]


def unresolved(code: ReasonCode, blocking: Sequence[Record]) -> Decision:
    keys = _keys(blocking)
    attempts = [attempt for record in blocking for attempt in record.unresolved()]
    stuck = any(a.needs_person or a.look_at is None or a.state is State.NOT_FOUND for a in attempts)
    message = f"{some(keys)} may have taken effect, and must be settled first"
    if stuck:
        message += "; a person can do that with `rescind resolve`"
    action = NextAction.ASK_A_PERSON if stuck else NextAction.WAIT
    return refuse(code, message, current=attempts[0].state, keys=keys, action=action)
