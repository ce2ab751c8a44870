"""Headless Chromium and Firefox on the console. Tabs keep a record of anything that a page must never do."""

import asyncio
import functools
import os
import shutil
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
from playwright.async_api import Error, async_playwright, expect

from tests.support import node
from tests.support.harness import PATIENCE
from tests.support.paths import ROOT

# The names that each has on PATH.
BROWSERS = {"chromium": ["chromium"], "firefox": ["firefox-esr", "firefox"]}
_QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_QUIET_FIREFOX = {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5}
_FIND_BARRIERS = """async () => {
  const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
  return violations.flatMap(({ id, nodes }) => nodes.map((it) => `${id}: ${it.html}\\n${it.failureSummary}`));
}"""
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => reportError(new Error(event.violatedDirective)))
"""
# For a test that alters requests, reads their bodies, saves a file or emulates a setting, none of which
# Playwright does reliably in an ordinary Firefox. Also for the seeded histories, which are slow.
in_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)

expect.set_options(timeout=PATIENCE * 1000)


@asynccontextmanager
async def launched(name="chromium"):
    if not (program := next(filter(None, map(shutil.which, BROWSERS[name])), None)):
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"the console's tests need `{name}` on PATH")
    # That channel drives an ordinary Firefox, over WebDriver BiDi, and not Playwright's own build.
    options = {
        "chromium": {"args": _QUIET_CHROMIUM},
        "firefox": {"channel": "moz-firefox", "firefox_user_prefs": _QUIET_FIREFOX},
    }
    async with (
        async_playwright() as playwright,
        await playwright[name].launch(executable_path=program, **options[name]) as browser,
    ):
        yield browser


@functools.cache
def _axe():
    node.install(ROOT)
    return (ROOT / "node_modules/axe-core/axe.min.js").read_text()


async def barriers(page):
    """What axe finds wrong with the page, by WCAG's levels A and AA and by its own best practices."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(f"() => {{ {await asyncio.to_thread(_axe)}\n }}")
    return await page.evaluate(_FIND_BARRIERS)


class Tabs:
    """One browser profile, and the faults of its pages."""

    def __init__(self, context, world):
        self.context, self.world, self.url = context, world, world.deployment.http
        self.faults = []
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: self.faults.append(error.error))
        context.on("request", self._check)

    def _check(self, request):
        if not request.url.startswith((f"{self.url}/", "data:")):
            self.faults.append(f"a request to {request.url}")

    async def open(self, address=""):
        page = await self.context.new_page()
        await page.goto(f"{self.url}/{address}")
        return page

    async def signed_in(self, address="#/", role="owner", actor="olga"):
        page = await self.open(f"#token={(await self.world.profile(role, actor=actor)).token}")
        await expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
        await self.go(page, address)
        return page

    async def check_accessibility(self, page):
        assert not (found := await barriers(page)), "\n".join(found)

    async def go(self, page, address):
        await page.goto(f"{self.url}/{address}")


@asynccontextmanager
async def tabs_of(browser, world):
    async with await browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        await context.add_init_script(_REPORT_VIOLATIONS)
        yield (tabs := Tabs(context, world))
    assert not tabs.faults


def at(name, section="intents"):
    return f"#/{section}/{quote(name, safe='')}"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


async def opened(within, name):
    """Press a button, and give the dialog that it opens."""
    await button(within, name).click()
    return getattr(within, "page", within).get_by_role("dialog")


async def alter(page, pattern, change):
    """Pass the control plane's answers at these addresses through `change`."""

    async def altered(route):
        try:
            # The control plane may close an idle connection just as it is used again.
            answer = await route.fetch(max_retries=2)
            await route.fulfill(response=answer, json=change(await answer.json()))
        except Error:
            # A poll was on its way when the page closed. Playwright waits for good on an unhandled route.
            await route.fallback()

    await page.route(pattern, altered)
