"""Reading what a clearance is decided on. The slow parts come first, and the gate's guards pin them all."""

from collections.abc import Hashable

from msgspec.structs import replace

from rescind_fence import encoding, limits
from rescind_fence.actions import artifact_validity
from rescind_fence.actions import policy as policy_actions
from rescind_fence.model.artifacts import ArtifactKind
from rescind_fence.model.operations import Admit
from rescind_fence.records import artifacts, effect_holds, inbox, intents, notes
from rescind_fence.records import policy as policy_records
from rescind_fence.rules import gate_conditions
from rescind_fence.rules.gate_conditions import CandidateCheck, Conditions, EffectivePolicy
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, RequestContext, each, together

_PLAIN = Conditions()


def assumed(store: Store, keys: IntentKeys, request: Admit) -> Conditions | None:
    """A guess that the guards can prove, unless the request needs a read anyway."""
    if request.state or request.candidate:
        return None
    policy = store.cached(_name(keys, request))
    return Conditions(policy) if policy else _PLAIN


async def read(store: Store, keys: IntentKeys, ctx: RequestContext, request: Admit) -> Conditions:
    found = request.state.found if request.state else None
    calls = gate_conditions.call_digests(request)
    query = together(
        policy_records.in_force(keys.partition, keys.tenant),
        effect_holds.above(keys, request.scope),
        each([together(inbox.approval_for(keys, call), inbox.secrets_for(keys, call)) for call in calls]),
        notes.resource(keys, found.resource if found else ""),
    )
    in_force, above, asked, resource = await store.read(keys.partition, query)
    approval, secrets = next((pair for pair in asked if pair[0]), asked[0])
    policy = await _effective_policy(store, keys, request, in_force)
    conditions = Conditions(policy, above, approval, resource, approval_secrets=secrets)
    if request.candidate is None:
        return conditions
    return replace(conditions, candidate=await _check_candidate(store, keys, ctx, request, conditions))


async def _effective_policy(
    store: Store, keys: IntentKeys, request: Admit, in_force: policy_records.InForce
) -> EffectivePolicy:
    if not in_force.latest:
        return EffectivePolicy()
    known: EffectivePolicy | None = store.cached(_name(keys, request))
    if known and known.in_force == in_force:
        return known
    _, version = await store.read(keys.partition, intents.numbered(keys, request.authority.version))
    books = [
        await policy_actions.rulebook(store, keys.tenant, n)
        for n in (in_force.governing(version), in_force.latest)
    ]
    store.cache(_name(keys, request), policy := EffectivePolicy(in_force, version, *books))
    return policy


async def _check_candidate(
    store: Store, keys: IntentKeys, ctx: RequestContext, request: Admit, conditions: Conditions
) -> CandidateCheck:
    query = together(
        artifacts.view(keys, request.authority.version), artifacts.node(keys, request.candidate or "")
    )
    view, node = await store.read(keys.partition, query)
    if node is None or node.kind is ArtifactKind.STEP:
        return CandidateCheck(view, f"this intent has no artifact with the id {request.candidate!r}", "")
    # Or a checked candidate could justify anything at all.
    arguments = encoding.visible_arguments(request.arguments)
    if node.digest not in map(limits.digest, (arguments, *arguments.values())):
        return CandidateCheck(view, f"the value of {node.name!r} is not one of the call's arguments", "")
    found, known = request.state.found if request.state else None, conditions.resource
    # What the reader has just found is not in the ledger yet.
    unrecorded = found and not (known and known.record.current == found.reference)
    fresh = replace(view, state=found) if unrecorded else view
    [verdict] = await artifact_validity.assess(store, keys, fresh, [node])
    if not verdict.good:
        return CandidateCheck(view, f"{node.name!r} is {verdict.validity}, since {verdict.why}", "")
    checks = gate_conditions.rulings(conditions.policy, ctx, request)[0].checks
    return CandidateCheck(view, "", await artifact_validity.unverified(store, keys, fresh, node.id, checks))


def _name(keys: IntentKeys, request: Admit) -> Hashable:
    return "regime", keys.state, request.authority.version
