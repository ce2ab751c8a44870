"""Telling the ledger of what a run can do outside the gate, before it does."""

from collections.abc import Iterable

from rescind._run.state import RunState
from rescind_fence import limits
from rescind_fence.model.unfenced import DeclareUnfenced


def undeclared(run_state: RunState, scope: str, names: Iterable[str]) -> list[str]:
    shown = (limits.UNPRINTABLE.sub("?", name)[: limits.NAME_LENGTH] or "?" for name in names)
    return [name for name in dict.fromkeys(shown) if (scope, name) not in run_state.progress.unfenced]


async def declare(run_state: RunState, scope: str, names: Iterable[str]) -> None:
    """Raises as an admission does, so that no receipt can lack an ability that was used."""
    fresh = undeclared(run_state, scope, names)
    for start in range(0, len(fresh), limits.NAMED_KEYS):
        some = tuple(fresh[start : start + limits.NAMED_KEYS])
        run_state.require()
        if refusal := await run_state.ask(DeclareUnfenced(run_state.authority, scope, some)):
            run_state.refuse(refusal)
        run_state.progress.unfenced.update((scope, name) for name in some)
