"""Results for the calls in a request's input that a stop left without one.

The SDK's items have no room for a stamp, so a call is known by what the model wrote. Nor does the SDK keep
what is added here: it is added to each request.
"""

import json
from typing import Any

from agents import ItemHelpers
from openai.types.responses import ResponseFunctionToolCall

from rescind.integrations._fencing import Fencing
from rescind.tools._dangling import Filled, Missing
from rescind.tools._linked import call_digest
from rescind.tools._telling import trim

_REMEMBERED = 256


def digest_of(name: str, call_id: str, arguments: str) -> str:
    return call_digest(arguments, name, call_id)


class History:
    def __init__(self, fencing: Fencing) -> None:
        self._fencing = fencing
        self._known: dict[str, Filled] = {}

    async def fill(self, items: list[Any]) -> None:
        plain = [item for item in items if isinstance(item, dict)]
        answered = {item.get("call_id") for item in plain if item.get("type") == "function_call_output"}
        # The SDK lets the output of an asynchronous call come later.
        calls = [
            (item, Missing(item["name"], digest_of(item["name"], item["call_id"], item["arguments"])))
            for item in plain
            if item.get("type") == "function_call"
            and item["call_id"] not in answered
            and not item.get("async")
        ]
        known = {call.call: self._known.get(call.call) for _, call in calls}
        if asked := [call for _, call in calls if (filled := known[call.call]) is None or filled.open]:
            results = await self._fencing.gate._fill(asked, wait=None in known.values())
            known |= {call.call: filled for call, filled in zip(asked, results, strict=True)}
        for item, call in reversed(calls):
            filled = known[call.call]
            assert filled is not None
            made = _output(item, filled)
            if filled is not self._known.get(call.call):
                self._fencing.expect(filled, item["call_id"], made["output"])
            self._known[call.call] = filled
            at = next(n for n, other in enumerate(items) if other is item)
            while at < len(items) and _is_a_call(items[at]):
                at += 1
            items.insert(at, made)
        trim(self._known, max(_REMEMBERED, len(calls)))


def _is_a_call(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "function_call"


def _output(item: dict[str, Any], filled: Filled) -> Any:
    result = filled.result[0] if filled.result else json.dumps(filled.words, ensure_ascii=False)
    return ItemHelpers.tool_call_output_item(ResponseFunctionToolCall.model_construct(**item), result)
