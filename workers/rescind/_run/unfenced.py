"""Telling the ledger of what a run can do outside the gate, before it does."""

from collections.abc import Iterable

from rescind._run.state import Holder
from rescind_fence import limits
from rescind_fence.model.unfenced import DeclareUnfenced


def undeclared(holder: Holder, scope: str, names: Iterable[str]) -> list[str]:
    shown = (limits.UNPRINTABLE.sub("?", name)[: limits.NAME_LENGTH] or "?" for name in names)
    return [name for name in dict.fromkeys(shown) if (scope, name) not in holder.memory.unfenced]


async def declare(holder: Holder, scope: str, names: Iterable[str]) -> None:
    """Raises as an admission does, so that no receipt can lack an ability that was used."""
    fresh = undeclared(holder, scope, names)
    for start in range(0, len(fresh), limits.NAMED_KEYS):
        some = tuple(fresh[start : start + limits.NAMED_KEYS])
        holder.require()
        if refusal := await holder.ask(DeclareUnfenced(holder.authority, scope, some)):
            holder.refuse(refusal)
        holder.memory.unfenced.update((scope, name) for name in some)
