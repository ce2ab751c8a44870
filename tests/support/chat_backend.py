"""A chat's backend, in a process of its own: `python -m tests.support.chat_backend FOLDER BANK_PORT`.

It reads a message from each line of its input, and answers it in a turn. Its scripted model pays each order
that the message names, unless its history or its briefing says that this is or may be paid. The history is
saved only at the end of a turn, so a briefing that leaves something out makes the model pay twice.
"""

import asyncio
import json
import re
import sys
import time
from functools import partial
from pathlib import Path

import rescind
from rescind.tools import TOOL_ERRORS, Tool, ToolGate, operation
from rescind_controlplane.devtools.demo import bank_client

LEASE = 4
POLICY = "rules: [{effect: wire, then: require_approval}]"
APPROVED_TOOLS = ("wire", "transfer")
DONE, UNKNOWN, NOT_DONE, NOT_RUN = "DONE", "UNKNOWN", "NOT DONE", "NOT RUN"
# In place of a call, once a briefing has said that there were more than it lists.
MORE = "more"
_LINE = re.compile(r'- "(\w+)" with (\{.*?\}): (DONE|UNKNOWN|NOT DONE|NOT RUN): (?:.*Result: "(.*)")?')


def append(file, **entry):
    """One write, so that lines from several processes stay whole, and a kill loses none."""
    with file.open("ab", buffering=0) as stream:
        stream.write(json.dumps(entry).encode() + b"\n")


def call_name(tool, arguments):
    return " ".join([tool, *arguments.values()])


def read_briefing(text):
    """A call, what is said of it, and its result, for each line."""
    told = []
    for line in text.splitlines()[1:]:
        if "more calls than these" in line:
            told.append((MORE, UNKNOWN, None))
            continue
        tool, arguments, state, result = _LINE.match(line).groups()
        told.append((call_name(tool, json.loads(arguments)), state, result))
    return told


class Backend:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        common = {"target": "bank", "seal": self.seal, "timeout": 5, "wait": 0.6}
        self.tools = {
            "pay": Tool(**common),
            "refund": Tool(key=lambda order, memo: f"{order} {memo}", **common),
            # These two need an approval: one by the policy, and the other by its own wish.
            "wire": Tool(key=lambda order: order, **common),
            "transfer": Tool(hold=True, **common),
        }

    def log(self, kind, delivery, **details):
        append(self.folder / "log", kind=kind, delivery=delivery, at=time.monotonic(), **details)

    def seal(self, op, **arguments):
        paid = bank_client.post(self.port, "/void", key=bank_key(op), attempt=1)
        return rescind.Committed(paid) if paid else rescind.Absent()

    def charge(self, log, call, step):
        op = operation()
        log("paying", call=call, key=op.key, bank_key=bank_key(op))
        time.sleep(step["before"])
        payment = {"key": bank_key(op), "attempt": 1, "order": step["order"], "cents": 100}
        try:
            paid = bank_client.post(self.port, "/charges", lose_reply=step["lose_reply"], **payment)
        except bank_client.Voided:
            raise rescind.NotCommitted("voided") from None
        log("paid", call=call)
        time.sleep(step["after"])
        return paid

    async def answer(self, client, message):
        log = partial(self.log, delivery=message["delivery"])
        options = {name: message[name] for name in ("id", "when_busy", "wait")}
        try:
            async with client.turn(message["chat"], message["text"], **options) as turn:
                await self.think(turn, message, log)
            log("ended", how="finished")
        except rescind.Revoked as stop:
            log("ended", how=stop.kind, by_version=stop.cause and stop.cause.version)
        except rescind.Refused as refused:
            log("ended", how=refused.decision.reason_code)
        except rescind.NotFound:
            log("ended", how="not_found")
        except Exception as error:
            log("ended", how="crashed", error=repr(error))

    async def think(self, turn, message, log):
        history, known = self.folder / message["chat"], {}
        for line in history.read_text().splitlines() if history.exists() else ():
            known |= json.loads(line)
        told, gate = read_briefing(turn.briefing), ToolGate(turn, self.tools)
        log("opened", turn=turn.id, version=turn.version, told=told, history=known)
        known |= {call: state for call, state, _ in told if state != NOT_RUN}
        await gate.told(turn.briefing)
        for step in message["steps"]:
            await asyncio.sleep(step["think"])
            live = [call for call, state in known.items() if state != NOT_DONE]
            if MORE not in known and not any(step["order"] in call.split() for call in live):
                known |= await self.call(gate, turn, step, log)
        append(history, **{call: state for call, state in known.items() if state != NOT_DONE})

    async def call(self, gate, turn, step, log):
        # With another memo it is another call, so the gate cannot tell that it pays the same order.
        arguments = {"order": step["order"]} | ({} if step["tool"] in APPROVED_TOOLS else {"memo": turn.id})
        call = call_name(step["tool"], arguments)
        while True:
            log("calling", call=call)
            try:
                await gate.call(step["tool"], arguments, partial(self.charge, log, call, step))
            except rescind.Ambiguous:
                return {call: UNKNOWN}
            except rescind.Refused as refused:
                log("refused", call=call, why=refused.decision.reason_code)
                if refused.decision.reason_code != "predecessor_committed":
                    return {}
                # It goes on regardless, so that the briefing alone keeps it from paying twice.
                await gate.told(gate.explain(refused))
            except TOOL_ERRORS:
                return {}
            else:
                return {call: DONE}


def bank_key(op):
    """Each attempt has its own, so that the bank does not hide a second payment."""
    return f"{op.idempotency_key}.{op.attempt}"


async def main(folder, port):
    backend = Backend(Path(folder), int(port))
    async with rescind.connect(timeout=20, lease=LEASE) as client, asyncio.TaskGroup() as turns:
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            turns.create_task(backend.answer(client, json.loads(line)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
