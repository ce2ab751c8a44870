"""Binds an Idempotency-Key to one request, one request id and, once it has succeeded, one answer.

Until the answer is kept, it is by the id that the rules recognise a resend.
"""

import asyncio
import contextlib
import secrets
from http import HTTPStatus

from msgspec.structs import replace

from rescind_controlplane.transports.http.problems import Rejected
from rescind_fence.errors import RescindError
from rescind_fence.model.tokens import Principal
from rescind_fence.records.answers import Binding, Reply
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, Txn, codec, optional, system
from rescind_fence.transactions.steps import Equals, Get, Keep

LIFETIME = 24 * 3600 * 1000

_KEEP_SECONDS = 1


class Key:
    def __init__(self, store: Store, principal: Principal, key: str) -> None:
        self._store, self._tenant = store, principal.tenant
        self._partition = store.intent(principal.tenant, key).partition
        self._name = self._partition.idempotency(principal.tenant, principal.actor, key)

    async def bind(self, fingerprint: str, intent: str) -> Binding:
        fresh = Binding(fingerprint, secrets.token_hex(12), intent=intent)

        def decide(bound: Binding | None, now: int) -> Plan[Binding]:
            if bound is None:
                return Plan(fresh, self._swap(None, fresh))
            if bound.fingerprint != fingerprint:
                detail = "this Idempotency-Key was used for a different request; nothing was changed"
                raise Rejected(HTTPStatus.UNPROCESSABLE_ENTITY, "key_reused", detail)
            return Plan(bound)

        query = optional(Get(self._name), codec.parser(Binding))
        return await self._store.transact(self._partition, query, decide, system(self._tenant))

    async def keep(self, bound: Binding, reply: Reply) -> None:
        """The first to be kept stays. The change has been made, so trouble here must not hide that."""
        txn = self._swap(bound, replace(bound, reply=reply))
        with contextlib.suppress(RescindError, TimeoutError):
            async with asyncio.timeout(_KEEP_SECONDS):
                await self._store.commit(self._partition, txn, essential=False)

    def _swap(self, before: Binding | None, after: Binding) -> Txn:
        unchanged = Equals(self._name, None, codec.dump(before) if before else None)
        return Txn([unchanged], [Keep(self._name, codec.dump(after), LIFETIME)])
