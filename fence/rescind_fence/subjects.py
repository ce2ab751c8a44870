"""Every NATS subject. Users' text enters one only as a hash, so it can never act as a dot or a wildcard."""

import functools
import hashlib
import re

CALLS = "rescind.calls"
CALLS_QUEUE = "controlplane"
EVENTS = "rescind.events"
WORK_QUEUE = "workers"
# Where clients receive answers and the reconciler's questions, apart for each NATS user.
INBOXES = "rescind.inbox"
# Where the reconciler receives what its questions found.
FINDINGS = "rescind.findings"
JOURNAL = "rescind.journal"
# The control plane's admission leases, and empty messages that have every replica renew its own at once.
REGISTER = "rescind.register"
ROLL_CALL = "rescind.rollcall"

_INBOX = re.compile(re.escape(INBOXES) + r"(\.[0-9a-z]{1,64}){2,4}")
_FINDINGS = re.compile(re.escape(FINDINGS) + r"(\.[0-9a-z]{1,64}){2}")


def events_of(tenant: str) -> str:
    """Everything that a tenant's clients hear is beneath this."""
    return f"{EVENTS}.{_hashed(tenant)}"


def events(tenant: str, intent: str) -> str:
    return f"{events_of(tenant)}.{_hashed(intent)}"


def group_events(tenant: str) -> str:
    return f"{events_of(tenant)}.groups"


def work(tenant: str, task: str) -> str:
    """Empty messages that tell one idle worker to ask for tasks with this name."""
    return f"{events_of(tenant)}.work.{_hashed(task)}"


def task_news(tenant: str, intent: str, task: str) -> str:
    """Empty messages that tell whoever waits for a task to look again."""
    return f"{events(tenant, intent)}.task.{_hashed(task)}"


def mail(tenant: str, intent: str, mailbox: str) -> str:
    return f"{events(tenant, intent)}.mail.{_hashed(mailbox)}"


def request_news(tenant: str, intent: str, request: str) -> str:
    return f"{events(tenant, intent)}.request.{_hashed(request)}"


def journal(partition: int) -> str:
    return f"{JOURNAL}.pages.{partition}"


def waiting_cancels(partition: int) -> str:
    return f"{JOURNAL}.cancels.{partition}"


def rest_of(subject: str) -> str:
    """Where a message's fragments go after the first.

    A queue group would scatter those of calls, so every replica hears them, and the one that got the
    first has them all. Clients may already publish beneath the findings, and cannot listen there.
    """
    return f"{FINDINGS}.calls" if subject == CALLS else subject


def inboxes_of(nats_user: str) -> str:
    return f"{INBOXES}.{_hashed(nats_user)}"


def is_inbox(subject: str) -> bool:
    """A caller names where its answer goes, and must not borrow our right to publish elsewhere."""
    return _INBOX.fullmatch(subject) is not None


def is_findings(subject: str) -> bool:
    return _FINDINGS.fullmatch(subject) is not None


@functools.lru_cache(maxsize=1024)
def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
