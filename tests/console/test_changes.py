"""Changing work from the console, even when the connection or an answer is lost."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect

from tests.console.situations import ask_approval
from tests.support.browser import at, button, in_chromium, opened, region, tabs_of
from tests.support.harness import perform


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


@in_chromium
@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("of_group", [False, True])
async def test_the_stop_button_stays_in_its_place_when_the_count_arrives(world, tabs, of_group, width):
    intent, counted = await world.intent(groups=["west"]), asyncio.Event()
    page = await tabs.signed_in(at("west", "groups") if of_group else at(intent))
    await page.set_viewport_size({"width": width, "height": 900})

    async def hold(route):
        await counted.wait()
        await route.continue_()

    await page.route(re.compile("/impact"), hold)
    dialog = await opened(page, "Stop…")
    stop = button(dialog, "Stop 1 intent" if of_group else "Stop")
    await expect(dialog).to_contain_text("Counted 0 so far" if of_group else "Runs to stopWaiting")
    before = await stop.bounding_box()
    counted.set()
    await expect(dialog).to_contain_text("Counted all" if of_group else "Runs to stop0")
    assert await stop.bounding_box() == pytest.approx(before, abs=2)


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


@in_chromium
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
