"""A support chat whose agent can refund an order. Each line that is here for Rescind is marked."""

import contextlib
import os
from pathlib import Path

import bank
import scripted
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, capture_run_messages
from pydantic_ai.messages import FunctionToolCallEvent
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

import rescind  # Rescind
from rescind.integrations.pydantic_ai import Fence  # Rescind
from rescind.integrations.starlette import TurnResponse  # Rescind
from rescind.tools import Tool, ToolGate  # Rescind

INSTRUCTIONS = "You handle refunds for a shop. Order 881 is a kettle that cost 4000 cents. Answer briefly."


def refund(order: str, cents: int) -> str:
    """Pay a customer back for an order. An order can be refunded once."""
    return f"Paid {cents} cents, as {bank.pay(int(os.environ['CHAT_BANK_PORT']), order, cents)}"


# A reviewer approves each refund, and a chat refunds an order at most once.
TOOLS = {"refund": Tool(hold=True, key=lambda order, cents: f"refund {order}")}  # Rescind


async def send(request):
    """Answer a message. With no text, go on with the turn, which can then use an approval that came late."""
    state, (chat, id), text = request.state, ids(request), await text_of(request)

    async def answer(turn):  # Rescind
        history = state.histories.get(chat)
        with capture_run_messages() as messages:
            try:
                async with state.agent.run_stream_events(
                    "Go on." if text is None else text,
                    message_history=history,
                    instructions=turn.briefing,  # Rescind
                    capabilities=[Fence(ToolGate(turn, TOOLS))],  # Rescind
                ) as events:
                    async for event in events:
                        if item := shown(event):
                            yield item
            finally:
                state.histories[chat] = messages or history

    return TurnResponse(state.rescind, chat, text, answer, id=id)  # Rescind


async def stop(request):  # Rescind
    await request.state.rescind.stop_turn(*ids(request), reason="Stop was pressed")  # Rescind
    return Response(status_code=204)  # Rescind


def shown(event):
    """What the page gets of one of the agent's events, if anything."""
    match event:
        case PartStartEvent(part=TextPart(content=words)):
            return {"words": words}
        case PartDeltaEvent(delta=TextPartDelta(content_delta=words)):
            return {"words": words}
        case FunctionToolCallEvent(part=call):
            return {"tool": call.tool_name}


def ids(request):
    return str(request.path_params["chat"]), str(request.path_params["message"])


async def text_of(request):
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if isinstance(text := (await request.json())["text"], str | None):
            return text
    raise HTTPException(400, 'the body must be a JSON object whose "text" is a string or null')


@contextlib.asynccontextmanager
async def lifespan(app):
    agent = Agent(os.environ.get("CHAT_MODEL") or scripted.model, instructions=INSTRUCTIONS, tools=[refund])
    # With several replicas, these would be in a database.
    histories = {}
    async with rescind.connect() as client:  # Rescind
        yield {"agent": agent, "histories": histories, "rescind": client}  # Rescind


routes = [
    Route("/chats/{chat:uuid}/{message:uuid}", send, methods=["POST"]),
    Route("/chats/{chat:uuid}/{message:uuid}/stop", stop, methods=["POST"]),  # Rescind
    Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
]
app = Starlette(routes=routes, lifespan=lifespan)
