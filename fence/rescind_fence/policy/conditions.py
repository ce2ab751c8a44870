"""A rule's condition, in the Common Expression Language."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from rescind_fence import encoding
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import Reversibility
from rescind_fence.policy import unseen

VARIABLES = ("effect", "target", "level", "reversibility", "args", "scope", "intent", "state_bound")
_LONGEST = 1000
_FUNCTIONS = {
    *("size", "contains", "startsWith", "endsWith", "matches"),
    *("int", "uint", "double", "string", "bytes", "duration", "timestamp"),
    *("getFullYear", "getMonth", "getDate", "getDayOfWeek", "getHours", "getMinutes", "getSeconds"),
}
_BOUND_BY_MACRO = re.compile(r"\.\s*(?:all|exists|exists_one|map|filter)\s*\(\s*(\w+)\s*,")
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
_INTENT = ("id", "version", "objective", "parameters", "constraints", "groups")
_CLOSED: dict[str, list[str]] = {"level": list(Level), "reversibility": list(Reversibility)}
_SYNTAX = re.compile(r"<input>:\d+:(\d+): (.*)")


class Undecidable(Exception):
    """The condition is neither true nor false of these facts."""


class Condition:
    def __init__(self, source: str) -> None:
        # Slow to import, and most commands never need it.
        import cel

        if len(source) > _LONGEST:
            raise Invalid(f"the condition is {len(source)} characters long; the limit is {_LONGEST}")
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            found = _SYNTAX.search(str(error))
            cause = f"at its character {found[1]}, {found[2].partition(' expecting')[0]}" if found else ""
            raise Invalid(f"the condition is not CEL: {cause[:200] or 'it cannot be parsed'}") from None
        known = {*VARIABLES, *_BOUND_BY_MACRO.findall(source)}
        for name in self._program.variables():
            if name not in known:
                hint = f"text needs quotes, and the variables are {', '.join(VARIABLES)}"
                raise Invalid(f"the condition uses {name!r}, which is nothing; {hint}")
        for name in self._program.functions():
            if name[0].isalpha() and name not in _FUNCTIONS:
                raise Invalid(
                    f"the condition calls {name!r}; the functions are {', '.join(sorted(_FUNCTIONS))}"
                )
        _require_sense(source)
        self.source = source
        self._uses = [name for name in VARIABLES if name in self._program.variables()]

    def holds(self, facts: Mapping[str, Any]) -> bool:
        omitted = tuple(encoding.omissions(facts["args"])) if "args" in self._uses else ()
        try:
            program = unseen.without(self.source, omitted) if omitted else self._program
            value = program.execute({name: facts[name] for name in self._uses})
        except KeyError as error:
            if omitted and unseen.UNSEEN in str(error):
                raise Undecidable("it reads an argument that is secret, or too large to be kept") from None
            raise Undecidable(f"there is no field {error}") from None
        except Exception as error:
            # The kind alone, since its text may hold the arguments' values.
            raise Undecidable(f"it raised {type(error).__name__}") from None
        if not isinstance(value, bool):
            raise Undecidable(f"it gave {type(value).__name__}, not true or false")
        return value


def _require_sense(source: str) -> None:
    """Mistakes that CEL accepts, and that would make a rule fit too little or cost too much."""
    code = _STRING.sub('""', source)
    for name, values in _CLOSED.items():
        word = rf"(?<![\w.]){name}\b"
        if re.search(rf"{word}\s*[<>]|[<>]=?\s*{word}", code):
            raise Invalid(f"{name} is text, so < and > would go by the alphabet; write {name} in [...]")
        for compared in re.findall(rf"{word}\s*(?:[=!]=|in)\s*(\[[^\]]*\]|{_STRING.pattern})", source):
            if wrong := [text for text in _STRING.findall(compared) if text[1:-1] not in values]:
                raise Invalid(f"{name} is never {wrong[0]}; it is one of {', '.join(values)}")
    for field in re.findall(r"(?<![\w.])intent\s*\.\s*(\w+)", code):
        if field not in _INTENT:
            raise Invalid(f"intent has no field {field!r}; it has {', '.join(_INTENT)}")
    for loop in _BOUND_BY_MACRO.finditer(code):
        rest = code[loop.end() :]
        depths = itertools.accumulate((c == "(") - (c == ")") for c in rest)
        end = next((at for at, depth in enumerate(depths) if depth < 0), len(rest))
        if _BOUND_BY_MACRO.search(rest[:end]):
            raise Invalid(
                "one loop is inside another, which a long argument could make too slow for the gate"
            )
