"""The console is tested in real browsers against a real stack."""

import pytest

from tests.support.browser import BROWSERS, launched, tabs_of


@pytest.fixture(scope="package")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="package", params=BROWSERS)
async def browser(anyio_backend, request):
    async with launched(request.param) as running:
        yield running


@pytest.fixture
async def tabs(browser, world):
    async with tabs_of(browser, world) as profile:
        yield profile
