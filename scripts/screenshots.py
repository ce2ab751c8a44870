"""Saves a picture of every page and dialog of the console, light and dark, from a throwaway stack.

Usage: python scripts/screenshots.py FOLDER. It needs Playwright, and `chromium` on PATH.
"""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from playwright.async_api import Page, async_playwright, expect

import rescind
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND

QUIET = ["--disable-background-networking", "--disable-component-update", "--no-pings", "--no-proxy-server"]
POLICY = "rules: [{effect: deploy, then: require_approval, lasts: 15m, reason: production is live}]"
FLEET = {
    "refund-5521": ("Refund order 5521, which arrived damaged", "support"),
    "deploy-api": ("Roll out api 2.41 to production", "release"),
    "ticket-9310": ("Tell the customer on ticket 9310 that their export is ready", "support"),
    "invoice-7702": ("Pay invoice 7702 from Nordic Freight", "payments"),
    "invoice-7703": ("Pay invoice 7703 from Almeida & Filhos", "payments"),
    "migrate-db": ("Move the orders table to the new cluster", "release"),
    "crawl-prices": ("Collect this week's competitor prices", "research"),
    "renew-certs": ("Renew the certificates that expire in January", "release"),
}

worker = rescind.Worker()
charging, bank_answers = asyncio.Event(), asyncio.Event()


@rescind.effect(target="hotels", reversibility="compensatable")
async def reserve(op: rescind.Operation, rooms: int) -> str:
    await asyncio.sleep(0.5)
    return "booking-2291"


@reserve.compensate
async def release(op: rescind.Operation, rooms: int) -> None:
    await asyncio.sleep(0.1)


@rescind.effect(target="bank", reversibility="irreversible", timeout=120)
async def charge(op: rescind.Operation, cents: int) -> str:
    charging.set()
    await bank_answers.wait()
    return "payment-7"


@rescind.effect(target="production")
async def deploy(op: rescind.Operation, image: str, replicas: int) -> str:
    return image


@rescind.effect(target="mail", reversibility="irreversible", timeout=0.2)
async def send_email(op: rescind.Operation, to: str) -> None:
    raise ConnectionError("the connection was reset before the reply")


@worker.task
async def compare_fares(run: rescind.Run, airline: str) -> None:
    await asyncio.Event().wait()


@worker.task
async def book_offsite(run: rescind.Run) -> None:
    await run.plan(["Choose a hotel", "Reserve rooms", "Pay the deposit", "Book flights", "Tell the team"])
    await run.mark("Choose a hotel", "completed")
    await run.perform(reserve(14), key="rooms")
    await run.mark("Reserve rooms", "completed")
    for airline in ("tap", "lufthansa"):
        await run.within("travel/flights").spawn(compare_fares(airline), task_id=airline)
        await asyncio.sleep(0.2)
    await run.mark("Pay the deposit", "in_progress")
    await run.perform(charge(180_000), key="deposit")


async def stage(
    owner: rescind.Client, agent: rescind.Client, start: Callable[[Coroutine[Any, Any, None]], object]
) -> None:
    async def work(id: str, job: Callable[[rescind.Run], Awaitable[object]]) -> None:
        with contextlib.suppress(rescind.Revoked, rescind.Ambiguous, rescind.Refused):
            async with agent.run(id, version=1) as run:
                await job(run)

    await owner.apply_policy(POLICY)
    for n in range(7600, 7606):
        await owner.create(f"Pay invoice {n}", id=f"invoice-{n}", groups=["payments"])
    for id, (objective, group) in FLEET.items():
        await owner.create(objective, id=id, groups=[group])
    await owner.complete("renew-certs", reason="all six renewed")
    await owner.cancel("invoice-7703", reason="a duplicate")
    await owner.pause_group("research", reason="the site asked us to slow down")
    await work("invoice-7702", lambda run: run.perform(reserve(1), key="slot"))
    await work("ticket-9310", lambda run: run.perform(send_email("kim@example.com"), key="reply"))
    await work("deploy-api", lambda run: run.perform(deploy("api:2.41", 12), key="roll-out", wait=0))
    await work("migrate-db", lambda run: run.block("authority", "no access to the cluster", needs="a login"))
    await work("invoice-7702", lambda run: run.propose("2% off if paid today", parameters={"cents": 411_600}))
    start(work("refund-5521", lambda run: run.ask("How should it be refunded?", options=["Card", "Credit"])))
    await owner.create(
        "Book the spring offsite in Lisbon",
        id="offsite",
        groups=["travel"],
        parameters={"city": "Lisbon", "people": 12},
        constraints=["under 18,000 EUR in all"],
    )


class Camera:
    def __init__(self, page: Page, url: str, folder: Path) -> None:
        self.page, self.url, self.folder = page, url, folder

    async def take(self, name: str, showing: str) -> None:
        page = self.page
        await expect(page.locator("body")).to_contain_text(showing, timeout=30_000)
        await expect(page.locator(".spinner")).to_have_count(0, timeout=30_000)
        whole = not await page.get_by_role("dialog").count() and name != "intent-receipt"
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=self.folder / f"{name}-{scheme}.png", full_page=whole)

    async def visit(self, address: str, name: str, showing: str) -> None:
        await self.page.goto(f"{self.url}/{address}")
        await self.take(name, showing)

    async def press(self, label: str) -> None:
        await self.page.get_by_role("button", name=label, exact=True).last.click()

    async def dialog(self, label: str, name: str, showing: str) -> None:
        await self.press(label)
        await self.take(name, showing)
        await self.press("Close")


async def tour_intent(camera: Camera, owner: rescind.Client) -> None:
    page = camera.page
    await owner.amend("offsite", expected_version=1, parameters={"people": 14}, reason="two new starters")
    await owner.submit(book_offsite(), "offsite", version=2, task_id="book")
    later = rescind.TaskCall("send_invitations", {})
    await owner.submit(later, "offsite", version=2, task_id="invite", scope="team", delay=3600)
    await asyncio.wait_for(charging.wait(), 30)
    await camera.visit("#/intents/offsite", "intent", "In flight")
    await camera.press("Amend…")
    await page.get_by_label("Add constraints").fill("no flights before 08:00")
    await page.get_by_label("Parameters").fill('{"city": "Porto", "people": 14}')
    await camera.dialog("Preview", "amend", "Version 2 to 3")
    await camera.dialog("Pause…", "pause", "Runs to stop")
    await camera.press("Stop…")
    await page.get_by_label("Reason").fill("the dates have moved")
    await camera.take("stop", "Runs to stop")
    await camera.press("Stop")
    await camera.take("intent-unsettled", "Straddles the fence")
    bank_answers.set()
    await camera.take("intent-stopped", "The rest is cancelled")
    await camera.take("intent-receipt", "Straddles the fence: took effect")
    await camera.dialog("Undo…", "undo", "Can be undone")
    await camera.dialog("Reopen…", "reopen", "This makes version")
    await camera.dialog("charge deposit", "operation", "the gate admitted")


async def tour_conversation(camera: Camera, owner: rescind.Client, agent: rescind.Client) -> None:
    async with agent.turn("chat-17", "Book two rooms for Friday, and tell Kim") as turn:
        await turn.perform(reserve(2), key="rooms")
        with contextlib.suppress(rescind.Ambiguous):
            await turn.perform(send_email("kim@example.com"), key="tell-kim")
    await owner.resolve("chat-17", "tell-kim", "partial", reason="the attachment is missing")
    with contextlib.suppress(rescind.Revoked):
        async with agent.turn("chat-17", "What did that cost?", wait=0):
            await agent.stop_turn("chat-17", reason="pressed Stop")
    async with agent.turn("chat-17", "Never mind.\nRoll out the new booking page instead", wait=0):
        await camera.visit("#/intents/chat-17", "conversation", "Running")
        await camera.dialog("Stop this turn…", "stop-turn", "Stop turn 3?")
        await camera.dialog("Cancel conversation…", "cancel-conversation", "Runs to stop")
        await camera.page.set_viewport_size({"width": 390, "height": 900})
        await camera.take("narrow-conversation", "Running")
        await camera.page.set_viewport_size({"width": 1360, "height": 900})
    async with agent.turn("chat-18", "Roll out api 2.41", observe_only=True) as turn:
        await turn.perform(deploy("api:2.41", 12), key="roll-out")
        await agent.stop_turn("chat-18")
        await turn.perform(reserve(1), key="rooms")
    await camera.visit("#/intents/chat-18", "observe-only", "would have been refused")


async def tour(camera: Camera, owner: rescind.Client, token: str, other_token: str) -> None:
    page = camera.page
    await camera.visit("", "sign-in", "Sign in")
    await camera.visit(f"#token={token}", "fleet", "Question")
    await camera.dialog("Keys", "help", "Keyboard")
    await camera.visit(f"#token={other_token}", "switch", "Switch sign-in?")
    await tour_intent(camera, owner)
    await camera.visit("#/inbox", "inbox", "Roll out api")
    await camera.dialog("Resolve…", "resolve", "Idempotency key")
    await owner.amend("deploy-api", expected_version=1, objective="Roll out api 2.42", reason="2.41 leaks")
    await camera.take("inbox-overtaken", "No longer open")
    await camera.visit("#/intents/migrate-db", "intent-blocked", "Created")
    await camera.dialog("Resume…", "resume", "This lifts")
    await camera.visit("#/groups", "groups", "Group paused")
    await camera.visit("#/tenant", "tenant", "never been stopped")
    await camera.dialog("Stop…", "tenant-stop", "Counted all")
    await page.goto(f"{camera.url}/#/groups/payments")
    await camera.press("Stop…")
    await camera.take("group-stop", "Counted all")
    await page.keyboard.type("the bank reports duplicates\n")
    await camera.take("group", "Effects settled")
    await camera.visit("#/?text=nothing+like+it", "fleet-no-match", "No intent matches")
    await page.set_viewport_size({"width": 420, "height": 900})
    await camera.visit("#/?group=release", "narrow-fleet", "Renew")
    await camera.visit("#/intents/offsite", "narrow-intent", "Straddles")
    await page.set_viewport_size({"width": 1360, "height": 900})
    await camera.visit("#/inbox", "inbox-later", "Refund order")
    await page.context.set_offline(True)
    await camera.take("stale", "This view is stale")


async def main(stack: dict[str, Any], program: str, folder: Path) -> None:
    url, root = stack["profiles"]["admin"]["url"], stack["profiles"]["admin"]["token"]
    async with rescind.connect(url, root) as admin:
        token, _ = await admin.create_token("ana", "admin", tenant="acme")
        robot, _ = await admin.create_token(
            "agent-1", "worker", tenant="acme", grants=[rescind.Grant()], turns=True, observe_only=True
        )
    async with (
        rescind.connect(url, token) as owner,
        rescind.connect(url, robot) as agent,
        worker.serve(url, robot),
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=QUIET) as browser,
        asyncio.TaskGroup() as background,
    ):
        await stage(owner, agent, background.create_task)
        page = await browser.new_page(viewport={"width": 1360, "height": 900})
        page.on("pageerror", lambda error: print(error.stack, file=sys.stderr))
        try:
            await tour(camera := Camera(page, stack["http"], folder), owner, token, root)
            await page.context.set_offline(False)
            await tour_conversation(camera, owner, agent)
        finally:
            bank_answers.set()
            await owner.cancel_group(rescind.WHOLE_TENANT)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (chromium := shutil.which("chromium")):
        sys.exit(__doc__)
    (destination := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as data,
        Child([*RESCIND, "dev", "--data", data, "--json"], stdout=subprocess.PIPE) as dev,
    ):
        assert dev.process.stdout
        asyncio.run(main(json.loads(dev.process.stdout.readline()), chromium, destination))
