"""Whether an artifact is still good. It is worked out each time, so no mark can lag behind a change."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rescind_fence import limits, timestamps
from rescind_fence.errors import Invalid
from rescind_fence.model import artifacts as model
from rescind_fence.model.differences import FIELDS, PARAMETER
from rescind_fence.model.intents import StopKind
from rescind_fence.model.operations import State
from rescind_fence.model.runs import Authority
from rescind_fence.records import fences
from rescind_fence.records.artifacts import Node, View
from rescind_fence.records.ledger import Record

_IF_CHANGED = {
    model.ArtifactKind.CANDIDATE: model.Validity.INVALID_FOR_COMMIT,
    model.ArtifactKind.EVIDENCE: model.Validity.REVERIFY,
    model.ArtifactKind.SEARCH_NODE: model.Validity.HISTORICAL_ONLY,
}


class Verdict(NamedTuple):
    validity: model.Validity = model.Validity.REUSABLE
    why: str = ""

    @property
    def good(self) -> bool:
        return self.validity is model.Validity.REUSABLE


class DependencyState(NamedTuple):
    """The fences, resources and operations that the artifacts being judged depend on."""

    paths: Mapping[str, Sequence[fences.Fence]]
    # The latest reference that is known of each resource.
    states: Mapping[str, str | None]
    operations: Mapping[str, Record | None]


class ViewDigests:
    """A view, with the digest of each part worked out once."""

    def __init__(self, view: View) -> None:
        self.view, self.stamp = view, view.stamp
        self._digests: dict[str, str] = {}

    def digest(self, part: str) -> str:
        if part not in self._digests:
            self._digests[part] = limits.digest(self._value(part))[:16]
        return self._digests[part]

    def _value(self, part: str) -> object:
        version = self.view.version
        if part.startswith(PARAMETER):
            name = part.removeprefix(PARAMETER)
            return [version.parameters[name]] if name in version.parameters else []
        known = {
            model.VERSION: version.version,
            model.POLICY: self.view.policy,
            model.ARGUMENTS: None,
            model.UNDONE: self.view.undos,
        }
        if part not in (*known, *FIELDS):
            raise Invalid(f"{part!r} is not a part of an intent")
        return known[part] if part in known else getattr(version, part)


def new(
    view: View,
    authority: Authority,
    scope: str,
    names: tuple[str, str, str],
    kind: model.ArtifactKind,
    digest: str,
    depends_on: model.Dependencies,
    now: int,
) -> Node:
    """`names` are its id, its slot and its name."""
    sender, seen = (
        authority.mandate.task or authority.run,
        tuple(map(ViewDigests(view).digest, depends_on.parts)),
    )
    if_changed = _IF_CHANGED.get(kind, model.Validity.INVALID)
    return Node(*names, kind, authority.version, scope, sender, now, digest, depends_on, seen, if_changed)


def local_verdict(node: Node, digests: ViewDigests) -> Verdict | None:
    """The verdict, if it can be given without reading anything that the artifact depends on."""
    if node.replaced or node.id == digests.view.replacing:
        return Verdict(model.Validity.HISTORICAL_ONLY, "a later revision has replaced it")
    if node.stamp == digests.stamp:
        return Verdict()
    for part, seen in zip(node.depends_on.parts, node.seen, strict=True):
        if digests.digest(part) != seen:
            words = {
                model.VERSION: f"it depends on the whole of version {node.version}",
                model.UNDONE: "work has been undone",
            }
            return Verdict(node.if_changed, words.get(part, f"{part} has changed"))
    return None


def judge(nodes: Mapping[str, Node], digests: ViewDigests, related: DependencyState) -> dict[str, Verdict]:
    """`nodes` must include the parents of each node that has no local verdict."""
    verdicts: dict[str, Verdict] = {}
    for node in sorted(nodes.values(), key=lambda node: node.depth):
        paths = (related.paths[scope] for scope in (node.scope, *node.depends_on.scopes))
        if any(
            fences.stale(p, node.version) and fences.fate(p, node.version) is StopKind.CANCELLED
            for p in paths
        ):
            # Its clean-up has run, and its effects may have been undone by hand.
            verdicts[node.id] = Verdict(model.Validity.HISTORICAL_ONLY, "the work that made it was ended")
        elif verdict := local_verdict(node, digests):
            verdicts[node.id] = verdict
        else:
            why = _undone(node, digests.view, related)
            # Within its version a finished step stands, or one that a later step revises would never settle.
            if not why and not (
                node.kind is model.ArtifactKind.STEP and node.version == digests.view.version.version
            ):
                outdated = (nodes[id].name for id in node.depends_on.artifacts if not verdicts[id].good)
                why = _moved(node, related) or next((f"it rests on {name!r}" for name in outdated), "")
            verdicts[node.id] = Verdict(node.if_changed, why) if why else Verdict()
    return verdicts


def shown(intent: str, node: Node, verdict: Verdict, value: object = None) -> model.Artifact:
    same = "id", "name", "kind", "version", "scope", "sender", "digest", "depends_on", "passed", "subject"
    fields = {name: getattr(node, name) for name in same} | verdict._asdict()
    return model.Artifact(intent=intent, at=timestamps.to_date(node.at), value=value, **fields)


def _moved(node: Node, related: DependencyState) -> str:
    for state in node.depends_on.states:
        if (current := related.states[state.resource]) not in (None, state.reference):
            return f"{state.resource!r} has moved from {state.reference!r} to {current!r}"
    return ""


def _undone(node: Node, view: View, related: DependencyState) -> str:
    # What is pending stays wanted under its own version, and is aborted under any other.
    valid_states = (
        set(State) - {State.COMPENSATED} if node.version == view.version.version else {State.COMMITTED}
    )
    for key in node.depends_on.operations:
        record = related.operations[key]
        if record is None or record.undoing or record.deciding.state not in valid_states:
            return f"its operation {key!r} no longer stands"
    return ""
