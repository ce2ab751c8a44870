"""One intent, from its creation to its receipt, through every part of a deployment."""

import asyncio
from contextlib import suppress
from typing import Annotated

import typer

import rescind
from rescind import Evidence, Outcome, Receipt, RescindError, State
from rescind_controlplane.cli.commands.processes import run_loop
from rescind_controlplane.cli.connecting import ConnectWithin, retrying
from rescind_controlplane.cli.options import Json
from rescind_controlplane.cli.render.output import facts, show

app = typer.Typer()

_EXPECTED = {"landed": (State.COMMITTED, Evidence.REPORTED), "lost": (State.NOT_COMMITTED, Evidence.SEALED)}


@rescind.effect(name="rescind.smoke")
async def _nothing(op: rescind.Operation, answers: bool) -> None:
    if not answers:
        raise ConnectionError("left unanswered, for the reconciler to look into")


@_nothing.seal
async def _seal(op: rescind.Operation, answers: bool) -> rescind.Finding:
    return rescind.Committed(None) if answers else rescind.Absent()


@app.command(rich_help_panel="Running Rescind")
def smoke(
    wait: Annotated[float, typer.Option(min=0, max=600, help="Seconds for the receipt to settle.")] = 60,
    connect_within: ConnectWithin = 0,
    as_json: Json = False,
) -> None:
    """Create an intent, act under it, cancel it and check the receipt. Needs an admin's token."""
    receipt = run_loop(retrying(lambda: _act_and_cancel(wait), connect_within))
    found = {op.key: (op.state, op.evidence) for op in receipt.operations}
    checks = {
        "the receipt did not settle; is a reconciler running?": receipt.settled,
        "the journal did not take the cancel; is JetStream up?": not receipt.unjournalled,
        "the receipt is not certain": receipt.certain,
        f"the outcome is {receipt.outcome}": receipt.outcome is Outcome.COMMITTED_BEFORE_CANCEL,
        "the receipt does not list what was done": found == _EXPECTED,
    }
    if problem := next((problem for problem, holds in checks.items() if not holds), None):
        raise RescindError(f"intent {receipt.intent!r}: {problem}")
    rows = [("intent", receipt.intent), ("summary", receipt.summary), ("result", "passed")]
    show(receipt, lambda _: facts(rows), as_json=as_json)


async def _act_and_cancel(wait: float) -> Receipt:
    async with rescind.connect(effects=[_nothing], timeout=20) as client:
        id = (await client.create("Check that a cancel holds")).id
        acted = asyncio.Event()

        async def agent() -> None:
            try:
                with suppress(rescind.Revoked):
                    async with client.run(id, version=1) as run:
                        await run.perform(_nothing(True), key="landed")
                        with suppress(rescind.Ambiguous):
                            await run.perform(_nothing(False), key="lost")
                        acted.set()
                        await asyncio.Event().wait()
            finally:
                acted.set()

        working = asyncio.create_task(agent())
        try:
            await acted.wait()
            receipt = await client.cancel(id, reason="smoke test", wait=wait)
            if not (await asyncio.wait([working], timeout=max(wait, 20)))[0]:
                raise RescindError(f"intent {id!r}: its run did not stop")
            working.result()
        finally:
            working.cancel()
            await asyncio.wait([working])
        with suppress(rescind.Revoked):
            async with client.run(id, version=1):
                raise RescindError(f"intent {id!r}: a run was opened after the cancel")
        return receipt
