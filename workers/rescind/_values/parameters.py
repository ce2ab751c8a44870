"""A function's parameters: storing what they are given, and binding them to what was stored."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import BoundArguments, Parameter
from typing import Any

from rescind._values import annotations, arguments, stored
from rescind._values.annotations import Options
from rescind._values.shapes import Unfit
from rescind_fence import encoding
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Finding

_NONE_GIVEN: dict[Any, Any] = {Parameter.VAR_POSITIONAL: [], Parameter.VAR_KEYWORD: {}}


class Parameters:
    """Those after the first, which Rescind supplies."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self._function, self._what = function, what
        self.signature = inspect.Signature(list(inspect.signature(function).parameters.values())[1:])
        self._defaults = {
            name: _NONE_GIVEN.get(each.kind, each.default)
            for name, each in self.signature.parameters.items()
            if each.kind in _NONE_GIVEN or each.default is not each.empty
        }

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        """Not before they are needed, since a class may be defined after the function."""
        return annotations.annotations_of(self._function)

    @functools.cached_property
    def types(self) -> dict[str, Options]:
        found = {}
        for name, parameter in self.signature.parameters.items():
            one: Any = self.annotations.get(name, Any)
            many = {parameter.VAR_POSITIONAL: list[one], parameter.VAR_KEYWORD: dict[str, one]}
            own_default = [None] * (parameter.default is None)
            whole = Any if one is Any else many.get(parameter.kind, one)  # type: ignore[call-overload]
            found[name] = annotations.options(whole, *own_default)
        return found

    @functools.cached_property
    def result_types(self) -> Options:
        found = annotations.options(self.annotations.get("return", Any))
        return tuple(each for each in found if each not in typing.get_args(Finding)) or (Any,)

    def encode(self, values: Mapping[str, Any], pin: arguments.Pin | None = None) -> arguments.Arguments:
        def pinned(name: str, part: stored.Encoded) -> stored.Encoded:
            part = stored.pinned(part, self.types[name])
            return pin(name, part) if pin else part

        declared = self.signature.parameters
        listed = {
            k: list(v) if declared[k].kind is Parameter.VAR_POSITIONAL else v for k, v in values.items()
        }
        return arguments.Arguments(listed, self._defaults, pinned)

    def require_return(self, given: arguments.Arguments) -> None:
        for name, part in arguments.parts_of(given.encoded).items():
            try:
                stored.require_return(given.values[name], part, self.types[name])
            except Unfit as unfit:
                raise unfit.under(name).invalid(f"the arguments of {self._what}") from None

    def load(self, encoded: stored.Encoded) -> BoundArguments:
        """Raises `Invalid` rather than give another value than was stored."""
        return self.bind(encoded, lambda name, part: arguments.load(name, part, self.types[name]))

    def accept(self, encoded: stored.Encoded) -> BoundArguments:
        """From a process that is not trusted: all there, and of the declared types."""

        def checked(name: str, part: stored.Encoded) -> Any:
            try:
                return stored.accept(part, self.types[name])
            except Unfit as unfit:
                place = ".".join(map(str, [name, *unfit.path]))[:200]
                raise Invalid(f"{place!r} of {self._what} {unfit.reason}") from None

        bound = self.bind(encoded, checked)
        if missing := self.signature.parameters.keys() - bound.arguments.keys():
            raise Invalid(f"{self._what} needs the arguments {sorted(missing)}")
        # Policy would be shown the named argument, and the function given the other.
        every = inspect.signature(self._function).parameters.values()
        named = {p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        for rest in (p.name for p in every if p.kind is p.VAR_KEYWORD):
            if not isinstance(bound.arguments[rest], dict):
                raise Invalid(f"{rest!r} of {self._what} is not of its declared type: it is no object")
            if twice := named & bound.arguments[rest].keys():
                raise Invalid(f"{self._what} was given {sorted(twice)} again in **{rest}")
        return bound

    def bind(self, encoded: stored.Encoded, load: Callable[[str, stored.Encoded], Any]) -> BoundArguments:
        try:
            parts = arguments.parts_of(encoded)
            if unknown := parts.keys() - self.signature.parameters.keys():
                raise Invalid(f"{self._what} does not take the arguments {sorted(unknown)}")
            bound = self.signature.bind_partial()
            for name, parameter in self.signature.parameters.items():
                if name in parts:
                    value = bound.arguments[name] = load(name, parts[name])
                    if parameter.kind is parameter.VAR_POSITIONAL and not isinstance(value, list):
                        raise Unfit("is not a list", [name])
        except Unfit as unfit:
            raise unfit.invalid(f"the arguments of {self._what}") from None
        bound.apply_defaults()
        return bound


def written_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """The stored form of a task's arguments, which are given by name where its function is not at hand."""
    if encoding.split(dict(values))[1] is not None:
        return stored.plain("the arguments", dict(values))  # type: ignore[no-any-return]
    given = arguments.Arguments(values, {}, lambda _, part: stored.open_to_annotation(part))
    given.require_complete("the arguments")
    return given.queued()
