"""Giving a call's stored arguments to its probe, seal, abort or compensation: exactly, or not at all."""

import dis
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import BoundArguments, Parameter
from types import CodeType
from typing import Any, NoReturn

from rescind._values import annotations, arguments, equality, stored
from rescind._values.parameters import Parameters
from rescind._values.shapes import AS_IS, GIVEN, JSON, Unfit
from rescind._values.stored import Encoded
from rescind_fence.errors import Invalid

_MANY = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY: annotations.Options = (Any,)
_PLAIN = (str, int, float, bool, type(None))


class Hook:
    def __init__(self, function: Callable[..., Any], what: str, called_as: Parameters | None) -> None:
        """`called_as` has the effect's parameters. A tool's hook has none, and takes arguments by name."""
        self._function, self._what, self._called_as = function, what, called_as
        self._declared = inspect.signature(function).parameters

    def bind(self, encoded: Encoded) -> BoundArguments:
        """Raises `Invalid` if it would use a value that is not the one that was stored."""
        if self._called_as:
            return self._called_as.bind(encoded, self._give)
        try:
            return ByName({name: self._give(name, part) for name, part in self._taken(encoded).items()})
        except Unfit as unfit:
            raise unfit.invalid(f"the arguments of {self._what}") from None

    def require_return(self, given: arguments.Arguments) -> None:
        try:
            for name, part in self._taken(given.encoded).items():
                if part.shape not in (JSON, AS_IS, GIVEN) and self._uses(name):
                    back = self._load(name, part)
                    self._require_no_surprise(name, back)
                    if not self._wants_fields(name):
                        equality.require_same({name: given.values.get(name)}, {name: back})
        except Unfit as unfit:
            raise unfit.invalid(f"the arguments that {self._what} uses") from None

    def pin(self, name: str, part: Encoded) -> Encoded:
        """JSON that only this hook has a type for is to be read as that, by whatever names it has."""
        if part.shape is not JSON or self._effects_type(name) != _ANY:
            return part
        own = self._own_type(name)
        return (
            part if annotations.allows_anything(own) or type(part.view) in own else Encoded(part.view, GIVEN)
        )

    def _taken(self, encoded: Encoded) -> dict[str, Encoded]:
        if self._called_as:
            return arguments.parts_of(encoded)
        if not self._named and not self._uses_rest:
            return {}
        first = next(iter(self._declared.values()))
        clash = first.name if first.kind is first.POSITIONAL_OR_KEYWORD else None
        parts = arguments.parts_of(encoded).items()
        return {
            name: part for name, part in parts if name in self._named or (self._uses_rest and name != clash)
        }

    def _give(self, name: str, part: Encoded) -> Any:
        try:
            return self._load(name, part)
        except Unfit as unfit:
            if self._uses(name):
                raise
            absent = _Absent(unfit.invalid(f"the arguments of {self._what}"))
            kind = self._called_as.signature.parameters[name].kind if self._called_as else None
            return [] if kind is Parameter.VAR_POSITIONAL else {} if kind is Parameter.VAR_KEYWORD else absent

    def _load(self, name: str, part: Encoded) -> Any:
        own, effects = self._own_type(name), self._effects_type(name)
        if part.shape in (JSON, GIVEN):
            return arguments.load(
                name, part, own if annotations.allows_anything(effects) else effects, lossless=True
            )
        return arguments.load(name, part, own + effects, as_dicts=self._wants_fields(name))

    def _wants_fields(self, name: str) -> bool:
        """A tool's hook may ask for an object as a dict."""
        return not self._called_as and _has_mapping(self._own_type(name))

    def _require_no_surprise(self, name: str, value: Any) -> None:
        """A seal that compares a date with the text that it expects would find nothing."""
        own = self._own_type(name)
        if not self._called_as and all(each in _PLAIN for each in own) and not isinstance(value, own):
            raise Unfit(
                f"is of type {type(value).__name__}, which its annotation there does not name", [name]
            )

    def _uses(self, name: str) -> bool:
        return _reads(self._function, self._named[name]) if name in self._named else self._uses_rest

    def _own_type(self, name: str) -> annotations.Options:
        return annotations.options(self._annotations.get(self._named.get(name, ""), Any))

    def _effects_type(self, name: str) -> annotations.Options:
        return self._called_as.types[name] if self._called_as else _ANY

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return annotations.annotations_of(self._function)

    @functools.cached_property
    def _named(self) -> dict[str, str]:
        """Its own name for each argument that has a parameter to itself."""
        own = [each for each in self._declared.values() if each.kind not in _MANY]
        own = own[1:] if own and own[0].kind <= Parameter.POSITIONAL_OR_KEYWORD else own
        by_name = {each.name: each.name for each in own if each.kind is not each.POSITIONAL_ONLY}
        if not self._called_as:
            return by_name
        given = self._called_as.signature.parameters.values()
        in_order = [[p.name for p in each if p.kind <= p.POSITIONAL_OR_KEYWORD] for each in (given, own)]
        keywords = {p.name: p.name for p in given if p.kind is p.KEYWORD_ONLY and p.name in by_name}
        return dict(zip(*in_order, strict=False)) | keywords

    @functools.cached_property
    def _uses_rest(self) -> bool:
        rest = [each for each in self._declared.values() if each.kind is each.VAR_KEYWORD]
        if self._called_as:
            first, *others = self._declared.values()
            rest = [first] * (first.kind in _MANY) + [p for p in others if p.name not in self._named.values()]
        return any(_reads(self._function, each.name) for each in rest)


class ByName(BoundArguments):
    """Stored flat, so that a policy's condition reads a tool's `args.cents` as it would any effect's."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(inspect.Signature(), dict(values))

    @property
    def args(self) -> tuple[Any, ...]:
        return ()

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self.arguments)


def for_a_hook(what: str, encoded: Encoded, among: annotations.Options = _ANY) -> Any:
    """A handle, or the result to undo. An object whose class no annotation names is given as a dict."""
    try:
        return stored.load(encoded, among, as_dicts=True)
    except Unfit as unfit:
        return _Absent(unfit.invalid(what))


class _Absent:
    """Stands for what cannot come back. A hook that does use it fails, and so finds nothing out."""

    def __init__(self, error: Invalid) -> None:
        self._error = error

    def _refuse(self, *_: object) -> NoReturn:
        raise self._error

    __getattr__ = __eq__ = __hash__ = __bool__ = __str__ = __iter__ = __getitem__ = _refuse


def _has_mapping(among: annotations.Options) -> bool:
    inner = (
        annotations.options(*typing.get_args(option)) for option in among if annotations.class_of(option)
    )
    return any(map(annotations.is_mapping, among)) or any(map(_has_mapping, inner))


def _reads(function: Callable[..., Any], name: str) -> bool:
    """True unless its code shows that it never does."""
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    code = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)
    return not isinstance(code, CodeType) or name not in _unread(code)


@functools.lru_cache(maxsize=1024)
def _unread(code: CodeType) -> frozenset[str]:
    if {"locals", "vars", "eval", "exec", "f_locals"} & {*code.co_names}:
        return frozenset()
    unread = {*code.co_varnames} - {*code.co_cellvars}
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname:
            unread -= {*step.argval} if isinstance(step.argval, tuple) else {step.argval}
    return frozenset(unread)
