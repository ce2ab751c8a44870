"""How a tool is fenced, and the effect that stands for it in the ledger."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rescind._effects import sentence as sentences
from rescind._effects.effect import effect
from rescind._effects.tool_effect import ToolEffect, unbound
from rescind.tools._target_digest import target_digest
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import Level
from rescind_fence.model.operations import DEFAULT_TARGET, Reversibility
from rescind_fence.model.tokens import UNDO

# How long a tool with no timeout is waited for once its work has been stopped, or its caller has left.
LAST_SECONDS = 120


class Tool(Struct, frozen=True, kw_only=True):
    """How a `ToolGate` treats one tool. By default it is a write, which is admitted and recorded."""

    # It changes nothing, so it is checked against the token and not recorded.
    read_only: bool = False
    # Makes the operation's key from the arguments by name. Without one, each call of the model is run.
    key: Callable[..., str] | None = None
    # Makes one name or several from the arguments by name, such as "refund 881". A call is refused until the
    # model has been shown the earlier operations that have such a name as their key, or that gave it too.
    replaces: Callable[..., str | Iterable[str] | None] | None = None
    # Reads the target's version from the arguments by name. An approval is not used once that has changed.
    state: Callable[..., Any] | None = None
    # Exceptions that it raises only before it has changed anything.
    harmless: tuple[type[BaseException], ...] = ()
    # It runs an agent that Rescind cannot see into, so a stop cancels it at once.
    delegates: bool = False
    # Ask for an approval of each call, as in `Run.perform`.
    hold: bool | str = False
    # The most seconds to wait for an approval or an earlier attempt.
    wait: float = 30
    # What it was called before, so that operations, policies and holds under those names still apply to it.
    former_names: Sequence[str] = ()
    # The system that it acts on, for grants and policies.
    target: str = DEFAULT_TARGET
    # Whether it can be undone.
    reversibility: Reversibility | str = Reversibility.UNKNOWN
    # The level that is compared with the intent's ceiling and the policy.
    authority: Level | str = Level.CONSEQUENTIAL
    # Seconds until its outcome is unknown. Without one, that is at most 2 minutes after a stop.
    timeout: float | None = None
    # How many more seconds the target may take to show a call.
    settles_within: float = 0
    # The target applies an idempotency key once.
    idempotent: bool = False
    # As `Effect.probe`. It takes an `Operation`, and then the tool's arguments by name.
    probe: Callable[..., Any] | None = None
    # As `Effect.seal`, with the same arguments as `probe`.
    seal: Callable[..., Any] | None = None
    # As `Effect.compensate`, with the same arguments as `probe`.
    compensate: Callable[..., Any] | None = None
    # What a call did, for a plain receipt: a format string, or a function of the arguments by name.
    sentence: sentences.Sentence | None = None

    def __post_init__(self) -> None:
        for name in ("read_only", "delegates"):
            if not isinstance(given := getattr(self, name), bool):
                raise Invalid(f"{name} must be True or False, not {given!r}")
        for name in ("key", "replaces", "state", "probe", "seal", "compensate"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise Invalid(f"a tool's {name} must be a function, not {type(given).__name__}")
        sentences.check(self.sentence)
        if self.read_only and (self.replaces or self.state):
            raise Invalid("a read-only tool does not pass the gate, so it takes no `replaces` or `state`")
        if not isinstance(self.harmless, tuple | list) or not all(
            isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.harmless
        ):
            raise Invalid("harmless takes exception types, as in harmless=(KeyError,)")

    @property
    def _strict(self) -> bool:
        """Its author has said that it must not happen twice, so an error of its own proves nothing."""
        return bool(self.key or self.probe or self.seal)

    @property
    def _hooks(self) -> dict[str, Callable[..., Any]]:
        return {kind: hook for kind in ("probe", "seal", "compensate") if (hook := getattr(self, kind))}


def declare(name: str, tool: Tool) -> ToolEffect:
    shared = "former_names", "target", "reversibility", "authority", "settles_within", "idempotent"
    options = {option: getattr(tool, option) for option in shared}
    timeout = LAST_SECONDS if tool.timeout is None else tool.timeout
    spec = effect(name=name, timeout=timeout, **options)(unbound)._spec
    # A target that has been named says what the hooks act on.
    bound_to = target_digest(tool._hooks.values()) if tool.target == DEFAULT_TARGET else ""
    made = ToolEffect(unbound, replace(spec, made_for=bound_to), None)
    made._open_ended, made._sentence = tool.timeout is None, tool.sentence
    for kind, hook in tool._hooks.items():
        getattr(made, kind)(hook)
    if bound_to:
        made._formerly_made_for = {
            old: target_digest(tool._hooks.values(), (name, old)) for old in spec.former_names
        }
    if made._compensation:
        made._compensation._formerly_made_for = {
            old + UNDO: was for old, was in made._formerly_made_for.items()
        }
        made._compensation._spec = replace(made._compensation._spec, made_for=bound_to)
    return made
