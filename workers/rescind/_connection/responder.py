"""Answering the control plane for this process's effects: checks, clean-ups and a gateway's calls."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace
from nats.aio.msg import Msg

from rescind import _values
from rescind._connection.calls import Caller
from rescind._effects.effect import Effect, Operation
from rescind._effects.invoke import describe, invoke
from rescind._effects.known_secrets import KnownSecrets
from rescind._effects.registry import Pair, Registry
from rescind._shared.background import Tasks
from rescind_fence import subjects, tracing, wire
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model.effect_checks import Case, CleanupRequest, OfferEffects, Question, Reply
from rescind_fence.model.findings import Committed, Finding, Unknown
from rescind_fence.model.gateways import Delegated, ForwardedCall
from rescind_fence.model.operations import Evidence
from rescind_fence.waits import until_set

log = logging.getLogger("rescind")

# Past this it stays silent, and the reconciler asks another process or asks later.
_AT_ONCE = 256


class Responder:
    def __init__(self, caller: Caller, token: str, seconds: float) -> None:
        self.address = f"{caller.inbox}.questions"
        self.tasks = Tasks()
        # Those of them that are the reconciler's. A gateway bounds workers' calls itself.
        self._checks: set[asyncio.Task[None]] = set()
        self._caller, self._token, self._seconds = caller, token, seconds
        self.registry = Registry()
        self.secrets = KnownSecrets()
        self._checkable: set[Pair] = set()
        self._performable: set[Pair] = set()
        self._changed = asyncio.Event()
        # Performs a clean-up or a compensation, and says whether it committed.
        self.perform: Callable[[Effect[..., Any], CleanupRequest], Awaitable[bool]] | None = None
        # For a gateway: performs a worker's call.
        self.serve: Callable[[Effect[..., Any], ForwardedCall], Awaitable[Delegated]] | None = None
        self.closing = False

    def offer_checks(self, effect: Effect[..., Any], operation: tuple[str, str] | None = None) -> None:
        """Offer its probe, seal and abort, and to perform its compensation."""
        if effect._compensation:
            self.offer_to_perform(effect._compensation, operation)
        if effect._hooks:
            self.registry.add(effect, operation)
            self._offer_soon(self._checkable, effect)

    def offer_to_perform(self, effect: Effect[..., Any], operation: tuple[str, str] | None = None) -> None:
        """Answer for it, and offer to perform it too."""
        self.offer_checks(effect)
        self.registry.add(effect, operation)
        self._offer_soon(self._performable, effect)

    def _offer_soon(self, offered: set[Pair], effect: Effect[..., Any]) -> None:
        if new := {(name, effect.target) for name in effect._spec.names} - offered:
            offered |= new
            self._changed.set()

    async def offer(self) -> None:
        self._changed.clear()
        checkable = list(self._checkable)
        performs = list(self._performable) if self.perform else []
        if checkable or performs:
            await self._caller.call(OfferEffects(self.address, checkable, self._seconds, performs))

    async def run(self) -> None:
        wait = self._seconds / 3
        while True:
            await until_set(self._changed, wait)
            wait = self._seconds / 3
            try:
                await self.offer()
            except Unavailable:
                wait = 0
            except RescindError as error:
                log.warning("this process cannot answer for its effects: %s", error)

    async def receive(self, message: Msg) -> None:
        question = wire.decode("question", message.data, Question)
        effect = self.registry.find((question.effect, question.target), question.about)
        if self.closing and not question.forwarded:
            return
        # The reply carries our token, so it goes to the reconciler and nowhere else.
        if not (effect and subjects.is_findings(message.reply)):
            return
        if question.forwarded or len(self._checks) < _AT_ONCE:
            task = self.tasks.spawn(self._answer(effect, question, message.reply))
            if question.case or question.cleanup:
                self._checks.add(task)
                task.add_done_callback(self._checks.discard)

    async def _answer(self, effect: Effect[..., Any], question: Question, subject: str) -> None:
        reply = Reply(wire.FORMAT, self._token)
        if question.case:
            with tracing.continuing(f"check {effect.name}", question.traceparent, key=question.case.key):
                reply = await self._check(effect, question.case)
        elif question.cleanup:
            reply = await self._clean_up(effect, question.cleanup)
        elif question.forwarded and self.serve:
            reply = Reply(wire.FORMAT, self._token, delegated=await self.serve(effect, question.forwarded))
        await self._caller.bus.publish(subject, msgspec.json.encode(reply))

    async def _clean_up(self, effect: Effect[..., Any], cleanup: CleanupRequest) -> Reply:
        done = self.perform is not None and await self.perform(effect, cleanup)
        return Reply(wire.FORMAT, self._token, Committed() if done else Unknown())

    async def _check(self, effect: Effect[..., Any], case: Case) -> Reply:
        hooks, aborted = effect._hooks, False
        preferred = ("probe", "seal") if case.spare else ("seal", "probe")
        way = next((kind for kind in preferred if kind in hooks), None)
        operation = Operation(**{name: getattr(case, name) for name in Operation.__struct_fields__})
        operation = replace(
            operation,
            handle=_values.for_a_hook("the handle", _values.Encoded.of_stored(case.handle)),
            undoes=effect._restore_original(case.undoes),
        )
        stored = _values.Encoded.of_stored(case.arguments)
        hide = self.secrets.of(case.intent)
        finding: Any = None
        try:
            async with asyncio.timeout(case.seconds):
                if case.abort and "abort" in hooks:
                    try:
                        await invoke(hooks["abort"], operation, effect._bind_stored("abort", stored))
                        aborted = True
                    except Exception:
                        # It may have failed because the work had already ended, which a look will show.
                        trace = _values.redact(traceback.format_exc(), hide)
                        log.warning("the abort of %r failed\n%s", effect.name, trace)
                if way:
                    finding = await invoke(hooks[way], operation, effect._bind_stored(way, stored))
                    if not isinstance(finding, Finding):
                        finding = Unknown(
                            f"the {way} returned {type(finding).__name__}, not a rescind.Finding"
                        )
        except Exception as error:
            finding = Unknown(f"the {way or 'abort'} failed with {describe(error)}")
        evidence = Evidence.SEALED if way == "seal" else Evidence.PROBED
        found = finding and _values.for_the_ledger(finding, hide=hide)
        return Reply(wire.FORMAT, self._token, found, evidence, aborted)
