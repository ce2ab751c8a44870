"""The pages of groups and of the tenant say what is true, and keep their paging in the address."""

import asyncio
import re

from playwright.async_api import expect

import rescind
from rescind_fence.store.store import open_store
from tests.support.browser import at, button, in_chromium, opened, region
from tests.support.group_histories import GROUPS, SEED, History, archive
from tests.support.harness import perform


@in_chromium
async def test_pages_agree_with_the_bank_over_a_random_history(world, bank, tabs):
    history, page = History(world, bank, await world.connect(), SEED + 1), await tabs.signed_in()
    main, receipt = page.get_by_role("main"), region(page, "Receipt")
    for _ in range(2):
        await history.play(20)
        for group in GROUPS:
            whole = group is rescind.WHOLE_TENANT
            await tabs.go(page, "#/tenant" if whole else at(group, "groups"))
            await expect(page.locator("h1")).to_contain_text("Whole tenant" if whole else f"Group {group}")
            await expect(region(page, "Changes")).to_be_visible()
            pauses = history.paused & {group, rescind.WHOLE_TENANT}
            await expect(main.get_by_text("is paused by ana")).to_have_count(len(pauses))
            cancelled = any(stop.group == group and stop.kind == "stop" for stop in history.stops)
            stopped = f"{'The whole tenant' if whole else 'This group'} was stopped by ana"
            await expect(main.get_by_text(stopped)).to_have_count(int(cancelled))
            if (stop := history.stop_of(group)) and stop.paid:
                paid = sum(stop.paid.values())
                claim = f"^{paid} operations? took effect" if paid else "^Nothing took effect"
                await expect(receipt.locator("h3")).to_have_text(re.compile(claim))
                await expect(receipt.locator("footer")).to_be_attached()
                await expect(receipt.locator("tbody tr")).to_have_count(sum(map(bool, stop.paid.values())))
                for id in (id for id, n in stop.paid.items() if n):
                    await expect(receipt.get_by_role("row", name=id)).to_contain_text(
                        f"{stop.paid[id]} operation"
                    )


async def test_the_tenants_stop_and_pause_show_on_what_they_cover(world, tabs, board):
    owner, paid = world.owner, await world.intent(groups=["eu"])
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    await owner.cancel_group(rescind.WHOLE_TENANT)
    page = await tabs.signed_in(at("eu", "groups"))
    main, receipt = page.get_by_role("main"), region(page, "Receipt")
    await expect(main).to_contain_text("Stopped with the tenant")
    await expect(receipt.locator("h3")).to_contain_text("1 operation took effect")
    await world.intent(groups=["eu", "new"])
    await expect(main).to_contain_text("It does not stop the 1 intent created since.")

    await owner.pause_group(rescind.WHOLE_TENANT, reason="audit")
    await owner.pause_group("eu")
    dialog, paused = await opened(page, "Resume…"), re.compile("The whole tenant is paused by ana at .*audit")
    await expect(dialog).to_contain_text(paused)
    await button(dialog, "Resume").click()
    await expect(receipt).to_contain_text("This pause has been lifted, but the whole tenant is still paused.")
    for address, title in {"#/": "Fleet", "#/groups": "Groups"}.items():
        await tabs.go(page, address)
        await expect(page.locator("h1")).to_have_text(title)
        await expect(main).to_contain_text(paused)
    await expect(page.get_by_role("row", name="new")).to_contain_text("Tenant paused by ana")


@in_chromium
async def test_every_intent_that_acted_is_paged_in_the_address_and_exported(world, tabs, board):
    worker, pay = await world.connect(), board.effect("pay")
    ids = await asyncio.gather(*(world.intent(groups=["big"]) for _ in range(110)))
    await asyncio.gather(*(perform(worker, id, pay(id), "pay") for id in ids[:103]))
    await world.owner.cancel_group("big")
    page = await tabs.signed_in(at("big", "groups"))
    receipt, seen = region(page, "Receipt"), []
    shown = receipt.locator("tbody a")

    async def page_is(number, rows):
        await expect(receipt).to_contain_text(f"{rows} of 103 intentsPage {number}")
        return await shown.all_inner_texts()

    seen += await page_is(1, 50)
    await button(receipt, "Next").press("Enter")
    seen += (second := await page_is(2, 50))
    await expect(button(receipt, "Next")).to_be_focused()
    await page.keyboard.press("Enter")
    seen += await page_is(3, 3)
    assert sorted(f"pay {id}" for id in seen) == sorted(board.writes)
    await page.evaluate("document.querySelector('h1').kept = true; history.back()")
    assert await page_is(2, 50) == second
    assert await page.evaluate("document.querySelector('h1').kept")
    await page.reload()
    assert await page_is(2, 50) == second

    await page.get_by_label("Intents to list").select_option("cancelled_before_execution")
    await expect(shown).to_have_count(7)
    assert page.url.endswith("?outcome=cancelled_before_execution")
    await page.evaluate("history.back()")
    assert await page_is(2, 50) == second
    async with page.expect_download() as saving:
        await button(receipt, "Export all as CSV").click()
    saved = (await (await saving.value).path()).read_text()
    assert [saved.count(outcome) for outcome in ("committed_before_cancel", "before_execution")] == [103, 7]

    # The page in the address belongs to the earlier stop.
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    await expect(receipt.get_by_role("button", name="Previous")).to_be_disabled()
    assert len(await page_is(1, 50)) == 50


async def test_a_lifted_pause_and_an_archived_member_show_among_the_lines(world, tabs, board):
    paid, idle = [await world.intent(groups=["eu"]) for _ in range(2)]
    await perform(await world.connect(), paid, board.effect("pay")(1), "pay")
    await world.owner.complete(paid)
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await archive(world, store, paid)
    await world.owner.pause_group("eu")
    receipt = region(await tabs.signed_in(at("eu", "groups") + "?outcome=any"), "Receipt")
    await expect(receipt).to_contain_text("This leaves out what was done in 1 archived intent.")
    await expect(receipt).not_to_contain_text(re.compile("Nothing took effect|resumed since"))
    await world.owner.resume_group("eu")
    await expect(receipt.get_by_role("row", name=idle)).to_contain_text("resumed since")


async def test_a_misspelt_group_is_caught_and_the_right_one_stopped_on_a_phone(world, tabs):
    member = await world.intent(groups=["checkout", "search"])
    await world.owner.hold(effect="refnd")
    page = await tabs.signed_in("#/?group=chekout")
    main = page.get_by_role("main")
    await page.set_viewport_size({"width": 375, "height": 667})
    await expect(main).to_contain_text("No intent is in the group 'chekout'. Did you mean 'checkout'?")

    await tabs.go(page, "#/groups")
    await expect(region(page, "In force")).to_contain_text(
        "None of the latest operations has the effect 'refnd'"
    )
    await page.get_by_label("Group name").press_sequentially("checkout ")
    await expect(region(page, "Find a group").get_by_role("link")).to_have_text(["checkout"])
    await page.reload()
    await expect(page.get_by_label("Group name")).to_have_value("checkout ")
    await button(page, "Open").click()
    dialog = await opened(page, "Stop…")
    await expect(dialog).to_contain_text("That name starts or ends with a space.")
    await button(dialog, "Stop anyway").click()
    await expect(region(page, "Receipt")).to_contain_text("No intent was there to stop")
    await expect(main).not_to_contain_text(re.compile("Nothing took effect|Stopped|was stopped"))
    await expect(page.locator("h1")).to_have_text("Group “checkout ”")

    await page.get_by_role("link", name="Go to checkout").click()
    await expect(main.get_by_role("link", name="1 intent")).to_be_visible()
    confirm = button(await opened(page, "Stop…"), "Stop 1 intent")
    await expect(confirm).to_be_in_viewport(ratio=1)
    await confirm.click()
    await expect(main).to_contain_text("This group was stopped by olga at")
    await expect(region(page, "Receipt")).to_contain_text("No intent matches.")
    assert (await world.owner.get(member)).status != "active"
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
