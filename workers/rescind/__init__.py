"""Stop or redirect a running agent, and get a true receipt of what it had already done."""

from rescind import blocking
from rescind._client import Client, connect
from rescind._effects import Call, Effect, Operation, effect
from rescind._errors import Ambiguous, NoResult, NotCommitted, Refused, ResultLost, Revoked
from rescind._fleet import WHOLE_TENANT
from rescind._run import Run
from rescind._task_functions import TaskFunction
from rescind._token import Token
from rescind._worker import Worker
from rescind_fence.budgets.model import Balance, Pot
from rescind_fence.errors import Conflict, Forbidden, Invalid, NotFound, RescindError, Unavailable
from rescind_fence.groups.model import GroupFence, GroupStatus
from rescind_fence.history.model import Event, EventKind
from rescind_fence.intents.model import Intent, Level, Revocation, Status, StopKind
from rescind_fence.kept.model import Stamped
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
from rescind_fence.receipts.model import GroupReceipt, Impact, Outcome, Receipt
from rescind_fence.refusals import Decision, NextAction, ReasonCode
from rescind_fence.runs.model import TaskCall
from rescind_fence.tasks.model import AdmissionLimits, Task, TaskCounts, TaskState
from rescind_fence.tokens.model import Grant, Principal, Role
from rescind_fence.wire import Page

__all__ = [
    "WHOLE_TENANT",
    "Absent",
    "AdmissionLimits",
    "Ambiguous",
    "Balance",
    "Call",
    "Client",
    "Committed",
    "Conflict",
    "Decision",
    "Effect",
    "Event",
    "EventKind",
    "Evidence",
    "Finding",
    "Forbidden",
    "FoundOperation",
    "Grant",
    "GroupFence",
    "GroupReceipt",
    "GroupStatus",
    "Impact",
    "Intent",
    "Invalid",
    "Level",
    "NextAction",
    "NoResult",
    "NotCommitted",
    "NotFound",
    "Operation",
    "OperationDetail",
    "OperationEntry",
    "Outcome",
    "Page",
    "Partial",
    "Pending",
    "Pot",
    "Principal",
    "ReasonCode",
    "Receipt",
    "Refused",
    "RescindError",
    "ResultLost",
    "Reversibility",
    "Revocation",
    "Revoked",
    "Role",
    "Run",
    "Stamped",
    "State",
    "Status",
    "StopKind",
    "Task",
    "TaskCall",
    "TaskCounts",
    "TaskFunction",
    "TaskState",
    "Token",
    "Unavailable",
    "Unknown",
    "Worker",
    "blocking",
    "connect",
    "effect",
]
