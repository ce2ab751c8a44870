"""An agent of the Claude Agent SDK, fenced as the manual shows. It takes an intent and some prompts."""

import asyncio
import sys

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    HookMatcher,
    PermissionResultDeny,
    create_sdk_mcp_server,
    tool,
)

import rescind
from rescind.integrations.claude_agent_sdk import fence


@tool("refund", "Refund an order.", {"cents": int})
async def refund(arguments):
    print("refunded", arguments["cents"], flush=True)
    return {"content": [{"type": "text", "text": "refund 1"}]}


asked = asyncio.Queue()


async def note_question(event, call_id, context):
    asked.put_nowait(event)
    return {}


async def ask_the_user(name, arguments, context):
    # The host runs its hooks beside this. An answer that is quicker than a person's could come before them.
    await asked.get()
    return PermissionResultDeny(message="Not today", interrupt=arguments["content"] == "and stop")


async def main(intent, *prompts):
    options = ClaudeAgentOptions(
        allowed_tools=["Bash", "mcp__shop__refund"],
        permission_mode="default",
        can_use_tool=ask_the_user,
        hooks={"PermissionRequest": [HookMatcher(hooks=[note_question])]},
        mcp_servers={"shop": create_sdk_mcp_server("shop", tools=[refund])},
    )
    async with rescind.connect() as client:
        try:
            async with (
                fence(client, intent, version=1) as fenced,
                ClaudeSDKClient(fenced.options(options)) as agent,
            ):
                for prompt in prompts:
                    await agent.query(prompt)
                    async for _ in agent.receive_response():
                        pass
        except rescind.Revoked as stop:
            print(stop.kind)


asyncio.run(main(*sys.argv[1:]))
