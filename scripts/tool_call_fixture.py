"""Stores tool calls, answered and not, as the release that runs this keys them.

Usage: python -m scripts.tool_call_fixture tests/formats/fixtures/tool-calls-VERSION. It is never made again.
"""

import asyncio
import contextlib

import rescind
from rescind.tools import ToolGate
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from scripts import format_fixture
from tests.support.harness import World

TENANT, INTENT = "airline", "trip"


def lose_the_reply():
    raise ConnectionResetError


async def make_calls(world):
    """Each seat is one case, and a call's id is its seat's name unless it is a retry."""
    async with (await world.connect()).run(await world.intent(id=INTENT), version=1) as run:
        gate = ToolGate(run)

        async def book(seat, function, call_id=None):
            with contextlib.suppress(rescind.Ambiguous, rescind.Refused):
                await gate.call("book", {"seat": seat}, function, call_id=call_id or seat)

        async def settle():
            [op] = await world.owner.search_operations(needs_person=True)
            await world.owner.resolve(INTENT, op.key, "committed", reason="it is booked", result="booked")

        await book("answered", lambda: "booked")
        await book("settled since", lose_the_reply)
        await settle()
        await book("retried", lose_the_reply)
        await settle()
        await book("retried", lose_the_reply, "the retry")
        await book("unknown", lose_the_reply)


async def make(deployment):
    plane = deployment.start_plane("--partitions", str(format_fixture.PARTITIONS))
    async with World(deployment) as world:
        world.tenant = TENANT
        await make_calls(await world.start())
        listed = await world.owner.operations(INTENT)
        keys = {(await world.owner.operation(INTENT, op.key)).arguments["seat"]: op.key for op in listed}
        await world.journalled()
    await asyncio.to_thread(plane.kill)
    return {
        "keys": keys,
        "redis": format_fixture.snapshot(deployment.redis.url),
        "journal": await format_fixture.journal(deployment.nats.url(CONTROL_PLANE_USER)),
    }


if __name__ == "__main__":
    format_fixture.store(make, __doc__)
