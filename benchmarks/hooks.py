"""Measures what Claude Code's hooks add to a recorded tool call, gate included.

It exits with 1 if some call was not recorded. A missed target is printed, and is no error.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import rescind
from benchmarks import machine, options
from benchmarks.options import size
from benchmarks.scale.site import require
from benchmarks.turns.stack import Stack
from rescind._hooks import server
from rescind._hooks.claude_code import HOST
from rescind._hooks.runs import Runs
from rescind._hooks.session import Session

TARGET_MS = 30
EVENTS = ("PreToolUse", "PostToolUse", "PostToolBatch")


@dataclass(frozen=True)
class Sizes:
    calls: int = size(300, "to time")


def cpu_seconds() -> float:
    """Of this process, the servers, and the commands that have ended."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (me, *me.children(recursive=True)))


def time_commands(project: Path, folder: Path, calls: int) -> list[float]:
    """Runs the installed commands one after another, as the host does for a response with one call."""
    hooks = json.loads(HOST.install(project).read_text())["hooks"]
    env, took = os.environ | {server.VARIABLE: str(folder)}, []
    for number in range(calls):
        call = {"tool_name": "Bash", "tool_input": {"command": f"echo {number}"}, "tool_use_id": str(number)}
        began = time.monotonic()
        for event in EVENTS:
            given = json.dumps({"hook_event_name": event, "session_id": "s", "tool_calls": [call], **call})
            command = hooks[event][0]["hooks"][0]["command"]
            done = subprocess.run(command, shell=True, input=given, env=env, capture_output=True, text=True)
            require(done.stdout == "{}\n", f"{event} gave {done}")
        took.append(time.monotonic() - began)
    return took


def time_claude_code(project: Path, folder: Path | None, calls: int) -> list[float]:
    """From each request of the real program to its next, with a model that asks for one `Write` in each."""
    from tests.support import claude_code

    asked = []

    def write() -> tuple[str, dict[str, str]]:
        asked.append(time.monotonic())
        return "Write", {"file_path": str(project / f"{asked[-1]}.txt"), "content": "x"}

    command = [claude_code.claude_code(), "-p", "Write files", "--allowedTools", "Write"]
    with claude_code.ScriptedModel({"Write files": [write] * (calls + 1)}) as model:
        env = claude_code.environment(project / "home", model)
        if folder:
            command, env = HOST.start(command, folder).command, env | {server.VARIABLE: str(folder)}
        subprocess.run(command, cwd=project, env=env, input=b"", capture_output=True, check=True)
    return [later - earlier for earlier, later in itertools.pairwise(asked)]


async def fenced(stack: Stack, timed, calls: int) -> list[float]:
    intent = await stack.person.create("Measure the hooks")
    runs = Runs(stack.backend, intent.id)
    await runs.open(1)
    session = Session(runs)
    with tempfile.TemporaryDirectory() as project:
        async with server.serve(HOST.protocol(session)) as folder:
            took = await asyncio.to_thread(timed, Path(project), folder, calls)
    await session.close()
    await runs.close()
    recorded = (await stack.person.cancel(intent.id)).counts.get(rescind.State.COMMITTED, 0)
    require(recorded >= calls, f"{recorded} of {calls} calls were recorded")
    return took


def show(name: str, took: list[float]) -> float:
    median, slow = statistics.median(took) * 1000, sorted(took)[len(took) * 9 // 10] * 1000
    print(f"{name}: {len(took)} calls, median {median:.1f} ms, 90th percentile {slow:.1f} ms")
    return median


async def measure(calls: int, real: bool) -> None:
    async with Stack() as stack:
        print(machine.describe(), machine.servers(), sep="; ")
        used = cpu_seconds()
        added = show("The three hook commands", await fenced(stack, time_commands, calls))
        print(f"CPU time, servers included: {(cpu_seconds() - used) / calls * 1000:.1f} ms a call")
        print(f"The target of {TARGET_MS} ms is {'MET' if added <= TARGET_MS else 'MISSED'}")
        if real:
            bare, hooked = [], []
            # Short sessions in turn, since a long history slows the program, and the machine's load drifts.
            for _ in range(max(calls // 60, 1)):
                with tempfile.TemporaryDirectory() as project:
                    bare += await asyncio.to_thread(time_claude_code, Path(project), None, 20)
                hooked += await fenced(stack, time_claude_code, 20)
            added = -show("Claude Code alone", bare) + show("Claude Code with the hooks", hooked)
            print(f"The medians differ by {added:.1f} ms; the load is now {os.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", action="store_true", help="also install Claude Code, and time it both ways")
    given, sizes = options.parse(parser, Sizes)
    asyncio.run(measure(sizes.calls, given.real))


if __name__ == "__main__":
    main()
