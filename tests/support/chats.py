"""Turns that run in the background, for tests of conversations."""

import asyncio

import rescind
from tests.support.harness import until


class Chat:
    """One conversation, through a backend's own token."""

    def __init__(self, world, client, id="chat 1"):
        self.world, self.client, self.id = world, client, id

    def turn(self, text=None, **options):
        return self.client.turn(self.id, text, **options)

    def stop(self, turn=None, **options):
        return self.client.stop_turn(self.id, turn, **options)

    async def say(self, text=None, **options):
        """A turn that does nothing, and has ended."""
        async with self.turn(text, **options) as turn:
            turn.briefing  # noqa: B018 (as a program would, to pass it on)
            return turn

    def send(self, text=None, work=None, **options):
        """A turn that does `work(turn)`, and then stays until it is stopped or told to `finish`."""
        sent = Sent()

        async def body():
            try:
                async with self.turn(text, **options) as sent.turn:
                    await (work(sent.turn) if work else asyncio.sleep(0))
                    sent.worked = True
                    await sent.released.wait()
            except (rescind.Revoked, rescind.Refused) as error:
                return error

        sent.task = self.world.spawn(body())
        return sent

    async def running(self, text=None, work=None, **options):
        sent = self.send(text, work, **options)
        await until(lambda: sent.worked or sent.task.done())
        assert sent.worked, sent.task.result()
        return sent

    async def queued(self, text, **options):
        sent = self.send(text, when_busy="enqueue", **options)

        async def listed():
            return (text, "queued") in await self.states()

        await until(listed)
        return sent

    async def states(self):
        return [(turn.text, turn.state) for turn in reversed((await self.client.turns(self.id)).items)]


class Sent:
    def __init__(self):
        self.turn, self.task, self.worked, self.released = None, None, False, asyncio.Event()

    async def finish(self):
        self.released.set()
        assert await self.task is None
