"""What a policy says about one use of an effect. Every rule that fits applies, in no order."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence import encoding
from rescind_fence.model.intents import Level, Version
from rescind_fence.model.operations import EffectSpec
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.model.tokens import UNDO
from rescind_fence.policy.conditions import Condition, Undecidable

HUMAN = "human"
APPROVAL_SECONDS = 3600

Facts = Mapping[str, Any]
_FORMER = "former_names"


class Then(StrEnum):
    ALLOW = "allow"
    DENY = "deny"
    REQUIRE_APPROVAL = "require_approval"
    REQUIRE_VERIFICATION = "require_verification"


class Match(Struct, frozen=True):
    # The values that each of effect, target and level may have, where the file names any.
    among: Mapping[str, Sequence[str]]
    when: Condition | None

    def fits(self, facts: Facts) -> bool:
        """Under any name that the effect has had, or renaming it would get it past a rule."""
        return any(
            self._fits({**facts, "effect": name}) for name in (facts["effect"], *facts.get(_FORMER, ()))
        )

    def _fits(self, facts: Facts) -> bool:
        named = all(facts[name] in values for name, values in self.among.items())
        return named and (self.when is None or self.when.holds(facts))

    def __str__(self) -> str:
        named = [f"{name} {' or '.join(values)}" for name, values in self.among.items()]
        return ", ".join(named or ["any effect"]) + (f", when {self.when.source}" if self.when else "")


class Rule(Struct, frozen=True):
    # How messages refer to it: by its name, or else its line.
    label: str
    match: Match
    then: Then
    reason: str
    checks: tuple[str, ...]
    lasts: float


class Certificate(Struct, frozen=True):
    worker_class: str
    match: Match


class Rulebook(Struct, frozen=True):
    rules: Sequence[Rule] = ()
    # None where every worker counts as competent.
    competence: Sequence[Certificate] | None = None
    deny_by_default: bool = False
    exempt_existing: bool = False
    confirm_endings: bool = False


class Ruling(Struct, frozen=True):
    # Why it is forbidden, and why it needs an approval; empty if it does not.
    denial: str = ""
    approval: str = ""
    lasts: float = APPROVAL_SECONDS
    checks: tuple[str, ...] = ()


def facts(
    effect: EffectSpec, arguments: Any, scope: str, intent: str, version: Version, state_bound: bool
) -> Facts:
    about = {"id": intent, "version": version.version, "objective": version.objective}
    lists = {"constraints": list(version.constraints), "groups": list(version.groups)}
    return {
        "effect": effect.name,
        _FORMER: list(effect.former_names),
        "target": effect.target,
        "level": effect.authority.value,
        "reversibility": effect.reversibility.value,
        "args": encoding.visible_arguments(arguments),
        "scope": scope,
        "intent": about | lists | {"parameters": version.parameters},
        "state_bound": state_bound,
    }


def default_ruling(level: str) -> Ruling:
    """What holds under every policy, and under none."""
    return Ruling(approval="a privileged effect needs an approval" if level == Level.PRIVILEGED else "")


def rule(book: Rulebook, about: Facts) -> Ruling:
    fitting = []
    for each in book.rules:
        try:
            if each.match.fits(about):
                fitting.append(each)
        except Undecidable as error:
            if each.then is not Then.ALLOW:
                return Ruling(denial=f"{each.label} cannot be decided, so it forbids this: {error}")
    if denying := [each for each in fitting if each.then is Then.DENY]:
        return Ruling(denial=_because(denying[0], "forbids this"))
    # An owner's request for an undo is its permission.
    if book.deny_by_default and not fitting and not about["effect"].endswith(UNDO):
        return Ruling(denial="no rule allows this")
    asking = [each for each in fitting if each.then is Then.REQUIRE_APPROVAL]
    return Ruling(
        approval="; ".join(_because(each, "requires an approval") for each in asking[:3])
        or default_ruling(about["level"]).approval,
        lasts=min((each.lasts for each in asking), default=APPROVAL_SECONDS),
        checks=tuple(dict.fromkeys(check for each in fitting for check in each.checks)),
    )


def uncertified(book: Rulebook, about: Facts, worker_class: str | None) -> Decision | None:
    if book.competence is None:
        return None
    # Whoever may do a thing may undo it.
    former = [name.removesuffix(UNDO) for name in about.get(_FORMER, ())]
    either = about, {**about, "effect": about["effect"].removesuffix(UNDO), _FORMER: former}
    classes = {c.worker_class for c in book.competence if any(_certifies(c, facts) for facts in either)}
    what = f"{about['effect']!r} on {about['target']!r}"
    if HUMAN in classes:
        return refuse(ReasonCode.HUMAN_REQUIRED, f"{what} is for a person to do")
    if worker_class in classes:
        return None
    if not classes:
        return refuse(ReasonCode.NO_SUPPORTED_EXECUTION_PATH, f"no class of worker is certified for {what}")
    own = f"is of the class {worker_class!r}" if worker_class else "has no class"
    certified = ", ".join(sorted(classes)[:8])
    message = f"{what} is certified for {certified}, and this worker's token {own}"
    return refuse(ReasonCode.NOT_CERTIFIED, message, certified, worker_class)


def _certifies(certificate: Certificate, about: Facts) -> bool:
    try:
        return certificate.match.fits(about)
    except Undecidable:
        return certificate.worker_class == HUMAN


def _because(rule: Rule, verb: str) -> str:
    return f"{rule.label} {verb}" + (f" ({rule.reason})" if rule.reason else "")
