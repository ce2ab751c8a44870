"""What the wrappers of agent frameworks have in common, beyond the gate."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from rescind import _values
from rescind.tools import ToolGate
from rescind_fence.errors import Invalid

# The name under which a framework's checkpoint has `gate.stamp`.
STAMP = "rescind"


class Fencing:
    def __init__(self, gate: ToolGate, from_version: int | None, unfenced: Iterable[str]) -> None:
        if not isinstance(gate, ToolGate):
            raise Invalid(f"a fence takes a gate, as in ToolGate(run), not {type(gate).__name__}")
        self.gate, self.from_version = gate, from_version
        self._unfenced = _values.sequence("unfenced", unfenced)

    def go_on(self, stamp: Mapping[str, Any] | None) -> None:
        """Before every tool and every request to the model, since a checkpoint may resume at either."""
        self.gate.check()
        self.gate.resume(stamp, from_version=self.from_version)

    def require_unfenced(self, name: str) -> None:
        if name not in self._unfenced:
            raise Invalid(
                f"calls of {name!r} cannot be made to pass the gate. Remove it or, if it changes nothing "
                f"or is fenced in another way, pass unfenced=[{name!r}]"
            )


def steady(validated: Any, written: Any, schema: Mapping[str, Any] | None = None) -> Any:
    """Validated arguments as JSON that is the same at each replay of what the model has `written`.

    Sets are sorted, and what a default factory made up, such as an id or a time, is left out.
    `schema` tells which those are when `validated` is a plain mapping.
    """
    properties = (schema or {}).get("properties", {})
    made_up = [name for name, about in properties.items() if about is True or "default" not in about]
    dumped = to_jsonable_python(validated, by_alias=False, bytes_mode="base64")
    return _steady(validated, dumped, written, made_up)


def _steady(value: Any, dumped: Any, written: Any, made_up: Iterable[str] = ()) -> Any:
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(dumped, list) and isinstance(value, set | frozenset):
        return sorted(dumped, key=json.dumps)
    if isinstance(dumped, list) and isinstance(value, list | tuple) and len(value) == len(dumped):
        given = written if isinstance(written, list) and len(written) == len(value) else [None] * len(value)
        return [_steady(*each) for each in zip(value, dumped, given, strict=True)]
    if not isinstance(dumped, dict):
        return dumped
    # If there is no telling what the model wrote, policy must see all of it.
    written = written if isinstance(written, Mapping) else dumped
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        unset = {name for name, f in fields if f.default_factory} - value.model_fields_set
        parts = dict(value)
    elif dataclasses.is_dataclass(value):
        parts = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
        made = {f.name for f in dataclasses.fields(value) if f.default_factory is not dataclasses.MISSING}
        unset = made - written.keys()
    elif isinstance(value, Mapping) and len(value) == len(dumped):
        parts, unset = dict(zip(dumped, value.values(), strict=True)), set(made_up) - written.keys()
    else:
        return dumped
    return {
        name: _steady(parts.get(name), part, written.get(name))
        for name, part in dumped.items()
        if name not in unset or part in (None, [], {})
    }
