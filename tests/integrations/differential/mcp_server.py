"""An MCP server that knows nothing of Rescind. A file says which step its tools are in."""

import pickle
import sys
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
from mcp import MCPError, types
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from tests.integrations.differential.conversations import TOLD
from tests.integrations.differential.tools import raising
from tests.integrations.differential.values import PNG

server = MCPServer("shop", log_level="CRITICAL")
# An error result, and an error of the protocol.
_REFUSALS = ToolError, lambda reason: MCPError(types.INVALID_PARAMS, reason, {"seat": 5.0})
_SIGNALS = dict(zip(TOLD, map(raising, _REFUSALS), strict=True))


@server.tool(name="purge")
@server.tool()
def write(item: str, value: Any):
    cue = pickle.loads(Path(sys.argv[1]).read_bytes())
    return cue.act(item, value, _SIGNALS, lambda: Image(data=PNG, format="png"))


@server.tool()
async def write_async(item: str, value: Any):
    await anyio.lowlevel.checkpoint()
    return write(item, value)


@server.tool()
def charge(item: str, amount: float, currency: str = "EUR") -> dict[str, Any]:
    write(item, (amount, currency))
    return {"currency": currency, "amount": amount}


server.run()
