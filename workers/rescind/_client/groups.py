"""The client's calls that deal with many intents at once: groups and holds."""

import enum
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Literal

from msgspec.structs import astuple, replace

from rescind._client import group_export
from rescind._connection.connected import Connected, every
from rescind._values import choice
from rescind_fence import limits
from rescind_fence.errors import Conflict, Invalid, Unavailable
from rescind_fence.model import groups as model
from rescind_fence.model import receipts
from rescind_fence.model.groups import GroupEntry, GroupFence, GroupStatus, NameCheck
from rescind_fence.model.history import Source
from rescind_fence.model.intents import WhichPause
from rescind_fence.model.operations import State
from rescind_fence.model.receipt_summary import summarise_group
from rescind_fence.model.receipts import GroupReceipt, Impact, Outcome, OutcomePage
from rescind_fence.wire import Page


class _Everything(enum.Enum):
    WHOLE_TENANT = enum.auto()


# Names every intent of the tenant in place of a group. An empty name or None never does, to be safe.
WHOLE_TENANT: Literal[_Everything.WHOLE_TENANT] = _Everything.WHOLE_TENANT
Group = str | _Everything

_NOTABLE = 100
_SEVERITY = list(Outcome)


class GroupCalls(Connected):
    async def cancel_group(
        self, group: Group, *, reason: str = "", source: Source | str | None = None
    ) -> GroupFence:
        """Cancel every intent now in a group, or in `WHOLE_TENANT`, and return once all are fenced.

        Intents that are created later are not affected. `group_receipt` says what the work had done.
        """
        try:
            return await self._change(_group(group), model.Action.CANCEL, reason, source)
        except Unavailable as error:
            advice = "The cancel may be repeated, and then also takes intents created or reopened since."
            raise Unavailable(f"{error}. {advice}", error.result_unknown) from None

    async def pause_group(
        self, group: Group, *, reason: str = "", source: Source | str | None = None
    ) -> GroupFence:
        """Pause every intent in a group, and any that is created in it later, until `resume_group`."""
        return await self._change(_group(group), model.Action.PAUSE, reason, source)

    async def resume_group(
        self, group: Group, *, pause: int | None = None, reason: str = "", source: Source | str | None = None
    ) -> GroupFence:
        """Lift the pause whose generation is `pause`, or else the one in force. Members' own pauses stay."""
        selector = _group(group)
        return await self._change(selector, model.Action.RESUME, reason, source, self._which_pause(pause))

    async def hold(
        self, *, effect: str | None = None, label: str | None = None, reason: str = ""
    ) -> GroupFence:
        """Have the gate refuse one `effect`, or the workers with one `label`, until `release`. Runs go on."""
        return await self._change(_holdable(effect, label), model.Action.PAUSE, reason, None)

    async def release(
        self, *, effect: str | None = None, label: str | None = None, reason: str = ""
    ) -> GroupFence:
        """Lift the hold on an effect or a label."""
        selector = _holdable(effect, label)
        return await self._change(selector, model.Action.RESUME, reason, None, self._which_pause(None))

    async def holds(self, *, cursor: str | None = None) -> Page[GroupFence]:
        """List the effects and labels that are held, and the groups or the whole tenant if paused."""
        return await self._call(model.ListPaused(cursor))

    async def group(self, group: Group) -> GroupStatus:
        """Read a group's fence, size and latest changes, and how far the reconciler has got with its stop."""
        return await self._call(model.GetGroup(_group(group)))

    async def list_groups(
        self,
        *,
        prefix: str | None = None,
        text: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[GroupEntry]:
        """List the groups that have intents, by name, each with its size and its own fence.

        A name must start with `prefix`, and have each word of `text`, in any case. With `text`, a page may be
        empty and still have a cursor.
        """
        return await self._call(model.ListGroups(prefix, text, limit, cursor))

    async def check_name(
        self, *, group: str | None = None, effect: str | None = None, label: str | None = None
    ) -> NameCheck:
        """Check that a group, an effect or a label is in use. A stop or a hold accepts any name."""
        return await self._call(model.CheckName(group, effect, label))

    async def preview(self, id: str, *, scope: str = "") -> Impact:
        """Count what cancelling or pausing an intent would touch, without changing anything."""
        return await self._call(receipts.PreviewIntent(id, scope))

    async def preview_group(self, group: Group) -> Impact:
        """Count what cancelling or pausing a group would touch, without changing anything."""
        return sum([part async for part in every(self._call, receipts.PreviewGroup(_group(group)))], Impact())

    async def group_members(self, group: Group) -> list[str]:
        """List the ids of a group's intents, sorted."""
        return sorted([id async for id in every(self._call, receipts.ListMembers(_group(group)))])

    async def group_receipt(
        self, group: Group, *, progress: Callable[[int], object] | None = None
    ) -> GroupReceipt:
        """Add up the receipts of a group's latest cancel or pause, or of the whole tenant's if that is later.

        For a large group, `progress` is called now and then with the number of intents counted so far.
        """
        total = await self._call(receipts.ReadGroupReceipt(_group(group)))
        while total.cursor:
            if progress:
                progress(sum(total.outcomes.values()) + total.already_ended)
            total = _sum(total, await self._call(receipts.ReadGroupReceipt(_group(group), total.cursor)))
        settled = total.unsettled == total.failed
        unproven = total.counts[State.NOT_FOUND] or total.failed or total.unfenced
        receipt = GroupReceipt(
            summary="",
            cause=total.cause,
            settled=settled,
            certain=settled and not (unproven or total.lost_data or total.archived),
            outcomes=total.outcomes,
            already_ended=total.already_ended,
            runs=total.runs,
            dropped_tasks=total.dropped_tasks,
            cleanups=total.cleanups,
            counts=total.counts,
            needs_person=total.needs_person,
            notable=_most_severe(total.notable),
            incomplete=total.lost_data,
            archived=total.archived,
            damaged=total.damaged,
            failed=total.failed,
            unfenced=total.unfenced,
            observed=total.observed,
            ended_earlier=total.ended_earlier,
            created_since=total.created_since,
            reopened_since=total.reopened_since,
            resumed_since=total.resumed_since,
        )
        if receipt.found_nothing:
            await self._require_own_stop(group, receipt)
        return replace(receipt, summary=summarise_group(receipt, _group(group).key))

    async def group_outcomes(
        self,
        group: Group,
        *,
        outcome: Outcome | str | None = None,
        notable: bool = False,
        limit: int = 50,
        cursor: str | None = None,
    ) -> OutcomePage:
        """List each intent's line in a group's receipt. A page may be empty and still have a cursor.

        `notable` gives only those where something did or may have happened. It raises `NotFound` if the
        stop found no intent, and `Conflict` if there has been another stop since the first page.
        """
        wanted = None if outcome is None else choice(Outcome, "outcome", outcome)
        return await self._call(receipts.ListOutcomes(_group(group), cursor, wanted, notable, limit))

    async def export_group(self, group: Group) -> AsyncIterator[str]:
        """Yield every intent's line in a group's receipt as CSV, each with its line ending."""
        fetch = partial(self.group_outcomes, group, limit=limits.PAGE_ITEMS)
        page = await fetch()
        # Nothing is yielded until it is known that the stop found an intent.
        while page.cursor and not (page.items or page.damaged):
            page = await fetch(cursor=page.cursor)
        yield group_export.heading()
        while True:
            for line in (*map(group_export.row, page), *map(group_export.damaged, page.damaged)):
                yield line
            if page.cursor is None:
                break
            page = await fetch(cursor=page.cursor)
        if page.archived:
            yield group_export.archived(page.archived)

    async def _require_own_stop(self, group: Group, receipt: GroupReceipt) -> None:
        """A stop of the tenant that found nothing in a group gives that group no receipt."""
        selector = _group(group)
        if receipt.cause.group != selector.key and not (await self.group(group)).fence.last_stop:
            raise receipts.no_receipt(selector, receipt.cause, resumed=receipt.resumed_since)

    async def _change(
        self,
        selector: model.Selector,
        action: model.Action,
        reason: str,
        source: str | None,
        which: WhichPause | None = None,
    ) -> GroupFence:
        claimed = None if source is None else choice(Source, "source", source)
        return await self._call(model.ChangeGroup(selector, action, reason, claimed, which))


def _group(group: Group) -> model.Selector:
    return (
        model.Selector(model.Kind.TENANT)
        if isinstance(group, _Everything)
        else model.Selector(model.Kind.GROUP, group)
    )


def _holdable(effect: str | None, label: str | None) -> model.Selector:
    if effect is not None and label is None:
        return model.Selector(model.Kind.EFFECT, effect)
    if label is not None and effect is None:
        return model.Selector(model.Kind.LABEL, label)
    raise Invalid("name either an effect or a label")


def _sum(a: receipts.GroupReceiptPart, b: receipts.GroupReceiptPart) -> receipts.GroupReceiptPart:
    if a.cause != b.cause:
        raise Conflict("the group was stopped again while its receipt was being counted; ask again")
    return receipts.GroupReceiptPart(
        cause=a.cause,
        outcomes=dict(Counter(a.outcomes) + Counter(b.outcomes)),
        already_ended=a.already_ended + b.already_ended,
        runs=receipts.RunCounts(*map(sum, zip(astuple(a.runs), astuple(b.runs), strict=True))),
        dropped_tasks=a.dropped_tasks + b.dropped_tasks,
        cleanups=a.cleanups + b.cleanups,
        counts={state: a.counts[state] + b.counts[state] for state in a.counts},
        unsettled=a.unsettled + b.unsettled,
        needs_person=a.needs_person + b.needs_person,
        notable=_most_severe(a.notable + b.notable),
        incomplete=a.lost_data or b.lost_data,
        archived=a.archived + b.archived,
        failed=a.failed + b.failed,
        damaged=(a.damaged + b.damaged)[: limits.LISTED],
        unfenced=tuple(sorted({*a.unfenced, *b.unfenced})[: limits.LISTED]),
        observed=a.observed + b.observed,
        ended_earlier=a.ended_earlier + b.ended_earlier,
        created_since=a.created_since + b.created_since,
        reopened_since=a.reopened_since + b.reopened_since,
        resumed_since=b.resumed_since,
        cursor=b.cursor,
    )


def _most_severe(intents: list[tuple[str, Outcome]]) -> list[tuple[str, Outcome]]:
    return sorted(intents, key=lambda found: (_SEVERITY.index(found[1]), found[0]))[:_NOTABLE]
