"""What the proxy tells the model: the two tools that it adds, and why a call gave no result."""

import asyncio
import contextlib
import json
from typing import Any

import anyio
import msgspec
from mcp import types

from rescind._client.client import Client
from rescind._connection.connected import every
from rescind._errors import Refused, Revoked
from rescind._mcp.agents import Agent
from rescind._mcp.authority import Authority
from rescind._mcp.connection import NotSent
from rescind._mcp.settings import Settings
from rescind.tools import _advice
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model import call_keys
from rescind_fence.model.acknowledgements import Seen
from rescind_fence.model.intents import ENDINGS, SUSPENSIONS, Intent, Revocation, StopKind
from rescind_fence.model.operations import Evidence, ListOperations, OperationEntry, State
from rescind_fence.model.refusals import ReasonCode

FETCH = types.Tool(
    name="rescind_get_intent",
    description="Read what is wanted now, and what has already been done towards it.",
    input_schema={"type": "object", "properties": {}},
    annotations=types.ToolAnnotations(read_only_hint=True),
)
ACKNOWLEDGE = types.Tool(
    name="rescind_acknowledge",
    description=f"Confirm that you have read a version with {FETCH.name}, and have planned again for it.",
    input_schema={
        "type": "object",
        "properties": {
            "version": {"type": "integer"},
            "committed": {
                "type": "array",
                "items": {"type": "string"},
                "description": "The keys in `to_acknowledge`, once your plan allows for what they did.",
            },
        },
        "required": ["version"],
    },
    annotations=types.ToolAnnotations(destructive_hint=False, idempotent_hint=True),
)

_IN_DOUBT = (State.IN_FLIGHT, State.AMBIGUOUS, State.NOT_FOUND, State.PARTIAL)
_SHOWN = 50
# A refusal is worth more on time than complete.
_LOOKUP_SECONDS = 5
_REPLAN = (
    f"The objective has changed. Call {FETCH.name}, plan again, and then call {ACKNOWLEDGE.name}. "
    "Writes are refused until then."
)
_REVIEW_COMMITTED = (
    f"Earlier work took effect, and this may duplicate it. Call {FETCH.name} to see it, plan again, "
    f"and then name it in {ACKNOWLEDGE.name}."
)
_NOT_SENT = "Nothing happened: the call did not reach the tool. That says nothing of any earlier call."
_TRY_LATER = "Make the same call again later, or tell the user."
_UNRECOGNISED = (
    "the proxy cannot tell this agent from others, since it has neither a name nor a session: "
    "add ?agent=NAME to the proxy's URL, or start the proxy with --agent NAME"
)
_AWAIT_RESUME = "Stop until the work is resumed. The same call may be allowed then."
_CODES = {
    StopKind.CANCELLED: ReasonCode.INTENT_CANCELLED,
    StopKind.COMPLETED: ReasonCode.INTENT_COMPLETED,
    StopKind.PAUSED: ReasonCode.INTENT_PAUSED,
    StopKind.DEFERRED: ReasonCode.INTENT_DEFERRED,
    StopKind.BLOCKED: ReasonCode.INTENT_BLOCKED,
    StopKind.LEASE_LOST: ReasonCode.LEASE_LOST,
}


class _Acknowledgement(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    committed: list[str] = []


def result(told: dict[str, Any], *, is_error: bool, structured: bool = True) -> types.CallToolResult:
    """Always as text, since many agents show a model nothing else."""
    told = msgspec.to_builtins(told)
    text = types.TextContent(type="text", text=json.dumps(told, ensure_ascii=False))
    return types.CallToolResult(
        content=[text], structured_content=told if structured else None, is_error=is_error
    )


def _untold_stem(op: OperationEntry) -> str:
    """The stem of a call that was unknown when the agent last heard of it."""
    return (op.evidence is not Evidence.REPORTED and call_keys.stem_of(op.key)) or ""


class Briefing:
    def __init__(self, client: Client, settings: Settings, authority: Authority, intent: Intent) -> None:
        self._client, self._settings, self._authority = client, settings, authority
        # As it was last seen, for when the control plane cannot be asked.
        self._intent = intent

    async def fetch(self, agent: Agent, _: dict[str, Any]) -> dict[str, Any]:
        now = await self._read()
        ledger = [op for op in await self.ledger() if op.state is not State.NOT_COMMITTED]
        unacknowledged = [
            op
            for op in ledger
            if op.state is State.COMMITTED
            and op.key not in agent.acknowledged.keys
            and (op.key in agent.named or (op.open_when_revoked and op.version < now.version))
        ][: limits.NAMED_KEYS]
        shown = {op.key: op for op in (*ledger[-_SHOWN:], *unacknowledged)}
        operations = await asyncio.gather(*map(self._describe, shown.values()))
        await agent.note(read=Seen(now.version, tuple(op.key for op in unacknowledged)))
        parts = "id", "status", "version", "objective", "parameters", "constraints", "done_when", "reason"
        return {part: getattr(now, part) for part in parts} | {
            "acknowledged_version": agent.acknowledged.version,
            "operations": operations,
            "operations_not_shown": len(ledger) - len(shown),
            "to_acknowledge": [op.key for op in unacknowledged],
        }

    async def acknowledge(self, agent: Agent, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            said = msgspec.convert(arguments, _Acknowledgement, strict=False)
        except msgspec.ValidationError as error:
            raise Invalid(f"the arguments do not fit: {error}") from None
        if agent.is_stranger:
            raise Invalid(_UNRECOGNISED)
        if said.version != agent.read.version or said.version != (await self._read()).version:
            raise Invalid(f"version {said.version} is not the latest, or was not read: call {FETCH.name}")
        if unseen := [key for key in said.committed if key not in agent.read.keys]:
            raise Invalid(f"{unseen[0]!r} was not in the `to_acknowledge` that {FETCH.name} gave")
        await self._authority.take_up(said.version)
        await agent.note(acknowledged=Seen(said.version, tuple(dict.fromkeys(said.committed))))
        return {"status": "acknowledged", "version": said.version, "committed": said.committed}

    async def hold(self) -> Revocation | None:
        """What stops this scope now, whatever the version. An ending outranks a pause."""
        holds = [h for h in (await self._read()).holds if scopes.covers(h.scope, self._settings.scope)]
        return next((h for kinds in (ENDINGS, SUSPENSIONS) for h in holds if h.kind in kinds), None)

    async def outdated(self, stop: Revoked) -> bool:
        """Whether the way on is to take up a newer version. A cancel may since have been reopened."""
        if stop.kind not in ENDINGS:
            return stop.kind is StopKind.SUPERSEDED
        hold = await self.hold()
        return hold is None or hold.kind not in ENDINGS

    async def explain(self, agent: Agent, error: RescindError, key: str | None = None) -> dict[str, Any]:
        """`key` is that of the write which met the error, or its stem if it has no business key."""
        outdated = isinstance(error, Revoked) and error.kind is StopKind.SUPERSEDED
        in_doubt: list[str] | None = None
        landed = False
        with contextlib.suppress(RescindError), anyio.move_on_after(_LOOKUP_SECONDS):
            await self._read()
            outdated = isinstance(error, Revoked) and await self.outdated(error)
            ledger = await self.ledger()
            in_doubt = [op.key for op in ledger if op.state in _IN_DOUBT and not op.failed][-_SHOWN:]
            landed = any(op.state is State.COMMITTED and key in (op.key, _untold_stem(op)) for op in ledger)
        told = _advice.explain(error, self._intent)
        if outdated:
            told |= {"reason_code": ReasonCode.STALE_VERSION, "next": _REPLAN}
        elif isinstance(error, Revoked):
            told["reason_code"] = _CODES.get(error.kind, ReasonCode.INTENT_ENDED)
            if error.kind in SUSPENSIONS:
                told["next"] = _AWAIT_RESUME
            elif error.kind is StopKind.LEASE_LOST:
                told["next"] = "Make the same call again."
        elif isinstance(error, Refused) and error.decision.reason_code == ReasonCode.PREDECESSOR_COMMITTED:
            agent.named.update(error.decision.keys)
            told["next"] = _REVIEW_COMMITTED
        elif isinstance(error, NotSent):
            told |= {"happened": _NOT_SENT, "reason_code": "not_sent", "next": _TRY_LATER}
        elif isinstance(error, Invalid) and str(error) == _UNRECOGNISED:
            told["next"] = "Stop, and tell the user."
        elif isinstance(error, Invalid):
            told["next"] = "Correct the call, and make it again."
        # "Nothing happened" is about this call, and must not be taken to cover an earlier one like it.
        if told["status"] == "refused" and landed:
            told["happened"] += " An earlier call like it DID TAKE EFFECT."
        if told["status"] == "refused" and in_doubt != []:
            told["happened"] += " Any earlier call whose outcome was unknown may still have taken effect."
        return told | {"unknown_operations": in_doubt}

    async def _read(self) -> Intent:
        self._intent = await self._client.get(self._settings.intent)
        return self._intent

    async def ledger(self) -> list[OperationEntry]:
        listing = ListOperations(self._settings.intent, limit=limits.PAGE_ITEMS)
        return sorted([op async for op in every(self._client._call, listing)], key=lambda op: op.admitted_at)

    async def _describe(self, op: OperationEntry) -> dict[str, Any]:
        detail = await self._client.operation(self._settings.intent, op.key)
        state = "failed, perhaps half way" if op.failed else "unknown" if op.state in _IN_DOUBT else op.state
        return {"key": op.key, "tool": op.effect, "arguments": detail.arguments, "state": state}
