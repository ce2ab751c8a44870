"""What a message says. It is read from the records at each attempt, so it is true when it is sent."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from msgspec import Struct, field
from msgspec.structs import replace

from rescind import WHOLE_TENANT
from rescind_controlplane.webhooks.notices import AWAITED_DAYS
from rescind_controlplane.webhooks.reading import GroupCounts, Reader
from rescind_fence import limits, timestamps
from rescind_fence.errors import Archived, Conflict, NotFound, Unavailable
from rescind_fence.model.inbox import Approval, GetInboxRequest, Question, RequestState
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.operations import GetOperation, State
from rescind_fence.model.plain_receipts import GetPlainReceipt
from rescind_fence.model.receipts import GetReceipt, GroupReceipt, Receipt
from rescind_fence.model.webhooks import WebhookEvent
from rescind_fence.records import cleanups, operations
from rescind_fence.records.cleanups import Progress
from rescind_fence.records.webhooks import DIGEST, MISSED, REQUESTS, TEST, Notice
from rescind_fence.rules import outstanding, undo
from rescind_fence.transactions import together
from rescind_fence.transactions.codec import Unreadable

_INBOX = "#/inbox"
# It leads with all that needs a person, failed undos included.
_FLEET = "#/"
# From each list of a receipt.
_LISTED = 5
_STOPS = {StopKind.CANCELLED: "cancel", StopKind.PAUSED: "pause", StopKind.DEFERRED: "deferral"}
# What a digest counts, and where to see them. Where no page lists them, it links to its first example.
_DIGESTS: dict[str, tuple[str, str]] = {
    WebhookEvent.APPROVAL: ("Approvals that were asked for", _INBOX),
    WebhookEvent.QUESTION: ("Questions that were asked", _INBOX),
    WebhookEvent.PROPOSAL: ("Proposals that were made", _INBOX),
    WebhookEvent.DOUBT: ("Operations that came to need a person", _INBOX),
    WebhookEvent.UNDO_FAILED: ("Undos that failed", _FLEET),
    WebhookEvent.CLEANUP_FAILED: ("Clean-ups that failed", ""),
    WebhookEvent.WAITING: ("Stops that came to wait for a person", _INBOX),
    WebhookEvent.SETTLED: ("Stops that settled", _FLEET),
    WebhookEvent.CORRECTED: ("Receipts that were corrected", ""),
}


class Words(Struct, frozen=True):
    # It never holds users' text.
    title: str
    lines: list[str]
    # An address within the console.
    place: str
    data: dict[str, Any] = field(default_factory=dict)
    # The intent or the group that it is about, as a first line.
    subject: str = ""


class Message(Struct, frozen=True):
    notice: Notice
    title: str
    lines: list[str]
    url: str | None
    data: dict[str, Any]
    subject: str = ""

    def body(self) -> dict[str, Any]:
        words = {"title": self.title, "text": "\n".join(self.lines), "url": self.url}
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
    # Users' text cannot begin a line of its own, where it would pass for ours.
    subject, *lines = (" ".join(line.split()) for line in (words.subject, *words.lines))
    url = f"{console}/{words.place}" if console else None
    return Message(notice, words.title, list(filter(None, (subject, *lines))), url, data, subject)


async def _about_intent(read: Reader, notice: Notice) -> Words:
    try:
        intent = await read(GetIntent(notice.intent))
        if notice.type in REQUESTS:
            words = await _request(read, notice)
        elif notice.type == WebhookEvent.DOUBT:
            words = await _doubt(read, notice)
        elif notice.type in (WebhookEvent.UNDO_FAILED, WebhookEvent.CLEANUP_FAILED):
            words = await _failure(read, notice, erased=intent.erased_at is not None)
        else:
            words = await _receipt(read, notice)
        # That of the version that it is about, which may have been replaced.
        if (version := words.data["version"]) != intent.version:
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
    return replace(words, data={"objective": objective} | words.data, subject=named)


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
    lines, place = [asked, text and f"> {text}"], _in_inbox(notice.intent, request=item.id)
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


async def _failure(read: Reader, notice: Notice, *, erased: bool) -> Words:
    keys, undoing = read.store.intent(read.tenant, notice.intent), notice.type == WebhookEvent.UNDO_FAILED
    key = undo.key_for(notice.name) if undoing else notice.name
    operation = partial(operations.operation, keys)
    query = together(cleanups.cleanup(keys, key), operation(key), operation(notice.name))
    stored, tried, named = await read.store.read(keys.partition, query)
    if stored is None:
        raise NotFound(key)
    job, original = stored.record, named.record if undoing and named else None
    failed = replace(job, progress=Progress.FAILED)
    stands = outstanding.setback(failed, tried.record if tried else None, original) is not None
    what = "An undo" if undoing else "A clean-up"
    title, waiting = f"{what} no longer needs a person", False
    if job.progress is Progress.DONE or not stands:
        then = "It has since been settled"
    elif job.progress is not Progress.FAILED:
        then = "It was asked for again"
    elif erased:
        title, then = f"{what} failed", "The intent has been erased, so nothing more can be recorded of it"
    else:
        title, then, waiting = f"{what} failed", "It is left to a person", True
    op = await read(GetOperation(notice.intent, notice.name)) if undoing else None
    name, target = (op.effect, op.target) if op else (job.effect.name, job.effect.target)
    data = {"operation": notice.name, "effect": name, "target": target, "waiting": waiting}
    data["version"] = op.version if op else job.authority.version
    line = f"The {'undo of' if undoing else 'clean-up'} {name} on {target} ({notice.name}) failed. {then}."
    return Words(title, [line], _page(notice), data)


async def _receipt(read: Reader, notice: Notice) -> Words:
    receipt = await read(GetReceipt(notice.intent, notice.epoch))
    cause = receipt.cause
    data = _account(receipt, cause) | {"epoch": cause.epoch, "scope": cause.scope, "outcome": receipt.outcome}
    data |= {"turn": cause.turn.id if cause.turn else None, "fenced": receipt.fenced}
    # The one that was stopped. A cancel or an amendment makes the next.
    data["version"] = cause.ends_versions_through or cause.version
    # The plain form, since the full one's summary quotes errors, and those may quote arguments.
    plain = await read(GetPlainReceipt(notice.intent, notice.epoch))
    data["receipt"] = plain.text
    lists = plain.unknown, plain.done, plain.not_done
    listed = (f"- {line}" for part in lists for line in part[:_LISTED])
    lines = [_who(cause), plain.headline, *listed, *plain.notes, *_last_word(notice, receipt)]
    lines += ["This is not the whole receipt."] if any(part[_LISTED:] for part in lists) else []
    # By the time that it is read, the latest receipt may be of another stop.
    place = f"{_page(notice)}?receipt={cause.epoch}"
    if notice.type == WebhookEvent.CORRECTED:
        data["operation"] = notice.name
        lines.insert(
            0, f"The receipt had the operation {notice.name} as not found, or as not done. That has changed."
        )
        return Words("A receipt was corrected", lines, place, data)
    return Words(_settling(notice, receipt), lines, place, data)


async def _about_group(read: Reader, notice: Notice, counts: GroupCounts) -> Words | None:
    group = notice.group or ""
    if (stops := await read.stops(group, notice.epoch)) is None:
        return None
    own, latest = stops
    try:
        count = partial(read.group_receipt, group or WHOLE_TENANT)
        receipt, began = await counts.of((read.tenant, notice, latest.generation), count)
    except NotFound:
        return None
    except Conflict as error:
        raise Unavailable("a group was stopped again while its receipt was being counted") from error
    counted = timestamps.to_date(began)
    data = _account(receipt, own) | {"intents": sum(receipt.outcomes.values()), "counted_at": counted}
    later = "" if receipt.cause.at == own.at else "A later stop covers the group, and this is its account."
    lines = [_who(own), later, receipt.summary, f"Counted at {counted:%Y-%m-%d %H:%M:%S} UTC."]
    subject = f"Group {group}" if group else "The whole tenant"
    lines += _last_word(notice, receipt)
    return Words(_settling(notice, receipt), lines, _group_page(group), data, subject)


def _who(cause: Revocation) -> str:
    what = "stop of a turn" if cause.stops_turn else _STOPS.get(cause.kind, "change")
    where = f", of the scope {cause.scope}" if cause.scope else ""
    why = f": {limits.clip(cause.reason)}" if cause.reason else "."
    return f"The {what} was made by {cause.actor} at {cause.at:%Y-%m-%d %H:%M:%S} UTC{where}{why}"


def _settling(notice: Notice, receipt: Receipt | GroupReceipt) -> str:
    if not receipt.fenced if isinstance(receipt, Receipt) else receipt.observed:
        return "A stop did not fence all of its work" + ", and needs a person" * bool(receipt.needs_person)
    if not _matched(receipt):
        return "A stop matched nothing"
    if notice.type == WebhookEvent.SETTLED:
        return "A stop has settled" if receipt.settled else "A stop that had settled is open again"
    if receipt.needs_person:
        return "A stop is waiting for a person"
    return "A stop is no longer waiting for a person" if receipt.settled else "A stop has not settled"


def _last_word(notice: Notice, receipt: Receipt | GroupReceipt) -> list[str]:
    line = f"It has not settled in {AWAITED_DAYS} days, and no message will be sent when it does."
    return [line] if notice.last and not receipt.settled else []


def _matched(receipt: Receipt | GroupReceipt) -> bool:
    return not (receipt.cause.scope_unused if isinstance(receipt, Receipt) else receipt.found_nothing)


def _account(receipt: Receipt | GroupReceipt, cause: Revocation) -> dict[str, Any]:
    stop = {"stop": cause.kind, "stopped_by": cause.actor, "stopped_at": cause.at, "group": cause.group}
    state = {"settled": receipt.settled, "certain": receipt.certain, "waiting": receipt.needs_person > 0}
    return stop | state | {"matched": _matched(receipt), "counts": receipt.counts}


def _about_many(notice: Notice) -> Words:
    if notice.type == TEST:
        return Words("A test from Rescind", ["This webhook works. Nothing needs you."], _INBOX)
    if notice.type == MISSED:
        lost = f"Messages that could not be delivered here: {notice.count}."
        lines = [lost if notice.count else "Some events could not be turned into messages."]
        lines.append("The console lists the requests, operations and undos that are waiting for a person.")
        return Words("Some notifications were missed", lines, _FLEET, {"count": notice.count or None})
    assert notice.type == DIGEST
    what, place = _DIGESTS[notice.name]
    if notice.unfenced:
        what, place = "Stops that did not fence all of their work", ""
    if groups := notice.groups:
        what = what.replace("Stops", "Stops of groups" if groups[0] else "Stops of the whole tenant")
        place = "#/groups" if groups[1:] else _group_page(groups[0])
    since, until = timestamps.to_date(notice.since), timestamps.to_date(notice.at)
    lines = [f"From {since:%Y-%m-%d %H:%M:%S} to {until:%H:%M:%S} UTC, too many to send one by one."]
    lines += [f"Their intents include {', '.join(notice.intents)}."] if notice.intents else []
    lines += [f"Their groups include {', '.join(groups)}."] if any(groups) else []
    data = {"of": notice.name, "count": notice.count, "since": since, "examples": notice.intents}
    title = f"{what}: {notice.count:,} more"
    return Words(title, lines, place or _page(notice), data | {"groups": groups})


def _page(notice: Notice) -> str:
    return f"#/intents/{quote(notice.intent or notice.intents[0], safe='')}"


def _group_page(group: str) -> str:
    return f"#/groups/{quote(group, safe='')}" if group else "#/tenant"


def _in_inbox(intent: str, **named: str) -> str:
    return f"{_INBOX}?{urlencode({'intent': intent, **named}, quote_via=quote)}"
