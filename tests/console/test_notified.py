"""An approval, from the webhook that announces it to the payment at the bank."""

from playwright.async_api import expect

from tests.support.browser import button, tabs_of
from tests.support.shop import charge_effect
from tests.support.webhooks import ALLOW, subscribe


async def test_a_payment_is_approved_on_a_phone_from_a_signed_link(own, worlds, browser, bank, worker):
    own.start_plane("--partitions", "1", *ALLOW)
    world, charge = await worlds(own), charge_effect(bank.port)

    @worker.task
    async def pay(run):
        return await run.perform(charge(run.intent.id, 500), key="pay")

    receiver = await subscribe(world)
    await world.policy("rules: [{then: require_approval, reason: it moves money}]")
    await world.serve(worker)
    intent = await world.intent("Pay for order 881")
    task = await world.owner.submit(pay(), intent, version=1)
    # The receiver gives a message only if the library accepts its signature.
    told = await receiver.message("approval.requested", intent=intent)

    async with tabs_of(browser, world) as tabs:
        page = await tabs.context.new_page()
        await page.set_viewport_size({"width": 375, "height": 667})
        await page.goto(told["url"])
        await page.get_by_label("Token").fill((await world.profile("reviewer", actor="rui")).token)
        await button(page, "Sign in").click()
        card = page.get_by_role("article")
        for words in ("Pay for order 881", "it moves money", "500"):
            await expect(card).to_contain_text(words)
        assert (page.url, bank.paid(intent)) == (told["url"], [])
        assert await page.evaluate("document.documentElement.scrollWidth") <= 375

        await button(card, "Approve").click()
        await world.owner.result(intent, task)
        await expect(card).to_contain_text("It has already run")
        await page.reload()
        await expect(button(card, "Approve")).to_be_disabled()
    assert bank.paid(intent) == [500]
