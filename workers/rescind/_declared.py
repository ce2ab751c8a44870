"""What effects and task functions share: arguments that are stored as JSON and given back as declared."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rescind import _values
from rescind_fence.errors import Invalid

_PLAINLY_OTHER = (str, int, float, "str", "int", "float")


class Declared:
    def __init__(self, function: Callable[..., Any], what: str, first: str) -> None:
        """`what` names it in errors, and `first` is the type of the argument that Rescind supplies."""
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or not _can_be_supplied(parameters[0]):
            raise Invalid(f"{what} must be a function that takes a rescind.{first} first")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise Invalid(f"{what} is a generator, so calling it would not run it")
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._what = function, what
        self._signature = inspect.Signature(parameters[1:])

    def _bind(self, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        bound = self._signature.bind(*args, **kwargs)
        # They may be used by later code, whose defaults differ.
        bound.apply_defaults()
        return bound

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return _values.annotations_of(self._function)

    def _restore_result(self, value: Any) -> Any:
        return _values.restore(value, self._annotations.get("return", Any))

    def _accept_arguments(self, given: dict[str, Any]) -> inspect.BoundArguments:
        """From a process that is not trusted: all there, and of the declared types."""
        bound = self._restore_arguments(given, strict=True)
        if missing := self._signature.parameters.keys() - bound.arguments.keys():
            raise Invalid(f"{self._what} needs the arguments {sorted(missing)}")
        # Policy would be shown the named argument, and the function given the other.
        every = inspect.signature(self._function).parameters.values()
        named = {p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        for rest in (p.name for p in every if p.kind is p.VAR_KEYWORD):
            if twice := named & bound.arguments[rest].keys():
                raise Invalid(f"{self._what} was given {sorted(twice)} again in **{rest}")
        return bound

    def _restore_arguments(self, stored: dict[str, Any], *, strict: bool = False) -> inspect.BoundArguments:
        if unknown := stored.keys() - self._signature.parameters.keys():
            raise Invalid(f"{self._what} does not take the arguments {sorted(unknown)}")
        bound = self._signature.bind_partial()
        for name, parameter in self._signature.parameters.items():
            if name in stored and stored[name] is parameter.default is None:
                # Its own default, whatever the annotation says.
                bound.arguments[name] = None
            elif name in stored:
                one: Any = self._annotations.get(name, Any)
                many = {parameter.VAR_POSITIONAL: tuple[one, ...], parameter.VAR_KEYWORD: dict[str, one]}
                kind = many.get(parameter.kind, one)  # type: ignore[call-overload]
                bound.arguments[name] = _values.restore(
                    stored[name], kind, f"{name!r} of {self._what}" if strict else None
                )
        bound.apply_defaults()
        return bound


def _can_be_supplied(first: inspect.Parameter) -> bool:
    plainly_other = first.name in ("self", "cls") or first.annotation in _PLAINLY_OTHER
    return first.kind <= first.POSITIONAL_OR_KEYWORD and not plainly_other
