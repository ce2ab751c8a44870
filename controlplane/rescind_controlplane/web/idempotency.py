"""Binds an Idempotency-Key to one request and one request id. The store recognises resends by that."""

import secrets
from http import HTTPStatus

from rescind_controlplane.web.problems import Rejected
from rescind_fence.store import codec
from rescind_fence.store.origin import system
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Equals, Get, Keep, Plan, Txn, optional
from rescind_fence.tokens.model import Principal

LIFETIME = 24 * 3600 * 1000


async def request_id(store: Store, principal: Principal, key: str, fingerprint: str) -> str:
    partition = store.intent(principal.tenant, key).partition
    name, fresh = partition.idempotency(principal.tenant, principal.actor, key), secrets.token_hex(12)

    def decide(bound: tuple[str, str] | None, now: int) -> Plan[str]:
        if bound is None:
            binding = Keep(name, codec.dump((fingerprint, fresh)), LIFETIME)
            return Plan(fresh, Txn([Equals(name, None, None)], [binding]))
        if bound[0] != fingerprint:
            detail = "this Idempotency-Key was used for a different request; nothing was changed"
            raise Rejected(HTTPStatus.UNPROCESSABLE_ENTITY, "key_reused", detail)
        return Plan(bound[1])

    query = optional(Get(name), codec.parser(tuple[str, str]))
    return await store.transact(partition, query, decide, system(principal.tenant))
