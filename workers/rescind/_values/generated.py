"""Values that a default factory made, such as ids. A repeated call has to act on the ones first recorded."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

from rescind._values import equality, records
from rescind._values.decoding import Decoder
from rescind._values.encoding import Encoder
from rescind._values.parsing import parse
from rescind._values.shapes import SETS, Shape, Unfit

CANNOT_BE_GIVEN = "was recorded with another generated value, which it cannot be given"


def any_in(shape: Shape) -> bool:
    return bool(shape.generated) or any(map(any_in, {*shape.parts, *shape.keys}))


def left_out(view: Any, shape: Shape) -> Any:
    if not any_in(shape):
        return view
    if shape.kind in equality.WRAPPERS:
        return left_out(view, shape.part(0))
    if isinstance(view, list):
        return [left_out(item, shape.part(index)) for index, item in enumerate(view)]
    parts = equality.parts_of(view, shape)
    return {key: left_out(view[key], part) for key, part in parts if key not in shape.generated}


def recorded_fields(
    values: Mapping[str, Any],
    view: dict[str, Any],
    shape: Shape,
    recorded: dict[str, Any],
    parsed: Callable[[str], Any] | None = None,
) -> dict[str, Any]:
    """Those of `values` that have to change. Only what was generated does, so a secret beside it is kept."""
    changed = {}
    for key, part in equality.parts_of(view, shape):
        if key not in values or view[key] == (theirs := recorded.get(key, records.MISSING)):
            continue
        try:
            if theirs is records.MISSING:
                # Nobody has seen it.
                _require(key in shape.defaults)
            elif key in shape.generated:
                by_its_class = parsed if part.kind == "parsed" else None
                changed[key] = by_its_class(key) if by_its_class else _like(values[key], part, theirs)
            elif any_in(part):
                changed[key] = _as_recorded(values[key], view[key], part, theirs)
        except Unfit as unfit:
            raise unfit.under(key) from None
    return changed


def _as_recorded(value: Any, view: Any, shape: Shape, recorded: Any) -> Any:
    if view == recorded or not any_in(shape):
        return value
    if shape.kind == "parsed" and getattr(value, "__pydantic_root_model__", False):
        records.put(made := copy.copy(value), "root", _as_recorded(value.root, view, shape.part(0), recorded))
        return made
    if shape.kind in equality.WRAPPERS:
        return _as_recorded(value, view, shape.part(0), recorded)
    _require(type(view) is type(recorded) and shape.kind not in SETS)
    if shape.kind == "object":
        return _record(value, view, shape, recorded)
    made = copy.copy(value)
    if isinstance(view, dict):
        keys = dict(zip(view, value, strict=True))
        by_text = {text: value[key] for text, key in keys.items()}
        for text, part in recorded_fields(by_text, view, shape, recorded).items():
            made[keys[text]] = part
        return made
    _require(len(view) == len(recorded))
    items = [_as_recorded(item, view[at], shape.part(at), recorded[at]) for at, item in enumerate(value)]
    if isinstance(value, tuple):
        return tuple.__new__(type(value), items)
    made.clear()
    made.extend(items)
    return made


def _record(record: Any, view: dict[str, Any], shape: Shape, recorded: dict[str, Any]) -> Any:
    keys = {field.name: field.key for field in records.fields_of(type(record)) or ()}
    values = records.values_of(record)
    names = {key: name for name in values if (key := keys.get(name, name))}

    def parsed(key: str) -> Any:
        return getattr(parse(recorded, type(record)), names[key])

    by_key = {key: values[name] for key, name in names.items()}
    made = copy.copy(record)
    for key, part in recorded_fields(by_key, view, shape, recorded, parsed).items():
        records.put(made, names[key], part)
    now = Encoder().encode(made)[0]
    _require(all(now.get(key) == recorded[key] for key in shape.generated if key in names.keys() & recorded))
    return made


def _like(value: Any, shape: Shape, recorded: Any) -> Any:
    """The ledger gives the view alone, so the types are those of what the factory has made this time."""
    view = (encoder := Encoder()).encode(value)[0]
    _require(type(view) is type(recorded) and view not in ([], {}))
    with contextlib.suppress(Unfit):
        return Decoder(classes=encoder.classes).decode(copy.deepcopy(recorded), shape, ())
    raise Unfit(CANNOT_BE_GIVEN)


def _require(holds: bool) -> None:
    if not holds:
        raise Unfit(CANNOT_BE_GIVEN)
