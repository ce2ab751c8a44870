"""Starting `rescind mcp` in front of `mcp_full_server.py`, and talking to it in plain JSON."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

from mcp import Client, StdioServerParameters

from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from rescind_controlplane.devtools.local.servers import free_port
from tests.support.paths import ROOT


class Proxies:
    def __init__(self, world, intent, log):
        self.world, self.intent, self.log = world, intent, log
        log.touch()

    @property
    def writes(self):
        return self.log.read_text().splitlines()

    def answer_once(self, method, status, **answer):
        """Gives a condition that holds once the server has answered so."""
        (draft := self.log.with_suffix(".draft")).write_text(json.dumps([method, status, answer]))
        once = draft.rename(self.log.with_suffix(".once"))
        return lambda: not once.exists()

    def command(self, transport):
        return [sys.executable, str(ROOT / "tests/support/mcp_full_server.py"), str(self.log), transport]

    async def server(self, port=None):
        """The process, and its URL."""
        return await self._start([*self.command("http"), str(port or free_port())], None)

    async def listening(self, server, *flags, **env):
        return await self._start(*await self._proxy(server, ("--listen", "0", *flags), env))

    @asynccontextmanager
    async def over_stdio(self, server, *flags, **options):
        command, env = await self._proxy(server, flags, {})
        async with Client(
            StdioServerParameters(command=command[0], args=command[1:], env=env), **options
        ) as it:
            yield it

    async def ledger(self):
        return [(op.effect, op.state) for op in await self.operations()]

    async def operations(self):
        return sorted(await self.world.owner.operations(self.intent), key=lambda op: op.admitted_at)

    async def _proxy(self, server, flags, env):
        profile = await self.world.profile("worker")
        env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token} | env
        server = [server] if isinstance(server, str) else server
        return [*RESCIND, "mcp", "--intent", self.intent, "--wait", "1", *flags, "--", *server], env

    async def _start(self, command, env):
        child = self.world.enter_context(Child(command, stdout=subprocess.PIPE, env=env))
        return child, (await asyncio.to_thread(child.process.stdout.readline)).split()[-1].decode()


async def call(client, tool, **arguments):
    """Its text, or what the proxy said in its place."""
    text = (await client.call_tool(tool, arguments)).content[0].text
    return json.loads(text) if text.startswith('{"') else text


async def raw(client, method, **params):
    """Past the SDK's checks of a result, which know nothing of tasks."""
    data, options = {"method": method, "params": params}, {}
    client.session._stamp(data, options)
    if client.session.discover_result and (name := params.get("name", params.get("taskId"))):
        options["headers"]["mcp-name"] = name
    return await client.session._dispatcher.send_raw_request(method, data["params"], options)
