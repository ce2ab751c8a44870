"""A conversation of an MCP client with a server, directly or through `rescind mcp`."""

import asyncio
import contextlib
import os
import pickle
import sys

from mcp import Client, MCPError, StdioServerParameters

from rescind_controlplane.devtools.local.launch import RESCIND
from tests.integrations.differential.values import shown
from tests.support.paths import ROOT

_FETCH, _ACKNOWLEDGE = "rescind_get_intent", "rescind_acknowledge"


class Mcp:
    def __init__(self, script, client, cue_file):
        self.script, self.client, self.cue_file = script, client, cue_file

    async def turn(self, turn, gate=None):
        tools = [t for t in (await self.client.list_tools()).tools if t.name not in (_FETCH, _ACKNOWLEDGE)]
        heard = [shown(tool.model_dump(exclude_none=True)) for tool in tools]
        while calls := self.script.answer(heard):
            self.cue_file.write_bytes(pickle.dumps(self.script.cue))
            heard = await asyncio.gather(*map(self._call, calls))
        return "done"

    async def take_up(self, version):
        await self.client.call_tool(_FETCH, {})
        answer = await self.client.call_tool(_ACKNOWLEDGE, {"version": version})
        assert not answer.is_error, answer

    async def _call(self, call):
        try:
            answer = await self.client.call_tool(call.tool, call.arguments)
        except MCPError as error:
            return shown((call.tool, error.error))
        # A model is not shown `meta`, where a server may name itself.
        return shown((call.tool, answer.model_dump(exclude_none=True, exclude={"meta"})))


@contextlib.asynccontextmanager
async def connected(script, cue_file, intent=None, profile=None):
    command, env = (
        [sys.executable, "-m", "tests.integrations.differential.mcp_server", str(cue_file)],
        dict(os.environ),
    )
    if intent:
        command = [*RESCIND, "mcp", "--intent", intent, "--wait", "1", "--", *command]
        env |= {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    root = ROOT
    async with Client(
        StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=root)
    ) as client:
        yield Mcp(script, client, cue_file)
