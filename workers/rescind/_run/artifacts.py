"""The calls of a run that keep artifacts, and record its plan, decisions and constraints."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from rescind import _values
from rescind._effects.dependencies import Dependency, declared, state_ref
from rescind._effects.effect import Effect, names_of
from rescind._run.properties import RunProperties
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import artifacts as model
from rescind_fence.model import notes
from rescind_fence.model.artifacts import Artifact, ArtifactKind, StateRef, Validity
from rescind_fence.model.notes import Constraint, StepState


class ArtifactCalls(RunProperties):
    async def keep(
        self,
        name: str,
        value: Any,
        *,
        kind: ArtifactKind | str = ArtifactKind.RESULT,
        depends_on: Sequence[Dependency] = (),
        if_changed: Validity | str | None = None,
    ) -> Artifact:
        """Keep a JSON value under a name that the whole intent shares, so that later versions can reuse it.

        `depends_on` lists parts of the intent, such as `"objective"` or `"parameters.city"`, and any
        `StateRef` or `Artifact`. Without it, the value depends on the whole version. When a dependency
        changes, the artifact's validity becomes `if_changed`, or else the default for its `kind`.
        """
        chosen = None if if_changed is None else _values.choice(Validity, "if_changed", if_changed)
        return await self._keep(
            name, _values.choice(ArtifactKind, "kind", kind), value, depends_on, if_changed=chosen
        )

    async def verify(
        self,
        check: str,
        passed: bool,
        detail: Any = None,
        *,
        of: Artifact | None = None,
        depends_on: Sequence[Dependency] = (),
    ) -> Artifact:
        """Record whether the check named `check` passed, on the artifact `of` or else on the intent.

        An intent's `done_when` and a policy's rules name such checks. `depends_on` is as for `keep`.
        """
        if not isinstance(passed, bool) or not isinstance(of, Artifact | None):
            raise Invalid("verify takes a check's name, True or False, and as `of`, an Artifact")
        given = [*_values.sequence("depends_on", depends_on), *([of] if of else [])]
        return await self._keep(
            check, ArtifactKind.VERIFICATION, detail, given, passed=passed, subject=of and of.id
        )

    async def artifact(self, name: str) -> Artifact | None:
        """Read the latest artifact of this name, or None. Its `validity` says if this version may use it."""
        found = await self._state.ask(model.GetArtifact(self._state.intent, name, self.version))
        usable = found and found.validity is Validity.REUSABLE and found.kind is not ArtifactKind.STEP
        self._depend_on(
            model.Dependencies(artifacts=(found.id,)) if found and usable else model.WHOLE_VERSION
        )
        return found

    async def cache_key(self, *values: Any, depends_on: Sequence[Dependency] = ()) -> str:
        """Make a key for a cache of your own. It changes with `values` and anything in `depends_on`."""
        run_state, dependencies = self._state, declared(self.intent, depends_on)
        self._depend_on(dependencies or model.WHOLE_VERSION)
        return await run_state.ask(
            model.MakeCacheKey(
                run_state.authority, self._scope, _values.digest_of("the values", values), dependencies
            )
        )

    async def observe(self, resource: str, reference: str | int) -> StateRef:
        """Record that an outside resource is at `reference`, such as an ETag that you have just read.

        Pass the result in `depends_on`, or as the `state` of `perform`.
        """
        await self._note(notes.Observe(state := state_ref(resource, reference)))
        self._depend_on(model.Dependencies(states=(state,)))
        return state

    async def plan(self, steps: Sequence[str], *, reason: str = "") -> None:
        """Set the plan of this scope. Unfinished steps that are left out show as replaced, for `reason`."""
        run_state, names = self._state, _values.sequence("steps", steps)
        # Each version makes its own plan, so an enclosing step is not reused.
        self._depend_on()
        await self._note(notes.SetPlan(names, reason))
        elsewhere = {place for place in run_state.progress.planned if place[0] != self._scope}
        run_state.progress.planned = elsewhere | {(self._scope, name) for name in names}

    async def mark(self, step: str, state: StepState | str, why: str = "") -> None:
        """Set the state of a step in the plan. `step` does this by itself for a step of the same name."""
        await self._note(notes.MarkStep(step, _values.choice(StepState, "state", state), why))

    async def decide(self, choice: str, reason: str, *, abandoned: Sequence[str] = ()) -> None:
        """Record a decision, with the `abandoned` approaches, so that nobody tries them again."""
        await self._note(notes.Choose(choice, reason, _values.sequence("abandoned", abandoned)))

    async def constrain(
        self, text: str, *, until: datetime | None = None, withhold: Sequence[Effect[..., Any] | str] = ()
    ) -> Constraint:
        """Add a constraint to this scope.

        The gate refuses the effects in `withhold` until the time `until`.
        """
        limits.moment("until", until)
        made: Constraint = await self._note(notes.Constrain(text, until, names_of("withhold", withhold)))
        return made

    async def lift(self, constraint: Constraint | str, *, reason: str = "") -> None:
        """Lift a constraint that a worker set, in this scope or beneath. An owner's raises `Forbidden`."""
        await self._note(
            notes.Lift(constraint.id if isinstance(constraint, Constraint) else constraint, reason)
        )

    async def _keep(
        self, name: str, kind: ArtifactKind, value: Any, depends_on: Sequence[Dependency], **more: Any
    ) -> Artifact:
        run_state, plain = self._state, _values.plain("the artifact's value", value)
        run_state.require()
        request = model.KeepArtifact(
            run_state.authority, self._scope, name, kind, plain, declared(self.intent, depends_on), **more
        )
        kept = await run_state.ask_or_raise(request)
        assert kept.artifact is not None
        on_the_intent = model.UNDONE in kept.artifact.depends_on.parts
        self._depend_on(
            model.Dependencies((model.UNDONE,) if on_the_intent else (), artifacts=(kept.artifact.id,))
        )
        return replace(kept.artifact, value=plain)
