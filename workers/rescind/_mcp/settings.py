"""What the operator has said about the work and the server's tools."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from rescind.tools import Tool
from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid


class Settings(Struct, frozen=True, kw_only=True):
    intent: str
    # The version that the agent was briefed on. Never "the latest", or a restart would acknowledge a change.
    version: int
    scope: str
    # The name under which proxies share the agent's acknowledgements.
    agent: str | None = None
    read_only: frozenset[str]
    trust_annotations: bool
    # For each tool, the arguments that make its business key.
    keys: Mapping[str, Sequence[str]]
    # Tools whose error results mean that nothing was changed.
    harmless_errors: frozenset[str]
    target: str
    timeout: float | None
    wait: float

    def __post_init__(self) -> None:
        scopes.check(self.scope)
        if self.agent is not None:
            limits.name("the agent's name", self.agent)
        limits.name("the target", self.target)
        if self.timeout is not None:
            limits.seconds("timeout", self.timeout, 0.001, limits.EFFECT_SECONDS)
        limits.seconds("wait", self.wait)
        if both := sorted(self.read_only & self.writes):
            raise Invalid(f"{both[0]!r} is said to be read-only, and is also configured as a write")

    @property
    def writes(self) -> frozenset[str]:
        return self.harmless_errors.union(self.keys)

    def reads(self, name: str, *, hinted: bool) -> bool:
        """The operator's word outranks the server's."""
        return name in self.read_only or (hinted and self.trust_annotations and name not in self.writes)

    def tool(self, key: str | None) -> Tool:
        keyed = None if key is None else lambda **_: key
        return Tool(key=keyed, target=self.target, timeout=self.timeout, wait=self.wait)

    def business_key(self, tool: str, arguments: Mapping[str, Any]) -> str:
        names = self.keys[tool]
        if missing := [name for name in names if arguments.get(name) is None]:
            raise Invalid(f"{tool!r} needs the argument {missing[0]!r}, which is part of its key")
        values = "/".join(quote(_text(arguments[name]), safe="@") for name in names)
        key = f"{tool}:{values}"
        return key if len(key) <= limits.NAME_LENGTH else f"{tool[:120]}#{limits.digest(key)}"


def _text(value: Any) -> str:
    """Servers commonly take 7, 7.0 and "7" for the same thing, so these must make the same key."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)
