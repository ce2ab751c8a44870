"""Finding, reading and saving things in the console, however long or hostile they are."""

import asyncio
import json
import re
from urllib.parse import parse_qs, urlsplit

import msgspec
from playwright.async_api import expect

import rescind
from tests.console.situations import HOSTILE, MARKUP, ask_approval, leave_in_doubt
from tests.support.browser import alter, at, button, in_chromium, region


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
    # More bytes than one request looks through.
    await asyncio.gather(*(world.intent("Bale " * 12_000) for _ in range(60)))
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


@in_chromium
async def test_the_theme_follows_the_system_until_one_is_chosen(tabs):
    page = await tabs.signed_in()
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    await button(page, "Theme: system").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")


@in_chromium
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


@in_chromium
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


@in_chromium
async def test_what_a_listing_left_out_is_named(world, tabs):
    await world.intent("Still listed")
    page = await tabs.signed_in()

    async def with_damage(route):
        await route.fulfill(json=await (await route.fetch(max_retries=2)).json() | {"damaged": ["order-7"]})

    await page.route(re.compile(r"/(intents|inbox|holds)(\?|$)"), with_damage)
    for address, notices in {"#/inbox": 2, "#/groups": 1, "#/": 2}.items():
        await tabs.go(page, address)
        await expect(page.get_by_role("alert").filter(has_text="damaged: order-7")).to_have_count(notices)
    await expect(region(page, "Intents")).to_contain_text("Still listed")
    await page.unroute_all(behavior="ignoreErrors")
