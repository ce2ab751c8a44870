"""Making and reading intents, and their tasks."""

from http import HTTPStatus
from typing import Any

from msgspec import field

from rescind_controlplane.transports.http.context import HttpContext
from rescind_controlplane.transports.http.endpoints import Body, Moment, Section
from rescind_controlplane.transports.http.problems import raise_if_refused
from rescind_fence.model.budgets import Pot
from rescind_fence.model.differences import Difference
from rescind_fence.model.history import Source
from rescind_fence.model.intent_reads import GetIntent
from rescind_fence.model.intents import Change, Create, Intent, Level, Wanted
from rescind_fence.model.runs import TaskCall
from rescind_fence.model.tasks import Submit, Task, Terms

section = Section("intents")


class CreateBody(Body, frozen=True, kw_only=True):
    """With `observe_only`, its runs are recorded and not fenced. The token must allow that."""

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
    observe_only: bool = False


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
async def create(ctx: HttpContext, body: CreateBody) -> Intent:
    """Make version 1 of an intent."""
    change = Change(ctx.id if body.id is None else body.id, reason=body.reason, source=body.source)
    terms = body.parameters, body.constraints, body.ceiling, body.deadline, body.needs, body.done_when
    wanted = Wanted(body.objective, *terms, observe_only=body.observe_only)
    return await ctx(Create(change, wanted, body.groups, body.budget))


@section("GET /intents/{intent}/difference", GetIntent)
async def diff(
    ctx: HttpContext, intent: str, *, old: int | None = None, new: int | None = None
) -> Difference:
    """How two versions differ: by default the latest, and the one before `new`."""
    return await ctx.composite.diff(intent, old, new)


@section("POST /intents/{intent}/tasks", Submit, status=HTTPStatus.CREATED)
async def submit(ctx: HttpContext, intent: str, body: SubmitBody) -> Task:
    """Queue a task for a Python worker, under the version that you planned against."""
    tasks = [(ctx.id if body.task_id is None else body.task_id, TaskCall(body.name, body.arguments))]
    terms = Terms(**{name: getattr(body, name) for name in Terms.__struct_fields__})
    queued = await ctx(Submit(intent, body.version, body.scope, tasks, terms, body.delay, body.budget))
    raise_if_refused(queued.refusal)
    assert queued.first is not None
    return queued.first
