"""Artifacts: values that a run keeps for later versions to reuse, with what each depends on."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from rescind_fence import limits, scopes
from rescind_fence.errors import Invalid
from rescind_fence.model.patches import Patch
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import EVERYONE, WORKERS, Http, Priority, Reads, Request
from rescind_fence.wire import Page

# An artifact can depend on these as on a part of the intent. `arguments` never changes.
VERSION = "version"
POLICY = "policy"
ARGUMENTS = "arguments"
# Changes with each undo. A check on the intent as a whole depends on it.
UNDONE = "undone"


class ArtifactKind(StrEnum):
    """What an artifact is. This decides its `Validity` once something that it depends on has changed."""

    PLAN = "plan"
    # A change that is prepared and not yet committed, such as a patch.
    CANDIDATE = "candidate"
    EVIDENCE = "evidence"
    # One explored branch of a search.
    SEARCH_NODE = "search_node"
    RESULT = "result"
    # A check that `run.verify` recorded.
    VERIFICATION = "verification"
    # The result of a `run.step`.
    STEP = "step"


class Validity(StrEnum):
    """What an artifact is still good for. It is worked out each time that the artifact is read."""

    REUSABLE = "reusable"
    # It has to be checked again before it is relied on.
    REVERIFY = "reverify"
    # It is only a record, as is a replaced revision and whatever cancelled work made.
    HISTORICAL_ONLY = "historical_only"
    # It may be read, but the gate refuses it as a candidate.
    INVALID_FOR_COMMIT = "invalid_for_commit"
    INVALID = "invalid"


class StateRef(Struct, frozen=True):
    """Something outside Rescind as it was at one moment: a branch's commit, an ETag, a row's version."""

    resource: str
    reference: str

    def check(self) -> None:
        """Raise `Invalid` if the resource or the reference is not a valid name."""
        limits.name("resource", self.resource)
        limits.name("state reference", self.reference)


class Dependencies(Struct, frozen=True, omit_defaults=True):
    parts: tuple[str, ...] = ()
    states: tuple[StateRef, ...] = ()
    # By id.
    artifacts: tuple[str, ...] = ()
    # The keys of operations that a step performed, whose results it took to stand.
    operations: tuple[str, ...] = ()
    # The scopes beneath its own that a step worked in.
    scopes: tuple[str, ...] = ()

    def __or__(self, other: "Dependencies") -> "Dependencies":
        fields = ((*getattr(self, name), *getattr(other, name)) for name in self.__struct_fields__)
        return Dependencies(*(tuple(dict.fromkeys(both)) for both in fields))

    def __len__(self) -> int:
        return sum(len(getattr(self, name)) for name in self.__struct_fields__)

    def check(self) -> None:
        limits.count("dependencies", len(self), limits.DEPENDENCIES)
        for what, names in (("part", self.parts), ("artifact id", self.artifacts), ("key", self.operations)):
            limits.names(what, names, limits.DEPENDENCIES)
        for scope in self.scopes:
            scopes.check(scope)
        for state in self.states:
            state.check()


WHOLE_VERSION = Dependencies((VERSION,))


class Artifact(Struct, frozen=True):
    """A value that a run kept. It stays reusable until a dependency changes or its work is cancelled."""

    intent: str
    # Names this revision. Keeping another value under the same name makes a new one.
    id: str
    name: str
    kind: ArtifactKind
    # Judged for the version of the run that read it, or else the latest. `why` says what changed.
    validity: Validity
    why: str
    version: int
    scope: str
    # The task that kept it, or the run, if that had no task.
    sender: str
    at: datetime
    digest: str
    depends_on: Dependencies
    # For a verification: whether the check passed, and the id of the artifact that it was made on.
    passed: bool | None
    subject: str | None
    # Left out of listings.
    value: Any = None


class Kept(Struct, frozen=True):
    artifact: Artifact | None = None
    refusal: Decision | None = None


class KeepArtifact(Request[Kept], frozen=True):
    method = "artifact.keep"
    changes = True
    roles = WORKERS
    authority: Authority
    scope: str
    name: str
    kind: ArtifactKind
    value: Any
    depends_on: Dependencies
    if_changed: Validity | None = None
    passed: bool | None = None
    subject: str | None = None

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.name("artifact name", self.name)
        limits.document("the artifact's value", self.value, limits.CHECKPOINT_BYTES)
        self.depends_on.check()
        if self.depends_on.operations:
            raise Invalid("a step depends on the operations that it performed, and nothing else can")
        if self.if_changed is Validity.REUSABLE:
            raise Invalid("if_changed cannot be reusable; leave out what the artifact does not depend on")
        if self.kind is ArtifactKind.STEP or (self.kind is ArtifactKind.VERIFICATION) == (
            self.passed is None
        ):
            raise Invalid("a step is kept by `run.step`, and a verification by `run.verify`")
        if self.subject is not None and (
            self.passed is None or self.subject not in self.depends_on.artifacts
        ):
            raise Invalid("a verification depends on its subject, and nothing else has one")


class GetArtifact(Request[Artifact | None], frozen=True):
    """The latest revision with this name, or else the one with this id."""

    method = "artifact.get"
    roles = EVERYONE
    reads = Reads.VALUE
    intent: str
    name: str
    version: int | None = None

    def check(self) -> None:
        super().check()
        limits.name("artifact name", self.name)


class ListArtifacts(Request[Page[Artifact]], frozen=True):
    """Kept work, newest first, as it stands under the latest version."""

    method = "artifact.list"
    roles = EVERYONE
    priority = Priority.BACKGROUND
    reads = Reads.PAGE
    http = Http(
        "GET /intents/{intent}/artifacts", "artifacts", "intents", omits=("kinds", "replaced", "supposing")
    )
    intent: str
    kinds: list[ArtifactKind] = field(default_factory=lambda: list(ArtifactKind))
    # Include the revisions that later ones have replaced.
    replaced: bool = False
    # As they would stand after this amendment.
    supposing: Patch | None = None
    limit: int = 100
    cursor: str | None = None

    def check(self) -> None:
        super().check()
        if self.supposing:
            self.supposing.check()


class MakeCacheKey(Request[str], frozen=True):
    method = "artifact.cache_key"
    roles = WORKERS
    authority: Authority
    scope: str
    # A digest of the caller's own values.
    inputs: str
    depends_on: Dependencies

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.identifier("inputs", self.inputs)
        self.depends_on.check()
