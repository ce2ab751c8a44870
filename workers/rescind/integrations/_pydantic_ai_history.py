"""A pydantic-ai message history: its stamps, and results for the calls that a stop left without one."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_ai import ToolReturn
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RetryPromptPart,
    ToolCallPart,
    ToolReturnPart,
    tool_return_content_ta,
)

from rescind.integrations._fencing import FILLED, STAMP, Fencing
from rescind.tools._dangling import Filled, Missing
from rescind.tools._linked import call_digest

# Beside the stamp, in a message's metadata.
POSITION = "rescind_position"
# Beside them too: the names of the request's output tools.
OUTSIDE = "rescind_outside"


class _Gap(NamedTuple):
    # The place of its response.
    at: int
    call: ToolCallPart
    # What stands in for its result, and the place of the request that has it.
    part: ToolReturnPart | None = None
    part_at: int = 0


def stamp_of(messages: list[ModelMessage]) -> Any:
    return next((m.metadata[STAMP] for m in reversed(messages) if m.metadata and STAMP in m.metadata), None)


def last_response(messages: list[ModelMessage]) -> int:
    return next((n for n in reversed(range(len(messages))) if isinstance(messages[n], ModelResponse)), -1)


def metadata_of(messages: list[ModelMessage], at: int) -> dict[str, Any]:
    """Of the response there. One that was cut short has none, but its request has."""
    kept = (message.metadata or {} for message in reversed(messages[max(at - 1, 0) : at + 1]))
    return next((metadata for metadata in kept if metadata.get(POSITION)), {})


def missing(messages: list[ModelMessage], at: int, name: str, call_id: str | None) -> Missing:
    metadata = metadata_of(messages, at)
    response = messages[at] if at >= 0 else None
    calls = response.tool_calls if isinstance(response, ModelResponse) else []
    alone = sum((call.tool_name, call.tool_call_id) == (name, call_id) for call in calls) < 2
    digest = call_digest(metadata.get(POSITION), name, call_id)
    return Missing(name, digest, metadata.get(STAMP), alone, name not in metadata.get(OUTSIDE, ()))


def restored(recorded: Any) -> Any:
    load: Any = tool_return_content_ta.validate_python
    if isinstance(recorded, dict) and recorded.get("kind") == "tool-return" and "return_value" in recorded:
        return ToolReturn(
            **recorded | {part: load(recorded.get(part)) for part in ("return_value", "content")}
        )
    return load(recorded)


async def fill(fencing: Fencing, messages: list[ModelMessage], *, pending: bool) -> None:
    """With `pending`, the calls that the last response still waits for are not going to be made either."""
    if not (gaps := list(_gaps(messages, pending))):
        return
    calls = [missing(messages, gap.at, gap.call.tool_name, gap.call.tool_call_id) for gap in gaps]
    results = await fencing.gate._fill(calls, wait=any(not _was_filled(gap.part) for gap in gaps))
    added: dict[int, list[ToolReturnPart]] = {}
    for gap, filled in zip(gaps, results, strict=True):
        if (mark := _was_filled(gap.part)) and not (mark["open"] or filled.operations):
            continue  # Its ledger may have been archived since.
        part = _part(messages[gap.at], gap.call, filled)
        part.metadata = {FILLED: {"open": filled.open, "after": _latest_answer(messages)}}
        fencing.expect(filled, part.tool_call_id, part.content)
        if gap.part is None:
            added.setdefault(gap.at, []).append(part)
        else:
            request = messages[gap.part_at]
            parts: Any = [part if old is gap.part else old for old in request.parts]
            messages[gap.part_at] = replace(request, parts=parts)
    for at in sorted(added, reverse=True):
        if at + 1 < len(messages) and isinstance(request := messages[at + 1], ModelRequest):
            answers = (n + 1 for n, part in enumerate(request.parts) if _answers(part))
            cut = max(answers, default=0)
            messages[at + 1] = replace(
                request, parts=[*request.parts[:cut], *added[at], *request.parts[cut:]]
            )
        else:
            messages.insert(at + 1, ModelRequest(added[at]))


def _gaps(messages: list[ModelMessage], pending: bool) -> Iterator[_Gap]:
    waiting: list[_Gap] = []
    latest = _latest_answer(messages)
    for at, message in enumerate(messages):
        if isinstance(message, ModelResponse):
            waiting += (_Gap(at, call) for call in message.tool_calls)
            continue
        for part in filter(_answers, message.parts):
            if (gap := _answered_by(part, waiting)) is None:
                continue
            waiting[:] = (other for other in waiting if other is not gap)
            if not isinstance(part, ToolReturnPart):
                continue
            # One that the model has not answered since is asked about again, so as to be acknowledged.
            mark = _was_filled(part)
            if (mark["open"] or mark["after"] == latest) if mark else part.outcome == "interrupted":
                yield _Gap(gap.at, gap.call, part, at)
    last = last_response(messages)
    yield from (gap for gap in waiting if pending or gap.at != last)


def _latest_answer(messages: list[ModelMessage]) -> str | None:
    answers = (m for m in reversed(messages) if isinstance(m, ModelResponse) and m.state == "complete")
    return next(((answer.metadata or {}).get(POSITION) for answer in answers), None)


def _answered_by(part: Any, waiting: Collection[_Gap]) -> _Gap | None:
    """Ids are used again, so a result is for the latest response that has its id."""
    alike = (gap for gap in waiting if gap.call.tool_call_id == part.tool_call_id)
    return max(alike, key=lambda gap: (gap.at, gap.call.tool_name == part.tool_name), default=None)


def _answers(part: object) -> bool:
    return isinstance(part, ToolReturnPart) or (isinstance(part, RetryPromptPart) and bool(part.tool_name))


def _was_filled(part: ToolReturnPart | None) -> dict[str, Any] | None:
    return part.metadata.get(FILLED) if part and isinstance(part.metadata, dict) else None


def _part(response: Any, call: ToolCallPart, filled: Filled) -> ToolReturnPart:
    content = restored(filled.result[0]) if filled.result else filled.words
    if isinstance(content, ToolReturn):
        more = [content.content] if isinstance(content.content, str) else content.content
        content = [content.return_value, *more] if more else content.return_value
    return ToolReturnPart(
        call.tool_name,
        content,
        call.tool_call_id,
        tool_kind=call.tool_kind,
        timestamp=response.timestamp,
        outcome="success" if filled.words["status"] == "done" else "interrupted",
    )
