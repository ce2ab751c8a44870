"""axe looks at every page and dialog, wide and narrow."""

import json
import os
import sys

import anyio
import pytest

from tests.support.browser import barriers
from tests.support.paths import ROOT


@pytest.mark.timeout(400)
async def test_no_page_or_dialog_has_a_barrier(world, browser):
    deployment = world.deployment
    env = os.environ | {"RESCIND_URL": deployment.nats.url("people"), "RESCIND_TOKEN": deployment.root_token}
    tour = ["tests.support.accessibility_tour", browser.browser_type.name, deployment.http, world.tenant]
    ended = await anyio.run_process([sys.executable, "-m", *tour], env=env, cwd=ROOT, check=False)
    assert ended.returncode == 0, ended.stderr.decode()
    views = json.loads(ended.stdout.splitlines()[-1])
    assert len(views) >= 30
    assert not (found := [f"{view}: {it}" for view in views for it in views[view]]), "\n".join(found)


async def test_the_check_finds_a_button_with_no_name(tabs):
    page = await tabs.signed_in()
    await page.evaluate("document.body.append(document.createElement('button'))")
    assert [it for it in await barriers(page) if it.startswith("button-name")]
