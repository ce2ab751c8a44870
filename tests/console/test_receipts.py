"""What the console says of a stop. It gives no comfort that the receipt does not."""

import re

import pytest
from playwright.async_api import expect

import rescind
from tests.console.situations import MARKUP, ask_approval
from tests.support.browser import alter, at, button, in_chromium, opened, region
from tests.support.harness import perform, until
from tests.support.shop import charge_effect
from tests.support.tool_calls import caller, stopped_in_doubt

# Every state that the page passes through is seen, however briefly it lasts.
WATCH_FOR_COMFORT = """() => {
    window.comfort = [];
    new MutationObserver(() => {
        comfort.push(...(document.body.textContent.match(/.{0,40}cancelled/gi) ?? []));
        if (document.querySelector(".good")) comfort.push("green");
    }).observe(document.body, {subtree: true, childList: true, characterData: true, attributes: true});
}"""


async def test_a_stop_is_not_called_cancelled_until_its_operation_has_settled(world, tabs, bank, hold, board):
    intent, charge = await world.intent(), charge_effect(bank.port, checks=None, after=hold, timeout=60)
    await world.owner.submit(rescind.TaskCall("later", {}), intent, version=1)
    await ask_approval(world, board, intent)
    planner, _ = await world.idle_run(await world.connect(), intent)
    await planner.plan(["pay", "thank"])
    world.spawn(perform(await world.connect(), intent, charge(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    page = await tabs.signed_in(at(intent))
    await page.evaluate(WATCH_FOR_COMFORT)

    dialog = await opened(page, "Stop…")
    await expect(dialog).to_contain_text("Unsettled, may still land1")
    await dialog.get_by_label("Reason").fill("wrong account")
    await button(dialog, "Stop").click()
    receipt = region(page, "Receipt")
    await expect(receipt).to_contain_text("Not settled: 1 operation may still take effect")
    for fact, answer in {"Fenced": "Yes", "Effects settled": "No", "Certain": "No"}.items():
        await expect(receipt.get_by_role("group", name=fact).locator("strong")).to_have_text(answer)
    await expect(region(page, "Timeline")).to_contain_text("Straddles the fence: in flight")
    await expect(region(page, "Timeline")).to_contain_text("Learned +")
    await expect(region(page, "Scopes and tasks")).to_contain_text("Will not run")
    await expect(page.get_by_role("article")).to_contain_text("No longer open")
    await expect(region(page, "Plan")).to_contain_text(re.compile("0 of 2 done.*Set aside"))
    story = region(await opened(receipt, "charge pay"), "Explanation")
    await expect(story).to_contain_text("revocation 2 (told to stop, by 'olga': 'wrong account')")
    await expect(story).to_contain_text("may or may not have taken effect")
    assert await page.evaluate("comfort") == []

    hold.release()
    await expect(story).to_contain_text("is committed, on its worker's report")
    await page.keyboard.press("Escape")
    await expect(receipt.locator("h3")).to_have_text("1 operation took effect. The rest is cancelled")
    await expect(region(page, "Timeline")).to_contain_text("Straddles the fence: took effect +")
    assert "green" not in (comfort := await page.evaluate("comfort"))
    assert comfort
    cause = (await world.owner.receipt(intent)).cause
    assert (bank.paid(intent), cause.actor, cause.reason) == ([500], "olga", "wrong account")


async def test_a_receipt_that_rests_on_a_probe_says_that_it_is_not_certain(world, tabs):
    @rescind.effect(timeout=0.2)
    def send(op):
        raise ConnectionError("no reply")

    send.probe(lambda op: rescind.Absent())
    intent = await world.intent()
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, send(), "mail")
    await world.owner.cancel(intent)
    page = await tabs.signed_in(at(intent))
    await expect(region(page, "Receipt").locator("h3")).to_contain_text("Not certain")
    await expect(page.locator(".good")).to_have_count(0)


async def test_a_failed_call_and_an_unfenced_ability_are_shown_and_ask_for_nobody(world, tabs):
    page = await tabs.signed_in(at(await stopped_in_doubt(world, f"taken {MARKUP}", f"search {MARKUP}")))
    receipt = region(page, "Receipt")
    await expect(receipt.locator("h3")).to_have_text(
        "Not certain: 1 call failed, and may have taken effect in part; "
        "what was done outside the gate is not known"
    )
    await expect(receipt.get_by_role("group", name="Effects settled")).to_contain_text("None is open")
    await expect(receipt.get_by_role("group", name="Certain")).to_contain_text("1 failed; 1 outside the gate")
    await expect(receipt).to_contain_text(f"Outside the gate: search {MARKUP}")
    await expect(receipt.get_by_role("row").last).to_contain_text(re.compile(f"Failed.*{re.escape(MARKUP)}"))
    await expect(region(page, "Timeline")).to_contain_text("Failed")
    await expect(region(page, "Timeline")).not_to_contain_text("Straddles")
    await expect(region(page, "History")).to_contain_text(f"Abilities outside the gate · search {MARKUP}")
    await expect(await opened(receipt, "book seat")).to_contain_text(f"Errortaken {MARKUP}")
    await expect(page.locator("body")).not_to_contain_text(re.compile("Resolve|Unknown|ambiguous|No effect"))
    await expect(page.locator(".good, img[src=x]")).to_have_count(0)


async def test_a_group_receipt_does_not_count_a_failed_call_as_open(world, tabs):
    run = await caller(world, await world.intent(groups=["eu"]))
    await run.declare("web_search")
    await run.fail("seat")
    await run.admit("hotel")
    await world.owner.cancel_group("eu")
    receipt = region(await tabs.signed_in(at("eu", "groups")), "Receipt")
    await expect(receipt.locator("h3")).to_have_text("Not settled: 1 operation may still take effect")
    await expect(receipt).to_contain_text("Outside the gate: web_search")


async def test_a_run_that_ended_without_a_report_may_have_known(world, tabs):
    intent = await world.intent()
    async with (await world.connect()).run(intent, version=1) as run:
        await run.complete("paid")
    timeline = region(await tabs.signed_in(at(intent)), "Timeline")
    await expect(timeline).to_contain_text("No report of learning")


async def test_a_group_receipt_does_not_speak_for_work_that_has_gone_on_since(world, tabs):
    member = await world.intent(groups=["eu"])
    await world.owner.cancel_group("eu")
    await world.status_becomes(member, "cancelled")
    await world.owner.reopen(member, expected_version=2)
    page = await tabs.signed_in(at("eu", "groups"))
    receipt = region(page, "Receipt")
    await expect(receipt.locator("h3")).to_have_text("Nothing took effect in the work that this fenced")
    await world.owner.pause_group("eu")
    await button(await opened(page, "Resume…"), "Resume").click()
    await expect(receipt).to_contain_text("This pause has been lifted")


@pytest.mark.parametrize("epoch", [2, 0])
@in_chromium
async def test_a_stop_can_be_made_and_its_answer_read_while_nothing_else_can(world, tabs, epoch):
    intent, page = await world.intent(), await tabs.signed_in()
    await page.route("**/v1/intents/**", lambda route: route.fulfill(status=503, json={"detail": "checking"}))
    marks = {"summary": "It is fenced.", "unjournalled": not epoch}
    await alter(page, "**/cancel", lambda it: it | marks | {"cause": it["cause"] | {"epoch": epoch}})
    await tabs.go(page, at(intent))
    await page.evaluate(WATCH_FOR_COMFORT)
    await button(await opened(page, "Stop…"), "Stop").click()
    receipt = region(page, "Receipt")
    await expect(receipt.get_by_text("It is fenced.")).to_be_visible()
    words = await page.get_by_role("main").inner_text()
    assert "earlier work." not in words
    assert (
        ("until the store has been checked" in words) == ("NATS could not record it" in words) == (not epoch)
    )
    assert ("Nothing took effect" in words) == bool(epoch)
    assert await page.evaluate("comfort") == []

    await page.unroute("**/v1/intents/**")
    await expect(receipt.locator(".good h3")).to_have_text("Nothing took effect. Cancelled")
    assert await page.get_by_text("NATS could not record it").count() == (not epoch)


@in_chromium
async def test_an_incomplete_receipt_gives_no_comfort(world, tabs):
    intent, page = await world.intent(groups=["eu"]), await tabs.signed_in(at("eu", "groups"))
    await alter(
        page, re.compile("/receipt"), lambda it: it | {"incomplete": True, "summary": "Data was lost."}
    )
    await alter(page, "**/cancel", lambda it: it | {"unjournalled": True})
    await button(await opened(page, "Stop…"), "Stop 1 intent").click()
    await expect(page.get_by_role("alert")).to_contain_text("NATS could not record it")
    for address, none in {
        at("eu", "groups"): "No effect on record",
        at(intent): "No operation is on record",
    }.items():
        await tabs.go(page, address)
        await expect(page.get_by_role("main")).to_contain_text(none)
        receipt = region(page, "Receipt")
        await expect(receipt.locator(".bad")).to_contain_text(re.compile("^Incomplete.*Data was lost"))
        await expect(receipt.locator(".checks strong")).to_have_text(["Yes", "Unknown", "Unknown", "No"])
        assert not re.search("Nothing took|None was|None is open", await receipt.inner_text())
        assert await page.locator(".good").count() == 0
