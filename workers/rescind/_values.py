"""Users' arguments and results, to JSON for the ledger and back to the types that they declared."""

import contextlib
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any, TypeVar, Union

import msgspec

from rescind_fence.errors import Invalid
from rescind_fence.operations.model import (
    Committed,
    CommittedUnrecorded,
    Finding,
    Pending,
    WireFinding,
    recordable,
)

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"objects of type {type(value).__name__} are not supported")


def _load_model(kind: Any, value: Any) -> Any:
    if not hasattr(kind, "model_validate"):
        raise LookupError(f"{kind!r} is not defined at run time, or cannot be made from JSON")
    return kind.model_validate(value)


def plain(what: str, value: object) -> Any:
    """A copy made of JSON's types, which later changes to the original cannot reach."""
    try:
        # Deterministic, so that a set is the same argument whatever order it iterates in.
        builtins = msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_dump_model)
        encoded = msgspec.json.encode(builtins)
        if b"null" in encoded:
            # msgspec writes NaN and the infinities as null, which would make them all the same value.
            json.dumps(builtins, allow_nan=False)
        return msgspec.json.decode(encoded)
    except Exception as error:
        raise Invalid(f"{what} cannot be stored as JSON: {error}") from None


def choice(kind: type[E], what: str, value: str) -> E:
    if value not in list(kind):
        raise Invalid(f"{what} must be one of {', '.join(kind)}, not {value!r}")
    return kind(value)


def sequence(what: str, values: Iterable[T]) -> tuple[T, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Invalid(f"{what} takes a list, as in {what}=[{values!r}]")
    return tuple(values)


def restore(value: Any, annotation: Any, required_of: str | None = None) -> Any:
    """As annotated if it fits. Otherwise as JSON gives it, since annotations are not enforced on calls."""
    if _options(annotation):
        options = tuple(a for a in _options(annotation) if a not in typing.get_args(Finding))
        annotation = Union[options] if options else Any  # noqa: UP007
    try:
        return _convert(value, annotation)
    except Exception as error:
        if not required_of:
            return value
        fits_not = isinstance(error, msgspec.ValidationError)
        fault = "is not of" if fits_not else "cannot be checked against"
        raise Invalid(f"{required_of} {fault} its declared type: {str(error)[:200]}") from None


def _options(annotation: Any) -> tuple[Any, ...]:
    return typing.get_args(annotation) if typing.get_origin(annotation) in (Union, types.UnionType) else ()


def _convert(value: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(value, annotation, dec_hook=_load_model, str_keys=True)
    except TypeError:
        if not _options(annotation):
            raise
    # msgspec takes no union whose members look alike in JSON. One that drops no field is the best fit.
    fitting = []
    for option in _options(annotation):
        with contextlib.suppress(msgspec.ValidationError):
            fitting.append(_convert(value, option))
    if not fitting:
        raise msgspec.ValidationError(f"Expected `{annotation}`")
    return next((each for each in fitting if plain("the value", each) == value), fitting[0])


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Each is resolved apart. One that cannot be is left as written, and then no value fits it."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return {}
    written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    written["return"] = signature.return_annotation
    if inspect.isroutine(function):
        written |= getattr(function, "__annotations__", {})
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    names = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
    found = {name: each for name, each in written.items() if each is not signature.empty}
    for name, each in found.items():
        with contextlib.suppress(Exception):
            alone = types.SimpleNamespace(__annotations__={name: each})
            found[name] = typing.get_type_hints(alone, names)[name]
    return found


def for_the_ledger(finding: Finding) -> WireFinding:
    """A result or handle that cannot be stored must not cost us the fact that came with it."""
    try:
        if isinstance(finding, Committed):
            finding = Committed(plain("the result", finding.result))
        elif isinstance(finding, Pending):
            finding = Pending(plain("the handle", finding.handle))
    except Invalid as error:
        return Pending() if isinstance(finding, Pending) else recordable(CommittedUnrecorded(str(error)))
    return recordable(finding)
