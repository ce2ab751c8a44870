"""Whether a value came back as it was, and whether two stored views say the same."""

from collections import defaultdict, deque
from datetime import datetime, time
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Any

from rescind._values import records, secrets
from rescind._values.shapes import JSON, SETS, Shape, Unfit
from rescind_fence import encoding, limits

# Whole floats up to here are written as integers in an identity.
_WHOLE = 2.0**63
# Shapes that say something of the one inside them, which has the same view.
WRAPPERS = ("inexact", "enum", "given", "parsed")


def require_same(sent: Any, back: Any) -> None:
    """Equal, and of the same types, except that a named tuple or an enum may come back as its plain value."""
    if sent is back:
        return
    if type(sent) is not type(back) and not _stands_for(back, sent):
        raise Unfit(f"is of type {type(sent).__name__}, and would come back as {type(back).__name__}")
    if isinstance(sent, dict):
        _require(len(sent) == len(back))
        _require(not isinstance(sent, defaultdict) or sent.default_factory is back.default_factory)
        for (key, value), pair in zip(sent.items(), back.items(), strict=True):
            _require_same_at(key, key, pair[0])
            _require_same_at(key, value, pair[1])
    elif isinstance(sent, list | tuple | deque):
        _require(len(sent) == len(back) and (not isinstance(sent, deque) or sent.maxlen == back.maxlen))
        for index, pair in enumerate(zip(sent, back, strict=True)):
            _require_same_at(index, *pair)
    elif records.fields_of(type(sent)) is not None:
        ours, theirs = records.values_of(sent), records.values_of(back)
        for name in ours | theirs:
            _require_same_at(name, ours.get(name, records.MISSING), theirs.get(name, records.MISSING))
        state, other = records.other_state(sent), records.other_state(back)
        if state and not (records.compares_by_value(type(sent)) and _equal(sent, back)):
            for name, value in state.items():
                _require_same_at(name, value, other.get(name, records.MISSING))
    elif isinstance(sent, datetime | time):
        _require(sent.fold == back.fold)
        _require(
            (sent.replace(tzinfo=None), sent.utcoffset()) == (back.replace(tzinfo=None), back.utcoffset())
        )
    else:
        _require(str(sent) == str(back) if isinstance(sent, Decimal) else _equal(sent, back))


def same(sent: Any, back: Any) -> bool:
    try:
        require_same(sent, back)
    except (Unfit, RecursionError):
        return False
    return True


def align(other: Any, view: Any, shape: Shape, *, grown: bool = False) -> Any:
    """`other`, in the order of `view`, if it is a view of the same value. Otherwise raises `Unfit`.

    Equal numbers are the same, a field at its default may be absent, and a generated one may differ.
    With `grown`, any field may be absent.
    """
    if shape.kind in WRAPPERS:
        return align(other, view, shape.part(0), grown=grown)
    if isinstance(view, dict) and isinstance(other, dict):
        return _align_objects(other, view, shape, grown)
    if isinstance(view, list) and isinstance(other, list) and len(view) == len(other):
        if shape.kind not in SETS:
            pairs = enumerate(zip(other, view, strict=True))
            return [_align_at(index, *pair, shape.part(index), grown) for index, pair in pairs]
        ours = sorted(enumerate(view), key=lambda item: _rank(item[1]))
        for theirs, (index, item) in zip(sorted(other, key=_rank), ours, strict=True):
            _align_at(index, theirs, item, shape.part(index), grown)
    elif shape.kind == "Decimal":
        _require(isinstance(other, str) and _decimal(other) == _decimal(view))
    elif not (shape.kind == "secret" and other in (secrets.STARS, "")):
        _require(other == view and isinstance(other, bool) == isinstance(view, bool))
    return other


def identity(view: Any, shape: Shape = JSON) -> Any:
    """What is left of a view without what `align` overlooks."""
    if shape.kind in WRAPPERS:
        return identity(view, shape.part(0))
    if isinstance(view, dict):
        left_out = {*shape.defaults, *shape.generated}
        return {key: identity(view[key], part) for key, part in parts_of(view, shape) if key not in left_out}
    if isinstance(view, list):
        return [identity(item, shape.part(index)) for index, item in enumerate(view)]
    if shape.kind == "Decimal":
        return _decimal(view)
    return number(view) if isinstance(view, float) else view


def number(value: float | str) -> float | int:
    return int(exact) if (exact := float(value)).is_integer() and abs(exact) < _WHOLE else exact


def orders(view: Any, shape: Shape) -> list[list[str]]:
    """The keys of each mapping that is not sorted. An object's fields have no order that matters."""
    if shape.kind in WRAPPERS:
        return orders(view, shape.part(0))
    if isinstance(view, list):
        return [keys for index, item in enumerate(view) for keys in orders(item, shape.part(index))]
    if not isinstance(view, dict) or encoding.OMITTED in view:
        return []
    own = [list(view)] if shape.kind != "object" and list(view) != sorted(view) else []
    parts = dict(parts_of(view, shape))
    return own + [keys for key in sorted(view) for keys in orders(view[key], parts[key])]


def _align_objects(other: dict[str, Any], view: dict[str, Any], shape: Shape, grown: bool) -> dict[str, Any]:
    if unknown := [key for key in other if key not in view]:
        raise Unfit("would be dropped", unknown[:1])
    aligned = {}
    for key, part in parts_of(view, shape):
        if key in other:
            fresh = key in shape.generated
            aligned[key] = other[key] if fresh else _align_at(key, other[key], view[key], part, grown)
        elif not (key in shape.defaults or key in shape.generated or (grown and shape.kind != "dict")):
            raise Unfit("would be added", [key])
    return aligned


def parts_of(view: dict[str, Any], shape: Shape) -> list[tuple[str, Shape]]:
    if shape.kind != "object":
        return [(key, shape.part(index)) for index, key in enumerate(view)]
    named = shape.by_field()
    return [(key, named.get(key, JSON)) for key in view]


def _align_at(place: object, other: Any, view: Any, shape: Shape, grown: bool) -> Any:
    try:
        return align(other, view, shape, grown=grown)
    except Unfit as unfit:
        raise unfit.under(place) from None


def _require_same_at(place: object, sent: Any, back: Any) -> None:
    try:
        _require(back is not records.MISSING)
        require_same(sent, back)
    except Unfit as unfit:
        raise unfit.under(place) from None


def _stands_for(back: Any, sent: Any) -> bool:
    plain = (type(back) is tuple and hasattr(sent, "_fields")) or isinstance(sent, Enum)
    return (plain and isinstance(sent, type(back))) or (isinstance(sent, memoryview) and type(back) is bytes)


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:
        return False


def _rank(view: Any) -> str:
    return limits.canonical(identity(view))


def _decimal(text: str) -> str:
    """Without trailing zeros. `normalize` would also round."""
    try:
        sign, digits, exponent = Decimal(text).as_tuple()
    except InvalidOperation:
        return text
    if not isinstance(exponent, int):
        return text
    kept = "".join(map(str, digits)).rstrip("0")
    return str(Decimal(f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}")) if kept else "0"


def _require(holds: bool) -> None:
    if not holds:
        raise Unfit("would come back changed")
