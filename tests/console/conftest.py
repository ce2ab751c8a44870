"""The console is tested in a real browser against a real stack."""

import pytest

from tests.support.browser import launched, tabs_of


@pytest.fixture(scope="package")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package")
async def browser(anyio_backend):
    async with launched() as running:
        yield running


@pytest.fixture
async def tabs(browser, world):
    async with tabs_of(browser, world) as profile:
        yield profile
