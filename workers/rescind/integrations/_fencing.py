"""What the wrappers of agent frameworks share: checks of the version, call positions and hosted tools."""

import hashlib
import inspect
import secrets
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rescind import _values
from rescind.tools import ToolGate
from rescind.tools._body import Handled
from rescind.tools._dangling import Filled
from rescind.tools._identity import Unique
from rescind_fence.errors import Invalid

# The name under which a framework's checkpoint has `gate.stamp`.
STAMP = "rescind"
# Beside a result that was filled in from the ledger: what it takes to ask again.
FILLED = "rescind_filled"


class Fencing:
    def __init__(self, gate: ToolGate, from_version: int | None, unfenced: Iterable[str]) -> None:
        if not isinstance(gate, ToolGate):
            raise Invalid(f"a fence takes a gate, as in ToolGate(run), not {type(gate).__name__}")
        self.gate, self.from_version = gate, from_version
        if briefing := gate._run._state.briefing:
            briefing.watched = True
        self.unfenced = _values.sequence("unfenced", unfenced)
        self._copies, self._lock = Counter[str](), threading.Lock()

    def check_and_resume(self, stamp: Mapping[str, Any] | None) -> bool:
        """Before every tool and every request to the model, since a checkpoint may resume at either.

        False if the checkpoint is an earlier turn's, whose pending calls are not to be made.
        """
        self.gate.check()
        return self.gate._resume(stamp, self.from_version)

    def expect(self, filled: Filled, call_id: str, content: object) -> None:
        """`content` is now the call's result. It is for a request to the model to show that it was read."""
        self.gate._telling.expect_result(call_id, content, (each.told for each in filled.operations))

    def require_unfenced(self, name: str) -> None:
        if name not in self.unfenced:
            raise Invalid(
                f"calls of {name!r} cannot be made to pass the gate. Remove it or, if it changes nothing "
                f"or is fenced in another way, pass unfenced=[{name!r}]"
            )

    def one_of(self, copies: int, position: str, call: object) -> str:
        """A response may have several calls that are alike even in their ids. They take turns."""
        if copies < 2:
            return Unique(position)
        with self._lock:
            self._copies[alike := digest(position, call)] += 1
            return Unique(digest(position, self._copies[alike] % copies))


def new_position() -> str:
    """For the response to a request that is about to be made. Its checkpoint has to keep this."""
    return secrets.token_hex(12)


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def require_run(result: Any) -> Any:
    """For a framework that hands a generator to the model as it is, so that its body never runs."""
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise Handled(NEVER_RUN, result)
    return result


NEVER_RUN = "it returned a generator, which nothing runs"


def hosted(tools: object) -> list[str]:
    """The names of a provider's own tools, from a list in its wire format."""
    given = tools if isinstance(tools, list | tuple) else ()
    kinds = (tool if isinstance(tool, Mapping) else {"type": type(tool).__name__} for tool in given)
    return [str(tool.get("name") or tool.get("type") or next(iter(tool), "")) for tool in kinds]


def in_body(body: object) -> list[str]:
    """What extra fields of a request bring in."""
    fields = body if isinstance(body, Mapping) else {}
    servers = [f"the MCP server {name}" for name in hosted(fields.get("mcp_servers"))]
    listed = fields.get("tools")
    # A function comes back as a call, for the framework to make.
    tools = [
        tool
        for tool in (listed if isinstance(listed, list | tuple) else ())
        if isinstance(tool, Mapping) and tool.get("type") != "function" and "input_schema" not in tool
    ]
    return [*hosted(tools), *servers, *stored_prompt(fields.get("prompt"))]


def stored_prompt(prompt: object) -> list[str]:
    """Its provider keeps its tools, so there is no telling whether it has any."""
    if not prompt or isinstance(prompt, str):
        return []
    return [f"the stored prompt {prompt.get('id')}" if isinstance(prompt, Mapping) else "a stored prompt"]
