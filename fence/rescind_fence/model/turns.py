"""Conversations. A conversation is an intent, each message makes a version of it, and a turn is its run."""

import re
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.receipts import Receipt
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Opened, OpenRun
from rescind_fence.requests import EVERYONE, STEERERS, WORKERS, Http, Priority, Request
from rescind_fence.wire import Page

IDLE_SECONDS = 86400
_NO_TEXT = "(a message with no text)"
_SUCCESSOR = re.compile("~[0-9a-f]{16}$")


class WhenBusy(StrEnum):
    """What a message does if a turn is under way."""

    # Stop that turn, and any that are waiting.
    INTERRUPT = "interrupt"
    # Wait for it, and for those that came earlier.
    ENQUEUE = "enqueue"
    REJECT = "reject"


class TurnState(StrEnum):
    """How far a turn has got, or how it ended."""

    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    # Its body raised an error.
    FAILED = "failed"
    # By a Stop, a cancel or a pause, or because its caller left.
    STOPPED = "stopped"
    # By a later message, or another new version.
    INTERRUPTED = "interrupted"
    # Its process was not heard from again.
    LOST = "lost"
    # It was stopped, interrupted or lost while it waited, and never ran.
    DROPPED = "dropped"


class TurnEntry(Struct, frozen=True):
    """A turn, as a listing shows it."""

    id: str
    # Counts from 1, in the order in which the messages arrived.
    number: int
    # The start of its message. The objective of its `version` has the rest.
    text: str
    state: TurnState
    at: datetime
    # The conversation's id, unless that intent was archived before this turn came.
    intent: str
    # These three are None for a turn that has not begun. Its operations have epochs from `epoch` on.
    version: int | None
    epoch: int | None
    run: str | None
    # The epoch of its receipt, once it has been stopped or another turn has followed it.
    receipt: int | None


class Started(Struct, frozen=True):
    """With a `refusal` of `turn_queued`, the turn is waiting: send the same request again."""

    intent: str
    turn: str
    number: int = 0
    version: int = 0
    refusal: Decision | None = None
    unjournalled: bool = False


class StartTurn(Request[Started], frozen=True):
    """Gives a message its place, and in due course its version. `OpenTurn` then opens its run."""

    method = "turn.start"
    changes = True
    roles = WORKERS
    # It may be what stops the turn before it.
    priority = Priority.REPORT
    restricts = True

    conversation: str
    # The id that its run will have. That tells a caller who asks again from a second delivery of the message.
    run: str
    # None goes on with a turn that has begun: the one named, or the latest.
    text: str | None
    turn: str | None = None
    when_busy: WhenBusy = WhenBusy.INTERRUPT
    # For a conversation that this creates.
    groups: tuple[str, ...] = ()
    idle: float = IDLE_SECONDS
    observe_only: bool = False

    def check(self) -> None:
        _check_names(self.conversation, self.turn)
        limits.identifier("run id", self.run)
        limits.names("group", self.groups, limits.GROUPS)
        limits.seconds("idle", self.idle, 1, limits.DELAY_SECONDS)
        if self.text is not None:
            limits.text("the message", self.text, limits.OBJECTIVE_BYTES)


class TurnOpened(Opened, frozen=True):
    # There may be something to tell the model, so `ReadBriefing` is worth a request.
    brief: bool = False


class OpenTurn(Request[TurnOpened], frozen=True):
    """Opens the run that `StartTurn` named, if the conversation has not passed on to another."""

    method = "turn.open"
    changes = True
    roles = WORKERS
    needs_sole_primary = True

    opening: OpenRun
    observe_only: bool = False

    def check(self) -> None:
        self.opening.check()
        if self.opening.scope:
            raise Invalid("a turn works on the whole conversation, and has no scope")


class StopTurn(Request[Receipt | None], frozen=True):
    """Stop the latest turn, or the one named. Answers with its receipt, or with none if it never began."""

    method = "turn.stop"
    changes = True
    roles = STEERERS | WORKERS
    priority = Priority.STOP

    conversation: str
    turn: str | None = None
    reason: str = ""

    def check(self) -> None:
        _check_names(self.conversation, self.turn)
        super().check()


class ListTurns(Request[Page[TurnEntry]], frozen=True):
    """A conversation's turns, newest first."""

    method = "turn.list"
    roles = EVERYONE
    http = Http("GET /conversations/{conversation}/turns", "turns", "conversations")

    conversation: str
    limit: int = 50
    cursor: str | None = None

    def check(self) -> None:
        _check_names(self.conversation, None)
        super().check()


def objective_for(text: str) -> str:
    """A chat must not refuse a message for being empty or long, so the objective says what was left out."""
    if not isinstance(text, str):
        raise Invalid(f"a turn's message must be text, not {type(text).__name__}")
    if not text.strip():
        return _NO_TEXT
    encoded = text[: limits.OBJECTIVE_BYTES + 1].encode(errors="replace")
    if len(encoded) <= limits.OBJECTIVE_BYTES:
        return encoded.decode()
    kept = encoded[: limits.OBJECTIVE_BYTES - 64].decode(errors="ignore")
    return f"{kept}\n(and {len(text) - len(kept)} more characters)"


def successor(intent: str) -> str:
    """The intent that takes over once this one has been archived, since an id is never used again."""
    return f"{_SUCCESSOR.sub('', intent)[: limits.NAME_LENGTH - 17]}~{limits.digest(intent)[:16]}"


def is_successor(intent: str) -> bool:
    return _SUCCESSOR.search(intent) is not None


def _check_names(conversation: str, turn: str | None) -> None:
    limits.name("conversation id", conversation)
    if turn is not None:
        limits.name("turn id", turn)
