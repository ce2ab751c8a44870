"""The client's calls that deal with many intents at once: groups and holds."""

import enum
from collections import Counter
from collections.abc import Callable
from typing import Literal

from msgspec.structs import astuple, replace

from rescind._connection.connected import Connected, every
from rescind._values import choice
from rescind_fence import limits
from rescind_fence.errors import Conflict, Invalid, Unavailable
from rescind_fence.model import groups as model
from rescind_fence.model import receipts
from rescind_fence.model.groups import GroupFence, GroupStatus
from rescind_fence.model.history import Source
from rescind_fence.model.intents import WhichPause
from rescind_fence.model.operations import State
from rescind_fence.model.receipt_summary import summarise_group
from rescind_fence.model.receipts import GroupReceipt, Impact, Outcome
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
        """Add up the receipts of a group's latest cancel or pause.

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
        )
        return replace(receipt, summary=summarise_group(receipt))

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
        cursor=b.cursor,
    )


def _most_severe(intents: list[tuple[str, Outcome]]) -> list[tuple[str, Outcome]]:
    return sorted(intents, key=lambda found: (_SEVERITY.index(found[1]), found[0]))[:_NOTABLE]
