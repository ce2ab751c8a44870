"""Making and reading intents, and their tasks."""

from http import HTTPStatus
from typing import Any

from msgspec import field

from rescind_controlplane.transports.http.context import Visit
from rescind_controlplane.transports.http.endpoints import Body, Cursor, Limit, Moment, Section
from rescind_controlplane.transports.http.problems import heed
from rescind_fence.model.artifacts import Artifact, ListArtifacts
from rescind_fence.model.budgets import Balance, GetBudget, Pot
from rescind_fence.model.differences import Difference
from rescind_fence.model.history import Source
from rescind_fence.model.intents import Change, Create, GetIntent, Intent, Level, ListIntents, Status, Wanted
from rescind_fence.model.packets import GetPacket, GetProgress, Packet, Progress
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import CountTasks, GetTask, ListTasks, Submit, Task, TaskCounts, Terms
from rescind_fence.wire import Page

section = Section("intents")


class CreateBody(Body, frozen=True, kw_only=True):
    objective: str
    id: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    constraints: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    ceiling: Level | None = None
    deadline: Moment | None = None
    needs: tuple[str, ...] = ()
    done_when: tuple[str, ...] = ()
    budget: dict[Pot, float | None] = field(default_factory=dict)
    reason: str = ""
    source: Source | None = None


class SubmitBody(Body, frozen=True, kw_only=True):
    name: str
    version: int
    arguments: dict[str, Any] = field(default_factory=dict)
    task_id: str | None = None
    scope: str = ""
    priority: int = 0
    delay: float = 0
    restart: bool = True
    speculative: bool = False
    goal: str = ""
    effects: tuple[str, ...] | None = None
    ceiling: Level | None = None
    budget: dict[Pot, float | None] = field(default_factory=dict)
    artifact: str | None = None
    evidence: tuple[str, ...] = ()


@section("POST /intents", Create, status=HTTPStatus.CREATED)
async def create(visit: Visit, body: CreateBody) -> Intent:
    """Make version 1 of an intent."""
    change = Change(visit.id if body.id is None else body.id, reason=body.reason, source=body.source)
    terms = body.parameters, body.constraints, body.ceiling, body.deadline, body.needs, body.done_when
    return await visit(Create(change, Wanted(body.objective, *terms), body.groups, body.budget))


@section("GET /intents", ListIntents, name="list")
async def list_intents(
    visit: Visit,
    *,
    status: Status | None = None,
    group: str | None = None,
    text: str | None = None,
    needs_person: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[Intent]:
    """List intents, newest first.

    Each word of `text` must be in the id, the objective or a group's name. `needs_person` gives those that
    are blocked, by id. With any filter, a page may be empty and still have a cursor.
    """
    return await visit(ListIntents(status, group, limit, cursor, text, needs_person))


@section("GET /intents/{intent}", GetIntent, name="get")
async def get_intent(visit: Visit, intent: str, *, version: int | None = None) -> Intent:
    """The latest version, or an earlier one. The ETag is its number."""
    return await visit(GetIntent(intent, version))


@section("GET /intents/{intent}/difference", GetIntent)
async def diff(visit: Visit, intent: str, *, old: int | None = None, new: int | None = None) -> Difference:
    """How two versions differ: by default the latest, and the one before `new`."""
    return await visit.compound.diff(intent, old, new)


@section("GET /intents/{intent}/progress", GetProgress)
async def progress(visit: Visit, intent: str) -> Progress:
    """The plan's steps, and the writes so far."""
    return await visit(GetProgress(intent))


@section("GET /intents/{intent}/packet", GetPacket)
async def packet(visit: Visit, intent: str) -> Packet:
    """What a stranger needs to carry on."""
    return await visit(GetPacket(intent))


@section("GET /intents/{intent}/budget", GetBudget)
async def budget(visit: Visit, intent: str, *, version: int | None = None) -> dict[Pot, Balance]:
    """What each pot allows, and what has been spent from it."""
    return await visit(GetBudget(intent, version))


@section("GET /intents/{intent}/artifacts", ListArtifacts, name="artifacts")
async def list_artifacts(
    visit: Visit, intent: str, *, limit: Limit = 100, cursor: Cursor = None
) -> Page[Artifact]:
    """Kept work, newest first, as it stands under the latest version."""
    return await visit(ListArtifacts(intent, limit=limit, cursor=cursor))


@section("POST /intents/{intent}/tasks", Submit, status=HTTPStatus.CREATED)
async def submit(visit: Visit, intent: str, body: SubmitBody) -> Task:
    """Queue a task for a Python worker, under the version that you planned against."""
    tasks = [(visit.id if body.task_id is None else body.task_id, TaskCall(body.name, body.arguments))]
    terms = Terms(**{name: getattr(body, name) for name in Terms.__struct_fields__})
    queued = await visit(Submit(intent, body.version, body.scope, tasks, terms, body.delay, body.budget))
    heed(queued.refusal)
    assert queued.first is not None
    return queued.first


@section("GET /intents/{intent}/tasks", ListTasks, name="tasks")
async def list_tasks(
    visit: Visit,
    intent: str,
    *,
    version: int | None = None,
    scope: str = "",
    parent: str | None = None,
    live: bool = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Task]:
    """List tasks. `live` leaves out those that have ended."""
    return await visit(ListTasks(intent, version, scope, parent, live, limit, cursor))


@section("GET /intents/{intent}/task-counts", CountTasks)
async def count_tasks(visit: Visit, intent: str, *, scope: str = "") -> TaskCounts:
    """How many tasks are waiting, running and ended."""
    return await visit(CountTasks(intent, scope))


@section("GET /intents/{intent}/tasks/{task}", GetTask, name="task")
async def get_task(visit: Visit, intent: str, task: str) -> Task:
    """One task, with its result."""
    return await visit(GetTask(intent, task))
