"""Keeping and reading artifacts."""

from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.actions import artifact_validity, current_state
from rescind_fence.actions.registry import serves
from rescind_fence.errors import Conflict, Invalid
from rescind_fence.model import artifacts as model
from rescind_fence.model.history import EventKind
from rescind_fence.records import artifacts as records
from rescind_fence.records import fences, history
from rescind_fence.records import policy as policy_records
from rescind_fence.records.artifacts import Node, View
from rescind_fence.rules import artifacts as rules
from rescind_fence.rules import authors
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, index, together, values
from rescind_fence.transactions.steps import Put
from rescind_fence.wire import Page

_PAGE = 500


class _Keeping(NamedTuple):
    keeper: authors.Author
    before: Stored[Node] | None
    # The revision that will stand, which is the one that is there if it is the same and still good.
    node: Node
    verdict: rules.Verdict


@serves(model.KeepArtifact)
async def keep(store: Store, ctx: RequestContext, request: model.KeepArtifact) -> model.Kept:
    keys = store.intent(ctx.tenant, request.authority.intent)

    def decide(found: _Keeping, now: int) -> Plan[model.Kept]:
        keeper, before, node, verdict = found
        if keeper.refusal:
            return Plan(model.Kept(refusal=keeper.refusal))
        # The caller has the value, and the answer is kept for resends.
        answer = model.Kept(rules.shown(keys.id, node, verdict))
        if before and before.record.id == node.id:
            return Plan(answer)
        if before and before.record.version > node.version:
            raise Conflict(
                f"version {before.record.version} has an artifact named {node.name!r}, and this run is older"
            )
        txn = keeper.guarded(records.save(keys, before, node))
        details: dict[str, Any] = {
            "artifact": node.id,
            "name": node.name,
            "as": node.kind,
            "result": node.digest,
        }
        details |= {} if node.passed is None else {"passed": node.passed, "subject": node.subject}
        value = limits.document("the value", request.value, limits.CHECKPOINT_BYTES)
        txn.write(
            Put(keys.values, records.value_field(node.id), value),
            *fences.use(keys, request.scope),
            history.append(keys, ctx, now, EventKind.ARTIFACT_KEPT, keeper.where, **keeper.named, **details),
        )
        return Plan(answer, txn, remember=True)

    load = partial(_keeping, store, keys, ctx, request)
    return await store.transact(keys.partition, load, decide, ctx, once=model.Kept, essential=False)


@serves(model.GetArtifact)
async def get(store: Store, ctx: RequestContext, request: model.GetArtifact) -> model.Artifact | None:
    keys, name = store.intent(ctx.tenant, request.intent), request.name
    query = together(
        records.view(keys, request.version),
        records.latest(keys, records.slot(name)),
        records.node(keys, name),
    )
    view, by_name, by_id = await current_state.read(store, keys, query)
    if (node := by_name.record if by_name else by_id) is None:
        return None
    [verdict] = await artifact_validity.assess(store, keys, view, [node])
    value = await store.read(keys.partition, values.read(keys, records.value_field(node.id)))
    return rules.shown(keys.id, node, verdict, value[0] if value else None)


@serves(model.ListArtifacts)
async def page(store: Store, ctx: RequestContext, request: model.ListArtifacts) -> Page[model.Artifact]:
    keys, reach = store.intent(ctx.tenant, request.intent), min(request.limit, _PAGE)
    everything = set(request.kinds) == set(model.ArtifactKind)
    spans = [records.listing(kind) for kind in ([None] if everything else dict.fromkeys(request.kinds))]
    query = together(
        records.view(keys, None),
        policy_records.in_force(keys.partition, keys.tenant),
        records.listed(keys, index.resume(spans, request.cursor), reach + 1),
    )
    view, policy, rows = await current_state.read(store, keys, query)
    if patch := request.supposing:
        after = replace(patch.on(view.version).applied_to(view.version), version=view.version.version + 1)
        view = replace(view, version=after, policy=policy.latest)
    nodes = [node for _, node in rows[:reach]]
    verdicts = await artifact_validity.assess(store, keys, view, nodes)
    taken = limits.fit(rules.shown(keys.id, *pair) for pair in zip(nodes, verdicts, strict=True))
    items = [item for item, node in zip(taken, nodes, strict=False) if request.replaced or not node.replaced]
    return Page(items, index.cursor_after(rows, len(taken)))


@serves(model.MakeCacheKey)
async def cache_key(store: Store, ctx: RequestContext, request: model.MakeCacheKey) -> str:
    """The same for as long as an artifact with these dependencies would stay reusable."""
    authority, depends_on = request.authority, request.depends_on or model.WHOLE_VERSION
    keys = store.intent(ctx.tenant, authority.intent)
    query = together(records.view(keys, authority.version), fences.along(keys, request.scope))
    view, path = await current_state.read(store, keys, query)
    node = rules.new(
        view, authority, request.scope, ("", "", ""), model.ArtifactKind.RESULT, "", depends_on, 0
    )
    [verdict] = await artifact_validity.assess(
        store, keys, view, [replace(node, depth=limits.ARTIFACT_DEPTH)]
    )
    outdated = None if verdict.good else view.stamp
    return limits.digest(
        keys.tenant, keys.id, request.inputs, depends_on, node.seen, fences.ended_through(path), outdated
    )


async def _keeping(
    store: Store, keys: IntentKeys, ctx: RequestContext, request: model.KeepArtifact
) -> _Keeping:
    authority, depends_on = request.authority, request.depends_on or model.WHOLE_VERSION
    if request.passed is not None and request.subject is None:
        depends_on |= model.Dependencies((model.UNDONE,))
    slot = records.slot(request.name, None if request.passed is None else request.subject or "")
    query = together(
        authors.of(keys, ctx, authority, request.scope),
        records.view(keys, authority.version),
        records.latest(keys, slot),
    )
    keeper, view, before = await current_state.read(store, keys, query)
    names = limits.digest(ctx.actor, ctx.request)[:16], slot, request.name
    node = rules.new(
        view,
        authority,
        request.scope,
        names,
        request.kind,
        limits.digest(request.value),
        depends_on,
        store.now(),
    )
    node = replace(
        node, if_changed=request.if_changed or node.if_changed, passed=request.passed, subject=request.subject
    )
    if keeper.refusal:
        return _Keeping(keeper, before, node, rules.Verdict())
    if before and await _same_and_good(store, keys, view, before.record, node):
        return _Keeping(keeper, before, before.record, rules.Verdict())
    node = replace(node, depth=_depth(node, await artifact_validity.named(store, keys, depends_on.artifacts)))
    after = replace(view, replacing=before.record.id) if before else view
    [verdict] = await artifact_validity.assess(store, keys, after, [node])
    return _Keeping(keeper, before, replace(node, stamp=(verdict.good and after.stamp) or ""), verdict)


async def _same_and_good(store: Store, keys: IntentKeys, view: View, old: Node, new: Node) -> bool:
    """A retry that keeps the same thing again must not invalidate what was built on it."""
    fields = "kind", "digest", "depends_on", "if_changed", "passed"
    same = all(getattr(old, name) == getattr(new, name) for name in fields)
    return same and (await artifact_validity.assess(store, keys, view, [old]))[0].good


def _depth(node: Node, parents: list[Node]) -> int:
    for parent in parents:
        if parent.slot == node.slot:
            raise Invalid(f"{node.name!r} cannot depend on the revision that it replaces; give it a new name")
        if parent.kind is model.ArtifactKind.STEP:
            raise Invalid(f"{parent.name!r} is a step; to depend on what it made, keep that as an artifact")
    depth = max((parent.depth + 1 for parent in parents), default=0)
    limits.count("artifacts in a chain", depth + 1, limits.ARTIFACT_DEPTH)
    return depth
