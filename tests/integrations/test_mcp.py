"""A real MCP client, `rescind mcp` and a real MCP server, each in its own process."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
import typer.main
from mcp import Client, StdioServerParameters, types

import rescind
from rescind_controlplane.cli.commands.mcp import app
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from tests.support.harness import until
from tests.support.paths import ROOT

FETCH, ACKNOWLEDGE = "rescind_get_intent", "rescind_acknowledge"


class Shop:
    def __init__(self, world, intent, log):
        self.world, self.intent, self.log = world, intent, log
        self.heard = []
        log.touch()

    @property
    def writes(self):
        return self.log.read_text().splitlines()

    async def start(self, command, **options):
        """A process that prints its URL."""
        child = self.world.enter_context(Child(command, stdout=subprocess.PIPE, **options))
        return child, (await asyncio.to_thread(child.process.stdout.readline)).split()[-1].decode()

    @asynccontextmanager
    async def agent(self, *flags, front="stdio", back="stdio", mode="auto"):
        profile = await self.world.profile("worker")
        env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token, "SHOP_KEY": "k"}
        server = [sys.executable, str(ROOT / "tests/support/mcp_server.py"), str(self.log), back]
        if back == "http":
            server, flags = [(await self.start(server))[1]], (*flags, "--header", "X-Shop=SHOP_KEY")
        command = [*RESCIND, "mcp", "--intent", self.intent, "--wait", "1", *flags]
        if front == "http":
            self.proxy, self.url = await self.start([*command, "--listen", "0", "--", *server], env=env)
            proxy = self.url
        else:
            proxy = StdioServerParameters(command=command[0], args=[*command[1:], "--", *server], env=env)

        async def hear(message):
            self.heard.append(type(message))

        async with Client(proxy, mode=mode, message_handler=hear) as self.client:
            yield self.client

    async def call(self, tool, **arguments):
        answer = await self.client.call_tool(tool, arguments)
        text = answer.content[0].text
        return answer.structured_content or (json.loads(text) if text.startswith("{") else text)

    async def refusal(self, tool, **arguments):
        answer = await self.client.call_tool(tool, arguments)
        told = json.loads(answer.content[0].text)
        assert answer.is_error
        # The TypeScript client raises if even an error does not fit the tool's output schema.
        assert answer.structured_content == (told if tool in ("new", ACKNOWLEDGE) else None)
        assert (told["status"], told["happened"][:16]) == ("refused", "Nothing happened")
        return told

    async def under_way(self, order):
        calling = self.world.spawn(self.call("slow", order=order))
        await until(lambda: f"slow {order}" in self.writes)
        return calling

    async def ledger(self):
        return sorted((op.effect, op.state) for op in await self.world.owner.operations(self.intent))


@pytest.fixture
async def shop(world, tmp_path):
    return Shop(world, await world.intent("Pay 500"), tmp_path / "writes.log")


@pytest.mark.parametrize(
    ("front", "mode", "back"),
    [
        ("stdio", "auto", "handshake"),
        ("stdio", "legacy", "http"),
        ("http", "auto", "http"),
        ("http", "legacy", "stdio"),
    ],
)
async def test_everything_passes_through_and_both_kinds_of_cancellation_reach_the_server(
    world, shop, front, mode, back
):
    async with shop.agent("--read-only", "look", front=front, mode=mode, back=back) as agent:
        assert agent.instructions == "Pay with care."
        assert {"pay", FETCH, ACKNOWLEDGE} < {tool.name for tool in (await agent.list_tools()).tools}
        assert [resource.name for resource in (await agent.list_resources()).resources] == ["hours"]
        assert (await agent.read_resource("shop://hours")).contents[0].text == "9 to 5"
        assert (await agent.get_prompt("greet", {"name": "Ana"})).messages[0].content.text == "Hello, Ana"

        progress = []

        async def note(*report):
            progress.append(report)

        seen = await agent.call_tool("look", progress_callback=note)
        assert seen.content[0].text == ("k" if back == "http" else "SHOP_KEY")
        assert await until(lambda: progress) == [(1, 2, "half")]

        if mode == "auto":
            async with agent.listen(tools_list_changed=True, resource_subscriptions=["shop://hours"]):
                await shop.call("grow")
                await until(lambda: types.ToolListChangedNotification in shop.heard)
                await until(lambda: back == "handshake" or types.ResourceUpdatedNotification in shop.heard)
        else:
            subscribe = types.SubscribeRequest(params=types.SubscribeRequestParams(uri="shop://hours"))
            await agent.session.send_request(subscribe, types.EmptyResult)
            await shop.call("grow")
            changes = {types.ToolListChangedNotification, types.ResourceUpdatedNotification}
            await until(lambda: changes <= set(shop.heard))
        await shop.call("new")

        (await shop.under_way("a")).cancel()
        await until(lambda: "cancelled a" in shop.writes)
        assert (await shop.call("slow", order="a"))["status"] == "unknown"

        calling = await shop.under_way("b")
        await world.owner.cancel(shop.intent)
        assert (await calling)["status"] == "unknown"
        await until(lambda: "cancelled b" in shop.writes)
        for tool in ("pay", "pay", "look", "new"):
            told = await shop.refusal(tool, order="c")
            assert (told["reason_code"], told["next"][:4]) == ("intent_cancelled", "Stop")
            assert len(told["unknown_operations"]) == 2
        await shop.refusal(ACKNOWLEDGE, version=(await shop.call(FETCH))["version"])

    assert shop.writes == ["new", "slow a", "cancelled a", "slow b", "cancelled b"]
    assert await shop.ledger() == [("grow", "committed"), ("new", "committed"), *[("slow", "ambiguous")] * 2]
    if front == "http":
        assert shop.url.startswith("http://127.0.0.1:")
        async with httpx2.AsyncClient(trust_env=False) as browser:
            page = await browser.post(shop.url, json={}, headers={"Origin": "http://elsewhere.example"})
        assert page.status_code == 403
        await asyncio.to_thread(shop.proxy.stop, 30)
        assert shop.proxy.process.returncode == 0


async def test_a_new_version_must_be_fetched_and_acknowledged_even_after_a_restart(world, shop):
    async with shop.agent("--trust-annotations"):
        calling = await shop.under_way("a")
        await world.owner.supersede(shop.intent, "Pay 450", expected_version=1)
        [key] = (await calling)["unknown_operations"]
        told = await shop.refusal("pay", order="a")
        assert (told["reason_code"], told["objective"], told["version"]) == ("stale_version", "Pay 450", 2)
        assert FETCH in told["next"]
        await world.owner.pause(shop.intent)
        assert (await shop.refusal("look"))["reason_code"] == "intent_paused"
        await world.owner.resume(shop.intent)
        assert await shop.call("look") == {"result": "SHOP_KEY"}

    async with shop.agent():
        await shop.refusal("pay", order="a")
        await shop.refusal(ACKNOWLEDGE, version=2)
        assert (await shop.call(FETCH))["operations"][0]["state"] == "unknown"
        await shop.refusal("pay", order="a")
        await world.owner.amend(shop.intent, expected_version=2, parameters={"cents": 400})
        for version in (2, 3):
            await shop.refusal(ACKNOWLEDGE, version=version)
        assert (await shop.call(FETCH))["parameters"] == {"cents": 400}
        await shop.call(ACKNOWLEDGE, version=3)

        assert (await shop.refusal("pay", order="a"))["reason_code"] == "predecessor_unresolved"
        await world.owner.resolve(shop.intent, key, "committed", reason="the shop has it")
        told = await shop.refusal("pay", order="a")
        assert (told["reason_code"], "EFFECT" in told["happened"]) == ("predecessor_committed", False)
        await shop.refusal(ACKNOWLEDGE, version=3, committed=[key])
        read = await shop.call(FETCH)
        assert (read["to_acknowledge"], read["operations"][0]["arguments"]) == ([key], {"order": "a"})
        await shop.call(ACKNOWLEDGE, version=3, committed=[key])
        await shop.call("pay", order="a", cents=400)
        # So that running it again would show at once.
        shop.log.with_suffix(".go").touch()
        assert (await shop.call("slow", order="a"))["status"] == "done"

        await world.owner.cancel(shop.intent)
        await world.owner.reopen(shop.intent, "Pay 1", expected_version=4)
        assert (await shop.refusal("pay", order="b"))["reason_code"] == "stale_version"
    assert shop.writes == ["slow a", "cancelled a", "pay a 400"]


async def test_keys_and_errors_never_let_a_write_run_twice(world, shop):
    async with shop.agent("--key", "pay=order", "--key", "fail=order", "--key", "pya=order"):
        for order in ("7", "7", "long/" * 100):
            assert await shop.call("pay", order=order) == {"result": f"pay {order} 500"}
        assert (await shop.refusal("pay", order=7, cents=1))["reason_code"] == "key_conflict"
        assert "part of its key" in (await shop.refusal("pay", order=None))["reason"]
        assert "needs the argument 'order'" in (await shop.refusal("fail"))["reason"]
        assert "no tool" in (await shop.refusal("pya"))["reason"]
        for _ in range(2):
            await shop.call("look")
        failed = await shop.client.call_tool("fail", {"order": "a"})
        told, original = (part.text for part in failed.content)
        assert (json.loads(told)["status"], "fire" in original) == ("unknown", True)
        [a] = (await shop.call("fail", order="a"))["unknown_operations"]
        [c] = set((await shop.call("fail", order="c"))["unknown_operations"]) - {a}

    await world.owner.resolve(shop.intent, c, "committed", reason="the shop has it")
    async with shop.agent("--harmless-errors", "fail", "--key", "fail=order"):
        assert (await shop.call("fail", order="c"))["status"] == "done"
        assert (await shop.call("fail", order="a"))["status"] == "unknown"
        for _ in range(2):
            assert "fire" in await shop.call("fail", order="b")
        assert (await shop.call("crash"))["status"] == "unknown"
        assert (await shop.refusal("pay", order="8"))["reason_code"] == "unavailable"
    paid = ["pay 7 500", f"pay {'long/' * 100} 500"]
    assert shop.writes == [*paid, "fail a", "fail c", "fail b", "fail b", "crash"]
    assert await shop.ledger() == [
        ("crash", "ambiguous"),
        ("fail", "ambiguous"),
        ("fail", "committed"),
        ("fail", "not_committed"),
        *[("look", "committed")] * 2,
        *[("pay", "committed")] * 2,
    ]


async def test_an_error_result_is_an_answer_and_like_calls_made_together_each_run(world, shop):
    async with shop.agent():
        for _ in range(2):
            assert "fire" in await shop.call("fail", order="a")
        both = asyncio.gather(*(shop.call("slow", order="b") for _ in range(2)))
        await until(lambda: shop.writes.count("slow b") == 2)
        shop.log.with_suffix(".go").touch()
        assert await both == [{"result": "finished"}] * 2
        assert "failed" in (await shop.call(FETCH))["operations"][0]["state"]
    receipt = await world.owner.cancel(shop.intent)
    assert (shop.writes[:2], receipt.failed, receipt.settled) == (["fail a"] * 2, 2, True)


async def test_a_write_that_finished_during_a_pause_was_answered_so_the_next_like_one_runs(world, shop):
    async with shop.agent():
        calling = await shop.under_way("a")
        await world.owner.pause(shop.intent)
        await shop.refusal("pay", order="b")
        shop.log.with_suffix(".go").touch()
        await calling
        await world.owner.resume(shop.intent)
        await shop.call("slow", order="a")
    assert shop.writes == ["slow a"] * 2


async def test_a_pause_lets_a_write_finish_and_work_goes_on_after_it_or_a_lost_lease(world, shop):
    go = shop.log.with_suffix(".go")
    async with shop.agent("--lease", "2", front="http"):
        calling = await shop.under_way("a")
        await world.owner.pause(shop.intent)
        told = await shop.refusal("pay", order="b")
        assert (told["reason_code"], "resumed" in told["next"]) == ("intent_paused", True)
        go.touch()
        assert await calling == {"result": "finished"}
        go.unlink()
        await world.owner.resume(shop.intent)
        await shop.call("pay", order="b")

        async def lapsed():
            ended = await world.events(shop.intent, "run_ended")
            return len(ended) == len(await world.events(shop.intent, "run_opened"))

        shop.proxy.freeze()
        await until(lapsed)
        shop.proxy.thaw()
        await shop.call("pay", order="c")

        calling = await shop.under_way("d")
        await world.owner.pause(shop.intent)
        await shop.refusal("pay", order="e")
        await world.owner.cancel(shop.intent)
        [key] = (await calling)["unknown_operations"]
        await until(lambda: "cancelled d" in shop.writes)
        await world.owner.resolve(shop.intent, key, "committed", reason="the shop has it")
        assert "DID TAKE EFFECT" in (await shop.refusal("slow", order="d"))["happened"]
    assert shop.writes == ["slow a", "pay b 500", "pay c 500", "slow d", "cancelled d"]
    assert {op.version for op in await world.owner.operations(shop.intent)} == {1}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--key", "pay"], "pay=order"),
        (["--key", "pay=order", "--key", "pay=cents"], "twice"),
        (["--key", "pay=order", "--read-only", "pay"], "read-only"),
        (["--header", "Authorization=RESCIND_TOKEN"], "never sent"),
        (["--timeout", "-1"], "timeout"),
        (["--timeout", "nan"], "timeout"),
        (["--wait", "-1"], "wait"),
        (["--listen", "99999"], "--listen"),
        (["--listen", "0.0.0.0:0"], "beyond loopback"),
        (["--listen", "0", "--listen-token", "NO_SUCH_VARIABLE"], "16 characters"),
        (["--listen", "0", "--listen-token", "RESCIND_TOKEN"], "Rescind's own"),
        (["--listen", "0", "--allow-host", "http://a"], "no scheme"),
        (["--allow-host", "a"], "--listen"),
        (["--agent", ""], "name"),
    ],
)
def test_a_mistake_in_an_option_is_named_before_anything_starts(arguments, says):
    with pytest.raises(rescind.Invalid, match=says):
        typer.main.get_command(app)(["--intent", "a", *arguments, "--", "true"], standalone_mode=False)


@pytest.mark.parametrize(
    ("arguments", "exits", "says"), [(["--version", "2"], 4, "no version 2"), ([], 6, "did not start")]
)
async def test_a_mistake_in_the_command_is_named(cli, shop, tmp_path, arguments, exits, says):
    missing = str(tmp_path / "no-such-server")
    assert says in await cli("mcp", "--intent", shop.intent, *arguments, "--", missing, exits=exits)


def test_a_missing_extra_is_named_and_no_other_command_needs_it():
    script = "import sys; sys.modules['mcp'] = None; from rescind_controlplane.cli import main; main()"
    command = [sys.executable, "-c", script, "mcp", "--intent", "a", "--", "true"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "'.[mcp]'" in ended.stderr) == (2, True)
