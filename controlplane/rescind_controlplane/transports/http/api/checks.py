"""Probes and seals by a process that has only HTTP. While it waits, a replica stands in for it on NATS."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from nats.aio.msg import Msg

from rescind import _values
from rescind_controlplane.transports.http import decoding
from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Section, Wait
from rescind_controlplane.transports.http.tool_calls.bodies import Noted
from rescind_fence import encoding, limits, subjects, wire
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model import findings
from rescind_fence.model.effect_checks import OfferEffects, Question, Reply
from rescind_fence.model.operations import DEFAULT_TARGET, Evidence
from rescind_fence.model.tokens import UNDO

section = Section("checks", recheck=True)

_CHECKS = 16
# After a stop they come together, and one that finds nobody waiting is not put again for a while.
_GATHER_SECONDS = 0.02


class CheckedEffect(Body, frozen=True, kw_only=True):
    name: str
    target: str = DEFAULT_TARGET


class AwaitChecksBody(Body, frozen=True, kw_only=True):
    """The effects and tools that you can probe or seal. List a former name as an effect of its own."""

    effects: Annotated[tuple[CheckedEffect, ...], Meta(min_length=1, max_length=limits.EFFECTS)]


class EffectCheck(Struct, frozen=True):
    """Did this attempt take effect? Answer within `seconds`. A seal must shut out it and every earlier one.

    If `prefer_probe`, it is running at the target and still wanted, so do not seal it if you can probe.
    """

    id: str
    effect: str
    target: str
    intent: str
    key: str
    attempt: int
    version: int
    epoch: int
    scope: str
    idempotency_key: str
    arguments: dict[str, Any]
    prefer_probe: bool
    seconds: float


class EffectChecks(Struct, frozen=True):
    checks: list[EffectCheck]


class FindingBody(Body, frozen=True, kw_only=True):
    """`absent` is proof if it is `by` a seal. If your probe or seal failed, say `unknown`."""

    by: Literal["probe", "seal"]
    found: Literal["committed", "absent", "partial", "unknown"]
    result: Any = None
    detail: str = ""


@section("POST /checks", OfferEffects)
async def await_checks(ctx: HttpContext, body: AwaitChecksBody, *, wait: Wait = 0) -> EffectChecks:
    """Wait for the reconciler to ask about operations of these effects. The list is empty after `wait`.

    Give a `wait`, and ask again at once while you look into them. An unanswered check is made again later.
    """
    pairs = [(each.name, each.target) for each in body.effects]
    if any(name.endswith(UNDO) for name, _ in pairs):
        raise Invalid("a compensation is checked by the Python process that performs it")
    bus, token = ctx.backend.wakeups.bus, decoding.bearer(ctx.http)
    checks, asked = list[EffectCheck](), asyncio.Event()

    async def receive(message: Msg) -> None:
        question = wire.decode("question", message.data, Question)
        # One with a digest is for the functions of a particular Python tool, which may act on another target.
        ours = (question.effect, question.target) in pairs and not (
            question.about and question.about.made_for
        )
        if not (ours and subjects.is_findings(message.reply)) or len(checks) >= _CHECKS:
            return
        if question.case:
            checks.append(_check(question, message.reply))
            asked.set()
        else:
            await bus.publish(message.reply, msgspec.json.encode(Reply(wire.FORMAT, token)))

    address = f"{subjects.INBOXES}.http.{secrets.token_hex(12)}"
    with ctx.backend.feeds.place(ctx.principal.tenant):
        try:
            await bus.listen(address, receive)
            async with _offered(ctx, address, pairs, wait):
                await _until(ctx, asked, wait)
        finally:
            await bus.ignore(address)
    if checks:
        # They have arguments in them, and the token may have been revoked during the wait.
        await ctx.backend.authenticate(token)
    return EffectChecks(checks)


@section("POST /checks/{check}/finding", OfferEffects)
async def answer_check(ctx: HttpContext, check: str, body: FindingBody) -> Noted:
    """Say what a probe or a seal found. One that comes late, or a second time, is ignored."""
    if not subjects.is_findings(subject := f"{subjects.FINDINGS}.{check.replace('-', '.')}"):
        raise Invalid(f"{check[:80]!r} is not the id of a check")
    found: dict[str, findings.Finding] = {
        "committed": findings.Committed(body.result),
        "absent": findings.Absent(),
        "partial": findings.Partial(body.detail),
        "unknown": findings.Unknown(body.detail),
    }
    evidence = Evidence.SEALED if body.by == "seal" else Evidence.PROBED
    # The reconciler believes it only if this token is granted the effect, in the operation's tenant.
    reply = Reply(wire.FORMAT, decoding.bearer(ctx.http), _values.for_the_ledger(found[body.found]), evidence)
    if not await (bus := ctx.backend.wakeups.bus).publish(subject, msgspec.json.encode(reply)):
        raise bus.unreachable()
    return Noted()


@contextlib.asynccontextmanager
async def _offered(
    ctx: HttpContext, address: str, pairs: list[tuple[str, str]], seconds: float
) -> AsyncIterator[None]:
    await ctx(OfferEffects(address, pairs, seconds))
    yield
    # Otherwise the addresses of finished requests would crowd out those of waiting ones.
    with contextlib.suppress(RescindError):
        await ctx(OfferEffects(address, pairs, 0))


async def _until(ctx: HttpContext, asked: asyncio.Event, seconds: float) -> None:
    """Or until the caller has gone, or the replica is stopping."""
    ends = [
        asyncio.ensure_future(end) for end in (asked.wait(), ctx.backend.closing.wait(), ctx.http.receive())
    ]
    try:
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for end in ends:
            end.cancel()
    if asked.is_set():
        await asyncio.sleep(_GATHER_SECONDS)


def _check(question: Question, reply: str) -> EffectCheck:
    case, id = question.case, reply.removeprefix(f"{subjects.FINDINGS}.").replace(".", "-")
    assert case is not None
    attempt = case.intent, case.key, case.attempt, case.version, case.epoch, case.scope, case.idempotency_key
    arguments = encoding.visible_arguments(case.arguments)
    return EffectCheck(id, question.effect, question.target, *attempt, arguments, case.spare, case.seconds)
