"""An intent's page in combined states, and its dialogs while others change the work."""

import json
import re

import pytest
from playwright.async_api import expect

import rescind
from tests.console.situations import leave_in_doubt
from tests.support.browser import at, button, in_chromium, opened, region
from tests.support.harness import PATIENCE, perform, until


async def test_every_pause_is_shown_and_lifting_one_promises_nothing(world, tabs):
    intent, admin = await world.intent(groups=["eu"]), await world.connect("admin", actor="tess")
    page = await tabs.signed_in(at(intent))
    await expect(page.get_by_role("status", name="Status")).to_have_text("Active")
    await admin.pause_group(rescind.WHOLE_TENANT, reason="an audit")
    by_tenant = page.locator(".hold").filter(has_text="Paused with the tenant")
    await expect(by_tenant).to_contain_text(re.compile("by tess.*an audit"))
    await expect(region(page, "Receipt").locator("h3")).to_be_visible()
    await expect(page.get_by_role("main")).not_to_contain_text("may have gone on")

    await button(await opened(page, "Pause…"), "Pause").click()
    dialog = await opened(page, "Resume…")
    await expect(dialog).to_contain_text(re.compile("will not go on yet.*whole tenant by tess"))
    await button(dialog, "Resume").click()
    await expect(page.locator(".hold")).to_have_count(1)
    await expect(page.get_by_role("status", name="Status")).to_have_text("Paused")
    await tabs.go(page, at(await world.intent("Made later")))
    await expect(page.get_by_role("heading", level=1)).to_have_text("Made later")
    await expect(by_tenant).to_contain_text("by tess")


async def test_doubt_and_a_failed_undo_lead_whichever_receipt_is_shown(world, tabs, board):
    book = board.effect("book", reversibility="compensatable")

    @book.compensate
    def unbook(op, what):
        raise ConnectionError("the hotel hung up")

    intent, agent = await world.intent(), await world.connect(effects=[book])
    await perform(agent, intent, book("room"), "room", scope="hotel")
    await world.owner.pause(intent, scope="hotel")
    await leave_in_doubt(world, intent)
    await world.owner.cancel(intent)
    await world.owner.reopen(intent, expected_version=2)
    await world.owner.pause(intent, scope="hotel")
    page = await tabs.signed_in(at(intent))
    doubt = page.get_by_role("alert").filter(has_text="Not settled")
    await expect(region(page, "Receipt")).to_contain_text("Pause in hotel")
    await expect(doubt).to_contain_text(re.compile("1 operation of this intent.*mail"))
    await world.owner.resolve(intent, "mail", "not_committed", reason="not in the outbox")
    await expect(doubt).to_have_count(0)

    dialog = await opened(page, "Undo…")
    await button(dialog, "Undo 1 operation").click()
    await expect(dialog.get_by_role("heading")).to_have_text("An undo failed, or may have")
    await button(dialog, "Close").click()
    leading = page.locator("main > .heading + *")
    await expect(leading).to_contain_text(re.compile("^1 undo may not have worked.*book room.*hung up"))
    [attempt] = [op.key for op in await world.owner.operations(intent) if op.undoes]
    await world.owner.resolve(intent, attempt, "not_committed", reason="still booked")
    await page.get_by_label("Which receipt").select_option("2")
    await expect(leading).to_contain_text(re.compile("^1 undo failed.*has not been undone"))
    await expect(region(page, "Writes so far")).to_contain_text("Took effect Undo failed")


async def test_what_was_paid_is_never_merely_set_aside(world, tabs, board, worker):
    intent, charge = await world.intent(), board.effect("charge")

    @worker.task
    async def trip(run):
        await run.plan(["pay", "thank"])

        async def pay():
            await run.perform(charge(5), key="c1")

        await run.step("pay", pay)
        raise ValueError("nobody to thank")

    await world.serve(worker)
    await world.owner.submit(trip(), intent, version=1, task_id="t", restart=False)
    await world.task_when(intent, "t", "failed")
    page = await tabs.signed_in(at(intent))
    await expect(region(page, "Scopes and tasks")).to_contain_text("Failedcharge c1 Took effect")
    dialog = await opened(page, "Amend…")
    await dialog.get_by_label("Objective").fill("Pay 400")
    await button(dialog, "Preview").click()
    await expect(region(dialog, "Preview")).to_contain_text("undoes nothing. charge c1 Took effect")
    await button(dialog, "Amend").click()
    steps = region(page, "Plan").get_by_role("listitem")
    await expect(steps.locator(".badge")).to_have_text(["Took effect", "Set aside"])
    await expect(steps.first).to_contain_text("charge 'c1' took effect")
    await expect(steps.last).not_to_contain_text("took effect")


@pytest.mark.parametrize(("action", "status"), [("Stop", "cancelled"), ("Pause", "paused")])
@in_chromium
async def test_a_page_that_has_not_heard_of_an_amendment_still_stops_the_work(world, tabs, action, status):
    intent = await world.intent()
    page = await tabs.signed_in(at(intent))
    dialog = await opened(page, f"{action}…")
    await page.route(f"**/intents/{intent}", lambda route: route.fulfill(status=503))
    await expect(page.get_by_text("This view is stale")).to_be_visible()
    await world.owner.amend(intent, expected_version=1, objective="Pay 400")
    await button(dialog, action).click()
    await world.status_becomes(intent, status)


async def test_an_open_amendment_follows_a_newer_version_and_keeps_what_was_typed(world, tabs):
    intent = await world.intent(parameters={"city": "Porto", "days": 2}, constraints=["by air", "cheap"])
    dialog = await opened(await tabs.signed_in(at(intent)), "Amend…")
    # Edited and put back, so that the browser no longer has it follow its default.
    for words in ("x", "Pay 500"):
        await dialog.get_by_label("Objective").fill(words)
    typed = json.dumps({"city": "Faro", "days": 2})
    await dialog.get_by_label("Parameters").fill(typed)
    await dialog.get_by_label("cheap").check()
    theirs = {"objective": "Pay 400", "parameters": {"days": 3}, "remove_constraints": ["by air"]}
    await world.owner.amend(intent, expected_version=1, ceiling="minor", **theirs)
    await expect(region(dialog, "Newer version")).to_contain_text(
        re.compile("Version 2 was made while this was open by ana.*both changed: parameters.*Pay 400")
    )
    await expect(dialog.get_by_label("Objective")).to_have_value("Pay 400")
    await expect(dialog.get_by_label("Parameters")).to_have_value(typed)
    await button(dialog, "Preview").click()
    await button(dialog, "Amend").click()
    await expect(dialog).to_have_count(0)
    now = await world.owner.get(intent)
    assert (now.objective, now.ceiling, now.constraints) == ("Pay 400", "minor", ())
    assert now.parameters == {"city": "Faro", "days": 3}


async def test_a_scope_that_matches_nothing_is_stopped_only_knowingly_even_on_a_phone(world, tabs):
    intent = await world.intent("Plan the trip " * 20, groups=["eu"])
    _, stopped = await world.idle_run(await world.connect(), intent, scope="trip/hotel")
    page = await tabs.signed_in()
    await page.set_viewport_size({"width": 375, "height": 600})
    await tabs.go(page, at(intent))
    await expect(button(page, "Stop…")).to_be_in_viewport(ratio=0.99)
    dialog = await opened(page, "Stop…")
    await dialog.get_by_label("Scope").fill("trip/hotel ")
    await expect(dialog).to_contain_text("Nothing matches “trip/hotel ”. The work has used: trip/hotel trip")
    await page.keyboard.press("Enter")
    await expect(button(dialog, "Stop")).to_be_disabled()
    await expect(button(dialog, "Stop")).to_be_in_viewport(ratio=0.99)
    assert await dialog.evaluate("it => it.scrollWidth <= it.clientWidth")
    assert (await world.owner.get(intent)).holds == ()

    await dialog.get_by_label("anyway").check()
    await button(dialog, "Stop").click()
    receipt = region(page, "Receipt")
    await expect(receipt.locator("h3")).to_have_text("Nothing matches that scope, so no work was stopped")
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    assert not stopped.done()
    await button(await opened(receipt, "trip/hotel"), "Stop").click()
    assert (await stopped).actor == "olga"


async def test_the_address_keeps_the_receipt_the_pages_and_the_filter(world, tabs, board):
    intent, agent, note = await world.intent(), await world.connect(), board.effect("note")
    async with agent.run(intent, version=1, scope="notes") as run:
        for n in range(11):
            await run.perform(note(n), key=f"k{n:02}")
    await world.owner.pause(intent, reason="first")
    await world.owner.cancel(intent, reason="second")
    await until(lambda: world.events(intent, "reconciliation_finished"))
    page = await tabs.signed_in(at(intent))
    receipt, writes, tree = (region(page, name) for name in ("Receipt", "Writes so far", "Scopes and tasks"))
    await page.get_by_label("Which receipt").select_option("2")
    await expect(receipt).to_contain_text("first")
    for card in (receipt, writes):
        await button(card, "Next").click()
    await button(region(page, "History"), "Earlier").click()
    await button(tree, "notes").click()
    await page.reload()
    await expect(receipt).to_contain_text(re.compile("first.*k08.*Page 2"))
    await expect(writes.locator("tbody tr")).to_have_text([re.compile("k10")])
    await expect(button(region(page, "History"), "Latest")).to_be_enabled()
    await expect(tree).to_contain_text("Within notes")
    await page.go_back()
    await expect(tree).not_to_contain_text("Within")

    await tabs.go(page, at(intent) + "?receipt=99&writes=x&operations=x&tasks=x&scope=/&versions=x&event=x")
    await expect(receipt).to_contain_text("second")
    await expect(writes.locator("tbody tr")).to_have_count(10)
    await expect(page).to_have_url(re.compile(r"\?versions=x&event=x$"))
    await expect(page.locator(".liveness")).to_have_text("Live")


async def test_an_open_page_forgets_what_is_erased_and_offers_no_change(world, tabs, board):
    intent = await world.intent("Refund Ana Costa", parameters={"to": "Costa"})
    async with (await world.connect()).run(intent, version=1) as run:
        await run.plan(["refund"])
        await run.perform(board.effect("pay", undo="unpay")("Costa"), key="refund")
    await world.owner.cancel(intent, reason="Costa rang", wait=PATIENCE)
    page = await tabs.signed_in(at(intent))
    await expect(region(page, "History")).to_contain_text("Costa rang")
    await (await world.connect("admin")).erase(intent, reason="request 17", wait=PATIENCE)
    await expect(page.get_by_role("heading", level=1)).to_have_text("Objective erased")
    await expect(region(page, "History")).to_contain_text("Content erased · request 17")
    await expect(region(page, "Versions")).to_contain_text("Created")
    await expect(region(page, "Plan")).to_contain_text(re.compile(r"\[erased].*'refund' took effect"))
    await expect(page.get_by_role("main")).not_to_contain_text("Costa")
    await expect(page.locator(".heading button")).to_have_text(["Export"])
    dialog = await opened(region(page, "Writes so far"), "pay refund")
    await expect(dialog).to_contain_text(re.compile("Took effect.*ArgumentsErasedResultErased"))
