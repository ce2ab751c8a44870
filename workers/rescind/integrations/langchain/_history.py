"""Results for the calls in a thread that a stop left without one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, RemoveMessage, ToolCall, ToolMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from rescind.integrations._fencing import FILLED, Fencing
from rescind.integrations.langchain._results import message_for, restore
from rescind.tools._dangling import Filled, Missing
from rescind.tools._linked import call_digest


class Gap(NamedTuple):
    call: ToolCall
    missing: Missing
    # Where its result goes, and what was filled in there before.
    at: int
    before: ToolMessage | None = None


def last_response(messages: Sequence[Any]) -> AIMessage | None:
    return next((message for message in reversed(messages) if isinstance(message, AIMessage)), None)


def stamp_of_last(messages: Sequence[Any], stamp: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The state's stamp, if the last response is the one that it was made for, and not put there since."""
    ids = (message.id for message in reversed(messages) if isinstance(message, AIMessage))
    next(ids, None)
    return stamp if stamp and stamp.get("after") == next(ids, None) else None


def missing(response: AIMessage, call: ToolCall, stamp: Mapping[str, Any] | None) -> Missing:
    kept = stamp and {name: stamp[name] for name in ("intent", "version", "run") if name in stamp}
    alone = sum((c["name"], c["id"]) == (call["name"], call["id"]) for c in response.tool_calls) < 2
    return Missing(call["name"], call_digest(response.id, call["name"], call["id"]), kept, alone)


def gaps(messages: Sequence[Any], stamp: Mapping[str, Any] | None) -> list[Gap]:
    found = list(_gaps(messages, stamp_of_last(messages, stamp)))
    # Without ids the state does not merge messages, and a result cannot be put in its place.
    return found if found and all(getattr(message, "id", None) for message in messages) else []


def _gaps(messages: Sequence[Any], stamp: Mapping[str, Any] | None) -> Iterator[Gap]:
    starts = [at for at, message in enumerate(messages) if isinstance(message, AIMessage)]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        response, latest = messages[start], end == len(messages)
        waiting, place = list(response.tool_calls), start + 1
        for at in range(start + 1, end):
            if not isinstance(message := messages[at], ToolMessage):
                continue
            place += at == place
            if (call := next((c for c in waiting if c["id"] == message.tool_call_id), None)) is None:
                continue
            waiting.remove(call)
            # One that the model has not answered since is asked about again, so as to be acknowledged.
            filled = message.response_metadata.get(FILLED)
            if filled and (filled["open"] or filled["after"] == messages[starts[-1]].id):
                yield Gap(call, missing(response, call, filled["stamp"]), at, message)
        for call in waiting:
            if call["id"] is not None:
                yield Gap(call, missing(response, call, stamp if latest else None), place)


def update(
    fencing: Fencing, messages: Sequence[Any], found: Sequence[Gap], results: Sequence[Filled]
) -> dict[str, Any]:
    changed, added = [], []
    for gap, filled in zip(found, results, strict=True):
        if gap.before and not gap.before.response_metadata[FILLED]["open"] and not filled.operations:
            continue  # Its ledger may have been archived since.
        made = message(fencing, messages, gap.call, gap.missing, filled)
        if gap.before is None:
            added.append((gap.at, made))
        elif (made.content, made.response_metadata) != (gap.before.content, gap.before.response_metadata):
            made.id = gap.before.id
            changed.append((gap.at, made))
    if not added:
        return {"messages": [made for _, made in changed]} if changed else {}
    whole = list(messages)
    for at, made in changed:
        whole[at] = made
    for at, made in reversed(added):
        whole.insert(at, made)
    # A result must follow its call, and the state can only replace a message or add one at the end.
    return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *whole]}


def message(
    fencing: Fencing, messages: Sequence[Any], call: ToolCall, asked: Missing, filled: Filled
) -> ToolMessage:
    own = _answer(call, restore(call, filled.result[0])) if filled.result else None
    made = own or message_for(call, filled.words, failed=filled.words["status"] != "done")
    last = None if filled.open else last_response(messages)
    made.response_metadata[FILLED] = {"open": filled.open, "after": last and last.id, "stamp": asked.stamp}
    fencing.expect(filled, made.tool_call_id, made.content)
    return made


def _answer(call: ToolCall, result: Any) -> ToolMessage | None:
    """The rest of a command was the stopped work's plan, and is not carried out."""
    if isinstance(result, Command) and isinstance(result.update, dict):
        result = result.update.get("messages")
    if isinstance(result, list):
        return next(filter(None, (_answer(call, each) for each in result)), None)
    return result if isinstance(result, ToolMessage) and result.tool_call_id == call["id"] else None
