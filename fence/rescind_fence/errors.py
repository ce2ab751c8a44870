"""The errors that cross the wire. Each is raised again, as the same class, in the caller's process."""

from typing import ClassVar

# Why a request is `Unavailable` when it came too late to be applied.
DEADLINE_PASSED = "the request's deadline had passed when it reached the store"


class RescindError(Exception):
    """The base of every error that Rescind raises."""

    code: ClassVar[str] = "internal"


class Invalid(RescindError):
    """The request is malformed or past a limit. Nothing was changed."""

    code = "invalid"


class NotFound(RescindError):
    """No such intent, version, revocation, operation or token in this tenant. Nothing was changed."""

    code = "not_found"


class Archived(NotFound):
    """The intent ended and settled, and has been removed from the store. Its work stays fenced."""

    code = "archived"


class CursorExpired(NotFound):
    """Events that came after the cursor are no longer in the tenant's feed. The histories still have them."""

    code = "cursor_expired"


class Forbidden(RescindError):
    """The token is unknown, or its role or grants do not allow this. Nothing was changed."""

    code = "forbidden"


class Conflict(RescindError):
    """The request does not fit the present state. Nothing was changed."""

    code = "conflict"

    def __init__(self, message: str, current_version: int | None = None) -> None:
        super().__init__(message)
        self.current_version = current_version


class Unavailable(RescindError):
    """No answer came in time. When `result_unknown` is set, a change may have been made all the same.

    `retry_after` is set, in seconds, when the control plane turned the request away as overloaded.
    """

    code = "unavailable"

    def __init__(self, message: str, result_unknown: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.result_unknown, self.retry_after = result_unknown, retry_after
