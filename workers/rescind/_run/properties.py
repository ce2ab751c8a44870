"""What a run knows without asking."""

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

    run_state: RunState
    name: str
    scope: str
    # How far it has read each mailbox.
    read: dict[str, int]
    # What it has turned out to depend on, whatever it declared.
    observed: list[Dependencies]


frames = ContextVar[tuple[Frame, ...]]("steps", default=())


class RunProperties:
    """What an async run and a blocking one both know without asking."""

    def __init__(self, run_state: RunState, scope: str) -> None:
        self._state, self._scope = run_state, scope

    @property
    def id(self) -> str:
        return self._state.name.run

    @property
    def intent(self) -> Intent:
        """The version that this run works under, as it stood when the run opened."""
        return self._state.opened

    @property
    def version(self) -> int:
        return self._state.authority.version

    @property
    def epoch(self) -> int:
        return self._state.authority.epoch

    @property
    def scope(self) -> str:
        return self._scope

    @property
    def token(self) -> Token:
        return self._state.token

    @property
    def revoked_scopes(self) -> dict[str, Revocation]:
        """Scopes beneath the run's that have been revoked since it opened. It can no longer act in them."""
        return dict(self._state.revoked_scopes)

    @property
    def task(self) -> Task | None:
        """The task that this run is an attempt at, as it stood when the attempt began."""
        return self._state.task

    async def _confirm(self) -> None:
        run_state = self._state
        run_state.require()
        if refusal := await run_state.session.caller.call(CheckRun(run_state.authority, self._scope)):
            run_state.refuse(refusal)

    @property
    def _frames(self) -> list[Frame]:
        """The steps of this run that the caller is inside, outermost first."""
        return [frame for frame in frames.get() if frame.run_state is self._state]

    def _has_read(self, read: dict[str, int]) -> None:
        for positions in (self._state.progress.read, *(frame.read for frame in self._frames)):
            positions.update(read)

    def _depend_on(self, dependencies: Dependencies = WHOLE_VERSION, *, stray: bool = True) -> None:
        """No step that the caller is inside may outlast these."""
        # A pool's thread does not know which step gave it the work, so any that is open may have.
        possible = self._state.progress.open_steps if stray and self._state.progress.threaded else []
        for frame in self._frames or possible:
            beneath = () if frame.scope == self._scope else (self._scope,)
            frame.observed.append(dependencies | Dependencies(scopes=beneath))

    async def _note(self, entry: Entry) -> Any:
        run_state = self._state
        run_state.require()
        noted = await run_state.ask(WriteNote(run_state.intent, self._scope, entry, run_state.authority))
        if noted.refusal:
            run_state.refuse(noted.refusal)
        return noted.note

    def _successor(self, version: int) -> str:
        """The id for a run of this version to carry on from."""
        if self.task:
            raise Invalid("a task is started again under the new version, so it has nothing to take up")
        limits.between("the version to take up", version, self.version + 1)
        return self.id
