"""A refusal is data: a program, or a model, can read from it what to do next."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from rescind_fence.model.intents import Revocation


class ReasonCode(StrEnum):
    """Why the gate refused a request."""

    INTENT_CANCELLED = "intent_cancelled"
    INTENT_PAUSED = "intent_paused"
    INTENT_DEFERRED = "intent_deferred"
    INTENT_COMPLETED = "intent_completed"
    INTENT_MISSING = "intent_missing"
    STALE_VERSION = "stale_version"
    # The run was opened before a stop that has since been lifted.
    STALE_EPOCH = "stale_epoch"
    LEASE_LOST = "lease_lost"
    RUN_ENDED = "run_ended"
    # The effect, or one of the worker's labels, is on hold.
    HELD = "held"
    ABOVE_CEILING = "above_ceiling"
    # The task was not given this effect.
    NOT_DELEGATED = "not_delegated"
    BUDGET_EXHAUSTED = "budget_exhausted"
    APPROVAL_REQUIRED = "approval_required"
    OPERATION_UNRESOLVED = "operation_unresolved"
    # The key was used with another effect or other arguments.
    KEY_CONFLICT = "key_conflict"
    KEY_COMPENSATED = "key_compensated"
    KEY_FAILED = "key_failed"
    TOO_MANY_ATTEMPTS = "too_many_attempts"
    # The admission ran out, or was withdrawn, before it was used.
    ADMISSION_LAPSED = "admission_lapsed"
    # An operation that this may replace is unsettled. In the next case, it committed.
    PREDECESSOR_UNRESOLVED = "predecessor_unresolved"
    PREDECESSOR_COMMITTED = "predecessor_committed"
    INTENT_ENDED = "intent_ended"
    INTENT_BLOCKED = "intent_blocked"
    BLOCKED_BY_POLICY = "blocked_by_policy"
    # A constraint withholds the effect.
    WITHHELD = "withheld"
    HUMAN_REQUIRED = "human_required"
    # The policy certifies no class of worker for the effect.
    NO_SUPPORTED_EXECUTION_PATH = "no_supported_execution_path"
    NOT_CERTIFIED = "not_certified"
    # The version needs a label that this worker lacks.
    REPLACEMENT_REQUIRES_NEW_PLACEMENT = "replacement_requires_new_placement"
    CANDIDATE_INVALID = "candidate_invalid"
    VERIFICATION_REQUIRED = "verification_required"
    STALE_STATE_REFERENCE = "stale_state_reference"
    STATE_UNREADABLE = "state_unreadable"
    APPROVAL_REJECTED = "approval_rejected"
    HELD_FOR_APPROVAL = "held_for_approval"
    # It was held for another call's approval, and that was rejected.
    HELD_CALL_REJECTED = "held_call_rejected"
    NO_GATEWAY = "no_gateway"
    # These three are about starting a turn. It waits for an earlier one; or was rejected because of one.
    TURN_QUEUED = "turn_queued"
    CONVERSATION_BUSY = "conversation_busy"
    DUPLICATE_MESSAGE = "duplicate_message"


class NextAction(StrEnum):
    """What a caller should do about a refusal."""

    STOP = "stop"
    REPLAN = "replan"
    WAIT_FOR_RESUME = "wait_for_resume"
    OPEN_NEW_RUN = "open_new_run"
    WAIT = "wait"
    RETRY = "retry"
    ASK_A_PERSON = "ask_a_person"
    USE_ANOTHER_KEY = "use_another_key"
    # If the call is still right, pass the decision's `keys` as `after=`.
    ACKNOWLEDGE = "acknowledge"
    USE_ANOTHER_WORKER = "use_another_worker"
    VERIFY = "verify"
    READ_AGAIN = "read_again"


_NEXT_ACTIONS = {
    ReasonCode.INTENT_CANCELLED: NextAction.STOP,
    ReasonCode.INTENT_PAUSED: NextAction.WAIT_FOR_RESUME,
    ReasonCode.INTENT_DEFERRED: NextAction.WAIT_FOR_RESUME,
    ReasonCode.INTENT_COMPLETED: NextAction.STOP,
    ReasonCode.INTENT_MISSING: NextAction.STOP,
    ReasonCode.STALE_VERSION: NextAction.REPLAN,
    ReasonCode.STALE_EPOCH: NextAction.OPEN_NEW_RUN,
    ReasonCode.LEASE_LOST: NextAction.OPEN_NEW_RUN,
    ReasonCode.RUN_ENDED: NextAction.OPEN_NEW_RUN,
    ReasonCode.HELD: NextAction.WAIT,
    ReasonCode.NO_GATEWAY: NextAction.WAIT,
    ReasonCode.ABOVE_CEILING: NextAction.ASK_A_PERSON,
    ReasonCode.NOT_DELEGATED: NextAction.ASK_A_PERSON,
    ReasonCode.BUDGET_EXHAUSTED: NextAction.ASK_A_PERSON,
    ReasonCode.APPROVAL_REQUIRED: NextAction.WAIT,
    ReasonCode.OPERATION_UNRESOLVED: NextAction.WAIT,
    ReasonCode.KEY_CONFLICT: NextAction.USE_ANOTHER_KEY,
    ReasonCode.KEY_COMPENSATED: NextAction.USE_ANOTHER_KEY,
    ReasonCode.KEY_FAILED: NextAction.USE_ANOTHER_KEY,
    ReasonCode.TOO_MANY_ATTEMPTS: NextAction.ASK_A_PERSON,
    ReasonCode.ADMISSION_LAPSED: NextAction.RETRY,
    ReasonCode.PREDECESSOR_UNRESOLVED: NextAction.WAIT,
    ReasonCode.PREDECESSOR_COMMITTED: NextAction.ACKNOWLEDGE,
    ReasonCode.INTENT_ENDED: NextAction.STOP,
    ReasonCode.INTENT_BLOCKED: NextAction.WAIT_FOR_RESUME,
    ReasonCode.BLOCKED_BY_POLICY: NextAction.ASK_A_PERSON,
    ReasonCode.WITHHELD: NextAction.ASK_A_PERSON,
    ReasonCode.HUMAN_REQUIRED: NextAction.ASK_A_PERSON,
    ReasonCode.NO_SUPPORTED_EXECUTION_PATH: NextAction.REPLAN,
    ReasonCode.NOT_CERTIFIED: NextAction.USE_ANOTHER_WORKER,
    ReasonCode.REPLACEMENT_REQUIRES_NEW_PLACEMENT: NextAction.USE_ANOTHER_WORKER,
    ReasonCode.CANDIDATE_INVALID: NextAction.REPLAN,
    ReasonCode.VERIFICATION_REQUIRED: NextAction.VERIFY,
    ReasonCode.STALE_STATE_REFERENCE: NextAction.READ_AGAIN,
    ReasonCode.STATE_UNREADABLE: NextAction.WAIT,
    ReasonCode.APPROVAL_REJECTED: NextAction.REPLAN,
    ReasonCode.HELD_FOR_APPROVAL: NextAction.WAIT,
    ReasonCode.HELD_CALL_REJECTED: NextAction.REPLAN,
    ReasonCode.TURN_QUEUED: NextAction.WAIT,
    ReasonCode.CONVERSATION_BUSY: NextAction.WAIT,
    ReasonCode.DUPLICATE_MESSAGE: NextAction.STOP,
}


class Decision(Struct, frozen=True):
    """Why the gate refused a request, and what to do next. Earlier uses of its key may have taken effect."""

    # A `ReasonCode` and a `NextAction`; typed as text so that a reader survives ones added later.
    reason_code: str
    required_next_action: str
    message: str
    # What the request relied on, and what the gate found.
    expected: int | str | None
    current: int | str | None
    # Whether the same request, from the same run, may pass later.
    retryable: bool
    # The operations that stand in the way.
    keys: tuple[str, ...]
    revocation: Revocation | None
    # The request for approval, or the policy, that has to be decided or replaced first.
    awaits: str | None = None
    decision_status: str = "refused"
    # Always `no_impact`: this request changed nothing at the target.
    outcome_status: str = "no_impact"

    def details(self) -> dict[str, Any]:
        """The fields that the history keeps in the event for this refusal."""
        found = {"reason_code": self.reason_code, "expected": self.expected, "current": self.current}
        if self.revocation and self.revocation.epoch:
            found["revocation"] = self.revocation.epoch
        return found | {name: value for name in ("keys", "awaits") if (value := getattr(self, name))}


def refuse(
    code: ReasonCode,
    message: str,
    expected: int | str | None = None,
    current: int | str | None = None,
    *,
    keys: tuple[str, ...] = (),
    revocation: Revocation | None = None,
    action: NextAction | None = None,
    awaits: str | None = None,
) -> Decision:
    usual = _NEXT_ACTIONS[code]
    retryable = usual in (NextAction.WAIT, NextAction.RETRY)
    return Decision(code, action or usual, message, expected, current, retryable, keys, revocation, awaits)
