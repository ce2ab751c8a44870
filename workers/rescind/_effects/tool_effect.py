"""Effects for tools, whose arguments are known by name and whose function comes with each call."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from rescind import _values
from rescind._effects.effect import Call, Effect, Operation
from rescind._errors import NotCommitted
from rescind_fence.model import call_keys
from rescind_fence.model.operations import Admission, Admit, CallLink
from rescind_fence.model.tool_calls import FirstCall


class WrongGuess(Exception):
    """A call's key was not the one that it guessed. Nothing was admitted, refused or recorded."""


class ToolCall(Call[Any]):
    """The tool's function closes over its live arguments, so they are compared and never copied."""

    # Where a message history has it.
    link: CallLink | None = None
    # While its key is a guess: what the gate needs to confirm that, and whom to tell once it has.
    guess: tuple[FirstCall, Callable[[], None]] | None = None

    def __init__(self, effect: "ToolEffect", values: Mapping[str, Any]) -> None:
        self.effect, self._shares, self._given = effect, True, {}
        self._takes_recorded = isinstance(values, _values.Validated)
        self.arguments = effect._checked(_values.Arguments(values, {}, effect._pin, of_tool=True))
        # JSON that is the same for the same call, in every process and after a compatible deploy.
        self.identity: Any = self.arguments.identity
        # Other JSON under which the first release may have keyed it.
        self.spellings: list[Any] = self.arguments.spellings
        # A digest of the secrets that the identity leaves out.
        self.secrets: str = self.arguments.secrets

    @property
    def bound(self) -> inspect.BoundArguments:
        """Those that the tool is to get in the place of its own."""
        return _values.ByName(self._given)

    def _copied(self) -> inspect.BoundArguments:
        return _values.ByName(_values.snapshot({**self.arguments.values, **self._given})[0])

    def _with_approval_digest(self, request: Admit) -> Admit:
        former = self.effect._spec.former_names if call_keys.stem_of(request.key) else ()
        stems = tuple(call_keys.stem(name, self.identity) for name in former)
        return super()._with_approval_digest(replace(request, former_stems=stems, link=self.link))

    def _sending(self, request: Admit) -> Admit:
        return replace(request, first=self.guess[0]) if self.guess else request

    def _answered(self, admission: Admission) -> None:
        if self.guess:
            (_, confirm), self.guess = self.guess, None
            if not (admission.linked or admission.attempt):
                raise WrongGuess
            confirm()

    def _take_recorded(self, values: dict[str, Any]) -> None:
        if values and not self._takes_recorded:
            reason = "was recorded with another generated value, which a tool cannot be given"
            raise _values.Unfit(reason, [*values][:1])
        self._given = values


class ToolEffect(Effect[..., Any]):
    _of_tool = True

    def call(self, arguments: Mapping[str, Any], function: Callable[..., Any]) -> ToolCall:
        one = copy.copy(self)
        # A framework may be running the tool in a thread, which a cancellation would merely lose sight of.
        one._function, one._stoppable = function, False
        return ToolCall(one, arguments)

    def _require_same_arguments(self, kind: str, function: Callable[..., object]) -> None:
        """A tool's are not known until it is called."""


def unbound(op: Operation, /, **arguments: Any) -> None:
    raise NotCommitted("a tool runs when its framework calls it, and at no other time")
