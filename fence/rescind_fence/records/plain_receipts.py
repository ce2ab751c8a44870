"""What a plain receipt reads besides the full one: sentences, and calls that never became operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rescind_fence import encoding
from rescind_fence.model.inbox import InboxRequest
from rescind_fence.model.intents import Revocation
from rescind_fence.model.operations import Admit
from rescind_fence.model.plain_lines import one_line
from rescind_fence.records import inbox, operations, receipts
from rescind_fence.records.ledger import Attempt, Bucket, Record
from rescind_fence.transactions import IntentKeys, Query, Stored, index, queries
from rescind_fence.transactions.steps import Add, Put, Write

_STOPPED = "stopped-call"


class Listed(NamedTuple):
    """Some of a receipt's operations, each with the attempt that decides it there."""

    items: list[tuple[Record, Attempt]]
    whole: bool


def listed(keys: IntentKeys, cause: Revocation, buckets: Sequence[Bucket], limit: int) -> Query[Listed]:
    scope, epoch, since = cause.scope, cause.epoch, cause.since
    spans = [index.at(it, scope, since=since, before=epoch) for it in operations.families(buckets, since)]

    def parse(rows: list[tuple[str, Stored[Record]]]) -> Listed:
        found = ((it.record, receipts.shown(at, it.record, scope, epoch, since)) for at, it in rows[:limit])
        return Listed([(record, attempt) for record, attempt in found if attempt], len(rows) <= limit)

    return operations.indexed(keys, spans, limit + 1).map(parse)


def sentence(keys: IntentKeys, key: str, fingerprint: str) -> Query[str]:
    return queries.text(keys.values, _sentence_field(key, fingerprint)).map(lambda found: found or "")


def save_sentence(keys: IntentKeys, request: Admit, fingerprint: str) -> list[Write]:
    words = request.sentence and one_line(request.sentence)
    return [Put(keys.values, _sentence_field(request.key, fingerprint), words)] if words else []


def save_asked_sentence(keys: IntentKeys, request: Admit) -> list[Write]:
    if not request.sentence:
        return []
    effect = request.effect
    return save_sentence(keys, request, asked_fingerprint(effect.name, effect.target, request.arguments))


def asked_fingerprint(effect: str, target: str, arguments: dict[str, Any]) -> str:
    """Stands for a call that awaits approval, since its request does not have the call's own fingerprint."""
    return encoding.fingerprint(effect, target, encoding.visible_arguments(arguments), "")


def _sentence_field(key: str, fingerprint: str) -> str:
    return index.join("sentence", key, fingerprint)


def save_stopped(keys: IntentKeys, request: Admit) -> list[Write]:
    """A stop refused this call. Its sentence is not kept: the intent's content may have been erased."""
    name = index.join(request.effect.name, request.key)
    members = index.along(_STOPPED, request.scope, request.authority.epoch, name)
    return [Add(keys.index, member) for member in members]


def stopped(keys: IntentKeys, cause: Revocation, limit: int) -> Query[list[tuple[str, str]]]:
    """The effect and the key of calls that this stop, or an earlier one, refused."""
    span = index.at(_STOPPED, cause.scope, since=cause.since, before=cause.epoch)
    found = queries.members(keys.index, [span], limit)
    return found.map(lambda members: [(it.split("\0")[-2], it.split("\0")[-1]) for it in members])


def requests(keys: IntentKeys, ids: Sequence[str]) -> list[Query[InboxRequest | None]]:
    return [inbox.item(keys, id).map(lambda found: found.record if found else None) for id in ids]
