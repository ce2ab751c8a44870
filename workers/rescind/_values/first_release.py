"""How the first release wrote values. Operations that it keyed are recognised by this."""

from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from rescind._values import equality
from rescind._values.shapes import JSON, Shape


def spelling(value: object) -> Any:
    """None for a value that it refused."""
    try:
        builtins = msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_dump_model)
        return msgspec.json.decode(msgspec.json.encode(builtins))
    except Exception:
        return None


def _dump_model(value: Any) -> Any:
    return value.model_dump(mode="json", warnings=False)


def with_fewer_defaults(view: Any, shape: Shape) -> Iterator[Any]:
    """It wrote defaults out, and the code that it ran may have lacked some optional parameters or fields."""
    last = {(shape.name, key): None for key in shape.defaults}
    inner = sorted({(each.name, key) for each in shape.within() for key in each.defaults} - last.keys())
    every, own = [*inner, *last], [*last]
    yield view
    likely = [every, own, *([one] for one in reversed(every))]
    for lacking in (*likely, *(own[-count:] for count in range(2, len(own)))):
        if lacking:
            yield _without(view, shape, lacking)


def _without(view: Any, shape: Shape, lacking: Collection[tuple[str, str]]) -> Any:
    if shape is JSON:
        return view
    if shape.kind in equality.WRAPPERS:
        return _without(view, shape.part(0), lacking)
    if isinstance(view, list):
        return [_without(item, shape.part(index), lacking) for index, item in enumerate(view)]
    if not isinstance(view, dict):
        return view
    return {
        key: _without(view[key], part, lacking)
        for key, part in equality.parts_of(view, shape)
        if not (key in shape.defaults and (shape.name, key) in lacking)
    }
