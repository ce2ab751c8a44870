"""Signing in to the console, and what each role is offered."""

import pytest
from playwright.async_api import expect

from tests.console.situations import ask_approval
from tests.support.browser import at, button, in_chromium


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


@in_chromium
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


async def signed_out(page):
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0


async def test_going_back_does_not_undo_a_sign_out(world, tabs):
    token = (await world.profile("owner")).token
    page, away = await tabs.signed_in("#/inbox"), await tabs.open("#/inbox")
    await expect(away.get_by_role("heading", name="Inbox")).to_be_visible()
    await tabs.go(away, "console/icon.svg")
    # The tab moves on before the console has seen the link, which stays in its history.
    await page.evaluate("token => { location.hash = `token=${token}`; location.hash = '/groups'; }", token)
    await expect(page.get_by_role("heading", name="Groups", exact=True)).to_be_visible()
    await button(page, "Sign out").click()

    await away.evaluate("history.back()")
    await signed_out(away)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    if await page.evaluate("'navigation' in window"):
        await page.evaluate("history.back()")
        await expect(page).to_have_url(f"{tabs.url}/#/")
        assert not [url for url in asked if url.endswith("/me")]
    await page.reload()
    await signed_out(page)


async def test_a_new_tab_is_signed_in_only_for_someone_who_asked_to_stay(world, tabs):
    token = (await world.profile("owner", actor="olga")).token

    async def sign_in(stay):
        page = await tabs.open("#/inbox")
        await page.get_by_label("Token").fill(token)
        await page.get_by_label("Stay signed in").set_checked(stay)
        await button(page, "Sign in").click()
        await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        assert (token in await page.evaluate("JSON.stringify(localStorage)")) == stay
        await page.close()

    await sign_in(stay=False)
    await sign_in(stay=True)
    page = await tabs.open("#/inbox")
    await expect(page.get_by_role("banner")).to_contain_text("olga")
    kept = await page.evaluate("localStorage['rescind.remembered']")
    await page.evaluate("""() => {
        const name = 'rescind.remembered';
        localStorage[name] = JSON.stringify({...JSON.parse(localStorage[name]), until: 1});
        sessionStorage.clear();
    }""")
    await page.reload()
    await signed_out(page)

    await page.evaluate("kept => { localStorage['rescind.remembered'] = kept; }", kept)
    await page.reload()
    await button(page, "Sign out").click()
    assert token not in await page.evaluate("JSON.stringify(localStorage)")
    await signed_out(await tabs.open("#/inbox"))


async def test_a_wrong_or_revoked_token_leads_to_sign_in(world, tabs):
    token, principal = await world.root.create_token("olga", "owner", tenant=world.tenant)
    page = await tabs.open()
    for typed in ("wrong", token):
        await page.get_by_label("Token").fill(typed)
        await button(page, "Sign in").click()
        await expect(page.locator("body")).to_contain_text("olga" if typed == token else "Not signed in")
    await world.root.revoke_token(principal.id)
    await expect(page.get_by_role("alert")).to_contain_text("no longer accepted")
