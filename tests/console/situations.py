"""What several of the console's tests set up."""

import pytest

import rescind
from tests.support.harness import perform, refusal

MARKUP = "<img src=x onerror=alert(1)><b>#?%2F&"
HOSTILE = f"{MARKUP} \u202egnp.exe \x1b[31m {'W' * 600}"


async def ask_approval(world, board, intent, what=41, key="deploy"):
    deploy = board.effect("deploy", authority="privileged")
    return (await refusal(perform(await world.connect(), intent, deploy(what), key, wait=0))).awaits


async def leave_in_doubt(world, intent, key="mail", why="no reply"):
    @rescind.effect(timeout=0.2)
    def send(op):
        raise ConnectionError(why)

    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, send(), key)
