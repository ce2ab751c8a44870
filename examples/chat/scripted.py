"""Stands in for a model. Like a real one, it knows only its instructions and the messages that it is sent."""

import asyncio
import json
import re

from pydantic_ai.messages import ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

PRICE = 4000
HELP = (
    "I am a script, and I know one job. Ask me to refund order 881, and a reviewer will be asked to approve. "
    "Press Stop or say “no, only half” at any point, and I will tell you what had been paid by then."
)


def reply(messages, instructions):
    """Returns what to say, and the arguments of a refund to make, if any."""
    parts = [part for message in messages for part in message.parts]
    said = [part.content.lower() for part in parts if isinstance(part, UserPromptPart)]
    results = [part.content for part in parts if isinstance(part, ToolReturnPart)]
    paid = re.search(r"Paid (\d+) cents", f"{instructions} {results}")
    amount = paid and f"${int(paid[1]) / 100:.2f}"

    if isinstance(parts[-1], ToolReturnPart):
        if paid:
            return f"I have refunded {amount}.", None
        if "approval_required" in results[-1].get("reason", ""):
            return "No reviewer has approved it yet, so I have not paid.", None
        if results[-1]["status"] == "refused":
            return f"I have not made the refund: {results[-1]['reason']}", None
        return "I cannot tell whether the refund was paid, so I will not try it again.", None
    if paid:
        return f"{amount} had already been refunded, so I have paid nothing more.", None
    if "UNKNOWN" in instructions:
        return "The earlier refund may still go through, so I have not made another. Ask me again soon.", None

    wish = next((text for text in reversed(said) if text != "go on."), "")
    orders = re.findall(r"order (\d+)", " ".join(said))
    if orders[-1:] != ["881"] or not re.search("refund|half", wish):
        return HELP, None
    cents = PRICE // 2 if "half" in wish else PRICE
    return f"I will refund ${cents / 100:.2f} for order 881. ", {"order": "881", "cents": cents}


async def stream(messages, info):
    words, refund = reply(messages, info.instructions)
    for word in re.findall(r"\S+\s*", words):
        await asyncio.sleep(0.05)
        yield word
    if refund:
        yield {1: DeltaToolCall("refund", json.dumps(refund))}


model = FunctionModel(stream_function=stream)
