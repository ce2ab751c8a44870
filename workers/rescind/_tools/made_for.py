"""A digest of what a tool's probe, seal and compensation act on, which is the same in every process.

It is made of their names and of the settings that they have captured, such as a shop's address.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rescind_fence import limits

_DEPTH, _WIDTH = 4, 64
# Other numbers may be counters, which would differ after a restart.
_NAMING = ("id", "port", "db", "number", "account")


def made_for(hooks: Iterable[Callable[..., Any]]) -> str:
    found = [_settings(hook, _DEPTH) for hook in hooks]
    return limits.digest(found)[:32] if found else ""


def _settings(value: Any, depth: int, name: str = "id") -> Any:
    if isinstance(value, str | bytes | os.PathLike) or type(value).__name__.lower().endswith("url"):
        return ascii(value)
    if isinstance(value, int):
        return hex(value) if name.lower().endswith(_NAMING) else None
    if not depth or inspect.ismodule(value) or inspect.isclass(value):
        return getattr(value, "__name__", None) if depth else None
    parts = list(_parts(value).items())[:_WIDTH]
    inner = {ascii(key): _settings(part, depth - 1, key) for key, part in parts if isinstance(key, str)}
    return {key: part for key, part in inner.items() if part} or None


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, functools.partial):
        return {"function": value.func} | _numbered((*value.args, *value.keywords.values()))
    if inspect.ismethod(value):
        return {"function": value.__qualname__, "self": value.__self__}
    if inspect.isfunction(value):
        captured = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # It has no value yet.
                captured.append(cell.cell_contents)
        if value.__name__ == "<lambda>":
            # It has no name to tell it from the next one.
            captured += " ".join(value.__code__.co_names), value.__code__.co_consts
        return {"function": value.__qualname__} | _numbered(captured)
    if isinstance(value, tuple):
        return _numbered(value[:_WIDTH])
    if isinstance(value, dict):
        # One that is captured may well hold records, so just its addresses count.
        texts = ((key, part) for key, part in list(value.items())[:_WIDTH] if isinstance(part, str))
        return {key: part for key, part in texts if "://" in part or str(key).lower() in ("host", "path")}
    fields = getattr(value, "__dict__", None)
    return dict(fields) if isinstance(fields, dict) else {}


def _numbered(values: Iterable[Any]) -> dict[str, Any]:
    return {f"{place} id": value for place, value in enumerate(values)}
