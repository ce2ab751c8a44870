"""What is still open in an intent as a whole. A receipt covers one stop, and so may leave some of it out."""

from msgspec import Struct

from rescind_fence.model.operations import OperationEntry


class Setback(Struct, frozen=True):
    """An undo or a clean-up that failed, or whose outcome is not known."""

    # The key and effect of the operation that was to be undone, or else of the clean-up.
    key: str
    effect: str
    undo: bool
    # Nobody knows whether it took effect. Otherwise it did not.
    in_doubt: bool
    # The key of the operation that tried, unless the gate refused it.
    by: str | None
    detail: str


class Outstanding(Struct, frozen=True):
    """What is in doubt, or needs a person, in any scope and under any version."""

    # Up to 50.
    setbacks: tuple[Setback, ...] = ()
    more_setbacks: bool = False
    # Operations in doubt, and those that are still in flight after a stop or a change.
    unsettled: int = 0
    # How many of those only a person can settle.
    needs_person: int = 0
    # Operations that a probe did not find, and that could still land.
    not_found: int = 0
    # The first of all these.
    operations: tuple[OperationEntry, ...] = ()
    pending_undos: int = 0
    # Told to stop, and still going after the stop window.
    blocked_runs: int = 0
    # These three are as on a receipt.
    failed: int = 0
    unfenced: tuple[str, ...] = ()
    incomplete: bool = False
