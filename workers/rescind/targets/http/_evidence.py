"""What a response proves. Whatever is not named here proves nothing."""

from collections.abc import Callable
from typing import Any

import httpx

from rescind._errors import NotCommitted
from rescind.targets._http_protocol import OUTCOME, Outcome, says_done
from rescind_fence.model.findings import Absent, Committed, Finding, Unknown

Result = Callable[[httpx.Response], Any]

# Raised before the request's first byte is written. That holds because nothing here sends twice.
NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout)


def body_of(response: httpx.Response) -> Any:
    """The default result: JSON, or else text. A body that cannot be parsed does not undo a commit."""
    if not says_done(response.status_code):
        return unknown(response)
    try:
        return response.json()
    except ValueError:
        return response.text or None


def of_request(response: httpx.Response, refusals: frozenset[int], result: Result, *, sealable: bool) -> Any:
    outcome = response.headers.get(OUTCOME)
    # Doubt is taken from any service, and proof from one that was declared to give it.
    if not sealable and outcome != Outcome.UNKNOWN:
        outcome = None
    if outcome in (Outcome.SEALED, Outcome.REJECTED) or (
        outcome is None and response.status_code in refusals
    ):
        raise NotCommitted(f"the service refused it with {response.status_code}: {response.text[:200]!r}")
    if response.is_success and outcome in (None, Outcome.COMMITTED):
        return result(response)
    return unknown(response)


def of_seal(response: httpx.Response, result: Result) -> Finding:
    """A status alone is never believed, since any server or proxy may answer OPTIONS with 200."""
    outcome = response.headers.get(OUTCOME)
    if outcome == Outcome.SEALED and response.status_code == 200:
        return Absent()
    if outcome == Outcome.COMMITTED and response.is_success:
        return as_finding(result(response))
    if outcome is None:
        return Unknown(
            f"the seal got {response.status_code} with no Rescind-Outcome; is the service sealable?"
        )
    if outcome == Outcome.UNKNOWN:
        return Unknown("the service started the request, and has not seen it end")
    return unknown(response)


def as_finding(value: Any) -> Finding:
    return value if isinstance(value, Finding) else Committed(value)


def unknown(response: httpx.Response) -> Unknown:
    # Without the body: this goes into the history, from which nothing can be erased.
    return Unknown(f"the service answered {response.status_code}")
