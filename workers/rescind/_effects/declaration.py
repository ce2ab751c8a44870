"""What effects and task functions share: arguments that are stored, and given back as they were."""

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
        self._parameters = _values.Parameters(function, what)
        self._signature = self._parameters.signature
        rest = self._signature.parameters.values()
        # Its parameters' names, unless it has `*args`, `**kwargs` or one that is given by name alone.
        self._positional = (
            [each.name for each in rest]
            if all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in rest)
            else None
        )

    def _bind(self, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
        if not kwargs and self._positional is not None and len(args) == len(self._positional):
            return inspect.BoundArguments(self._signature, dict(zip(self._positional, args, strict=True)))
        bound = self._signature.bind(*args, **kwargs)
        # They may be used by later code, whose defaults differ.
        bound.apply_defaults()
        return bound


def _can_be_supplied(first: inspect.Parameter) -> bool:
    plainly_other = first.name in ("self", "cls") or first.annotation in _PLAINLY_OTHER
    return first.kind <= first.POSITIONAL_OR_KEYWORD and not plainly_other
