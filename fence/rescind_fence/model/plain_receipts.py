"""The receipt for the person who asked, and the request that reads it."""

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.requests import EVERYONE, Reads, Request


class PlainReceipt(Struct, frozen=True):
    """A receipt in words that can be pasted to a customer. Each line of its lists is true by itself.

    A list that is cut short ends with a line that says how many more there are.
    """

    # All that follows, as plain text with headings. `str()` gives it too.
    text: str
    # What became of the work, and whether anything was done.
    headline: str
    done: list[str]
    not_done: list[str]
    # Empty only if the receipt is `certain`.
    unknown: list[str]
    undoable: list[str]
    # What the receipt does not cover, and what is still going on.
    notes: list[str]
    # These four are as in the full receipt.
    fenced: bool
    settled: bool
    certain: bool
    needs_person: int

    def __str__(self) -> str:
        return self.text


class GetPlainReceipt(Request[PlainReceipt], frozen=True):
    method = "receipt.plain"
    roles = EVERYONE
    reads = Reads.PAGE
    needs_sole_primary = True

    intent: str
    # Which revocation. By default the latest, or the one that ended the turn.
    epoch: int | None = None
    # The id of a conversation's turn.
    turn: str | None = None

    def check(self) -> None:
        super().check()
        if self.turn is not None:
            limits.name("turn id", self.turn)
