"""A call's validated arguments as the gate takes them: the values, and which the model left out."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo

from rescind._values import Validated
from rescind.integrations._as_json import as_json

_Json = Callable[[bool], Mapping[str, Any]]
_PLAIN = frozenset((str, int, float, bool, type(None)))


def by_schema(values: Mapping[str, Any], written: Any, schema: Mapping[str, Any]) -> Validated:
    """For a framework that shows no more of a tool's parameters than their JSON schema."""
    properties, known = schema.get("properties", {}), isinstance(written, Mapping)
    given = written if known else values
    # The schema has aliases in the place of names, in the same order.
    aliases = dict(zip(values, properties, strict=False)) if len(values) == len(properties) else {}
    defaults, generated, parts = dict[str, Any](), [], {}
    for name, value in values.items():
        shown = name if name in properties or name in given else aliases.get(name, name)
        parts[name], about = given.get(shown) if known else None, properties.get(shown)
        has_default = isinstance(about, Mapping) and "default" in about
        if shown in given or about is None:
            defaults |= {name: about["default"]} if has_default else {}
        elif has_default and not given.keys() <= properties.keys():
            # It may have been written under another of its names.
            defaults[name] = about["default"]
        elif has_default or _is_empty(value):
            defaults[name] = value
        else:
            generated.append(name)
    return _validated(values, parts, defaults, generated, partial(as_json, dict(values), written, schema))


def by_fields(
    values: Mapping[str, Any],
    written: Mapping[str, Any],
    fields: Mapping[str, FieldInfo],
    given: Collection[str],
    json: _Json,
) -> Validated:
    """`given` names those that the model wrote."""
    defaults, generated = {}, []
    for name, field in fields.items():
        value = values.get(name)
        if name not in given and (field.default_factory is None or _is_empty(value)):
            defaults[name] = value
        elif name not in given:
            generated.append(name)
        elif field.default_factory is type(value) and _is_empty(value):
            defaults[name] = value
        elif not (field.is_required() or field.default_factory):
            defaults[name] = field.default
    parts = {name: _written_for(name, fields.get(name), written) for name in values}
    return _validated(values, parts, defaults, generated, json)


def has_generated(arguments: Validated, name: str) -> bool:
    inside = (id(part) for part, _ in _parts(arguments[name], None))
    return name in arguments.generated or any(arguments.generated_fields.get(each) for each in inside)


def _validated(
    values: Mapping[str, Any],
    written: Mapping[str, Any],
    defaults: Mapping[str, Any],
    generated: Collection[str],
    json: _Json,
) -> Validated:
    fields, live = {}, dict(values)
    for part, source in _parts(live, written):
        if isinstance(part, Iterator):
            # Writing it as JSON would use it up.
            json = lambda stars: {} if stars else live  # noqa: E731
        elif made := _generated(part, source):
            fields[id(part)] = made
    return Validated(values, defaults, generated, fields, json)


def _generated(value: Any, written: Any) -> list[str]:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        return [
            name for name, field in fields if field.default_factory and name not in value.model_fields_set
        ]
    if not (_is_dataclass(value) and isinstance(written, Mapping)):
        return []
    return [
        field.name
        for field in dataclasses.fields(value)
        if field.default_factory is not dataclasses.MISSING or isinstance(field.default, FieldInfo)
        if not any(name in written for name in _names(field.name, _info(value, field)))
    ]


def _parts(value: Any, written: Any) -> Iterator[tuple[Any, Any]]:
    """Each object within it, and what the model wrote for that."""
    waiting, seen = [(value, written)], set()
    while waiting:
        value, written = waiting.pop()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | set | frozenset | Mapping):
            items = value.values() if isinstance(value, Mapping) else value
            if not _PLAIN.issuperset(map(type, items)):
                waiting += zip(items, _sources(value, written), strict=True)
            continue
        yield value, written
        if isinstance(value, RootModel):
            waiting.append((value.root, written))
        elif isinstance(value, BaseModel):
            fields = type(value).model_fields
            waiting += ((part, _written_for(name, fields.get(name), written)) for name, part in value)
        elif _is_dataclass(value):
            for field in dataclasses.fields(value):
                source = _written_for(field.name, _info(value, field), written)
                waiting.append((getattr(value, field.name, None), source))


def _sources(value: Collection[Any], written: Any) -> list[Any]:
    if isinstance(value, Mapping) and isinstance(written, Mapping):
        return [written.get(key, written.get(str(key))) for key in value]
    in_order = isinstance(value, list | tuple) and isinstance(written, list) and len(written) == len(value)
    return written if in_order else [None] * len(value)


def _written_for(name: str, field: FieldInfo | None, written: Any) -> Any:
    names = _names(name, field) if isinstance(written, Mapping) else ()
    return next((written[each] for each in names if each in written), None)


def _names(name: str, field: FieldInfo | None) -> list[str]:
    alias = field and field.validation_alias
    choices = [getattr(each, "path", [each])[0] for each in getattr(alias, "choices", [alias])]
    return [*filter(None, choices), name]


def _info(value: Any, field: "dataclasses.Field[Any]") -> FieldInfo | None:
    own = field.default if isinstance(field.default, FieldInfo) else None
    return getattr(value, "__pydantic_fields__", {}).get(field.name, own)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | dict | set | frozenset) and not value)


def was_written(name: str, field: FieldInfo, written: Mapping[str, Any]) -> bool:
    return any(each in written for each in _names(name, field))
