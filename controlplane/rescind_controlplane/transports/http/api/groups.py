"""Stopping a group, or the whole tenant. The two have the same endpoints under different paths."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from rescind import WHOLE_TENANT
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Cursor, Handler, Limit, Section
from rescind_fence.model.groups import Action, ChangeGroup, GetGroup, GroupFence, GroupStatus, Kind, Selector
from rescind_fence.model.history import Source
from rescind_fence.model.intents import WhichPause
from rescind_fence.model.plain_receipts import PlainReceipt
from rescind_fence.model.plain_words import plain
from rescind_fence.model.receipts import (
    GroupReceipt,
    Impact,
    ListOutcomes,
    Outcome,
    OutcomePage,
    PreviewGroup,
    ReadGroupReceipt,
)
from rescind_fence.requests import Request
from rescind_fence.wire import Page

section = Section("groups")


class GroupChangeBody(Body, frozen=True, kw_only=True):
    reason: str = ""
    source: Source | None = None


class ResumeGroupBody(GroupChangeBody, frozen=True, kw_only=True):
    """`pause` is the generation of the pause to lift."""

    pause: int


def _both(
    method: str, ending: str, request: type[Request[Any]], media_type: str | None = None
) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        name = handler.__name__.removeprefix("get_")
        section(f"{method} /groups/{{group}}{ending}", request, name=name, media_type=media_type)(handler)
        name = name.replace("group", "tenant")
        return section(f"{method} /tenant{ending}", request, name=name, media_type=media_type)(handler)

    return add


def _selector(group: str | None) -> Selector:
    return Selector(Kind.TENANT) if group is None else Selector(Kind.GROUP, group)


@_both("GET", "", GetGroup)
async def get_group(ctx: HttpContext, group: str | None = None) -> GroupStatus:
    """Its fence and size, and how many members the reconciler has brought its latest stop to."""
    return await ctx(GetGroup(_selector(group)))


@_both("GET", "/impact", PreviewGroup)
async def preview_group(ctx: HttpContext, group: str | None = None, *, cursor: Cursor = None) -> Page[Impact]:
    """What a stop would touch, 200 members at a time. Add the pages up."""
    return await ctx(PreviewGroup(_selector(group), cursor))


@_both("GET", "/receipt", ReadGroupReceipt)
async def group_receipt(ctx: HttpContext, group: str | None = None) -> GroupReceipt:
    """The account of the latest cancel or pause to cover it. It reads each member that has acted."""
    return await ctx.composite.group_receipt(WHOLE_TENANT if group is None else group)


@_both("GET", "/receipt/plain", ReadGroupReceipt)
async def plain_group_receipt(ctx: HttpContext, group: str | None = None) -> PlainReceipt:
    """That receipt in words for a customer. It gives counts, and no sentences."""
    return plain(await group_receipt(ctx, group))


@_both("GET", "/outcomes", ListOutcomes)
async def group_outcomes(
    ctx: HttpContext,
    group: str | None = None,
    *,
    outcome: Outcome | None = None,
    notable: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> OutcomePage:
    """Each intent's line in the receipt. A page may be empty and still have a cursor.

    `notable` gives only those where something did or may have happened. The answer is 404 if the stop
    found no intent, and 409 if there has been another stop since the first page.
    """
    return await ctx(ListOutcomes(_selector(group), cursor, outcome, notable, limit))


@_both("GET", "/export", ListOutcomes, "text/csv")
async def export_group(ctx: HttpContext, group: str | None = None) -> AsyncGenerator[bytes, None]:
    """Every intent's line in the receipt, as CSV. If it fails half way, the connection is cut."""
    lines = ctx.composite.export_group(WHOLE_TENANT if group is None else group)
    return _encoded(await anext(lines), lines)


async def _encoded(first: str, rest: AsyncIterator[str]) -> AsyncGenerator[bytes, None]:
    yield first.encode()
    async for line in rest:
        yield line.encode()


@_both("POST", "/cancel", ChangeGroup)
async def cancel_group(ctx: HttpContext, body: GroupChangeBody, group: str | None = None) -> GroupFence:
    """Cancel every intent now in it. Answers once all are fenced."""
    return await ctx(ChangeGroup(_selector(group), Action.CANCEL, body.reason, body.source))


@_both("POST", "/pause", ChangeGroup)
async def pause_group(ctx: HttpContext, body: GroupChangeBody, group: str | None = None) -> GroupFence:
    """Fence its work and keep new work out, that of intents created later included."""
    return await ctx(ChangeGroup(_selector(group), Action.PAUSE, body.reason, body.source))


@_both("POST", "/resume", ChangeGroup)
async def resume_group(ctx: HttpContext, body: ResumeGroupBody, group: str | None = None) -> GroupFence:
    """Lift one pause. Members' own pauses stay."""
    which = WhichPause(body.pause)
    return await ctx(ChangeGroup(_selector(group), Action.RESUME, body.reason, body.source, which))
