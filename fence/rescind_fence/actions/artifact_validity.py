"""Judging artifacts by walking up from them. It costs one read for each level that is in doubt."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rescind_fence.errors import NotFound
from rescind_fence.records import artifacts as records
from rescind_fence.records import fences, notes, operations
from rescind_fence.records.artifacts import Node, View
from rescind_fence.rules import artifacts as rules
from rescind_fence.store.store import Store
from rescind_fence.transactions import IntentKeys, Query, each

T = TypeVar("T")

# A long script would hold up everyone else.
_AT_A_TIME = 256


async def assess(store: Store, keys: IntentKeys, view: View, wanted: Sequence[Node]) -> list[rules.Verdict]:
    digests, nodes, level = rules.ViewDigests(view), {node.id: node for node in wanted}, wanted
    doubtful: list[Node] = []
    while level := [node for node in level if rules.local_verdict(node, digests) is None]:
        doubtful += level
        level = await named(
            store, keys, {id for n in level for id in n.depends_on.artifacts if id not in nodes}
        )
        nodes.update((node.id, node) for node in level)

    async def read(query: Callable[[IntentKeys, str], Query[T]], names: Iterable[str]) -> dict[str, T]:
        return await _read(store, keys, query, names)

    resources = await read(notes.resource, (s.resource for node in doubtful for s in node.depends_on.states))
    ledger = await read(
        operations.operation, (key for node in doubtful for key in node.depends_on.operations)
    )
    related = rules.DependencyState(
        await read(
            fences.along, (s for node in nodes.values() for s in (node.scope, *node.depends_on.scopes))
        ),
        {name: found.record.current if found else None for name, found in resources.items()}
        | ({view.state.resource: view.state.reference} if view.state else {}),
        {key: found.record if found else None for key, found in ledger.items()},
    )
    verdicts = rules.judge(nodes, digests, related)
    return [verdicts[node.id] for node in wanted]


async def named(store: Store, keys: IntentKeys, ids: Iterable[str]) -> list[Node]:
    found = await _read(store, keys, records.node, ids)
    if missing := [id for id, node in found.items() if node is None]:
        raise NotFound(f"intent {keys.id!r} has no artifact with the id {missing[0]!r}")
    return [node for node in found.values() if node]


async def unverified(store: Store, keys: IntentKeys, view: View, subject: str, checks: Sequence[str]) -> str:
    """Why one of these checks does not stand for an artifact, or for the intent; empty if all do."""
    for check in checks:
        stored = await store.read(keys.partition, records.latest(keys, records.slot(check, subject)))
        if stored is None:
            return f"the check {check!r} has not been made"
        if not stored.record.passed:
            return f"the check {check!r} failed"
        [verdict] = await assess(store, keys, view, [stored.record])
        if not verdict.good:
            return f"the check {check!r} has to be made again, since {verdict.why}"
    return ""


async def _read(
    store: Store, keys: IntentKeys, query: Callable[[IntentKeys, str], Query[T]], names: Iterable[str]
) -> dict[str, T]:
    unique, found = list(dict.fromkeys(names)), list[T]()
    for start in range(0, len(unique), _AT_A_TIME):
        found += await store.read(
            keys.partition, each([query(keys, n) for n in unique[start : start + _AT_A_TIME]])
        )
    return dict(zip(unique, found, strict=True))
