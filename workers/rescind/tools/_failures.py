"""Whether an exception is a tool's answer, or says that an answer never came."""

import errno
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rescind_fence.errors import Invalid

# By top-level package, so that nothing has to be imported. Subclasses count too.
_NO_ANSWER = {
    "builtins": "TimeoutError ConnectionError EOFError InterruptedError KeyboardInterrupt SystemExit "
    "GeneratorExit",
    "asyncio": "CancelledError",
    "concurrent": "CancelledError BrokenExecutor",
    "http": "IncompleteRead BadStatusLine LineTooLong",
    "ssl": "SSLError",
    "subprocess": "TimeoutExpired",
    "imaplib": "abort",
    "smtplib": "SMTPServerDisconnected",
    "anyio": "BrokenResourceError ClosedResourceError EndOfStream IncompleteRead BrokenWorkerProcess",
    "requests": "ConnectionError Timeout ChunkedEncodingError ContentDecodingError RetryError",
    "urllib3": "TimeoutError ProtocolError MaxRetryError SSLError ProxyError DecodeError",
    "httpx": "TransportError DecodingError",
    "httpx2": "TransportError DecodingError",
    "httpcore": "NetworkError ProtocolError TimeoutException",
    "httpcore2": "NetworkError ProtocolError TimeoutException",
    "aiohttp": "ClientConnectionError ClientPayloadError",
    "websockets": "ConnectionClosed",
    "botocore": "HTTPClientError ConnectionError IncompleteReadError",
    "azure": "ServiceRequestError ServiceResponseError",
    "psycopg": "InterfaceError AdminShutdown CrashShutdown QueryCanceled StatementCompletionUnknown",
    "psycopg2": "InterfaceError AdminShutdown CrashShutdown QueryCanceled StatementCompletionUnknown",
    "asyncpg": "PostgresConnectionError OperatorInterventionError StatementCompletionUnknownError",
    "pymysql": "InterfaceError",
    "MySQLdb": "InterfaceError",
    "sqlalchemy": "DisconnectionError",
    "pymongo": "ConnectionFailure WriteConcernError",
    "redis": "ConnectionError TimeoutError ClusterDownError",
    "nats": "ConnectionClosedError StaleConnectionError",
    "mcp": "ConnectionClosedError",
    "pydantic_ai": "RunCancelled",
    "rescind": "Ambiguous",
    "rescind_fence": "Unavailable",
}
_KNOWN = {(package, name) for package, names in _NO_ANSWER.items() for name in names.split()}
# For the clients that are not listed, most of which name their errors alike.
_NAMED_ALIKE = re.compile(
    r"Time[dD]?[oO]ut|DeadlineExceeded|Disconnect|Connection(Error|Failure|Lost|Closed|Reset)|NetworkError"
    r"|ServiceUnavailable|InternalServerError|BadGateway"
)
_NETWORK = {
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ENETRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENOTCONN,
}
_GRPC = {"CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"}
# The connection has gone, in MySQL's codes; and it closed, timed out or the server broke, in MCP's.
_MYSQL, _MCP = (2002, 2003, 2006, 2013, 2055), (-32000, -32001, -32603)
_REQUEST_TIMEOUT, _SERVER_ERRORS = 408, range(500, 600)

_added: dict[type[BaseException], list[Callable[..., object] | None]] = {}


def treat_as_unknown(*kinds: type[BaseException], when: Callable[..., object] | None = None) -> None:
    """Declare for the whole process that these exceptions leave a tool's outcome unknown, like a timeout.

    `when` is given the exception, and narrows that to those for which it returns True.
    """
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise Invalid("treat_as_unknown takes exception types, as in treat_as_unknown(LineDropped)")
    if when is not None and not callable(when):
        raise Invalid(f"`when` must be a function of the exception, not {type(when).__name__}")
    for kind in kinds:
        _added.setdefault(kind, []).append(when)


def answered(error: BaseException) -> bool:
    """False if what the tool set going may yet take effect, by this exception or any that led to it."""
    return not any(map(_unanswered, _chain(error)))


def harmless(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """A declaration speaks for the errors that it names, and not for a timeout that one of them hides."""
    if not isinstance(error, kinds):
        return False
    chain = list(_chain(error))
    declared = [one for one in chain if isinstance(one, kinds) and _unanswered(one)]
    spoken_for = {id(part) for one in declared for part in _chain(one, _earlier_than(one))}
    return not any(_unanswered(one) for one in chain if id(one) not in spoken_for)


def _earlier_than(error: BaseException) -> Callable[[BaseException], bool]:
    """Tells an earlier try's error from the lower errors that a refused connection is made of.

    The earlier one was being handled by a caller of whatever raised this one.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]

    def earlier(other: BaseException) -> bool:
        if other.__traceback__ is None:
            return other is error.__context__ and other is not error.__cause__
        handled_in = other.__traceback__.tb_frame
        wrapped = any(other is part for part in (error.__cause__, *error.args))
        return handled_in in (frames[:-1] if wrapped else frames)

    return earlier


def _chain(
    error: BaseException, left_out: Callable[[BaseException], bool] = lambda _: False
) -> Iterator[BaseException]:
    waiting, seen = [error], {id(error)}
    while waiting:
        yield (one := waiting.pop())
        # A context that `from None` hides counts too, and so does an error that is carried as a value.
        linked = one.__cause__, one.__context__, *one.args
        for other in (*linked, *one.exceptions) if isinstance(one, BaseExceptionGroup) else linked:
            if isinstance(other, BaseException) and id(other) not in seen and not left_out(other):
                seen.add(id(other))
                waiting.append(other)


def _unanswered(error: BaseException) -> bool:
    names = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    if names & _KNOWN or any(_NAMED_ALIKE.search(name) for _, name in names):
        return True
    try:
        added = (when for kind, whens in _added.items() if isinstance(error, kind) for when in whens)
        return any(when is None or when(error) for when in added) or _by_code(error, names)
    except Exception:
        return True


def _by_code(error: BaseException, names: set[tuple[str, str]]) -> bool:
    packages = {package for package, _ in names}
    if any(status == _REQUEST_TIMEOUT or status in _SERVER_ERRORS for status in _statuses(error, packages)):
        return True
    if isinstance(error, OSError):
        return error.errno in _NETWORK
    if packages & {"psycopg", "psycopg2"} and any(name == "OperationalError" for _, name in names):
        # With no state of its own, it is not the server's word. Class 08 is the connection's.
        return str(_field(error, "sqlstate") or _field(error, "pgcode") or "08").startswith("08")
    if packages & {"pymysql", "MySQLdb", "mysql", "asyncmy"}:
        return bool(error.args) and error.args[0] in _MYSQL
    if "grpc" in packages and callable(code := _field(error, "code")):
        return code().name in _GRPC
    if "mcp" in packages:
        return _field(_field(error, "error"), "code") in (*_MCP, _REQUEST_TIMEOUT)
    if ("subprocess", "CalledProcessError") in names:
        # It was killed, and did not say how far it had got.
        return bool(_field(error, "returncode") < 0)
    return _field(error, "connection_invalidated") is True


def _statuses(error: BaseException, packages: set[str]) -> Iterator[int]:
    """HTTP statuses, wherever clients keep them. Elsewhere a `code` of 550 is a plain refusal."""
    response = _field(error, "response")
    owners = error, response, _field(error, "resp")
    found = [_field(one, name) for one in owners for name in ("status_code", "status", "http_status")]
    if packages & {"urllib", "google", "tornado", "xmlrpc"}:
        found += _field(error, "code"), _field(error, "errcode")
    if isinstance(response, dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return (status for status in found if isinstance(status, int))


def _field(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except Exception:
        return None
