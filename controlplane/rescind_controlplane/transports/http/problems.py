"""Errors as RFC 9457 problem details. Whatever the status, anything but a 2xx means "do not act"."""

from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct
from starlette.responses import Response

from rescind_controlplane.telemetry import metrics
from rescind_fence.errors import Conflict, Forbidden, Invalid, NotFound, RescindError, Unavailable
from rescind_fence.model.briefings import Told
from rescind_fence.model.refusals import Decision

MEDIA_TYPE = "application/problem+json"

_STATUSES = {
    Invalid: HTTPStatus.UNPROCESSABLE_ENTITY,
    NotFound: HTTPStatus.NOT_FOUND,
    Forbidden: HTTPStatus.FORBIDDEN,
    Conflict: HTTPStatus.CONFLICT,
    Unavailable: HTTPStatus.SERVICE_UNAVAILABLE,
}
# Over NATS these are ordinary answers, so they are not counted as errors here either.
_DECISIONS = ("refused", "already_committed", "too_late", "tell_model")


class ProblemDetails(Struct, frozen=True, omit_defaults=True):
    """`code` is for programs, and `detail` for people."""

    title: str
    status: int
    code: str
    detail: str
    current_version: int | None = None
    # The change may have been made all the same.
    result_unknown: bool | None = None
    refusal: Decision | None = None
    # An earlier copy of a refused admission was admitted under this. Withdraw it if its 201 never came.
    ticket: str | None = None
    # What an operation that had already committed gave.
    result: Any = None
    # The id of the turn that was refused, or that waits.
    turn: str | None = None
    # For a tool call: its operation's key, the tool result for the model, and what that tells of.
    key: str | None = None
    words: dict[str, Any] | None = None
    operations: tuple[Told, ...] | None = None


class Rejected(Exception):
    """An answer that HTTP has a status for, and the service has no error for."""

    def __init__(self, status: HTTPStatus, code: str, detail: str, **more: Any) -> None:
        self.problem = ProblemDetails(status.phrase, status, code, detail, **more)
        self._overloaded = False

    @classmethod
    def of(cls, error: RescindError, *, changing: bool = False) -> "Rejected":
        fitting = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
        status = next(fitting, HTTPStatus.INTERNAL_SERVER_ERROR)
        current = error.current_version if isinstance(error, Conflict) else None
        unknown = changing if status >= HTTPStatus.INTERNAL_SERVER_ERROR else None
        rejected = cls(status, error.code, str(error), current_version=current, result_unknown=unknown)
        rejected._overloaded = isinstance(error, Unavailable) and error.retry_after is not None
        return rejected

    def response(self) -> Response:
        if self.problem.code not in _DECISIONS:
            metrics.error(self.problem.code, overloaded=self._overloaded)
        headers = {
            HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
            HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
        }.get(HTTPStatus(self.problem.status))
        return Response(msgspec.json.encode(self.problem), self.problem.status, headers, MEDIA_TYPE)


def malformed(detail: str) -> Rejected:
    return Rejected(HTTPStatus.BAD_REQUEST, "malformed", detail)


def raise_if_refused(refusal: Decision | None, **more: Any) -> None:
    """A refusal is never a 2xx, so that `curl --fail ... && pay` cannot pay."""
    if refusal:
        raise Rejected(HTTPStatus.CONFLICT, "refused", refusal.message, refusal=refusal, **more)
