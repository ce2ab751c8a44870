"""Admits and reports a run's repeated, plain calls of one effect without running the rules for each.

The rules are run once, on a sample call, as they would be on any guess. Later calls send those same guards
and writes with their own key, arguments, result and times. If a guard fails, the rules decide as usual.
"""

import functools
import secrets
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rescind_fence.actions import guesses
from rescind_fence.errors import Invalid
from rescind_fence.model import call_keys
from rescind_fence.model.findings import Committed
from rescind_fence.model.operations import Admission, Admit, Report, State
from rescind_fence.model.plain_lines import one_line
from rescind_fence.model.tokens import Principal
from rescind_fence.policy.rulebook import Ruling
from rescind_fence.records.ledger import Attempt
from rescind_fence.rules import evidence
from rescind_fence.rules.gate import Gate
from rescind_fence.rules.gate_conditions import Conditions, EffectivePolicy, rulings
from rescind_fence.store.packing import PreparedTxn
from rescind_fence.transactions import IntentKeys, RequestContext, index
from rescind_fence.transactions.templates import Values

# Preparing costs about as much as it saves on two calls.
PREPARED_AT = 3
# How many series are kept, and the most that one's run, scope and effect may take. These bound the memory.
_SERIES, _SERIES_BYTES = 512, 1024

_pack = msgspec.msgpack.Encoder().encode
_json = msgspec.json.Encoder().encode


class Prepared(Struct, frozen=True):
    principal: Principal
    policy: EffectivePolicy
    admission: PreparedTxn
    # The sample's attempt, and how long after its admission the reconciler would look at it.
    attempt: Attempt
    look_after: int
    report: PreparedTxn
    state: State | None


class PreparedCall(Struct, frozen=True):
    """One call, with what fills the blanks of its admission."""

    prepared: Prepared
    values: dict[str, Any]

    def admitted(self) -> "PreparedCall":
        """To keep for its report: without the arguments, which may be large."""
        del self.values["arguments"]
        return self

    def answer(self, gate: Gate) -> Admission:
        return gate.admission(replace(self.prepared.attempt, fingerprint=gate.fingerprint))

    def report_values(self, ctx: RequestContext, request: Report, now: int) -> Values | None:
        """None unless it is the plain report of a commit, from the same token."""
        finding = request.finding
        if not (type(finding) is Committed and ctx.principal == self.prepared.principal):
            return None
        if request != Report(request.intent, request.scope, request.key, request.ticket, finding):
            return None
        try:
            return _of_report(self.values, ctx, finding, now)
        except Invalid:
            return None


class _Series(Struct):
    """Calls that differ in nothing but their blanks."""

    calls: int = 0
    prepared: Prepared | None = None


def find(gate: Gate, conditions: Conditions, now: int) -> PreparedCall | None:
    """None if the call is not plain, or if there have not yet been enough like it."""
    request, ctx = gate.request, gate.ctx
    same = request.authority, request.scope, request.effect
    # Compared whole, so that a field that is added later is not plain unless it has its default.
    plain = Admit(same[0], same[1], request.key, same[2], request.arguments, sentence=request.sentence)
    if request != plain or call_keys.stem_of(request.key) or len(name := _pack(same)) > _SERIES_BYTES:
        return None
    # The policy is asked about every call, since it may look at the arguments.
    ruling, unfit = rulings(conditions.policy, ctx, request)
    if unfit:
        return None
    sentence = request.sentence and one_line(request.sentence)
    series = _series(gate.keys, ctx.principal, name, bool(sentence), ruling)
    if series.prepared and series.prepared.policy is not conditions.policy:
        series.calls, series.prepared = 0, None
    series.calls += 1
    if series.calls == PREPARED_AT:
        series.prepared = _prepare(gate, conditions, bool(sentence))
    if series.prepared is None:
        return None
    return PreparedCall(series.prepared, _of_admission(gate, sentence, now, series.prepared.look_after))


@functools.lru_cache(maxsize=_SERIES)
def _series(keys: IntentKeys, principal: Principal, name: bytes, worded: bool, ruling: Ruling) -> _Series:
    return _Series()


def _prepare(real: Gate, conditions: Conditions, worded: bool) -> Prepared | None:
    # The key has a quote, so that it shows whether it was written as JSON.
    key, sentence = f'{_text()}"{_text()}', _text() if worded else ""
    keys, ctx = real.keys, replace(real.ctx, request=_text(), trace_id=_text())
    gate = Gate(keys, ctx, replace(real.request, key=key, sentence=sentence))
    gate.arguments, gate.fingerprint = _text(), _text()
    admission = guesses.admission(gate, conditions, now := _time())
    if not (admission and admission.txn and gate.admitted):
        return None
    admission.txn.require(ctx.unanswered(keys.partition))
    [attempt] = gate.admitted.attempts
    look_after = (attempt.look_at or now) - now
    samples = _of_admission(gate, sentence or _text(), now, look_after)

    finding, reporter, later = Committed(_text()), replace(ctx, trace_id=_text()), _time()
    request = Report(keys.id, gate.request.scope, key, ctx.request, finding)
    report = evidence.report(keys, reporter, request, guesses.after_admission(gate), later)
    assert report.txn is not None
    return Prepared(
        ctx.principal,
        conditions.policy,
        PreparedTxn(admission.txn, samples),
        attempt,
        look_after,
        PreparedTxn(report.txn, _of_report(samples, reporter, finding, later)),
        report.answer,
    )


def _of_admission(gate: Gate, sentence: str, now: int, look_after: int) -> dict[str, Any]:
    return {
        "key": gate.request.key,
        "key_in_json": _json(gate.request.key)[1:-1].decode(),
        "ticket": gate.ctx.request,
        "trace": gate.ctx.trace_id,
        "arguments": gate.arguments,
        "fingerprint": gate.fingerprint,
        "sentence": sentence,
        "admitted_at": now,
        "age": index.age(now),
        "look_at": now + look_after,
    }


def _of_report(admission: Values, ctx: RequestContext, finding: Committed, now: int) -> Values:
    result, digest = evidence.recorded(finding)
    return {**admission, "trace": ctx.trace_id, "result": result, "digest": digest, "reported_at": now}


def _text() -> str:
    return secrets.token_hex(16)


def _time() -> int:
    return 4 * 10**12 + secrets.randbelow(5 * 10**12)
