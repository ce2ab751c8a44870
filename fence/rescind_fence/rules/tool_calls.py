"""The one rule for whether a tool call is the same as an earlier one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rescind_fence.model.tool_calls import IdentifyCall
from rescind_fence.records import operations
from rescind_fence.records.ledger import Record
from rescind_fence.records.tool_calls import Use


class Earlier(NamedTuple):
    """What the ledger has of calls like this one."""

    # The latest use of its id, at its position if it has one.
    use: Use | None
    # Operations whose keys were made from its id, and that no replay has claimed.
    from_id: Sequence[str]
    unanswered: Sequence[str]
    records: Mapping[str, Record]


def same_as(request: IdentifyCall, earlier: Earlier) -> str | None:
    """The key of the operation that this call replays or retries. None for a new call."""
    use, found = earlier.use, earlier.records
    if request.position or request.may_replay:
        own = [use.key] if use and use.written == request.written else earlier.from_id
        # A call that failed runs again, as it would without a gate.
        if replayed := [key for key in own if key not in found or _fits(request, found[key])]:
            return replayed[0]
    if request.authority.mandate.observed:
        # Its model is not told of calls that went unanswered, so a like call runs, as it would with no gate.
        return None
    waiting = (found[key] for key in earlier.unanswered if key not in request.awaited)
    retried = (
        record for record in waiting if operations.unanswered_entries(record) and _fits(request, record)
    )
    return next((record.key for record in retried), None)


def _fits(request: IdentifyCall, record: Record) -> bool:
    attempt = record.deciding
    return not attempt.failed and attempt.secrets in ("", request.secrets)
