"""Recording a run's abilities that do not pass the gate, before it uses them, so that receipts list them."""

from collections.abc import Iterable

from rescind._run.state import RunState
from rescind_fence import limits
from rescind_fence.model.unfenced import DeclareUnfenced


def printable(names: Iterable[str]) -> list[str]:
    shown = (limits.UNPRINTABLE.sub("?", name)[: limits.NAME_LENGTH] or "?" for name in names)
    return list(dict.fromkeys(shown))


def undeclared(state: RunState, scope: str, names: Iterable[str]) -> list[str]:
    return [name for name in printable(names) if (scope, name) not in state.progress.unfenced]


async def declare(state: RunState, scope: str, names: Iterable[str]) -> None:
    """Raises as an admission does, so that no receipt can lack an ability that was used."""
    fresh = undeclared(state, scope, names)
    for start in range(0, len(fresh), limits.NAMED_KEYS):
        some = tuple(fresh[start : start + limits.NAMED_KEYS])
        state.require()
        if refusal := await state.ask(DeclareUnfenced(state.authority, scope, some)):
            state.refuse(refusal)
        state.progress.unfenced.update((scope, name) for name in some)
