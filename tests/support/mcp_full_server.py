"""An MCP server with every feature that the conformance suite tries, and tasks. It knows nothing of Rescind.

It appends what reaches it to a file. Files beside that one steer it: `.go` lets tasks end, `.modern`
refuses handshakes, `.slow` holds them up, and `.status` holds an HTTP status to answer every POST with.
`.once` holds a method, a status and the rest of a JSON-RPC answer, for the next such request.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.shared.message import ServerMessageMetadata
from pydantic import RootModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

log, transport = Path(sys.argv[1]), sys.argv[2]
TASKS, RELATED = "io.modelcontextprotocol/tasks", "io.modelcontextprotocol/related-task"
CAPABILITIES = {
    "tools": {},
    "prompts": {},
    "resources": {"subscribe": True},
    "logging": {},
    "completions": {},
}
IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"}}
tasks = {}


def write(line):
    with log.open("a") as file:
        file.write(line + "\n")
    return line


def text(words):
    return {"type": "text", "text": str(words)}


def said(words):
    return {"content": [text(words)]}


def form(**properties):
    return "elicitation/create", {
        "message": "?",
        "requestedSchema": {"type": "object", "properties": properties},
    }


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


CONTENT = {
    "test_simple_text": [text("a")],
    "test_reconnection": [text("a")],
    "json_schema_2020_12_tool": [text("a")],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [text("a"), IMAGE, RESOURCE],
}
ASKS = {
    "roots": ("roots/list", None),
    "test_sampling": (
        "sampling/createMessage",
        {"messages": [{"role": "user", "content": text("?")}], "maxTokens": 9},
    ),
    "test_elicitation": form(username={"type": "string"}),
    "test_elicitation_sep1034_defaults": form(
        name={"type": "string", "default": "John Doe"},
        age={"type": "integer", "default": 30},
        score={"type": "number", "default": 95.5},
        status={"type": "string", "enum": ["active", "inactive"], "default": "active"},
        verified={"type": "boolean", "default": True},
    ),
    "test_elicitation_sep1330_enums": form(
        untitledSingle={"type": "string", "enum": ["option1", "option2"]},
        titledSingle={"type": "string", "oneOf": titled("value1", "value2")},
        legacyEnum={"type": "string", "enum": ["opt1"], "enumNames": ["One"]},
        untitledMulti={"type": "array", "items": {"type": "string", "enum": ["option1", "option2"]}},
        titledMulti={"type": "array", "items": {"anyOf": titled("value1", "value2")}},
    ),
}
OTHERS = [
    "test_error_handling",
    "test_tool_with_logging",
    "test_tool_with_progress",
    "pay",
    "job",
    "spawn",
    "pid",
]
SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"type": "object"}},
    "additionalProperties": False,
}
TOOLS = [
    {"name": name, "description": name, "inputSchema": SCHEMA if "2020" in name else {"type": "object"}}
    | ({"execution": {"taskSupport": "optional"}} if name == "job" else {})
    for name in (*CONTENT, *ASKS, *OTHERS)
]


def modern(ctx):
    return ctx.protocol_version > "2026"


async def ask(ctx, method, params):
    related = ServerMessageMetadata(related_request_id=ctx.request_id)
    request = types.Request[dict | None, str](method=method, params=params)
    return (await ctx.session.send_request(request, RootModel[dict], metadata=related)).root


async def call(ctx, params):
    name, arguments = params["name"], params.get("arguments") or {}
    if name in CONTENT:
        return {"content": CONTENT[name]}
    if name in ASKS and not modern(ctx):
        return said(await ask(ctx, *ASKS[name]))
    if name in ASKS and params.get("requestState") == "asked":
        return said(params["inputResponses"]["it"])
    if name in ASKS:
        request = {"method": ASKS[name][0], "params": ASKS[name][1] or {}}
        return {"resultType": "input_required", "requestState": "asked", "inputRequests": {"it": request}}
    if name == "test_error_handling":
        return said("no") | {"isError": True}
    if name == "job":
        return start_task(ctx, arguments["order"])
    if name == "spawn":
        stubborn = ["sh", "-c", "trap '' TERM; exec sleep 600"]
        return said(f"{os.getpid()} {subprocess.Popen(stubborn, start_new_session=True).pid}")  # noqa: ASYNC220
    if name in ("pay", "pid"):
        return said(write(f"pay {arguments['order']}") if name == "pay" else os.getpid())
    for step in range(3):
        if name == "test_tool_with_progress":
            await ctx.session.report_progress(step * 50, 100)
        else:
            message = types.LoggingMessageNotificationParams(level="info", data=arguments.get("say", step))
            await ctx.session.send_notification(
                types.LoggingMessageNotification(params=message), ctx.request_id
            )
        await anyio.sleep(0.02)
    return said("done")


def start_task(ctx, order):
    write(f"job {order}")
    times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
    pace = {"ttlMs": None, "pollIntervalMs": 50} if modern(ctx) else {"ttl": None, "pollInterval": 50}
    status = "input_required" if order == "asking" else "working"
    task = tasks[order] = {"taskId": order, "status": status} | times | pace
    return task | {"resultType": "task"} if modern(ctx) else {"task": dict(task)}


async def about_task(ctx, params):
    if (task := tasks.get(id := params["taskId"])) is None or id == "lost":
        raise MCPError(types.INVALID_PARAMS, "no such task")
    # The one that is too late ends just as it is cancelled.
    ends = ctx.method == "tasks/cancel" if id == "too-late" else log.with_suffix(".go").exists()
    if task["status"] == "working" and ends:
        task["status"] = "failed" if id == "failing" else "completed"
        write(f"{task['status']} {id}")
    result = said(f"{task['status']} {id}") | {"isError": task["status"] == "failed"}
    if ctx.method == "tasks/cancel":
        if task["status"] != "working":
            raise MCPError(types.INVALID_PARAMS, "it has ended")
        task["status"] = "cancelled"
        write(f"cancelled {id}")
        return {} if modern(ctx) else task
    if ctx.method == "tasks/result" and task["status"] == "input_required":
        method, asked = form(username={"type": "string"})
        result = said(await ask(ctx, method, asked | {"_meta": {RELATED: {"taskId": id}}}))
        task["status"] = "completed"
    if ctx.method == "tasks/result":
        return result
    return task | ({"result": result} if modern(ctx) and task["status"] == "completed" else {})


def read(uri):
    body = {"blob": IMAGE["data"]} if "binary" in uri else {"text": uri}
    return {"contents": [{"uri": uri, "mimeType": "text/plain"} | body]}


def prompt(params):
    parts = text(params.get("arguments")), IMAGE, RESOURCE
    return {"messages": [{"role": "user", "content": part} for part in parts]}


ANSWERS = {
    "tools/list": lambda _: {"tools": TOOLS},
    "resources/list": lambda _: {"resources": [{"uri": "test://static-text", "name": "text"}]},
    "resources/read": lambda params: read(params["uri"]),
    "resources/subscribe": lambda params: write(f"subscribe {params['uri']}") and {},
    "resources/unsubscribe": lambda params: write(f"unsubscribe {params['uri']}") and {},
    "prompts/list": lambda _: {"prompts": [{"name": "test_simple_prompt", "description": "a"}]},
    "prompts/get": prompt,
    "completion/complete": lambda _: {"completion": {"values": ["testing"]}},
    "logging/setLevel": lambda params: write(f"level {params['level']}") and {},
}


async def everything(ctx, call_next):
    params = dict(ctx.params or {})
    if ctx.method == "initialize" and log.with_suffix(".modern").exists():
        raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "there is no handshake")
    if ctx.method == "initialize" and log.with_suffix(".slow").exists():
        write("greeting")
        while log.with_suffix(".slow").exists():  # noqa: ASYNC110
            await anyio.sleep(0.02)
    if ctx.method == "initialize":
        offered = {"tasks": {"cancel": {}, "list": {}, "requests": {"tools": {"call": {}}}}}
        return await call_next(ctx) | {"capabilities": CAPABILITIES | offered}
    if ctx.method == "server/discover":
        return await call_next(ctx) | {"capabilities": CAPABILITIES | {"extensions": {TASKS: {}}}}
    if ctx.method == "notifications/roots/list_changed":
        return write(f"roots {(await ask(ctx, 'roots/list', None))['roots'][0]['uri']}")
    if ctx.method in ANSWERS:
        answer = ANSWERS[ctx.method](params)
    elif ctx.method == "tools/call" or ctx.method.startswith("tasks/"):
        answer = await (call if ctx.method == "tools/call" else about_task)(ctx, params)
    else:
        return await call_next(ctx)
    return {"resultType": "complete"} | answer if modern(ctx) else answer


server = Server("everything", version="1")
server.middleware.append(everything)


async def over_stdio():
    async with stdio_server() as streams:
        if transport == "handshake":
            await serve_loop(server, *streams, lifespan_state=None)
        else:
            await server.run(*streams, server.create_initialization_options())


def steered(app):
    async def answer(scope, receive, send):
        status, once = log.with_suffix(".status"), log.with_suffix(".once")
        if scope.get("method") == "POST" and status.exists():
            await Response(status_code=int(status.read_text()))(scope, receive, send)
        elif scope.get("method") == "POST" and once.exists():
            body = await Request(scope, receive).body()
            asked, unread = json.loads(body), [{"type": "http.request", "body": body}]

            async def again():
                return unread.pop() if unread else await receive()

            if not once.exists() or (wanted := json.loads(once.read_text()))[0] != asked.get("method"):
                await app(scope, again, send)
                return
            once.unlink()
            reply = {"jsonrpc": "2.0", "id": asked["id"]} | wanted[2]
            await JSONResponse(reply, wanted[1], {"location": "/login"})(scope, again, send)
        else:
            await app(scope, receive, send)

    return answer


if transport == "http":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[3]) if sys.argv[3:] else 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    app = steered(server.streamable_http_app())
    uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)).run([listener])
else:
    asyncio.run(over_stdio())
