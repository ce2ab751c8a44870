"""Deciding, in the console, what waits for a person."""

import re

from playwright.async_api import expect

from tests.console.situations import ask_approval, leave_in_doubt
from tests.support.browser import button, in_chromium, opened


async def test_an_approval_goes_dead_with_the_reason_when_its_intent_changes(world, tabs, board):
    stale, fresh = await world.intent("Ship 41"), await world.intent("Ship 42")
    await ask_approval(world, board, stale, what=2**60 + 1)
    page = await tabs.signed_in("#/inbox", "reviewer")
    first, second = (page.get_by_role("article").nth(n) for n in range(2))
    await expect(first).to_contain_text(f'"what": {2**60 + 1}')
    await first.get_by_label("Reason").fill("looks fi")

    request = await ask_approval(world, board, fresh)
    await world.owner.amend(stale, expected_version=1, objective="Ship 40", reason="41 is broken")
    await expect(first).to_contain_text(re.compile("No longer open.*41 is broken"))
    await expect(button(first, "Approve")).to_be_disabled()
    await expect(first.get_by_label("Reason")).to_be_focused()
    await expect(first.get_by_label("Reason")).to_have_value("looks fi")
    await button(first, "Approve").click(force=True)

    await button(second, "Approve").click()
    await expect(second).to_contain_text("Approved by olga")
    assert [m.id for m in await world.owner.inbox(fresh, states=["approved"])] == [request]
    assert not await world.events(stale, "decided", "decided_late")


@in_chromium
async def test_questions_proposals_and_doubts_are_decided_in_the_inbox(world, tabs):
    intent = await world.intent()
    await leave_in_doubt(world, intent)
    run, _ = await world.idle_run(await world.connect(), intent)
    answer = world.spawn(run.ask("Which card?", options=["visa", "amex"]))
    await run.propose("Cheaper by train", add_constraints=["by train"])
    page = await tabs.signed_in("#/inbox")

    await button(page, "amex").click()
    assert await answer == "amex"
    dialog = await opened(page, "Resolve…")
    await dialog.get_by_label("It did not, and never will").check()
    await dialog.get_by_label("What you checked").fill("the outbox")
    async with page.expect_request("**/resolve") as sent:
        await button(dialog, "Record finding").click()
    assert (await sent.value).post_data_json["attempt"] == 1
    await world.reaches(intent, "mail", "not_committed")
    await expect(button(page, "Resolve…")).to_be_disabled()
    await button(page, "Accept").click()
    await expect(page.get_by_text("Accepted by olga")).to_be_visible()
    assert (await world.owner.get(intent)).constraints == ("by train",)
