"""What is kept about tool calls: the latest under each id, and how many like ones there have been."""

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.checkpoints import CheckpointOwner, Label
from rescind_fence.model.tool_calls import IdentifyCall
from rescind_fence.records import checkpoints, intent_marks, operations
from rescind_fence.transactions import IntentKeys, Query, codec, index, queries
from rescind_fence.transactions.steps import Empty, Equals, Guard, Put, Span, Write

_CALL = "call"


class Use(Struct, frozen=True, array_like=True):
    """A use of a call id."""

    written: str
    key: str


def use(keys: IntentKeys, request: IdentifyCall) -> Query[Use | None]:
    return queries.record(keys.values, _use_field(request, request.position), Use)


def save_use(keys: IntentKeys, request: IdentifyCall, key: str) -> list[Write]:
    """Also without its position, since a history may be stored without that."""
    text = codec.dump(Use(request.written, key))
    return [Put(keys.values, _use_field(request, position), text) for position in {request.position, ""}]


def count(keys: IntentKeys, request: IdentifyCall) -> Query[int]:
    """No like call with a lower number is left to make. It may lag, so it needs no guard."""
    return queries.number(keys.values, _count_field(request)).map(lambda found: found or 0)


def save_count(keys: IntentKeys, request: IdentifyCall, number: int) -> Write:
    return Put(keys.values, _count_field(request), str(number))


def unanswered(request: IdentifyCall) -> list[Span]:
    stems, task = dict.fromkeys((request.stem, *request.spellings)), request.authority.mandate.task
    return [span for stem in stems for span in operations.unanswered(stem, task, request.scope)]


def no_like_call(keys: IntentKeys, request: IdentifyCall) -> list[Guard]:
    """With no operation under the first number either, these leave the call nothing to replay or retry."""
    guards = [intent_marks.all_calls_marked(keys), Equals(keys.values, _count_field(request), None)]
    guards += (Empty(keys.index, span) for span in unanswered(request))
    if request.call_id and (request.position or request.may_replay):
        guards.append(Equals(keys.values, _use_field(request, request.position), None))
        for key in keys_from_id(request):
            retries = checkpoints.up_to(*_retry_label(keys, request, key), request.authority.version)
            guards += operations.unchanged(keys, key, None), Empty(keys.index, retries)
    return guards


def keys_from_id(request: IdentifyCall) -> list[str]:
    """Stored operations may have keys that were made from their call ids."""
    return [f"{stem}:{request.call_id[:12]}" for stem in (request.stem, *request.spellings)]


def retry_of(keys: IntentKeys, request: IdentifyCall, key: str) -> Query[str]:
    """Such a call that was a retry kept the key that it met in a checkpoint."""
    found = checkpoints.latest(keys, *_retry_label(keys, request, key), request.authority.version)
    return found.map(lambda item: item.record.value if item and isinstance(item.record.value, str) else key)


def claimed(keys: IntentKeys, key: str) -> Query[bool]:
    return queries.text(keys.values, index.join(_CALL, "claimed", key)).map(bool)


def claim(keys: IntentKeys, key: str) -> Write:
    """It has no position to tell its replay from a later call that reuses its id, so one call gets it."""
    return Put(keys.values, index.join(_CALL, "claimed", key), "1")


def _retry_label(keys: IntentKeys, request: IdentifyCall, key: str) -> tuple[CheckpointOwner, Label]:
    owner = CheckpointOwner(keys.id, request.authority.mandate.task, request.scope)
    return owner, Label(f"retry {limits.digest(key)[:24]}")


def _use_field(request: IdentifyCall, position: str) -> str:
    """With no position to tell them apart, agents in other tasks and scopes may well use the same id."""
    where = position or (request.authority.mandate.task, request.scope)
    return index.join(_CALL, limits.digest(request.call_id, where))


def _count_field(request: IdentifyCall) -> str:
    return index.join(_CALL, limits.digest(request.stem, request.authority.mandate.task, request.scope))
