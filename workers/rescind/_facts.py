"""What a run knows without asking."""

from contextvars import ContextVar
from typing import NamedTuple

from rescind._holder import Holder
from rescind._token import Token
from rescind_fence.intents.model import Intent, Revocation
from rescind_fence.runs.model import CheckRun
from rescind_fence.tasks.model import Task


class Frame(NamedTuple):
    """A step that is being run."""

    holder: Holder
    name: str
    # How far it has read each mailbox.
    read: dict[str, int]


frames = ContextVar[tuple[Frame, ...]]("steps", default=())


class RunFacts:
    """What an async run and a blocking one both know without asking."""

    def __init__(self, holder: Holder, scope: str) -> None:
        self._holder, self._scope = holder, scope

    @property
    def id(self) -> str:
        return self._holder.name.run

    @property
    def intent(self) -> Intent:
        """The version that this run works under, as it stood when the run opened."""
        return self._holder.opened

    @property
    def version(self) -> int:
        return self._holder.authority.version

    @property
    def epoch(self) -> int:
        return self._holder.authority.epoch

    @property
    def scope(self) -> str:
        return self._scope

    @property
    def token(self) -> Token:
        return self._holder.token

    @property
    def revoked_scopes(self) -> dict[str, Revocation]:
        """Scopes beneath the run's that have been revoked since it opened. It can no longer act in them."""
        return dict(self._holder.beneath)

    @property
    def task(self) -> Task | None:
        """The task that this run is an attempt at, as it stood when the attempt began."""
        return self._holder.task

    async def _confirm(self) -> None:
        holder = self._holder
        holder.require()
        if refusal := await holder.session.caller.call(CheckRun(holder.authority, self._scope)):
            holder.refuse(refusal)

    @property
    def _frames(self) -> list[Frame]:
        """The steps of this run that the caller is inside, outermost first."""
        return [frame for frame in frames.get() if frame.holder is self._holder]

    def _has_read(self, read: dict[str, int]) -> None:
        for positions in (self._holder.read, *(frame.read for frame in self._frames)):
            positions.update(read)
