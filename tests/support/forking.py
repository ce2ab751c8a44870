"""Forks inside a client and a run. The child tries both and leaves their blocks, and the parent goes on."""

import asyncio
import inspect
import os
import sys

import rescind
from rescind.tools import ToolGate

worker = rescind.Worker(timeout=20)
worker.task(name="idle")(lambda run: None)


def uses(client, run):
    return [
        lambda: client.get(run.intent.id),
        lambda: client.cancel(run.intent.id),
        lambda: client.result(run.intent.id, "task"),
        lambda: client.run(run.intent.id, version=1),
        lambda: run.check(),
        lambda: run.step("step", print),
        lambda: run.receive("mailbox"),
        lambda: run.execute(["true"]),
        lambda: run.spend(1),
        lambda: ToolGate(run).call("tool", {}, print),
        lambda: ToolGate(run).call_sync("tool", {}, print),
        lambda: ToolGate(run).unfenced(["shell"]),
        lambda: ToolGate(run).unfenced_sync(["shell"]),
        lambda: run.token.revoked,
        lambda: run.token.sleep(3600),
    ]


async def finish(started):
    await (started.__aenter__() if hasattr(started, "__aenter__") else started)


def in_the_child(client, run):
    for use in uses(client, run):
        try:
            if inspect.isawaitable(started := use()) or hasattr(started, "__aenter__"):
                asyncio.run(finish(started))
            sys.exit("an inherited client was used")
        except rescind.Invalid as error:
            if "after a fork" not in str(error):
                raise
    with rescind.blocking.connect(timeout=20) as own:
        print("child:", own.get(run.intent.id).status, flush=True)
    sys.exit(7)


def fork(client, run):
    if not (pid := os.fork()):
        in_the_child(client, run)
    print("status:", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def blocking(intent):
    with rescind.blocking.connect(timeout=20) as client, client.run(intent, version=1) as run:
        fork(client, run)
        run.check()


async def asynchronous(intent):
    async with worker.serve() as client, client.run(intent, version=1) as run:
        fork(client, run)
        await run.check()


if __name__ == "__main__":
    kind, intent = sys.argv[1:]
    blocking(intent) if kind == "blocking" else asyncio.run(asynchronous(intent))
