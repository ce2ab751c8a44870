"""Sends checks, cleanups and gateway calls to a process that has the effect, and verifies who answered."""

import asyncio
import contextlib
import logging
import random
import secrets

import msgspec
from nats.aio.msg import Msg

from rescind._shared.nats_connection import NatsConnection, is_no_responders
from rescind_controlplane.server.auth import Authenticator
from rescind_fence import subjects, wire
from rescind_fence.errors import Forbidden, Invalid
from rescind_fence.model.effect_checks import Question, Reply
from rescind_fence.model.findings import Unknown
from rescind_fence.model.tokens import Provisional
from rescind_fence.store.store import Store
from rescind_fence.transactions import keys, one
from rescind_fence.transactions.steps import Unexpired

log = logging.getLogger("rescind.reconciler")

_CANDIDATES = 64
# How many candidates are pinged at once, and how long each wave has before the next is added.
_WAVE = 8
_WAVE_SECONDS = 0.1
_PRESENCE_SECONDS = 2.0
_REPLY_MARGIN_SECONDS = 1.0


class WorkerRpc:
    def __init__(self, bus: NatsConnection, store: Store, authenticate: Authenticator) -> None:
        self._bus, self._store, self._authenticate = bus, store, authenticate
        self._inbox = f"{subjects.FINDINGS}.{secrets.token_hex(12)}"
        self._waiting: dict[str, asyncio.Future[Msg]] = {}

    async def start(self) -> None:
        await self._bus.listen(f"{self._inbox}.*", self._receive)

    async def __call__(self, tenant: str, question: Question) -> Reply | None:
        about = question.case or question.cleanup or question.forwarded
        assert about is not None
        listing = keys.answerers if question.case else keys.performers if question.cleanup else keys.gateways
        offers = one(Unexpired(listing(tenant, question.effect, question.target), _CANDIDATES), list)
        addresses = await self._store.read(self._store.home, offers)
        seconds = about.seconds + _REPLY_MARGIN_SECONDS
        if question.forwarded and (wanted := question.forwarded.request.follow):
            # A worker must not be able to have us write to any inbox that it likes.
            return await self._ask(tenant, wanted, question, seconds) if wanted in addresses else None
        random.shuffle(addresses)
        presence = Question(wire.FORMAT, question.effect, question.target, about=question.about)
        if address := await self._first_present(tenant, presence, addresses):
            reply = await self._ask(tenant, address, question, seconds)
            # It was there a moment ago, so the target may well have been asked.
            return reply or Reply(wire.FORMAT, "", Unknown("no answer that could be believed came in time"))
        return None

    async def _first_present(self, tenant: str, presence: Question, addresses: list[str]) -> str | None:
        asked: dict[asyncio.Task[Reply | None], str] = {}
        try:
            while addresses or asked:
                for address in addresses[:_WAVE]:
                    task = asyncio.create_task(self._ask(tenant, address, presence, _PRESENCE_SECONDS))
                    asked[task] = address
                addresses = addresses[_WAVE:]
                patience = _WAVE_SECONDS if addresses else None
                done, _ = await asyncio.wait(asked, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    if task.result():
                        return asked[task]
                    del asked[task]
            return None
        finally:
            for task in asked:
                task.cancel()
            await asyncio.gather(*asked, return_exceptions=True)

    async def _ask(self, tenant: str, address: str, question: Question, seconds: float) -> Reply | None:
        subject = f"{self._inbox}.{secrets.token_hex(12)}"
        waiting = self._waiting[subject] = asyncio.get_running_loop().create_future()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    if await self._bus.publish(address, msgspec.json.encode(question), subject):
                        return await self._verified(tenant, question, await waiting)
            return None
        finally:
            del self._waiting[subject]

    async def _verified(self, tenant: str, question: Question, message: Msg) -> Reply | None:
        if is_no_responders(message):
            return None
        try:
            reply = wire.decode("reply", message.data, Reply)
            wire.check_format(reply.format)
            principal = await self._authenticate(reply.token)
            if isinstance(principal, Provisional):
                raise Forbidden("its token has yet to be compared with the journal")
            if principal.tenant != tenant:
                raise Forbidden(f"{principal.actor!r} is of another tenant")
            principal.require_grant(question.effect, question.target)
        except (Invalid, Forbidden) as error:
            log.warning("a reply about the effect %r was not believed: %s", question.effect, error)
            return None
        return reply

    async def _receive(self, message: Msg) -> None:
        if (waiting := self._waiting.get(message.subject)) and not waiting.done():
            waiting.set_result(message)
