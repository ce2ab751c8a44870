"""Prints what axe finds in each view of the tour, as JSON. Arguments: the browser, the console, the tenant.

It has a process of its own, so that the tour's effects are not declared in that of the tests.
"""

import asyncio
import json
import os
import sys

from tests.support.browser import barriers, launched
from tests.support.console_tour import Tour, go_through
from tests.support.harness import PATIENCE


async def main(name, console, tenant):
    found = {}

    async def check(page, view):
        # Colours are the same in both browsers, so each takes one theme.
        theme = {"chromium": "dark", "firefox": "light"}[name]
        await page.evaluate("(theme) => (document.documentElement.dataset.theme = theme)", theme)
        found[view] = await barriers(page)

    async with launched(name) as browser:
        page = await browser.new_page(viewport={"width": 1360, "height": 900})
        page.set_default_timeout(PATIENCE * 1000)
        await go_through(
            Tour(page, console, check), os.environ["RESCIND_URL"], os.environ["RESCIND_TOKEN"], tenant
        )
    print(json.dumps(found))


asyncio.run(main(*sys.argv[1:]))
