"""The web chat in `examples/chat`, started by its one command, driven in a browser and judged at its bank."""

import asyncio
import contextlib
import os
import re
import secrets
import sqlite3
import subprocess
import sys

from playwright.async_api import expect

from rescind_controlplane.devtools.local.child import Child
from tests.conftest import MARK, assert_all_end
from tests.support.browser import button
from tests.support.harness import PATIENCE, until
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples/chat"


def test_rescind_accounts_for_at_most_15_lines():
    lines = (EXAMPLE / "app.py").read_text().splitlines()
    marked = [line for line in lines if line.endswith("# Rescind")]
    code = [line for line in lines if not line.lstrip().startswith(("#", '"""'))]
    ours = re.compile(r"\b(rescind|client|turn|Turn\w*|Fence|Tool|ToolGate|TOOLS|stop\w*)\b")
    assert [line for line in code if ours.search(line) and line not in marked] == []
    assert len(marked) <= 15
    assert f"The {len(marked)} lines" in (EXAMPLE / "README.md").read_text()
    assert not any("rescind" in (EXAMPLE / name).read_text().lower() for name in ("bank.py", "scripted.py"))


async def test_a_refund_is_stopped_halved_and_interrupted_too_late(browser, tmp_path):
    ledger, mark = tmp_path / "bank.sqlite", secrets.token_hex(8)
    command = [sys.executable, EXAMPLE, "--bank-seconds", "0", "--bank-file", ledger]
    env = os.environ | {MARK: f"{os.environ[MARK]} {mark}", "CHAT_MODEL": ""}
    with Child(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as example:
        lines = [await asyncio.to_thread(example.process.stdout.readline) for _ in range(3)]
        urls = dict(map(str.split, lines))
        async with await browser.new_context() as context:
            context.set_default_timeout(PATIENCE * 1000)
            faults = []
            context.on("weberror", lambda error: faults.append(error.error))
            chat, console = await context.new_page(), await context.new_page()
            await console.goto(urls["Reviewer:"])
            await console.get_by_role("link", name="Inbox").click()
            await chat.goto(urls["Chat:"])
            with contextlib.closing(sqlite3.connect(ledger)) as bank:
                await converse(chat, console, urls["Reviewer:"], bank)
        assert faults == []
        example.process.terminate()
        assert await asyncio.to_thread(example.process.wait, PATIENCE) == 0
    await asyncio.to_thread(assert_all_end, mark)


async def converse(chat, console, reviewer, bank):
    answers = chat.get_by_role("article").filter(has=chat.get_by_role("heading", name="Assistant"))

    def paid():
        return [cents for (cents,) in bank.execute("SELECT cents FROM payments")]

    async def say(text):
        await chat.bring_to_front()
        await chat.get_by_label("Message").fill(text)
        await chat.keyboard.press("Enter")

    async def approve(cents):
        await console.bring_to_front()
        await console.reload()
        await expect(console.get_by_role("main")).to_contain_text(str(cents))
        await button(console, "Approve").click()

    async def listed(path):
        url, _, token = reviewer.partition("/#token=")
        response = await console.request.get(f"{url}/v1/{path}", headers={"Authorization": f"Bearer {token}"})
        return (await response.json())["items"]

    await say("Refund order 881 <b>now</b>")
    await expect(chat.get_by_role("log")).to_contain_text("<b>now</b>")
    await expect(answers.last).to_contain_text("Waiting for a reviewer")
    await button(chat, "Stop").click()
    await expect(answers.last).to_contain_text("Stopped. Nothing took effect.")
    await expect(chat.get_by_label("Message")).to_be_focused()

    # Only the stopped turn's history says which order this is about.
    await say("no, only half")
    await expect(answers.last).to_contain_text("Waiting for a reviewer")
    assert paid() == []
    await approve(2000)
    await expect(answers.last).to_contain_text("I have refunded $20.00.")
    assert paid() == [2000]

    # In a new chat, the bank cannot finish its payment until this lock is released.
    await chat.reload()
    bank.execute("BEGIN IMMEDIATE")
    await say("Refund order 881")
    await expect(answers.last).to_contain_text("Waiting for a reviewer")
    await approve(4000)
    [paying] = await until(lambda: listed("operations?state=in_flight"))
    await say("no, only half")

    async def interrupted():
        return (await listed(f"conversations/{paying['intent']}/turns"))[-1]["state"] == "interrupted"

    await until(interrupted)
    bank.rollback()
    await expect(answers.first).to_contain_text("Interrupted by your next message. Took effect: refund.")
    await expect(answers.last).to_contain_text("$40.00 had already been refunded")
    await expect(button(chat, "Stop")).to_be_disabled()
    assert paid() == [2000, 4000]
