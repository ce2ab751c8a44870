"""A call's validated arguments, as the gate takes them."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_jsonable_python

from rescind._tools.validated import Validated


def steady(validated: Any, written: Any, schema: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
    """Validated arguments as JSON that is the same at each replay of what the model has `written`.

    Sets are sorted, and what a default factory made up, such as an id or a time, is left out.
    `schema` tells which those are when `validated` is a plain mapping.
    """
    properties = (schema or {}).get("properties", {})
    made_up = [name for name, about in properties.items() if about is True or "default" not in about]
    live = dict(validated)
    try:
        dumped = to_jsonable_python(validated, by_alias=False, bytes_mode="base64")
    except (PydanticSerializationError, ValueError):
        # The gate can tell calls apart by values that have no JSON.
        return live
    if not isinstance(dumped, dict):
        return live
    same = _steady(validated, dumped, written, made_up)
    return Validated(same, _steady(validated, dumped, None, whole=True), live)


def _steady(
    value: Any, dumped: Any, written: Any, made_up: Iterable[str] = (), *, whole: bool = False
) -> Any:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        # Its JSON is a row of stars, which is the same for every secret.
        return value
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(dumped, list) and isinstance(value, set | frozenset):
        return sorted(dumped, key=json.dumps)
    if isinstance(dumped, list) and isinstance(value, list | tuple) and len(value) == len(dumped):
        given = written if isinstance(written, list) and len(written) == len(value) else [None] * len(value)
        return [_steady(*each, whole=whole) for each in zip(value, dumped, given, strict=True)]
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
        name: _steady(parts.get(name), part, written.get(name), whole=whole)
        for name, part in dumped.items()
        if whole or name not in unset or part in (None, [], {})
    }
