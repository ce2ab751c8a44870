"""Plays a conversation, bare or fenced, and keeps what the model saw and what the target was told."""

import contextlib
import json
import secrets
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

from rescind.tools import ToolGate
from rescind_controlplane.devtools.chaos import target
from rescind_controlplane.devtools.local.child import Child
from tests.integrations.differential import with_mcp
from tests.integrations.differential.script import Script
from tests.integrations.differential.tools import Cue
from tests.integrations.differential.values import shown


class Row(NamedTuple):
    """One execution of a tool."""

    step: str
    item: str
    tool: str
    value: str
    event: str
    gated: bool


class Target(Child):
    """The chaos suite's target, which applies every write that it is sent."""

    def __init__(self, folder):
        self.folder, self._database = folder, folder / "target.sqlite"
        super().__init__([sys.executable, "-I", target.__file__, str(self._database)], stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())

    def rows(self, account):
        with contextlib.closing(sqlite3.connect(self._database, timeout=30)) as database:
            found = database.execute("SELECT call FROM writes WHERE intent = ?", [account])
            return [Row(*json.loads(row)) for (row,) in found]


@dataclass
class Played:
    # Both are sorted by step, since calls that are made together have no order.
    seen: list
    rows: list
    intent: str | None


async def play(framework, conversation, target, world=None):
    """Fenced if there is a `world`."""
    script = Script(Cue(target.port, secrets.token_hex(8), gated=True), seen=[])
    intent = world and await world.intent(conversation.turns[0].prompt)
    if framework is with_mcp.Mcp:
        await _with_mcp(conversation, script, target.folder / script.cue.account, world, intent)
    elif world:
        await _with_gates(conversation, framework(script), world, intent)
    else:
        agent = framework(script)
        for number, turn in enumerate(conversation.turns):
            await _turn(agent, number, turn)
    return Played(sorted(script.seen), sorted(target.rows(script.cue.account)), intent)


async def _with_gates(conversation, agent, world, intent):
    worker, turns = await world.connect(), list(enumerate(conversation.turns))
    for share in [turns] if conversation.lifetime == "one run" else [[each] for each in turns]:
        version = await _version(conversation, share[0][0], world, intent)
        async with worker.run(intent, version=version) as run:
            gate = ToolGate(run)
            for number, turn in share:
                await _turn(agent, number, turn, gate)


async def _with_mcp(conversation, script, cue_file, world, intent):
    profile = world and await world.profile("worker")
    async with with_mcp.connected(script, cue_file, intent, profile) as agent:
        for number, turn in enumerate(conversation.turns):
            if world and (version := await _version(conversation, number, world, intent)) > 1:
                await agent.take_up(version)
            await _turn(agent, number, turn)


async def _version(conversation, number, world, intent):
    if number == 0 or conversation.lifetime != "a version for each turn":
        return 1
    prompt = conversation.turns[number].prompt
    return (await world.owner.supersede(intent, prompt, expected_version=number)).version


async def _turn(agent, number, turn, gate=None):
    agent.script.begin(f"{number:02}", turn.steps)
    try:
        ending = f"returned {shown(await agent.turn(turn, gate))}"
    except Exception as error:
        ending = f"raised {shown(error)} from {shown(error.__cause__)}"
    agent.script.seen.append((f"{number:02}: the end", [ending]))
