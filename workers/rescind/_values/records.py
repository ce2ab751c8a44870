"""Classes that have fields: pydantic models, dataclasses, attrs classes and msgspec structs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

MISSING: Any = object()
_HOOKS = ("new", "getattribute", "copy", "reduce", "reduce_ex", "getstate", "setstate")


class Field(NamedTuple):
    name: str
    # Its key in the view. None for one that its class keeps out of JSON.
    key: str | None
    default: Any = MISSING
    factory: Callable[..., Any] | None = None

    @property
    def required(self) -> bool:
        return self.default is MISSING and self.factory is None


class Layout(NamedTuple):
    """What is worked out once for each class."""

    fields: tuple[Field, ...]
    by_name: Mapping[str, Field]
    is_model: bool
    # A struct's.
    config: Any
    tag: Mapping[str, Any]
    # A dataclass that compares by value, and does nothing of its own when it is read or copied.
    bare: bool


def is_model(kind: object) -> bool:
    """By its attributes, since pydantic need not be installed."""
    return isinstance(kind, type) and hasattr(kind, "__pydantic_fields_set__")


def fields_of(kind: Any) -> tuple[Field, ...] | None:
    """None for a class of any other sort."""
    return found.fields if (found := layout(kind)) else None


def compares_by_value(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def _layout(kind: Any) -> Layout | None:
    if (fields := _fields_of(kind)) is None:
        return None
    by_name, config = {field.name: field for field in fields}, getattr(kind, "__struct_config__", None)
    return Layout(fields, by_name, is_model(kind), config, tag_of(kind), _is_bare(kind, by_name))


layout: Callable[[Any], Layout | None] = functools.lru_cache(maxsize=1024)(_layout)


def _is_bare(kind: Any, names: Iterable[str]) -> bool:
    if not (hasattr(kind, "__dataclass_fields__") and compares_by_value(kind) and kind.__dictoffset__):
        return False
    return not any(
        own.get("__slots__")
        or any(f"__{hook}__" in own for hook in _HOOKS)
        or any(hasattr(own.get(name), "__set__") for name in names)
        for own in map(vars, kind.__mro__[:-1])
    )


def _fields_of(kind: Any) -> tuple[Field, ...] | None:
    if is_model(kind):
        return tuple(_model_field(kind, name, info) for name, info in kind.model_fields.items())
    if issubclass(kind, msgspec.Struct):
        names, defaults = kind.__struct_fields__, kind.__struct_defaults__
        padded = [msgspec.NODEFAULT] * (len(names) - len(defaults)) + [*defaults]
        return tuple(map(_field, names, kind.__struct_encode_fields__, padded))
    if dataclasses.is_dataclass(kind):
        return tuple(
            _field(each.name, each.name, each.default, each.default_factory)
            for each in dataclasses.fields(kind)
        )
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(
            _field(each.name, None if each.name.startswith("_") else each.name, each.default)
            for each in kind.__attrs_attrs__
        )
    return None


def values_of(record: Any) -> dict[str, Any]:
    """Its fields by name, with a model's extra ones."""
    if (known := layout(type(record))) is None:
        return {}
    if known.is_model:
        stored = vars(record)
        named = {name: stored[name] for name in known.by_name if name in stored}
        return named | (record.__pydantic_extra__ or {})
    return {name: value for name in known.by_name if (value := getattr(record, name, MISSING)) is not MISSING}


def other_state(record: Any) -> dict[str, Any]:
    """What it holds besides its fields."""
    state, known = getattr(record, "__dict__", {}), layout(type(record))
    names = state.keys() - (known.by_name if known else ())
    private = getattr(record, "__pydantic_private__", None) if known and known.is_model else None
    if not (names or private):
        return {}
    return {name: state[name] for name in names if not name.startswith("__")} | (private or {})


def construct(kind: Any, values: Mapping[str, Any]) -> Any:
    """As a program would, so its validators and `__post_init__` run."""
    if is_model(kind):
        return kind.model_validate(dict(values), by_name=True, by_alias=False)
    return kind(**values)


def assemble(kind: Any, values: Mapping[str, Any]) -> Any:
    """Without its validators, for values that have passed them once and would be changed a second time."""
    declared = {field.name: field for field in fields_of(kind) or ()}
    if is_model(kind):
        made = kind.model_construct(**values)
        vars(made).update({name: value for name, value in values.items() if name in declared})
        return made
    made = kind(**values) if issubclass(kind, msgspec.Struct) else object.__new__(kind)
    for name, field in declared.items():
        value = values[name] if name in values else field.factory() if field.factory else field.default
        put(made, name, value)
    return made


def put(record: Any, name: str, value: Any) -> None:
    """Also on one that is frozen."""
    if isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, value)
    elif is_model(type(record)):
        (vars(record) if name in vars(record) else record.__pydantic_extra__)[name] = value
    else:
        object.__setattr__(record, name, value)


def tag_of(kind: Any) -> dict[str, Any]:
    with contextlib.suppress(AttributeError):
        if (config := kind.__struct_config__).tag is not None:
            return {config.tag_field: config.tag}
    return {}


def _model_field(kind: Any, name: str, info: Any) -> Field:
    alias = info.serialization_alias if kind.model_config.get("serialize_by_alias") else None
    default = MISSING if info.is_required() or info.default_factory else info.default
    return Field(name, None if info.exclude else alias or name, default, info.default_factory)


def _field(name: str, key: str | None, default: Any, factory: Any = None) -> Field:
    # msgspec and attrs each wrap a factory in a class of this name.
    if type(default).__name__ == "Factory":
        return Field(name, key, factory=default.factory)
    none = (
        default is msgspec.NODEFAULT or default is dataclasses.MISSING or type(default).__name__ == "_Nothing"
    )
    return Field(name, key, MISSING if none else default, factory if callable(factory) else None)
