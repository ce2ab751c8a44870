"""What the wrappers of agent frameworks have in common, beyond the gate."""

from collections.abc import Iterable, Mapping
from typing import Any

from rescind import _values
from rescind.tools import ToolGate
from rescind_fence.errors import Invalid

# The name under which a framework's checkpoint has `gate.stamp`.
STAMP = "rescind"


class Fencing:
    def __init__(self, gate: ToolGate, from_version: int | None, unfenced: Iterable[str]) -> None:
        if not isinstance(gate, ToolGate):
            raise Invalid(f"a fence takes a gate, as in ToolGate(run), not {type(gate).__name__}")
        self.gate, self.from_version = gate, from_version
        self._unfenced = _values.sequence("unfenced", unfenced)

    def go_on(self, stamp: Mapping[str, Any] | None) -> None:
        """Before every tool and every request to the model, since a checkpoint may resume at either."""
        self.gate.check()
        self.gate.resume(stamp, from_version=self.from_version)

    def require_unfenced(self, name: str) -> None:
        if name not in self._unfenced:
            raise Invalid(
                f"calls of {name!r} cannot be made to pass the gate. Remove it or, if it changes nothing "
                f"or is fenced in another way, pass unfenced=[{name!r}]"
            )
