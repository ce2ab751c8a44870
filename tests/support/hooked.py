"""A session for Claude Code's hooks, and a stand-in for the host that runs the installed hook commands."""

import asyncio
import itertools
import json
import subprocess

from rescind._hooks import server
from rescind._hooks.claude_code import HOST
from rescind._hooks.runs import Runs
from rescind._hooks.session import Session
from tests.support.harness import until


class Hooks:
    def __init__(self, project, folder):
        self.commands = {
            event: groups[-1]["hooks"][0]["command"]
            for event, groups in json.loads((project / ".claude/settings.local.json").read_text())[
                "hooks"
            ].items()
        }
        self.env = {"PATH": "/usr/bin:/bin"} | ({server.VARIABLE: str(folder)} if folder else {})
        self._ids = itertools.count()

    async def run(self, event, given):
        command = ["/bin/sh", "-c", self.commands[event]]
        return await asyncio.to_thread(
            subprocess.run, command, input=given, env=self.env, capture_output=True
        )

    async def send(self, event, **fields):
        done = await self.run(
            event, json.dumps({"hook_event_name": event, "session_id": "s"} | fields).encode()
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    async def before(self, tool, arguments, **fields):
        """Gives the call's fields, and Rescind's words if it is refused."""
        call = {"tool_name": tool, "tool_input": arguments, "tool_use_id": f"t{next(self._ids)}"} | fields
        if (reply := await self.send("PreToolUse", **call)) == {}:
            return call, None
        assert reply["hookSpecificOutput"]["permissionDecision"] == "deny"
        return call, json.loads(reply["hookSpecificOutput"]["permissionDecisionReason"].partition(": ")[2])

    async def admitted(self, tool, arguments, **fields):
        call, refusal = await self.before(tool, arguments, **fields)
        assert refusal is None
        return call

    async def refused(self, tool, arguments, **fields):
        _, refusal = await self.before(tool, arguments, **fields)
        assert refusal is not None
        return refusal


async def hooked(world, project, intent, *, tools=None, seconds=server.CLIENT_SECONDS, **options):
    runs = Runs(await world.connect(**options), intent)
    await runs.open(1)
    session = Session(runs, tools)
    world.push_async_callback(runs.close)
    world.push_async_callback(session.close)
    folder = await world.enter_async_context(server.serve(HOST.protocol(session), seconds=seconds))
    HOST.install(project)
    hooks = Hooks(project, folder)
    hooks.folder, hooks.session, hooks.runs = folder, session, runs
    hooks.ended = world.spawn(runs.until_ended())
    return hooks


async def ledger(world, intent, count):
    """Once so many operations have ended: each one's tool and state, in order."""

    async def ended():
        found = sorted(await world.owner.operations(intent), key=lambda op: op.admitted_at)
        return len(found) >= count and all(op.state != "in_flight" for op in found) and found

    names = {"ambiguous": "unknown"}
    return [
        (op.effect, "failed" if op.failed else names.get(op.state, op.state)) for op in await until(ended)
    ]
