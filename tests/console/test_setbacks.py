"""A failed undo, a hold and an earlier stop show on every page that they bear on."""

import re

from playwright.async_api import expect

import rescind
from tests.console.test_inbox import link
from tests.support.browser import alter, at, button, in_chromium, opened, region
from tests.support.harness import perform, refusal


async def test_a_failed_undo_is_found_from_any_page_and_tried_again_alone(world, tabs, board):
    book, closed = board.effect("book", reversibility="compensatable"), [True]

    @book.compensate
    def unbook(op, what):
        if closed:
            raise rescind.NotCommitted("the hotel says no")
        board.write(f"unbook {what}")

    intent, agent = await world.intent(groups=["eu"]), await world.connect(effects=[book])
    await world.intent(groups=["us"])
    for what, scope in (("room", "hotel"), ("flight", "air")):
        await perform(agent, intent, book(what), what, scope=scope)
    await world.owner.cancel(intent, scope="hotel")
    await world.owner.undo(intent, scope="hotel")

    page = await tabs.signed_in("#/?blocked=nonsense")
    await expect(region(page, "Needs a person")).to_contain_text("room has not been undone")
    await expect(page.get_by_label("1 waiting")).to_be_visible()
    await tabs.go(page, "#/operations?group=eu%20")
    await page.get_by_role("link", name="Go to eu").click()
    marked = region(page, "Results").get_by_role("row").filter(has_text="Undo failed")
    await expect(marked).to_have_text([re.compile("room")])
    for address, title in {"#/inbox": "Inbox", at("eu", "groups"): "Group eu"}.items():
        await tabs.go(page, address)
        await expect(page.locator("h1")).to_have_text(title)
        await expect(region(page, "Undos that failed")).to_contain_text("room has not been undone")
    await region(page, "Undos that failed").get_by_role("link").first.click()

    await expect(region(page, "What went wrong")).to_contain_text("has not been undone: the hotel says no")
    dialog = await opened(page, "Try the undo again…")
    await expect(dialog.locator("tbody tr")).to_have_text([re.compile("room.*the hotel says no")])
    closed.clear()
    await button(dialog, "Undo 1 operation").click()
    await expect(dialog.get_by_role("heading")).to_have_text("The undo has finished")
    assert board.writes == ["book room", "book flight", "unbook room"]


@in_chromium
async def test_an_undo_covers_what_its_preview_showed_and_no_more(world, tabs, board):
    book = board.effect("book", undo="unbook")
    intent, agent = await world.intent(), await world.connect(effects=[book])
    await perform(agent, intent, book("room"), "room")
    page, answers = await tabs.signed_in(at(intent)), []
    # The page goes on seeing its first preview, as it does for a moment after any change.
    await alter(page, "**/undo", lambda answer: answers.append(answer) or answers[0])
    confirm = button(await opened(page, "Undo…"), "Undo 1 operation")
    await expect(confirm).to_be_enabled()
    await perform(agent, intent, book("flight"), "flight")
    await confirm.click()
    await expect(confirm).to_have_count(0)
    await expect(button(page, "Sending…")).to_have_count(0)
    await page.unroute_all(behavior="wait")
    report = await world.owner.undo(intent, dry_run=True)
    assert {op.key: op.remedy == "offered" for op in report.operations} == {"room": False, "flight": True}


async def test_a_hold_shows_on_the_approval_and_the_intent(world, tabs, board, cli):
    intent, pay = await world.intent(), board.effect("pay", authority="privileged", former_names=["charge"])
    request = (await refusal(perform(await world.connect(), intent, pay(1), "k", wait=0))).awaits
    page = await tabs.signed_in(link(intent, request=request), "admin")
    await page.set_viewport_size({"width": 375, "height": 667})
    await expect(button(page, "Approve")).to_be_in_viewport(ratio=1)
    for effect in ("pay", "charge", "mail"):
        await world.owner.hold(effect=effect, reason="an incident")
    card, held = page.get_by_role("article"), re.compile("The effect .* is held by ana.*an incident")
    await button(page, "Approve").click()
    await expect(card).to_contain_text("has not been used yet")
    await expect(card.get_by_role("alert")).to_have_text([held, held])
    await world.owner.release(effect="charge")
    await expect(card.get_by_role("alert")).to_have_text([re.compile("effect pay is held")])
    assert "the effect 'pay' was paused" in await cli("request", intent, request)
    await card.get_by_role("link", name=intent).click()
    await expect(page.get_by_role("alert").filter(has_text="No intent can")).to_have_text([held, held])


async def test_a_group_reads_as_stopped_for_as_long_as_all_of_it_is(world, tabs):
    owner, member = world.owner, await world.intent(groups=["eu"])
    await owner.cancel_group(rescind.WHOLE_TENANT)
    await world.intent(groups=["later"])
    await owner.pause_group(rescind.WHOLE_TENANT)
    await owner.resume_group(rescind.WHOLE_TENANT)
    page = await tabs.signed_in(at("later", "groups"))
    main, about = page.get_by_role("main"), page.locator("main .heading")
    await expect(region(page, "Receipt")).to_contain_text("Work may have gone on since.")
    await expect(main).not_to_contain_text(re.compile("Stopped|was stopped|ended"))
    await tabs.go(page, at("eu", "groups"))
    await expect(about).to_contain_text("All have ended")
    await expect(main).to_contain_text(re.compile("tenant was stopped.*none has been reopened"))

    await owner.cancel_group("eu")
    await expect(about).to_contain_text("Stopped")
    await owner.reopen(member, expected_version=(await owner.get(member)).version)
    await expect(main).to_contain_text("It does not stop the 1 intent reopened since.")
    await expect(about).not_to_contain_text("Stopped")
    await tabs.go(page, "#/groups")
    await expect(page.get_by_role("row").filter(has_text="Last stopped")).to_have_text([re.compile("^eu")])
