"""The check passes targets that keep their promises, and names the one that each broken target does not."""

import asyncio
import secrets
import threading
from collections import Counter, defaultdict

import pytest

import rescind
from rescind.testing import BrokenPromise, check_effect, check_effect_blocking
from tests.support.shop import charge_effect


class Till:
    """A correct target. Nothing awaits between a check and its write, so each method is atomic."""

    def __init__(self):
        self.orders, self.paid, self.through = Counter(), set(), defaultdict(int)

    def shut(self, op):
        return op.attempt <= self.through[op.idempotency_key]

    def write(self, op, order):
        self.paid.add(op.idempotency_key)
        self.orders[order] += 1

    def void(self, op):
        self.through[op.idempotency_key] = max(self.through[op.idempotency_key], op.attempt)

    def find(self, op):
        return rescind.Committed() if op.idempotency_key in self.paid else rescind.Absent()

    async def pay(self, op, order):
        if self.shut(op):
            raise rescind.NotCommitted("sealed")
        if op.idempotency_key not in self.paid:
            self.write(op, order)

    async def probe(self, op, order):
        return self.find(op)

    async def seal(self, op, order):
        self.void(op)
        return self.find(op)

    def parts(self, **options):
        effect = rescind.effect(**{"idempotent": True} | options)(self.pay)
        effect.probe(self.probe)
        effect.seal(self.seal)
        return {
            "effect": effect,
            "fresh": lambda: effect(secrets.token_hex(4)),
            "count": lambda op, order: self.orders[order],
        }


BROKEN = []


def breaks(promise):
    return lambda till: BROKEN.append(pytest.param(till, promise, id=till.__name__)) or till


@breaks("what landed is found Committed")
class ProbeLooksUpTheWrongKey(Till):
    async def probe(self, op, order):
        return rescind.Committed() if op.key in self.paid else rescind.Absent()


@breaks("what landed is found Committed")
class SealNeverLooks(Till):
    async def seal(self, op, order):
        self.void(op)
        return rescind.Absent()


@breaks("what landed is found Committed")
class SealSeesOnlyItsOwnAttempt(Till):
    def write(self, op, order):
        super().write(op, order)
        self.paid.add((order, op.attempt))

    async def seal(self, op, order):
        self.void(op)
        return rescind.Committed() if (order, op.attempt) in self.paid else rescind.Absent()


@breaks("what did not land is never called Committed")
class ProbeFindsAnyPayment(Till):
    async def probe(self, op, order):
        return rescind.Committed() if self.paid else rescind.Absent()


@breaks("what did not land is never called Committed")
class ProbeTakesASealForAPayment(Till):
    async def probe(self, op, order):
        return rescind.Committed() if self.shut(op) else self.find(op)


@breaks("what did not land is never called Committed")
class EffectSwallowsTheRefusal(Till):
    async def pay(self, op, order):
        if not self.shut(op):
            await super().pay(op, order)


@breaks("a seal shuts out its attempt and every earlier one")
class SealIsJustAProbe(Till):
    def void(self, op):
        pass


@breaks("a seal shuts out its attempt and every earlier one")
class SealLetsAnEarlierAttemptIn(Till):
    def shut(self, op):
        return op.attempt == self.through[op.idempotency_key]


@breaks("a seal shuts out its attempt and every earlier one")
class SealCannotBeRaised(Till):
    def void(self, op):
        self.through[op.idempotency_key] = self.through[op.idempotency_key] or op.attempt


@breaks("a seal leaves later attempts open")
class SealShutsTheKeyForGood(Till):
    def shut(self, op):
        return bool(self.through[op.idempotency_key])


@breaks("a seal never lowers another")
class LastSealWins(Till):
    def void(self, op):
        self.through[op.idempotency_key] = op.attempt


@breaks("a seal can be repeated")
class SealTakesItsOwnRecordForAPayment(Till):
    async def seal(self, op, order):
        return rescind.Committed() if self.shut(op) else await super().seal(op, order)


@breaks("a seal can be repeated")
class SealCountsUp(Till):
    def void(self, op):
        self.through[op.idempotency_key] += op.attempt


@breaks("a seal touches no other key")
class SealShutsTheWholeIntent(Till):
    def void(self, op):
        self.through[op.intent] = max(self.through[op.intent], op.attempt)

    def shut(self, op):
        return op.attempt <= self.through[op.intent]


@breaks("a seal neither performs nor undoes the operation")
class SealRefunds(Till):
    async def seal(self, op, order):
        del self.orders[order]
        return await super().seal(op, order)


@breaks("a probe changes nothing")
class ProbeSendsThePaymentAgain(Till):
    async def probe(self, op, order):
        return rescind.Committed(await self.pay(op, order))


@breaks("a probe changes nothing")
class ProbeSeals(Till):
    probe = Till.seal


@breaks("a seal and the effect cannot both win")
class EffectChecksThenWrites(Till):
    async def pay(self, op, order):
        if self.shut(op):
            raise rescind.NotCommitted("sealed")
        await asyncio.sleep(0.02)
        if op.idempotency_key not in self.paid:
            self.write(op, order)


@breaks("a seal and the effect cannot both win")
class SealLooksThenWrites(Till):
    async def seal(self, op, order):
        found = self.find(op)
        await asyncio.sleep(0.02)
        self.void(op)
        return found


@breaks("an idempotent effect lands once")
class PaysAgain(Till):
    async def pay(self, op, order):
        if self.shut(op):
            raise rescind.NotCommitted("sealed")
        self.write(op, order)


@breaks("an idempotent effect lands once")
class PaysAgainIfBothArriveAtOnce(Till):
    async def pay(self, op, order):
        if op.idempotency_key not in self.paid:
            await asyncio.sleep(0)
            await PaysAgain.pay(self, op, order)


@breaks("a sealed attempt does not claim its retry's commit")
class ReplaysBeforeItLooksAtTheSeal(Till):
    async def pay(self, op, order):
        if op.idempotency_key not in self.paid:
            await super().pay(op, order)


@breaks("an attempt that raises NotCommitted has not landed")
class TakesAnyErrorForARefusal(Till):
    async def pay(self, op, order):
        await super().pay(op, order)
        raise rescind.NotCommitted("the reply could not be read")


@breaks("an attempt that raises NotCommitted has not landed")
class DisownsAPaymentThatASealThenFound(Till):
    async def pay(self, op, order):
        await super().pay(op, order)
        await asyncio.sleep(0.02)
        if self.shut(op):
            raise rescind.NotCommitted("sealed")


@breaks("a probe or seal answers while the target is healthy")
class ProbeReturnsABool(Till):
    async def probe(self, op, order):
        return op.idempotency_key in self.paid


@pytest.mark.parametrize(("till", "promise"), BROKEN)
async def test_a_broken_target_is_told_which_promise_it_broke(till, promise):
    with pytest.raises(BrokenPromise, match=f"^'pay' broke the promise that {promise}\n"):
        await check_effect(**till().parts())


async def test_the_target_that_they_all_depart_from_passes():
    till = Till()
    await check_effect(**till.parts())
    assert max(till.orders.values()) == 1


async def test_an_effect_that_does_not_claim_to_be_idempotent_need_not_be():
    till = PaysAgain()
    await check_effect(**till.parts(idempotent=False))
    assert max(till.orders.values()) == 1


@pytest.mark.parametrize("checks", ["seal", "probe", None])
def test_the_bank_passes(bank, checks):
    charge, orders = charge_effect(bank.port, checks=checks, idempotent=True), []

    def fresh():
        orders.append(secrets.token_hex(4))
        return charge(orders[-1], 500)

    def count(op, order, cents):
        assert threading.current_thread() is caller
        return len(bank.paid(order))

    caller = threading.current_thread()
    check_effect_blocking(charge, fresh=fresh, count=count, races=5)
    assert max(len(bank.paid(order)) for order in orders) == 1


def test_the_banks_probe_does_not_pass_for_a_seal_and_the_steps_show_why(bank):
    charge = charge_effect(bank.port, checks="probe")
    charge.seal(charge._hooks["probe"])
    steps = r"seal of attempt 1 said Absent\(\)\n  attempt 1 returned 'payment-\d+'\n  the count was 1$"
    with pytest.raises(BrokenPromise, match=steps):
        check_effect_blocking(
            charge,
            fresh=lambda: charge(secrets.token_hex(4), 500),
            count=lambda op, order, cents: len(bank.paid(order)),
        )


async def test_a_job_that_ends_later_is_waited_for():
    class Jobs(Till):
        async def pay(self, op, order):
            if self.shut(op):
                raise rescind.NotCommitted("sealed")
            self.running.add(op.idempotency_key)
            asyncio.get_running_loop().call_later(0.03, self.write, op, order)
            return rescind.Pending("job")

        def find(self, op):
            return rescind.Pending() if op.idempotency_key in self.running - self.paid else super().find(op)

    till = Jobs()
    till.running = set()
    await check_effect(**till.parts(idempotent=False), races=3)
    assert till.running == till.paid != set()


async def test_a_seal_need_not_answer_while_the_effect_is_under_way():
    class Slow(Till):
        async def pay(self, op, order):
            await super().pay(op, order)
            running.add(op.idempotency_key)
            await asyncio.sleep(0.3)
            running.discard(op.idempotency_key)

        async def seal(self, op, order):
            if op.idempotency_key in running:
                doubts.append(order)
                return rescind.Unknown("it is under way")
            return await super().seal(op, order)

    running, doubts = set(), []
    await check_effect(**Slow().parts(idempotent=False), races=2)
    assert doubts


async def test_an_effect_with_a_reader_is_given_the_state_and_its_own_key():
    class Versioned(Till):
        async def pay(self, op, order):
            seen.add((op.state, op.key == f"pay-{order}"))
            await super().pay(op, order)

    seen, parts = set(), Versioned().parts(key=lambda order: f"pay-{order}")
    parts["effect"].read_state(lambda op, order: 7)
    await check_effect(**parts, races=1)
    assert seen == {("7", True)}


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        ({"effect": print}, "takes an effect"),
        ({"effect": rescind.effect(lambda op, order: None, name="bare")}, "promises nothing"),
        ({"fresh": lambda: "order"}, "fresh must return a call"),
        ({"fresh": None}, "fresh must be a function"),
        ({"count": lambda order: 0}, "must take the same arguments"),
        ({"count": lambda op, order: []}, "count must return how many"),
        ({"count": lambda op, order: 0}, "a fresh call must land"),
        ({"count": lambda op, order: 1}, "never made"),
        ({"races": 0}, "races must be"),
    ],
)
def test_a_mistake_in_the_check_is_not_blamed_on_the_target(wrong, complaint):
    with pytest.raises(rescind.Invalid, match=complaint):
        check_effect_blocking(**Till().parts() | wrong)


async def test_the_blocking_check_points_an_async_test_to_the_other():
    with pytest.raises(rescind.Invalid, match="await check_effect"):
        check_effect_blocking(**Till().parts())
