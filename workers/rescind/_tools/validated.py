"""Arguments that a framework has validated, which a probe or a seal must get as the tool did."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_JSON = re.compile(
    r"(?:\W|typing|collections|abc|dict|list|str|int|float|bool|object|None|Any|Optional"
    r"|Union|Dict|List|Mapping|Sequence)*"
)


class Validated(dict[str, Any]):
    """As JSON, less what validation made up, so that it is the same at each replay."""

    def __init__(self, steady: Mapping[str, Any], dumped: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        super().__init__(steady)
        self._dumped, self._live = dumped, live

    def complete(self, hooks: Iterable[Callable[..., Any]]) -> dict[str, Any]:
        """With what was made up, and as objects where a hook's annotation asks for one."""
        typed = {
            name
            for hook in hooks
            for name, parameter in inspect.signature(hook).parameters.items()
            if parameter.annotation is not parameter.empty
            and not _JSON.fullmatch(inspect.formatannotation(parameter.annotation))
        }
        return dict(self._dumped) | {name: part for name, part in self._live.items() if name in typed}


def within(part: Any, whole: Any) -> bool:
    """Whether two JSON values are equal, but for keys that `part` lacks."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) == len(whole) and all(map(within, part, whole))
    return bool(part == whole) and isinstance(part, bool) == isinstance(whole, bool)
