"""A worker for `rescind worker`. Its tasks leave traces in a folder, and wait for files there."""

import asyncio
import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyio

import rescind
from tests.support.shop import charge_effect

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


@rescind.effect(timeout=3600)
def very_slow(op, folder: str) -> None:
    note(folder, "effect began")
    wait_for(folder, "end effect")


charge = charge_effect(settings.pop("bank", 0))
worker = rescind.Worker(effects=[charge, unlock, slow, very_slow], **{"timeout": 20} | settings)


@worker.task
async def pay(run, folder: str):
    await run.step("prepare", note, folder, "prepared")
    note(folder, "waiting")
    await asyncio.to_thread(wait_for, folder, f"go {os.getpid()}")
    return await run.perform(charge(run.intent.id, 500), key=f"pay-{os.getpid()}")


@worker.task
async def waits(run, folder: str):
    note(folder, "waiting")
    await asyncio.Event().wait()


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


@worker.task(isolation="process")
def shell_apart(run, script: str, folder: str):
    subprocess.run(["sh", "-c", script], cwd=folder)


@worker.task(isolation="process")
async def execute_apart(run, script: str, folder: str):
    await run.execute(["sh", "-c", script], cwd=folder)


@worker.task
async def execute(run, script: str, folder: str):
    await run.execute(["sh", "-c", script], cwd=folder)


@worker.task
async def execute_and_stay(run, script: str, folder: str, scope: str = ""):
    await _execute_and_stay(run, script, folder, scope)


@worker.task(isolation="process")
async def execute_and_stay_apart(run, script: str, folder: str, scope: str = ""):
    await _execute_and_stay(run, script, folder, scope)


async def _execute_and_stay(run, script, folder, scope):
    try:
        await run.within(scope).execute(["sh", "-c", script], cwd=folder, check=False)
        note(folder, "executed")
    except rescind.Refused as refused:
        note(folder, "refused", refused.decision.reason_code)
    await asyncio.Event().wait()


@worker.task(backoff=0.01)
async def leaves_running(run, script: str, folder: str, ending: str):
    await _leave_running(run, script, folder, ending)


@worker.task(isolation="process", backoff=0.01)
async def leaves_running_apart(run, script: str, folder: str, ending: str):
    if len(run.task.attempts) == 1:
        await asyncio.to_thread(subprocess.run, ["sh", "-c", script], cwd=folder)
    await _leave_running(run, script, folder, ending)


async def _leave_running(run, script, folder, ending):
    if len(run.task.attempts) > 1:
        note(folder, "again")
        await asyncio.Event().wait()
    await run.execute(["sh", "-c", script], cwd=folder)
    await asyncio.to_thread(wait_for, folder, "go")
    if ending == "handoff":
        await run.handoff()
    if ending != "return":
        raise ConnectionError if ending == "retry" else ValueError


@worker.task
async def blocks(run, folder: str):
    """Blocks the event loop until it is told to go on, or is stopped."""
    note(folder, "waiting")
    while not notes(folder, "go") and not run.token.revoked:
        time.sleep(0.01)  # noqa: ASYNC251
    note(folder, "woke", run.token.kind or "unstopped")


@worker.task(isolation="process")
async def blocks_apart(run, folder: str):
    note(folder, "waiting")
    try:
        run.token.sleep(3600)
    except rescind.Revoked as stop:
        note(folder, "woke", stop.kind)


@worker.task
async def hangs_once(run, folder: str):
    if run.version == 1:
        note(folder, "waiting")
        time.sleep(3600)  # noqa: ASYNC251
    return run.version


@worker.task
async def hangs_as_it_stops(run, folder: str, passes: int):
    """With `passes`, the loop hangs that many passes after the task has stopped."""

    def hang(passes):
        if passes:
            asyncio.get_running_loop().call_soon(hang, passes - 1)
        else:
            time.sleep(3600)

    if run.version == 1:
        note(folder, "waiting")
        try:
            await asyncio.Event().wait()
        finally:
            hang(passes)
    return run.version


@worker.task
async def hangs_after_its_effect(run, folder: str):
    if run.version == 1:
        try:
            await run.perform(very_slow(folder), key="slow")
        finally:
            time.sleep(3600)  # noqa: ASYNC251
    return run.version


@worker.task
async def blocks_until_told(run, folder: str):
    note(folder, "blocking")
    wait_for(folder, "unblock")


@worker.task(isolation="process")
def acts_apart_when_told(run, folder: str, before: int):
    note(folder, "waiting")
    wait_for(folder, "act")
    for number in range(before):
        run.perform(unlock(folder, "door"), key=f"door-{number}")
    run.perform(very_slow(folder), key="slow")


@worker.task(isolation="process")
def returns_apart_when_told(run, folder: str):
    note(folder, "child")
    wait_for(folder, "act")
    return "first"


@worker.task
async def blocks_and_hangs_as_it_stops(run, folder: str):
    note(folder, "blocking")
    wait_for(folder, "unblock")
    try:
        await asyncio.Event().wait()
    finally:
        time.sleep(3600)  # noqa: ASYNC251


@worker.task
async def hands_off_slowly(run, folder: str):
    try:
        await run.handoff()
    finally:
        note(folder, "handing off")
        with anyio.CancelScope(shield=True):
            await asyncio.Event().wait()


@worker.task
async def holds_the_gil(run, microseconds: int):
    ctypes.PyDLL(None).usleep(microseconds)


def end_a_forked_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
    child.start()
    child.terminate()
    child.join()
    return child.exitcode


@worker.task
async def forks(run):
    if not (pid := os.fork()):
        sys.exit(7)
    _, status = await asyncio.to_thread(os.waitpid, pid, 0)
    ended = await asyncio.to_thread(end_a_forked_child)
    await run.execute(["true"])
    await (await asyncio.create_subprocess_exec("true")).wait()
    return os.waitstatus_to_exitcode(status), ended


@worker.task(isolation="process")
def forks_apart(run):
    ended = end_a_forked_child()
    run.check()
    return ended


@worker.task
async def leaves_a_fork(run, folder: str):
    executing = asyncio.create_task(run.execute(["sh", "-c", "echo $$ > pids; exec sleep 3600"], cwd=folder))
    await asyncio.to_thread(wait_for, folder, "pids")
    if not os.fork():
        os.setsid()
        note(folder, "fork")
        wait_for(folder, "go")
        os._exit(0)
    await executing


@worker.task
def exits(run, folder: str, in_a_step: bool):
    return run.step("parse", sys.exit, 2) if in_a_step else sys.exit(2)


@worker.task(isolation="process")
async def deploy_apart(run, folder: str):
    told = asyncio.create_task(run.token.wait())
    told.add_done_callback(lambda _: note(folder, "told"))
    return await run.perform(slow(folder), key="deploy")
