"""Builds the states that the rules decide on, so that a row of a table names only what is special about it.

Unless a row says otherwise, a run at version 1 and epoch 1, in the scope `order/pay`, asks to charge 500
under the key `pay`, and nothing is in its way.
"""

from msgspec.structs import replace

from rescind_fence import timestamps
from rescind_fence.model.inbox import Approval, RequestState
from rescind_fence.model.intents import WITHDRAWALS, Level, Revocation, StopKind, Version
from rescind_fence.model.operations import Admit, EffectSpec, State
from rescind_fence.model.runs import Authority
from rescind_fence.model.tokens import Grant, Principal
from rescind_fence.policy import file as policy_file
from rescind_fence.records import ledger, operations, runs
from rescind_fence.records.fences import Fence
from rescind_fence.records.ledger import Attempt, Record
from rescind_fence.records.policy import InForce
from rescind_fence.requests import Role
from rescind_fence.rules.gate import Gate, GateSnapshot
from rescind_fence.rules.gate_conditions import Conditions, EffectivePolicy
from rescind_fence.transactions import codec, index
from rescind_fence.transactions.codec import Stored
from rescind_fence.transactions.context import RequestContext
from rescind_fence.transactions.keys import IntentKeys, PartitionKeys
from rescind_fence.transactions.steps import Append, Put

NOW = 1_800_000_000_000
SCOPE = "order/pay"
KEYS = IntentKeys(PartitionKeys(0), "shop", "order-1")
WORKER = RequestContext(
    Principal("token", "shop", "worker", Role.WORKER, (Grant("charge"),)), "ticket", 0, ""
)
AUTHORITY = Authority(KEYS.id, "run", 1, 1, SCOPE, Level.PRIVILEGED, "session", "lease")
CHARGE = EffectSpec("charge")
ADMIT = Admit(AUTHORITY, SCOPE, "pay", CHARGE, {"cents": 500})


def table(rows):
    """Arguments for `pytest.mark.parametrize`, from rows that are keyed by their ids."""
    return {"argvalues": list(rows.values()), "ids": [name.replace(" ", "-") for name in rows]}


def at(seconds):
    return timestamps.to_date(NOW + seconds * 1000)


def stored(record):
    return Stored(record, codec.dump(record))


def version(number=1, needs=()):
    return Version(
        number, "Pay", {}, (), (), Level.BOUNDED, None, needs, (), 1, None, {}, "", "", "", "", at(0)
    )


def revocation(kind, scope="", epoch=2):
    return Revocation(StopKind(kind), epoch, 1, scope, "owner", "user", "", at(0), "")


def stop(kind, scope="", epoch=2, lifted=False):
    """What a stop that came after the run opened has left on its path."""
    cause = revocation(kind, scope, epoch)
    fence = Fence(scope, min_epoch=epoch, hold=None if lifted or kind == "superseded" else cause)
    if kind == "superseded" or kind in WITHDRAWALS:
        fence = replace(fence, min_version=2, replaced_by=cause)
    return {"fences": [fence], "revocations": [cause]}


def attempt(state, cents=500, effect=CHARGE, **fields):
    fingerprint = ledger.call_fingerprint(effect, {"cents": cents})
    made = Attempt(1, "earlier", "run", "worker", 1, 1, SCOPE, effect, fingerprint, NOW, look_at=NOW)
    return replace(made, state=State(state), **fields)


def operation(key, state, **fields):
    return stored(Record(key, (attempt(state, **fields),)))


def used(state, **fields):
    """The request's own key has an earlier attempt."""
    return {"operation": operation("pay", state, **fields)}


def predecessor(state, key="old", **fields):
    """An operation that was unresolved when its authority was revoked."""
    found = operation(key, state, revoked_by=1, outlived=state == "committed", **fields)
    return {"predecessors": [(index.member(operations.PREDECESSOR, SCOPE, 1, key), found)]}


def approval(state, **fields):
    """A request for the approval of this very call."""
    asked = {"id": "a1", "intent": KEYS.id, "version": 1, "scope": SCOPE, "asked_by": "worker", "text": ""}
    call = {"key": "pay", "effect": "charge", "target": "default", "arguments": ADMIT.arguments, "digest": ""}
    terms = {"level": CHARGE.authority, "candidate": None, "policy": 1, "lasts": 3600, "hold": None}
    dates = {"at": at(-60), "decided_at": at(-30), "expires": at(3600)}
    return Approval(**asked | call | terms | dates | fields, state=RequestState(state), aftermath=False)


def merged(*circumstances):
    """Several circumstances at once. Their lists are joined."""
    found = {}
    for circumstance in circumstances:
        for name, value in circumstance.items():
            found[name] = found.get(name, []) + value if isinstance(value, list) else value
    return found


def decide(*circumstances):
    """The gate's plan. Each name in a circumstance is a field of the request or of the snapshot.

    `rules` and `competence` are entries of the policy file, and `group_holds` is `GateSnapshot.holds`.
    """
    given = merged(*circumstances)

    def take(*names):
        return {name: given.pop(name) for name in names if name in given}

    authority = replace(AUTHORITY, **take("scope", "ceiling", "mandate", "labels", "groups", "worker_class"))
    asked = take("effect", "after", "replaces", "state", "hold", "secrets")
    request = replace(ADMIT, authority=authority, **asked)
    authorization = replace(
        runs.assume_authorized("worker", authority),
        **take("epoch", "binding", "lease", "fences", "revocations"),
    )
    conditions = Conditions(**take("holds", "approval", "candidate"))
    if sections := take("rules", "competence"):
        book = policy_file.parse("\n".join(f"{name}: [{', '.join(rows)}]" for name, rows in sections.items()))
        conditions = replace(conditions, policy=EffectivePolicy(InForce(1, 1), version(), book, book))
    holds = given.pop("group_holds", ())
    snapshot = GateSnapshot(authorization, holds=holds, conditions=conditions, **given)
    return Gate(KEYS, WORKER, request).decide(snapshot, NOW)


def verdict(plan):
    """`admitted`, `replayed`, or the reason code of a refusal."""
    if plan.answer.refusal:
        return plan.answer.refusal.reason_code
    return "replayed" if plan.answer.recorded else "admitted"


def events(txn):
    """The kinds of the events that a transaction appends to the history."""
    return [codec.parser(list)(write.record)[0] for write in txn.writes if isinstance(write, Append)]


def saved(txn, key="pay"):
    """The record that a transaction writes to the ledger under a key, or None."""
    puts = (w for w in txn.writes if isinstance(w, Put) and (w.key, w.field) == (KEYS.operations, key))
    return next((codec.parser(Record)(put.value) for put in puts), None)
