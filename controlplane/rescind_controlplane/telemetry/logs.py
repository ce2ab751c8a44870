"""Logs on standard error, as text or as one JSON object to a line."""

import json
import logging
import os
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from rescind_fence.errors import Forbidden, Invalid, Unavailable

_LEVELS = ("debug", "info", "warning", "error")
# Redacts tokens and URL passwords in other libraries' messages. Ours hold neither.
_SECRETS = re.compile(r"rsc_[\w-]{20,}|(?<=://)[^/@\s]*:[^/\s]*(?=@)")


def configure() -> None:
    form = _choice("RESCIND_LOG_FORMAT", ("text", "json"), "text")
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    handler.setFormatter(JsonFormatter() if form == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    # Ours alone: at lower levels, other libraries log what they send.
    if level := _choice("RESCIND_LOG_LEVEL", _LEVELS, ""):
        logging.getLogger("rescind").setLevel(level.upper())


class JsonFormatter(logging.Formatter):
    """These logs are shipped and kept. An exception's text may quote arguments, so it is left out."""

    def format(self, record: logging.LogRecord) -> str:
        arguments = tuple(map(_safe, record.args)) if isinstance(record.args, tuple) else record.args
        message = str(_safe(record.msg))
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _SECRETS.sub("[secret]", message % arguments if arguments else message),
        }
        if (span := trace.get_current_span().get_span_context()).is_valid:
            entry |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        elif hasattr(record, "trace_id"):
            entry["trace_id"] = record.trace_id
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.walk_tb(error.__traceback__)
            entry["error"] = type(error).__name__
            entry["stack"] = [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames]
        return json.dumps(entry)


def _safe(value: object) -> object:
    harmless = not isinstance(value, BaseException) or isinstance(value, Unavailable | Forbidden)
    return value if harmless else type(value).__name__


def _choice(variable: str, allowed: tuple[str, ...], default: str) -> str:
    if (value := os.environ.get(variable, "").strip().lower()) and value not in allowed:
        raise Invalid(f"{variable} must be one of {', '.join(allowed)}, not {value!r}")
    return value or default
