"""The client's calls that show how far the work has got, and read and write its notes."""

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
from rescind_fence.model import notes as model
from rescind_fence.model.artifacts import Artifact, ArtifactKind, GetArtifact, ListArtifacts
from rescind_fence.model.notes import Choice, Constraint, Ledger, Resource, Wait
from rescind_fence.model.packets import GetPacket, GetProgress, Packet, Progress
from rescind_fence.model.scope_listing import ListScopes
from rescind_fence.wire import Page


class Ledgers(Struct, frozen=True):
    """The notes kept with an intent. Nothing is erased: an entry that was lifted or replaced says so."""

    # Each constraint, with its source, scope and expiry.
    constraints: list[Constraint]
    # Outside resources, as they were found and as this intent left them.
    state: list[Resource]
    # Verifications and evidence, with their earlier revisions.
    evidence: list[Artifact]
    # What runs recorded with `decide`.
    decisions: list[Choice]
    # The outside jobs that runs have waited for.
    waits: list[Wait]


class ProgressCalls(Connected):
    async def progress(self, id: str) -> Progress:
        """Show how far the work has got: a line of summary, the steps of its plans, and its writes."""
        return await self._call(GetProgress(id))

    async def scopes(self, id: str, *, near: str = "") -> list[str]:
        """List up to 100 scopes that the intent's work has used, those most like `near` first.

        `near` itself is in the list exactly if work has used it, so this checks a scope's spelling.
        """
        return await self._call(ListScopes(id, near))

    async def packet(self, id: str) -> Packet:
        """Summarise the work for whoever takes it over. `packet.markdown()` gives the text for a prompt."""
        return await self._call(GetPacket(id))

    async def ledgers(self, id: str) -> Ledgers:
        """Read all the constraints, observed state, evidence, decisions and waits of an intent."""

        async def notes(ledger: Ledger) -> list[Any]:
            return [note async for note in every(self._call, model.ReadNotes(id, ledger))]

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
        """List the work that runs have kept, newest first, with its validity under the latest version.

        `replaced` includes earlier revisions. A page may be short and still have a cursor.
        """
        kinds = list(ArtifactKind) if kind is None else [choice(ArtifactKind, "kind", kind)]
        return await self._call(ListArtifacts(id, kinds, replaced, None, limit, cursor))

    async def artifact(self, id: str, name: str) -> Artifact:
        """Read an artifact with its value: the latest revision of a name, or any revision by its id."""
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
        """Add a constraint to `scope`, without a new version and without stopping any run.

        The gate refuses the effects in `withhold` until the time `until`, or until `lift`. The words in
        `text` are for agents to read, and bind nothing by themselves.
        """
        limits.moment("until", until)
        noted = await self._call(
            model.WriteNote(id, scope, model.Constrain(text, until, names_of("withhold", withhold)))
        )
        assert isinstance(noted.note, Constraint)
        return noted.note

    async def lift(self, id: str, constraint: Constraint | str, *, reason: str = "") -> Constraint:
        """Lift a constraint that `constrain` added, whether an owner or a worker set it."""
        entry = model.Lift(constraint.id if isinstance(constraint, Constraint) else constraint, reason)
        noted = await self._call(model.WriteNote(id, "", entry))
        assert isinstance(noted.note, Constraint)
        return noted.note

    async def observe(self, id: str, resource: str, reference: str | int) -> Resource:
        """Record that an outside resource is now at `reference`, such as an ETag from a webhook.

        Artifacts that depended on its old state are no longer reusable.
        """
        noted = await self._call(model.WriteNote(id, "", model.Observe(state_ref(resource, reference))))
        assert isinstance(noted.note, Resource)
        return noted.note
