"""Who asked for a change, and under which request id and deadline."""

import secrets

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.transactions import codec, tombstones
from rescind_fence.transactions.keys import PartitionKeys
from rescind_fence.transactions.steps import Equals, Guard, Keep

# How long an answer outlives its request's deadline, to cover a caller that errs about the store's clock.
_MARGIN = 30_000
# The field of a stored answer that names its intent, so that an erasure can find it. Readers ignore it.
ABOUT = "$about"


class RequestContext(Struct, frozen=True):
    principal: Principal
    request: str
    deadline: int
    trace_id: str
    # How long past its deadline the caller may send it again, in milliseconds.
    keep: int = 0
    # Of the span that serves it, if it is traced.
    traceparent: str = ""
    # The intent that the request is about, if there is one.
    intent: str = ""

    @property
    def tenant(self) -> str:
        return self.principal.tenant

    @property
    def actor(self) -> str:
        return self.principal.actor

    def answer_key(self, partition: PartitionKeys, request: str | None = None) -> str:
        return partition.answer(self.tenant, self.actor, request or self.request)

    def unanswered(self, partition: PartitionKeys) -> Guard:
        """No earlier copy of the request has left an answer."""
        return Equals(self.answer_key(partition), None, None)

    def remember(self, partition: PartitionKeys, answer: object, now: int) -> Keep:
        lifetime = max(self.deadline - now, 0) + self.keep + _MARGIN
        stored, about = codec.dump(answer), tombstones.subject() or self.intent
        if about and isinstance(answer, Struct) and stored.startswith(codec.OBJECT):
            fields = stored.removeprefix(codec.OBJECT)
            stored = codec.dump({ABOUT: about})[:-2] + (fields if fields == "}]" else f",{fields}")
        return Keep(self.answer_key(partition), stored, lifetime)

    def answer_in_advance(self, partition: PartitionKeys, request: str, answer: object) -> Keep:
        """Answer an abandoned request in advance, so that a copy still on its way does nothing."""
        lifetime = limits.REQUEST_SECONDS * 1000 + _MARGIN
        return Keep(self.answer_key(partition, request), codec.dump(answer), lifetime)


def system(tenant: str, trace_id: str | None = None) -> RequestContext:
    """Rescind itself. No request id and no deadline: each of its writes is guarded by what it read."""
    return RequestContext(
        Principal("", tenant, "rescind", Role.SYSTEM), "", 0, trace_id or secrets.token_hex(16)
    )
