"""`connect`, and the client that it gives, which is put together from one class for each subject."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from rescind._client.admin import AdminCalls
from rescind._client.forensics import HistoryCalls
from rescind._client.groups import GroupCalls
from rescind._client.inbox import InboxCalls
from rescind._client.intents import IntentCalls
from rescind._client.progress import ProgressCalls
from rescind._client.receipts import ReceiptCalls
from rescind._client.search import SearchCalls
from rescind._client.steering import SteeringCalls
from rescind._client.tasks import TaskCalls
from rescind._client.turns import TurnCalls
from rescind._client.undo import UndoCalls
from rescind._client.webhooks import WebhookCalls
from rescind._connection.session import Session, open_session
from rescind._effects.effect import Effect
from rescind._run.operations.gateway import Gateway
from rescind._run.operations.perform import perform_cleanup
from rescind._shared import discovery
from rescind._values import sequence
from rescind_fence import limits
from rescind_fence.errors import Unavailable
from rescind_fence.requests import Role


class Client(
    IntentCalls,
    TurnCalls,
    ReceiptCalls,
    HistoryCalls,
    SteeringCalls,
    ProgressCalls,
    InboxCalls,
    UndoCalls,
    TaskCalls,
    GroupCalls,
    SearchCalls,
    WebhookCalls,
    AdminCalls,
):
    """Everything that can be asked of the control plane. `connect` makes one.

    A call is resent until it is answered, and is applied at most once. It raises `Unavailable` if no answer
    comes within the client's `timeout`. A change whose call is cancelled may still be made until then.

    Most changes take a `reason`, which is kept in the history. A `system` or `admin` token may add a `source`
    of `policy`, `external_event` or `system`. A `scope` is a path such as `"travel/hotel"` that names a part
    of the work; the empty scope is all of it. A change with an `expected_version` raises `Conflict` if the
    intent has another. To continue a listing, pass the `cursor` of its last `Page`.

    `help(Client)` and its page of the reference have every method. The main ones, by subject:

    - Intents (`_client/intents.py`): `create`, `get`, `list`, `supersede`, `cancel`, `reopen`, `pause`,
      `defer`, `resume`, `run`
    - Conversations (`_client/turns.py`): `turn`, `stop_turn`, `turns`
    - Receipts (`_client/receipts.py`): `receipt`, `operations`, `operation`
    - History (`_client/forensics.py`): `history`, `watch`, `events`, `watch_all`, `replay`, `explain`,
      `export`
    - Changing course (`_client/steering.py`): `amend`, `preview_amend`, `diff`, `tell`, `complete`, `end`,
      `block`
    - Progress (`_client/progress.py`): `progress`, `packet`, `ledgers`, `artifacts`, `artifact`, `constrain`,
      `lift`, `observe`, `scopes`
    - Approvals and policy (`_client/inbox.py`): `inbox`, `request`, `approve`, `reject`, `answer`, `accept`,
      `decline`, `policy`, `apply_policy`, `check_policy`
    - Undoing (`_client/undo.py`): `undo`, `undo_many`, `resolve`, `resolve_many`
    - Tasks and budgets (`_client/tasks.py`): `submit`, `submit_many`, `adopt`, `task`, `tasks`,
      `count_tasks`, `result`, `kept`, `budget`, `set_budget`, `limits`, `set_limits`
    - Many intents at once (`_client/groups.py`): `cancel_group`, `pause_group`, `resume_group`, `hold`,
      `release`, `holds`, `group`, `preview`, `preview_group`, `group_members`, `group_receipt`,
      `group_outcomes`, `export_group`, `list_groups`, `check_name`
    - Searching (`_client/search.py`): `search_operations`
    - Notifications (`_client/webhooks.py`): `add_webhook`, `list_webhooks`, `webhook`, `test_webhook`,
      `rotate_webhook`, `remove_webhook`
    - Administration (`_client/admin.py`): `principal`, `create_token`, `list_tokens`, `rotate_token`,
      `revoke_token`, `erase`, `erasure`, `partitions`, `recover`
    """


@asynccontextmanager
async def connect(
    url: str | None = None,
    token: str | None = None,
    *,
    effects: Iterable[Effect[..., Any]] = (),
    timeout: float = 5,
    lease: float = 30,
    stop_window: float = 10,
    labels: Sequence[str] = (),
) -> AsyncIterator[Client]:
    """Connect to a control plane, and give a `Client` for the length of an `async with` block.

    `url` names NATS, as `nats://user:password@host:4222`, with commas between several. `url` and `token`
    default to `RESCIND_URL` and `RESCIND_TOKEN`. With no URL, the stack of `rescind dev` is used.

    While it is connected, the process runs probes, seals and clean-ups of `effects` when the reconciler asks,
    and also answers for any effect that it performs. `labels` say what kind of worker this is, for holds and
    for an intent's `needs`.

    `timeout` is the deadline of each call. Runs survive an outage shorter than `lease`; after a longer one
    their tokens fire. `stop_window` is how long a stopped run may go on, after any effect under way, before
    it is killed or counts as blocked. All three are in seconds.

    Leaving the block waits for effects under way, and then for up to `timeout` to deliver their reports. A
    client cannot be used in a forked child, so connect after the fork.
    """
    limits.seconds("timeout", timeout, 0.01, limits.REQUEST_SECONDS)
    limits.seconds("lease", lease, 0.1, limits.LEASE_SECONDS)
    limits.seconds("stop_window", stop_window, 0, limits.LEASE_SECONDS)
    limits.names("label", labels := sequence("labels", labels), limits.LABELS)
    profile = discovery.find(url, token)
    async with AsyncExitStack() as stack:
        try:
            session = await stack.enter_async_context(
                open_session(profile, effects, timeout, lease, stop_window, labels, _install_handlers)
            )
        except Unavailable as error:
            hint = "" if url or os.environ.get("RESCIND_URL") else ". Is `rescind dev` running?"
            raise Unavailable(
                f"could not connect, so nothing was changed: {error.__cause__ or error}{hint}"
            ) from None
        yield Client(session)


def _install_handlers(session: Session) -> None:
    """Let the control plane ask this process to perform clean-ups and, if it is a gateway, workers' calls."""
    session.responder.perform = partial(perform_cleanup, session)
    if session.principal.role is Role.GATEWAY:
        session.responder.serve = Gateway(session)
