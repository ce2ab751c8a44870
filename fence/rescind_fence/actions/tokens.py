"""Issuing, finding, rotating and revoking tokens."""

import asyncio
import hmac

from msgspec import Struct
from msgspec.structs import astuple, replace

from rescind_fence import limits, timestamps
from rescind_fence.actions.damage import Damaged, page_of, unless_damaged
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, Forbidden, Invalid, NotFound
from rescind_fence.model import tokens as model
from rescind_fence.store.store import Store, Unverified
from rescind_fence.transactions import RequestContext, codec, index, keys, queries
from rescind_fence.transactions.steps import Add, Drop, Equals, Get, Put, Remove, Write
from rescind_fence.transactions.txn import Plan, Query, Txn, one, together
from rescind_fence.wire import Page

_PAGE = 200
# With an id, the field that says its token was removed. No id that a caller names can contain it.
_REMOVED = "removed\0"
# With an id, the field that names the token that it was rotated to.
SUCCESSOR = "successor\0"


class StoredToken(Struct):
    digest: str
    principal: model.Principal
    # The id of the token that it was rotated from.
    replaces: str = ""


class _Rotation(Struct):
    old: codec.Stored[StoredToken] | None
    taken: StoredToken | None
    # The token that the old one had replaced.
    earlier: StoredToken | None


async def find(store: Store, digest: str) -> model.Principal | None:
    query = _token(digest[: model.TOKEN_ID_LENGTH])
    try:
        stored = await store.read(store.home, query)
    except Unverified:
        # A cancel must get in meanwhile. But the store is then no judge of what is unknown.
        stored = await store.read(store.home, query, "either")
        if stored and hmac.compare_digest(stored.digest, digest):
            return model.Provisional(*astuple(stored.principal))
        raise
    return stored.principal if stored and hmac.compare_digest(stored.digest, digest) else None


def works(id: str, now: int) -> Query[bool]:
    """In the home partition. False once the token has been revoked, or rotated and its grace is over."""
    return _token(id).map(lambda stored: stored is not None and not stored.principal.ended(now))


@serves(model.Hello)
async def hello(store: Store, ctx: RequestContext, request: model.Hello) -> model.Principal:
    # The answer sets the caller's clock, so it must follow a fresh word from the store.
    await store.read(store.home, _token(ctx.principal.id), "either")
    return ctx.principal


@serves(model.CreateToken)
async def create(store: Store, ctx: RequestContext, request: model.CreateToken) -> model.Principal:
    principal = _principal(ctx, request)

    def decide(existing: StoredToken | None, now: int) -> Plan[model.Principal]:
        return Plan(principal, _issue(StoredToken(request.digest, principal), existing), remember=True)

    query = _token(principal.id)
    return await store.transact(store.home, query, decide, ctx, once=model.Principal, essential=False)


@serves(model.DeclareToken)
async def declare(store: Store, ctx: RequestContext, request: model.DeclareToken) -> model.Principal | None:
    """Make the token, or bring its grants and class up to date."""
    digest, wanted = request.wanted.digest, _principal(ctx, request.wanted)
    id = wanted.id

    def decide(
        found: tuple[codec.Stored[StoredToken] | None, bool], now: int
    ) -> Plan[model.Principal | None]:
        stored, removed = found
        if stored is None:
            if removed:
                return Plan(None)
            txn = _issue(StoredToken(digest, wanted), None)
            txn.require(Equals(keys.TOKENS, _REMOVED + id, None))
            return Plan(wanted, txn)
        old = stored.record.principal
        same = (old.tenant, old.actor, old.role) == (wanted.tenant, wanted.actor, wanted.role)
        if not (same and hmac.compare_digest(stored.record.digest, digest)):
            raise Conflict(f"the token {id} has another tenant, actor or role; those take a new token")
        new = replace(wanted, ends_at=old.ends_at)
        if new == old:
            return Plan(old)
        put = Put(keys.TOKENS, id, codec.dump(replace(stored.record, principal=new)))
        return Plan(new, Txn([Equals(keys.TOKENS, id, stored.text)], [put]))

    query = together(queries.stored(keys.TOKENS, id, StoredToken), one(Get(keys.TOKENS, _REMOVED + id), bool))
    return await store.transact(store.home, query, decide, ctx, essential=False)


@serves(model.RotateToken)
async def rotate(store: Store, ctx: RequestContext, request: model.RotateToken) -> model.Principal:
    id = request.digest[: model.TOKEN_ID_LENGTH]

    async def load() -> _Rotation:
        named = queries.stored(keys.TOKENS, request.id, StoredToken)
        old, taken = await store.read(store.home, together(named, _token(id)))
        earlier = await store.read(store.home, _token(old.record.replaces)) if old else None
        return _Rotation(old, taken, earlier)

    def decide(found: _Rotation, now: int) -> Plan[model.Principal]:
        if ctx.principal.root and request.id == ctx.principal.id:
            raise Invalid("the root token is not stored; rotate it with RESCIND_PREVIOUS_ROOT_TOKEN")
        old = _managed(ctx, request.id, found.old.record if found.old else None)
        assert found.old is not None
        if old.principal.ends_at:
            raise Conflict(
                f"the token {request.id} has been rotated already, or withdrawn; rotate its successor"
            )
        new = replace(old.principal, id=id)
        ending = replace(
            old.principal, ends_at=timestamps.to_date(now + timestamps.from_seconds(request.grace_seconds))
        )
        txn = _issue(StoredToken(request.digest, new, request.id), found.taken)
        txn.require(Equals(keys.TOKENS, request.id, found.old.text))
        txn.write(Put(keys.TOKENS, request.id, codec.dump(replace(old, principal=ending))))
        txn.write(Put(keys.TOKENS, SUCCESSOR + request.id, id))
        # So that rotating on a schedule does not pile up ended tokens.
        if found.earlier and found.earlier.principal.ended(now):
            txn.write(*_removal(found.earlier.principal))
        return Plan(new, txn, remember=True)

    return await store.transact(store.home, load, decide, ctx, once=model.Principal)


@serves(model.RevokeToken)
async def revoke(store: Store, ctx: RequestContext, request: model.RevokeToken) -> model.Principal:
    def decide(stored: StoredToken | None, now: int) -> Plan[model.Principal]:
        principal = _managed(ctx, request.id, stored).principal
        return Plan(principal, Txn(writes=_removal(principal)), remember=True)

    return await store.transact(store.home, _token(request.id), decide, ctx, once=model.Principal)


@serves(model.ListTokens)
async def page(store: Store, ctx: RequestContext, request: model.ListTokens) -> Page[model.Principal]:
    spans = index.resume([index.starting(index.join(_tenant(ctx, request.tenant), ""))], request.cursor)
    entries = await store.read(store.home, queries.members(keys.TOKEN_INDEX, spans, _PAGE + 1))
    rows = [(entry, index.name_in(entry)) for entry in entries]

    async def load(id: str) -> model.Principal | Damaged | None:
        found = await unless_damaged(id, store.read(store.home, _token(id)))
        return found.principal if isinstance(found, StoredToken) else found

    taken = limits.fit(await asyncio.gather(*(load(id) for _, id in rows[:_PAGE])))
    return page_of(taken, index.cursor_after(rows, len(taken)))


def _principal(ctx: RequestContext, request: model.CreateToken) -> model.Principal:
    return model.Principal(
        request.digest[: model.TOKEN_ID_LENGTH],
        _tenant(ctx, request.tenant),
        request.actor,
        request.role,
        request.grants,
        worker_class=request.worker_class,
        turns=request.turns,
        observe_only=request.observe_only,
    )


def _issue(new: StoredToken, existing: StoredToken | None) -> Txn:
    id = new.principal.id
    if existing:
        raise Conflict(f"a token with the id {id} already exists")
    listed = Add(keys.TOKEN_INDEX, index.join(new.principal.tenant, id))
    return Txn([Equals(keys.TOKENS, id, None)], [Put(keys.TOKENS, id, codec.dump(new)), listed])


def _removal(principal: model.Principal) -> list[Write]:
    return [
        Drop(keys.TOKENS, principal.id),
        Put(keys.TOKENS, _REMOVED + principal.id, "1"),
        Remove(keys.TOKEN_INDEX, index.join(principal.tenant, principal.id)),
    ]


def _managed(ctx: RequestContext, id: str, stored: StoredToken | None) -> StoredToken:
    if not stored or not (ctx.principal.root or stored.principal.tenant == ctx.tenant):
        raise NotFound(f"there is no token with the id {id!r}")
    return stored


def _token(id: str) -> Query[StoredToken | None]:
    return queries.record(keys.TOKENS, id, StoredToken)


def _tenant(ctx: RequestContext, named: str | None) -> str:
    own = ctx.tenant
    if named not in (None, own) and not ctx.principal.root:
        raise Forbidden(f"this token manages the tenant {own!r}; other tenants need the root token")
    return named or own
