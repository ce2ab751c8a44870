"""Steps, checkpoints and messages: values that are stored with the version that made them."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, field

from rescind_fence import limits, scopes
from rescind_fence.model.artifacts import Dependencies
from rescind_fence.model.refusals import Decision
from rescind_fence.model.runs import Authority
from rescind_fence.requests import EVERYONE, WORKERS, Priority, Reads, Request
from rescind_fence.wire import Page


class Kind(StrEnum):
    STEP = "step"
    CHECKPOINT = "checkpoint"
    MESSAGE = "message"
    RESULT = "result"


class Stamped(Struct, frozen=True):
    """A step, checkpoint, message or result, with the intent, version and scope that it was made under."""

    value: Any
    # `step`, `checkpoint`, `message` or `result`. Later releases may add others.
    kind: str
    # Of the step, the checkpoint, the mailbox or the task function.
    name: str
    intent: str
    version: int
    scope: str
    # Its version had been replaced or cancelled when this was read, so treat it as history.
    stale: bool
    # The task that made it, or the run, if that had no task.
    sender: str
    at: datetime
    # A message's place in its mailbox, from 1.
    sequence: int = 0
    # For the SDK: what JSON cannot say of the value.
    exact: Any = None


class CheckpointOwner(Struct, frozen=True):
    """Where steps and checkpoints are kept: with a task, or for runs that have none, with their scope."""

    intent: str
    task: str
    scope: str

    def check(self) -> None:
        limits.name("intent id", self.intent)
        limits.name("task id", self.task or "none")
        scopes.check(self.scope)


class Label(Struct, frozen=True):
    """A checkpoint by its name, or a step by its name and its task function's, which a handoff changes."""

    name: str
    step: bool = False
    function: str = ""

    @property
    def kind(self) -> Kind:
        return Kind.STEP if self.step else Kind.CHECKPOINT

    def check(self) -> None:
        limits.name(f"{self.kind} name", self.name)
        limits.name("task name", self.function or "none")


class Recalled(Struct, frozen=True):
    stamped: Stamped
    # How far the step read each mailbox, which an attempt that skips it must not read again.
    read: dict[str, int]
    # For a step that declared what it depends on, or performed anything: that, and its artifact's id.
    depends_on: Dependencies | None = None
    artifact: str = ""
    # A step's result may stand in for running it.
    reusable: bool = False


class Saved(Struct, frozen=True, omit_defaults=True):
    refusal: Decision | None = None
    # Another run had finished the step first, and its result is the one that counts.
    earlier: Recalled | None = None
    artifact: str = ""


class Save(Request[Saved], frozen=True):
    method = "kept.save"
    changes = True
    roles = WORKERS
    priority = Priority.REPORT

    authority: Authority
    scope: str
    label: Label
    value: Any
    read: dict[str, int] = field(default_factory=dict)
    depends_on: Dependencies | None = None
    # A digest of the step's declaration and arguments.
    inputs: str = ""
    # The artifact of an earlier result of this version, which was found not to be reusable.
    replaces: str = ""

    def check(self) -> None:
        (self.depends_on or Dependencies()).check()
        limits.name("inputs", self.inputs or "none")
        self.authority.check(self.scope)
        self.label.check()
        limits.document(f"the {self.label.kind}'s value", self.value, limits.CHECKPOINT_BYTES)
        limits.document("the mailboxes that a step has read", self.read, limits.ARGUMENTS_BYTES)


class Recall(Request[Recalled | None], frozen=True):
    """The latest that was saved under this version or an earlier one."""

    method = "kept.recall"
    roles = EVERYONE
    reads = Reads.VALUE

    shelf: CheckpointOwner
    label: Label
    version: int
    inputs: str = ""

    def check(self) -> None:
        self.shelf.check()
        self.label.check()
        super().check()


class ListKept(Request[Page[Stamped]], frozen=True):
    method = "kept.list"
    roles = EVERYONE
    reads = Reads.SCAN

    shelf: CheckpointOwner
    cursor: str | None = None

    def check(self) -> None:
        self.shelf.check()


class Send(Request[Decision | None], frozen=True):
    method = "mail.send"
    changes = True
    roles = WORKERS

    authority: Authority
    scope: str
    # The intent that the mailbox belongs to.
    intent: str
    mailbox: str
    value: Any

    def check(self) -> None:
        self.authority.check(self.scope)
        limits.name("intent id", self.intent)
        limits.name("mailbox", self.mailbox)
        limits.document("the message", self.value, limits.RESULT_BYTES)


class Receive(Request[Stamped | None], frozen=True):
    """The message that follows this sequence number. Reading takes nothing away."""

    method = "mail.receive"
    roles = EVERYONE
    reads = Reads.VALUE

    intent: str
    mailbox: str
    after: int

    def check(self) -> None:
        super().check()
        limits.name("mailbox", self.mailbox)
        limits.between("after", self.after, 0, 2**40)
