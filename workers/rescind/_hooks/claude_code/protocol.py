"""Claude Code's hook events, which the Claude Agent SDK shares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rescind._hooks import endings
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
# The host writes the results of these. Any other tool's may be in any words, those of a denial included.
_EDITS = ("Edit", "Write", "NotebookEdit")
# The host's words for a call that it did not start.
_DENIED = r"PreToolUse:{0} hook |Permission to use {0} .*has been denied|Claude requested permissions? to "
_NO_ANSWER = re.compile(
    r"timed? ?out|connection (closed|lost|reset)|abort|interrupt|-3200[01]", re.IGNORECASE
)
_STATUS = re.compile(r"Exit code (\d{1,9})\b")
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


@dataclass
class _Question:
    """The host has asked for permission for a call, which may be one that is not recorded."""

    agent: str
    tool: str
    arguments: dict[str, Any]
    # Of the one open call that it fits.
    id: str | None
    # No other was open with it, so a denial can only be its own.
    alone: bool


class Protocol:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._questions: list[_Question] = []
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
        self._questions = [it for it in self._questions if it.id != id]
        if (call := next((c for c in self._session.under_way(event.agent) if c.id == id), None)) is None:
            return
        details = response if call.kind is Kind.SHELL and isinstance(response, dict) else {}
        if details.get("interrupted"):
            await self._session.after(id, Ending.UNKNOWN, "the command was interrupted")
            return
        if details.get("returnCodeInterpretation") or details.get("exitMeaning"):
            # The host takes status 1 for an answer if the last command is a grep or the like, even if
            # an earlier command gave it.
            await self._session.after(id, Ending.FAILED, "Exit code 1")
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
        """The event has no id, so it is taken for a call's only if it fits no other."""
        asked = event.agent, event.tool_name, event.tool_input
        # A hook that is set up in two places is run twice.
        if any((it.agent, it.tool, it.arguments) == asked for it in self._questions):
            return
        fitting = [
            c.id for c in self._session.under_way(event.agent) if (c.agent, c.tool, c.arguments) == asked
        ]
        # A sub-agent's count too, since a denial there interrupts the whole turn.
        others = [it for it in self._questions if it.agent.split(" ")[0] == event.session_id]
        for other in others:
            other.alone = False
        self._questions.append(_Question(*asked, fitting[0] if len(fitting) == 1 else None, not others))

    def _take_questions(self, agent: str) -> list[_Question]:
        taken = [it for it in self._questions if it.agent == agent]
        self._questions = [it for it in self._questions if it.agent != agent]
        return taken

    async def _unreported(self, event: _Event) -> None:
        """A call that the host denies has no report of its own. Nor has one whose report was lost."""
        if not event.tool_calls:
            return
        asked = {question.id for question in self._take_questions(event.agent)}
        calls = {call.id: call for call in self._session.under_way(event.agent)}
        for reported in event.tool_calls:
            if call := calls.get(event.id(reported.tool_use_id)):
                await self._session.after(
                    call.id, *_guess(call, str(reported.tool_response), call.id in asked)
                )

    async def _turn_ended(self, event: _Event) -> None:
        denied = (event.hook_event_name, event.reason) == ("Interrupt", "permission_denied")
        for question in self._take_questions(event.agent):
            if denied and question.alone and question.id:
                await self._session.after(question.id, Ending.NOT_RUN, "permission was denied")
        for call in self._session.under_way(event.agent):
            await self._session.after(call.id, Ending.UNKNOWN, "the turn ended before it was reported")


def _guess(call: Call, text: str, asked: bool) -> tuple[Ending, str]:
    """`text` is what the model was given: a denial, or the tool's own output if its report was lost."""
    denial = re.match(_DENIED.format(re.escape(call.tool)), text, re.DOTALL)
    by_rule = f"Permission to use {call.tool} with command {call.arguments.get('command')} has been denied."
    if (denial and call.tool in _EDITS) or (call.kind is Kind.SHELL and text == by_rule):
        return Ending.NOT_RUN, "the host denied it"
    if denial:
        return Ending.FAILED, "it seems that the host denied it"
    if asked and "interrupted" not in text:
        # A denial can be in any words, so these do not prove one.
        return Ending.FAILED, "the host asked for permission, and gave up"
    return Ending.UNKNOWN, "the host did not report how it ended"


def _failure(event: _Event) -> tuple[Ending, str]:
    error = str(event.error)
    if _KINDS.get(event.tool_name) is Kind.SHELL:
        # A command's own output follows the first line.
        error = error.partition("\n")[0]
    if event.is_interrupt:
        return Ending.UNKNOWN, error
    if event.tool_name.startswith("mcp__"):
        return endings.of_mcp_error(error), error
    if status := _STATUS.match(error):
        return endings.of_status(int(status[1])), error
    return Ending.UNKNOWN if _NO_ANSWER.search(error) else Ending.FAILED, error


def _specific(event: str, **fields: str) -> dict[str, Any]:
    return {"hookSpecificOutput": {"hookEventName": event, **fields}}
