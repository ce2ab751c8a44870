"""A conversation in the console, and work that is observe-only."""

import re

import pytest
from playwright.async_api import expect

import rescind
from tests.console.situations import HOSTILE, MARKUP
from tests.support.browser import at, button, opened, region
from tests.support.chats import Chat
from tests.support.harness import refusal


@rescind.effect
async def refund(op) -> None: ...


@rescind.effect(authority="privileged")
async def deploy(op) -> None: ...


@rescind.effect(timeout=0.2)
async def mail(op) -> None:
    raise ConnectionError("no reply")


@pytest.fixture
async def chat(world):
    return Chat(world, await world.connect(turns=True), MARKUP)


def turn(page, number):
    return page.get_by_role("group", name=f"Turn {number}", exact=True)


async def test_a_stop_reaches_the_turn_that_it_names_and_hides_no_earlier_doubt(world, tabs, chat, reviewer):
    async with chat.turn(HOSTILE) as first:
        asked = await refusal(first.perform(deploy(), "ship", wait=0))
        await reviewer.reject(chat.id, asked.awaits)
        with pytest.raises(rescind.Ambiguous):
            await first.perform(mail(), "letter")
    second = await chat.running("never mind", wait=0)
    page = await tabs.signed_in(at(chat.id))
    await expect(turn(page, 1)).to_contain_text(MARKUP)
    await expect(turn(page, 1)).to_contain_text("deploy ship · Rejected by rui")
    await expect(button(turn(page, 1), "Stop this turn…")).to_have_count(0)

    late = await opened(turn(page, 2), "Stop this turn…")
    third = await chat.running("one more thing", wait=0)
    await button(late, "Stop turn 2").click()
    await expect(late).to_have_count(0)
    assert (await second.task).kind == "superseded"
    await third.turn.check()

    await expect(turn(page, 3)).to_contain_text("Running")
    await page.keyboard.press("t")
    await page.keyboard.type("wrong order\n")
    await expect(turn(page, 3)).to_contain_text(
        re.compile("Stopped.*Nothing took effect in this turn.*wrong order")
    )
    assert (await third.task).kind == "cancelled"
    await expect(page.get_by_role("status", name="Status")).to_have_text("Active")
    await expect(region(page, "Receipt")).to_have_count(0)
    for name in ("Versions", "History", "Timeline"):
        await expect(region(page, name)).to_contain_text("Stop of turn 3")

    warning = page.get_by_role("alert").filter(has_text="1 operation of this conversation")
    await expect(warning).to_contain_text("letter")
    await world.owner.resolve(chat.id, "letter", "committed", reason="it was sent")
    await expect(warning).to_have_count(0)
    await expect(turn(page, 1)).to_contain_text("1 operation took effect in this turn")

    await button(await opened(page, "Cancel conversation…"), "Cancel conversation").click()
    await expect(region(page, "Receipt")).to_contain_text("The rest is cancelled")
    with pytest.raises(rescind.Revoked):
        await chat.say("hello?")


async def test_turns_are_paged_and_an_idle_ending_is_no_achievement(world, tabs, chat):
    async with chat.turn("refund it", idle=1) as first:
        await first.perform(refund(), "early")
        await refusal(first.perform(deploy(), "ship", wait=0))
    await world.status_becomes(chat.id, "completed")
    page = await tabs.signed_in()
    await expect(page.locator(".intents tbody")).to_contain_text("Idle")
    await tabs.go(page, at(chat.id))
    await expect(page.locator("main")).to_contain_text("A later message reopens")
    await expect(region(page, "History")).to_contain_text("Idle ending")
    await expect(page.locator("main")).not_to_contain_text(re.compile("Complet(ed|ion)|Stop of turn"))
    await expect(button(page, "Cancel conversation…")).to_be_visible()

    for n in range(2, 13):
        async with chat.turn(f"message {n}") as later:
            await later.perform(refund(), f"k{n}", after=["early"])
    await expect(turn(page, 12)).to_contain_text("refund k12")
    await expect(page.locator(".turns > li")).to_have_count(10)
    await button(region(page, "Turns"), "Next").click()
    await expect(turn(page, 1).locator("tbody tr")).to_have_text([re.compile("refund early")])
    await expect(turn(page, 1)).to_contain_text("deploy ship · Lapsed with no decision")


async def test_observe_only_work_is_never_shown_as_fenced(world, tabs):
    chat = Chat(world, await world.connect("admin"), "c")
    running = await chat.running("refund it", observe_only=True, groups=["g"])
    page = await tabs.signed_in()
    await expect(page.locator(".intents tbody")).to_contain_text("Not fenced")
    await tabs.go(page, at("c"))
    dialog = await opened(page, "Stop this turn…")
    await expect(dialog).to_contain_text("Not fenced")
    await button(dialog, "Stop turn 1").click()
    fenced = page.get_by_role("group", name="Fenced", exact=True).locator("strong")
    await expect(fenced).to_have_text("No")
    await running.turn.perform(refund(), "late")
    for part in (turn(page, 1), region(page, "Timeline"), region(page, "History")):
        await expect(part).to_contain_text("would have been refused: intent told to stop")
    await expect(page.locator("main")).not_to_contain_text(re.compile("Straddles|Outside the gate"))

    await tabs.go(page, at("g", "groups"))
    dialog = await opened(page, "Stop…")
    await expect(dialog).to_contain_text("1 intent here is observe-only")
    await button(dialog, "Stop 1 intent").click()
    await expect(region(page, "Receipt").locator("h3")).to_contain_text("Not fenced")
    await expect(fenced).to_have_text("No")
