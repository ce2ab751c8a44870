"""What a message says. It is read from the records at each attempt, so it is true when it is sent."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import Struct, field

from rescind import WHOLE_TENANT
from rescind_controlplane.webhooks.reading import GroupCounts, Reader
from rescind_fence import limits, timestamps
from rescind_fence.errors import Archived, Conflict, NotFound
from rescind_fence.model.inbox import Approval, GetInboxRequest, Question, RequestState
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import GetOperation, State
from rescind_fence.model.plain_receipts import GetPlainReceipt
from rescind_fence.model.receipts import GetReceipt, GroupReceipt, Receipt
from rescind_fence.model.webhooks import WebhookEvent
from rescind_fence.records import cleanups, operations
from rescind_fence.records.webhooks import DIGEST, MISSED, REQUESTS, TEST, Notice
from rescind_fence.rules import undo
from rescind_fence.transactions.codec import Unreadable

_INBOX = "#/inbox"
# From each list of a receipt.
_LISTED = 5
_STOPS = {StopKind.CANCELLED: "cancel", StopKind.PAUSED: "pause", StopKind.DEFERRED: "deferral"}
# What a digest counts, and where to see them.
_DIGESTS: dict[str, tuple[str, str]] = {
    WebhookEvent.APPROVAL: ("Approvals that were asked for", _INBOX),
    WebhookEvent.QUESTION: ("Questions that were asked", _INBOX),
    WebhookEvent.PROPOSAL: ("Proposals that were made", _INBOX),
    WebhookEvent.DOUBT: ("Operations that came to need a person", _INBOX),
    WebhookEvent.UNDO_FAILED: ("Undos that failed", "#/operations"),
    WebhookEvent.CLEANUP_FAILED: ("Clean-ups that failed", "#/operations"),
    WebhookEvent.SETTLED: ("Stops that settled", "#/"),
    WebhookEvent.CORRECTED: ("Receipts that were corrected", "#/operations"),
}


class Words(Struct, frozen=True):
    # It never holds users' text.
    title: str
    lines: list[str]
    # An address within the console.
    place: str
    data: dict[str, Any] = field(default_factory=dict)


class Message(Struct, frozen=True):
    notice: Notice
    title: str
    lines: list[str]
    url: str | None
    data: dict[str, Any]

    def body(self) -> dict[str, Any]:
        words = {"title": self.title, "text": "\n".join(filter(None, self.lines)), "url": self.url}
        at = timestamps.to_date(self.notice.at)
        return {"type": self.notice.type, "timestamp": at, "data": self.data | words}


async def write(read: Reader, notice: Notice, console: str, counts: GroupCounts) -> Message | None:
    """None for the receipt of a group that has been stopped again, which has a message of its own."""
    if notice.intent:
        words: Words | None = await _about_intent(read, notice)
    else:
        words = await _about_group(read, notice, counts) if notice.group is not None else _about_many(notice)
    if words is None:
        return None
    data = {"tenant": read.tenant, "intent": notice.intent or None} | words.data
    return Message(notice, words.title, words.lines, f"{console}/{words.place}" if console else None, data)


async def _about_intent(read: Reader, notice: Notice) -> Words:
    try:
        intent = await read(GetIntent(notice.intent))
        if notice.type in REQUESTS:
            words = await _request(read, notice)
        elif notice.type == WebhookEvent.DOUBT:
            words = await _doubt(read, notice)
        elif notice.type in (WebhookEvent.UNDO_FAILED, WebhookEvent.CLEANUP_FAILED):
            words = await _failure(read, notice)
        else:
            words = await _receipt(read, notice)
        # That of the version that it is about, which may have been replaced.
        if (version := words.data.get("version", intent.version)) != intent.version:
            intent = await read(GetIntent(notice.intent, version))
    except (NotFound, Unreadable) as error:
        why = (
            "archived"
            if isinstance(error, Archived)
            else "gone"
            if isinstance(error, NotFound)
            else "damaged"
        )
        line = f"There was a {notice.type} in the intent {notice.intent}, but its record is {why}."
        return Words("The details cannot be read", [line], _page(notice), {"missing": why})
    objective = limits.clip(intent.objective)
    named = f"Intent {notice.intent}: {objective}" if objective else f"Intent {notice.intent}"
    return Words(words.title, [named, *words.lines], words.place, {"objective": objective} | words.data)


async def _request(read: Reader, notice: Notice) -> Words:
    item = await read(GetInboxRequest(notice.intent, notice.name))
    waiting, text = item.state is RequestState.OPEN, limits.clip(item.text)
    data = {"request": item.id, "state": item.state, "waiting": waiting, "version": item.version}
    data |= {"asked_by": item.asked_by, "expires": item.expires}
    if isinstance(item, Approval):
        what, asked = "An approval", f"{item.asked_by} asked to perform {item.effect} on {item.target}."
        data |= {"operation": item.key, "effect": item.effect, "target": item.target}
    elif isinstance(item, Question):
        what, asked = "A question", f"{item.asked_by} asked:"
    else:
        what, asked = "A proposal", f"{item.asked_by} proposed:"
    lines, place = [asked, text], _in_inbox(notice.intent, request=item.id)
    if waiting:
        return Words(f"{what} is waiting", lines, place, data)
    lapsed = {RequestState.EXPIRED: "It has expired.", RequestState.VOID: "It is void."}
    ended = lapsed.get(item.state, f"It was {item.state} by {item.decided_by}.")
    return Words(f"{what} is no longer waiting", [*lines, ended], place, data)


async def _doubt(read: Reader, notice: Notice) -> Words:
    op = await read(GetOperation(notice.intent, notice.name))
    keys = read.store.intent(read.tenant, notice.intent)
    # The attempt that needs a person may not be the one that the operation shows.
    stored = await read.store.read(keys.partition, operations.operation(keys, op.key))
    attempt = next((a for a in stored.record.attempts if a.for_a_person), None) if stored else None
    data = {"operation": op.key, "effect": op.effect, "target": op.target, "version": op.version}
    data |= {"state": attempt.state if attempt else op.state, "waiting": attempt is not None}
    named = f"{op.effect} on {op.target} ({op.key})"
    if attempt is None:
        line = f"{named} is now {op.state.replace('_', ' ')}."
        return Words("An operation no longer needs a person", [line], _page(notice), data)
    line = {
        State.PARTIAL: f"{named} took effect in part.",
        State.COMMITTED: f"{named} took effect more than once.",
    }.get(attempt.state, f"It is not known whether {named} took effect.")
    return Words("An operation needs a person", [line], _in_inbox(notice.intent, operation=op.key), data)


async def _failure(read: Reader, notice: Notice) -> Words:
    keys, undoing = read.store.intent(read.tenant, notice.intent), notice.type == WebhookEvent.UNDO_FAILED
    key = undo.key_for(notice.name) if undoing else notice.name
    if (job := await read.store.read(keys.partition, cleanups.cleanup(keys, key))) is None:
        raise NotFound(key)
    effect, progress = job.record.effect, job.record.progress
    name, target, done = effect.name, effect.target, progress is cleanups.Progress.DONE
    if undoing:
        op = await read(GetOperation(notice.intent, notice.name))
        name, target, done = op.effect, op.target, op.state in (State.COMPENSATED, State.NOT_COMMITTED)
    waiting = not done and progress is cleanups.Progress.FAILED
    data = {"operation": notice.name, "effect": name, "target": target, "waiting": waiting}
    what, named = ("An undo", "The undo of") if undoing else ("A clean-up", "The clean-up")
    then = (
        "It is left to a person"
        if waiting
        else "It has since been settled"
        if done
        else "It was asked for again"
    )
    line = f"{named} {name} on {target} ({notice.name}) failed. {then}."
    return Words(
        f"{what} failed" if waiting else f"{what} no longer needs a person", [line], _page(notice), data
    )


async def _receipt(read: Reader, notice: Notice) -> Words:
    receipt = await read(GetReceipt(notice.intent, notice.epoch))
    cause = receipt.cause
    data = _account(receipt) | {"epoch": cause.epoch, "scope": cause.scope, "outcome": receipt.outcome}
    data |= {"turn": cause.turn.id if cause.turn else None, "fenced": receipt.fenced}
    # The plain form, since the full one's summary quotes errors, and those may quote arguments.
    plain = await read(GetPlainReceipt(notice.intent, notice.epoch))
    data["receipt"] = plain.text
    lists = plain.unknown, plain.done, plain.not_done
    lines = [_who(cause), plain.headline, *("\n".join(part[:_LISTED]) for part in lists), *plain.notes]
    lines += ["This is not the whole receipt."] if any(part[_LISTED:] for part in lists) else []
    if notice.type == WebhookEvent.CORRECTED:
        data["operation"] = notice.name
        lines.insert(
            0, f"The receipt had the operation {notice.name} as not found, or as not done. That has changed."
        )
        return Words("A receipt was corrected", lines, _page(notice), data)
    return Words(_settling(receipt), lines, _page(notice), data)


async def _about_group(read: Reader, notice: Notice, counts: GroupCounts) -> Words | None:
    try:
        count = partial(read.group_receipt, notice.group or WHOLE_TENANT)
        receipt, began = await counts.of((read.tenant, notice), count)
    except (Conflict, NotFound):
        return None
    if (receipt.cause.group, receipt.cause.generation) != (notice.group, notice.epoch):
        return None
    counted = timestamps.to_date(began)
    data = _account(receipt) | {"intents": sum(receipt.outcomes.values()), "counted_at": counted}
    lines = [
        f"Group {notice.group}" if notice.group else "The whole tenant",
        _who(receipt.cause),
        f"As of {counted:%Y-%m-%d %H:%M:%S} UTC: {receipt.summary}",
    ]
    place = f"#/groups/{quote(notice.group, safe='')}" if notice.group else "#/tenant"
    return Words(_settling(receipt), lines, place, data)


def _who(cause: Revocation) -> str:
    what = "stop of a turn" if cause.stops_turn else _STOPS.get(cause.kind, "change")
    where = f", of the scope {cause.scope}" if cause.scope else ""
    why = f": {limits.clip(cause.reason)}" if cause.reason else "."
    return f"The {what} was made by {cause.actor} at {cause.at:%Y-%m-%d %H:%M:%S} UTC{where}{why}"


def _settling(receipt: Receipt | GroupReceipt) -> str:
    if not receipt.fenced if isinstance(receipt, Receipt) else receipt.observed:
        return "A stop did not fence all of its work"
    return "A stop has settled" if receipt.settled else "A stop that had settled is open again"


def _account(receipt: Receipt | GroupReceipt) -> dict[str, Any]:
    cause = receipt.cause
    stop = {"stop": cause.kind, "stopped_by": cause.actor, "stopped_at": cause.at, "group": cause.group}
    return stop | {"settled": receipt.settled, "certain": receipt.certain, "counts": receipt.counts}


def _about_many(notice: Notice) -> Words:
    if notice.type == TEST:
        return Words("A test from Rescind", ["This webhook works. Nothing needs you."], _INBOX)
    if notice.type == MISSED:
        lost = f"Messages that could not be delivered here: {notice.count}."
        lines = [lost if notice.count else "Some events could not be turned into messages."]
        lines.append("The inbox has the requests and the operations that are waiting for a person.")
        return Words("Some notifications were missed", lines, _INBOX, {"count": notice.count or None})
    assert notice.type == DIGEST
    what, place = _DIGESTS[notice.name]
    since, until = timestamps.to_date(notice.since), timestamps.to_date(notice.at)
    lines = [f"From {since:%Y-%m-%d %H:%M:%S} to {until:%H:%M:%S} UTC, too many to send one by one."]
    lines += [f"Their intents include {', '.join(notice.intents)}."] if notice.intents else []
    data = {"of": notice.name, "count": notice.count, "since": since, "examples": notice.intents}
    return Words(f"{what}: {notice.count:,} more", lines, place, data)


def _page(notice: Notice) -> str:
    return f"#/intents/{quote(notice.intent, safe='')}"


def _in_inbox(intent: str, **named: str) -> str:
    return f"{_INBOX}?{urlencode({'intent': intent, **named}, quote_via=quote)}"
