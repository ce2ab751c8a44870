"""Claude Code's hook events, which the Claude Agent SDK shares."""

import re
from pathlib import Path
from typing import Any

import msgspec

from rescind._hooks.claude_code import settings
from rescind._hooks.session import Call, Ending, Kind, Session
from rescind_fence.errors import RescindError

# These change nothing beyond the agent's own session. A sub-agent's calls have hooks of their own.
_READS = """
    Read Glob Grep LSP WebFetch WebSearch ToolSearch ListMcpResourcesTool ReadMcpResourceTool
    ReadMcpResourceDirTool TodoWrite TaskCreate TaskUpdate TaskGet TaskList TaskOutput AskUserQuestion
    EnterPlanMode ExitPlanMode StructuredOutput Skill Agent Task SubagentHandback
"""
_KINDS = dict.fromkeys(_READS.split(), Kind.READ) | dict.fromkeys(
    ("Bash", "PowerShell", "Monitor"), Kind.SHELL
)
# Their work goes on where no hook reaches.
_ELSEWHERE = ("RemoteTrigger", "CronCreate")
# The host's own words for a call that it did not start.
_DENIED = re.compile(
    r"PreToolUse:\S+ hook |Permission to use .* has been denied|Claude requested permissions? to ", re.DOTALL
)
_NO_ANSWER = re.compile(
    r"timed? ?out|connection (closed|lost|reset)|abort|interrupt|-3200[01]", re.IGNORECASE
)
# By SIGINT, SIGKILL or SIGTERM.
_KILLED = re.compile(r"Exit code 1(30|37|43)\b|Command timed out")
_BACKGROUND = "It was started in the background. How it ended is not known."


class _Reported(msgspec.Struct):
    tool_use_id: str
    tool_response: Any = None


class _Event(msgspec.Struct):
    hook_event_name: str
    session_id: str
    agent_id: str | None = None
    tool_name: str = ""
    tool_use_id: str = ""
    tool_input: dict[str, Any] = {}
    tool_response: Any = None
    tool_calls: list[_Reported] = []
    error: Any = ""
    is_interrupt: bool | None = None
    reason: Any = ""
    file_path: str | None = None

    @property
    def agent(self) -> str:
        # A shell command may start a second Claude Code, which inherits the way to this session.
        return f"{self.session_id} {self.agent_id or ''}"

    def id(self, tool_use_id: str) -> str:
        return f"{self.agent} {tool_use_id}"


class Protocol:
    def __init__(self, session: Session) -> None:
        self._session = session
        # By agent: the open calls for which the host has asked for permission.
        self._asked: dict[str, set[str]] = {}
        self._set_up = settings.is_installed(Path.cwd())

    async def __call__(self, given: dict[str, Any]) -> dict[str, Any]:
        event = msgspec.convert(given, _Event)
        name, session = event.hook_event_name, self._session
        match name:
            case "PreToolUse" | "PreSkillShellCommand":
                # Never "allow", which would skip the host's own question to the user.
                if refusal := await self._admit(event):
                    return _specific(name, permissionDecision="deny", permissionDecisionReason=refusal)
            case "PostToolUse":
                await self._done(event)
            case "PostToolUseFailure":
                await session.after(event.id(event.tool_use_id), *_failure(event))
            case "PermissionRequest":
                self._note_question(event)
            case "PermissionDenied":
                await session.after(event.id(event.tool_use_id), Ending.NOT_RUN, "the host denied it")
            case "PostToolBatch" | "UserPromptSubmit":
                await self._unreported(event)
                if news := await session.between(event.agent, can_tell=True):
                    return _specific(name, additionalContext=news)
            case "Stop" | "StopFailure" | "SubagentStop" | "Interrupt" | "SessionEnd":
                await self._turn_ended(event)
            case "ConfigChange":
                if event.file_path and settings.would_unhook(Path(event.file_path), set_up=self._set_up):
                    return {"decision": "block", "reason": "This would switch Rescind's hooks off."}
            case _:
                raise ValueError(f"{name!r} is not an event that Rescind has a hook for")
        return {}

    async def _admit(self, event: _Event) -> str | None:
        tool, arguments = event.tool_name, event.tool_input
        if not (tool and event.tool_use_id):
            raise ValueError("the call has no tool or no id")
        kind, isolation = _KINDS.get(tool, Kind.WRITE), arguments.get("isolation")
        if tool in ("Agent", "Task") and isolation:
            kind = Kind.WRITE
        outside = [f"what {tool} started elsewhere"] if tool in _ELSEWHERE or isolation == "remote" else []
        call = Call(event.id(event.tool_use_id), tool, arguments, kind, event.agent, outside)
        try:
            refusal = await self._session.before(call)
        except RescindError as error:
            return f"Rescind: this call was not run, since {error}."
        if event.hook_event_name == "PreSkillShellCommand":
            # No hook follows it.
            result = "A skill handed it to the shell. How it ended is not known."
            await self._session.after(call.id, Ending.DONE, result)
        return refusal

    async def _done(self, event: _Event) -> None:
        id, response = event.id(event.tool_use_id), event.tool_response
        if (call := next((c for c in self._session.under_way(event.agent) if c.id == id), None)) is None:
            return
        details = response if call.kind is Kind.SHELL and isinstance(response, dict) else {}
        if details.get("interrupted"):
            await self._session.after(id, Ending.UNKNOWN, "the command was interrupted")
            return
        # The output of a command or an edit has the contents of files, which the ledger is no place for.
        result = response if call.tool.startswith("mcp__") else details.get("gitOperation")
        outside = []
        if details.get("backgroundTaskId") or call.tool == "Monitor":
            result, outside = _BACKGROUND, ["commands in the background"]
        if any(event.tool_input.get(name) != value for name, value in call.arguments.items()):
            outside.append(f"a call of {call.tool} whose arguments were changed after it was admitted")
        await self._session.after(id, Ending.DONE, result, outside)

    def _note_question(self, event: _Event) -> None:
        """The event has no id, so it counts only if it fits one call."""
        calls = self._session.under_way(event.agent)
        fitting = [c.id for c in calls if (c.tool, c.arguments) == (event.tool_name, event.tool_input)]
        if len(fitting) == 1:
            self._asked.setdefault(event.agent, set()).update(fitting)

    async def _unreported(self, event: _Event) -> None:
        """A call that the host denies has no report of its own. Nor has one whose report was lost."""
        asked = self._asked.get(event.agent, set())
        for call in event.tool_calls:
            id, text = event.id(call.tool_use_id), str(call.tool_response)
            if _DENIED.match(text):
                await self._session.after(id, Ending.NOT_RUN, "the host denied it")
            elif id in asked and "interrupted" not in text:
                # A denial can be in any words, so these do not prove one.
                await self._session.after(id, Ending.FAILED, "the host asked for permission, and gave up")
            else:
                await self._session.after(id, Ending.UNKNOWN, "the host did not report how it ended")
            asked.discard(id)
        if not asked:
            self._asked.pop(event.agent, None)

    async def _turn_ended(self, event: _Event) -> None:
        asked = self._asked.pop(event.agent, set())
        calls = self._session.under_way(event.agent)
        waiting = [call.id for call in calls if call.id in asked]
        if (event.hook_event_name, event.reason, len(waiting)) == ("Interrupt", "permission_denied", 1):
            await self._session.after(waiting[0], Ending.NOT_RUN, "permission was denied")
        for call in calls:
            await self._session.after(call.id, Ending.UNKNOWN, "the turn ended before it was reported")


def _failure(event: _Event) -> tuple[Ending, str]:
    error = str(event.error)
    # A command's own output follows the first line.
    shell = _KINDS.get(event.tool_name) is Kind.SHELL
    error = error.partition("\n")[0] if shell else error
    cut_short = event.is_interrupt or (_KILLED.match(error) if shell else _NO_ANSWER.search(error))
    return Ending.UNKNOWN if cut_short else Ending.FAILED, error


def _specific(event: str, **fields: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}
