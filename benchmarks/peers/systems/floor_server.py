"""The floor's control plane: it answers each message with one script call."""

import collections

import msgspec
import nats
from nats.aio.msg import Msg
from redis.asyncio import ConnectionPool

from benchmarks.peers import work
from rescind._shared.nats_connection import round_trip

CANCEL, WRITE, STOPS = "floor.cancel", "floor.write", "stops"
# A job, and the field to write unless the job has been cancelled.
Write = tuple[str, str]

_SCRIPT = """
local written = 0
for n, job in ipairs(KEYS) do
  if redis.call('HEXISTS', job, 'cancelled') == 0 then
    written = written + redis.call('HSETNX', job, ARGV[n], 1)
  end
end
return written
"""


async def _serve() -> None:
    bus = await nats.connect(work.setup()["nats"])
    store = await ConnectionPool.from_url(work.setup()["redis"], socket_timeout=None).get_connection()
    await store.send_command("SCRIPT", "LOAD", _SCRIPT)
    script = await store.read_response()
    unanswered: collections.deque[tuple[Msg, str]] = collections.deque()

    async def ask_redis(message: Msg) -> None:
        jobs, fields = zip(*msgspec.json.decode(message.data), strict=True)
        unanswered.append((message, jobs[0]))
        await store.send_command("EVALSHA", script, len(jobs), *jobs, *fields)

    await bus.subscribe("floor.*", cb=ask_redis)
    await round_trip(bus)
    work.mark("ready")
    while True:
        written = await store.read_response()
        message, job = unanswered.popleft()
        if message.subject == CANCEL:
            await bus.publish(STOPS, job.encode())
        await message.respond(b"%d" % written)


if __name__ == "__main__":
    work.serve(_serve())
