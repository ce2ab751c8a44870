"""What the pages claim is compared with the ledger and the bank, over random histories.

RESCIND_TEST_SEED chooses another seed. The reconciler goes on changing the ledger, so the two are read again
and again until they agree. The ledger is read through other requests than those that the claims come from.
"""

import random
import re
from functools import partial
from typing import NamedTuple

import pytest

import rescind
from tests.console.histories import CHANGES, History, Shop, rounds
from tests.support.browser import at, in_chromium
from tests.support.damage import SEED
from tests.support.harness import until

READ_PAGE = """() => {
    const all = (selector) => [...document.querySelectorAll(selector)];
    const words = (selector) =>
        all(selector).filter((it) => it.checkVisibility()).map((it) => it.innerText.replace(/\\s+/g, " "));
    return {
        heading: words("main .heading").join(),
        notices: words("main .notice").join(),
        status: words("[aria-label=Status]").join(),
        leading: words("main > .heading + *").join(),
        alerts: words("main [role=alert]").join(),
        holds: words("main .hold"),
        receipt: words("[aria-label=Receipt]").join(),
        headline: words("[aria-label=Receipt] h3").join(),
        green: all("main .good").length > 0,
        writes: words("[aria-label='Writes so far'] tbody tr"),
        steps: words("[aria-label=Steps] li"),
        cards: words("article:not(.closed)"),
        approvals: words("article button:not([aria-disabled])").filter((it) => it === "Approve").length,
    };
}"""
STATUSES = {
    "active": "Active",
    "paused": "Paused",
    "cancel_requested": "Stop requested",
    "cancelling": "Stopping",
    "cancelled": "Cancelled",
    "reconciliation_required": "Outcome unknown",
}
STATES = {
    "committed": "Took effect(?!,)",
    "compensated": "Took effect, undone",
    "in_flight": "In flight",
    "ambiguous": "Unknown",
    "not_committed": "No effect",
}
LANDED = ("committed", "compensated")


class Truth(NamedTuple):
    intent: rescind.Intent
    operations: list[rescind.OperationEntry]
    remedies: list
    approvals: int
    # The keys of the payments that the bank took.
    paid: set[str]
    # The holds on effects.
    held: list[rescind.GroupFence]

    @classmethod
    async def of(cls, owner, bank, id):
        return cls(
            await owner.get(id),
            list(await owner.operations(id)),
            (await owner.undo(id, dry_run=True)).operations,
            len((await owner.inbox(id)).items),
            {f"pay-{cents}" for cents in bank.paid(id) if cents > 0},
            [fence for fence in await owner.holds() if fence.selector.kind == "effect"],
        )

    def stopped_by_latest(self):
        last = self.intent.last_revocation
        within = (op for op in self.operations if f"{op.scope}/".startswith(f"{last.scope}/".lstrip("/")))
        return [op for op in within if op.epoch < last.epoch and not op.undoes]


def figure(pattern, words):
    return int(found[1]) if (found := re.search(pattern, words)) else 0


def about_holds(page, truth):
    intent = truth.intent
    if page["status"] != STATUSES[intent.status]:
        yield f"the status is {intent.status}"
    pauses = [hold for hold in intent.holds if hold.kind == "paused"]
    shown = [words for words in page["holds"] if words.startswith("Pause")]
    if len(shown) != len(pauses):
        yield f"{len(pauses)} pauses are in force"
    for hold in pauses:
        where = f" in {hold.scope}" if hold.scope else ""
        whose = "" if hold.group is None else f"Paused with {hold.group or 'the tenant'}"
        if not any(words.startswith(f"Pause{where} by {hold.actor} ") and whose in words for words in shown):
            yield f"it was {hold.describe()}"
    last = intent.last_revocation
    if (
        last
        and any((hold.at, hold.trace_id) == (last.at, last.trace_id) for hold in intent.holds)
        and "may have gone on" in page["receipt"]
    ):
        yield "the latest stop is still in force"
    if page["approvals"] != truth.approvals:
        yield f"{truth.approvals} approvals are open"
    for fence in truth.held:
        said = f"The effect {fence.selector.name} is held by {fence.pause.actor} "
        going = not any(hold.kind == "cancelled" and not hold.scope for hold in intent.holds)
        if not all(said in words for words in [*page["cards"], *[page["notices"]] * going]):
            yield said


def about_receipt(page, truth):
    if not (last := truth.intent.last_revocation):
        return
    stopped, headline = truth.stopped_by_latest(), page["headline"]
    if f"by {last.actor} " not in page["receipt"]:
        yield f"the latest receipt is of {last.actor}'s change"
    landed = sum(op.state in LANDED for op in stopped)
    if headline and figure(r"(\d+) operations? took effect", headline) != landed:
        yield f"{landed} of the stopped operations took effect"
    if "Nothing took effect" in page["receipt"] and truth.paid & {op.key for op in stopped}:
        yield "the bank took a payment of the stopped work"
    if truth.paid and (page["green"] or "Nothing took effect. Cancelled" in headline):
        yield "the bank took a payment"
    still_open = any(op.state in ("in_flight", "ambiguous") for op in stopped)
    if still_open != bool(re.search("Not settled|must settle", headline)):
        yield f"the stop has {'not ' * still_open}settled"


def about_doubt(page, truth):
    doubtful = [
        op.key
        for op in truth.operations
        if op.state == "ambiguous"
        or (op.state == "in_flight" and op.epoch < truth.intent.epoch and not op.undoes)
    ]
    counted = figure(r"Not settled: (\d+) operations? of this", page["alerts"])
    if counted != len(doubtful) or not all(key in page["alerts"] for key in doubtful):
        yield f"in doubt: {doubtful}"
    failed = [entry.key for entry in truth.remedies if entry.remedy == "failed"]
    headline = re.findall(r"(\d+) undos? (?:failed|may not have worked)", page["leading"])
    if sum(map(int, headline)) != len(failed) or not all(key in page["leading"] for key in failed):
        yield f"failed undos: {failed}"


def about_payments(page, truth):
    if len(page["writes"]) != len(truth.operations):
        yield f"there are {len(truth.operations)} operations"
    for op in truth.operations:
        if not any(re.match(rf"\S+ {op.key} .*{STATES[op.state]}", row) for row in page["writes"]):
            yield f"{op.key} is {op.state}"
        if not op.undoes and (op.key in truth.paid) == (op.state == "not_committed"):
            yield f"the bank and the ledger differ on {op.key}"
    if truth.operations and not page["steps"]:
        yield "there is a plan"
    for op in truth.operations:
        for step in (step for step in page["steps"] if step.startswith(op.key.replace("pay", "step") + " ")):
            dismissed = re.search("Set aside|out of date|not finished", step)
            if dismissed and op.key in truth.paid and not re.search(f"'{op.key}' (took|may)|and more", step):
                yield f"the step of {op.key} made a payment"


def about_group(page, truth, stopper):
    """The group has one member, and has been stopped, by itself or with the tenant."""
    for hold in (hold for hold in truth.intent.holds if hold.kind == "paused" and hold.group is not None):
        if f"{hold.group or 'tenant'} is paused by {hold.actor} " not in page["notices"]:
            yield f"it was {hold.describe()}"
    if f"was stopped by {stopper} " not in page["notices"] or not re.search(
        "Stopped|have ended", page["heading"]
    ):
        yield f"{stopper} stopped it"
    if "may have gone on" in page["receipt"]:
        yield "nothing has gone on since"
    # One whose outcome is not known is listed as a doubt, and may be here too.
    undos = {op.state for op in truth.operations if op.undoes}
    if "ambiguous" not in undos and ("not_committed" in undos) != ("Undo failed" in page["leading"]):
        yield f"the undos are {undos}"
    landed = sum(op.state in LANDED and not op.undoes for op in truth.operations)
    if figure(r"(\d+) operations? took effect", page["headline"]) != landed:
        yield f"{landed} operations took effect"
    if truth.paid and "Nothing took effect" in page["receipt"]:
        yield "the bank took a payment"


async def agree(page, history, bank, *checks):
    wrong, claims = [], {}

    async def they_do():
        nonlocal wrong, claims
        claims = await page.evaluate(READ_PAGE)
        if history.id not in claims["heading"]:
            return False
        truth = await Truth.of(history.world.owner, bank, history.id)
        wrong = [fact for check in checks for fact in check(claims, truth)]
        return not wrong

    try:
        await until(they_do)
    except TimeoutError:
        pytest.fail(f"The page does not agree that: {wrong}\nSeed {SEED}: {history.told}\nIt says: {claims}")


@in_chromium
@pytest.mark.timeout(500)
async def test_the_pages_claim_what_the_ledger_and_the_bank_say(world, tabs, bank):
    shop, page = Shop(bank), await tabs.signed_in(role="admin")
    agent = await world.connect(effects=[shop.charge, shop.wire])
    *people, last = [await world.connect("admin", actor=name) for name in ("tess", "uma", "vic", "wes")]
    for number in range(len(CHANGES)):
        rng = random.Random(f"{SEED} {number}")
        history = History(world, agent, shop, people, rng, f"{world.tenant[-8:]}-{number}")
        await history.begin()
        try:
            # The page is opened after the first round, and has to follow the others by itself.
            for steps in rounds(rng, SEED + number):
                for step in steps:
                    await history.take(*step)
                if history.id not in page.url:
                    await tabs.go(page, at(history.id))
                await agree(page, history, bank, about_holds, about_receipt, about_doubt, about_payments)
            await last.cancel_group(rng.choice([history.group, rescind.WHOLE_TENANT]))
            if number % 2:
                # The receipt is then of the pause, and the stop stands all the same.
                await last.pause_group(rescind.WHOLE_TENANT)
                await last.resume_group(rescind.WHOLE_TENANT)
            await tabs.go(page, at(history.group, "groups"))
            await agree(page, history, bank, partial(about_group, stopper="wes"))
        finally:
            await history.end()
