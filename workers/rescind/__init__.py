"""Stop or redirect a running agent, and get a true receipt of what it had already done."""

from rescind import blocking
from rescind._client import Client, connect
from rescind._dependencies import Step
from rescind._effects import Call, Effect, Operation, effect
from rescind._errors import Ambiguous, GaveUp, NoResult, NotCommitted, Refused, ResultLost, Revoked
from rescind._fleet import WHOLE_TENANT
from rescind._run import Run
from rescind._showing import Ledgers
from rescind._steering import Forecast, Interpreter, Reading
from rescind._task_functions import TaskFunction
from rescind._token import Token
from rescind._worker import Worker
from rescind_fence.artifacts.model import Artifact, ArtifactKind, StateRef, Validity
from rescind_fence.budgets.model import Balance, Pot
from rescind_fence.errors import Archived, Conflict, Forbidden, Invalid, NotFound, RescindError, Unavailable
from rescind_fence.forensics.model import Explanation, Replay
from rescind_fence.groups.model import GroupFence, GroupStatus
from rescind_fence.history.model import Event, EventKind, Source
from rescind_fence.inbox.model import Approval, InboxRequest, Proposal, Question, RequestState
from rescind_fence.intents.differences import Difference, Guidance
from rescind_fence.intents.model import Blocker, Intent, Level, Relation, Revocation, Status, StopKind
from rescind_fence.intents.patches import Patch
from rescind_fence.kept.model import Stamped
from rescind_fence.notes.model import Constraint, Resource, StepState, WaitState
from rescind_fence.operations.model import (
    Absent,
    Committed,
    Evidence,
    Finding,
    FoundOperation,
    OperationDetail,
    OperationEntry,
    Partial,
    Pending,
    Reversibility,
    State,
    Unknown,
)
from rescind_fence.packets.model import Packet, Progress
from rescind_fence.policy.model import Policy, Rehearsal
from rescind_fence.receipts.model import GroupReceipt, Impact, Outcome, Receipt
from rescind_fence.recovery.model import PartitionStatus
from rescind_fence.refusals import Decision, NextAction, ReasonCode
from rescind_fence.runs.model import TaskCall
from rescind_fence.tasks.model import AdmissionLimits, Task, TaskCounts, TaskState
from rescind_fence.tokens.model import Grant, Principal, Role
from rescind_fence.undo.model import Remedy, UndoReport
from rescind_fence.wire import Page

__all__ = [
    "WHOLE_TENANT",
    "Absent",
    "AdmissionLimits",
    "Ambiguous",
    "Approval",
    "Archived",
    "Artifact",
    "ArtifactKind",
    "Balance",
    "Blocker",
    "Call",
    "Client",
    "Committed",
    "Conflict",
    "Constraint",
    "Decision",
    "Difference",
    "Effect",
    "Event",
    "EventKind",
    "Evidence",
    "Explanation",
    "Finding",
    "Forbidden",
    "Forecast",
    "FoundOperation",
    "GaveUp",
    "Grant",
    "GroupFence",
    "GroupReceipt",
    "GroupStatus",
    "Guidance",
    "Impact",
    "InboxRequest",
    "Intent",
    "Interpreter",
    "Invalid",
    "Ledgers",
    "Level",
    "NextAction",
    "NoResult",
    "NotCommitted",
    "NotFound",
    "Operation",
    "OperationDetail",
    "OperationEntry",
    "Outcome",
    "Packet",
    "Page",
    "Partial",
    "PartitionStatus",
    "Patch",
    "Pending",
    "Policy",
    "Pot",
    "Principal",
    "Progress",
    "Proposal",
    "Question",
    "Reading",
    "ReasonCode",
    "Receipt",
    "Refused",
    "Rehearsal",
    "Relation",
    "Remedy",
    "Replay",
    "RequestState",
    "RescindError",
    "Resource",
    "ResultLost",
    "Reversibility",
    "Revocation",
    "Revoked",
    "Role",
    "Run",
    "Source",
    "Stamped",
    "State",
    "StateRef",
    "Status",
    "Step",
    "StepState",
    "StopKind",
    "Task",
    "TaskCall",
    "TaskCounts",
    "TaskFunction",
    "TaskState",
    "Token",
    "Unavailable",
    "UndoReport",
    "Unknown",
    "Validity",
    "WaitState",
    "Worker",
    "blocking",
    "connect",
    "effect",
]

# A traceback or a pickle must name an error as it is caught, and not by a private module that may move.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and issubclass(_public, RescindError):
        _public.__module__ = __name__
