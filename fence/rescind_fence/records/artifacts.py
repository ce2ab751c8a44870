"""How artifacts are kept. A node points to what it depends on, and its value is kept apart."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.model.artifacts import ArtifactKind, Dependencies, StateRef, Validity
from rescind_fence.model.intents import Version
from rescind_fence.records import intents
from rescind_fence.records import policy as policy_records
from rescind_fence.transactions import IntentKeys, Stored, codec, index, queries, steps
from rescind_fence.transactions.txn import Query, Txn, build, one

_NODE = "artifact\0"
_GENERATION = "artifact-generation"
_UNDOS = "undos"


class Node(Struct, frozen=True, omit_defaults=True):
    id: str
    # What a later revision would have in common with it.
    slot: str
    name: str
    kind: ArtifactKind
    version: int
    scope: str
    sender: str
    at: int
    digest: str
    depends_on: Dependencies
    # A digest of each part that it depends on, as that was when it was made.
    seen: tuple[str, ...]
    if_changed: Validity
    # More than that of anything it depends on.
    depth: int = 0
    # The view in which it, and so all beneath it, was reusable. A walk in the same view stops here.
    stamp: str = ""
    passed: bool | None = None
    subject: str | None = None
    replaced: bool = False


class View(Struct, frozen=True):
    """The state of the intent that artifacts are judged against."""

    version: Version
    epoch: int
    policy: int
    # Rises when an artifact is replaced or a resource is seen to change.
    generation: int
    undos: int
    # What is known, or supposed, and not yet stored.
    state: StateRef | None = None
    replacing: str | None = None

    @property
    def stamp(self) -> str | None:
        if self.state or self.replacing:
            return None
        return f"{self.version.version}.{self.epoch}.{self.policy}.{self.generation}"


def view(keys: IntentKeys, version: int | None) -> Query[View]:
    def make(found: tuple[intents.Head, Version], policy: policy_records.InForce, *counts: int) -> View:
        return View(found[1], found[0].epoch, policy.governing(found[1]), counts[0], counts[1])

    policy = policy_records.in_force(keys.partition, keys.tenant)
    return build(
        make,
        intents.numbered(keys, version),
        policy,
        *(one(steps.Get(keys.state, n), int) for n in (_GENERATION, _UNDOS)),
    )


def as_seen(keys: IntentKeys, seen: View) -> list[steps.Guard]:
    return [intents.at_epoch(keys, seen.epoch), steps.AtMost(keys.state, _GENERATION, seen.generation)]


def invalidate(keys: IntentKeys) -> steps.Write:
    """Something that artifacts may depend on has changed."""
    return steps.Increment(keys.state, _GENERATION, 1)


def undoing(keys: IntentKeys) -> list[steps.Write]:
    return [steps.Increment(keys.state, _UNDOS, 1), invalidate(keys)]


def slot(name: str, verifies: str | None = None) -> str:
    """`verifies` is an artifact's id, or empty for a check on the intent itself."""
    return limits.digest(name, verifies)


def node(keys: IntentKeys, id: str) -> Query[Node | None]:
    return queries.record(keys.state, _NODE + id, Node)


def latest(keys: IntentKeys, slot: str) -> Query[Stored[Node] | None]:
    return queries.first(
        steps.Join(keys.index, [_slot(slot)], 1, keys.state, _NODE), codec.stored_parser(Node)
    )


def listing(kind: ArtifactKind | None = None) -> steps.Span:
    """Every revision, newest first."""
    return index.starting(index.join("artifact", kind or "", ""))


def listed(keys: IntentKeys, spans: Sequence[steps.Span], limit: int) -> Query[list[tuple[str, Node]]]:
    return queries.rows(steps.Join(keys.index, spans, limit, keys.state, _NODE), codec.parser(Node))


def save(keys: IntentKeys, before: Stored[Node] | None, made: Node) -> Txn:
    span, stem = _slot(made.slot), index.join("artifact.slot", made.slot, "")
    txn = Txn([steps.Empty(keys.index, span, [stem + before.record.id] if before else [])])
    txn.write(
        steps.Put(keys.state, _NODE + made.id, codec.dump(made)),
        steps.Clear(keys.index, span),
        steps.Add(keys.index, stem + made.id),
        *(
            steps.Add(keys.index, index.join("artifact", k, index.age(made.at), made.id))
            for k in ("", made.kind)
        ),
    )
    if before:
        field = _NODE + before.record.id
        txn.require(steps.Equals(keys.state, field, before.text))
        txn.write(steps.Put(keys.state, field, codec.dump(replace(before.record, replaced=True))))
        # Nothing points to a step, and a large replan would otherwise keep sending the gate round again.
        if made.kind is not ArtifactKind.STEP:
            txn.write(invalidate(keys))
    return txn


def value_field(id: str) -> str:
    return index.join("artifact-value", id)


def _slot(slot: str) -> steps.Span:
    return index.starting(index.join("artifact.slot", slot, ""))
