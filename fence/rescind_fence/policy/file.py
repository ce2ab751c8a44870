"""Reading a policy file, as YAML's nodes: they know their lines and turn no text into a number."""

import difflib
import functools
import re
from collections.abc import Sequence

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import Level
from rescind_fence.policy.conditions import Condition
from rescind_fence.policy.rulebook import APPROVAL_SECONDS, Certificate, Match, Rule, Rulebook, Then

_MATCH = ("effect", "target", "level", "when")
_GATED = [level.value for level in Level if level.exceeds(Level.PROPOSE)]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NULL = "tag:yaml.org,2002:null"
_ENTRIES = 500

Fields = dict[str, Node]


@functools.lru_cache(maxsize=64)
def parse(text: str) -> Rulebook:
    top = _fields(_root(text), ("rules", "competence", "default", "exempt_existing", "confirm_endings"))
    return Rulebook(
        rules=[_rule(node) for node in _entries(top["rules"])] if "rules" in top else (),
        competence=[_certificate(n) for n in _entries(top["competence"])] if "competence" in top else None,
        deny_by_default="default" in top and _choice(top["default"], ("allow", "deny")) == "deny",
        exempt_existing=_flag(top.get("exempt_existing")),
        confirm_endings=_flag(top.get("confirm_endings")),
    )


def _root(text: str) -> Node:
    try:
        root: Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = (
            "; try the condition in quotes" if "when:" in "".join(text.split("\n")[line - 1 : line]) else ""
        )
        hint += "; it has non-breaking spaces" if "\xa0" in text else ""
        raise Invalid(f"line {line}: this is not YAML: {error.problem}{begun}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Invalid(f"line {line}: it has the unprintable character U+{error.character:04X}") from None
    except (ValueError, OverflowError):
        # PyYAML lets these through, with no position.
        raise Invalid("line 1: the policy has an escape or a number that is out of range") from None
    except RecursionError:
        raise Invalid("line 1: the policy is nested too deeply") from None
    if root is None:
        # A file that came out empty must not lift every rule.
        raise Invalid("line 1: the policy is empty; to have no rules, write `rules: []`")
    return root


def _rule(node: Node) -> Rule:
    fields = _fields(node, ("name", *_MATCH, "then", "reason", "checks", "lasts"))
    if "then" not in fields:
        raise _problem(node, f"a rule needs `then`: one of {', '.join(Then)}")
    then = Then(_choice(fields["then"], [then.value for then in Then]))
    for name, owner in (("checks", Then.REQUIRE_VERIFICATION), ("lasts", Then.REQUIRE_APPROVAL)):
        if name in fields and then is not owner:
            raise _problem(fields[name], f"`{name}` goes with `then: {owner}`")
    if then is Then.REQUIRE_VERIFICATION and "checks" not in fields:
        raise _problem(node, "this rule needs `checks`, which names what must have passed")
    line = node.start_mark.line + 1
    return Rule(
        label=f"the rule {_name(fields['name'])!r}" if "name" in fields else f"the rule at line {line}",
        match=_match(fields),
        then=then,
        reason=limits.clip(_text(fields["reason"]).strip()) if "reason" in fields else "",
        checks=tuple(map(_name, _one_or_more(fields["checks"]))) if "checks" in fields else (),
        lasts=_seconds(fields["lasts"]) if "lasts" in fields else APPROVAL_SECONDS,
    )


def _certificate(node: Node) -> Certificate:
    fields = _fields(node, ("class", *_MATCH))
    if "class" not in fields:
        raise _problem(node, "this needs `class`: a class of worker, or human")
    return Certificate(_name(fields["class"]), _match(fields))


def _match(fields: Fields) -> Match:
    among: dict[str, list[str]] = {
        name: [_choice(n, _GATED) if name == "level" else _exact(n) for n in _one_or_more(fields[name])]
        for name in ("effect", "target", "level")
        if name in fields
    }
    if "when" not in fields:
        return Match(among, None)
    source = _text(fields["when"])
    try:
        return Match(among, Condition(source))
    except Invalid as error:
        raise _problem(fields["when"], str(error)) from None


def _fields(node: Node, known: Sequence[str]) -> Fields:
    if not isinstance(node, MappingNode):
        raise _problem(node, f"expected `name: value` lines, with names among {', '.join(known)}")
    fields: Fields = {}
    for key, value in node.value:
        if (name := _text(key)) == "environment" and "target" in known:
            raise _problem(key, "an effect's environment is its `target`; use that")
        if _choice(key, known) in fields:
            raise _problem(key, f"`{name}` is given twice")
        fields[name] = value
    return fields


def _entries(node: Node) -> list[Node]:
    if not isinstance(node, SequenceNode):
        raise _problem(node, "expected a list, with `- ` before each item, or `[]`")
    if len(node.value) > _ENTRIES:
        raise _problem(node, f"the list has {len(node.value)} items; the limit is {_ENTRIES}")
    return list(node.value)


def _one_or_more(node: Node) -> list[Node]:
    if not (items := _entries(node) if isinstance(node, SequenceNode) else [node]):
        raise _problem(node, "the list is empty, so nothing would fit it")
    return items


def _text(node: Node) -> str:
    # `when: !has(x) && y` would otherwise be read as `y`, under a tag.
    if node.tag.startswith("!") or (node.start_mark.buffer or " ")[node.start_mark.pointer] in "!&":
        raise _problem(node, "a value that starts with ! or & has to be in quotes")
    if not isinstance(node, ScalarNode):
        raise _problem(node, "expected one value, and found a list or a mapping; quotes make text of it")
    if node.tag == _NULL:
        raise _problem(node, "the value is missing")
    return str(node.value)


def _name(node: Node) -> str:
    value = _text(node)
    try:
        limits.name("the name", value)
    except Invalid as error:
        raise _problem(node, str(error)) from None
    return value


def _exact(node: Node) -> str:
    """A pattern or a list, taken for one name, would make a rule that silently never applies."""
    if re.search(r"[*,]", name := _name(node)):
        advice = "write a list as [a, b], leave the line out for any, or use `when`"
        raise _problem(node, f"{name!r} would have to match exactly; {advice}")
    return name


def _choice(node: Node, options: Sequence[str]) -> str:
    if (value := _text(node)) not in options:
        near = difflib.get_close_matches(value.lower(), options, 1)
        hint = f"did you mean {near[0]}?" if near else f"expected one of {', '.join(options)}"
        raise _problem(node, f"{value[:80]!r} is not known here; {hint}")
    return value


def _flag(node: Node | None) -> bool:
    if node is not None and (said := _text(node).lower()) not in ("true", "false", "yes", "no"):
        raise _problem(node, f"expected true or false, not {said[:80]!r}")
    return node is not None and said in ("true", "yes")


def _seconds(node: Node) -> float:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,3}) ?([smhd])", _text(node))):
        raise _problem(node, "expected a length of time such as 90s, 15m, 2h or 1d")
    return int(found[1]) * _UNITS[found[2]]


def _problem(node: Node, cause: str) -> Invalid:
    return Invalid(f"line {node.start_mark.line + 1}: {cause}")
