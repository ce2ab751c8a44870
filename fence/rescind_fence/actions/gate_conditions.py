"""Reading what a clearance is decided on. The slow parts come first, and the gate's guards pin them all."""

from collections.abc import Hashable

from msgspec.structs import replace

from rescind_fence import encoding, limits
from rescind_fence.actions import artifact_validity
from rescind_fence.actions import policy as policies
from rescind_fence.model.artifacts import ArtifactKind
from rescind_fence.model.operations import Admit
from rescind_fence.records import artifacts, effect_holds, inbox, intents, notes
from rescind_fence.records import policy as policy_records
from rescind_fence.records.policy import InForce
from rescind_fence.rules import gate_conditions
from rescind_fence.rules.gate_conditions import Candidacy, Conditions, Regime
from rescind_fence.store.store import Store
from rescind_fence.transactions.context import RequestContext
from rescind_fence.transactions.keys import IntentKeys
from rescind_fence.transactions.txn import together

_PLAIN = Conditions()


def assumed(store: Store, keys: IntentKeys, request: Admit) -> Conditions | None:
    """A guess that the guards can prove, unless the request needs a read anyway."""
    if request.state or request.candidate:
        return None
    regime = store.still_expected(_name(keys, request))
    return Conditions(regime) if regime else _PLAIN


async def read(store: Store, keys: IntentKeys, ctx: RequestContext, request: Admit) -> Conditions:
    found = request.state.found if request.state else None
    call = gate_conditions.call_digest(request)
    query = together(
        policy_records.in_force(keys.partition, keys.tenant),
        effect_holds.above(keys, request.scope),
        together(inbox.approval_for(keys, call), inbox.secrets_for(keys, call)),
        notes.resource(keys, found.resource if found else ""),
    )
    in_force, above, (approval, secrets), resource = await store.read(keys.partition, query)
    regime = await _regime(store, keys, request, in_force)
    conditions = Conditions(regime, above, approval, resource, approval_secrets=secrets)
    if request.candidate is None:
        return conditions
    return replace(conditions, candidacy=await _candidacy(store, keys, ctx, request, conditions))


async def _regime(store: Store, keys: IntentKeys, request: Admit, in_force: InForce) -> Regime:
    if not in_force.latest:
        return Regime()
    known: Regime | None = store.still_expected(_name(keys, request))
    if known and known.in_force == in_force:
        return known
    _, version = await store.read(keys.partition, intents.numbered(keys, request.authority.version))
    books = [
        await policies.rulebook(store, keys.tenant, n) for n in (in_force.governing(version), in_force.latest)
    ]
    store.expect(_name(keys, request), regime := Regime(in_force, version, *books))
    return regime


async def _candidacy(
    store: Store, keys: IntentKeys, ctx: RequestContext, request: Admit, conditions: Conditions
) -> Candidacy:
    query = together(
        artifacts.view(keys, request.authority.version), artifacts.node(keys, request.candidate or "")
    )
    view, node = await store.read(keys.partition, query)
    if node is None or node.kind is ArtifactKind.STEP:
        return Candidacy(view, f"this intent has no artifact with the id {request.candidate!r}", "")
    # Or a checked candidate could vouch for anything at all.
    arguments = encoding.visible_arguments(request.arguments)
    if node.digest not in map(limits.digest, (arguments, *arguments.values())):
        return Candidacy(view, f"the value of {node.name!r} is not one of the call's arguments", "")
    found, known = request.state.found if request.state else None, conditions.resource
    # What the reader has just found is not in the ledger yet.
    fresh = (
        replace(view, state=found)
        if found and not (known and known.record.current == found.reference)
        else view
    )
    [verdict] = await artifact_validity.assess(store, keys, fresh, [node])
    if not verdict.good:
        return Candidacy(view, f"{node.name!r} is {verdict.validity}, since {verdict.why}", "")
    checks = gate_conditions.rulings(conditions.regime, ctx, request)[0].checks
    return Candidacy(view, "", await artifact_validity.unverified(store, keys, fresh, node.id, checks))


def _name(keys: IntentKeys, request: Admit) -> Hashable:
    return "regime", keys.state, request.authority.version
