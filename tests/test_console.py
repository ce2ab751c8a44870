"""The console, in a real browser against a real stack."""

import asyncio
import json
import re
from urllib.parse import parse_qs, urlsplit

import msgspec
import pytest
from playwright.async_api import expect

import rescind
from tests.browser import alter, at, button, launched, opened, region, tabs_of
from tests.harness import perform, refusal, until
from tests.shop import charge_effect

MARKUP = "<img src=x onerror=alert(1)><b>#?%2F&"
HOSTILE = f"{MARKUP} \u202egnp.exe \x1b[31m {'W' * 600}"

# Every state that the page passes through is seen, however briefly it lasts.
WATCH_FOR_COMFORT = """() => {
    window.comfort = [];
    new MutationObserver(() => {
        comfort.push(...(document.body.textContent.match(/.{0,40}cancelled/gi) ?? []));
        if (document.querySelector(".good")) comfort.push("green");
    }).observe(document.body, {subtree: true, childList: true, characterData: true, attributes: true});
}"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    async with launched() as running:
        yield running


@pytest.fixture
async def tabs(browser, world):
    async with tabs_of(browser, world) as profile:
        yield profile


async def ask_approval(world, board, intent, what=41, key="deploy"):
    deploy = board.effect("deploy", authority="privileged")
    return (await refusal(perform(await world.connect(), intent, deploy(what), key, wait=0))).awaits


async def leave_in_doubt(world, intent, key="mail", why="no reply"):
    @rescind.effect(timeout=0.2)
    def send(op):
        raise ConnectionError(why)

    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, send(), key)


async def test_a_stop_is_not_called_cancelled_until_its_operation_has_settled(world, tabs, bank, hold, board):
    intent, charge = await world.intent(), charge_effect(bank.port, checks=None, after=hold, timeout=60)
    await world.owner.submit(rescind.TaskCall("later", {}), intent, version=1)
    await ask_approval(world, board, intent)
    planner, _ = await world.idle_run(await world.connect(), intent)
    await planner.plan(["pay", "thank"])
    world.spawn(perform(await world.connect(), intent, charge(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    page = await tabs.signed_in(at(intent))
    await page.evaluate(WATCH_FOR_COMFORT)

    dialog = await opened(page, "Stop…")
    await expect(dialog).to_contain_text("Unsettled, may still land1")
    await dialog.get_by_label("Reason").fill("wrong account")
    await button(dialog, "Stop").click()
    receipt = region(page, "Receipt")
    await expect(receipt).to_contain_text("Not settled: 1 operation may still take effect")
    for fact, answer in {"Fenced": "Yes", "Effects settled": "No", "Certain": "No"}.items():
        await expect(receipt.get_by_role("group", name=fact).locator("strong")).to_have_text(answer)
    await expect(region(page, "Timeline")).to_contain_text("Straddles the fence: in flight")
    await expect(region(page, "Timeline")).to_contain_text("Learned +")
    await expect(region(page, "Scopes and tasks")).to_contain_text("Will not run")
    await expect(page.get_by_role("article")).to_contain_text("No longer open")
    await expect(region(page, "Plan")).to_contain_text(re.compile("0 of 2 done.*Set aside"))
    story = region(await opened(receipt, "charge pay"), "Explanation")
    await expect(story).to_contain_text("revocation 2 (told to stop, by 'olga': 'wrong account')")
    await expect(story).to_contain_text("may or may not have taken effect")
    assert await page.evaluate("comfort") == []

    hold.release()
    await expect(story).to_contain_text("is committed, on its worker's report")
    await page.keyboard.press("Escape")
    await expect(receipt.locator("h3")).to_have_text("1 operation took effect. The rest is cancelled")
    await expect(region(page, "Timeline")).to_contain_text("Straddles the fence: took effect +")
    assert "green" not in (comfort := await page.evaluate("comfort"))
    assert comfort
    cause = (await world.owner.receipt(intent)).cause
    assert (bank.paid(intent), cause.actor, cause.reason) == ([500], "olga", "wrong account")


async def test_a_receipt_that_rests_on_a_probe_says_that_it_is_not_certain(world, tabs):
    @rescind.effect(timeout=0.2)
    def send(op):
        raise ConnectionError("no reply")

    send.probe(lambda op: rescind.Absent())
    intent = await world.intent()
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, send(), "mail")
    await world.owner.cancel(intent)
    page = await tabs.signed_in(at(intent))
    await expect(region(page, "Receipt").locator("h3")).to_contain_text("Not certain")
    await expect(page.locator(".good")).to_have_count(0)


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


async def test_hostile_text_stays_text_on_every_page(world, tabs, board):
    id = f"a/{MARKUP}"
    terms = {"parameters": {MARKUP: HOSTILE}, "constraints": [HOSTILE], "groups": [id]}
    await world.intent(HOSTILE, id=id, reason=HOSTILE, **terms)
    await ask_approval(world, board, id, what=HOSTILE, key=id)
    await leave_in_doubt(world, id, key="..", why=HOSTILE)
    await world.owner.submit(rescind.TaskCall(MARKUP, {}), id, version=1, scope=id, task_id=id)
    run, _ = await world.idle_run(await world.connect(actor=MARKUP), id)
    await run.plan([MARKUP])
    await run.propose(HOSTILE, objective=HOSTILE)
    await world.owner.pause_group(id, reason=HOSTILE)
    page = await tabs.signed_in(role="admin", actor=MARKUP)

    async def is_harmless(where):
        await expect(where).to_contain_text(MARKUP)
        await expect(where).to_contain_text("U+202Egnp.exe U+001B[31m")
        assert not re.search("[\u202e\x1b]", await where.inner_text() + await page.title())
        assert await page.locator("b, img:not(.brand img)").count() == 0
        for width in (400, 1280):
            await page.set_viewport_size({"width": width, "height": 900})
            assert await page.evaluate("document.documentElement.scrollWidth") <= width

    pages = {"#/": "Group paused", "#/inbox": "Did send", "#/groups": "Group paused"}
    for address, last_to_load in (pages | {at(id, "groups"): "Receipt", at(id): "1 waiting"}).items():
        await tabs.go(page, address)
        await expect(page.get_by_role("main")).to_contain_text(last_to_load)
        await is_harmless(page.get_by_role("main"))
    for name in ("Stop…", "Amend…", "send .."):
        await button(page, name).first.click()
        await expect(page.get_by_role("dialog").locator(".spinner")).to_have_count(0)
        await is_harmless(page.get_by_role("dialog"))
        await page.keyboard.press("Escape")


async def test_any_id_can_be_found_and_opened(world, tabs):
    ids = [".", "..", "a/b?c#d %41", "token=x"]
    for id in ids:
        await world.intent(f"Objective of {id}!", id=id)
    page = await tabs.signed_in()
    for id in ids:
        await page.keyboard.press("/")
        await page.get_by_label("Search").fill(id)
        await page.get_by_role("row").filter(has_text="exact id").get_by_role("link").click()
        await expect(page.get_by_role("heading", level=1)).to_have_text(f"Objective of {id}!")
    for address, words in {at("nobody"): "No such intent", "#/intents/%": "No such page"}.items():
        await tabs.go(page, address)
        await expect(page.get_by_role("heading", level=1)).to_have_text(words)


async def test_a_search_follows_empty_pages_and_long_lists_stay_short(world, tabs):
    await world.intent("The needle", id="old")
    for _ in range(12):
        await asyncio.gather(*(world.intent("Hay") for _ in range(100)))
    page = await tabs.signed_in()
    rows = region(page, "Intents").locator("tbody tr")
    await expect(rows).to_have_count(50)
    first = await rows.first.inner_text()
    await button(page, "Next").click()
    await expect(region(page, "Intents")).to_contain_text("50 intentsPage 2")
    assert first not in await rows.all_inner_texts()
    await page.get_by_label("Search").fill("NEEDLE")
    await expect(rows).to_have_text([re.compile("The needle")])


async def test_a_long_history_is_joined_near_its_end_and_read_from_anywhere(world, tabs):
    intent = await world.intent()
    for _ in range(11):
        call = rescind.TaskCall("later", {})
        await asyncio.gather(*(world.owner.submit(call, intent, version=1) for _ in range(100)))
    page = await tabs.signed_in()
    async with page.expect_request("**/events") as stream:
        await tabs.go(page, at(intent))
    assert (await stream.value).headers["last-event-id"] == "101"
    await expect(region(page, "History")).to_contain_text("The latest is #1,101")
    await expect(region(page, "Scopes and tasks")).to_contain_text("1,100 waiting")
    await page.get_by_label("Go to event").fill("1")
    await page.keyboard.press("Enter")
    await expect(region(page, "History")).to_contain_text("Created")
    assert await page.locator("*").count() < 1500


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


async def test_an_amendment_is_confirmed_only_as_previewed_and_against_that_version(world, tabs):
    intent = await world.intent(parameters={"city": "Porto", "car": True, "ref": 2**60 + 1})
    page = await tabs.signed_in(at(intent))
    dialog = await opened(page, "Amend…")
    confirm, preview = button(dialog, "Amend"), region(dialog, "Preview")
    await dialog.get_by_label("Parameters").fill("{oops")
    await button(dialog, "Preview").click()
    await expect(preview).to_contain_text("not JSON")
    await dialog.get_by_label("Parameters").fill(json.dumps({"city": "Faro", "ref": 2**60 + 2}))
    await expect(confirm).to_be_disabled()
    await button(dialog, "Preview").click()
    await expect(preview).to_contain_text("−Porto+Faro")  # noqa: RUF001
    await expect(confirm).to_be_enabled()
    await dialog.get_by_label("Add constraints").fill("by train")
    await expect(confirm).to_be_disabled()
    await button(dialog, "Preview").click()
    await expect(confirm).to_be_enabled()

    await world.owner.amend(intent, expected_version=1, objective="Pay 400")
    await expect(preview).to_contain_text("ana has made version 2")
    await expect(confirm).to_be_disabled()
    await button(dialog, "Preview").click()
    async with page.expect_request("**/amend") as sent:
        await confirm.click()
    assert (await sent.value).headers["if-match"] == '"2"'
    await expect(region(page, "What is wanted")).to_contain_text("Pay 400v2 · ana")
    await expect(region(page, "What is wanted")).to_contain_text("Farov3 · olga")
    now = await world.owner.get(intent)
    assert (now.parameters, now.constraints) == ({"city": "Faro", "ref": 2**60 + 2}, ("by train",))


async def test_an_undo_shows_its_dry_run_first(world, tabs, board):
    book = board.effect("book", undo="unbook", reversibility="compensatable")
    intent, agent = await world.intent(), await world.connect(effects=[book])
    await perform(agent, intent, book("room"), "room")
    await perform(agent, intent, board.effect("mail", reversibility="irreversible")("hi"), "hi")
    await world.owner.cancel(intent)
    dialog = await opened(await tabs.signed_in(at(intent)), "Undo…")
    await expect(dialog.locator("tbody tr")).to_contain_text(["Beyond recall", "Can be undone"])
    assert board.writes == ["book room", "mail hi"]
    await button(dialog, "Undo 1 operation").click()
    await expect(dialog).to_contain_text("The undo has finished")
    await expect(dialog.locator("tbody tr")).to_contain_text(["Beyond recall", "Offset"])
    assert board.writes[2:] == ["unbook room"]


async def test_pause_resume_a_scoped_stop_and_reopening_each_leave_their_mark(world, tabs):
    intent = await world.intent()
    page = await tabs.signed_in(at(intent))
    status = page.get_by_role("status", name="Status")
    for action, becomes in (("Pause", "Paused"), ("Resume", "Active")):
        await button(await opened(page, f"{action}…"), action).click()
        await expect(status).to_have_text(becomes)
    _, stopped = await world.idle_run(await world.connect(), intent, scope="trip/hotel")
    await button(await opened(page, "Stop scope trip/hotel"), "Stop").click()
    assert (await stopped).actor == "olga"
    await expect(region(page, "Receipt")).to_contain_text("Stop in trip/hotel by olga")
    await expect(status).to_have_text("Active")
    await page.get_by_label("Which receipt").select_option("2")
    await expect(region(page, "Receipt")).to_contain_text("Pause by olga")
    await button(await opened(page, "Reopen…"), "Reopen").click()
    await expect(region(page, "History")).to_contain_text("Reopened")
    await expect(region(page, "Receipt")).to_contain_text("This is about earlier work")
    await expect(page.locator(".good")).to_have_count(0)
    assert (await world.owner.get(intent)).holds == ()


async def test_a_group_stop_counts_beforehand_and_gives_progress_and_a_receipt(world, tabs, board):
    members = await asyncio.gather(*(world.intent(groups=["eu/west"]) for _ in range(210)))
    outsider, agent = await world.intent(), await world.connect()
    await perform(agent, members[0], board.effect("pay")(1), "pay")
    await world.idle_run(agent, members[1])
    page = await tabs.signed_in(at("eu/west", "groups"))
    dialog = await opened(page, "Stop…")
    await expect(dialog).to_contain_text("Counted all 210")
    await expect(dialog).to_contain_text("Runs to stop1")
    await button(dialog, "Stop 210 intents").click()
    await expect(region(page, "Progress")).to_contain_text("210 of 210 intents reached")
    await expect(region(page, "Receipt")).to_contain_text(
        "1 operation took effect in the work that this fenced"
    )
    await expect(region(page, "Receipt").get_by_role("link")).to_have_text(members[0])
    assert (await world.owner.get(outsider)).status == "active"

    await tabs.go(page, "#/tenant")
    dialog = await opened(page, "Stop…")
    await expect(button(dialog, "Stop 211 intents")).to_be_disabled()
    await dialog.get_by_label("to confirm").fill("everything")
    await button(dialog, "Stop 211 intents").click()
    await world.status_becomes(outsider, "cancelled")


async def test_an_intent_is_found_and_stopped_by_keyboard_alone(world, tabs):
    intent = await world.intent("Pay the baker")
    for objective in ("Pay the butcher", "Other"):
        await world.intent(objective)
    page = await tabs.signed_in()
    keys = page.keyboard
    await keys.press("?")
    await expect(page.get_by_role("dialog")).to_contain_text("Search the fleet")
    await keys.press("Escape")
    await keys.type("/pay the")
    await expect(region(page, "Intents")).to_contain_text("2 intents")
    for key in ("ArrowDown", "j", "k", "ArrowDown", "Enter"):
        await keys.press(key)
    await expect(page.get_by_role("heading", level=1)).to_have_text("Pay the baker")
    await keys.type("sjust say ?/\n")
    await expect(region(page, "Receipt").locator(".good h3")).to_have_text("Nothing took effect. Cancelled")
    assert (await world.owner.receipt(intent)).cause.reason == "just say ?/"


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


async def test_the_theme_follows_the_system_until_one_is_chosen(tabs):
    page = await tabs.signed_in()
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    await button(page, "Theme: system").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


async def test_a_lost_connection_is_shown_and_the_stream_resumes_where_it_broke(browser, own, worlds, board):
    plane = own.start_plane()
    world = await worlds(own)
    await ask_approval(world, board, intent := await world.intent())
    async with tabs_of(browser, world) as tabs:
        page = await tabs.signed_in(at(intent), "admin")
        seen = len(await world.owner.history(intent))
        await expect(region(page, "History")).to_contain_text(f"The latest is #{seen}")
        await expect(button(page, "Approve")).to_be_enabled()
        plane.kill()
        await expect(page.get_by_role("alert")).to_contain_text(re.compile(r"stale since \d\d:\d\d:\d\d UTC"))
        for name in ("Approve", "Amend…"):
            await expect(button(page, name)).to_be_disabled()
        dialog = await opened(page, "Stop…")
        await button(dialog, "Stop").click()
        await expect(dialog).to_contain_text("Result unknown")

        async with page.expect_response("**/events") as stream:
            await asyncio.to_thread(own.start_plane, "--http", plane.http.removeprefix("http://"))
        assert (await stream.value).request.headers["last-event-id"] == str(seen)
        await button(dialog, "Retry").click()
        await expect(region(page, "History")).to_contain_text("Stop requested")
        await expect(page.get_by_text("This view is stale")).to_be_hidden()


async def test_a_change_whose_answer_was_lost_is_unknown_and_its_retry_does_nothing_twice(world, tabs):
    intent, keys = await world.intent(), []
    page = await tabs.signed_in(at(intent))

    async def lose_the_first_answer(route):
        keys.append(route.request.headers["idempotency-key"])
        if len(keys) == 2:
            await route.fulfill(status=429, body="a proxy's limit")
            return
        answer = await route.fetch()
        await (route.abort() if len(keys) == 1 else route.fulfill(response=answer))

    await page.route("**/cancel", lose_the_first_answer)
    dialog = await opened(page, "Stop…")
    await button(dialog, "Stop").click()
    await expect(dialog).to_contain_text("Result unknown")
    await expect(dialog.get_by_label("Scope")).to_be_disabled()
    await button(dialog, "Retry").click()
    await expect(dialog).to_contain_text("Result unknown: the answer was HTTP 429")
    await world.owner.reopen(intent, expected_version=2)
    await button(dialog, "Retry").click()
    await expect(dialog).to_be_hidden()
    assert (keys, (await world.owner.get(intent)).status) == ([keys[0]] * 3, "active")


async def test_a_stop_names_its_version_and_can_be_repeated_against_a_newer_one(world, tabs):
    intent = await world.intent()
    dialog = await opened(await tabs.signed_in(at(intent)), "Stop…")
    await world.owner.amend(intent, expected_version=1, objective="Pay 400")
    await button(dialog, "Stop").click()
    await expect(dialog).to_contain_text("Not done")
    assert (await world.owner.get(intent)).status == "active"
    await button(dialog, "Stop").click()
    await world.status_becomes(intent, "cancelled")


async def test_an_export_is_saved_whole_or_not_at_all(world, tabs):
    intent = await world.intent(HOSTILE, id="../a b.exe")
    lines = [line async for line in world.owner.export(intent)]
    page, saved = await tabs.signed_in(at(intent), "viewer"), []
    page.on("download", lambda download: saved.append(download.suggested_filename))
    await page.route("**/export", lambda route: route.fulfill(body="".join(lines[:-1])), times=1)
    await button(page, "Export").click()
    await expect(page.get_by_role("alert")).to_have_text("Not exported: the export was cut short.")
    async with page.expect_download() as download:
        await button(page, "Export").click()
    assert (await (await download.value).path()).read_text() == "".join(lines)
    assert saved == ["_a_b_exe.jsonl"]
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_run_that_ended_without_a_report_may_have_known(world, tabs):
    intent = await world.intent()
    async with (await world.connect()).run(intent, version=1) as run:
        await run.complete("paid")
    timeline = region(await tabs.signed_in(at(intent)), "Timeline")
    await expect(timeline).to_contain_text("No report of learning")


async def test_a_group_receipt_does_not_speak_for_work_that_has_gone_on_since(world, tabs):
    member = await world.intent(groups=["eu"])
    await world.owner.cancel_group("eu")
    await world.status_becomes(member, "cancelled")
    await world.owner.reopen(member, expected_version=2)
    page = await tabs.signed_in(at("eu", "groups"))
    receipt = region(page, "Receipt")
    await expect(receipt.locator("h3")).to_have_text("Nothing took effect in the work that this fenced")
    await world.owner.pause_group("eu")
    await button(await opened(page, "Resume…"), "Resume").click()
    await expect(receipt).to_contain_text("This pause has been lifted")


@pytest.mark.parametrize("epoch", [2, 0])
async def test_a_stop_can_be_made_and_its_answer_read_while_nothing_else_can(world, tabs, epoch):
    intent, page = await world.intent(), await tabs.signed_in()
    await page.route("**/v1/intents/**", lambda route: route.fulfill(status=503, json={"detail": "checking"}))
    marks = {"summary": "It is fenced.", "unjournalled": not epoch}
    await alter(page, "**/cancel", lambda it: it | marks | {"cause": it["cause"] | {"epoch": epoch}})
    await tabs.go(page, at(intent))
    await page.evaluate(WATCH_FOR_COMFORT)
    await button(await opened(page, "Stop…"), "Stop").click()
    receipt = region(page, "Receipt")
    await expect(receipt.get_by_text("It is fenced.")).to_be_visible()
    words = await page.get_by_role("main").inner_text()
    assert "earlier work." not in words
    assert (
        ("until the store has been checked" in words) == ("NATS could not record it" in words) == (not epoch)
    )
    assert ("Nothing took effect" in words) == bool(epoch)
    assert await page.evaluate("comfort") == []

    await page.unroute("**/v1/intents/**")
    await expect(receipt.locator(".good h3")).to_have_text("Nothing took effect. Cancelled")
    assert await page.get_by_text("NATS could not record it").count() == (not epoch)


async def test_an_incomplete_receipt_gives_no_comfort(world, tabs):
    intent, page = await world.intent(groups=["eu"]), await tabs.signed_in(at("eu", "groups"))
    await alter(
        page, re.compile("/receipt"), lambda it: it | {"incomplete": True, "summary": "Data was lost."}
    )
    await alter(page, "**/cancel", lambda it: it | {"unjournalled": True})
    await button(await opened(page, "Stop…"), "Stop 1 intent").click()
    await expect(page.get_by_role("alert")).to_contain_text("NATS could not record it")
    for address, none in {
        at("eu", "groups"): "No effect on record",
        at(intent): "No operation is on record",
    }.items():
        await tabs.go(page, address)
        await expect(page.get_by_role("main")).to_contain_text(none)
        receipt = region(page, "Receipt")
        await expect(receipt.locator(".bad")).to_contain_text(re.compile("^Incomplete.*Data was lost"))
        await expect(receipt.locator(".checks strong")).to_have_text(["Yes", "Unknown", "Unknown", "No"])
        assert not re.search("Nothing took|None was|None is open", await receipt.inner_text())
        assert await page.locator(".good").count() == 0


async def test_a_history_is_read_across_a_jump_in_its_sequence(world, tabs):
    intent, jump = await world.intent(), 2**32
    await world.owner.pause(intent)
    page = await tabs.signed_in()
    [created, paused, *_] = map(msgspec.to_builtins, await world.owner.history(intent))
    filler = created | {"kind": "planned", "details": {}}
    events = [created, paused, *(filler | {"sequence": n} for n in range(3, 1201))]
    events += [filler | {"sequence": jump, "kind": "recovered", "epoch": jump}]
    events += [paused | {"sequence": jump + 1, "epoch": jump + 1}]

    def after(cursor):
        return [event for event in events if event["sequence"] > int(cursor)]

    async def listing(route):
        query = parse_qs(urlsplit(route.request.url).query)
        await route.fulfill(json={"items": after(query["cursor"][0])[: int(query["limit"][0])]})

    async def stream(route):
        lines = (f"data: {json.dumps(it)}\n\n" for it in after(route.request.headers["last-event-id"]))
        await route.fulfill(body="".join(lines))

    await page.route(re.compile(r"/history\?"), listing)
    await page.route("**/events", stream)
    await alter(page, "**/packet", lambda it: it | {"sequence": jump + 1})
    await alter(page, f"**/intents/{intent}", lambda it: it | {"epoch": jump + 1})
    async with page.expect_request("**/events") as joined:
        await tabs.go(page, at(intent))
    assert len(after((await joined.value).headers["last-event-id"])) == 1000

    history = region(page, "History")
    numbers = history.locator("tbody td:first-child")
    latest = [f"{n:,}" for n in (jump + 1, jump, *range(1200, 1190, -1))]
    await expect(numbers).to_have_text(latest)
    await expect(page.get_by_role("main")).to_contain_text("The store lost data")
    epochs = (
        await page.get_by_label("Which receipt")
        .locator("option")
        .evaluate_all("all => all.map(it => it.value)")
    )
    assert epochs == ["0", str(jump + 1), "2"]
    await button(history, "Earlier").click()
    await expect(numbers.first).to_have_text("1,190")
    await button(history, "Later").click()
    await expect(numbers).to_have_text(latest)
    await page.get_by_label("Go to event").fill("5000000")
    await page.keyboard.press("Enter")
    await expect(numbers.first).to_have_text("1,200")
