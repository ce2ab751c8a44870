"""Stages a tenant with some of everything, and goes through each page and dialog of the console."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from playwright.async_api import Page, expect

import rescind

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


class Tour:
    """Goes to a view, waits for it to be drawn, and calls `look` with its name."""

    def __init__(self, page: Page, url: str, look: Callable[[Page, str], Awaitable[None]]) -> None:
        self.page, self.url, self._look = page, url, look

    async def see(self, name: str, showing: str) -> None:
        page = self.page
        await expect(page.locator("body")).to_contain_text(showing)
        await expect(page.locator(".spinner")).to_have_count(0)
        await self._look(page, name)

    async def visit(self, address: str, name: str, showing: str) -> None:
        await self.page.goto(f"{self.url}/{address}")
        await self.see(name, showing)

    async def press(self, label: str) -> None:
        await self.page.get_by_role("button", name=label, exact=True).last.click()

    async def dialog(self, label: str, name: str, showing: str) -> None:
        await self.press(label)
        await self.see(name, showing)
        await self.press("Close")


async def tour_intent(tour: Tour, owner: rescind.Client) -> None:
    page = tour.page
    await owner.amend("offsite", expected_version=1, parameters={"people": 14}, reason="two new starters")
    await owner.submit(book_offsite(), "offsite", version=2, task_id="book")
    later = rescind.TaskCall("send_invitations", {})
    await owner.submit(later, "offsite", version=2, task_id="invite", scope="team", delay=3600)
    await asyncio.wait_for(charging.wait(), 30)
    await tour.visit("#/intents/offsite", "intent", "In flight")
    await tour.press("Amend…")
    await page.get_by_label("Add constraints").fill("no flights before 08:00")
    await page.get_by_label("Parameters").fill('{"city": "Porto", "people": 14}')
    await tour.dialog("Preview", "amend", "Version 2 to 3")
    await tour.dialog("Pause…", "pause", "Runs to stop")
    await tour.press("Stop…")
    await page.get_by_label("Reason").fill("the dates have moved")
    await tour.see("stop", "Runs to stop")
    await tour.press("Stop")
    await tour.see("intent-unsettled", "Straddles the fence")
    bank_answers.set()
    await tour.see("intent-stopped", "The rest is cancelled")
    await tour.see("intent-receipt", "Straddles the fence: took effect")
    await tour.dialog("Plain receipt", "plain-receipt", "Copy")
    await tour.dialog("Undo…", "undo", "Can be undone")
    await tour.dialog("Reopen…", "reopen", "This makes version")
    await tour.dialog("charge deposit", "operation", "the gate admitted")


async def tour_conversation(tour: Tour, owner: rescind.Client, agent: rescind.Client) -> None:
    async with agent.turn("chat-17", "Book two rooms for Friday, and tell Kim") as turn:
        await turn.perform(reserve(2), key="rooms")
        with contextlib.suppress(rescind.Ambiguous):
            await turn.perform(send_email("kim@example.com"), key="tell-kim")
    await owner.resolve("chat-17", "tell-kim", "partial", reason="the attachment is missing")
    with contextlib.suppress(rescind.Revoked):
        async with agent.turn("chat-17", "What did that cost?", wait=0):
            await agent.stop_turn("chat-17", reason="pressed Stop")
    async with agent.turn("chat-17", "Never mind.\nRoll out the new booking page instead", wait=0):
        await tour.visit("#/intents/chat-17", "conversation", "Running")
        await tour.dialog("Stop this turn…", "stop-turn", "Stop turn 3?")
        await tour.dialog("Cancel conversation…", "cancel-conversation", "Runs to stop")
        await tour.page.set_viewport_size({"width": 390, "height": 900})
        await tour.see("narrow-conversation", "Running")
        await tour.page.set_viewport_size({"width": 1360, "height": 900})
    async with agent.turn("chat-18", "Roll out api 2.41", observe_only=True) as turn:
        await turn.perform(deploy("api:2.41", 12), key="roll-out")
        await agent.stop_turn("chat-18")
        await turn.perform(reserve(1), key="rooms")
    await tour.visit("#/intents/chat-18", "observe-only", "would have been refused")


async def tour_fleet(tour: Tour, owner: rescind.Client, token: str, other_token: str) -> None:
    page = tour.page
    await tour.visit("", "sign-in", "Sign in")
    await tour.visit(f"#token={token}", "fleet", "Question")
    await tour.dialog("Keys", "help", "Keyboard")
    await tour.visit(f"#token={other_token}", "switch", "Switch sign-in?")
    await tour_intent(tour, owner)
    await tour.visit("#/inbox", "inbox", "Roll out api")
    await tour.dialog("Resolve…", "resolve", "Idempotency key")
    await owner.amend("deploy-api", expected_version=1, objective="Roll out api 2.42", reason="2.41 leaks")
    await tour.see("inbox-overtaken", "No longer open")
    await tour.visit("#/intents/migrate-db", "intent-blocked", "Created")
    await tour.dialog("Resume…", "resume", "This lifts")
    await tour.visit("#/groups", "groups", "Group paused")
    await tour.visit("#/tenant", "tenant", "never been stopped")
    await tour.dialog("Stop…", "tenant-stop", "Counted all")
    await page.goto(f"{tour.url}/#/groups/payments")
    await tour.press("Stop…")
    await tour.see("group-stop", "Counted all")
    await page.keyboard.type("the bank reports duplicates\n")
    await tour.see("group", "Effects settled")
    await tour.visit("#/operations?value=180000", "operations", "deposit")
    await tour.visit("#/?text=nothing+like+it", "fleet-no-match", "No intent matches")
    await page.set_viewport_size({"width": 420, "height": 900})
    await tour.visit("#/?group=release", "narrow-fleet", "Renew")
    await tour.visit("#/intents/offsite", "narrow-intent", "Straddles")
    await tour.visit("#/inbox?intent=ticket-9310&operation=reply", "narrow-doubt", "send_email")
    await tour.visit("#/groups/payments", "narrow-group", "Effects settled")
    await page.set_viewport_size({"width": 1360, "height": 900})
    await tour.visit("#/inbox", "inbox-later", "Refund order")
    await page.context.set_offline(True)
    await tour.see("stale", "This view is stale")


async def go_through(tour: Tour, url: str, root: str, tenant: str) -> None:
    async with rescind.connect(url, root) as admin:
        token, _ = await admin.create_token("ana", "admin", tenant=tenant)
        robot, _ = await admin.create_token(
            "agent-1", "worker", tenant=tenant, grants=[rescind.Grant()], turns=True, observe_only=True
        )
    async with (
        rescind.connect(url, token) as owner,
        rescind.connect(url, robot) as agent,
        worker.serve(url, robot),
        asyncio.TaskGroup() as background,
    ):
        await stage(owner, agent, background.create_task)
        try:
            await tour_fleet(tour, owner, token, root)
            await tour.page.context.set_offline(False)
            await tour_conversation(tour, owner, agent)
        finally:
            bank_answers.set()
            await owner.cancel_group(rescind.WHOLE_TENANT)
