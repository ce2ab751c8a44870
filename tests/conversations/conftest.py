import pytest

from tests.support.chats import Chat


@pytest.fixture
async def chat(world):
    return Chat(world, await world.connect(actor="backend", turns=True))
