"""A prepared admission or report must be, byte for byte, what the rules would have decided for that call."""

import tracemalloc
from collections import Counter

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rescind_fence import limits
from rescind_fence.actions import guesses, prepared_operations
from rescind_fence.model import call_keys
from rescind_fence.model.findings import Absent, Committed, Pending, Unknown
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import Admit, CallLink, EffectSpec, Report, Reversibility
from rescind_fence.model.runs import Authority, Mandate
from rescind_fence.model.tokens import Grant, Principal
from rescind_fence.model.turns import successor
from rescind_fence.policy import file as policy_file
from rescind_fence.records.policy import InForce
from rescind_fence.requests import Role
from rescind_fence.rules import evidence
from rescind_fence.rules.gate import Gate
from rescind_fence.rules.gate_conditions import Conditions, EffectivePolicy
from rescind_fence.store import packing
from rescind_fence.transactions import IntentKeys, PartitionKeys, RequestContext
from tests.unit.snapshots import NOW, version

BOOK = policy_file.parse("""
rules:
  - {when: "has(args.cents) && args.cents == 1", then: deny}
  - {when: "has(args.cents) && args.cents == 2", then: require_approval}
  - {when: "has(args.cents) && args.cents == 3", then: require_verification, checks: [tests]}
""")
POLICIES = [
    Conditions(),
    *(Conditions(EffectivePolicy(InForce(n, n), version(), BOOK, BOOK)) for n in (1, 2)),
]

# What a template, JSON or a key of Redis could take for something other than text.
ODD = ["pay", "1", "%", "%(key)s", 'say "hi"', "a\\b", "{1}:x", "caf\u00e9 \U0001f4b8", str(NOW)]
names = st.sampled_from(ODD)
ids = st.integers(0, 2**96).map("{:024x}".format)
VALUES = [None, True, 1, 2.5, [], {"$value": [1], "$exact": {"a": 1}}, "x" * 300, *ODD]
effects = st.builds(
    EffectSpec,
    name=names,
    target=names,
    reversibility=st.sampled_from(Reversibility),
    authority=st.sampled_from([Level.BOUNDED, Level.CONSEQUENTIAL, Level.CONSEQUENTIAL, Level.PRIVILEGED]),
    timeout=st.sampled_from([0.001, 30, 86400]),
    idempotent=st.booleans(),
    checkable=st.booleans(),
    former_names=st.sampled_from([(), ("old",)]),
)
authorities = st.builds(
    Authority,
    intent=names | names.map(successor),
    run=ids,
    version=st.integers(1, 3),
    epoch=st.integers(1, 3),
    scope=st.sampled_from(["", "a", "a/%s", 'a/"b"/c']),
    ceiling=st.just(Level.PRIVILEGED),
    session=ids,
    lease=ids,
    groups=st.lists(st.tuples(names, st.integers(0, 2)), max_size=2).map(tuple),
    labels=st.lists(names, max_size=2).map(tuple),
    mandate=st.sampled_from([Mandate(), Mandate(task="t", speculative=True, accounts=("t",))]),
)
UNUSUAL_ADMISSIONS = [
    {"key": call_keys.key(call_keys.stem("tool", {}), 1)},
    {"final": True},
    {"idempotency_key": "mine"},
    {"replaces": ("pay",)},
    {"secrets": "5" * 32},
    {"link": CallLink("c" * 32)},
    {"hold": ""},
    {"sentence": "x" * 5000},
    {"sentence": "Paid\n100%"},
]
UNUSUAL_REPORTS = [
    {"heard": False},
    {"finding": Absent()},
    {"finding": Pending(1)},
    {"finding": Unknown("error"), "failed": True},
    {"finding": Committed("x" * limits.RESULT_BYTES)},
]


def same(prepared, values, txn):
    ours, theirs = prepared.command(values, 7), packing.command(txn, 7)
    assert (bytes(ours.head), ours.writes, ours.steps) == (bytes(theirs.head), theirs.writes, theirs.steps)
    assert sorted(ours.keys) == sorted(theirs.keys)
    assert (prepared.news.readings, set()) == (txn.readings, txn.wakeups)


def test_a_prepared_call_decides_and_writes_what_the_rules_do():
    seen = Counter()

    @seed(19)
    @settings(
        max_examples=120,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(names, names, authorities, effects, st.booleans(), st.randoms(use_true_random=True))
    def check(tenant, actor, authority, effect, worded, random):
        keys, conditions = IntentKeys(PartitionKeys(3), tenant, authority.intent), random.choice(POLICIES)
        principal = Principal("token", tenant, actor, Role.WORKER, (Grant(None),))

        def context():
            ticket, trace = (f"{random.getrandbits(128):032x}" for _ in range(2))
            return RequestContext(principal, ticket[: random.choice([16, 24, 32])], 7, trace)

        def sometimes(request, changes):
            return replace(request, **random.choice(changes)) if random.random() < 0.2 else request

        for _ in range(14):
            conditions = random.choice(POLICIES) if random.random() < 0.05 else conditions
            arguments = random.choice([{}, {"cents": random.randrange(8)}, {"note": random.choice(VALUES)}])
            sentence = random.choice(ODD) if worded else ""
            request = Admit(
                authority, authority.scope, random.choice(ODD), effect, arguments, sentence=sentence
            )
            ctx, now = context(), NOW + random.randrange(10**6)
            gate = Gate(keys, ctx, request := sometimes(request, UNUSUAL_ADMISSIONS))
            call, plan = (
                prepared_operations.find(gate, conditions, now),
                guesses.admission(gate, conditions, now),
            )
            seen["prepared" if call else "admitted" if plan else "refused"] += 1
            if call is None:
                continue
            assert plan is not None
            plan.txn.require(ctx.unanswered(keys.partition))
            same(call.prepared.admission, call.values, plan.txn)
            assert call.answer(gate) == plan.answer

            finding, reporter, later = (
                Committed(random.choice(VALUES)),
                context(),
                now + random.randrange(10**8),
            )
            report = Report(keys.id, request.scope, request.key, ctx.request, finding)
            filling = call.admitted().report_values(
                reporter, report := sometimes(report, UNUSUAL_REPORTS), later
            )
            seen["prepared report" if filling else "report"] += 1
            if filling:
                plan = evidence.report(keys, reporter, report, guesses.after_admission(gate), later)
                same(call.prepared.report, filling, plan.txn)
                assert call.prepared.state is plan.answer

    check()
    assert len(seen) == 5
    assert min(seen.values()) > 50


def test_a_series_keeps_no_arguments_and_no_result():
    keys = IntentKeys(PartitionKeys(3), "tenant", "order")
    ctx = RequestContext(Principal("token", "tenant", "worker", Role.WORKER, (Grant(None),)), "a" * 32, 7, "")
    authority = Authority("order", "b" * 32, 1, 1, "", Level.PRIVILEGED, "c" * 32, "d" * 32)

    def pay(size):
        gate = Gate(keys, ctx, Admit(authority, "", "key", EffectSpec("pay"), {"note": "x" * size}))
        if call := prepared_operations.find(gate, Conditions(), NOW):
            call.prepared.admission.command(call.values, 7)
            report = Report("order", "", "key", ctx.request, Committed("y" * size))
            call.prepared.report.command(call.admitted().report_values(ctx, report, NOW), 7)
        return call

    assert [pay(1) for _ in range(prepared_operations.PREPARED_AT)][-1]
    tracemalloc.start()
    try:
        assert pay(60_000)
        left = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/rescind_fence/*")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in left.traces) < 30_000
