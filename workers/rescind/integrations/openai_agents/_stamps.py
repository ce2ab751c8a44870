"""The stamp and the positions of calls, in the part of a `RunState` that is the application's to fill."""

from collections import OrderedDict
from collections.abc import MutableMapping
from typing import Any

from agents import Agent, ModelResponse, RunContextWrapper
from agents.tool_context import ToolContext

from rescind import Conflict, Invalid
from rescind.integrations._fencing import STAMP, Fencing, digest, new_position
from rescind.integrations.openai_agents._history import digest_of
from rescind.tools._dangling import Missing
from rescind.tools._identity import Unique

# Of the latest calls. A saved context has those of every agent that shares it.
_SAVED, _REMEMBERED = 128, 1024


class Stamps:
    def __init__(self, fencing: Fencing) -> None:
        self.fencing = fencing
        # By the id of a call's object, which is kept so that the id stays its own.
        self._calls = OrderedDict[int, tuple[object, str]]()

    def before_request(self, wrapper: RunContextWrapper[Any]) -> None:
        if wrapper.context is None:
            wrapper.context = {}
        self.fencing.check_and_resume(_stamp_of(wrapper))
        self._save(wrapper, _positions(wrapper))

    def after_response(
        self, wrapper: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return
        saved, fresh = _positions(wrapper), {}
        for call in calls:
            fresh[digest(agent.name, call.call_id)] = own = new_position()
            self._calls[id(call)] = call, own
        while len(self._calls) > max(_REMEMBERED, len(calls)):
            self._calls.popitem(last=False)
        older = [entry for entry in saved.items() if entry[0] not in fresh]
        self._save(wrapper, dict(older[-_SAVED:]) | fresh)

    def is_outdated(self, wrapper: RunContextWrapper[Any]) -> bool:
        """Whether the run is going on from an earlier turn's state, whose calls are not to be made."""
        return not self.fencing.gate._resume(_stamp_of(wrapper), self.fencing.from_version)

    def missing(self, context: ToolContext[Any], text: str) -> Missing:
        call = digest_of(context.tool_name, context.tool_call_id, text)
        return Missing(context.tool_name, call, _stamp_of(context))

    def require_stamp(self, context: ToolContext[Any]) -> None:
        if _stamp_of(context) is None and self.fencing.from_version is None:
            raise Conflict(
                "the run was resumed with a context that does not say which version it was made under. "
                "Keep the context that was saved, or pass from_version",
                self.fencing.gate.stamp["version"],
            )

    def position(self, context: ToolContext[Any]) -> str | None:
        if known := self._calls.get(id(context.tool_call)):
            return Unique(known[1])
        saved = _positions(context).get(digest(context.agent and context.agent.name, context.tool_call_id))
        return saved and Unique(saved)

    def _save(self, wrapper: RunContextWrapper[Any], positions: dict[str, str]) -> None:
        stamp = self.fencing.gate.stamp | ({"positions": positions} if positions else {})
        if isinstance(wrapper.context, MutableMapping):
            wrapper.context[STAMP] = stamp
        else:
            setattr(wrapper.context, STAMP, stamp)


def _positions(wrapper: RunContextWrapper[Any]) -> dict[str, str]:
    return dict((_stamp_of(wrapper) or {}).get("positions", {}))


def _stamp_of(wrapper: RunContextWrapper[Any]) -> Any:
    context = wrapper.context
    if context is None or isinstance(context, MutableMapping):
        return (context or {}).get(STAMP)
    if not hasattr(context, STAMP):
        raise Invalid(
            f"the context keeps the intent's version, so it must be a dict or have a field {STAMP!r}; "
            f"add `{STAMP}: dict | None = None` to {type(context).__name__}"
        )
    return getattr(context, STAMP)
