"""Encoding an object field by field. Its view is what its own library would write, less its secrets."""

import contextlib
from collections.abc import Collection
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import msgspec

from rescind._values import equality, records, secrets
from rescind._values.records import Field
from rescind._values.shapes import JSON, SCALARS, SETS, Shape, Unfit, column
from rescind_fence import limits

if TYPE_CHECKING:
    from rescind._values.encoding import Encoder, Encoding

_EMPTY = (list, dict, set, tuple, frozenset, bytearray)


def encode(encoder: "Encoder", record: Any) -> "Encoding":
    kind, values = type(record), records.values_of(record)
    is_model, declared = (
        records.is_model(kind),
        {field.name: field for field in records.fields_of(kind) or ()},
    )
    config = getattr(kind, "__struct_config__", None)
    given = record.model_fields_set if is_model else values
    made = (encoder.generated or {}).get(id(record), ())
    view, shapes = records.tag_of(kind), dict[str, Shape]()
    unset, defaults, generated = list[str](), list[str](), list[str]()
    faults, outer = len(encoder.faults), encoder.in_model
    encoder.in_model |= is_model
    encoder.doubtful |= bool(records.other_state(record)) or bool(declared.keys() - values.keys())
    for name, value in values.items():
        field = declared.get(name) or Field(name, name)
        if (key := field.key) is None or value is msgspec.UNSET:
            encoder.doubtful = True
            if name in given and not equality.same(field.default, value):
                encoder.withhold(name, value)
        elif not (config and config.omit_defaults and _omitted(field, value)):
            withheld = len(encoder.withheld)
            view[key], shapes[key] = encoder.at(name, value)
            unset += [key] * (name not in given)
            defaults += [key] * _at_default(field, value, view[key], shapes[key], name in given)
            # Not a value that can be changed in place, since it may have been.
            fixed = isinstance(value, (str, int, float, PurePath, *SCALARS.values()))
            generated += [key] * (name in made or (name not in given and field.factory is not None and fixed))
            encoder.not_given(withheld, default=key in defaults[-1:], generated=key in generated[-1:])
    encoder.in_model = outer

    name = encoder.name_of(record)
    if config and config.array_like and not _conceals(shapes.values()):
        encoder.doubtful = True
        return list(view.values()), Shape("parsed", name)
    if is_model and (dumped := _dump(encoder, record, faults)) is not records.MISSING:
        computed = [*kind.model_computed_fields]
        by_field = isinstance(dumped, dict) and view.keys() <= dumped.keys() and "root" not in declared
        if by_field:
            _follow(encoder, dumped, view, shapes, faults)
        # What it writes of its own accord may be made from a secret.
        if not (_conceals(shapes.values()) or _hides_a_secret(record, declared)):
            if not by_field or len(dumped) > len(view) + len(computed):
                encoder.doubtful = True
                del encoder.faults[faults:]
                dumped = _settled(dumped, shapes.get("root", JSON))
                own = Shape("object", defaults=tuple(defaults), generated=tuple(generated))
                return dumped, Shape("parsed", name, column([_beneath(dumped, view, shapes, own)]))
            generated += [key for key in dumped if key not in view]
            view = {key: view.get(key, part) for key, part in dumped.items()}
    shaped = {key: shape for key, shape in shapes.items() if shape is not JSON}
    lists = tuple(shaped), tuple(unset), tuple(defaults), tuple(generated)
    return view, Shape("object", name, column([*shaped.values()]), (), *lists)


def _dump(encoder: "Encoder", model: Any, faults: int) -> Any:
    # Dumping would use up an iterator, and would write NaN or a cycle in a way that hides it.
    if all(fault.reason.endswith("not supported") for fault in encoder.faults[faults:]):
        with contextlib.suppress(Exception):
            return msgspec.json.decode(msgspec.json.encode(model.model_dump(mode="json", warnings=False)))
    return records.MISSING


def _follow(
    encoder: "Encoder", dumped: dict[str, Any], view: dict[str, Any], shapes: dict[str, Shape], faults: int
) -> None:
    """Where pydantic writes a field in another way, as for a URL or a custom serializer, its way counts."""
    for key, shape in shapes.items():
        if not _conceals([shape]):
            try:
                equality.align(dumped[key], view[key], shape)
            except Unfit:
                view[key], shapes[key] = _settled(dumped[key], shape), Shape("parsed")
                encoder.doubtful = True
    if not any(each.kind == "unsupported" for shape in set(shapes.values()) for each in shape.within()):
        del encoder.faults[faults:]


def _beneath(dumped: Any, view: dict[str, Any], shapes: dict[str, Shape], own: Shape) -> Shape:
    """What is known of a view that a model wrote in its own way, so that its identity has no generated id."""
    if [*view] == ["root"]:
        return shapes["root"] if dumped == view["root"] else JSON
    if not isinstance(dumped, dict):
        return JSON
    alike = {key: shape for key, shape in shapes.items() if key in dumped and dumped[key] == view[key]}
    return msgspec.structs.replace(own, parts=column([*alike.values()]), fields=tuple(alike))


def _settled(dumped: Any, shape: Shape) -> Any:
    """pydantic writes a set in an order that differs between processes."""
    return sorted(dumped, key=limits.canonical) if shape.kind in SETS and isinstance(dumped, list) else dumped


def _conceals(shapes: Collection[Shape]) -> bool:
    return any(each.kind == "secret" for shape in shapes if shape is not JSON for each in shape.within())


def _hides_a_secret(model: Any, declared: dict[str, Field]) -> bool:
    """In an excluded field or a private attribute."""
    excluded = [vars(model).get(name) for name, field in declared.items() if field.key is None]
    with contextlib.suppress(RecursionError):
        return any(True for _ in secrets.contents([excluded, records.other_state(model)]))
    return False


def _omitted(field: Field, value: Any) -> bool:
    """msgspec's rule for `omit_defaults`."""
    return value is field.default or (field.factory is type(value) and type(value) in _EMPTY and not value)


def _at_default(field: Field, value: Any, view: Any, shape: Shape, given: bool) -> bool:
    if field.factory is None:
        return field.default is not records.MISSING and is_default(value, field.default)
    # The factory is not called, since it may count or take the time.
    return (field.factory is type(value) or not given) and equality.identity(view, shape) in ({}, [])


def is_default(value: Any, default: Any) -> bool:
    numbers = {type(value), type(default)} <= {int, float}
    return bool(value == default) if numbers else equality.same(default, value)
