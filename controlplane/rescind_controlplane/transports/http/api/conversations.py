"""Starting and stopping a conversation's turns. Once started, a turn is a run like any other in `agents`."""

import time
from http import HTTPStatus

from msgspec import Struct

from rescind._client.receipts import settle
from rescind._run.turn_waiting import keep_place, read_briefing
from rescind_controlplane.transports.http.api import agents
from rescind_controlplane.transports.http.context import CALL_SECONDS, HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Section, Wait
from rescind_controlplane.transports.http.problems import Rejected, raise_if_refused
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model import turns
from rescind_fence.model.briefings import Briefing, Told
from rescind_fence.model.receipts import Receipt
from rescind_fence.model.runs import OpenRun

section = Section("conversations", recheck=True)


class TurnBody(Body, frozen=True, kw_only=True):
    """`id` names the message, so that a second delivery is refused. `idle` and `lease` are in seconds.

    With no `text`, it goes on with the latest turn, or with the one that `id` names. An `observe_only` turn
    is recorded and not fenced.
    """

    text: str | None = None
    when_busy: turns.WhenBusy = turns.WhenBusy.INTERRUPT
    id: str | None = None
    groups: tuple[str, ...] = ()
    idle: float = turns.IDLE_SECONDS
    observe_only: bool = False
    lease: agents.Lease = 30


class TurnBriefing(Struct, frozen=True):
    """`text` is for the model, and is empty if there is nothing to tell.

    Once the model has had it, name the committed ones among its `operations` in an admission's `after`.
    It is `unsettled` if it tells of an outcome that may yet become known.
    """

    text: str
    operations: tuple[Told, ...]
    unsettled: bool


class OpenedTurn(agents.OpenedRun, frozen=True):
    """The run's endpoints are under `intent.id`, which is not the conversation's id once that is archived."""

    turn: str
    number: int
    briefing: TurnBriefing


class StopTurnBody(Body, frozen=True, kw_only=True):
    """Name the `turn`, so that a request that was held up does not stop the next one."""

    turn: str | None = None
    reason: str = ""


@section("POST /conversations/{conversation}/turns", turns.StartTurn, status=HTTPStatus.CREATED)
async def turn(ctx: HttpContext, conversation: str, body: TurnBody, *, wait: Wait = 5) -> OpenedTurn:
    """Start the turn that answers a message, and open its run. A worker's token needs `--turns`.

    It waits up to `wait` seconds for earlier turns, and as long again for interrupted work to settle. If it
    is refused as `turn_queued`, repeat the request at once under the same Idempotency-Key to keep its place.
    """
    started = await _take_place(ctx, conversation, body, wait)
    raise_if_refused(started.refusal, turn=started.turn)
    # The caller cannot send a heartbeat until it has the answer, so until then the lease is kept from here.
    opening = OpenRun(started.intent, started.version, scopes.ROOT, ctx.id, body.lease + CALL_SECONDS)
    opened = await ctx.send(turns.OpenTurn(opening, body.observe_only), ctx.id)

    async def renew(lease: float = opening.lease_seconds) -> None:
        await agents.renew(ctx, started.intent, ctx.id, lease, turn=started.turn)

    try:
        raise_if_refused(opened.refusal, turn=started.turn)
        assert opened.authority is not None
        assert opened.intent is not None
        found = await read_briefing(ctx, opened.authority, wait, renew) if opened.brief else Briefing()
        await renew(body.lease)
    except Rejected:
        if opened.authority:
            await agents.abandon(ctx, started.intent, ctx.id)
        raise
    briefing = TurnBriefing(found.text, found.operations, found.unsettled)
    run = ctx.id, opened.authority.epoch, opened.intent, agents.outage(opened.intent)
    return OpenedTurn(*run, started.turn, started.number, briefing)


@section("POST /conversations/{conversation}/stop", turns.StopTurn)
async def stop_turn(
    ctx: HttpContext, conversation: str, body: StopTurnBody, *, wait: Wait = 0
) -> Receipt | None:
    """Stop the latest turn, or the one named, and give the receipt of that turn alone.

    The conversation can go on. The answer is null if there is no turn, or if the one named has not begun,
    and then it never will.
    """
    give_up = time.monotonic() + wait
    receipt = await ctx(turns.StopTurn(conversation, body.turn, body.reason))
    return receipt and await settle(ctx, receipt, give_up)


async def _take_place(ctx: HttpContext, conversation: str, body: TurnBody, wait: float) -> turns.Started:
    """The run takes the id of this request, by which the rules know a resend from a second delivery."""
    if body.when_busy is turns.WhenBusy.ENQUEUE and "idempotency-key" not in ctx.http.headers:
        raise Invalid("an enqueued turn keeps its place by its Idempotency-Key; send one, made at random")
    text = None if body.text is None else turns.objective_for(body.text)
    terms = body.when_busy, body.groups, body.idle, body.observe_only
    request = turns.StartTurn(conversation, ctx.id, text, body.id, *terms)
    # The same for every resend, so that one that comes after a later message is given the first answer.
    id, give_up = limits.digest(ctx.id, request.method)[: len(ctx.id)], time.monotonic() + wait

    async def ask(again: turns.StartTurn) -> turns.Started | None:
        # A run that was opened for a caller who has gone would hold up the queue for its whole lease.
        if time.monotonic() > give_up or ctx.backend.closing.is_set() or await ctx.http.is_disconnected():
            return None
        return await ctx.send(again, id)

    return await keep_place(ask, request, await ctx.send(request, id))
