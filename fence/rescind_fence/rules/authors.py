"""Who is adding something to an intent: a run that is still authorized, or a person."""

from typing import Any, NamedTuple

from rescind_fence.errors import Forbidden
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.records import intents
from rescind_fence.records import runs as records
from rescind_fence.records.history import Where
from rescind_fence.requests import Role
from rescind_fence.rules import runs as rules
from rescind_fence.transactions import IntentKeys, Query, RequestContext, Txn
from rescind_fence.transactions.steps import Guard


class Author(NamedTuple):
    where: Where
    refusal: Decision | None
    guards: list[Guard]
    # How an event says which run it is about.
    named: dict[str, Any]

    def guarded(self, txn: Txn) -> Txn:
        txn.require(*self.guards)
        return txn


def of(keys: IntentKeys, ctx: RequestContext, authority: Authority | None, scope: str) -> Query[Author]:
    actor = ctx.actor
    if authority is None:
        if ctx.principal.role is Role.WORKER:
            raise Forbidden("a worker does this through its run")
        return intents.existing_head(keys).map(
            lambda head: Author(Where(head.current.version, head.epoch, scope), None, [], {})
        )
    where = Where(authority.version, authority.epoch, scope)
    guards = records.still_authorized(keys, actor, authority, scope)
    return records.authorization(keys, actor, authority, scope).map(
        lambda authorization: Author(
            where, rules.judge(actor, authority, authorization), guards, rules.named(authority)
        )
    )
