"""Saves a picture of every page and dialog of the console, light and dark, from a throwaway stack.

Usage: python -m scripts.screenshots FOLDER. It needs Playwright, and `chromium` on PATH.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from playwright.async_api import Page

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from tests.support.browser import launched
from tests.support.console_tour import Tour, go_through


async def main(stack: dict[str, Any], folder: Path) -> None:
    async def save(page: Page, name: str) -> None:
        whole = not await page.get_by_role("dialog").count() and name != "intent-receipt"
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            await page.screenshot(path=folder / f"{name}-{scheme}.png", full_page=whole)

    admin = stack["profiles"]["admin"]
    async with launched() as browser:
        page = await browser.new_page(viewport={"width": 1360, "height": 900})
        page.on("pageerror", lambda error: print(error.stack, file=sys.stderr))
        await go_through(Tour(page, stack["http"], save), admin["url"], admin["token"], "acme")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    (destination := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as data,
        Child([*RESCIND, "dev", "--data", data, "--json"], stdout=subprocess.PIPE) as dev,
    ):
        assert dev.process.stdout
        asyncio.run(main(json.loads(dev.process.stdout.readline()), destination))
