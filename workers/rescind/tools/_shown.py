"""What a gate's model knew when it made a call: of the calls that it replaces, and of a rejection."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from rescind._run.operations import holds
from rescind_fence import limits
from rescind_fence.model.operations import FAILED
from rescind_fence.model.refusals import Decision


class Moment(NamedTuple):
    """When a call began, or when it was answered."""

    tick: int
    # The response that has the call, if the loop says.
    position: str | None
    # What stands for the sub-agent that made the call; None for the outermost agent.
    agent: object

    def is_before(self, call: "Moment") -> bool:
        """A framework may make the calls of one response in turn, and the model sees none of the answers."""
        return self.tick < call.tick and (self.position is None or self.position != call.position)


class Shown(Struct):
    # By key, the latest last: operations that a refusal named, and those whose outcome was returned.
    _refused: dict[str, Moment] = {}
    _returned: dict[str, Moment] = {}
    # Those that a refusal named as failed. Acknowledging is for what has committed, so these need none.
    _failed: dict[str, Moment] = {}
    _rejection: tuple[Moment, Decision] | None = None

    def refused(self, refusal: Decision, at: Moment) -> None:
        for key in refusal.keys:
            _note(self._failed if refusal.current == FAILED else self._refused, key, at)

    def returned(self, key: str, at: Moment) -> None:
        # With no position, there is no telling whether the next call was made together with this one.
        if at.position is not None:
            _note(self._returned, key, at)

    def faced(self, call: Moment, acknowledged: Collection[str]) -> tuple[str, ...]:
        """A briefing is not enough: it tells of an operation, but not that this call would add to it."""
        known = set(acknowledged)
        told = [(key, at) for key, at in self._refused.items() if key in known] + [*self._failed.items()]
        given = [(key, at) for key, at in self._returned.items() if call.position is not None]
        seen = sorted(
            (at.tick, key) for key, at in told + given if at.agent == call.agent and at.is_before(call)
        )
        return tuple(dict.fromkeys(key for _, key in reversed(seen)))[: limits.NAMED_KEYS]

    def rejected(self, tool: str, request: object, at: Moment) -> None:
        """For a call that held the others back."""
        self._rejection = at, holds.behind_rejected(tool, request)

    def rejection(self, call: Moment) -> Decision | None:
        """The refusal of a call that was made before the model could know of the latest rejection."""
        return self._rejection[1] if self._rejection and not self._rejection[0].is_before(call) else None


def _note(table: dict[str, Moment], key: str, at: Moment) -> None:
    table.pop(key, None)
    table[key] = at
    if len(table) > limits.NAMED_KEYS:
        del table[next(iter(table))]
