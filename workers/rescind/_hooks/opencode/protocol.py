"""The events that plugin.mjs sends from inside opencode."""

import re
from typing import Any, Literal

import msgspec

from rescind._hooks import endings
from rescind._hooks.session import Call, Ending, Kind, Session
from rescind_fence.errors import RescindError

# These change nothing beyond the agent's own session. The calls of a `task` pass the plugin themselves.
_READS = """
    read glob grep list lsp webfetch websearch codesearch list_mcp_resources list_mcp_resource_templates
    read_mcp_resource todowrite todoread question skill plan_enter plan_exit task invalid
"""
_KINDS = dict.fromkeys(_READS.split(), Kind.READ) | {"bash": Kind.SHELL}
_EDITS = ("edit", "write", "apply_patch")
_NOT_STARTED = re.compile(
    r"The user rejected permission to use this|The user has specified a rule which prevents you"
    r"|The \w+ tool was called with invalid arguments"
)


class _Event(msgspec.Struct):
    event: Literal["before", "after", "error", "withdrawn", "between"]
    # opencode's session, of which each sub-agent has its own.
    agent: str
    id: str = ""
    tool: str = ""
    arguments: dict[str, Any] = {}
    exit: Any = None
    # An MCP tool's result. The output of a command or an edit has the contents of files, and is not sent.
    content: Any = None
    error: str = ""
    interrupted: bool = False


class Protocol:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def __call__(self, given: dict[str, Any]) -> dict[str, Any]:
        event, session = msgspec.convert(given, _Event), self._session
        match event.event:
            case "before":
                return await self._admit(event)
            case "after":
                await session.after(event.id, *_result(event))
            case "error":
                await session.after(event.id, *_failure(event))
            case "withdrawn":
                await session.after(event.id, Ending.NOT_RUN, "it was interrupted before it started")
            case "between":
                for call in session.under_way(event.agent):
                    await session.after(call.id, Ending.UNKNOWN, "the host did not report how it ended")
                # What a plugin adds to a request is not kept for the next one. A refusal is.
                await session.between(event.agent)
        return {}

    async def _admit(self, event: _Event) -> dict[str, Any]:
        if not (event.tool and event.id):
            raise ValueError("the call has no tool or no id")
        call = Call(event.id, event.tool, event.arguments, _KINDS.get(event.tool, Kind.WRITE), event.agent)
        try:
            refusal = await self._session.before(call)
        except RescindError as error:
            refusal = f"Rescind: this call was not run, since {error}."
        if refusal is not None:
            return {"refusal": refusal}
        return {"run": True, "recorded": any(it is call for it in self._session.under_way(event.agent))}


def _result(event: _Event) -> tuple[Ending, Any]:
    if event.tool != "bash" or event.exit == 0:
        return Ending.DONE, event.content
    if endings.of_status(event.exit) is Ending.UNKNOWN:
        return Ending.UNKNOWN, "the command was cut short"
    return Ending.FAILED, f"Exit code {event.exit}"


def _failure(event: _Event) -> tuple[Ending, str]:
    edit = event.tool in _EDITS
    if event.interrupted:
        return Ending.UNKNOWN, "it was interrupted"
    if _NOT_STARTED.match(event.error):
        # Any other tool may ask for permission half way, or pass these words on from elsewhere.
        built_in = edit or event.tool == "bash"
        return Ending.NOT_RUN if built_in else Ending.FAILED, "the host denied it, or its arguments"
    if edit:
        # The lines that follow may quote the file.
        return Ending.FAILED, event.error.partition("\n")[0]
    # A name does not say whether a tool is an MCP server's. A command that throws has given no status.
    return endings.of_mcp_error(event.error), event.error
