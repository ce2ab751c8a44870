"""Stop or redirect a running agent, and get a true receipt of what it had already done."""

from rescind import blocking
from rescind._cancellation.token import Token
from rescind._client.client import Client, connect
from rescind._client.groups import WHOLE_TENANT
from rescind._client.progress import Ledgers
from rescind._client.steering import Forecast, Interpreter, Reading
from rescind._effects.dependencies import Step
from rescind._effects.effect import Call, Effect, Operation, effect
from rescind._errors import Ambiguous, GaveUp, NoResult, NotCommitted, Refused, ResultLost, Revoked
from rescind._run.run import Run
from rescind._run.turn import Turn
from rescind._worker.task_functions import TaskFunction
from rescind._worker.worker import Worker
from rescind_fence.errors import (
    Archived,
    Conflict,
    CursorExpired,
    Forbidden,
    Invalid,
    NotFound,
    RescindError,
    Unavailable,
)
from rescind_fence.forensics.model import Explanation, Replay
from rescind_fence.model.artifacts import Artifact, ArtifactKind, StateRef, Validity
from rescind_fence.model.budgets import Balance, Pot
from rescind_fence.model.checkpoints import Stamped
from rescind_fence.model.differences import Difference, Guidance
from rescind_fence.model.erasure import ERASED, Erasure
from rescind_fence.model.feed import FeedEntry, FeedPage
from rescind_fence.model.findings import Absent, Committed, Finding, Partial, Pending, Unknown
from rescind_fence.model.groups import GroupEntry, GroupFence, GroupStatus, NameCheck
from rescind_fence.model.history import Event, EventKind, Source
from rescind_fence.model.inbox import Approval, InboxContext, InboxRequest, Proposal, Question, RequestState
from rescind_fence.model.intent_reads import ListedIntent, Need, NeedKind
from rescind_fence.model.intents import Blocker, Intent, Level, Relation, Revocation, Status, StopKind
from rescind_fence.model.notes import Constraint, Resource, StepState, WaitState
from rescind_fence.model.operation_search import ArgumentMatch, SearchPage, SearchResult, Unsearched
from rescind_fence.model.operations import (
    Evidence,
    FoundOperation,
    OperationDetail,
    OperationEntry,
    Reversibility,
    State,
)
from rescind_fence.model.outstanding import Outstanding, Setback
from rescind_fence.model.packets import Packet, Progress
from rescind_fence.model.patches import Patch
from rescind_fence.model.plain_receipts import PlainReceipt
from rescind_fence.model.policy import Policy, Rehearsal
from rescind_fence.model.receipts import GroupReceipt, Impact, MemberOutcome, Outcome, OutcomePage, Receipt
from rescind_fence.model.recovery import PartitionStatus
from rescind_fence.model.refusals import Decision, NextAction, ReasonCode
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import AdmissionLimits, Task, TaskCounts, TaskState
from rescind_fence.model.tokens import Grant, Principal
from rescind_fence.model.turns import TurnEntry, TurnState, WhenBusy
from rescind_fence.model.undo import Remedy, UndoReport
from rescind_fence.model.webhooks import Delivery, Webhook, WebhookEvent, WebhookWithSecret
from rescind_fence.requests import Role
from rescind_fence.wire import Page

# The build reads the distribution's version from this line.
__version__ = "0.1.0"

__all__ = [
    "ERASED",
    "WHOLE_TENANT",
    "Absent",
    "AdmissionLimits",
    "Ambiguous",
    "Approval",
    "Archived",
    "ArgumentMatch",
    "Artifact",
    "ArtifactKind",
    "Balance",
    "Blocker",
    "Call",
    "Client",
    "Committed",
    "Conflict",
    "Constraint",
    "CursorExpired",
    "Decision",
    "Delivery",
    "Difference",
    "Effect",
    "Erasure",
    "Event",
    "EventKind",
    "Evidence",
    "Explanation",
    "FeedEntry",
    "FeedPage",
    "Finding",
    "Forbidden",
    "Forecast",
    "FoundOperation",
    "GaveUp",
    "Grant",
    "GroupEntry",
    "GroupFence",
    "GroupReceipt",
    "GroupStatus",
    "Guidance",
    "Impact",
    "InboxContext",
    "InboxRequest",
    "Intent",
    "Interpreter",
    "Invalid",
    "Ledgers",
    "Level",
    "ListedIntent",
    "MemberOutcome",
    "NameCheck",
    "Need",
    "NeedKind",
    "NextAction",
    "NoResult",
    "NotCommitted",
    "NotFound",
    "Operation",
    "OperationDetail",
    "OperationEntry",
    "Outcome",
    "OutcomePage",
    "Outstanding",
    "Packet",
    "Page",
    "Partial",
    "PartitionStatus",
    "Patch",
    "Pending",
    "PlainReceipt",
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
    "SearchPage",
    "SearchResult",
    "Setback",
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
    "Turn",
    "TurnEntry",
    "TurnState",
    "Unavailable",
    "UndoReport",
    "Unknown",
    "Unsearched",
    "Validity",
    "WaitState",
    "Webhook",
    "WebhookEvent",
    "WebhookWithSecret",
    "WhenBusy",
    "Worker",
    "blocking",
    "connect",
    "effect",
]

# A traceback or a pickle must name an error as it is caught, and not by a private module that may move.
for _public in map(globals().get, __all__):
    if isinstance(_public, type) and issubclass(_public, RescindError):
        _public.__module__ = __name__
