"""That the inbox says what is true of a request, and that it can be used from a link on a phone."""

import re
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

from playwright.async_api import expect

import rescind
from tests.console.situations import HOSTILE, MARKUP, ask_approval, leave_in_doubt
from tests.support.browser import at, button, in_chromium, opened
from tests.support.harness import PATIENCE, perform, refusal

# What does not fit across the screen, is too small for a finger, or would make a phone zoom in.
MISFITS = """() => {
    const width = document.documentElement.clientWidth;
    const root = document.querySelector("dialog[open]") ?? document.body;
    const found = document.documentElement.scrollWidth > width ? ["the page"] : [];
    for (const it of root.querySelectorAll("button:not(.skip, .link), .button, nav a, input, .choice, bdi")) {
        const box = it.getBoundingClientRect();
        const pressed = !it.matches("bdi, [type=radio], [type=checkbox]");
        const small = pressed && Math.min(box.width, box.height) < 43.9;
        const zooms = it.matches("input") && parseFloat(getComputedStyle(it).fontSize) < 16;
        const cut = box.right > width && !it.closest(".identity");
        if (box.width && (small || zooms || cut)) found.push(it.outerHTML.slice(0, 100));
    }
    return found;
}"""


def link(intent, **item):
    return f"#/inbox?{urlencode({'intent': intent, **item}, quote_via=quote)}"


def card(page, words):
    return page.get_by_role("article").filter(has_text=words)


async def freeze_inbox(world, page):
    """The page goes on seeing the requests as they are now, as it does for a moment after any change."""
    listed = (await (await world.http()).get("/inbox")).text
    await page.route("**/v1/inbox?*", lambda it: it.fulfill(body=listed, content_type="application/json"))
    # A read that was already on its way has ended once the next one starts.
    for _ in range(3):
        await page.wait_for_event("request", lambda request: "/v1/inbox?" in request.url)


@in_chromium
async def test_a_decision_that_comes_second_says_so_and_what_became_of_the_first(world, tabs, board):
    intent, agent = await world.intent(), await world.connect()
    pay = board.effect("pay", authority="privileged", undo="refund")
    asked = {
        key: (await refusal(perform(agent, intent, pay(key), key, wait=0))).awaits
        for key in ("k-ran", "k-unused", "k-twice")
    }
    run, _ = await world.idle_run(agent, intent)
    world.spawn(run.ask("Which card?", options=["visa", "amex"]))
    proposal = await run.propose("Cheaper by train", add_constraints=["by train"])
    page = await tabs.signed_in("#/inbox", "admin")
    await expect(page.get_by_role("article")).to_have_count(5)
    await freeze_inbox(world, page)

    namesake = await world.connect("admin", actor="olga")
    for request in asked.values():
        await namesake.approve(intent, request)
    await perform(agent, intent, pay("k-ran"), "k-ran")
    await namesake.decline(intent, proposal)
    await namesake.answer(intent, (await namesake.inbox(intent))[0], "visa")

    for about, pressed, said in [
        ("k-ran", "Reject", "Too late: your rejection changed nothing.*It has already run.*You can undo it"),
        ("k-unused", "Reject", "taken back before it was used.*Rejected by olga.*from this page"),
        ("k-twice", "Approve", "Too late: your approval changed nothing.*not been used yet"),
        ("Which card?", "amex", "Too late: your answer changed nothing.*Answered by olga.*visa"),
        ("Cheaper", "Accept", "Too late: your acceptance changed nothing.*Declined by olga"),
    ]:
        await button(card(page, about), pressed).click()
        await expect(card(page, about)).to_contain_text(re.compile(said))
    await expect(card(page, "k-ran")).not_to_contain_text("Rejected")
    await expect(button(page, "Take back")).to_have_count(1)

    await page.unroute("**/v1/inbox?*")
    await perform(agent, intent, pay("k-twice"), "k-twice")
    await expect(card(page, "k-twice")).to_contain_text("It has already run")
    await expect(button(page, "Take back")).to_have_count(0)
    assert board.writes == ["pay k-ran", "pay k-twice"]


@in_chromium
async def test_a_rejection_with_no_answer_stays_in_view_when_someone_approves(world, tabs, board, reviewer):
    request = await ask_approval(world, board, intent := await world.intent())
    page = await tabs.signed_in(link(intent, request=request), "reviewer")
    await page.route("**/reject", lambda it: it.abort())
    await button(page, "Reject").click()
    await expect(page.get_by_role("article")).to_contain_text("Result unknown")
    await reviewer.approve(intent, request)
    await expect(page.get_by_role("article")).to_contain_text(re.compile("Result unknown.*Approved by rui"))
    await page.unroute("**/reject")
    await button(page, "Retry").click()
    await expect(page.get_by_role("article")).to_contain_text("taken back before it was used")
    assert (await reviewer.request(intent, request)).state == "rejected"


@in_chromium
async def test_a_request_shows_the_objective_that_it_acts_under_and_what_is_over_it(world, tabs, board):
    intent, agent = await world.intent("Ship 41", groups=["eu"]), await world.connect()
    deploy = board.effect("deploy", authority="privileged")
    for scope in ("web", "api"):
        await refusal(perform(agent, intent, deploy(1), f"old-{scope}", scope=scope, wait=0))
    page = await tabs.signed_in("#/inbox", "reviewer")
    await expect(page.get_by_role("article")).to_have_count(2)
    # No other read of the intent can be what keeps a card right.
    await page.route(f"**/v1/intents/{intent}", lambda it: it.abort())

    await world.owner.amend(intent, expected_version=1, objective="Ship 42", scope="api")
    await refusal(perform(agent, intent, deploy(2), "new-api", scope="api", version=2, wait=0))
    await world.owner.pause(intent, scope="api", reason="lunch")
    await (await world.connect("admin", actor="ada")).pause_group(rescind.WHOLE_TENANT, reason="audit")

    beside, void, fresh = (card(page, key) for key in ("old-web", "old-api", "new-api"))
    for shown in (beside, fresh):
        await expect(shown).to_contain_text(re.compile("The whole tenant is paused by ada.*audit"))
    await expect(fresh).to_contain_text(re.compile("Ship 42.*The work in api is paused by ana", re.S))
    await expect(fresh).not_to_contain_text("Ship 41")
    await expect(beside).to_contain_text(re.compile("still acts under version 1.*Ship 41.*Ship 42"))
    await expect(beside).not_to_contain_text("lunch")
    await expect(void).to_contain_text(re.compile("Ship 42.*No longer open"))
    for theme in ("light", "dark"):
        await page.evaluate("theme => { document.documentElement.dataset.theme = theme; }", theme)
        await tabs.check_accessibility(page)


async def test_a_proposal_shows_old_beside_new_for_every_part(world, tabs):
    wanted = {"parameters": {"to": {"city": "Oslo", "zip": 1}, "seat": 2}, "constraints": ["by air"]}
    intent = await world.intent("Go north", done_when=["booked"], **wanted)
    changes = {
        "objective": "Go south",
        "parameters": {"to": {"city": "Rome"}, "seat": None, "meal": False},
        "add_constraints": ["by train"],
        "remove_constraints": ["by air"],
        "ceiling": "minor",
        "deadline": datetime(2400, 1, 1, tzinfo=UTC).isoformat(),
        "needs": ["eu"],
        "done_when": [],
    }
    body, read = {"reason": "Warmer", "changes": changes}, {"If-Match": '"1"'}
    made = await (await world.http()).post(f"/intents/{intent}/inbox", json=body, headers=read)
    page = await tabs.signed_in(link(intent, request=made.json()["id"]))
    expected = [
        ("Objective", "Go north", "Go south"),
        ("Ceiling", "privileged", "minor"),
        ("Done when", '["booked"]', "Not set"),
        ("Parameter seat", "2", "Not set"),
        ("Parameter to", '{"city":"Oslo","zip":1}', '{"city":"Rome","zip":1}'),
        ("Constraints", "by air", "Not set"),
        ("Deadline", "Not set", "2400-01-01T00:00:00Z"),
        ("Needs", "Not set", '["eu"]'),
        ("Parameter meal", "Not set", "false"),
        ("Constraints", "Not set", "by train"),
    ]
    rows = page.locator(".changes > li")
    await expect(rows).to_have_count(len(expected))
    assert sorted(await rows.all_text_contents()) == sorted(f"{a}Now{b}Proposed{c}" for a, b, c in expected)
    await button(page, "Accept").click()
    await expect(rows.first).to_have_text("ObjectiveVersion 1Go northProposedGo south")


async def test_a_link_shows_its_item_alone_in_any_state(world, tabs, board, reviewer):
    intent = await world.intent(id=f"{MARKUP} +=")
    request, other = [await ask_approval(world, board, intent, key=key) for key in ("one", "two")]
    await leave_in_doubt(world, intent, key=MARKUP)
    await reviewer.approve(intent, other, valid_for=0.001, reason="fine by me")
    page = await tabs.signed_in(link(intent, operation=MARKUP), "admin")
    main = page.get_by_role("main")
    await expect(button(page, "Resolve…")).to_be_enabled()
    await world.owner.resolve(intent, MARKUP, "committed", reason="in the outbox")
    await expect(main).to_contain_text(re.compile("Took effect. A person recorded that: in the outbox"))

    for address, said in [
        (link(intent, request=request), "one, privileged"),
        (link(intent, request=other), "Approved by rui. No longer open: it expired"),
        (link(intent, operation=MARKUP), "It does not need a person"),
        (link(intent, operation="nothing"), "This operation was not found"),
        (link("theirs", request=request), "If the link is for another tenant"),
        (link("x" * 999, request="."), "This request was not found"),
        ("#/inbox?request=abc", "the link is incomplete"),
    ]:
        await tabs.go(page, address)
        await expect(main).to_contain_text(said)
        assert await page.get_by_role("article").count() <= 1
    await page.get_by_role("link", name="See the whole inbox").click()
    await expect(button(page, "Approve")).to_be_enabled()
    assert (await reviewer.request(intent, request)).state == "open"


async def test_the_inbox_keeps_its_page_in_the_address(world, tabs):
    run, _ = await world.idle_run(await world.connect(), await world.intent())
    for n in range(21):
        await run.propose(f"Idea {n}", objective="Other")
    page = await tabs.signed_in("#/inbox?requests=nonsense")
    await button(page, "Next").click()
    await expect(page.get_by_role("article")).to_have_count(1)
    await page.reload()
    await expect(page.get_by_role("article")).to_have_count(1)
    await page.evaluate("history.back()")
    await expect(page.get_by_role("article")).to_have_count(20)


async def test_on_a_phone_all_fits_and_no_button_moves(world, tabs, board, reviewer):
    intent, other = await world.intent(HOSTILE, id="W" * 200), await world.intent()
    await ask_approval(world, board, other, key="lower")
    upper = await ask_approval(world, board, intent, what=HOSTILE, key="K" * 200)
    page = await tabs.signed_in("#/inbox", "admin", actor="A" * 100)
    await page.set_viewport_size({"width": 320, "height": 640})
    approve, reject = (button(card(page, "lower"), name) for name in ("Approve", "Reject"))
    await approve.evaluate("it => it.scrollIntoView({block: 'center'})")
    place = await approve.bounding_box()
    assert (await reject.bounding_box())["x"] - place["x"] - place["width"] >= 24

    await reviewer.approve(intent, upper)
    await leave_in_doubt(world, intent, why=HOSTILE)
    await world.owner.pause(other, reason=HOSTILE)
    for words in ("Approved by rui", "Did send take effect", "is paused by ana"):
        await expect(card(page, words)).to_have_count(1)
    assert abs((await approve.bounding_box())["y"] - place["y"]) < 3
    assert await page.evaluate(MISFITS) == []
    await tabs.check_accessibility(page)

    await expect(await opened(page, "Resolve…")).to_contain_text("Idempotency key")
    assert await page.evaluate(MISFITS) == []
    await tabs.go(page, at(other))
    await expect(await opened(page, "Stop…")).to_contain_text("Reason")
    assert await page.evaluate(MISFITS) == []
    await button(page, "Close").click()
    await button(page, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()
    assert await page.evaluate(MISFITS) == []


@in_chromium
async def test_a_finding_that_comes_second_says_so(world, tabs):
    await leave_in_doubt(world, intent := await world.intent())
    page = await tabs.signed_in(link(intent, operation="mail"))

    async def beaten(route):
        await world.owner.resolve(intent, "mail", "committed", reason="in the outbox")
        await route.continue_()

    await page.route("**/resolve", beaten)
    dialog = await opened(page, "Resolve…")
    await dialog.get_by_label("It took effect").check()
    await dialog.get_by_label("What you checked").fill("the log")
    await button(dialog, "Record finding").click()
    await expect(dialog).to_contain_text("yours changed nothing")


async def test_erased_items_show_as_erased(world, tabs, board, reviewer):
    intent = await world.intent("Private aim", constraints=["private rule"])
    request = await ask_approval(world, board, intent, what="private value")
    await reviewer.approve(intent, request)
    await reviewer.reject(intent, request, reason="private note")
    await leave_in_doubt(world, intent)
    await world.owner.resolve(intent, "mail", "committed", reason="private check")
    body = {"reason": "private idea", "changes": {"remove_constraints": ["private rule"]}}
    made = await (await world.http()).post(f"/intents/{intent}/inbox", json=body, headers={"If-Match": '"1"'})
    page = await tabs.signed_in(link(intent, operation="mail"))
    await expect(page.get_by_role("article")).to_contain_text("Private aim")
    await world.owner.cancel(intent, wait=PATIENCE)
    await (await world.connect("admin")).erase(intent, reason="asked for")

    for item, said in [
        ({"operation": "mail"}, "Took effect"),
        ({"request": request}, "Approved by rui"),
        ({"request": made.json()["id"]}, "Proposal"),
    ]:
        await tabs.go(page, link(intent, **item))
        await expect(card(page, said)).to_contain_text("Erased at")
        await expect(card(page, said)).not_to_contain_text("private", ignore_case=True)
