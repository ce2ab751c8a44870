"""Signing in to the console, and what each role is offered."""

import pytest
from playwright.async_api import expect

from tests.console.situations import ask_approval
from tests.support.browser import at, button


@pytest.mark.parametrize(
    ("role", "offered"),
    [("viewer", []), ("reviewer", ["Approve", "Reject"]), ("owner", ["Amend…", "Pause…", "Stop…"])],
)
async def test_a_role_is_offered_what_it_may_do_and_no_more(world, tabs, board, role, offered):
    await ask_approval(world, board, intent := await world.intent())
    page = await tabs.signed_in(at(intent), role)
    await expect(page.get_by_role("banner")).to_contain_text(f"olga {role} in {world.tenant}")
    await expect(page.get_by_role("article")).to_contain_text("Allow deploy")
    assert await page.locator(".actions button, article button").all_inner_texts() == ["Export", *offered]
    await tabs.go(page, "#/tenant")
    await expect(page.get_by_role("main")).to_contain_text("1 intent")
    assert await button(page, "Stop…").count() == (role == "owner")


async def test_a_link_signs_in_leaves_no_trace_and_asks_before_replacing_a_sign_in(world, tabs):
    mine, theirs = [(await world.profile("owner", actor=actor)).token for actor in ("olga", "mallory")]
    page = await tabs.open(f"#token={mine}")
    await expect(page.get_by_role("banner")).to_contain_text("olga")
    visited = await (await tabs.context.new_cdp_session(page)).send("Page.getNavigationHistory")
    assert not [entry for entry in visited["entries"] if mine in entry["url"]]
    assert (await tabs.context.cookies(), await page.evaluate("localStorage.length")) == ([], 0)

    other = await tabs.open(f"#token={theirs}")
    await expect(other.get_by_role("dialog")).to_contain_text("mallory")
    await button(other, "Stay as I am").click()
    await expect(other.get_by_role("banner")).to_contain_text("olga")
    await tabs.go(other, f"#token={theirs}")
    await button(other, "Switch").click()
    await expect(other.get_by_role("banner")).to_contain_text("mallory")

    await button(other, "Sign out").click()
    for tab in (page, other):
        await expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
        assert await tab.evaluate("sessionStorage.length") == 0


async def test_a_wrong_or_revoked_token_leads_to_sign_in(world, tabs):
    token, principal = await world.root.create_token("olga", "owner", tenant=world.tenant)
    page = await tabs.open()
    for typed in ("wrong", token):
        await page.get_by_label("Token").fill(typed)
        await button(page, "Sign in").click()
        await expect(page.locator("body")).to_contain_text("olga" if typed == token else "Not signed in")
    await world.root.revoke_token(principal.id)
    await expect(page.get_by_role("alert")).to_contain_text("no longer accepted")
