"""A write that can be found again from a message history, and whose refusal says what was in its way."""

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rescind._errors import Refused
from rescind._run.state import RunState
from rescind.tools import _advice, _dangling
from rescind.tools._body import Body
from rescind.tools._write import Write
from rescind_fence import encoding
from rescind_fence.errors import RescindError, Unavailable
from rescind_fence.model import call_outcomes
from rescind_fence.model.call_outcomes import DescribeOperations, Description, LinkCall
from rescind_fence.model.intents import Intent
from rescind_fence.model.operations import CallLink
from rescind_fence.model.refusals import ReasonCode

_EARLIER = "_rescind_earlier"
_DECIDE_AGAIN = (
    "Read what the earlier operations did. If this call is still right on top of them, make the same call "
    "again. If not, change it, or tell the user."
)
# The tools of which a run has said that it makes calls with no link.
_noted = weakref.WeakKeyDictionary[RunState, set[str]]()


@dataclass
class ModelCall(Body):
    """The body of a call that a message history has."""

    # As in `CallLink`.
    call: str = ""
    response: str = ""
    # The sub-agent that made it, where that does not run within a tool that has passed the gate.
    agent: Hashable = None


def call_digest(response: object, name: str, call_id: object) -> str:
    return hashlib.sha256(ascii((response, name, call_id)).encode()).hexdigest()[:32]


def earlier_operations(error: BaseException) -> list[Description]:
    """Those that a refusal with `predecessor_committed` is about."""
    return [] if _advice.is_the_tools(error) else getattr(error, _EARLIER, [])


def explain(error: RescindError, intent: Intent, earlier: Sequence[Description]) -> dict[str, Any]:
    words = _advice.explain(error, intent)
    if not earlier:
        return words
    words["reason"] += f". `earlier` says what that was. {_dangling.QUOTED}"
    words["earlier"] = [each.text for each in earlier]
    return words if _advice.after_a_failure(error) else words | {"next": _DECIDE_AGAIN}


class LinkedWrite(Write):
    def link(self, call: str, response: str) -> None:
        """Without the digest of the call, it may be any call of its tool."""
        self._call.link = CallLink(call, response) if call else None

    async def _perform(self, key: str, *rest: Any, **options: Any) -> Any:
        if link := self._call.link:
            if self._run._state.session.principal.uses_gateway(self._effect.name, self._effect.target):
                await self._link(key, link)
        elif (name := self._effect.name) not in (noted := _noted.setdefault(self._run._state, set())):
            await self._send(call_outcomes.note_unlinked(self._run._state.authority, self._run.scope, name))
            noted.add(name)
        try:
            return await super()._perform(key, *rest, **options)
        except Refused as refused:
            if refused.decision.reason_code == ReasonCode.PREDECESSOR_COMMITTED:
                state, keys = self._run._state, refused.decision.keys[: call_outcomes.KEYS]
                # Without them it is still a refusal, and nothing is acknowledged.
                with suppress(RescindError):
                    request = DescribeOperations(state.authority, self._run.scope, keys)
                    setattr(refused, _EARLIER, await state.session.caller.call(request))
            raise

    async def _link(self, key: str, link: CallLink) -> None:
        """The admission is the gateway's request, so it cannot carry the link."""
        state, effect = self._run._state, self._effect
        shown = encoding.visible_arguments(self._call.arguments.encoded.view)
        fingerprint = encoding.fingerprint(effect.name, effect.target, shown)
        await self._send(
            LinkCall(state.authority, self._run.scope, link.call, key, fingerprint, link.response)
        )

    async def _send(self, link: LinkCall) -> None:
        self._run._state.require()
        try:
            await self._run._state.session.caller.call(link)
        except Unavailable as error:
            raise Unavailable(f"the gate did not answer, so the tool was not called: {error}") from None
