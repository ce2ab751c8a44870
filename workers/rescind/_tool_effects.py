"""Effects for tools, whose arguments are known by name and whose function comes with each call."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rescind import _values
from rescind._effects import Call, Effect, Operation
from rescind._errors import NotCommitted


class _ByName(inspect.BoundArguments):
    """Stored flat, so that a policy's condition reads `args.cents` as it would for any effect."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(inspect.Signature(), dict(arguments))

    @property
    def args(self) -> tuple[Any, ...]:
        return ()

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self.arguments)


class ToolCall(Call[Any]):
    def __init__(self, effect: Effect[..., Any], arguments: Mapping[str, Any]) -> None:
        super().__init__(effect, _ByName(arguments))
        self.identity = _values.plain("the arguments", arguments)
        self.spellings: list[Any] = []
        self.secrets = ""


class ToolEffect(Effect[..., Any]):
    def call(self, arguments: Mapping[str, Any], function: Callable[..., Any]) -> ToolCall:
        one = copy.copy(self)
        # A framework may be running the tool in a thread, which a cancellation would merely lose sight of.
        one._function, one._stoppable = function, False
        return ToolCall(one, arguments)

    def _restore_arguments(self, stored: dict[str, Any], *, strict: bool = False) -> inspect.BoundArguments:
        return _ByName(stored)

    def _require_same_arguments(self, kind: str, function: Callable[..., object]) -> None:
        """A tool's are not known until it is called."""


def unbound(op: Operation, /, **arguments: Any) -> None:
    raise NotCommitted("a tool runs when its framework calls it, and at no other time")
