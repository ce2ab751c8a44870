"""An erasure takes content that came through a gateway, a framework's tool call or a hook."""

from langchain.agents import create_agent
from langchain_core.tools import tool

import rescind
from benchmarks.frameworks.agents import LangChain
from rescind.integrations import langchain
from rescind.tools import ToolGate
from tests.support.harness import perform
from tests.support.hooked import hooked, ledger
from tests.support.personal import keys_with, new_marker, pay, reads_with


async def through_a_gateway(world, id, marker, folder):
    await world.connect("gateway", effects=[pay])
    agent = await world.connect(grants=[rescind.Grant(remote=True)])
    assert await perform(agent, id, pay(marker), "paid") == {"paid": marker}


async def through_a_framework(world, id, marker, folder):
    @tool(description="Greet")
    def greet(name: str) -> str:
        return f"hello {name}"

    model = LangChain([], [[("greet", {"name": marker})]]).model()
    async with (await world.connect()).run(id, version=1) as run:
        agent = create_agent(model, [greet], middleware=[langchain.Fence(ToolGate(run))])
        await agent.ainvoke({"messages": [marker]})


async def through_hooks(world, id, marker, folder):
    hooks = await hooked(world, folder, id)
    edit = await hooks.admitted("Edit", {"file_path": f"/home/{marker}", "new_string": marker})
    await hooks.send("PostToolUse", **edit, tool_response={"content": marker})
    failing = await hooks.admitted("Bash", {"command": f"grep {marker}"})
    await hooks.send("PostToolUseFailure", **failing, error=f"Exit code 1\n{marker}")
    await ledger(world, id, 2)
    await hooks.runs.close()


async def test_it_is_gone_whichever_way_it_came(world, tmp_path):
    admin = await world.connect("admin")
    for fill in (through_a_gateway, through_a_framework, through_hooks):
        id, marker = await world.intent(), new_marker()
        await fill(world, id, marker, tmp_path)
        await world.owner.cancel(id)
        assert keys_with(world.deployment, marker), fill
        assert (await admin.erase(id, reason="asked")).done
        assert (keys_with(world.deployment, marker), await reads_with(admin, id, marker)) == ([], []), fill
