"""Issuing, finding and revoking tokens."""

import hmac

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Conflict, Forbidden, NotFound
from rescind_fence.store import codec, index, keys
from rescind_fence.store.origin import Origin
from rescind_fence.store.store import Store
from rescind_fence.store.txn import Add, Drop, Equals, Get, Join, Plan, Put, Query, Remove, Txn, one, optional
from rescind_fence.tokens.model import TOKEN_ID_LENGTH, CreateToken, Hello, ListTokens, Principal, RevokeToken
from rescind_fence.wire import Page

_PAGE = 200


class _Stored(Struct):
    digest: str
    principal: Principal


async def find(store: Store, digest: str) -> Principal | None:
    # A cancel must get in while the store is unverified. But it is then no judge of what is unknown.
    query = _token(digest[:TOKEN_ID_LENGTH])
    stored = await store.read(store.home, query, "either") or await store.read(store.home, query)
    return stored.principal if stored and hmac.compare_digest(stored.digest, digest) else None


def exists(id: str) -> Query[bool]:
    """In the home partition. False once the token has been revoked."""
    return one(Get(keys.TOKENS, id), bool)


async def hello(store: Store, origin: Origin, request: Hello) -> Principal:
    # The answer sets the caller's clock, so it must follow a fresh word from the store.
    await store.read(store.home, _token(origin.principal.id), "either")
    return origin.principal


async def create(store: Store, origin: Origin, request: CreateToken) -> Principal:
    id = request.digest[:TOKEN_ID_LENGTH]
    principal = Principal(
        id,
        _tenant(origin, request.tenant),
        request.actor,
        request.role,
        request.grants,
        worker_class=request.worker_class,
    )

    def decide(existing: _Stored | None, now: int) -> Plan[Principal]:
        if existing:
            raise Conflict(f"a token with the id {id} already exists")
        txn = Txn([Equals(keys.TOKENS, id, None)])
        txn.write(Put(keys.TOKENS, id, codec.dump(_Stored(request.digest, principal))))
        txn.write(Add(keys.TOKEN_INDEX, index.join(principal.tenant, id)))
        return Plan(principal, txn, remember=True)

    return await store.transact(store.home, _token(id), decide, origin, once=Principal, essential=False)


async def revoke(store: Store, origin: Origin, request: RevokeToken) -> Principal:
    def decide(stored: _Stored | None, now: int) -> Plan[Principal]:
        if not stored or not (origin.principal.root or stored.principal.tenant == origin.principal.tenant):
            raise NotFound(f"there is no token with the id {request.id!r}")
        listed = index.join(stored.principal.tenant, request.id)
        txn = Txn(writes=[Drop(keys.TOKENS, request.id), Remove(keys.TOKEN_INDEX, listed)])
        return Plan(stored.principal, txn, remember=True)

    return await store.transact(store.home, _token(request.id), decide, origin, once=Principal)


async def page(store: Store, origin: Origin, request: ListTokens) -> Page[Principal]:
    spans = index.resume([index.starting(index.join(_tenant(origin, request.tenant), ""))], request.cursor)
    rows = await store.read(store.home, one(Join(keys.TOKEN_INDEX, spans, _PAGE + 1, keys.TOKENS), list))
    items = limits.fit(codec.parser(_Stored)(stored).principal for _, stored in rows[:_PAGE])
    return Page(items, index.cursor_after(rows, len(items)))


def _token(id: str) -> Query[_Stored | None]:
    return optional(Get(keys.TOKENS, id), codec.parser(_Stored))


def _tenant(origin: Origin, named: str | None) -> str:
    own = origin.principal.tenant
    if named not in (None, own) and not origin.principal.root:
        raise Forbidden(f"this token manages the tenant {own!r}; other tenants need the root token")
    return named or own
