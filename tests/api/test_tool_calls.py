"""An agent loop that has HTTP and nothing else gets what a `ToolGate` gives."""

import asyncio
import copy
import json
import random
import re
import secrets
from contextlib import suppress

import pytest

import rescind
from rescind.tools import TOOL_ERRORS, Tool, ToolGate
from tests.support.api import ok, problem
from tests.support.harness import until

TOOLS = {
    "note": {},
    "memo": {"former_names": ["note"]},
    "look": {"read_only": True},
    "pay": {"key": lambda n: f"pay {n % 2:g}"},
    "refund": {"replaces": lambda n: ["refund"]},
    "deploy": {"authority": "privileged"},
}
ERRORS = {"error": ValueError("no"), "harmless": KeyError(7), "timeout": TimeoutError("slow")}


class Loop:
    """One run, as a client with no logic of its own would use it."""

    def __init__(self, api, intent, opened):
        self.api, self.path = api, f"/intents/{intent}/runs/{opened['run']}"
        self.stamp = {"intent": intent, "version": opened["intent"]["version"], "run": opened["run"]}

    @classmethod
    async def open(cls, api, intent, version=1):
        return cls(api, intent, ok(await api.post(f"/intents/{intent}/runs", json={"version": version}), 201))

    def post(self, path, key=None, wait=None, /, **body):
        headers, query = {"Idempotency-Key": key} if key else {}, {} if wait is None else {"wait": wait}
        return self.api.post(f"{self.path}/{path}", json=body, headers=headers, params=query)

    def ask(self, name="note", key=None, wait=0, **body):
        return self.post("calls", key or secrets.token_hex(8), wait, name=name, **body)

    async def start(self, *args, **body):
        return ok(await self.ask(*args, **body), 201)["operation"]

    async def report(self, operation, outcome="returned", **body):
        own = {"key": operation["key"], "ticket": operation["ticket"]}
        return ok(await self.post("calls/report", **own, outcome=outcome, **body))


def refused(response, code="tell_model"):
    return problem(response, 409, code)["words"]["reason_code"]


@pytest.fixture
async def loop(world):
    return await Loop.open(await world.http("worker"), await world.intent())


def script(seed):
    """Runs of calls. The last call of each run is still running when a new version stops it."""
    pick, runs = random.Random(seed), []
    for _ in range(3):
        calls = []
        for step in range(14):
            call = {
                "name": pick.choice([*TOOLS, "note", "refund"]),
                "arguments": {"n": pick.choice([1, 1, 1.0, 2, 3])},
                "call_id": pick.choice(["a", "b", None]),
                "position": None if seed % 3 == 0 else f"{len(runs)}-{step // 2}",
            }
            call = pick.choice(calls)[0] if calls and pick.random() < 0.2 else call
            calls.append((call, pick.choices(["ok", *ERRORS], [14, 3, 2, 1])[0]))
        last = {"name": "note", "arguments": {"n": 10 + len(runs)}, "call_id": "z", "position": "last"}
        runs.append([*calls, (last | {"position": f"last {len(runs)}"}, "stop")])
    return runs


async def through_the_sdk(world, intent, runs, stop):
    worker, seen, stamp, dangling = await world.connect(), [], None, None
    tools = {name: Tool(**options, wait=0, harmless=(KeyError,)) for name, options in TOOLS.items()}

    async def make(gate, call, ending):
        async def tool():
            seen.append("ran")
            if ending == "stop":
                await stop(intent, gate.intent.version)
                await until(lambda: asyncio.sleep(0, gate._run.token.revoked))
            if ending in ERRORS:
                raise ERRORS[ending]
            return {"step": len(seen)}

        where = {"call_id": call["call_id"], "position": call["position"]}
        try:
            result = await gate.call(call["name"], call["arguments"], tool, **where)
        except TOOL_ERRORS as error:
            await gate.told(result := gate.explain(error))
        except (ValueError, KeyError, TimeoutError):
            result = ending
        if ending != "stop":
            seen.append(result)

    for version, calls in enumerate(runs, 1):
        with suppress(rescind.Revoked):
            async with worker.run(intent, version=version) as run:
                gate = ToolGate(run, tools)
                if dangling:
                    where = {"call_id": dangling["call_id"], "position": dangling["position"]}
                    seen.append(await gate.recover(dangling["name"], **where, stamp=stamp))
                stamp, dangling = gate.stamp, calls[-1][0]
                for call, ending in calls:
                    await make(gate, call, ending)
    return seen


async def over_http(world, intent, runs, stop):
    api, seen, dangling = await world.http("worker"), [], None

    async def make(loop, call, ending):
        tool = {k: v(**call["arguments"]) if callable(v) else v for k, v in TOOLS[call["name"]].items()}
        key = secrets.token_hex(8)
        # Each request is sent twice, as if its first answer were lost.
        first, answer = [await loop.ask(key=key, **call, tool=tool) for _ in range(2)]
        said = answer.json()
        assert said == first.json()
        if answer.status_code != 201:
            if said.get("operations"):
                ok(await loop.post("told", operations=said["operations"]))
            return said.get("words") or said["result"]
        seen.append("ran")
        if ending == "stop":
            await stop(intent, loop.stamp["version"])
        result = ending if ending in ERRORS else {"step": len(seen)}
        how = {"result": result}
        if error := ERRORS.get(ending):
            thrown = {"name": type(error).__name__, "message": str(error), "harmless": ending == "harmless"}
            how = {"outcome": "raised", "error": thrown}
        if not said["operation"]:
            return result
        first, answer = [await loop.report(said["operation"], **how) for _ in range(2)]
        assert answer == first
        assert bool(answer["stopped"]) == (ending == "stop")
        return answer["words"] or result

    for version, calls in enumerate(runs, 1):
        loop = await Loop.open(api, intent, version)
        if dangling:
            seen.append(ok(await loop.post("calls/recover", calls=[dangling]))["calls"][0]["words"])
        dangling = {k: v for k, v in calls[-1][0].items() if k != "arguments"} | {"stamp": loop.stamp}
        for call, ending in calls:
            result = await make(loop, call, ending)
            seen += [] if ending == "stop" else [result]
        ok(await loop.post("close", ending="stopped"))
    return seen


@pytest.mark.parametrize("seed", range(3))
async def test_the_same_calls_make_the_same_operations_and_words(world, seed):
    owner, outcomes = await world.connect("owner"), []

    async def stop(intent, version):
        for each in (await owner.operations(intent)).items:
            if each.state == "ambiguous" and not each.failed:
                await owner.resolve(intent, each.key, "not_committed", reason="looked")
        await owner.supersede(intent, f"Plan {version}", expected_version=version)

    for way in (through_the_sdk, over_http):
        seen = await way(world, intent := await world.intent(), script(seed), stop)
        ledger = sorted((o.key, o.state, o.failed, o.attempt) for o in (await owner.operations(intent)).items)
        # Ids differ, and so does when the reconciler hands an unknown call to a person.
        varying = r"; a person can do that with `rescind resolve`|request [0-9a-f]{12}"
        outcomes.append((json.loads(re.sub(varying, "", json.dumps(seen).replace(intent, "ID"))), ledger))
    assert outcomes[1][0] == outcomes[0][0]
    assert outcomes[1][1] == outcomes[0][1]
    assert len(outcomes[0][1]) > 5


async def test_identical_calls_made_together_each_run_and_a_resend_is_not_one_more(own, worlds):
    planes = [own.start_plane() for _ in range(2)]
    world = await worlds(own)
    first = await Loop.open(await world.http("worker"), await world.intent())
    # The same run, through the other replica.
    loop = copy.copy(first)
    loop.path = f"{planes[0].http}/v1{first.path}"
    calls = [(first, loop)[n % 2].start(key=f"k{n}", call_id=f"c{n}" if n > 3 else None) for n in range(8)]
    started = await asyncio.gather(*calls)
    assert len({each["key"] for each in started}) == 8
    assert await loop.start(key="k0", call_id=None) == started[0]
    await loop.report(started[0], result="first")
    assert problem(await loop.ask(key="k0", call_id=None), 409, "already_committed")["result"] == "first"


async def test_a_result_that_the_model_never_had_goes_to_its_next_like_call_even_from_python(world, loop):
    arguments = {"text": "é" * 100_000, "$ref": [1.0]}
    operation = await loop.start(arguments=arguments)
    await loop.report(operation, result={"$a": 1})
    await loop.report(operation, result={"$a": 1}, heard=False)
    async with (await world.connect()).run(loop.stamp["intent"], version=1) as run:
        assert await ToolGate(run).call("note", arguments, lambda: "again") == {"$a": 1}

    for how in ({"result": "x" * 400_000}, {"outcome": "result_not_kept"}):
        assert (await loop.report(await loop.start(), **how, heard=False))["state"] == "committed"
        assert refused(await loop.ask()) == "result_lost"


async def test_a_call_that_had_no_link_is_never_said_not_to_have_run(world, loop):
    intent, worker = loop.stamp["intent"], await world.connect()
    await loop.report(await loop.start("no_id", position="1"))
    await loop.report(await loop.start("no_position", call_id="c"))
    ok(await loop.post("close", ending="finished"))
    # A later run, as one that resumes the calls would be.
    async with worker.run(intent, version=1) as run:
        await ToolGate(run).call("python", {}, lambda: "done", call_id="c")
    async with worker.run(intent, version=1) as run:
        names, where = ("no_id", "no_position", "python", "other"), {"call_id": "c", "position": "1"}
        found = [await ToolGate(run).recover(name, **where, stamp=loop.stamp) for name in names]
    assert [each["status"] for each in found] == ["unknown", "unknown", "unknown", "not_run"]


async def test_the_rule_for_errors_knows_the_errors_of_node(loop):
    reset = {"name": "Error", "code": "ECONNRESET"}
    cases = [
        ({"name": "TypeError", "message": "fetch failed", "causes": [reset]}, "ambiguous", "unknown"),
        ({"name": "AbortError"}, "ambiguous", "unknown"),
        ({"code": "EHOSTUNREACH"}, "ambiguous", "unknown"),
        ({"status": 502}, "ambiguous", "unknown"),
        ({"no_answer": True}, "ambiguous", "unknown"),
        ({"harmless": True, "causes": [reset]}, "ambiguous", "unknown"),
        ({"harmless": True, "code": "ECONNREFUSED"}, "not_committed", None),
        ({"status": 404}, "ambiguous", None),
        ({"name": "\0", "code": "ENOENT"}, "ambiguous", None),
    ]
    for n, (error, state, status) in enumerate(cases):
        answer = await loop.report(await loop.start(arguments={"n": n}), "raised", error=error)
        assert (answer["state"], answer["words"] and answer["words"]["status"]) == (state, status), error


async def test_a_long_call_is_extended_until_a_stop_and_a_late_result_is_kept(world, loop):
    timed, operation = await loop.start("slow", tool={"timeout": 60}), await loop.start(key="k")
    assert (timed["extend_every"], operation["extend_every"]) == (None, 30)
    assert (await loop.report(timed, "timed_out"))["words"]["status"] == "unknown"
    await loop.report(timed, result="late")
    assert problem(await loop.ask("slow"), 409, "already_committed")["result"] == "late"

    own = {"key": operation["key"], "ticket": operation["ticket"]}
    assert ok(await loop.post("calls/extend", **own))["extended"]
    ok(await loop.post("unfenced", names=["web\nsearch"]))
    waiting = world.spawn(loop.post("heartbeat", None, 60, lease=120))
    ok(await loop.post("heartbeat", None, 0.05, lease=120))
    assert not waiting.done()
    receipt = await (await world.connect("owner")).cancel(loop.stamp["intent"])
    assert list(receipt.unfenced) == ["web?search"]
    assert problem(await waiting, 409, "refused")["refusal"]["reason_code"] == "intent_cancelled"
    assert not ok(await loop.post("calls/extend", **own))["extended"]
    problem(await loop.post("unfenced", names=["more"]), 409, "refused")
    assert refused(await loop.ask(tool={"read_only": True}), "refused") == "intent_cancelled"
    # Only its caller knows whether the first answer came.
    again = problem(await loop.ask(key="k"), 409, "refused")
    assert (await loop.report(again, "not_started"))["state"] == "not_committed"


@pytest.mark.parametrize("approved", [True, False])
async def test_a_hold_keeps_later_calls_waiting_for_its_verdict(world, approved):
    api, owner = await world.http("worker", turns=True), await world.connect("admin")
    loop = Loop(api, "chat", ok(await api.post("/conversations/chat/turns", json={"text": "Pay"}), 201))
    held = world.spawn(loop.ask("pay", wait=60, tool={"hold": True}, position="1"))
    request = await world.request("chat")
    behind = world.spawn(loop.ask("mail", "k", 60, position="1"))

    async def waits():
        return len(await world.events("chat", rescind.EventKind.REFUSED)) == 2

    await until(waits)
    if approved:
        await owner.approve("chat", request.id)
        assert [(await each).status_code for each in (held, behind)] == [201, 201]
        return
    await owner.reject("chat", request.id, reason="no")
    assert (refused(await held), refused(await behind)) == ("approval_rejected", "held_call_rejected")
    assert refused(await loop.ask("mail", "k", position="1")) == "held_call_rejected"
    for _ in range(2):
        assert refused(await loop.ask("post", "p", position="1")) == "held_call_rejected"
    await loop.start("mail", position="2")


async def test_an_observe_only_run_is_never_refused(world):
    intent = (await (await world.connect("admin")).create("Pay", observe_only=True)).id
    loop, owner = await Loop.open(await world.http("worker"), intent), await world.connect("owner")
    await loop.report(await loop.start(arguments={"n": 1}, tool={"key": "once"}))
    other = await loop.start(arguments={"n": 2}, tool={"key": "once"})
    await owner.cancel(intent)
    assert (await loop.report(other))["stopped"] is None
    ok(await loop.post("heartbeat", None, 0.05, lease=30))
    late = await loop.start(tool={"hold": True})
    assert (await owner.operation(intent, late["key"])).would_refuse == "intent_cancelled"
    assert other["key"].startswith("once~")


async def test_an_observe_only_call_under_a_new_key_keeps_the_names_that_it_replaces(world):
    intent = (await (await world.connect("admin")).create("Pay", observe_only=True)).id
    loop, later = [await Loop.open(await world.http("worker"), intent) for _ in range(2)]
    await loop.report(await loop.start(arguments={"n": 1}, tool={"key": "once"}))
    await loop.report(await loop.start(arguments={"n": 2}, tool={"key": "once", "replaces": ["refund"]}))
    again = await later.start(arguments={"n": 3}, tool={"replaces": ["refund"]})
    assert (await world.owner.operation(intent, again["key"])).would_refuse == "predecessor_committed"


async def test_a_renamed_tool_joins_the_request_that_its_former_name_made(world, loop):
    for name, more in (("deploy", {}), ("ship", {"former_names": ["deploy"]})):
        asked = await loop.ask(name, arguments={"n": 1}, tool={"authority": "privileged"} | more)
        assert refused(asked) == "approval_required"
    assert [request.effect for request in await world.owner.inbox()] == ["deploy"]


async def test_a_seal_over_http_settles_what_is_unknown(world, loop):
    effects, tool = {"effects": [{"name": "pay", "target": "bank"}]}, {"target": "bank", "checkable": True}
    operations = {}
    for n in (1, 2):
        operations[n] = await loop.start("pay", arguments={"n": n}, tool=tool)
        assert (await loop.report(operations[n], "raised", error={}))["words"]["status"] == "unknown"

    async def answer():
        while True:
            for check in ok(await loop.api.post("/checks?wait=30", json=effects))["checks"]:
                n = check["arguments"]["n"]
                assert check["idempotency_key"] == operations[n]["idempotency_key"]
                found = {"found": "committed", "result": "paid"} if n == 1 else {"found": "absent"}
                ok(await loop.api.post(f"/checks/{check['id']}/finding", json=found | {"by": "seal"}))

    world.spawn(answer())
    for n, state in ((1, "committed"), (2, "not_committed")):
        await world.reaches(loop.stamp["intent"], operations[n]["key"], state)
    again = await loop.ask("pay", arguments={"n": 1}, tool=tool)
    assert problem(again, 409, "already_committed")["result"] == "paid"
    problem(await loop.api.post("/checks/x/finding", json={"by": "seal", "found": "absent"}), 422, "invalid")


async def test_bad_input_is_refused_before_anything_is_recorded(world, loop):
    for tool in ({"key": ""}, {"timeout": 0}, {"read_only": True, "hold": True}, {"replaces": ["\n"]}):
        problem(await loop.ask(tool=tool), 422, "invalid")
    operation = await loop.start()
    own = {"key": operation["key"], "ticket": operation["ticket"]}
    problem(await loop.post("calls/report", **own, outcome="raised"), 422, "invalid")
    sibling = await Loop.open(loop.api, loop.stamp["intent"])
    problem(await sibling.post("calls/report", **own, outcome="not_started"), 404, "not_found")
    assert len((await (await world.connect("owner")).operations(loop.stamp["intent"])).items) == 1
