"""An MCP server that knows nothing of Rescind. It appends what reaches it to a file."""

import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server

log, transport = Path(sys.argv[1]), sys.argv[2]
server = MCPServer("shop", instructions="Pay with care.", log_level="CRITICAL")


def write(line):
    with log.open("a") as file:
        file.write(line + "\n")
    return line


@server.tool()
async def pay(order: str, cents: int = 500) -> str:
    return write(f"pay {order} {cents}")


@server.tool()
async def slow(order: str) -> str:
    write(f"slow {order}")
    try:
        while not log.with_suffix(".go").exists():  # noqa: ASYNC110
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        write(f"cancelled {order}")
        raise
    return "finished"


@server.tool()
async def fail(order: str) -> str:
    write(f"fail {order}")
    raise ToolError("the printer is on fire")


@server.tool()
async def crash() -> str:
    write("crash")
    os._exit(1)


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
async def look(ctx: Context) -> str:
    await ctx.report_progress(1, 2, "half")
    seen = [name for name in os.environ if name.startswith(("RESCIND_", "SHOP_"))]
    request = ctx.request_context.request
    return request.headers.get("x-shop", "") if request else " ".join(seen)


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: write("new"), name="new")
    if ctx.session.protocol_version < "2026":
        await ctx.session.send_tool_list_changed()
        await ctx.session.send_resource_updated("shop://hours")
    else:
        await ctx.notify_tools_changed()
        await ctx.notify_resource_updated("shop://hours")
    return "grown"


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@server.prompt()
def greet(name: str) -> str:
    return f"Hello, {name}"


async def subscribe(ctx, params):
    return types.EmptyResult()


server._lowlevel_server.add_request_handler("resources/subscribe", types.SubscribeRequestParams, subscribe)


async def with_a_handshake_only():
    async with stdio_server() as streams, server._lowlevel_server.lifespan(server._lowlevel_server) as state:
        await serve_loop(server._lowlevel_server, *streams, lifespan_state=state)


if transport == "http":
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    config = uvicorn.Config(server.streamable_http_app(), log_level="critical", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])
elif transport == "handshake":
    anyio.run(with_a_handshake_only)
else:
    server.run()
