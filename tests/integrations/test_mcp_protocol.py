"""The whole of MCP through the proxy: the conformance suite, requests from the server, tasks and sessions."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from tests.support import mcp_conformance
from tests.support.harness import until
from tests.support.mcp_proxies import Proxies, call, raw

FETCH, ACKNOWLEDGE = "rescind_get_intent", "rescind_acknowledge"
NO_ANSWERS = [
    (404, {"error": {"code": -32602, "message": "the order is archived"}}),
    (200, {"result": {"content": [{"type": "video"}]}}),
    (200, {"result": {}}),
    (200, {"result": {"resultType": "input_required", "inputRequests": {"a": {}}}}),
    (303, {}),
]
pytestmark = pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")


@pytest.fixture
async def proxies(world, tmp_path):
    return Proxies(world, await world.intent("Pay 500"), tmp_path / "writes.log")


def answering(name, logs=None, together=None):
    """The options of a client that answers every request with its name."""

    async def sample(ctx, params):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text=name), model="m")

    async def elicit(ctx, params):
        if together:
            await together.wait()
        return types.ElicitResult(action="accept", content={"username": name})

    async def roots(ctx):
        return types.ListRootsResult(roots=[types.Root(uri=f"file:///{name}")])

    async def log(params):
        logs.append(params.data)

    asked = {"sampling_callback": sample, "elicitation_callback": elicit, "list_roots_callback": roots}
    return asked | ({} if logs is None else {"logging_callback": log, "log_level": "info"})


async def acknowledge(agent):
    told = await call(agent, ACKNOWLEDGE, version=(await call(agent, FETCH))["version"])
    assert told["status"] == "acknowledged"


async def outdated(agent):
    return (await call(agent, "pay", order="outdated"))["reason_code"] == "stale_version"


@pytest.mark.timeout(400)
async def test_the_proxy_passes_every_conformance_scenario_that_its_server_does(proxies, tmp_path):
    _, direct = await proxies.server()
    _, proxied = await proxies.listening(direct)
    bare = await asyncio.to_thread(mcp_conformance.run, direct, tmp_path / "direct")
    fenced = await asyncio.to_thread(mcp_conformance.run, proxied, tmp_path / "proxied")

    def having(status, results):
        return {
            (name, it["id"]): it.get("errorMessage")
            for name in results
            for it in results[name]
            if it["status"] == status
        }

    assert (len(bare), having("FAILURE", bare)) == (32, {})
    assert (fenced.keys(), having("FAILURE", fenced)) == (bare.keys(), {})
    assert having("SUCCESS", fenced) == having("SUCCESS", bare)
    assert ("test_sampling", "committed") in await proxies.ledger()
    # With the same two processes, which are slow to start.
    await each_caller_hears_its_own(proxies, proxied)


async def test_what_a_command_asks_and_logs_goes_to_the_caller_that_it_is_for(proxies):
    await each_caller_hears_its_own(proxies, (await proxies.listening(proxies.command("handshake")))[1])


async def each_caller_hears_its_own(proxies, url):
    before = len(await proxies.ledger())
    together = asyncio.Barrier(2)

    async def agent(name, mode, url):
        logs = []
        async with Client(url, mode=mode, **answering(name, logs, together)) as client:
            for tool in ("test_elicitation", "test_sampling", "roots"):
                assert name in await call(client, tool)
            await together.wait()
            await call(client, "test_tool_with_logging", say=name)
            assert await until(lambda: len(logs) >= 3 and logs) == [name] * 3
            if mode == "legacy":
                await client.session.send_roots_list_changed()
                await until(lambda: f"roots file:///{name}" in proxies.writes)
                await client.session.set_logging_level("error")
                await call(client, "test_tool_with_logging", say="quiet")
                assert logs == [name] * 3
            return await call(client, "pid")

    pid, _ = await asyncio.gather(agent("ana", "legacy", url), agent("ben", "auto", f"{url}?agent=ben"))
    # However many rounds a call took, it is one operation.
    assert (await proxies.ledger())[before:].count(("test_elicitation", "committed")) == 2

    # The next session takes over a command's copy. At the URL, it now needs translating to a newer revision.
    proxies.log.with_suffix(".modern").touch()
    async with Client(url, mode="legacy", **answering("cy")) as client:
        assert (await call(client, "pid"), "cy" in await call(client, "roots")) == (pid, True)


async def test_a_task_is_in_flight_until_it_ends_and_a_stop_cancels_it(world, proxies):
    go, owner = proxies.log.with_suffix(".go"), world.owner
    _, url = await proxies.listening((await proxies.server())[1], "--key", "pay=order")
    await complete_a_task_of_the_newer_extension(proxies, url)
    async with Client(url, mode="legacy", **answering("ana")) as agent, Client(url, mode="legacy") as other:

        async def start(order):
            return (await raw(agent, "tools/call", name="job", arguments={"order": order}, task={}))["task"]

        async def result(id):
            text = (await raw(agent, "tasks/result", taskId=id))["content"][0]["text"]
            return json.loads(text) if text.startswith('{"') else text

        assert agent.server_capabilities.tasks.requests.tools.call is not None
        listed = {tool["name"]: tool for tool in (await raw(agent, "tools/list"))["tools"]}
        assert listed["job"]["execution"] == {"taskSupport": "optional"}
        assert [(await start(order))["status"] for order in ("a", "failing")] == ["working"] * 2
        assert (await raw(agent, "tasks/get", taskId="a"))["status"] == "working"
        assert (await proxies.ledger())[1:] == [("job", "in_flight")] * 2
        assert (await raw(other, "tasks/list"))["tasks"] == []
        with pytest.raises(MCPError, match="no task"):
            await raw(other, "tasks/cancel", taskId="a")

        # The agent need not ask.
        go.touch()

        async def ended():
            return ("job", "in_flight") not in await proxies.ledger()

        await until(ended)
        go.unlink()
        assert [await result(id) for id in ("a", "failing")] == ["completed a", "failed failing"]
        await start("asking")
        assert "ana" in await result("asking")
        await start("lost")
        assert (await result("lost"))["status"] == "unknown"
        await start("unwanted")
        assert (await raw(agent, "tasks/cancel", taskId="unwanted"))["status"] == "cancelled"
        assert (await result("unwanted"))["status"] == "unknown"

        for order in ("b", "too-late"):
            await start(order)
        await until(proxies.answer_once("tasks/get", 429, error={"code": -32000, "message": "slow down"}))
        await owner.pause(proxies.intent)
        assert (await result((await start("c"))["taskId"]))["reason_code"] == "intent_paused"
        assert (await raw(agent, "tasks/get", taskId="b"))["status"] == "working"
        turned_down = proxies.answer_once("tasks/cancel", 503)
        assert not (await owner.cancel(proxies.intent)).settled
        assert (await result("b"))["status"] == "unknown"
        assert await result("too-late") == "completed too-late"
        assert (await raw(agent, "tasks/get", taskId="b"))["status"] == "cancelled"
    assert {"cancelled b", "completed too-late"} < set(proxies.writes)
    assert turned_down()
    assert "job c" not in proxies.writes
    operations = (await proxies.operations())[1:]
    assert [op.failed for op in operations] == [False, True, *[False] * 5]
    states = [op.state for op in operations if not op.failed]
    assert states == ["committed"] * 2 + ["ambiguous"] * 3 + ["committed"]


async def complete_a_task_of_the_newer_extension(proxies, url):
    go = proxies.log.with_suffix(".go")
    async with Client(url) as agent:
        stamp = agent.session._stamp

        def with_tasks(data, options):
            stamp(data, options)
            wanted = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
            data["params"]["_meta"][types.CLIENT_CAPABILITIES_META_KEY] = wanted

        agent.session._stamp = with_tasks
        assert (await raw(agent, "tools/call", name="job", arguments={"order": "x"}))["resultType"] == "task"
        assert await proxies.ledger() == [("job", "in_flight")]
        go.touch()
        assert (await raw(agent, "tasks/get", taskId="x"))["result"]["content"][0]["text"] == "completed x"
        go.unlink()
        assert await proxies.ledger() == [("job", "committed")]


async def test_a_task_that_outlasts_its_timeout_and_its_run_is_still_answered_or_cancelled(world, proxies):
    go = proxies.log.with_suffix(".go")

    async def overdue(order):
        await raw(agent, "tools/call", name="job", arguments={"order": order}, task={})

        async def unknown():
            return (await proxies.ledger())[-1] == ("job", "ambiguous")

        await until(unknown)
        assert (await raw(agent, "tasks/get", taskId=order))["status"] == "working"

    async with proxies.over_stdio(proxies.command("handshake"), "--timeout", "0.5", mode="legacy") as agent:
        await overdue("a")
        go.touch()
        assert (await raw(agent, "tasks/result", taskId="a"))["content"][0]["text"] == "completed a"
        go.unlink()
        await overdue("b")
        await world.owner.pause(proxies.intent)
        await until(lambda: world.events(proxies.intent, "run_ended"))
        await world.owner.cancel(proxies.intent)
        await until(lambda: "cancelled b" in proxies.writes)
    assert await proxies.ledger() == [("job", "committed"), ("job", "ambiguous")]


async def test_only_a_failure_that_proves_it_means_that_a_call_was_not_sent(world, proxies):
    server, url = await proxies.server()
    status = proxies.log.with_suffix(".status")
    async with proxies.over_stdio(url, "--key", "pay=order", mode="legacy") as agent:
        await agent.session.set_logging_level("error")
        await agent.session.subscribe_resource("test://a")
        await call(agent, "pay", order="a")
        for code, meaning in {401: "failed", 403: "unknown", 502: "unknown", 202: "unknown"}.items():
            status.write_text(str(code))
            told = await call(agent, "pay", order=str(code))
            assert (told["status"], told["happened"].startswith("Nothing")) == (meaning, code == 401)
        status.unlink()
        await call(agent, "pay", order="401")
        for number, (code, answer) in enumerate(NO_ANSWERS):
            proxies.answer_once("tools/call", code, **answer)
            # With no key, an error of the tool's own would let the repeat run.
            for _ in range(2):
                assert (await call(agent, "pid", attempt=number))["status"] == "unknown"

        await asyncio.to_thread(server.stop, 0)
        told = await call(agent, "pay", order="b")
        assert (told["reason_code"], "no connection" in told["reason"]) == ("not_sent", True)
        # It has forgotten the session.
        await proxies.server(urlsplit(url).port)
        (slow := proxies.log.with_suffix(".slow")).touch()
        paying = asyncio.gather(*(call(agent, "pay", order=order) for order in "bc"))
        await until(lambda: "greeting" in proxies.writes)
        await world.owner.pause(proxies.intent)
        slow.unlink()
        assert [told["reason_code"] for told in await paying] == ["intent_paused"] * 2
        for op in await proxies.operations():
            if op.state == "ambiguous":
                await world.owner.resolve(proxies.intent, op.key, "not_committed", reason="the shop has none")
        await world.owner.resume(proxies.intent)
        paid = await asyncio.gather(*(call(agent, "pay", order=order) for order in "bc"))
        assert paid == ["pay b", "pay c"]
    set_up = ["level error", "subscribe test://a"]
    assert proxies.writes[:7] == [*set_up, "pay a", "pay 401", "greeting", *set_up]
    assert sorted(line for line in proxies.writes[7:] if "pay" in line) == ["pay b", "pay c"]
    states = sorted(state for _, state in await proxies.ledger())
    assert states == ["committed"] * 4 + ["not_committed"] * (3 + len(NO_ANSWERS))


async def test_callers_need_the_token_share_nothing_by_accident_and_leave_no_process(world, proxies):
    token = "a-token-of-the-tests-own"
    flags = "--listen-token", "PROXY_TOKEN", "--allow-host", "tools.example"
    proxy, url = await proxies.listening(proxies.command("stdio"), *flags, PROXY_TOKEN=token)
    bearer = {"Authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(trust_env=False) as http:
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer wrong"}, 401),
            (bearer | {"Host": "elsewhere.example"}, 421),
            (bearer | {"Origin": "http://elsewhere.example"}, 403),
            (bearer | {"Origin": "null"}, 403),
            # Past the guard, and no message.
            (bearer | {"Host": "tools.example", "Origin": "https://tools.example"}, 400),
        ]:
            assert (await http.post(url, json={}, headers=headers)).status_code == status

    async def agent(mode, query=""):
        client = Client(streamable_http_client(url + query, http_client=http), mode=mode)
        return await stack.enter_async_context(client)

    async with contextlib.AsyncExitStack() as stack:
        # One for them all, so that nothing which it keeps can tell them apart.
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=bearer, trust_env=False))
        agents = [await agent("legacy"), await agent("legacy")]
        agents += [await agent("auto", f"?agent={name}") for name in ("cy", "di", "ana")]
        agents += [await agent("legacy", "?agent=ben")]
        stranger = await agent("auto")
        await world.owner.supersede(proxies.intent, "Pay 450", expected_version=1)
        for number, each in enumerate(agents):
            assert await outdated(each)
            assert (await call(each, ACKNOWLEDGE, version=2))["status"] == "refused"
            await acknowledge(each)
            await call(each, "pay", order=str(number))
        await call(await agent("legacy", "?agent=ana"), "pay", order="6")
        await call(stranger, FETCH)
        assert "?agent=NAME" in (await call(stranger, ACKNOWLEDGE, version=2))["reason"]
        assert await outdated(stranger)
        started = [psutil.Process(int(pid)) for pid in (await call(agents[0], "spawn")).split()]
    assert proxies.writes == [f"pay {number}" for number in range(7)]
    assert "PROXY_TOKEN" not in started[0].environ()

    proxy.process.kill()
    await until(lambda: not any(process.is_running() for process in started))


async def test_an_agent_acknowledges_once_for_all_its_proxies_and_for_no_other_agent(world, proxies):
    _, url = await proxies.server()
    owner = world.owner
    _, shared = await proxies.listening(url)
    async with (
        proxies.over_stdio(url, "--agent", "ana", mode="legacy") as first,
        Client(f"{shared}?agent=ana") as second,
        Client(f"{shared}?agent=ben") as other,
    ):
        await raw(first, "tools/call", name="job", arguments={"order": "too-late"}, task={})
        await owner.supersede(proxies.intent, "Pay 450", expected_version=1)
        await raw(first, "tasks/result", taskId="too-late")
        await owner.pause(proxies.intent)
        read = await call(first, FETCH)
        assert read["to_acknowledge"]
        told = await call(second, ACKNOWLEDGE, version=2, committed=read["to_acknowledge"])
        assert told["status"] == "acknowledged"
        await owner.resume(proxies.intent)
        assert [await call(it, "pay", order=order) for it, order in ((first, "a"), (second, "b"))] == [
            "pay a",
            "pay b",
        ]
        assert await outdated(other)
        await raw(first, "tools/call", name="job", arguments={"order": "left"}, task={})
    # No stop could reach a task once its proxy has gone.
    await until(lambda: "cancelled left" in proxies.writes)
    # It has been briefed on version 1 again.
    async with proxies.over_stdio(url, "--agent", "ana", mode="legacy") as restarted:
        assert await outdated(restarted)
        read = await call(restarted, FETCH)
        assert await outdated(restarted)
        await call(restarted, ACKNOWLEDGE, version=2, committed=read["to_acknowledge"])
        await raw(restarted, "tools/call", name="job", arguments={"order": "signalled"}, task={})
        [proxy] = [it for it in psutil.Process().children() if {proxies.intent, "ana"} <= set(arguments(it))]
        proxy.terminate()
        await until(lambda: "cancelled signalled" in proxies.writes)
        await until(lambda: not arguments(proxy))


def arguments(process):
    """Empty once it has ended."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []
