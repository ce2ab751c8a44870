"""What the endpoints for tool calls take and give."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from rescind._effects.tool_effect import ToolEffect
from rescind.tools._declaration import Tool, declare
from rescind_controlplane.transports.http.endpoints import Body
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.briefings import Told
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import DEFAULT_TARGET, Reversibility, State
from rescind_fence.model.refusals import Decision

Label = Annotated[str, Meta(min_length=1, max_length=1000)]


class ToolDeclaration(Body, frozen=True, kw_only=True):
    """As `Tool` in the SDK. `key`, `replaces` and `sentence` are what those would give for these arguments.

    Say `checkable` if a process answers checks for it, and `undoable` if a Python one can compensate it.
    """

    read_only: bool = False
    key: str | None = None
    replaces: tuple[str, ...] = ()
    hold: bool | str = False
    former_names: tuple[str, ...] = ()
    target: str = DEFAULT_TARGET
    reversibility: Reversibility = Reversibility.UNKNOWN
    authority: Level = Level.CONSEQUENTIAL
    timeout: float | None = None
    settles_within: float = 0
    idempotent: bool = False
    checkable: bool = False
    undoable: bool = False
    sentence: str = ""

    @property
    def recorded(self) -> bool:
        return not self.read_only and self.authority.exceeds(Level.PROPOSE)

    def effect(self, name: str) -> ToolEffect:
        shared = "former_names", "target", "reversibility", "authority", "timeout", "settles_within"
        made = declare(name, Tool(idempotent=self.idempotent, **{it: getattr(self, it) for it in shared}))
        made._spec = replace(made._spec, checkable=self.checkable, compensable=self.undoable)
        if self.undoable and self.reversibility is Reversibility.IRREVERSIBLE:
            raise Invalid(f"{name!r} is declared irreversible, so it cannot be undoable")
        if self.undoable and self.reversibility is Reversibility.UNKNOWN:
            made._spec = replace(made._spec, reversibility=Reversibility.COMPENSATABLE)
        return made


class CallBody(Body, frozen=True, kw_only=True):
    """`call_id` is the model's id for the call, and `position` names the response that has it.

    `agent` names the sub-agent that made it. `after` acknowledges committed operations of stopped work.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    call_id: Label | None = None
    position: Label | None = None
    tool: ToolDeclaration = ToolDeclaration()
    scope: str | None = None
    agent: Label | None = None
    after: Annotated[tuple[str, ...], Meta(max_length=limits.NAMED_KEYS)] = ()


class AdmittedCall(Struct, frozen=True):
    """Report with `key` and `ticket`. Send `idempotency_key` and `attempt` to the target.

    The outcome is unknown after `timeout` seconds. If `extend_every` is set, extend the call that often.
    """

    key: str
    ticket: str
    attempt: int
    idempotency_key: str
    timeout: float
    extend_every: float | None


class RunTool(Struct, frozen=True):
    """Run the tool now. `operation` is null for one that only reads, which is not reported."""

    operation: AdmittedCall | None


class ErrorCause(Body, frozen=True, kw_only=True):
    """`name` is its class, `code` is such as `ECONNRESET`, and `status` is that of an HTTP response.

    `harmless` says that the tool raises it only before it has changed anything. `no_answer` says that it is
    like a timeout, where the other fields do not show that.
    """

    name: str = "Error"
    message: str = ""
    code: str | None = None
    status: int | None = None
    harmless: bool = False
    no_answer: bool = False


class ToolError(ErrorCause, frozen=True, kw_only=True):
    """`causes` has the errors that led to it or that it groups, outermost first."""

    causes: Annotated[tuple[ErrorCause, ...], Meta(max_length=32)] = ()


class TicketBody(Body, frozen=True, kw_only=True):
    key: str
    ticket: str


class CallReportBody(TicketBody, frozen=True, kw_only=True):
    """`returned` takes the `result`, and `raised` the `error`. `result_not_kept` is for one you cannot send.

    `heard` says whether the model gets this outcome. If left out, it does unless the run has been stopped.
    """

    outcome: Literal["returned", "result_not_kept", "raised", "timed_out", "not_started"]
    result: Any = None
    error: ToolError | None = None
    heard: bool | None = None


class ReportedCall(Struct, frozen=True):
    """Give the model `words`, or if that is null, the tool's own result or error.

    `stopped` says why the run may not go on, if it may not.
    """

    state: State | None
    words: dict[str, Any] | None
    stopped: Decision | None


class ExtendedCall(Struct, frozen=True):
    """False once its work has been stopped or it is no longer in flight. Report it all the same."""

    extended: bool


class Stamp(Body, frozen=True, kw_only=True):
    """The run whose model made a call, with its intent's id and version."""

    intent: str
    version: int
    run: str
    conversation: str | None = None


class DanglingCall(Body, frozen=True, kw_only=True):
    """`call_id` and `position` are what the call was, or would have been, made with."""

    name: Label
    call_id: Label
    position: Label
    stamp: Stamp | None = None
    tool: ToolDeclaration = ToolDeclaration()


class RecoverBody(Body, frozen=True, kw_only=True):
    calls: Annotated[tuple[DanglingCall, ...], Meta(max_length=16)]
    scope: str | None = None


class RecoveredCall(Struct, frozen=True):
    """`words` is the tool result. If `open`, asking later may tell more."""

    words: dict[str, Any]
    operations: tuple[Told, ...]
    open: bool


class RecoveredCalls(Struct, frozen=True):
    calls: list[RecoveredCall]


class ToldBody(Body, frozen=True, kw_only=True):
    """`operations` came with words that the model has now answered. `agent` names it if it is a sub-agent."""

    operations: Annotated[tuple[Told, ...], Meta(max_length=4 * limits.NAMED_KEYS)]
    scope: str | None = None
    agent: Label | None = None


class UnfencedBody(Body, frozen=True, kw_only=True):
    names: Annotated[tuple[str, ...], Meta(max_length=limits.NAMED_KEYS)]
    scope: str | None = None


class Noted(Struct, frozen=True):
    """It has been taken."""
