"""What each kind of NATS user needs, as the `permissions` block of a NATS server's configuration."""

from collections.abc import Sequence

from rescind_fence import subjects

Permissions = dict[str, list[str]]

# JetStream's API, and the inboxes at which it answers, are for the journal.
CONTROL_PLANE: Permissions = {"publish": ["rescind.>", "$JS.API.>"], "subscribe": ["rescind.>", "_INBOX.>"]}


def of_client(user: str, tenants: Sequence[str] | None) -> Permissions:
    """It cannot publish an event, or read others' calls and so their tokens. None is any tenant."""
    events = [subjects.EVENTS] if tenants is None else map(subjects.events_of, tenants)
    return {
        "publish": [subjects.CALLS, f"{subjects.FINDINGS}.>"],
        "subscribe": [f"{prefix}.>" for prefix in (subjects.inboxes_of(user), *events)],
    }
