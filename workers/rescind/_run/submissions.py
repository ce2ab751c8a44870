"""The options of a queued task, and waiting for its result: the same for an owner and for a parent."""

import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from rescind import _values
from rescind._connection.session import Session
from rescind._connection.wakeups import wait_or_poll
from rescind._effects.effect import Effect, names_of
from rescind._errors import NoResult
from rescind._values.options import require_known
from rescind_fence import limits, subjects
from rescind_fence.errors import Invalid, Unavailable
from rescind_fence.model.budgets import Pot
from rescind_fence.model.checkpoints import Stamped
from rescind_fence.model.intents import Level
from rescind_fence.model.runs import Authority, TaskCall
from rescind_fence.model.tasks import ENDED, GetTask, Submit, Task, TaskState, Terms

Amounts = Mapping[str, float | None] | Mapping[Pot, float | None]


class TaskOptions(TypedDict, total=False):
    priority: int
    delay: float
    speculative: bool
    goal: str
    effects: Sequence[Effect[..., Any] | str]
    ceiling: Level | str
    budget: Amounts
    artifact: str
    evidence: Sequence[str]


def submission(
    intent: str,
    version: int,
    scope: str,
    tasks: list[tuple[str, TaskCall]],
    options: TaskOptions,
    *,
    restart: bool = False,
    parent: Authority | None = None,
) -> Submit:
    require_known(options, TaskOptions)
    limits.seconds("delay", options.get("delay", 0), 0, limits.DELAY_SECONDS)
    effects, ceiling = options.get("effects"), options.get("ceiling")
    terms = Terms(
        priority=options.get("priority", 0),
        speculative=options.get("speculative", False),
        restart=restart,
        goal=options.get("goal", ""),
        effects=None if effects is None else names_of("effects", effects),
        ceiling=None if ceiling is None else _values.choice(Level, "ceiling", ceiling),
        artifact=options.get("artifact"),
        evidence=_values.sequence("evidence", options.get("evidence", ())),
    )
    return Submit(
        intent, version, scope, tasks, terms, options.get("delay", 0), amounts(options.get("budget")), parent
    )


def require_call(call: TaskCall) -> TaskCall:
    if not isinstance(call, TaskCall):
        raise Invalid(f"expected a call of a task, as in checkout('881'), not {type(call).__name__}")
    if not isinstance(call.arguments, Mapping):
        raise Invalid('a task takes its arguments by name, in an object such as {"order": "881"}')
    return TaskCall(call.name, _values.written_out(call.arguments))


def amounts(budget: Amounts | None) -> dict[Pot, float | None]:
    if not isinstance(budget, Mapping | None):
        raise Invalid("a budget names its pots, as in budget={'execution': 100}")
    for pot, amount in (budget or {}).items():
        # Here, since JSON would turn NaN and infinity into null, which means no limit.
        limits.between(f"the {pot} budget", amount, 0, limits.AMOUNT)
    return {_values.choice(Pot, "a pot", pot): amount for pot, amount in (budget or {}).items()}


def id_of(task: Task | str) -> str:
    return task.id if isinstance(task, Task) else task


async def result(
    session: Session,
    intent: str,
    id: str,
    wait: float | None,
    ask: Callable[[GetTask], Awaitable[Task]],
    as_type: Any,
    before_wait: Callable[[Callable[[], None]], None] = lambda _: None,
) -> Stamped:
    """`before_wait` is called before each wait, with a way to cut it short."""
    limits.seconds("wait", math.inf if wait is None else wait)
    give_up, request = math.inf if wait is None else time.monotonic() + wait, GetTask(intent, id)
    request.check()
    async with session.wakeups.subscribe(subjects.task_news(session.principal.tenant, intent, id)) as woken:
        task = await ask(request)
        while (
            task.state not in (*ENDED, TaskState.CANCELLATION_BLOCKED)
            and (left := give_up - time.monotonic()) > 0
        ):
            before_wait(woken.set)
            await wait_or_poll(woken, left)
            with suppress(Unavailable):
                task = await session.caller.call(request)
    if task.result is None:
        raise NoResult(task)
    return _values.restored(task.result, as_type)
