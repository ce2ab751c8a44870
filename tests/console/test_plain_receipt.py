"""The plain receipt's dialog shows the control plane's text, and copies it."""

from playwright.async_api import expect

import rescind
from tests.support.browser import at, button, opened
from tests.support.harness import perform


async def test_it_is_shown_as_text_and_copied_even_over_plain_http(world, tabs):
    note = rescind.effect(name="note", sentence="Noted <b>{what}</b>")(lambda op, what: None)
    intent = await world.intent()
    await perform(await world.connect(), intent, note("order cancelled"), "k")
    await world.owner.cancel(intent)
    await world.status_becomes(intent, "cancelled")
    words = (await world.owner.plain_receipt(intent)).text
    page = await tabs.signed_in(at(intent), role="viewer")
    # As on a page that is not served securely.
    await page.evaluate("""() => {
      Object.defineProperty(navigator, "clipboard", { value: undefined });
      document.addEventListener("copy", () => { window.copied = getSelection().getRangeAt(0).toString(); });
    }""")
    dialog = await opened(page, "Plain receipt")
    await expect(dialog.locator("pre")).to_contain_text("- Noted <b>order cancelled</b>.")
    await button(dialog, "Copy").click()
    await expect(dialog.get_by_text("Copied.")).to_be_visible()
    assert await page.evaluate("window.copied") == words
