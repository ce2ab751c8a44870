"""The request that ends or blocks an intent."""

from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model.intents import ENDINGS, Change, Intent, Remainder, StopKind
from rescind_fence.model.runs import Authority
from rescind_fence.requests import STEERERS, WORKERS, Priority, Request


class End(Request[Intent], frozen=True):
    """The change's reason is the evidence."""

    method = "intent.end"
    changes = True
    roles = STEERERS | WORKERS
    priority = Priority.STOP
    change: Change
    kind: StopKind
    remainder: Remainder | None = None
    # A worker reports through its current root run.
    authority: Authority | None = None

    def check(self) -> None:
        self.change.check()
        kind, left = self.kind, self.remainder or Remainder()
        if kind is StopKind.CANCELLED or kind not in (*ENDINGS, StopKind.BLOCKED):
            raise Invalid(f"{kind} is not an ending that can be reported")
        if self.change.scope and kind is not StopKind.BLOCKED:
            raise Invalid("an intent ends whole, without a scope")
        if self.authority:
            self.authority.check(self.authority.scope, self.change.intent)
        if (self.authority or kind is not StopKind.COMPLETED) and not self.change.reason.strip():
            raise Invalid(f"give, as the reason, the evidence that the work is {kind.replace('_', ' ')}")
        limits.statements("tried", left.tried)
        limits.text("what is needed", left.needs, limits.REASON_BYTES)
        limits.name("owner", left.owner or "none")
        if kind is StopKind.CONDITIONALLY_COMPLETE and not (left.needs.strip() and left.owner):
            raise Invalid("name both the step that remains and its owner")
        if kind is StopKind.BLOCKED and not (left.blocker and left.needs.strip()):
            raise Invalid("a block must say what kind it is, and what would free it")
        if kind is StopKind.UNACHIEVABLE and self.authority and not left.tried:
            raise Invalid("say what was tried: one failed attempt does not make work unachievable")
