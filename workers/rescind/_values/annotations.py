"""Reading annotations. They are the one source of the classes that stored values come back as."""

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from rescind._values import records

# What a value may be: the members of a union, with nothing wrapped around them.
Options = tuple[Any, ...]

_WRAPPERS = ("Annotated", "Final", "Required", "NotRequired", "ReadOnly")


def annotations_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Each is resolved apart. One that cannot be is left as written, and then no value fits it."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return {}
    written = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    written["return"] = function if isinstance(function, type) else signature.return_annotation
    if inspect.isroutine(function):
        written |= getattr(function, "__annotations__", {})
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    names = getattr(function if inspect.isroutine(function) else type(function).__call__, "__globals__", {})
    return _resolved({name: each for name, each in written.items() if each is not signature.empty}, names)


def return_type(function: Callable[..., Any]) -> Any:
    return annotations_of(function).get("return", Any)


def options(*annotations: Any) -> Options:
    return tuple(option for annotation in annotations for option in _options(annotation))


def class_of(option: Any) -> type | None:
    found = typing.get_origin(option) or option
    return found if isinstance(found, type) and found is not Any else None


def allows_anything(among: Options) -> bool:
    return any(option is Any or option is object for option in among)


def of_item(among: Options, index: int) -> Options:
    found: list[Any] = []
    for option in among:
        kind, inner = class_of(option) or object, typing.get_args(option)
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            found += (of_fields(option).get(name, Any) for name in kind._fields[index : index + 1])
        elif kind is tuple and inner and inner[-1] is not ...:
            found += inner[index : index + 1]
        elif issubclass(kind, Iterable) and not issubclass(kind, str | bytes | Mapping):
            found.append(inner[0] if inner else Any)
    return options(*found, *[Any] * allows_anything(among))


def of_key(among: Options) -> Options:
    found = [(*typing.get_args(option), Any)[0] for option in among if is_mapping(option)]
    return options(*found, *[Any] * allows_anything(among))


def of_value(among: Options, key: str) -> Options:
    found = []
    for option in filter(is_mapping, among):
        if hasattr(class_of(option), "__required_keys__"):
            found.append(of_fields(option).get(key, Any))
        else:
            found.append((*typing.get_args(option), Any, Any)[1])
    return options(*found, *[Any] * allows_anything(among))


def is_mapping(option: Any) -> bool:
    return issubclass(class_of(option) or object, Mapping)


def is_constrained(annotation: Any) -> bool:
    return isinstance(annotation, msgspec.Meta) or any(map(is_constrained, typing.get_args(annotation)))


def of_fields(option: Any) -> dict[str, Any]:
    """By name, with a generic class's variables filled in."""
    kind: Any = class_of(option)
    declared = _declared(kind)
    given = dict(zip(getattr(kind, "__parameters__", ()), typing.get_args(option), strict=False))
    return {name: _filled(each, given) for name, each in declared.items()} if given else declared


def _options(annotation: Any) -> Options:
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return options(*inner)
    if getattr(origin, "__name__", "") in _WRAPPERS:
        return _options(inner[0])
    if origin is typing.Literal:
        return (annotation, *(type(each) for each in inner if type(each).__module__ != "builtins"))
    if isinstance(annotation, typing.TypeVar):
        return options(*annotation.__constraints__ or [annotation.__bound__ or Any])
    if isinstance(annotation, typing.NewType):
        return _options(annotation.__supertype__)
    if type(alias := origin or annotation).__name__ == "TypeAliasType":
        return _options(_filled(alias.__value__, dict(zip(alias.__type_params__, inner, strict=False))))
    return (type(None) if annotation is None else annotation,)


@functools.lru_cache(maxsize=1024)
def _declared(kind: Any) -> dict[str, Any]:
    if records.is_model(kind):
        kind.model_rebuild(raise_errors=False)
        return {name: info.annotation for name, info in kind.model_fields.items()}
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        names = getattr(sys.modules.get(base.__module__), "__dict__", {})
        found |= _resolved(inspect.get_annotations(base), names, {base.__name__: base}, extras=True)
        for parent in vars(base).get("__orig_bases__", ()):
            variables = getattr(typing.get_origin(parent), "__parameters__", ())
            given = dict(zip(variables, typing.get_args(parent), strict=False))
            found = {name: _filled(each, given) for name, each in found.items()}
    return found


def _resolved(
    written: dict[str, Any],
    names: dict[str, Any],
    nearer: dict[str, Any] | None = None,
    *,
    extras: bool = False,
) -> dict[str, Any]:
    found = dict(written)
    for name, each in written.items():
        with contextlib.suppress(Exception):
            alone = types.SimpleNamespace(__annotations__={name: each})
            found[name] = typing.get_type_hints(alone, names, nearer, extras)[name]
    return found


def _filled(annotation: Any, given: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return given.get(annotation, annotation)
    variables = getattr(annotation, "__parameters__", ()) if typing.get_origin(annotation) else ()
    return (
        annotation[tuple(given.get(each, each) for each in variables)] if variables and given else annotation
    )
