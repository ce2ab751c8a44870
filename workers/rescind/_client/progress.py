"""The part of the client that shows where work has got to, and keeps its small ledgers."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct

from rescind._connection.connected import Connected, every
from rescind._effects.dependencies import state_ref
from rescind._effects.effect import Effect, names_of
from rescind._values import choice
from rescind_fence import limits
from rescind_fence.errors import NotFound
from rescind_fence.model.artifacts import Artifact, ArtifactKind, GetArtifact, ListArtifacts
from rescind_fence.model.notes import (
    Choice,
    Constrain,
    Constraint,
    Ledger,
    Lift,
    Observe,
    ReadNotes,
    Resource,
    Wait,
    WriteNote,
)
from rescind_fence.model.packets import GetPacket, GetProgress, Packet, Progress
from rescind_fence.wire import Page


class Ledgers(Struct, frozen=True):
    """Nothing is erased from them: what was lifted, replaced or given up says so."""

    constraints: list[Constraint]
    state: list[Resource]
    evidence: list[Artifact]
    decisions: list[Choice]
    waits: list[Wait]


class ProgressCalls(Connected):
    async def progress(self, id: str) -> Progress:
        return await self._call(GetProgress(id))

    async def packet(self, id: str) -> Packet:
        """A bounded handoff, as things stand now. `packet.markdown()` gives it for a prompt."""
        return await self._call(GetPacket(id))

    async def ledgers(self, id: str) -> Ledgers:
        async def notes(ledger: Ledger) -> list[Any]:
            return [note async for note in every(self._call, ReadNotes(id, ledger))]

        evidence = ListArtifacts(id, [ArtifactKind.VERIFICATION, ArtifactKind.EVIDENCE], replaced=True)
        return Ledgers(
            await notes(Ledger.CONSTRAINTS),
            await notes(Ledger.STATE),
            [each async for each in every(self._call, evidence)],
            await notes(Ledger.DECISIONS),
            await notes(Ledger.WAITS),
        )

    async def artifacts(
        self,
        id: str,
        *,
        kind: ArtifactKind | str | None = None,
        replaced: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Artifact]:
        """How each stands under the latest version, newest first. A short page may have a cursor."""
        kinds = list(ArtifactKind) if kind is None else [choice(ArtifactKind, "kind", kind)]
        return await self._call(ListArtifacts(id, kinds, replaced, None, limit, cursor))

    async def artifact(self, id: str, name: str) -> Artifact:
        """With its value: the latest revision of a name, or any revision by its id."""
        if found := await self._call(GetArtifact(id, name)):
            return found
        raise NotFound(f"intent {id!r} has no artifact {name!r}")

    async def constrain(
        self,
        id: str,
        text: str,
        *,
        scope: str = "",
        until: datetime | None = None,
        withhold: Sequence[Effect[..., Any] | str] = (),
    ) -> Constraint:
        """Add a constraint without stopping anything. From now on the gate refuses the effects withheld."""
        limits.moment("until", until)
        noted = await self._call(WriteNote(id, scope, Constrain(text, until, names_of("withhold", withhold))))
        assert isinstance(noted.note, Constraint)
        return noted.note

    async def lift(self, id: str, constraint: Constraint | str, *, reason: str = "") -> Constraint:
        entry = Lift(constraint.id if isinstance(constraint, Constraint) else constraint, reason)
        noted = await self._call(WriteNote(id, "", entry))
        assert isinstance(noted.note, Constraint)
        return noted.note

    async def observe(self, id: str, resource: str, reference: str | int) -> Resource:
        """Say that a resource has moved, as from a webhook. What depended on its old state is marked."""
        noted = await self._call(WriteNote(id, "", Observe(state_ref(resource, reference))))
        assert isinstance(noted.note, Resource)
        return noted.note
