"""The tokens that a deployment provides, so that one which it stops providing comes to an end."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.actions.registry import serves
from rescind_fence.actions.tokens import SUCCESSOR, StoredToken
from rescind_fence.model.tokens import GRACE_SECONDS, DeclareTokenSet, Principal, SetChanges, SetMember
from rescind_fence.store.store import Store
from rescind_fence.transactions import Plan, RequestContext, Txn, codec, each, keys, queries
from rescind_fence.transactions.steps import Equals, Put

# A field of its own, which a replica of an earlier release never rewrites.
_SET = "set\0"


class _Withdrawn(Struct):
    # What to go back to if it is listed again.
    ended_at: datetime | None = None


class _Set(Struct):
    members: list[SetMember] = []
    withdrawn: dict[str, _Withdrawn] = {}


class _Link(Struct):
    token: codec.Stored[StoredToken] | None
    successor: str | None


class _Found(Struct):
    stored: codec.Stored[_Set] | None
    links: dict[str, _Link]

    def lineage(self, id: str) -> dict[str, Principal]:
        """The token and those that it was rotated to, without any that were revoked."""
        found = {}
        following: str | None = id
        # A token that was revoked can be made again, and so be its own successor.
        unvisited = dict(self.links)
        while link := unvisited.pop(following or "", None):
            if link.token:
                found[link.token.record.principal.id] = link.token.record.principal
            following = link.successor
        return found


@serves(DeclareTokenSet)
async def declare(store: Store, ctx: RequestContext, request: DeclareTokenSet) -> SetChanges:
    # Apart from every tenant's, since the root token's sets reach into them all.
    field = f"{_SET}{'' if ctx.principal.root else ctx.tenant}\0{request.name}"

    async def load() -> _Found:
        stored = await store.read(store.home, queries.stored(keys.TOKENS, field, _Set))
        before = stored.record if stored else _Set()
        ids = {member.id for member in (*request.members, *before.members)} | before.withdrawn.keys()
        return _Found(stored, await _links(store, ctx.principal, ids))

    def decide(found: _Found, now: int) -> Plan[SetChanges]:
        return _ahead(request, field, found) if request.ahead else _plan(request, field, found, now)

    return await store.transact(store.home, load, decide, ctx)


async def _links(store: Store, caller: Principal, ids: set[str]) -> dict[str, _Link]:
    links: dict[str, _Link] = {}
    while batch := sorted(ids - links.keys()):
        reads = [queries.stored(keys.TOKENS, id, StoredToken) for id in batch]
        # Another tenant's token is as if it did not exist.
        tokens = [
            token if token and (caller.root or token.record.principal.tenant == caller.tenant) else None
            for token in await store.read(store.home, each(reads))
        ]
        # Second, so that a rotation between the two reads changes a token that the plan requires unchanged.
        successors = await store.read(
            store.home, each([queries.text(keys.TOKENS, SUCCESSOR + id) for id in batch])
        )
        links.update(zip(batch, map(_Link, tokens, successors), strict=True))
        ids = set(filter(None, successors))
    return links


def _ahead(request: DeclareTokenSet, field: str, found: _Found) -> Plan[SetChanges]:
    before = found.stored.record if found.stored else _Set()
    # One that exists may turn out to be someone else's, and is then not the set's to end.
    coming = [member for member in request.members if found.links[member.id].token is None]
    members = {member.id: member for member in (*before.members, *coming)}
    return Plan(SetChanges(), _save(field, found, replace(before, members=list(members.values()))))


def _save(field: str, found: _Found, after: _Set) -> Txn:
    seen = found.stored.text if found.stored else None
    return Txn([Equals(keys.TOKENS, field, seen)], [Put(keys.TOKENS, field, codec.dump(after))])


def _plan(request: DeclareTokenSet, field: str, found: _Found, now: int) -> Plan[SetChanges]:
    before = found.stored.record if found.stored else _Set()
    kept = {id: token for member in request.members for id, token in found.lineage(member.id).items()}
    withdrawn = {id: was for id, was in before.withdrawn.items() if found.links[id].token}
    changes = SetChanges()
    for id in sorted(withdrawn.keys() & kept.keys()):
        changes.restored.append(replace(kept[id], ends_at=withdrawn.pop(id).ended_at))

    actors = {(token.tenant, token.actor) for token in kept.values()}
    members = {member.id: member for member in request.members}
    for member in before.members:
        for id, token in found.lineage(member.id).items():
            replaced = (token.tenant, token.actor) in actors
            if id in kept or id in withdrawn:
                continue
            if replaced and token.ends_at:
                # It keeps its rotation's grace period, unless its actor leaves the set before that is over.
                if not token.ended(now):
                    members[id] = replace(member, id=id)
                continue
            # Whoever still has a token that was replaced needs time to be restarted, as in a rotation.
            grace = max(member.grace_seconds, GRACE_SECONDS if replaced else 0)
            end = timestamps.to_date(now + timestamps.from_seconds(grace))
            withdrawn[id] = _Withdrawn(token.ends_at)
            changes.withdrawn.append(replace(token, ends_at=min(end, token.ends_at or end)))

    txn = _save(field, found, _Set(list(members.values()), withdrawn))
    for token in (*changes.restored, *changes.withdrawn):
        stored = found.links[token.id].token
        assert stored is not None
        txn.require(Equals(keys.TOKENS, token.id, stored.text))
        txn.write(Put(keys.TOKENS, token.id, codec.dump(replace(stored.record, principal=token))))
    return Plan(changes, txn)
