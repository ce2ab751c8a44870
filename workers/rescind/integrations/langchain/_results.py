"""A tool's result as the ledger keeps it, and as a message again."""

import json
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langgraph.types import Command
from pydantic_core import to_jsonable_python


def recorded(result: Any) -> Any:
    """An artifact may be anything. The ledger keeps what it can of that."""
    if isinstance(result, ToolMessage):
        return result.model_dump(mode="json", exclude={"artifact"}) | {"artifact": result.artifact}
    return to_jsonable_python(result)


def restore(call: ToolCall, result: Any) -> Any:
    """A replay's result comes as JSON, and may have been the answer to another call id."""
    match result:
        case ToolMessage() | Command():
            return result
        case {"type": "tool", "tool_call_id": _}:
            return ToolMessage(**result | {"tool_call_id": call["id"], "id": None})
        case {"graph": graph, "update": update, "goto": goto}:
            if isinstance(update, dict) and isinstance(messages := update.get("messages"), list):
                answers = [isinstance(m, dict) and m.get("type") == "tool" for m in messages]
                if any(answers):
                    last = max(n for n, answer in enumerate(answers) if answer)
                    messages[last] = restore(call, messages[last])
            return Command(graph=graph, update=update, goto=goto)
        case [ToolMessage() | Command() | {"tool_call_id": _} | {"goto": _}, *_]:
            return [restore(call, each) for each in result]
    # What a seal, a probe or a person gave as the result.
    return message_for(call, result)


def message_for(call: ToolCall, content: object, *, failed: bool = False) -> ToolMessage:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return ToolMessage(
        text, name=call["name"], tool_call_id=call["id"], status="error" if failed else "success"
    )
