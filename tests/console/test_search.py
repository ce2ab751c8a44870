"""Searching operations, and the card of what needs a person."""

import re

from playwright.async_api import expect

from tests.console.situations import MARKUP, ask_approval, leave_in_doubt
from tests.sdk.test_search import fail_undo
from tests.support.browser import alter, in_chromium, region
from tests.support.harness import perform


@in_chromium
async def test_operations_are_found_by_value_and_an_empty_page_is_not_the_end(world, tabs, board):
    agent, refund = await world.connect(), board.effect("refund")
    for id, what in (("a", {MARKUP: 881}), ("b", 8810)):
        await perform(agent, await world.intent(id=id, groups=["eu"]), refund(what), "k")
    page = await tabs.signed_in("#/operations?group=eu")
    results = region(page, "Results")
    rows = results.locator("tbody tr")
    await expect(rows).to_have_count(2)
    await page.get_by_label("Value", exact=True).fill(" 881 ")
    await expect(rows).to_have_text([re.compile(re.escape(f"what.{MARKUP} = 881"))])
    await page.reload()
    await expect(rows).to_have_count(1)
    await page.get_by_label("Group", exact=True).fill("ue")
    await expect(results).to_contain_text("No intent is in the group")

    newest = (await world.owner.search_operations(limit=1)).cursor

    def cut_short(answer):
        if answer["searched"] == 2:
            answer.update(items=[], cursor=newest, unsearched={"erased": 3})
        return answer

    await alter(page, re.compile(r"/v1/operations\?value"), cut_short)
    await page.get_by_label("Group", exact=True).fill("")
    await expect(results).to_contain_text("Not searched: 3 operations whose arguments were erased.")
    await expect(rows).to_have_count(1)


async def test_the_card_leads_with_a_failed_undo_and_links_to_each_place_to_act(world, tabs, board):
    intent = await world.intent(id="a&b")
    await fail_undo(world, board, intent)
    await leave_in_doubt(world, intent, key="mail #1")
    request = await ask_approval(world, board, intent)
    await world.owner.block(intent, blocker="decision", reason="two quotes", needs="a choice")
    rows = region(await tabs.signed_in(), "Needs a person").locator("tbody tr")
    words = "Undo failed.*room has not been undone", "Did send", "Approval", "Blocked.*two quotes"
    await expect(rows).to_have_text(list(map(re.compile, words)))
    places = (
        "#/intents/a%26b",
        "#/inbox?intent=a%26b&operation=mail%20%231",
        f"#/inbox?intent=a%26b&request={request}",
    )
    for number, place in enumerate(places):
        await expect(rows.nth(number).get_by_role("link").first).to_have_attribute("href", place)
