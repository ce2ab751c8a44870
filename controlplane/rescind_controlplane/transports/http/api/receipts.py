"""Receipts and operations, and putting them right."""

import time
from typing import Any, Literal

from rescind._client.receipts import settle
from rescind_controlplane.transports.http.context import Visit
from rescind_controlplane.transports.http.endpoints import Body, Cursor, Limit, Moment, Section, Wait
from rescind_fence.model.operations import (
    FoundOperation,
    GetOperation,
    ListOperations,
    OperationDetail,
    OperationEntry,
    Resolve,
    SearchOperations,
    State,
)
from rescind_fence.model.receipts import GetReceipt, Receipt
from rescind_fence.model.undo import Undo, UndoReport
from rescind_fence.wire import Page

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


@section("GET /intents/{intent}/receipt", GetReceipt)
async def receipt(visit: Visit, intent: str, *, epoch: int | None = None, wait: Wait = 0) -> Receipt:
    """The account of the latest revocation, or of the one with this epoch."""
    give_up = time.monotonic() + wait
    return await settle(visit, await visit(GetReceipt(intent, epoch)), give_up)


@section("GET /intents/{intent}/operations", ListOperations, name="operations")
async def list_operations(
    visit: Visit, intent: str, *, epoch: int | None = None, limit: Limit = 100, cursor: Cursor = None
) -> Page[OperationEntry]:
    """The ledger. To continue a receipt's list, pass its `cause.epoch` and its `cursor`."""
    return await visit(ListOperations(intent, epoch, limit, cursor))


@section("GET /intents/{intent}/operations/{key}", GetOperation, name="operation")
async def get_operation(visit: Visit, intent: str, key: str) -> OperationDetail:
    """One operation, with its arguments, result and idempotency key."""
    return await visit(GetOperation(intent, key))


@section("POST /intents/{intent}/operations/{key}/resolve", Resolve)
async def resolve(visit: Visit, intent: str, key: str, body: ResolveBody) -> OperationEntry:
    """Attest how an operation ended, having looked at the target yourself."""
    return await visit(Resolve(intent, key, State(body.state), body.reason, body.result, body.attempt))


@section("POST /intents/{intent}/undo", Undo)
async def undo(visit: Visit, intent: str, body: UndoBody, *, wait: Wait = 0) -> UndoReport:
    """Have what the intent did compensated, latest first. A `dry_run` shows how that stands."""
    return await visit.compound.undo(
        intent,
        scope=body.scope,
        keys=body.keys,
        effect=body.effect,
        reason=body.reason,
        wait=wait,
        dry_run=body.dry_run,
    )


@section("GET /operations", SearchOperations)
async def search_operations(
    visit: Visit,
    *,
    effect: str | None = None,
    state: State | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    needs_person: bool = False,
    failed: bool = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[FoundOperation]:
    """Operations of any intent, newest first. A filtered page may be empty and still have a cursor."""
    return await visit(SearchOperations(effect, state, since, until, limit, cursor, needs_person, failed))
