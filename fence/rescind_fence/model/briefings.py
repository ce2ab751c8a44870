"""What a model is told, at the start of a turn, of work whose outcome it may not have seen."""

from msgspec import Struct

from rescind_fence.model.operations import State
from rescind_fence.model.runs import Authority
from rescind_fence.requests import WORKERS, Reads, Request


class Told(Struct, frozen=True):
    """An operation, in the state that the words about it give it."""

    key: str
    state: State


class Briefing(Struct, frozen=True):
    # Empty if there is nothing to tell.
    text: str = ""
    operations: tuple[Told, ...] = ()
    # In place of the above, for a caller that will wait: an operation is in flight or being checked; or the
    # run before this one has yet to end, and may not have saved its messages.
    settling: bool = False
    stopping: bool = False
    # It tells of an operation whose outcome may yet become known.
    unsettled: bool = False


class ReadBriefing(Request[Briefing], frozen=True):
    """Its last answer hands the turn over, and from then a second delivery of the message is a duplicate."""

    method = "turn.briefing"
    changes = True
    roles = WORKERS
    reads = Reads.PAGE

    authority: Authority
    # What the caller would sooner wait for than be briefed now.
    await_operations: bool = False
    await_run: bool = False

    def check(self) -> None:
        self.authority.check(self.authority.scope)
