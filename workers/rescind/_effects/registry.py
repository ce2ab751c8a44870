"""Finds the effect whose probe or seal should check an operation.

Several effects can share a name and act on different things, as tools made by one factory do. They are told
apart by `EffectSpec.made_for`, a digest of what their hooks act on.
"""

from collections import OrderedDict
from typing import Any

from rescind._effects.effect import Effect
from rescind_fence.model.effect_checks import About

Pair = tuple[str, str]

# Past these, the oldest are forgotten.
_OPERATIONS = 10_000
_KINDS = 1000


class Registry:
    def __init__(self) -> None:
        # By name and target, and then by digest.
        self._by_name: dict[Pair, dict[str, Effect[..., Any]]] = {}
        # Those that performed an operation, where its name may not lead to them.
        self._by_operation = OrderedDict[tuple[Pair, About], Effect[..., Any]]()

    def add(self, effect: Effect[..., Any], operation: tuple[str, str] | None = None) -> None:
        """`operation` is the intent and the key that it is about to perform."""
        for name, digest in effect._formerly_made_for.items():
            self._add(effect, (name, effect.target), digest, None)
        for name in effect._spec.names:
            self._add(effect, (name, effect.target), effect._spec.made_for, operation)

    def _add(
        self, effect: Effect[..., Any], pair: Pair, digest: str, operation: tuple[str, str] | None
    ) -> None:
        kinds = self._by_name.setdefault(pair, {})
        known = kinds.pop(digest, effect)
        known = kinds[digest] = effect if effect._hooks and not known._hooks else known
        if len(kinds) > _KINDS:
            del kinds[next(filter(None, kinds))]
        if operation and (digest or known._hooks is not effect._hooks):
            self._by_operation.setdefault((pair, About(*operation, digest)), effect)
            if len(self._by_operation) > _OPERATIONS:
                self._by_operation.popitem(last=False)

    def find(self, pair: Pair, about: About | None) -> Effect[..., Any] | None:
        kinds, digest = self._by_name.get(pair, {}), about.made_for if about else ""
        if about and (own := self._by_operation.get((pair, about))):
            return own
        # An effect with no digest is identified by its name and target alone.
        if found := kinds.get(digest) or kinds.get(""):
            return found
        # The operation may have no digest either. Among several, a guess could ask the wrong target.
        return next(iter(kinds.values())) if len(kinds) == 1 and not digest else None
