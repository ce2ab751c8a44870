"""A worker for `rescind worker`. Its tasks leave traces in a folder, and wait for files there."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import rescind
from tests.shop import charge_effect

settings = json.loads(os.environ.get("CREW", "{}"))


def note(folder, name, text=""):
    with open(Path(folder, name), "a") as file:
        print(text or os.getpid(), file=file)


def notes(folder, name):
    path = Path(folder, name)
    return path.read_text().split() if path.exists() else []


def wait_for(folder, name):
    while not Path(folder, name).exists():
        time.sleep(0.01)


@rescind.effect
def unlock(op, folder: str, name: str) -> None:
    note(folder, "unlocked", name)


@rescind.effect(timeout=30)
def slow(op, folder: str) -> str:
    note(folder, "effect began")
    wait_for(folder, "end effect")
    note(folder, "effect ended")
    return "done"


charge = charge_effect(settings.pop("bank", 0))
worker = rescind.Worker(effects=[charge, unlock, slow], **{"timeout": 20} | settings)


@worker.task
async def pay(run, folder: str):
    await run.step("prepare", note, folder, "prepared")
    note(folder, "waiting")
    await asyncio.to_thread(wait_for, folder, f"go {os.getpid()}")
    return await run.perform(charge(run.intent.id, 500), key=f"pay-{os.getpid()}")


@worker.task
async def locks(run, folder: str):
    for name in ("outer", "inner"):
        await run.register_cleanup(unlock(folder, name))
    note(folder, "waiting")
    await asyncio.Event().wait()


@worker.task
async def deploy(run, folder: str):
    await run.register_cleanup(unlock(folder, "lock"))
    result = await run.perform(slow(folder), key="deploy")
    await run.check()
    note(folder, "finished")
    return result


@worker.task(isolation="process")
def stubborn(run, folder: str, effect: bool = False):
    signal_proof = "trap '' TERM; while :; do sleep 1; done"
    with subprocess.Popen(["sh", "-c", signal_proof]) as grandchild:
        run.checkpoint("half way", "progress")
        note(folder, "pids", f"{os.getpid()} {grandchild.pid}")
        try:
            if effect:
                run.perform(slow(folder), key="slow")
        finally:
            while True:
                time.sleep(1)


@worker.task(isolation="process", backoff=0)
async def apart(run, folder: str, crash: bool = False):
    first = await run.step("first", os.getpid)
    if crash and first == os.getpid():
        os.kill(os.getpid(), signal.SIGKILL)
    run.on_stop(lambda stop: note(folder, "stopped", stop.kind))
    note(folder, "waiting")
    message = await run.receive()
    return {"first": first, "last": os.getpid(), "heard": message.value}


@worker.task
def deaf(run, folder: str):
    note(folder, "waiting")
    wait_for(folder, f"go {os.getpid()}")


@worker.task
async def shell(run, script: str):
    return (await run.execute(["sh", "-c", script])).stdout.decode()


@worker.task
def exits(run, folder: str, in_a_step: bool):
    return run.step("parse", sys.exit, 2) if in_a_step else sys.exit(2)


@worker.task(isolation="process")
async def deploy_apart(run, folder: str):
    told = asyncio.create_task(run.token.wait())
    told.add_done_callback(lambda _: note(folder, "told"))
    return await run.perform(slow(folder), key="deploy")
