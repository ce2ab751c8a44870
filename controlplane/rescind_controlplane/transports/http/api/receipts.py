"""Receipts and operations, and putting them right."""

import time
from typing import Any, Literal

from msgspec.structs import asdict

from rescind._client.receipts import settle, settle_plain
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Section, Wait
from rescind_fence.model.operations import OperationEntry, Resolve, State
from rescind_fence.model.plain_receipts import GetPlainReceipt, PlainReceipt
from rescind_fence.model.receipts import GetReceipt, Receipt
from rescind_fence.model.undo import Undo, UndoReport

section = Section("receipts")


class ResolveBody(Body, frozen=True, kw_only=True):
    """With `attempt`, it is refused if there has been another since you looked."""

    state: Literal["committed", "not_committed", "partial", "compensated"]
    reason: str
    result: Any = None
    attempt: int | None = None


class UndoBody(Body, frozen=True, kw_only=True):
    scope: str = ""
    keys: tuple[str, ...] | None = None
    effect: str | None = None
    reason: str = ""
    dry_run: bool = False
    as_of: int | None = None


@section("GET /intents/{intent}/receipt", GetReceipt)
async def receipt(ctx: HttpContext, intent: str, *, epoch: int | None = None, wait: Wait = 0) -> Receipt:
    """The account of the latest revocation, or of the one with this epoch."""
    give_up = time.monotonic() + wait
    return await settle(ctx, await ctx(GetReceipt(intent, epoch)), give_up)


@section("GET /intents/{intent}/receipt/plain", GetPlainReceipt)
async def plain_receipt(
    ctx: HttpContext, intent: str, *, epoch: int | None = None, turn: str | None = None, wait: Wait = 0
) -> PlainReceipt:
    """The receipt in words for a customer: of the latest stop, of this `epoch`, or of this `turn`'s id."""
    return await settle_plain(ctx, GetPlainReceipt(intent, epoch, turn), time.monotonic() + wait)


@section("POST /intents/{intent}/operations/{key}/resolve", Resolve)
async def resolve(ctx: HttpContext, intent: str, key: str, body: ResolveBody) -> OperationEntry:
    """Attest how an operation ended, having looked at the target yourself."""
    return await ctx(Resolve(intent, key, State(body.state), body.reason, body.result, body.attempt))


@section("POST /intents/{intent}/undo", Undo)
async def undo(ctx: HttpContext, intent: str, body: UndoBody, *, wait: Wait = 0) -> UndoReport:
    """Have what the intent did compensated, latest first. A `dry_run` shows how that stands."""
    return await ctx.composite.undo(intent, wait=wait, **asdict(body))
