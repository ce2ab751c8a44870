"""Random histories against the real store, service and reconciler steps, compared with `model.py`."""

import asyncio
import secrets
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from rescind._connection.calls import encode, new_id
from rescind_controlplane.server import service
from rescind_fence import wire
from rescind_fence.errors import Conflict
from rescind_fence.model.effect_checks import Reply
from rescind_fence.model.findings import Absent, Committed, Unknown
from rescind_fence.model.history import ReadHistory
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Change, Create, Pause, Reopen, Resume, Supersede, Wanted, WhichPause
from rescind_fence.model.operations import Admit, EffectSpec, Evidence, Report
from rescind_fence.model.receipts import Cancel, GetReceipt
from rescind_fence.model.runs import Ending, OpenRun, RunName, RunNews, RunOutcome, TellRuns
from rescind_fence.model.tokens import Principal
from rescind_fence.requests import Role
from rescind_fence.store.store import open_store
from rescind_fence.transactions.jobs import Job
from rescind_reconciler import Pacing
from rescind_reconciler.checks.check import check_operation
from rescind_reconciler.claims import Claim
from rescind_reconciler.jobs.dispatch import sweep
from tests.support.model import UNRESOLVED, Attempt, Model, Run, covers

# Nothing waits and nothing times out, so a history depends on its steps and never on the clock.
AT_ONCE = Pacing(grace=0, pause_grace=0, shortest_wait=-1000, longest_wait=-1000, patience=10**9)
PAY = EffectSpec("pay", timeout=3600, checkable=True)
KEYS = "pqrstuvwxy"
FENCED = {"intent_cancelled", "intent_paused", "stale_version", "stale_epoch", "lease_lost", "run_ended"}

scopes = st.sampled_from(["", "a", "a/b", "ab"])
# Counted back from the newest, where most of the interest is.
picks = st.integers(0, 3)


def pick(items, back):
    return items[-1 - back % len(items)] if items else None


class Machine(RuleBasedStateMachine):
    def __init__(self, runner, store, db, seen):
        super().__init__()
        self.wait, self.store, self.db, self.seen = runner.run, store, db, seen
        self.principal = Principal("", secrets.token_hex(8), "ana", Role.ADMIN)
        self.keys = store.intent(self.principal.tenant, "o")
        self.model, self.history, self.changes, self.admissions = Model(), [], [], []
        self.session = new_id()
        self.call(Create(Change("o"), Wanted("Pay")))

    def call(self, request, id=None):
        call = wire.Call(id or new_id(), request.method, encode(request), self.store.now() + 200_000)
        answer = self.wait(service.answer(self.store, self.principal, call))
        if answer.problem:
            raise answer.problem.error()
        return wire.decode("answer", answer.body, wire.answer_type(type(request)))

    def change(self, request, allowed):
        if not allowed:
            with pytest.raises(Conflict):
                self.call(request)
            return False
        id = new_id()
        self.changes.append((request, id, self.call(request, id)))
        return True

    def hold_epoch(self, scope):
        return next(
            (r.epoch for r in reversed(self.model.revocations) if (r.scope, r.kind) == (scope, "paused")), 99
        )

    @initialize(scope=scopes)
    def start(self, scope):
        self.open_run(scope, 0)

    # The owner

    @rule(scope=scopes, behind=st.sampled_from([0, 0, 0, 1]))
    def supersede(self, scope, behind):
        model, expected = self.model, max(self.model.version - behind, 1)
        allowed = expected == model.version and not model.cancelled_at_or_above(scope)
        if self.change(Supersede(Change("o", scope, "", expected), Wanted("Again")), allowed):
            model.new_version(scope)
            model.revoke("superseded", scope)

    @rule(scope=scopes, kind=st.sampled_from(["cancelled", "paused"]))
    def stop(self, scope, kind):
        model = self.model
        if kind == "paused":
            if self.change(Pause(Change("o", scope)), not model.cancelled_at_or_above(scope)):
                model.revoke(kind, scope)
        elif model.holds.get(scope) == "cancelled":
            self.call(Cancel(Change("o", scope)))
        else:
            self.change(Cancel(Change("o", scope)), True)
            model.new_version(scope)
            model.revoke(kind, scope)

    @rule(which=picks)
    def lift(self, which):
        model = self.model
        if (scope := pick(sorted(model.holds, reverse=True), which)) is None:
            return
        above = [held for held in model.cancelled_at_or_above(scope) if held != scope]
        if model.holds[scope] == "paused":
            if self.change(Resume(Change("o", scope), WhichPause(self.hold_epoch(scope))), not above):
                del model.holds[scope]
        elif self.change(Reopen(Change("o", scope, "", model.version), Wanted()), not above):
            del model.holds[scope]
            model.new_version(scope)

    @rule(which=picks)
    def resend_a_change(self, which):
        if sent := pick(self.changes, which):
            request, id, first = sent
            again = self.call(request, id)
            assert getattr(again, "cause", again) == getattr(first, "cause", first)

    # Workers

    @rule(scope=scopes, behind=st.sampled_from([0, 0, 1]))
    def open_run(self, scope, behind):
        version = max(self.model.version - behind, 1)
        opened = self.call(OpenRun("o", version, scope, self.session, 3600))
        assert (opened.refusal is None) == self.model.may_open(version, scope)
        if opened.refusal is None:
            self.model.runs.append(Run(scope, version, self.model.epoch, opened.authority))

    @rule(which=picks, expire=st.booleans())
    def end_run(self, which, expire):
        if expire:
            self.db.delete(self.keys.partition.lease(self.principal.tenant, "ana", self.session))
            for run in self.model.runs:
                run.leased = False
        elif (run := pick(self.model.runs, which)) and not run.closed:
            ended = RunNews(RunName("o", run.issued.run), run_outcome=RunOutcome(Ending.FINISHED))
            [cause] = self.call(TellRuns([ended]))
            assert (cause is not None) == any(covers(scope, run.scope) for scope in run.revoked)
            run.closed = True

    @rule(
        which=picks,
        scope=scopes,
        key=st.sampled_from(KEYS),
        cents=st.sampled_from([500, 500, 450]),
        after=st.sampled_from([(), (), tuple(KEYS[:3]), tuple(KEYS)]),
    )
    def admit(self, which, scope, key, cents, after):
        model = self.model
        run = pick(model.runs, which)
        scope = scope if covers(run.scope, scope) else run.scope
        request, ticket = Admit(run.issued, scope, key, PAY, {"cents": cents}, after), new_id()
        admission = self.call(request, ticket)

        code = (
            admission.refusal.reason_code
            if admission.refusal
            else "replayed"
            if admission.recorded
            else "admitted"
        )
        assert ("fenced" if code in FENCED else code) == model.gate(run, scope, key, cents, after)
        self.seen[code] += 1
        if code == "admitted":
            assert admission.attempt == 1 + sum(attempt.key == key for attempt in model.attempts)
            model.attempts.append(Attempt(key, cents, admission.attempt, run, scope, ticket))
            self.admissions.append((request, model.attempts[-1]))

    @rule(
        scope=scopes, key=st.sampled_from(KEYS), lands=st.booleans(), after=st.sampled_from([(), tuple(KEYS)])
    )
    def start_fresh_work(self, scope, key, lands, after):
        self.open_run(scope, 0)
        self.admit(0, scope, key, 500, after)
        if lands:
            self.land(0)

    @rule(
        scopes=st.tuples(scopes, scopes, scopes),
        keys=st.tuples(st.sampled_from(KEYS), st.sampled_from(KEYS)),
        lands=st.booleans(),
        swept=st.booleans(),
        reported=st.booleans(),
    )
    def change_the_plan_under_way(self, scopes, keys, lands, swept, reported):
        """The steps that matter most, in an order that chance alone would seldom find."""
        self.start_fresh_work(scopes[0], keys[0], lands, tuple(KEYS))
        self.supersede(scopes[1], 0)
        if swept:
            self.reconcile(0, look=False)
        if reported:
            self.report(0, knows=True)
        self.start_fresh_work(scopes[2], keys[1], False, ())

    @rule()
    def settle_everything(self):
        for _ in list(self.model.holds):
            self.lift(-1)
        for back, attempt in enumerate(reversed(self.model.attempts)):
            if attempt.state in UNRESOLVED:
                self.report(back, knows=True)

    @rule(which=picks)
    def resend_an_admission(self, which):
        if sent := pick(self.admissions, which):
            request, attempt = sent
            again = self.call(request, attempt.ticket)
            if again.recorded:
                assert (
                    self.model.gate(attempt.run, attempt.scope, attempt.key, attempt.cents, ()) == "replayed"
                )
            elif again.refusal is None:
                assert self.model.may_act(attempt.run, attempt.scope)
                assert attempt.state == "in_flight"

    @rule(which=picks)
    def land(self, which):
        """The effect reaches the target, however late."""
        if (attempt := pick(self.model.attempts, which)) and not attempt.shut_out:
            attempt.landed = True

    @rule(which=picks, knows=st.booleans())
    def report(self, which, knows):
        if attempt := pick(self.model.attempts, which):
            finding = (Committed() if attempt.landed else Absent()) if knows else Unknown()
            self.call(Report("o", attempt.scope, attempt.key, attempt.ticket, finding))
            attempt.shut_out |= knows and not attempt.landed
            self.model.settle(
                attempt, ("committed" if attempt.landed else "not_committed") if knows else "ambiguous"
            )

    # The reconciler

    @rule(which=picks, look=st.booleans())
    def reconcile(self, which, look):
        if revocation := pick(self.model.revocations, which):
            job = Job.of("revocation", self.keys, str(revocation.epoch))
            for _ in range(2):
                self.wait(
                    sweep(self.store, AT_ONCE, Claim(self.keys.partition, self.keys.partition.jobs, job, 0))
                )
        for key in KEYS if look else ():
            claim = Claim(
                self.keys.partition,
                self.keys.partition.checks(self.keys.tenant, PAY.target, PAY.name),
                Job.of("operation", self.keys, key),
                0,
            )
            self.wait(check_operation(self.store, self.seal, AT_ONCE, claim))

    async def seal(self, tenant, question):
        [attempt] = [
            a for a in self.model.attempts if (a.key, a.number) == (question.case.key, question.case.attempt)
        ]
        assert attempt.predecessor or attempt.state == "ambiguous", (
            "work that is wanted and on time was sealed"
        )
        attempt.shut_out = not attempt.landed
        self.model.settle(attempt, "committed" if attempt.landed else "not_committed")
        self.seen["sealed"] += 1
        return Reply(wire.FORMAT, "", Committed() if attempt.landed else Absent(), Evidence.SEALED)

    # The guarantees

    @invariant()
    def a_key_lands_at_most_once(self):
        assert max(Counter(a.key for a in self.model.attempts if a.landed).values(), default=0) <= 1

    @invariant()
    def every_receipt_agrees_with_the_model_and_a_certain_one_with_the_target(self):
        for revocation in self.model.revocations[-4:]:
            receipt, expected = self.call(GetReceipt("o", revocation.epoch)), self.model.receipt(revocation)
            listed = sorted((op.key, op.state) for op in receipt.operations)
            assert listed == sorted((key, attempt.state) for key, attempt in expected.items())
            assert +Counter(receipt.counts) == Counter(attempt.state for attempt in expected.values())
            assert receipt.certain == all(attempt.state not in UNRESOLVED for attempt in expected.values())
            assert (receipt.runs.total, receipt.runs.stopped) == (
                len(revocation.runs),
                sum(r.closed for r in revocation.runs),
            )
            if receipt.certain:
                landed = {attempt.key for attempt in revocation.attempts if attempt.landed}
                assert {key for key, state in listed if state == "committed"} == landed
                assert (receipt.outcome == "committed_before_cancel") == bool(landed)

    @invariant()
    def history_only_grows_and_agrees_with_the_intent(self):
        history = self.call(ReadHistory("o")).items
        assert history[: len(self.history)] == self.history
        self.history = history
        assert sum(event.kind == "admitted" for event in history) == len(self.model.attempts)
        intent = self.call(GetIntent("o"))
        assert (intent.version, intent.epoch) == (self.model.version, self.model.epoch)
        assert {hold.scope: hold.kind for hold in intent.holds} == self.model.holds


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("number", [1, 2])
def test_the_store_keeps_the_guarantees_on_random_histories(own, number):
    seen = Counter()
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        store = runner.run(stack.enter_async_context(open_store(own.redis.url)))
        try:
            run_state_machine_as_test(
                seed(number)(lambda: Machine(runner, store, own.db, seen)),
                settings=settings(
                    max_examples=80,
                    stateful_step_count=60,
                    deadline=None,
                    database=None,
                    suppress_health_check=list(HealthCheck),
                ),
            )
        finally:
            runner.run(stack.aclose())

    # A search that never got anywhere interesting would prove nothing.
    assert {
        "admitted",
        "replayed",
        "sealed",
        "stale_version",
        "predecessor_unresolved",
        "predecessor_committed",
    } <= set(seen), seen
