"""The base of every part of a run: the properties that need no request, and what the parts share."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from rescind._cancellation.token import Token
from rescind._run.state import RunState
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.artifacts import WHOLE_VERSION, Dependencies
from rescind_fence.model.intents import Intent, Revocation
from rescind_fence.model.notes import Entry, WriteNote
from rescind_fence.model.runs import CheckRun
from rescind_fence.model.tasks import Task


class Frame(NamedTuple):
    """A step that is being run."""

    state: RunState
    name: str
    scope: str
    # How far it has read each mailbox.
    read: dict[str, int]
    # What it has turned out to depend on, whatever it declared.
    observed: list[Dependencies]


frames = ContextVar[tuple[Frame, ...]]("steps", default=())


class RunProperties:
    """The base of both the async run and the blocking one."""

    def __init__(self, state: RunState, scope: str) -> None:
        self._state, self._scope = state, scope

    @property
    def id(self) -> str:
        """The id of this run, as the history shows it."""
        return self._state.name.run

    @property
    def intent(self) -> Intent:
        """The version that this run works under, as it stood when the run opened."""
        return self._state.opened

    @property
    def version(self) -> int:
        """The number of the intent's version that this run works under."""
        return self._state.authority.version

    @property
    def epoch(self) -> int:
        """The intent's fencing epoch when the run opened. A stop with a higher epoch revokes the run."""
        return self._state.authority.epoch

    @property
    def scope(self) -> str:
        """The path of the part of the work that this run acts in. It is empty for the whole intent."""
        return self._scope

    @property
    def token(self) -> Token:
        """The `Token` that fires when the run is stopped. Reading it costs no request."""
        return self._state.token

    @property
    def revoked_scopes(self) -> dict[str, Revocation]:
        """Scopes beneath the run's that have been revoked since it opened. It can no longer act in them."""
        return dict(self._state.revoked_scopes)

    @property
    def task(self) -> Task | None:
        """The task that this run is an attempt at, as it stood when the attempt began, or None."""
        return self._state.task

    async def _confirm(self) -> None:
        state = self._state
        state.require()
        if refusal := await state.session.caller.call(CheckRun(state.authority, self._scope)):
            state.refuse(refusal)

    async def _require_scope(self) -> None:
        self._state.require()
        if self._state.is_scope_revoked(self._scope):
            await self._confirm()

    @property
    def _frames(self) -> list[Frame]:
        """The steps of this run that the caller is inside, outermost first."""
        return [frame for frame in frames.get() if frame.state is self._state]

    def _has_read(self, read: dict[str, int]) -> None:
        for positions in (self._state.progress.read, *(frame.read for frame in self._frames)):
            positions.update(read)

    def _depend_on(self, dependencies: Dependencies = WHOLE_VERSION, *, stray: bool = True) -> None:
        """Add these to the dependencies of every step that the caller is inside."""
        # A pool's thread does not know which step gave it the work, so any that is open may have.
        possible = self._state.progress.open_steps if stray and self._state.progress.threaded else []
        for frame in self._frames or possible:
            beneath = () if frame.scope == self._scope else (self._scope,)
            frame.observed.append(dependencies | Dependencies(scopes=beneath))

    async def _note(self, entry: Entry) -> Any:
        self._state.require()
        request = WriteNote(self._state.intent, self._scope, entry, self._state.authority)
        return (await self._state.ask_or_raise(request)).note

    def _successor(self, version: int) -> str:
        """Check that a run of `version` may continue this one, and return the id that it should name."""
        if self.task:
            raise Invalid("a task is started again under the new version, so it has nothing to take up")
        limits.between("the version to take up", version, self.version + 1)
        return self._state.name.run
