"""Every request: who may make it, how urgent it is, and which action answers."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from rescind_controlplane.server.gateways import delegate
from rescind_fence.actions import (
    artifacts,
    budgets,
    cleanups,
    endings,
    group_receipts,
    groups,
    history,
    inbox,
    intent_listing,
    intents,
    notes,
    operation_search,
    operations,
    packets,
    policy,
    policy_rehearsal,
    receipts,
    recovery,
    runs,
    task_limits,
    task_offers,
    tasks,
    token_sets,
    tokens,
    undo,
    unfenced,
)
from rescind_fence.actions import checkpoints as kept
from rescind_fence.actions import tool_calls as calls
from rescind_fence.model.artifacts import GetArtifact, KeepArtifact, ListArtifacts, MakeCacheKey
from rescind_fence.model.budgets import GetBudget, SetBudget
from rescind_fence.model.checkpoints import ListKept, Recall, Receive, Save, Send
from rescind_fence.model.cleanups import RegisterCleanup
from rescind_fence.model.effect_checks import OfferEffects
from rescind_fence.model.endings import End
from rescind_fence.model.gateways import Delegate
from rescind_fence.model.groups import ChangeGroup, GetGroup, ListPaused
from rescind_fence.model.history import ReadHistory
from rescind_fence.model.inbox import (
    AnswerQuestion,
    Ask,
    DecideApproval,
    DecideProposal,
    GetInboxRequest,
    ListInbox,
    Propose,
)
from rescind_fence.model.intents import (
    Create,
    Defer,
    GetIntent,
    ListIntents,
    Pause,
    Reopen,
    Resume,
    Supersede,
)
from rescind_fence.model.notes import ReadNotes, WriteNote
from rescind_fence.model.operations import (
    Admit,
    Enquire,
    Extend,
    GetOperation,
    ListOperations,
    Report,
    ReportState,
    Resolve,
    SearchOperations,
)
from rescind_fence.model.packets import GetPacket, GetProgress
from rescind_fence.model.patches import Amend
from rescind_fence.model.policy import ApplyPolicy, GetPolicy, RehearsePolicy
from rescind_fence.model.receipts import (
    Cancel,
    GetReceipt,
    ListMembers,
    PreviewGroup,
    PreviewIntent,
    ReadGroupReceipt,
)
from rescind_fence.model.recovery import ListPartitions, Recover, Redeclare
from rescind_fence.model.runs import CheckRun, GetRun, Heartbeat, OpenRun, Spend, TellRuns
from rescind_fence.model.tasks import (
    Adopt,
    CountQueued,
    CountTasks,
    GetLimits,
    GetTask,
    ListTasks,
    Reserve,
    Rest,
    SetLimits,
    StartTask,
    Submit,
)
from rescind_fence.model.tokens import (
    CreateToken,
    DeclareToken,
    DeclareTokenSet,
    Hello,
    ListTokens,
    RevokeToken,
    Role,
    RotateToken,
)
from rescind_fence.model.tool_calls import IdentifyCall
from rescind_fence.model.undo import Undo
from rescind_fence.model.unfenced import DeclareUnfenced
from rescind_fence.store.fair_queue import Urgency
from rescind_fence.store.store import Store
from rescind_fence.transactions.context import Origin
from rescind_fence.wire import Request

R = TypeVar("R", bound=Request[Any])

_ADMINS = frozenset({Role.ADMIN})
_OWNERS = _ADMINS | {Role.OWNER}
_STEERERS = _OWNERS | {Role.SYSTEM}
_REVIEWERS = _ADMINS | {Role.REVIEWER}
_WORKERS = _ADMINS | {Role.WORKER}
_PERFORMERS = _WORKERS | {Role.GATEWAY}
_EVERYONE = frozenset(Role)


class Route(NamedTuple):
    request: type[Request[Any]]
    action: Callable[..., Awaitable[Any]]
    roles: frozenset[Role]
    urgency: Urgency
    # Its action also takes a way to reach connected processes.
    asks: bool = False


def _route(
    request: type[R],
    action: Callable[[Store, Origin, R], Awaitable[Any]],
    roles: frozenset[Role],
    urgency: Urgency = Urgency.WORK,
) -> tuple[str, Route]:
    return request.method, Route(request, action, roles, urgency)


ROUTES = dict(
    [
        _route(Hello, tokens.hello, _EVERYONE, Urgency.STOP),
        _route(Create, intents.create, _STEERERS),
        _route(Supersede, intents.supersede, _STEERERS, Urgency.STOP),
        _route(Cancel, intents.cancel, _STEERERS, Urgency.STOP),
        _route(Reopen, intents.reopen, _STEERERS, Urgency.STOP),
        _route(Pause, intents.pause, _STEERERS, Urgency.STOP),
        _route(Defer, intents.defer, _STEERERS, Urgency.STOP),
        _route(Resume, intents.resume, _STEERERS),
        _route(Amend, intents.amend, _STEERERS, Urgency.STOP),
        _route(End, endings.end, _STEERERS | _WORKERS, Urgency.STOP),
        _route(GetIntent, intents.get, _EVERYONE),
        _route(ListIntents, intent_listing.page, _EVERYONE),
        _route(ReadHistory, history.read, _EVERYONE),
        _route(GetReceipt, receipts.get, _EVERYONE),
        _route(ListOperations, receipts.operations, _EVERYONE),
        _route(GetOperation, operations.get, _EVERYONE),
        _route(Resolve, operations.resolve, _OWNERS),
        _route(SearchOperations, operation_search.search, _EVERYONE, Urgency.BACKGROUND),
        _route(ChangeGroup, groups.change, _STEERERS, Urgency.STOP),
        _route(GetGroup, groups.get, _EVERYONE),
        _route(ListPaused, groups.paused, _EVERYONE),
        _route(PreviewIntent, group_receipts.preview_intent, _EVERYONE),
        _route(PreviewGroup, group_receipts.preview_group, _EVERYONE, Urgency.BACKGROUND),
        _route(ListMembers, group_receipts.member_ids, _EVERYONE, Urgency.BACKGROUND),
        _route(ReadGroupReceipt, group_receipts.group_receipt, _EVERYONE, Urgency.BACKGROUND),
        _route(OpenRun, runs.open_run, _WORKERS),
        _route(GetRun, runs.get, _WORKERS),
        _route(CheckRun, runs.check, _WORKERS),
        _route(TellRuns, runs.tell, _WORKERS, Urgency.REPORT),
        _route(Heartbeat, runs.heartbeat, _WORKERS, Urgency.REPORT),
        _route(DeclareUnfenced, unfenced.declare, _WORKERS),
        _route(IdentifyCall, calls.identify, _WORKERS),
        _route(Admit, operations.admit, _PERFORMERS),
        _route(Enquire, operations.enquire, _PERFORMERS),
        _route(Report, operations.report, _PERFORMERS, Urgency.REPORT),
        _route(Extend, operations.extend, _PERFORMERS, Urgency.REPORT),
        _route(ReportState, operations.report_state, _PERFORMERS, Urgency.REPORT),
        _route(OfferEffects, operations.offer, _PERFORMERS),
        (Delegate.method, Route(Delegate, delegate, _WORKERS, Urgency.WORK, asks=True)),
        _route(Submit, tasks.submit, _STEERERS | _WORKERS),
        _route(Adopt, tasks.adopt, _STEERERS | _WORKERS),
        _route(GetTask, tasks.get, _EVERYONE),
        _route(ListTasks, tasks.page, _EVERYONE),
        _route(CountTasks, tasks.count, _EVERYONE),
        _route(Reserve, task_offers.reserve, _WORKERS),
        _route(CountQueued, task_offers.count, _WORKERS),
        _route(StartTask, tasks.start, _WORKERS),
        _route(Rest, task_limits.rest, _WORKERS, Urgency.REPORT),
        _route(SetLimits, task_limits.set_limits, _ADMINS),
        _route(GetLimits, task_limits.get_limits, _EVERYONE),
        _route(Save, kept.save, _WORKERS, Urgency.REPORT),
        _route(Recall, kept.recall, _EVERYONE),
        _route(ListKept, kept.page, _EVERYONE),
        _route(Send, kept.send, _WORKERS),
        _route(Receive, kept.receive, _EVERYONE),
        _route(RegisterCleanup, cleanups.register, _PERFORMERS),
        _route(SetBudget, budgets.allow, _STEERERS),
        _route(GetBudget, budgets.get, _EVERYONE),
        _route(Spend, budgets.spend, _WORKERS),
        _route(KeepArtifact, artifacts.keep, _WORKERS),
        _route(MakeCacheKey, artifacts.cache_key, _WORKERS),
        _route(GetArtifact, artifacts.get, _EVERYONE),
        _route(ListArtifacts, artifacts.page, _EVERYONE, Urgency.BACKGROUND),
        _route(Ask, inbox.ask, _WORKERS),
        _route(Propose, inbox.propose, _EVERYONE - {Role.VIEWER, Role.GATEWAY}),
        _route(DecideApproval, inbox.decide, _REVIEWERS, Urgency.STOP),
        _route(DecideProposal, inbox.decide, _OWNERS, Urgency.STOP),
        _route(AnswerQuestion, inbox.decide, _OWNERS | _REVIEWERS),
        _route(GetInboxRequest, inbox.get, _EVERYONE),
        _route(ListInbox, inbox.page, _EVERYONE),
        _route(ApplyPolicy, policy.apply, _ADMINS, Urgency.STOP),
        _route(GetPolicy, policy.get, _EVERYONE),
        _route(RehearsePolicy, policy_rehearsal.rehearse, _ADMINS, Urgency.BACKGROUND),
        _route(WriteNote, notes.write, _STEERERS | _WORKERS),
        _route(ReadNotes, notes.read, _EVERYONE),
        _route(GetProgress, packets.progress, _EVERYONE),
        _route(GetPacket, packets.packet, _EVERYONE),
        _route(Undo, undo.undo, _OWNERS),
        _route(ListPartitions, recovery.partitions, _ADMINS, Urgency.STOP),
        _route(Recover, recovery.recover, _ADMINS, Urgency.REPORT),
        _route(Redeclare, recovery.redeclare, _PERFORMERS, Urgency.REPORT),
        _route(CreateToken, tokens.create, _ADMINS),
        _route(DeclareToken, tokens.declare, _ADMINS),
        _route(DeclareTokenSet, token_sets.declare, _ADMINS),
        _route(ListTokens, tokens.page, _ADMINS),
        _route(RotateToken, tokens.rotate, _ADMINS, Urgency.STOP),
        _route(RevokeToken, tokens.revoke, _ADMINS, Urgency.STOP),
    ]
)
