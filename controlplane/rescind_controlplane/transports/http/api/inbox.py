"""What waits for a person, and their decisions."""

from http import HTTPStatus
from typing import Literal

from rescind_controlplane.transports.http.api.steering import Changes
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Cursor, IfMatch, Limit, Section
from rescind_controlplane.transports.http.problems import Rejected, raise_if_refused
from rescind_fence.model import late_decisions
from rescind_fence.model.inbox import (
    AnswerQuestion,
    Approval,
    DecideApproval,
    DecideProposal,
    GetInboxRequest,
    InboxRequest,
    ListInbox,
    Propose,
    Question,
    RequestState,
)
from rescind_fence.model.intents import StopKind
from rescind_fence.model.runs import GetRun
from rescind_fence.wire import Page

section = Section("inbox")

_ONE = "/intents/{intent}/inbox/{request}"


class ReasonBody(Body, frozen=True, kw_only=True):
    reason: str = ""


class ApproveBody(ReasonBody, frozen=True, kw_only=True):
    """`valid_for` is in seconds, and counts for no longer than policy allows."""

    valid_for: float | None = None


class AnswerBody(Body, frozen=True, kw_only=True):
    answer: str


class ProposeBody(Body, frozen=True, kw_only=True):
    """One amendment or one stop; with neither, words for a person to read. A worker names its `run`."""

    reason: str
    scope: str = ""
    changes: Changes | None = None
    stop: Literal["cancelled", "paused"] | None = None
    run: str | None = None


@section("GET /intents/{intent}/inbox", ListInbox)
async def intent_inbox(
    ctx: HttpContext, intent: str, *, all: bool = False, limit: Limit = 50, cursor: Cursor = None
) -> Page[InboxRequest]:
    """One intent's open requests or, with `all`, its decided and lapsed ones too."""
    return await ctx(ListInbox(intent, list(RequestState) if all else [RequestState.OPEN], limit, cursor))


@section(f"GET {_ONE}", GetInboxRequest, name="request")
async def get_request(ctx: HttpContext, intent: str, request: str) -> InboxRequest:
    """One request, as it stands now."""
    return await ctx(GetInboxRequest(intent, request))


@section("POST /intents/{intent}/inbox", Propose, status=HTTPStatus.CREATED, if_match=IfMatch.OPTIONAL)
async def propose(ctx: HttpContext, intent: str, body: ProposeBody) -> InboxRequest:
    """Propose a change, for an owner to accept or decline."""
    authority = None if body.run is None else await ctx(GetRun(intent, body.run))
    change = body.changes.patch() if body.changes else None, StopKind(body.stop) if body.stop else None
    scope = body.scope or (authority.scope if authority else "")
    raised = await ctx(Propose(intent, scope, body.reason, *change, authority, ctx.expected_version))
    raise_if_refused(raised.refusal)
    assert raised.request is not None
    return raised.request


@section(f"POST {_ONE}/approve", DecideApproval)
async def approve(ctx: HttpContext, intent: str, request: str, body: ApproveBody) -> InboxRequest:
    """Allow one operation."""
    decided = await ctx(DecideApproval(intent, request, body.reason, True, body.valid_for))
    return _in_time(decided, RequestState.APPROVED)


@section(f"POST {_ONE}/reject", DecideApproval)
async def reject(ctx: HttpContext, intent: str, request: str, body: ReasonBody) -> InboxRequest:
    """Refuse an operation, or take back an approval. A request that holds a scope has that cancelled."""
    decided = await ctx(DecideApproval(intent, request, body.reason, False))
    if isinstance(decided, Approval) and decided.may_have_run:
        raise _too_late(decided)
    return _in_time(decided, RequestState.REJECTED)


@section(f"POST {_ONE}/answer", AnswerQuestion)
async def answer(ctx: HttpContext, intent: str, request: str, body: AnswerBody) -> InboxRequest:
    """Answer a question."""
    decided = await ctx(AnswerQuestion(intent, request, "", body.answer))
    if isinstance(decided, Question) and decided.answer not in (None, body.answer):
        raise _too_late(decided)
    return _in_time(decided, RequestState.ANSWERED)


@section(f"POST {_ONE}/accept", DecideProposal)
async def accept(ctx: HttpContext, intent: str, request: str, body: ReasonBody) -> InboxRequest:
    """Make the change that was proposed."""
    return _in_time(await ctx(DecideProposal(intent, request, body.reason, True)), RequestState.ACCEPTED)


@section(f"POST {_ONE}/decline", DecideProposal)
async def decline(ctx: HttpContext, intent: str, request: str, body: ReasonBody) -> InboxRequest:
    """Turn a proposal down."""
    return _in_time(await ctx(DecideProposal(intent, request, body.reason, False)), RequestState.DECLINED)


def _in_time(request: InboxRequest, wanted: RequestState) -> InboxRequest:
    if request.state is not wanted:
        raise _too_late(request)
    return request


def _too_late(request: InboxRequest) -> Rejected:
    return Rejected(HTTPStatus.CONFLICT, "too_late", late_decisions.explain(request))
